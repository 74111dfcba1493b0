//! A container's end that was no OOM kill, with what the node shows of who caused it.

mod eviction;
mod exit;

use std::time::SystemTime;

use self::eviction::{evicted, eviction_of};
use self::exit::Exit;
use super::Cause;
use super::logs::Logs;
use super::runs::{Ending, PodEvidence, Run, SIGKILLED, Told};
use crate::pods::Pod;

pub const EXITED: &str = "exited";
pub const EVICTED: &str = "evicted";

/// Whether the daemons' logs could add to what is known.
pub fn needs_daemon_log(evidence: &PodEvidence<'_>, logs: &Logs, told: &Told) -> bool {
    let is_unexplained = |run: &Run<'_>| {
        let is_logged = |it: &Ending| run.kills_in(logs).any(|kill| kill.precedes(it.time));
        run.ending.as_ref().is_some_and(|ending| match ending.code {
            // An init container has one run. Any other may have been stopped by a probe.
            0 => evidence.has_other_runs(run),
            code => code != SIGKILLED || !is_logged(ending),
        })
    };
    (has_ended(evidence.pod) && !told.is_evicted) || evidence.runs.iter().any(is_unexplained)
}

pub fn has_ended(pod: &Pod) -> bool {
    pod.subject.namespace.is_some() && pod.subject.pod.is_some() && pod.ready_sandbox().is_none()
}

/// The ends that have not been told yet; a routine one has the status `pass`. Given the time `now`,
/// it leaves a stop for later while its reason may still show.
pub fn causes(
    evidence: &PodEvidence<'_>,
    logs: &Logs,
    told: &mut Told,
    now: Option<SystemTime>,
) -> Vec<Cause> {
    let eviction = eviction_of(evidence, logs).filter(|_| !told.is_evicted);
    let mut causes = Vec::from_iter(eviction.map(|it| evicted(evidence, it)));
    told.is_evicted |= eviction.is_some();
    for run in evidence.runs.iter().filter(|run| !run.is_sandbox) {
        let Some(ending) = run.ending.as_ref().filter(|_| !told.run(&run.id).has_ended) else {
            continue;
        };
        let is_a_kill_unexplained = evidence.has_unexplained_kill(told);
        let exit = Exit { evidence, run, ending, logs, is_a_kill_unexplained };
        if now.is_some_and(|now| exit.is_undecided(now)) {
            continue;
        }
        told.run_mut(&run.id).has_ended = true;
        let is_evicted = told.is_evicted && exit.stop().is_some();
        if !is_evicted && !told.run(&run.id).is_killed {
            causes.extend(exit.cause());
        }
    }
    causes
}

#[cfg(test)]
mod tests {
    use super::super::runs::examples::{at, kill, logs, of_one_run, pod};
    use super::*;
    use crate::causes::logs::Holder;
    use crate::usage::examples::{OWN, POD};

    const STOP: &str = r#"level=info msg="StopContainer for \"1app\" with timeout 30 (s)"
level=info msg="Stop container \"1app\" with signal terminated""#;
    const KILL: &str = r#"level=info msg="Kill container \"1app\"""#;
    const PROBE: &str =
        r#""Probe failed" probeType="Liveness" pod="shop/web" podUID="1" containerName="app""#;
    const EVICTION: &str = r#""Eviction manager: pod is evicted successfully" pod="shop/web""#;

    /// Both kinds of cause, as `why` asks for them.
    fn said(is_ready: bool, code: i32, reason: &str, logs: &Logs) -> Vec<String> {
        let ids: &[_] = if is_ready { &["1app", "2app"] } else { &["1app"] };
        said_of(&pod(is_ready, ids), code, reason, logs)
    }

    fn said_of(pod: &Pod, code: i32, reason: &str, logs: &Logs) -> Vec<String> {
        said_from(&of_one_run(pod, Some(code), reason), logs)
    }

    fn said_from(evidence: &PodEvidence<'_>, logs: &Logs) -> Vec<String> {
        let mut told = Told::default();
        let mut all = super::super::oom::causes(evidence, logs, &mut told);
        all.extend(causes(evidence, logs, &mut told, None));
        assert_eq!(causes(evidence, logs, &mut told, None), []);
        all.iter()
            .map(|Cause { finding, .. }| {
                format!("{} {}: {}", finding.status, finding.id, finding.message)
            })
            .collect()
    }

    #[track_caller]
    fn ensure(said: Vec<String>, expected: &[[&str; 2]]) {
        let matches = |(line, [start, part]): (&String, &[&str; 2])| {
            line.starts_with(start) && line.contains(part)
        };
        assert!(
            said.len() == expected.len() && said.iter().zip(expected).all(matches),
            "{said:#?}"
        );
    }

    #[test]
    fn exit_137_is_put_down_to_what_the_logs_show() {
        let oomd = format!("systemd-oomd[1]: Killed {POD} due to memory pressure");
        ensure(
            said(true, 137, "Error", &logs(&[], &[PROBE, STOP, KILL])),
            &[["fail exited", "liveness probe had failed; it outlasted its grace period of 30 s"]],
        );
        ensure(
            said(true, 137, "Error", &logs(&[], &[STOP, KILL])),
            &[["fail exited", "while its pod ran on"]],
        );
        ensure(
            said(false, 137, "Error", &logs(&[], &[STOP, KILL])),
            &[["warn exited", "with its pod; it outlasted"]],
        );
        ensure(said(true, 137, "Error", &logs(&[], &[&oomd])), &[["fail exited", "systemd-oomd"]]);
        ensure(said(true, 137, "Error", &logs(&[], &[])), &[["fail exited", "logged no stop"]]);
        let too_late = STOP.lines().next().unwrap();
        ensure(
            said(true, 137, "Error", &logs(&[], &[too_late])),
            &[["fail exited", "logged no stop"]],
        );
        ensure(said(true, 137, "Error", &Logs::default()), &[["fail exited", "sender is unknown"]]);
        ensure(
            said(true, 137, "Error", &logs(&[kill(OWN, OWN, 24, 99)], &[])),
            &[["fail oom-killed", "ended with it"]],
        );
        ensure(
            said(false, 137, "Error", &logs(&[], &[STOP, KILL, EVICTION])),
            &[["fail evicted", "storage limit"]],
        );
    }

    #[test]
    fn an_earlier_kill_of_a_child_is_not_the_reason() {
        for (code, lines) in [(143, &[STOP][..]), (137, &[STOP, KILL]), (137, &[])] {
            let said = said(true, code, "OOMKilled", &logs(&[kill(OWN, OWN, 24, 20)], lines));
            ensure(said, &[["fail oom-killed", "ran on"], ["fail exited", &code.to_string()]]);
        }
        let said = said(true, 1, "OOMKilled", &logs(&[kill(OWN, OWN, 24, 99)], &[]));
        ensure(said, &[["fail oom-killed", "child"], ["fail exited", "which may be why"]]);
    }

    #[test]
    fn a_routine_end_is_no_failure() {
        ensure(said(true, 0, "Completed", &logs(&[], &[])), &[]);
        ensure(said(false, 255, "Unknown", &logs(&[], &[])), &[]);
        ensure(said(false, 143, "Error", &logs(&[], &[STOP])), &[["pass exited", "with its pod"]]);
        // An earlier pod of the same name was evicted.
        ensure(said(true, 0, "Completed", &logs(&[], &[EVICTION])), &[]);
        ensure(
            said(true, 0, "Completed", &logs(&[], &[PROBE, STOP])),
            &[["fail exited", "liveness"]],
        );
    }

    #[test]
    fn a_stop_that_repeats_is_told_although_it_exits_with_0() {
        ensure(said(true, 0, "Completed", &logs(&[], &[STOP])), &[["warn exited", "liveness"]]);
        ensure(said(false, 0, "Completed", &logs(&[], &[STOP])), &[]);
    }

    #[test]
    fn the_stops_of_a_shutdown_are_routine_after_the_reboot() {
        let mut pod = pod(true, &["1app", "2app"]);
        (pod.sandboxes[0].created, pod.containers[1].created) = (Some(at(200)), Some(at(201)));
        for (code, lines) in [(2, &[STOP][..]), (143, &[]), (137, &[])] {
            ensure(
                said_of(&pod, code, "Error", &logs(&[], lines)),
                &[["pass exited", "with its pod"]],
            );
        }
        ensure(
            said_of(&pod, 1, "Error", &logs(&[], &[])),
            &[["fail exited", "nothing on the node"]],
        );
    }

    #[test]
    fn without_the_logs_nothing_is_ruled_out() {
        ensure(
            said(true, 137, "Error", &Logs::default()),
            &[["fail exited", "no OOM kill is known"]],
        );
        ensure(said(false, 2, "Error", &Logs::default()), &[["warn exited", "sender is unknown"]]);
    }

    #[test]
    fn an_exit_137_that_may_be_the_pods_counted_kill_is_not_put_down_to_another_program() {
        let pod = pod(true, &["1app"]);
        let evidence = PodEvidence { counted: Some(1), ..of_one_run(&pod, Some(137), "Error") };
        ensure(
            said_from(&evidence, &Logs { kernel: None, ..logs(&[], &[]) }),
            &[["fail oom-killed", ""], ["fail exited", "OOM kill, which may be this one"]],
        );
        ensure(
            said_from(&evidence, &logs(&[], &[])),
            &[["fail oom-killed", ""], ["fail exited", "not by the kernel's OOM killer"]],
        );
    }

    #[test]
    fn a_large_victim_may_take_long_to_die() {
        let mut logged = kill(OWN, OWN, 24, 70);
        logged.holders.push(Holder { pid: logged.kill.pid, bytes: 30 << 30, ..Holder::default() });
        ensure(
            said(true, 137, "Error", &logs(&[logged], &[])),
            &[["fail oom-killed", "ended with it"]],
        );
    }

    #[test]
    fn the_agent_waits_to_see_what_a_stop_was_for() {
        let logs = logs(&[], &[STOP]);
        for (ids, now, count) in
            [(&["1app"][..], 185, 0), (&["1app"], 200, 1), (&["1app", "2app"], 105, 1)]
        {
            let pod = pod(true, ids);
            let found = causes(
                &of_one_run(&pod, Some(143), "Error"),
                &logs,
                &mut Told::default(),
                Some(at(now)),
            );
            assert_eq!(found.len(), count);
        }
    }
}
