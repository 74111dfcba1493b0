//! Each pod's count of OOM kills for `tree`, by the same evidence as for `why`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cgward_history::History;
use cgward_host::kernel_log;
use cgward_policy::causes::logs::Logs;
use cgward_policy::causes::oom;
use cgward_policy::level::pod_uid_of;
use cgward_policy::usage::Usage;

use crate::Inventory;
use crate::evidence::{logs, runs};

/// It reads nothing more on a node that has had no kill.
pub async fn count_kills(inventory: &Inventory, history: &History, usage: &mut Usage) {
    if kernel_log::kills_since_boot() == Some(0) {
        return;
    }
    let (counted, boot) = (usage.oom_kills(), inventory.sources.boot_id());
    // cgroup v1 has no count for a pod, so each may have had one.
    let paths = usage.pods().into_keys().filter(|path| counted.get(path) != Some(&0));
    let paths: BTreeMap<_, _> = paths.filter_map(|path| Some((pod_uid_of(path)?, path))).collect();
    let (mut evidence, mut told) = (Vec::new(), Vec::new());
    for pod in inventory.pods.iter().filter(|pod| paths.contains_key(&pod.uid)) {
        let stored = history.read(&History::file_name(&pod.uid, &pod.subject), SystemTime::now());
        let mut of_pod = stored.ok().flatten().unwrap_or_default().told;
        of_pod.enter_boot(&boot);
        evidence.push(runs::of_pod(inventory, pod, &of_pod, &BTreeMap::new()).await);
        told.push(of_pod);
    }
    if evidence.is_empty() {
        return;
    }
    runs::add_cgroups(&mut evidence, usage);
    let logs = Logs { kernel: logs::of_kernel(&inventory.sources, &[]).ok(), daemons: None };
    let counts = evidence.iter().zip(told).filter_map(|(evidence, mut told)| {
        oom::causes(evidence, &logs, &mut told);
        Some(((*paths.get(&evidence.pod.uid)?).to_owned(), told.kills()))
    });
    usage.kills_of_pods = counts.collect();
}
