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

use serde::Serialize;

pub use self::chain::{Bound, Chain, Sample};
pub use self::json::Cgroups;
pub use self::kill_count::KillCounters;
pub use self::reading::{Details, HugePages, IoLimit, MemoryUse, OpenFiles, Reading};
use crate::finding::{Finding, Status, Subject};
use crate::level::{KubeletCgroup, lineage, pod_uid_of};
use crate::mount_options::{MountOptions, RECURSIVE_PROTECTION};
use crate::protection;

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

/// A cgroup's `memory.min` or `memory.low`, in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Protection {
    pub own: u64,
    /// The most that holds when the whole node is short of memory.
    pub effective: u64,
    /// The ancestor that grants no more, if that is less.
    pub bound_by: Option<String>,
}

#[derive(Debug, Default)]
pub struct Usage {
    pub containers: Vec<Container>,
    /// By path.
    pub samples: BTreeMap<String, Sample>,
    /// The OOM kills that `why` counts for a pod, by the path of its cgroup.
    pub kills_of_pods: BTreeMap<String, u64>,
    pub mount_options: MountOptions,
    /// Why containers could not be found.
    pub unseen: Vec<Finding>,
}

impl Usage {
    pub fn chain(&self, path: &str) -> Option<Chain<'_>> {
        let above = lineage(path).skip(1).chain((path != "/").then_some("/"));
        let ancestors = above.filter_map(|path| self.samples.get(path)).collect();
        Some(Chain { own: self.samples.get(path)?, ancestors })
    }

    /// Those that the cgroup has, by the name of the file.
    pub fn protections<'a>(&self, chain: &Chain<'a>) -> BTreeMap<&'static str, Protection> {
        let is_recursive = self.mount_options.has(RECURSIVE_PROTECTION);
        let of_file = |(&file, &own): (&&'static str, &u64)| {
            let setting = |it: &&'a Sample| {
                Some((it.path.as_str(), *it.latest.details().protections.get(file)?))
            };
            let ancestors = Vec::from_iter(chain.ancestors.iter().filter_map(setting));
            let (bound_by, grants) = protection::cap(own, &ancestors, is_recursive).unzip();
            (
                file,
                Protection {
                    own,
                    effective: grants.unwrap_or(own),
                    bound_by: bound_by.map(str::to_owned),
                },
            )
        };
        let own = chain.own.latest.details().protections.iter();
        own.filter(|(_, bytes)| **bytes > 0).map(of_file).collect()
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
