//! Gathers what is known of a pod's limits: from its bundles, the kubelet's state and containerd.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use cgward_node::kubelet::{Allocations, RunningKubelet};
use cgward_policy::expected::{Expectation, Expected};
use cgward_policy::level::{KubeletCgroup, QosClass};
use cgward_policy::path::possible_locations;
use cgward_policy::pod_limits::{Allocation, Amounts, ContainerLimits, PodLimits};
use cgward_policy::pods::{Member, Pod};
use cgward_proto::containerd::{CRI_NAMESPACE, Containerd};
use serde::Deserialize;

use super::node::memory_high;
use crate::{Inventory, Task};

/// Where CRI keeps a sandbox's configuration, in containerd's record of its container.
const SANDBOX_METADATA: &str = "io.cri-containerd.sandbox.metadata";

pub struct PodCgroup<'a> {
    inventory: &'a Inventory,
    pub pod: &'a Pod,
    sandbox: &'a Task,
    class: QosClass,
}

/// The part of CRI's `LinuxPodSandboxConfig` that matters here, as containerd stores it in JSON.
#[derive(Default, Deserialize)]
#[serde(default)]
struct SandboxConfig {
    resources: Resources,
    overhead: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    cpu_period: u64,
    cpu_quota: i64,
    memory_limit_in_bytes: i64,
}

impl From<Resources> for Amounts {
    fn from(resources: Resources) -> Self {
        Self::new(resources.memory_limit_in_bytes, resources.cpu_quota, resources.cpu_period)
    }
}

/// How much containerd is asked about a pod.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asking {
    /// Only what no bundle tells. The pod is taken to have no overhead, so the answer is good only
    /// if the cgroup agrees with it.
    Least,
    All,
}

impl<'a> PodCgroup<'a> {
    /// With its path. `None` unless the pod runs, in a cgroup that is named for it.
    pub fn of(inventory: &'a Inventory, pod: &'a Pod) -> Option<(String, Self)> {
        let sandbox = inventory.of_cri(&pod.ready_sandbox()?.id)?;
        let places = possible_locations(&sandbox.container.spec.cgroups_path, sandbox.id(), false);
        let path = places.first()?.ancestors().last()?.to_owned();
        match KubeletCgroup::at(&path)? {
            KubeletCgroup::Pod { class, uid } if uid == pod.uid => {
                Some((path, Self { inventory, pod, sandbox, class }))
            }
            _ => None,
        }
    }

    /// With the reason, if containerd had to be asked for the sandbox's configuration and could not be.
    pub async fn expected(
        &self,
        allocations: &Allocations,
        asking: Asking,
    ) -> (Expected, Option<String>) {
        let mut gap = None;
        let (kubelet, uid) = (self.inventory.sources.daemons.kubelet.as_ref(), &self.pod.uid);
        let mut limits = PodLimits { created: self.sandbox.pod.created, ..PodLimits::default() };
        let started = kubelet.and_then(|kubelet| kubelet.started_containers(uid));
        if let Some((allocated, started)) = allocations.pods.get(uid).zip(started) {
            if asking == Asking::All {
                let config = self.sandbox_config().await.unwrap_or_else(|error| {
                    gap = Some(format!("cannot read what its sandbox was created with: {error:#}"));
                    SandboxConfig::default()
                });
                (limits.created, limits.overhead) =
                    (config.resources.into(), config.overhead.into());
            }
            limits.pod_level = allocated.pod_level.clone();
            let latest: BTreeMap<&String, &Member> =
                self.pod.containers.iter().map(|it| (&it.name, it)).collect();
            let names = allocated.containers.keys().chain(&started).chain(latest.keys().copied());
            for name in BTreeSet::from_iter(names) {
                let (allocation, latest) = (allocated.containers.get(name), latest.get(name));
                limits.containers.push(ContainerLimits {
                    allocation: allocation.cloned(),
                    spec: match latest {
                        Some(latest) => self.amounts_of(latest, allocation, asking).await,
                        None => None,
                    },
                    is_running: latest.is_some_and(|it| it.is_running()),
                });
            }
        }
        let (pids, memory_high) = (self.pids(kubelet), memory_high(kubelet));
        (Expected { pids, memory_high, ..limits.expected(self.class) }, gap)
    }

    /// A bundle goes with its task, and goes stale with a resize, which the allocation shows.
    async fn amounts_of(
        &self,
        container: &Member,
        allocation: Option<&Allocation>,
        asking: Asking,
    ) -> Option<Amounts> {
        let task = self.inventory.of_cri(&container.id).filter(|_| asking == Asking::Least);
        match task.and_then(|task| Amounts::in_spec(&task.container.spec)) {
            Some(amounts) if allocation.is_none_or(|it| amounts.are_as_allocated(it)) => {
                Some(amounts)
            }
            _ => {
                let spec = self.inventory.sources.spec(CRI_NAMESPACE, &container.id).await;
                Amounts::in_spec(&spec.ok()?)
            }
        }
    }

    /// CRI's own status call has this too, but calls the pod's shim.
    async fn sandbox_config(&self) -> Result<SandboxConfig> {
        let get = async |it| Containerd(it).container(CRI_NAMESPACE, self.sandbox.id()).await;
        let stored = self.inventory.sources.ask(get).await?;
        let metadata = stored.extensions.get(SANDBOX_METADATA).context("it has no metadata")?;
        let metadata: serde_json::Value = serde_json::from_slice(&metadata.value)?;
        Ok(SandboxConfig::deserialize(&metadata["Metadata"]["Config"]["linux"])?)
    }

    /// A change of `podPidsLimit` reaches only the pods that are created afterwards.
    fn pids(&self, kubelet: Option<&RunningKubelet>) -> Expectation {
        let creator = kubelet.filter(|kubelet| self.pod.created > Some(kubelet.started));
        match creator.and_then(RunningKubelet::node_allocatable).map(|it| it.pod_pids_limit) {
            Some(Some(limit)) => Expectation::Configured(limit.into()),
            Some(None) => Expectation::Unlimited,
            None => Expectation::Unknown,
        }
    }
}
