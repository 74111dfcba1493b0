//! Cgroups that should be gone: those of removed pods, and removed ones that the kernel still keeps.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use cgward_host::cgroup::counter;
use cgward_node::kubelet::RunningKubelet;
use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::drift::{Drift, DriftId};
use cgward_policy::finding::{Finding, Status};
use cgward_policy::level::{KubeletCgroup, Level};
use cgward_policy::pods::Pod;

use crate::Sources;

/// The kubelet makes a pod's cgroup a moment before its directory, and tries to remove it every two seconds.
const LEAKED_AFTER: Duration = Duration::from_secs(600);
/// Hundreds are normal. The kernel has only 65,535 ids for memory cgroups.
const HARMFUL_DYING: u64 = 10_000;

pub fn leaked_pods(
    sources: &Sources,
    parent: &str,
    pods: &[Pod],
    kubelet: &RunningKubelet,
) -> Vec<Drift> {
    let known: BTreeSet<&str> = pods.iter().map(|pod| pod.uid.as_str()).collect();
    let is_leaked = |path: &String| {
        let Some(KubeletCgroup::Pod { uid, .. }) = KubeletCgroup::at(path) else { return false };
        let age =
            || fs::metadata(sources.directory_of(path)?).ok()?.modified().ok()?.elapsed().ok();
        !known.contains(uid.as_str()) && kubelet.has_cleaned_up(&uid) && age() > Some(LEAKED_AFTER)
    };
    let finding = |path| {
        let message = "its pod is gone, and the kubelet has not been able to remove the cgroup";
        let finding = Finding::new(DriftId::CgroupLeaked.name(), Status::Warn, message)
            .with_remedy("end the processes that are left in it, and remove the cgroups below it");
        Drift::on("cgroup", Finding { level: Some(Level::Pod), cgroup: Some(path), ..finding })
    };
    sources.children_of(parent).into_iter().filter(is_leaked).map(finding).collect()
}

pub fn dying_cgroups(sources: &Sources) -> Option<Drift> {
    let dying = match sources.host.mounts().ok()?.version() {
        V2 => dying_on_v2(&sources.cgroup_file("/", "cgroup.stat")?),
        V1 => dying_on_v1(&sources.kernel_file("/proc/cgroups")?, || count_from(sources, "/")),
    };
    let message = format!(
        "{} removed memory cgroups are still kept by the kernel, which slows every reading of statistics",
        dying.filter(|&count| count >= HARMFUL_DYING)?
    );
    let finding = Finding::new(DriftId::CgroupsDying.name(), Status::Warn, message).with_remedy(
        "find what starts containers or units so often; dropping the page cache frees most of them",
    );
    Some(Drift::on(
        "cgroup",
        Finding { level: Some(Level::Node), cgroup: Some("/".to_owned()), ..finding },
    ))
}

fn dying_on_v2(stat: &str) -> Option<u64> {
    counter(stat, "nr_dying_subsys_memory").or_else(|| counter(stat, "nr_dying_descendants"))
}

/// The kernel's count includes the dying ones. Counting the others is slow, so it is done only if it matters.
fn dying_on_v1(proc_cgroups: &str, count_live: impl Fn() -> u64) -> Option<u64> {
    let row = proc_cgroups.lines().find_map(|line| line.strip_prefix("memory\t"))?;
    let all: u64 = row.split('\t').nth(1)?.parse().ok()?;
    (all >= HARMFUL_DYING).then(|| all.saturating_sub(count_live()))
}

fn count_from(sources: &Sources, top: &str) -> u64 {
    let (mut count, mut pending) = (0, vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        count += 1;
        pending.extend(sources.children_of(&path));
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dying_cgroups_are_counted_on_both_versions() {
        assert_eq!(dying_on_v2("nr_descendants 9\nnr_dying_descendants 70\n"), Some(70));
        assert_eq!(dying_on_v2("nr_dying_descendants 70\nnr_dying_subsys_memory 60\n"), Some(60));
        assert_eq!(dying_on_v1("cpu\t2\t9\t1\nmemory\t3\t68680\t1\n", || 240), Some(68_440));
        assert_eq!(dying_on_v1("memory\t3\t300\t1\n", || unreachable!()), None);
    }
}
