//! Applies the rules around each of the runtime's creates and updates: observe, decide, apply,
//! verify. A check that cannot be made is noted, and the container goes ahead.

mod admit;
mod confirm;
mod durable;
mod journal;
mod keeper;
mod update;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use cgward_host::ancestry;
use cgward_host::bundle_state::BundleState;
use cgward_host::cgroup::Mounts;
use cgward_host::group::Group;
use cgward_policy::Driver;
use cgward_policy::config::Rule;
use cgward_policy::node::{Ancestry, Node};
use cgward_policy::plan::{ContainerPlan, PlanContext};
use cgward_policy::rules::placement::{Placement, Precedent};
use cgward_policy::spec::{LinuxResources, Spec};
use cgward_policy::verdict::Judge;

pub use self::admit::Admission;
use self::journal::Journal;
use self::keeper::{Keeper, Kept};
pub use self::update::UpdateError;
use crate::bundle::Bundle;
use crate::sync::lock;

/// What the containers of one shim share.
#[derive(Default)]
pub struct Pod {
    precedent: Mutex<Option<Precedent>>,
    keeper: Arc<Keeper>,
}

/// Watches over one container.
pub struct Guard {
    bundle: Bundle,
    handler: Driver,
    runtime_is_crun: bool,
    placement: Placement,
    /// `None` if the node could not be observed: then nothing is checked.
    node: Option<Node>,
    journal: Journal,
    current: Mutex<Current>,
    /// The verdicts so far of a create that the runtime has yet to carry out.
    pending: Mutex<Option<Judge>>,
    group: OnceLock<Group>,
    kept: Kept,
    admission_time: Duration,
}

#[derive(Clone, Default)]
struct Current {
    asked: Spec,
    plan: ContainerPlan,
}

impl Guard {
    pub fn systemd_cgroup(&self) -> bool {
        self.placement.driver == Driver::Systemd
    }

    /// Stops writing limits back: the container has ended.
    pub fn release(&self) {
        self.kept.end();
    }

    fn observe(&self, resources: &LinuxResources, node: &Node) -> Ancestry {
        let observe =
            |mounts| ancestry::observe(mounts, self.placement.location.as_ref(), resources, node);
        Mounts::live().map(observe).unwrap_or_default()
    }

    fn context<'a>(&'a self, node: &'a Node, ancestry: &'a Ancestry) -> PlanContext<'a> {
        PlanContext {
            node,
            ancestry,
            placement: &self.placement,
            runtime_is_crun: self.runtime_is_crun,
        }
    }

    fn enable_controllers(plan: &ContainerPlan, judge: &mut Judge) {
        if let Err(error) = Mounts::live().and_then(|mounts| ancestry::enable(mounts, &plan.enable))
        {
            judge.unknown(Rule::Delegation, &format!("cannot enable controllers: {error}"));
        }
    }

    fn save(&self) {
        let Current { asked, plan } = lock(&self.current).clone();
        let state = BundleState {
            driver: self.placement.driver,
            handler_driver: self.handler,
            spec: asked,
            cgroup_files: plan.files(),
            written_back: self.kept.files(),
        };
        if let Err(error) = state.save(self.bundle.path()) {
            log::warn!("save the plan in {}: {error}", self.bundle.path().display());
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.release();
        if let Some(judge) = lock(&self.pending).take() {
            self.journal.write(judge, &[]);
        }
    }
}
