//! Counts a pod's OOM kills, and gives each to a container.
//!
//! The count comes from the cgroups. The kernel's log, which leaves out the details of kills in quick
//! succession and is overwritten in time, CRI's exit reason and the shim's record add only what no
//! cgroup counts any more.

mod description;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use self::description::{News, describe};
use super::Cause;
use super::logs::{LoggedKill, Logs};
use super::runs::{PodEvidence, Run, Told, id_in, key_of};
use crate::level::pod_uid_of;

/// The kills that have not been told yet. A cause with a count of zero says more of an earlier one.
pub fn causes(evidence: &PodEvidence<'_>, logs: &Logs, told: &mut Told) -> Vec<Cause> {
    let removed = removed_runs(evidence, logs);
    let (before, mut news) = (told.kills(), Vec::new());
    for run in removed.iter().chain(&evidence.runs) {
        let is_killed = run.is_ended_by_oom(logs, evidence.has_unexplained_kill(told));
        let had_one = run.recorded.is_some()
            || run.ending.as_ref().is_some_and(|it| it.reason == "OOMKilled");
        let logged = run.kills_in(logs).count() as u64;
        let kills = run.counted.unwrap_or(0).max(logged).max((is_killed || had_one).into());
        let earlier = told.run(&run.id);
        let new = kills.saturating_sub(earlier.kills);
        if new > 0 || (is_killed && !earlier.is_killed) {
            told.kills_of_runs = told.kills_of_runs.saturating_add(new);
            let entry = told.run_mut(&run.id);
            (entry.kills, entry.is_killed) = (earlier.kills + new, is_killed);
            news.push((run, new, is_killed, earlier.kills));
        }
    }
    told.kills_counted = told.kills_counted.max(evidence.counted.unwrap_or(0));
    let ids = removed.iter().chain(&evidence.runs).map(|run| run.id.as_str());
    let known: BTreeSet<&str> = ids.chain(evidence.pod.ids()).map(key_of).collect();
    // A log that was not read may still have the kills of a removed run.
    told.runs.retain(|key, run| {
        known.contains(key.as_str()) || (run.kills > 0 && logs.kernel.is_none())
    });

    // The pod's counter may have shown a kill before anything said whose it was.
    let (mut left, mut causes) = (told.kills() - before, Vec::new());
    for (run, new, is_killed, earlier) in news {
        let count = new.min(left);
        left -= count;
        causes.push(describe(evidence, run, logs, News { count, earlier, is_killed }));
    }
    if left > 0 {
        add_unattributed(evidence, logs, left, &mut causes);
    }
    causes
}

/// Whether a kill is so fresh that the container's end, or even its start, has not been listed yet.
/// Its cgroup is gone by then, so for a moment nothing tells its limit.
pub fn is_unsettled(evidence: &PodEvidence<'_>, logs: &Logs, now: SystemTime) -> bool {
    const LISTED_WITHIN: Duration = Duration::from_secs(5);
    let is_fresh = |logged: &LoggedKill| {
        logged
            .time
            .and_then(|time| now.duration_since(time).ok())
            .is_some_and(|age| age < LISTED_WITHIN)
    };
    let removed = removed_runs(evidence, logs);
    let mut runs = removed.iter().chain(&evidence.runs);
    runs.any(|run| {
        run.ending.is_none()
            && run.memory_limit.is_none()
            && run.counted.is_none()
            && run.kills_in(logs).any(is_fresh)
    })
}

/// In a pod of one container they are that container's, and most likely like its other kills.
fn add_unattributed(evidence: &PodEvidence<'_>, logs: &Logs, count: u64, causes: &mut Vec<Cause>) {
    let run = like_the_others(evidence);
    let same = causes.iter_mut().rfind(|it| it.finding.subject.as_ref() == Some(&run.subject));
    match same {
        Some(cause) => cause.count = cause.count.map(|it| it.saturating_add(count)),
        None => causes.push(describe(evidence, &run, logs, News { count, ..News::default() })),
    }
}

/// Stands for a run that has been removed. Only if all containers have one name is it sure whose.
fn like_the_others(evidence: &PodEvidence<'_>) -> Run<'static> {
    let containers = || evidence.runs.iter().filter(|run| !run.is_sandbox);
    match containers().next_back().filter(|last| containers().all(|it| it.subject == last.subject))
    {
        Some(last) => {
            let memory_limit = containers().rev().find_map(|run| run.memory_limit);
            Run { subject: last.subject.clone(), memory_limit, ..Run::default() }
        }
        None => Run { subject: evidence.pod.subject.clone(), ..Run::default() },
    }
}

/// The runs of which only the kernel's log is left.
fn removed_runs(evidence: &PodEvidence<'_>, logs: &Logs) -> Vec<Run<'static>> {
    let mut removed: Vec<Run<'_>> = Vec::new();
    for logged @ LoggedKill { kill, .. } in logs.kernel.iter().flat_map(|log| &log.kills) {
        let Some(path) = &kill.victim_cgroup else { continue };
        if pod_uid_of(path).as_ref() != Some(&evidence.pod.uid)
            || evidence.runs.iter().chain(&removed).any(|run| run.is_victim_of(logged))
        {
            continue;
        }
        let id = id_in(path).or(path.rsplit('/').next()).unwrap_or_default().to_owned();
        let mut run = Run { id, cgroup: Some(path.clone()), ..like_the_others(evidence) };
        // CRI keeps nothing of a sandbox that did not start, but the kubelet names its pod.
        if evidence.pod.sandboxes.is_empty() && evidence.chain.is_some() && evidence.runs.is_empty()
        {
            (run.subject, run.is_sandbox) = (evidence.pod.subject_of("sandbox"), true);
        }
        removed.push(run);
    }
    removed
}

#[cfg(test)]
mod tests {
    use super::super::runs::examples::{kill, logs, of_one_run, pod};
    use super::*;
    use crate::usage::examples::{OWN, POD};

    fn counts(evidence: &PodEvidence<'_>, logs: &Logs, told: &mut Told) -> Vec<u64> {
        causes(evidence, logs, told).iter().filter_map(|cause| cause.count).collect()
    }

    #[test]
    fn the_cgroup_counts_what_the_log_leaves_out_and_each_kill_is_told_once() {
        let (pod, mut told) = (pod(true, &["1app"]), Told::default());
        let (mut evidence, logs) =
            (of_one_run(&pod, None, ""), logs(&[kill(OWN, OWN, 24, 50)], &[]));
        for (counted, new) in [(10, vec![10]), (10, vec![]), (1000, vec![990])] {
            (evidence.runs[0].counted, evidence.counted) = (Some(counted), Some(counted));
            assert_eq!(counts(&evidence, &logs, &mut told), new);
        }
    }

    #[test]
    fn a_kill_that_the_log_leaves_out_does_not_get_an_earlier_ones_date() {
        let (pod, mut told) = (pod(true, &["1app"]), Told::default());
        let (mut evidence, logs) =
            (of_one_run(&pod, None, ""), logs(&[kill(OWN, OWN, 24, 50)], &[]));
        for (counted, is_dated) in [(1, true), (2, false)] {
            evidence.runs[0].counted = Some(counted);
            assert_eq!(causes(&evidence, &logs, &mut told)[0].time.is_some(), is_dated);
        }
    }

    #[test]
    fn a_fresh_kill_waits_until_its_container_is_seen_to_run_or_to_have_ended() {
        let (pod, logs) = (pod(true, &["1app"]), logs(&[kill(OWN, POD, 24, 100)], &[]));
        let killed = logs.kernel.as_ref().unwrap().kills[0].time.unwrap();
        let after = |seconds| killed + Duration::from_secs(seconds);
        let unlisted = PodEvidence { runs: Vec::new(), ..of_one_run(&pod, None, "") };
        assert!(
            is_unsettled(&unlisted, &logs, after(1)) && !is_unsettled(&unlisted, &logs, after(5))
        );
        let mut listed = of_one_run(&pod, None, "");
        (listed.runs[0].counted, listed.runs[0].memory_limit) = (None, None);
        assert!(is_unsettled(&listed, &logs, after(1)));
        listed.runs[0].counted = Some(1);
        assert!(!is_unsettled(&listed, &logs, after(1)));
        assert!(!is_unsettled(&of_one_run(&pod, Some(137), "OOMKilled"), &logs, after(1)));
    }

    #[test]
    fn a_crash_loop_counts_the_runs_that_nothing_is_left_of() {
        let pod = pod(true, &["1app"]);
        let evidence = PodEvidence { counted: Some(5), ..of_one_run(&pod, Some(137), "OOMKilled") };
        let logs = logs(&[kill(&format!("{POD}/gone"), POD, 24, 50), kill(OWN, POD, 24, 100)], &[]);
        let found =
            super::super::folding::fold(causes(&evidence, &logs, &mut Told::default()), false);
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.count)), [Some(5)]);
    }

    #[test]
    fn a_kill_that_the_pod_counted_first_is_not_told_again_for_its_container() {
        let (pod, mut told, logs) = (pod(true, &["1app"]), Told::default(), Logs::default());
        let first = PodEvidence { counted: Some(1), ..of_one_run(&pod, None, "") };
        assert_eq!(counts(&first, &logs, &mut told), [1]);
        let then = PodEvidence { counted: Some(1), ..of_one_run(&pod, Some(137), "OOMKilled") };
        assert_eq!(counts(&then, &logs, &mut told), [0]);
        assert_eq!(counts(&then, &logs, &mut told), [0; 0]);
    }

    #[test]
    fn after_a_reboot_the_counters_start_again_and_old_runs_stay_told() {
        let (pod, mut told, logs) = (pod(true, &["1app"]), Told::default(), logs(&[], &[]));
        let mut evidence =
            PodEvidence { counted: Some(4), ..of_one_run(&pod, Some(137), "OOMKilled") };
        assert_eq!(counts(&evidence, &logs, &mut told), [4]);
        told.enter_boot("next");
        evidence.counted = Some(1);
        assert_eq!(counts(&evidence, &logs, &mut told), [1]);
    }

    #[test]
    fn another_pods_kill_is_not_this_ones() {
        let pod = pod(true, &["1app"]);
        let logs = logs(&[kill("/kubepods/pod2/other", "/kubepods", 300, 100)], &[]);
        assert_eq!(
            counts(&of_one_run(&pod, Some(137), "Error"), &logs, &mut Told::default()),
            [0; 0]
        );
    }
}
