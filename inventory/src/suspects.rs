//! Asks containerd what is needed to tell whose limit killed a container's process.

use std::time::SystemTime;

use cgward_policy::causes::oom::Suspect;
use cgward_policy::level::{Level, pod_uid_of};
use cgward_policy::path::possible_locations;
use cgward_policy::pod_limits::Amounts;
use cgward_policy::pods::Pod;
use cgward_policy::usage::{Container, Usage};
use cgward_proto::containerd::CRI_NAMESPACE;
use cgward_proto::cri::Cri;

use crate::{Inventory, pods};

/// The pod's containers, running or not, and last one that stands for those that have been removed.
pub async fn of_pod<'a>(inventory: &Inventory, usage: &'a Usage, pod: &'a Pod) -> Vec<Suspect<'a>> {
    let mut suspects = Vec::new();
    for container in &pod.containers {
        let (id, name) = (container.id.as_str(), &container.name);
        // The kubelet may have removed it just now, or containerd may not answer.
        let in_bundle = || Some(inventory.of_cri(id)?.container.spec.clone());
        let stored = inventory.sources.spec(CRI_NAMESPACE, id).await.ok();
        let spec = stored.or_else(in_bundle).unwrap_or_default();
        let live = usage.containers.iter().find(|it| it.id == id).and_then(|it| it.cgroup.clone());
        let asked = possible_locations(&spec.cgroups_path, id, false).into_iter().next();
        suspects.push(Suspect {
            id: Some(id),
            subject: pod.subject_of(name),
            pod_uid: Some(&pod.uid),
            chain: live.as_ref().and_then(|path| usage.chain(path)),
            cgroup: live.or(asked.map(|location| location.path)),
            memory_limit: Amounts::in_spec(&spec).and_then(|amounts| amounts.memory),
            is_alone: pod.running_beside(name).next().is_none(),
            ended_by_oom: match container.is_running() {
                true => None,
                false => ended_by_oom(inventory, id).await,
            },
        });
    }
    let own_cgroup = usage.samples.values().find(|sample| {
        sample.level == Level::Pod && pod_uid_of(&sample.path).as_ref() == Some(&pod.uid)
    });
    // A removed container was an earlier run of one of these. Only if all have one name is it sure which.
    let latest =
        suspects.last().filter(|last| suspects.iter().all(|it| it.subject == last.subject));
    let latest = latest
        .cloned()
        .unwrap_or_else(|| Suspect { subject: pod.subject.clone(), ..Suspect::default() });
    suspects.push(Suspect {
        id: None,
        pod_uid: Some(&pod.uid),
        cgroup: None,
        chain: own_cgroup.and_then(|sample| usage.chain(&sample.path)),
        ended_by_oom: None,
        ..latest
    });
    suspects
}

/// A running container of no pod, such as Docker's.
pub fn of_lone<'a>(usage: &'a Usage, container: &'a Container) -> Suspect<'a> {
    Suspect {
        id: Some(&container.id),
        subject: container.subject.clone(),
        cgroup: container.cgroup.clone(),
        chain: container.cgroup.as_ref().and_then(|path| usage.chain(path)),
        ..Suspect::default()
    }
}

async fn ended_by_oom(inventory: &Inventory, id: &str) -> Option<SystemTime> {
    let status = inventory.sources.ask(async |it| Cri(it).container_status(id).await).await.ok()?;
    pods::time_of(status.finished_at).filter(|_| status.reason == "OOMKilled")
}
