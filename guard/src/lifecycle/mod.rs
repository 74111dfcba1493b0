//! Applies the rules around each of a runtime's creates and updates. A check that cannot be made is
//! recorded as unknown, and the container goes ahead.

mod admit;
mod confirm;
mod hold;
mod journal;
mod kept_memory;
mod plugin;
mod plugin_hold;
mod update;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use cgward_host::Host;
use cgward_host::bundle_state::{BundleState, KeptMemory};
use cgward_policy::Driver;
use cgward_policy::config::Rule;
use cgward_policy::finding::{Finding, Status};
use cgward_policy::limit;
use cgward_policy::node::{Ancestry, Node};
use cgward_policy::oom::{Kill, Victim};
use cgward_policy::plan::{ContainerPlan, PlanContext};
use cgward_policy::rules::placement::{Placement, Precedent};
use cgward_policy::spec::{LinuxResources, Spec};
use cgward_policy::table::Role;
use cgward_policy::verdict::{Judge, Note, Outcome};

pub use self::admit::{Admission, Identity};
use self::journal::Journal;
pub use self::plugin::{FollowedContainer, PluginGuard, Sandbox, Verdict};
pub use self::update::UpdateError;
use crate::apply::{Gate, Purpose, Realized};
use crate::ownership::OwnedCgroup;
use crate::write_back::WriteBack;
use crate::{ancestry, lock};

/// What the containers of one pod share.
pub struct PodGuard {
    host: Arc<dyn Host>,
    precedent: Mutex<Option<Precedent>>,
    write_back: Arc<WriteBack>,
    realized: Arc<Realized>,
    /// False in a plugin that was told only to audit, whatever the configuration says.
    may_enforce: bool,
}

impl PodGuard {
    pub fn new(host: Arc<dyn Host>) -> Self {
        let write_back = WriteBack::new(host.clone());
        let (precedent, realized) = Default::default();
        Self { host, precedent, write_back, realized, may_enforce: true }
    }
}

/// Applies the rules to one container, from before its create until it ends.
pub struct ContainerGuard {
    host: Arc<dyn Host>,
    /// containerd's, not the pod's.
    namespace: String,
    may_enforce: bool,
    handler: Driver,
    runtime_is_crun: bool,
    placement: Placement,
    /// `None` if the node could not be observed: then nothing is checked.
    node: Option<Node>,
    journal: Arc<Journal>,
    current: Mutex<Current>,
    /// The verdicts so far of a create that the runtime has yet to carry out.
    pending: Mutex<Option<Judge>>,
    /// Set once the container's process has been found in it.
    cgroup: OnceLock<OwnedCgroup>,
    write_back: Arc<WriteBack>,
    realized: Arc<Realized>,
    kept_memory: Mutex<Option<KeptMemory>>,
    has_ended: AtomicBool,
    admission_time: Duration,
}

#[derive(Clone, Default)]
pub(super) struct Current {
    asked: Spec,
    plan: ContainerPlan,
}

impl ContainerGuard {
    /// The `SystemdCgroup` option that the runtime must be given.
    pub fn systemd_cgroup(&self) -> bool {
        self.placement.driver == Driver::Systemd
    }

    /// Stops writing limits back, because the container has ended.
    pub fn release(&self) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.cgroup.get().map(|cgroup| self.write_back.stop(cgroup));
        }
    }

    /// Puts an OOM kill in the container's `cgroup` into words.
    pub fn describe_oom_kill(&self, kill: &Kill, cgroup: &str, is_alone: bool) -> Finding {
        let memory_limit = limit::number(&lock(&self.current).plan.limits, Role::MemoryLimit);
        kill.finding(Victim { cgroup, memory_limit, is_alone }, Status::Warn)
    }

    /// Adds something that happened to the container, and is no rule's doing, to the node's record.
    pub fn record(&self, finding: Finding) {
        self.journal.record(vec![Note { finding, action: Outcome::Reported }]);
    }

    fn ancestry(&self, resources: &LinuxResources, node: &Node) -> Ancestry {
        ancestry::observe(&*self.host, self.placement.location.as_ref(), resources, node)
    }

    fn context<'a>(&'a self, node: &'a Node, ancestry: &'a Ancestry) -> PlanContext<'a> {
        PlanContext {
            node,
            ancestry,
            placement: &self.placement,
            runtime_is_crun: self.runtime_is_crun,
        }
    }

    fn gate(&self, purpose: Purpose, judge: &Judge) -> Gate<'_> {
        Gate::new(&*self.host, purpose, &self.journal.subject, judge.config().clone())
            .among(&self.realized)
    }

    fn enable_controllers(&self, plan: &ContainerPlan, judge: &mut Judge) {
        if let Err(error) = self.gate(Purpose::Request, judge).enable_controllers(&plan.enable) {
            judge.repairs_failed(Rule::Delegation, &format!("cannot enable controllers: {error}"));
        }
    }

    fn save(&self) {
        let Current { asked, plan } = lock(&self.current).clone();
        let written_back = self.cgroup.get().map(|cgroup| self.write_back.files_of(cgroup));
        self.journal.save(BundleState {
            driver: self.placement.driver,
            handler_driver: self.handler,
            spec: asked,
            cgroup_files: plan.files(),
            written_back: written_back.unwrap_or_default(),
            kept_memory: lock(&self.kept_memory).clone(),
        });
    }
}

impl Drop for ContainerGuard {
    fn drop(&mut self) {
        self.release();
        if let Some(mut judge) = lock(&self.pending).take() {
            // The create was refused or failed, so no repair of it took effect.
            judge.forget_repairs();
            self.journal.write(judge, &[]);
        }
    }
}
