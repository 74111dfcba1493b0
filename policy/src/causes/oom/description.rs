//! Says of an OOM kill whose limit fired, what filled it, and what died.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::causes::logs::{Holder, LoggedKill, Logs};
use crate::causes::runs::{Ending, PodEvidence, Run};
use crate::causes::{Cause, MEMORY_LIMIT, MEMORY_REQUEST, is_nearly_full, listed};
use crate::finding::{Finding, Status};
use crate::level::Level;
use crate::oom::{Kill, OomScope, Victim};
use crate::quantity::bytes;
use crate::table::Role;
use crate::text::Timestamp;
use crate::usage::{Chain, MemoryUse, Sample};

const TMPFS: &str = "tmpfs files or shared memory";

#[derive(Clone, Copy, Default)]
pub struct News {
    pub count: u64,
    /// The run's kills that have been told before.
    pub earlier: u64,
    pub is_killed: bool,
}

pub fn describe(evidence: &PodEvidence<'_>, run: &Run<'_>, logs: &Logs, news: News) -> Cause {
    let News { count, earlier, is_killed } = news;
    let latest = run.kills_in(logs).next_back();
    // A report that was left out would have been like the last one that was not.
    let reported = run.kills_in(logs).rfind(|it| it.kill.scope.is_some());
    let (inferred, doubt) = from_counters(evidence, run);
    let kill = match (reported, latest) {
        (Some(reported), _) => reported.kill.clone(),
        (None, Some(latest)) => {
            Kill { scope: inferred.scope, limit: inferred.limit, ..latest.kill.clone() }
        }
        (None, None) => inferred,
    };
    let name = run.subject.container.as_deref().unwrap_or_default();
    let victim = Victim {
        cgroup: run.cgroup.as_ref().or(kill.victim_cgroup.as_ref()).map_or("", String::as_str),
        memory_limit: run.memory_limit,
        is_alone: evidence.pod.running_beside(name).next().is_none(),
    };
    let recorded = run.recorded.filter(|_| reported.is_none());
    let mut cause = Cause::from(match recorded {
        Some(event) => Finding { status: Status::Fail, ..event.note.finding.clone() },
        None => kill.finding(victim, Status::Fail),
    });
    cause.finding.cgroup.take_if(|cgroup| cgroup.is_empty());
    cause.finding.bound_by.take_if(|cgroup| cgroup.is_empty());
    // A pod of one container has that container's limit, which is not known of a removed one.
    let is_removed = run.ending.is_none() && run.chain.is_none() && !run.is_sandbox;
    if cause.finding.level == Some(Level::Pod) && is_removed && run.memory_limit.is_none() {
        cause.finding.level = None;
        cause.finding.remedy = Some(format!("raise {MEMORY_LIMIT}, or use less"));
    }
    let level = cause.finding.level;
    cause.value = kill
        .limit
        .or(run.memory_limit.filter(|_| level == Some(Level::Container)))
        .map(|it| it.to_string());
    let is_the_pods = level.is_none_or(|level| level <= Level::Pod);
    cause.field = Some(if is_the_pods { MEMORY_LIMIT } else { MEMORY_REQUEST }.to_owned());

    let mut clauses = Vec::from_iter(doubt.filter(|_| level.is_none()));
    let mut remedies = Vec::from_iter(cause.finding.remedy.take());
    let filled = what_filled(reported, evidence.chain.as_ref(), kill.limit.or(run.memory_limit));
    if filled.as_ref().is_some_and(|it| it.contains(TMPFS)) && is_the_pods {
        remedies = vec![format!(
            "delete the files in its tmpfs, such as an emptyDir with `medium: Memory`, or raise {MEMORY_LIMIT} \
             by their size; they outlast a restart of the container, and go only with the pod"
        )];
    }
    match reported.filter(|_| !is_the_pods) {
        Some(reported) => clauses.extend(who_held(&reported.holders)),
        None => clauses.extend(filled.filter(|_| is_the_pods)),
    }
    let has_not_started = run.is_sandbox || run.ending.as_ref().is_some_and(Ending::is_start_error);
    // runc goes by `exe` until it has named itself.
    let is_runtime = kill.process.as_deref().is_some_and(|name| {
        name.starts_with("runc:[")
            || ["runc", "crun"].contains(&name)
            || (name == "exe" && has_not_started)
    });
    let is_running = run.counted.is_some();
    if run.is_sandbox || (is_runtime && (!is_running || latest.is_some_and(|it| it.is_group))) {
        let what = if run.is_sandbox { "the pod's sandbox" } else { "the container" };
        clauses.push(match is_runtime {
            true => format!(
                "that was the runtime, while it started {what}, so the application did not run"
            ),
            false => format!("that was {what}, not the application"),
        });
        if is_the_pods && remedies.iter().all(|it| !it.contains("tmpfs")) {
            remedies = vec![format!(
                "raise {MEMORY_LIMIT}, which is too small even to start; check its unit, as in 64Mi"
            )];
        }
    } else if latest.is_some_and(|it| it.is_group) {
        clauses.push(
            "all of the container's processes were killed with it, since memory.oom.group is set"
                .to_owned(),
        );
        remedies.push(
            "to lose only the one process, set the kubelet's singleProcessOOMKill".to_owned(),
        );
    } else if is_killed || (latest.is_some() && run.pid == Some(kill.pid)) {
        clauses.push("the container ended with it".to_owned());
    } else if is_running || run.ending.is_some() {
        clauses.push("that was a child process, and the container ran on".to_owned());
    }
    cause.finding.message.extend(clauses.iter().map(|clause| format!("; {clause}")));
    cause.finding.remedy = Some(remedies.join("; "));

    let at_its_end = run.ending.as_ref().filter(|_| is_killed).map(|ending| ending.time);
    let untold = run.kills_in(logs).skip(earlier.try_into().unwrap_or(usize::MAX));
    let times: Vec<_> = untold.filter_map(|it| it.time).collect();
    // The log's clock can drift from the wall clock, by which CRI and the shim go.
    let time = at_its_end.or(times.last().copied()).or(recorded.and_then(|it| it.at()));
    let first_time = times.first().copied().filter(|_| count > 1).or(time).min(time).map(Timestamp);
    let cause = cause.of(Some(run.id.as_str()).filter(|id| !id.is_empty()), &run.subject);
    Cause { first_time, ..cause.occurred(count, time) }
}

/// Whose limit fired, as far as undated counters show it, or else what they suggest.
fn from_counters(evidence: &PodEvidence<'_>, run: &Run<'_>) -> (Kill, Option<String>) {
    let by = |path: &str, limit| Kill {
        scope: Some(OomScope::Cgroup(path.to_owned())),
        limit,
        ..Kill::default()
    };
    let limit_of = |sample: &Sample| Some(sample.limit(Role::MemoryLimit)?.amount());
    let has_fired = |sample: &&Sample| {
        let details = sample.latest.details();
        // cgroup v1 shows only that a limit was reached.
        let was_reached = || details.most_memory >= limit_of(sample) && limit_of(sample).is_some();
        details.own_ooms.map_or_else(was_reached, |count| count > 0)
    };
    let Some(chain) = run.chain.as_ref().or(evidence.chain.as_ref()) else {
        return Default::default();
    };
    let mut nearby = chain.samples().filter(|it| it.level <= Level::Pod);
    let ooms_in_pod = evidence.chain.as_ref().and_then(|pod| pod.own.latest.details().kills?.ooms);
    match nearby.find(has_fired) {
        // The pod's limit may have fired for another container's kill.
        Some(pod) if pod.level == Level::Pod && is_shared(evidence, run) => {
            let limit = limit_of(pod).map(bytes).unwrap_or_default();
            (
                Kill::default(),
                Some(format!(
                    "the pod's limit of {limit} may have, or it fired for another container"
                )),
            )
        }
        Some(sample) => (by(&sample.path, limit_of(sample)), None),
        // Then it was the limit of a cgroup that has been removed.
        None if ooms_in_pod > Some(0) && run.counted.is_none() => match &run.cgroup {
            Some(own) => (by(own, run.memory_limit), None),
            None => (
                Kill::default(),
                Some("it was that of a container which has been removed".to_owned()),
            ),
        },
        None if ooms_in_pod == Some(0) && !chain.samples().any(|it| has_fired(&it)) => {
            (Kill { scope: Some(OomScope::Node), ..Kill::default() }, None)
        }
        None => (Kill::default(), ooms_in_pod.map(|_| "it was none of the pod's own".to_owned())),
    }
}

fn is_shared(evidence: &PodEvidence<'_>, run: &Run<'_>) -> bool {
    let name = run.subject.container.as_ref();
    evidence.counted > run.counted
        && evidence.pod.containers.iter().any(|it| Some(&it.name) != name)
        && name.is_some()
}

/// From the kernel's report. Without one, only a tmpfs still holds what it held.
fn what_filled(
    reported: Option<&LoggedKill>,
    pod: Option<&Chain<'_>>,
    limit: Option<u64>,
) -> Option<String> {
    let Some(MemoryUse { heap, files, tmpfs, kernel, sockets, huge_pages }) =
        reported.map(|it| it.used).filter(|used| *used != MemoryUse::default())
    else {
        let tmpfs = pod?.own.latest.details().memory_use.tmpfs;
        return is_nearly_full(2 * tmpfs, limit?)
            .then(|| format!("the pod now has {} of {TMPFS}", bytes(tmpfs)));
    };
    // Before Linux 6.13, the report leaves out huge pages that count as memory.
    let listed =
        [heap, files, kernel, sockets, huge_pages].into_iter().fold(0, u64::saturating_add);
    let unlisted = reported.and_then(|it| it.kill.limit).map_or(0, |it| it.saturating_sub(listed));
    let mut parts = [
        (heap, "heap"),
        (files.saturating_sub(tmpfs), "page cache"),
        (tmpfs, TMPFS),
        (kernel, "kernel memory"),
        (sockets, "socket buffers"),
        (huge_pages, "huge pages"),
        (unlisted, "memory that the kernel does not list, such as huge pages"),
    ];
    parts.sort_by_key(|(amount, _)| Reverse(*amount));
    let notable = parts.iter().filter(|(amount, _)| *amount > 0 && *amount >= parts[0].0 / 3);
    let notable: Vec<_> =
        notable.map(|(amount, what)| format!("{} of {what}", bytes(*amount))).collect();
    Some(format!("it was filled by {}", notable.join(" and ")))
}

/// Neither the victim nor the process that asked for memory need be the one that had it.
fn who_held(holders: &[Holder]) -> Option<String> {
    let mut sums = BTreeMap::<String, u64>::new();
    for Holder { pid, process, bytes, owner } in holders {
        let sum = sums
            .entry(owner.clone().unwrap_or_else(|| format!("{process} (pid {pid})")))
            .or_default();
        *sum = sum.saturating_add(*bytes);
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, sum)| Reverse(*sum));
    let largest = sums.iter().take(3).map(|(name, sum)| format!("{name} with {}", bytes(*sum)));
    (!sums.is_empty()).then(|| format!("the most memory was held by {}", listed(largest)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::causes::runs::Told;
    use crate::causes::runs::examples::{kill, logs, of_one_run, pod};
    use crate::usage::examples::{NODE, OWN, POD, chain, killed};

    fn only(evidence: &PodEvidence<'_>, logs: &Logs) -> Cause {
        let mut causes = super::super::causes(evidence, logs, &mut Told::default());
        assert_eq!(causes.len(), 1, "{causes:?}");
        causes.remove(0)
    }

    fn said(code: Option<i32>, logged: LoggedKill) -> (String, String) {
        let finding =
            only(&of_one_run(&pod(true, &["1app"]), code, "OOMKilled"), &logs(&[logged], &[]))
                .finding;
        (finding.message, finding.remedy.unwrap())
    }

    #[test]
    fn it_says_what_filled_the_limit_and_what_died() {
        let used = |heap: u64, tmpfs: u64| MemoryUse {
            heap: heap << 20,
            files: tmpfs << 20,
            tmpfs: tmpfs << 20,
            ..MemoryUse::default()
        };
        let (message, _) =
            said(Some(137), LoggedKill { used: used(22, 1), ..kill(OWN, POD, 24, 100) });
        assert_eq!(
            message,
            "the kernel killed dd (pid 7): the container's memory limit of 24Mi fired; it was filled by 22Mi of heap; the container ended with it"
        );
        let (message, remedy) = said(
            Some(137),
            LoggedKill { used: used(2, 21), is_group: true, ..kill(OWN, POD, 24, 100) },
        );
        assert!(
            message.contains("filled by 21Mi of tmpfs")
                && message.contains("all of the container's"),
            "{message}"
        );
        assert!(remedy.contains("emptyDir") && remedy.contains("singleProcessOOMKill"), "{remedy}");
        let (message, _) = said(None, LoggedKill { used: used(4, 0), ..kill(OWN, POD, 24, 100) });
        assert!(
            message.contains("filled by 20Mi of memory that the kernel does not list"),
            "{message}"
        );
        assert!(said(Some(143), kill(OWN, POD, 24, 20)).0.ends_with("the container ran on"));
    }

    #[test]
    fn a_runtime_that_is_killed_is_not_told_to_use_less() {
        let mut logged = kill(OWN, OWN, 1, 100);
        logged.kill.process = Some("runc:[2:INIT]".into());
        let (message, remedy) = said(Some(137), logged);
        assert!(
            message.ends_with("so the application did not run")
                && remedy.contains("too small even to start")
        );
    }

    #[test]
    fn the_level_is_unknown_if_the_pods_limit_may_have_been_a_removed_containers() {
        let pod = pod(true, &[]);
        let evidence = PodEvidence { pod: &pod, runs: Vec::new(), chain: None, counted: None };
        let finding = only(&evidence, &logs(&[kill(OWN, POD, 24, 100)], &[])).finding;
        assert!(
            finding.level.is_none() && finding.message.contains("of 24Mi fired"),
            "{finding:?}"
        );
    }

    #[test]
    fn a_nodes_kill_names_who_held_the_memory() {
        let holder = |pid, mebibytes: u64, owner: Option<&str>| Holder {
            pid,
            process: "p".into(),
            bytes: mebibytes << 20,
            owner: owner.map(Into::into),
        };
        let holders = vec![
            holder(1, 200, None),
            holder(2, 150, Some("a/hog")),
            holder(3, 150, Some("a/hog")),
        ];
        let (message, _) = said(Some(137), LoggedKill { holders, ..kill(OWN, NODE, 600, 100) });
        assert!(message.contains("held by a/hog with 300Mi, p (pid 1) with 200Mi"), "{message}");
    }

    #[test]
    fn without_the_log_the_counters_show_whose_limit_and_give_no_date() {
        let (pod, mut samples) = (pod(true, &["1app"]), [killed(OWN, 1, 0), killed(POD, 1, 0)]);
        samples
            .iter_mut()
            .zip([0, 1])
            .for_each(|(it, ooms)| it.latest.details_mut().own_ooms = Some(ooms));
        samples[1].latest.details_mut().memory_use.tmpfs = 20 << 20;
        let mut evidence = PodEvidence {
            chain: Some(chain(&samples[1..])),
            counted: Some(1),
            ..of_one_run(&pod, Some(143), "OOMKilled")
        };
        let cause = only(&evidence, &Logs::default());
        assert_eq!((cause.finding.level, cause.time), (Some(Level::Container), None));
        assert!(cause.finding.message.contains("now has 20Mi of tmpfs"), "{cause:?}");

        let mut shared = pod.clone();
        shared
            .containers
            .push(crate::pods::Member { name: "log".into(), ..pod.containers[0].clone() });
        (evidence.pod, evidence.counted) = (&shared, Some(1));
        let finding = only(&evidence, &Logs::default()).finding;
        assert!(
            finding.level.is_none() && finding.message.contains("limit of 24Mi may have"),
            "{finding:?}"
        );
    }
}
