//! What the running containers and the cgroups above them use, and what limits them. `tree`, `why`
//! and the agent's metrics all read this.

pub mod chain;
pub mod effects;
#[cfg(any(test, feature = "examples"))]
pub mod examples;
mod json;
mod kill_count;
mod reading;

use std::collections::BTreeMap;

pub use self::chain::{Bound, Chain, Sample};
pub use self::json::Cgroups;
pub use self::kill_count::KillCounters;
pub use self::reading::{Details, HugePages, IoLimit, MemoryUse, OpenFiles, Reading};
use crate::finding::{Finding, Status, Subject};
use crate::level::{KubeletCgroup, lineage, pod_uid_of};

pub const UNKNOWN: &str = "usage-unknown";

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub id: String,
    pub subject: Subject,
    pub is_sandbox: bool,
    /// `None` inside the sandbox of a runtime such as gVisor.
    pub cgroup: Option<String>,
    /// What keeps its limits: `shim`, `nri`, either with `-audit`, or `none`. `None` if unknown.
    pub guard: Option<&'static str>,
}

#[derive(Debug, Default)]
pub struct Usage {
    pub containers: Vec<Container>,
    /// By path.
    pub samples: BTreeMap<String, Sample>,
    /// The OOM kills that `why` counts for a pod, by the path of its cgroup.
    pub kills_of_pods: BTreeMap<String, u64>,
    /// Why containers could not be found.
    pub unseen: Vec<Finding>,
}

impl Usage {
    pub fn chain(&self, path: &str) -> Option<Chain<'_>> {
        let above = lineage(path).skip(1).chain((path != "/").then_some("/"));
        let ancestors = above.filter_map(|path| self.samples.get(path)).collect();
        Some(Chain { own: self.samples.get(path)?, ancestors })
    }

    /// Each container that is no sandbox and has a cgroup.
    pub fn workloads(&self) -> impl Iterator<Item = (&Container, Chain<'_>)> {
        let containers = self.containers.iter().filter(|container| !container.is_sandbox);
        containers
            .filter_map(|container| Some((container, self.chain(container.cgroup.as_ref()?)?)))
    }

    /// The subject of each pod's cgroup, by its path.
    pub fn pods(&self) -> BTreeMap<&str, Subject> {
        let subjects = self.containers.iter().filter_map(|container| {
            let subject = Subject { container: None, ..container.subject.clone() };
            Some((pod_uid_of(container.cgroup.as_ref()?)?, subject))
        });
        let by_uid: BTreeMap<String, Subject> = subjects.collect();
        let pods = self.samples.keys().filter_map(|path| match KubeletCgroup::at(path)? {
            KubeletCgroup::Pod { uid, .. } => Some((path.as_str(), by_uid.get(&uid)?.clone())),
            _ => None,
        });
        pods.collect()
    }

    /// Whether it has every container that runs, or was selected.
    pub fn is_complete(&self) -> bool {
        self.unseen.is_empty()
    }

    /// What could not be seen.
    pub fn unknowns(&self) -> Vec<Finding> {
        let unreadable = self.samples.values().flat_map(|sample| &sample.latest.unreadable);
        let unreadable = unreadable.map(|error| Finding::new(UNKNOWN, Status::Unknown, error));
        self.unseen.iter().cloned().chain(unreadable).collect()
    }

    pub fn of(containers: Vec<Container>, samples: impl IntoIterator<Item = Sample>) -> Self {
        let samples = samples.into_iter().map(|sample| (sample.path.clone(), sample)).collect();
        Self { containers, samples, ..Self::default() }
    }
}
