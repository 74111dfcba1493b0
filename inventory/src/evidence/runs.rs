//! The runs of a pod's containers: how each has ended, and the kills that their cgroups count.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cgward_policy::causes::runs::{Ending, PodEvidence, Run, Told};
use cgward_policy::level::{Level, pod_uid_of};
use cgward_policy::path::possible_locations;
use cgward_policy::pod_limits::Amounts;
use cgward_policy::pods::{Member, Pod, State};
use cgward_policy::table::Role;
use cgward_policy::usage::Usage;
use cgward_proto::containerd::CRI_NAMESPACE;
use cgward_proto::cri::Cri;

use crate::pods::time_of;
use crate::{Inventory, in_flight};

/// Asks containerd about each end that has not been told. `exits` has those of removed containers.
pub async fn of_pod<'a>(
    inventory: &Inventory,
    pod: &'a Pod,
    told: &Told,
    exits: &BTreeMap<String, Ending>,
) -> PodEvidence<'a> {
    let run = async |member: &Member| {
        let (id, is_sandbox) = (&member.id, pod.sandboxes.iter().any(|it| it.id == member.id));
        let mut run = Run {
            id: id.clone(),
            subject: pod.subject_of(&member.name),
            is_sandbox,
            ..Run::default()
        };
        run.pid = inventory.of_cri(id).map(|task| task.container.pid);
        if member.state != State::Exited || is_sandbox || told.run(id).has_ended {
            return run;
        }
        run.ending = ending_of(inventory, id).await.or_else(|| exits.get(id).cloned());
        if run.ending.as_ref().is_some_and(|it| it.code != 0 || it.reason == "OOMKilled")
            && let Ok(spec) = inventory.sources.spec(CRI_NAMESPACE, id).await
        {
            let asked = possible_locations(&spec.cgroups_path, id, false).into_iter().next();
            run.cgroup = asked.map(|location| location.path);
            run.memory_limit = Amounts::in_spec(&spec).and_then(|amounts| amounts.memory);
        }
        run
    };
    PodEvidence { pod, runs: in_flight::each(pod.members(), run).await, chain: None, counted: None }
}

async fn ending_of(inventory: &Inventory, id: &str) -> Option<Ending> {
    let status = inventory.sources.ask(async |it| Cri(it).container_status(id).await).await.ok()?;
    let time = |nanoseconds| time_of(nanoseconds).filter(|_| nanoseconds > 0);
    let (started, time) = (time(status.started_at), time(status.finished_at)?);
    Some(Ending { code: status.exit_code, reason: status.reason, time, started })
}

/// Adds the cgroups that are left of the pods.
pub fn add_cgroups<'a>(pods: &mut [PodEvidence<'a>], usage: &'a Usage) {
    let kills = usage.oom_kills();
    let of_containers =
        usage.containers.iter().filter_map(|it| Some((it.id.as_str(), it.cgroup.as_deref()?)));
    let of_containers: BTreeMap<&str, &str> = of_containers.collect();
    let of_pods = usage.samples.values().filter(|sample| sample.level == Level::Pod);
    let of_pods: BTreeMap<String, &str> =
        of_pods.filter_map(|it| Some((pod_uid_of(&it.path)?, it.path.as_str()))).collect();
    for evidence in pods {
        let path = of_pods.get(&evidence.pod.uid);
        evidence.chain = path.and_then(|path| usage.chain(path));
        evidence.counted = path.and_then(|path| kills.get(path).copied());
        for run in &mut evidence.runs {
            let Some(path) = of_containers.get(run.id.as_str()) else { continue };
            (run.cgroup, run.chain) = (Some((*path).to_owned()), usage.chain(path));
            run.counted = kills.get(path).copied();
            let limit = run.chain.as_ref().and_then(|chain| chain.own.limit(Role::MemoryLimit));
            run.memory_limit = limit.map(|limit| limit.amount());
        }
    }
}

/// The earliest end that has not been told.
pub fn first_end(evidence: &PodEvidence<'_>) -> Option<SystemTime> {
    evidence.runs.iter().filter_map(|run| Some(run.ending.as_ref()?.time)).min()
}
