//! What holds the running containers back, with who else is there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::Duration;

use cgward_policy::causes::starvation::{self, Contention};
use cgward_policy::causes::{self, Cause, Context, listed, resize};
use cgward_policy::level::{KubeletCgroup, Level, pod_uid_of};
use cgward_policy::pod_limits::Amounts;
use cgward_policy::pods::{Member, Pod};
use cgward_policy::usage::{Chain, Container, Sample, Usage};
use cgward_proto::containerd::CRI_NAMESPACE;

use crate::Inventory;
use crate::usage::contention;

/// The kubelet carries a resize out within this time of granting it.
const RESIZE_TAKES: Duration = Duration::from_secs(10);

pub struct Neighbourhood<'a> {
    inventory: &'a Inventory,
    /// By the container's id.
    members: BTreeMap<&'a str, (&'a Pod, &'a Member)>,
    contention: Option<Contention>,
}

impl<'a> Neighbourhood<'a> {
    pub fn of(inventory: &'a Inventory) -> Self {
        let members = inventory
            .pods
            .iter()
            .flat_map(|pod| pod.members().map(move |it| (it.id.as_str(), (pod, it))));
        Self { inventory, members: members.collect(), contention: None }
    }

    /// Every cause of every container in `usage`.
    pub async fn causes(mut self, usage: &Usage) -> Vec<Cause> {
        if usage.workloads().any(|(_, chain)| starvation::is_suspect(&chain)) {
            self.contention = contention::observe(self.inventory).await;
        }
        usage
            .workloads()
            .flat_map(|(container, chain)| self.decide(container, &chain, causes::of_running))
            .collect()
    }

    pub fn decide(
        &self,
        container: &Container,
        chain: &Chain<'_>,
        causes: fn(&Chain<'_>, Context<'_>) -> Vec<Cause>,
    ) -> Vec<Cause> {
        let member = self.members.get(container.id.as_str());
        let sharers = |sample: &Sample| match (sample.level, member) {
            (Level::Pod, Some((pod, member))) => {
                of_kind("container", pod.running_beside(&member.name).map(str::to_owned).collect())
            }
            (Level::Qos, _) => of_kind("pod", self.pods_below(&sample.path, &chain.own.path)),
            _ if KubeletCgroup::at(&sample.path).is_some() => Some("every other pod".to_owned()),
            _ => Some("every other cgroup below it".to_owned()),
        };
        let age = member.and_then(|(_, member)| member.created?.elapsed().ok());
        let found =
            causes(chain, Context { age, sharers: &sharers, contention: self.contention.as_ref() });
        found.into_iter().map(|cause| cause.of(Some(&container.id), &container.subject)).collect()
    }

    /// The names of the running pods directly below `path`, but for the one that holds `own`.
    fn pods_below(&self, path: &str, own: &str) -> Vec<String> {
        let uids =
            self.inventory.sources.children_of(path).into_iter().map(|child| pod_uid_of(&child));
        let uids: BTreeSet<String> = uids.filter(|uid| *uid != pod_uid_of(own)).flatten().collect();
        let pods = self
            .inventory
            .pods
            .iter()
            .filter(|pod| uids.contains(&pod.uid) && pod.ready_sandbox().is_some());
        pods.map(|pod| pod.subject.to_string()).collect()
    }

    /// containerd is asked only where a cgroup differs from what the kubelet has granted.
    pub async fn stuck_resizes(&self, usage: &Usage) -> Vec<Cause> {
        let (sources, mut stuck) = (&self.inventory.sources, Vec::new());
        let Some(kubelet) = &sources.daemons.kubelet else { return stuck };
        let allocations = kubelet.allocations();
        let written = fs::metadata(kubelet.allocations_file()).and_then(|file| file.modified());
        let is_settled =
            written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > RESIZE_TAKES));
        for (container, chain) in usage.workloads() {
            let member = self.members.get(container.id.as_str());
            let granted = member
                .and_then(|(pod, it)| allocations.pods.get(&pod.uid)?.containers.get(&it.name));
            let is_stuck = |amounts| resize::cause(&chain, granted?, amounts, is_settled);
            if is_stuck(resize::held_by(&chain)).is_some()
                && let Ok(spec) = sources.spec(CRI_NAMESPACE, &container.id).await
            {
                let cause = Amounts::in_spec(&spec).and_then(is_stuck);
                stuck.extend(cause.map(|cause| cause.of(Some(&container.id), &container.subject)));
            }
        }
        stuck
    }
}

fn of_kind(kind: &str, names: Vec<String>) -> Option<String> {
    let plural = if names.len() == 1 { "" } else { "s" };
    (!names.is_empty()).then(|| format!("the {kind}{plural} {}", listed(names)))
}
