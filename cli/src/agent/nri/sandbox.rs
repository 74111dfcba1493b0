//! Refuses a pod that has landed outside its cgroup.
//!
//! containerd 2.0 leaves a sandbox running, and forgets it, if a plugin refuses it. A kubelet would
//! then leak another at each retry. So the sandbox is let go, and each of its containers is refused.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use cgward_guard::lifecycle::{Identity, Verdict};
use cgward_nri::Changes;
use cgward_proto::containerd::CRI_NAMESPACE;

use super::container::{record_unknown, spec_in, stock_runtime};
use super::convert;
use super::worker::{Call, Shared};
use crate::running::Task;

/// The refusal of each such pod, by its sandbox's id.
#[derive(Default)]
pub(super) struct RefusedPods(RefCell<BTreeMap<String, String>>);

impl RefusedPods {
    pub fn refusal_of(&self, id: &str) -> Option<String> {
        self.0.borrow().get(id).cloned()
    }

    fn add(&self, id: &str, refusal: String) {
        let mut pods = self.0.borrow_mut();
        pods.retain(|id, _| Task::of_cri(id, 0).bundle().is_some());
        pods.insert(id.to_owned(), refusal);
    }
}

pub(super) async fn check(shared: Rc<Shared>, Call { notice, reply, .. }: Call) {
    let sandbox = Task::of_cri(&notice.pod.id, notice.pod.pid);
    let found = async {
        let Some((bundle, runtime)) = stock_runtime(&sandbox)? else { return Ok(None) };
        let identity = Identity { namespace: CRI_NAMESPACE, id: &sandbox.id, directory: &bundle };
        anyhow::Ok(Some(shared.guard.follow(identity, &spec_in(&bundle)?, &runtime).await))
    };
    let answer = |verdict: Verdict| {
        let is_in_time = reply.send(Ok(Changes::default())).is_ok();
        if let (Err(refusal), true) = (verdict, is_in_time) {
            shared.refused_pods.add(&sandbox.id, refusal.to_string());
        }
        is_in_time
    };
    match found.await {
        Ok(Some(followed)) => followed.check_sandbox(sandbox.pid, answer),
        Ok(None) => {}
        Err(error) => record_unknown(&sandbox.id, convert::subject_of(&notice), &error),
    }
}
