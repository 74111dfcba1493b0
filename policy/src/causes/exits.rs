//! A container's end that was no OOM kill, with what the node shows of who caused it.

use std::time::{Duration, SystemTime};

use super::logs::{Eviction, Logs, Stop};
use super::runs::{Ending, PodEvidence, Run, SIGKILLED, Sender, Told};
use super::{Cause, MEMORY_LIMIT, MEMORY_REQUEST};
use crate::finding::{Finding, Status};
use crate::level::Level;
use crate::pods::Pod;
use crate::quantity::bytes;
use crate::text::span;

pub const EXITED: &str = "exited";
pub const EVICTED: &str = "evicted";
const SIGTERMED: i32 = 143;
/// After a stop, the kubelet has started the container again or ended its pod within this time,
/// unless it is backing off.
const PATIENCE: Duration = Duration::from_secs(60);
/// Under cgroup v1, the runtime fails to set a limit below what it uses itself, and nothing is killed.
const LEAST_TO_START: u64 = 8 << 20;
/// The numbers that x86 and Arm share.
const SIGNALS: [(i32, &str); 10] = [
    (1, "SIGHUP"),
    (2, "SIGINT"),
    (3, "SIGQUIT"),
    (4, "SIGILL"),
    (6, "SIGABRT"),
    (7, "SIGBUS"),
    (9, "SIGKILL"),
    (11, "SIGSEGV"),
    (13, "SIGPIPE"),
    (15, "SIGTERM"),
];

/// Whether the daemons' logs could add to what is known.
pub fn needs_daemon_log(evidence: &PodEvidence<'_>, logs: &Logs, told: &Told) -> bool {
    let is_unexplained = |run: &Run<'_>| {
        let is_logged = |it: &Ending| run.kills_in(logs).any(|kill| kill.precedes(it.time));
        run.ending.as_ref().is_some_and(|ending| match ending.code {
            0 => evidence.is_restarted(run),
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
        let exit = Exit { evidence, run, ending, logs };
        let stop = exit.stop().filter(|_| !exit.is_of_the_pod() && !evidence.is_restarted(run));
        if stop.is_some()
            && exit.probe().is_none()
            && now.is_some_and(|now| now < ending.time + PATIENCE)
        {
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

fn eviction_of<'l>(evidence: &PodEvidence<'_>, logs: &'l Logs) -> Option<&'l Eviction> {
    let (pod, name) = (evidence.pod, evidence.pod.subject.to_string());
    // A StatefulSet's next pod has the same name.
    let created = pod.members().filter_map(|it| it.created).max();
    let is_its_own = |it: &&Eviction| it.pod == name && (it.time.is_none() || it.time >= created);
    logs.daemons.as_ref().filter(|_| has_ended(evidence.pod))?.evictions.iter().find(is_its_own)
}

fn evicted(evidence: &PodEvidence<'_>, eviction: &Eviction) -> Cause {
    let (why, level, field, remedy) = match eviction.resource {
        Some("memory") => (
            "the node's available memory fell below its eviction threshold; that is no OOM kill".to_owned(),
            Level::Node,
            MEMORY_REQUEST,
            "to what it uses, since the pods that exceed their request by most go first",
        ),
        Some(resource) => (
            format!("the node was short of {resource}"),
            Level::Node,
            "priorityClassName",
            "or have it use less, since the pods that use most go first",
        ),
        None => (
            "it logged no shortage on the node, which it omits when a pod exceeds its own storage limit".to_owned(),
            Level::Pod,
            "resources.limits.ephemeral-storage",
            "or the sizeLimit of its emptyDir; `kubectl describe pod` says which was exceeded",
        ),
    };
    let finding = Finding::new(EVICTED, Status::Fail, format!("the kubelet evicted it: {why}"));
    let cgroup = evidence.chain.as_ref().map(|chain| chain.own.path.clone());
    Cause::from(Finding { level: Some(level), cgroup, ..finding })
        .with_field(field)
        .with_remedy(format!("raise {field} {remedy}"))
        .of(None, &evidence.pod.subject)
        .occurred(1, eviction.time)
}

struct Exit<'a> {
    evidence: &'a PodEvidence<'a>,
    run: &'a Run<'a>,
    ending: &'a Ending,
    logs: &'a Logs,
}

impl Exit<'_> {
    fn stop(&self) -> Option<Stop> {
        match self.run.sender(self.logs)? {
            Sender::Stop(stop) => Some(stop),
            Sender::Userspace(_) => None,
        }
    }

    /// containerd logs something within a moment of each exit.
    fn is_logged(&self) -> bool {
        let begins = self.logs.daemons.as_ref().and_then(|log| log.begins);
        begins.is_some_and(|begins| begins <= self.ending.time + Duration::from_secs(5))
    }

    /// Whether it ended together with its pod.
    fn is_of_the_pod(&self) -> bool {
        has_ended(self.evidence.pod) && !self.evidence.is_restarted(self.run)
    }

    /// The kubelet logs a failed probe only from `-v=1`.
    fn probe(&self) -> Option<&'static str> {
        let grace = self.stop()?.grace.unwrap_or_default();
        let failed =
            self.logs.daemons.as_ref()?.failed_probes.get(&self.run.subject.to_string())?;
        // The stop follows the last failure at once, and lasts for at most its grace period.
        let is_near = |time: SystemTime| {
            time <= self.ending.time && self.ending.time <= time + grace + PATIENCE
        };
        let mut failed = failed.iter().filter(|(time, _)| *time >= self.ending.started);
        failed
            .rfind(|(time, _)| time.is_some_and(is_near))
            .map(|(_, kind)| *kind)
            .filter(|_| !self.is_of_the_pod())
    }

    fn cause(&self) -> Option<Cause> {
        let Ending { code, reason, time, .. } = self.ending;
        // containerd gives that reason to each container that a reboot has ended.
        if reason == "Unknown" || (*code == 0 && self.probe().is_none()) {
            return None;
        }
        let signal = SIGNALS.iter().find(|(number, _)| 128 + number == *code);
        let signal = signal.map(|(_, name)| format!(" ({name})")).unwrap_or_default();
        let (status, why, field, remedy) = self.explanation();
        let mut message =
            format!("it exited with {code}{signal}, and not by the kernel's OOM killer: {why}");
        let child = self.run.kills_in(self.logs).next_back().filter(|kill| kill.precedes(*time));
        if child.is_some() && self.run.sender(self.logs).is_none() {
            message += "; the kernel had killed one of its processes just before, which may be why";
        }
        let finding = Finding {
            cgroup: self.run.cgroup.clone(),
            level: Some(Level::Container),
            ..Finding::new(EXITED, status, message)
        };
        let cause =
            Cause { exit_code: Some(*code), field: field.map(str::to_owned), ..finding.into() };
        let cause = if status == Status::Pass { cause } else { cause.with_remedy(remedy) };
        Some(cause.of(Some(&self.run.id), &self.run.subject).occurred(1, Some(*time)))
    }

    /// Its status, the reason, the field of the Pod and the remedy.
    fn explanation(&self) -> (Status, String, Option<&'static str>, &'static str) {
        const OWN_LOG: &str = "read its last output, with `kubectl logs --previous`";
        let is_start_error = self.ending.is_start_error();
        let is_signal = [SIGKILLED, SIGTERMED].contains(&self.ending.code);
        let (status, why, remedy) = match self.run.sender(self.logs) {
            Some(Sender::Stop(stop)) => return self.of_stop(stop),
            Some(Sender::Userspace(kill)) => {
                let why =
                    format!("a line in the log says that {} killed {}", kill.killer, kill.cgroup);
                let remedy = "such a killer acts on memory pressure, and spares a pod that keeps within resources.requests.memory longest";
                return (Status::Fail, why, Some(MEMORY_REQUEST), remedy);
            }
            None if is_start_error
                && let Some(limit) = self.run.memory_limit.filter(|&it| it < LEAST_TO_START) =>
            {
                let why = format!(
                    "the runtime could not start it, and its memory limit of {} may be too small for that",
                    bytes(limit)
                );
                return (
                    Status::Fail,
                    why,
                    Some(MEMORY_LIMIT),
                    "raise resources.limits.memory; check its unit, as in 64Mi",
                );
            }
            None if is_start_error => (
                Status::Fail,
                "the runtime could not start it",
                "`kubectl describe pod` has the runtime's message",
            ),
            None if !is_signal => {
                (Status::Fail, "nothing on the node is seen to have stopped it", OWN_LOG)
            }
            None if self.is_logged() => (
                Status::Fail,
                "containerd logged no stop, so the signal came from another program, or from inside",
                "look for what kills processes on this node, such as earlyoom or an administrator",
            ),
            None => {
                let is_routine = self.is_of_the_pod() && self.ending.code == SIGTERMED;
                let why = "containerd's log of that time cannot be read, so the sender is unknown";
                (
                    if is_routine { Status::Pass } else { Status::Fail },
                    why,
                    "`kubectl describe pod` lists the kubelet's events",
                )
            }
        };
        (status, why.to_owned(), None, remedy)
    }

    fn of_stop(&self, stop: Stop) -> (Status, String, Option<&'static str>, &'static str) {
        let overrun = stop
            .grace
            .filter(|it| stop.is_forced && self.ending.code == SIGKILLED && !it.is_zero());
        let overran = overrun.map(|it| {
            format!("; it outlasted its grace period of {}, so containerd killed it", span(it))
        });
        let (status, why, field, remedy) = match self.probe() {
            Some(kind) => (
                Status::Fail,
                format!("the kubelet stopped it after its {kind} probe had failed"),
                Some(if kind == "startup" { "startupProbe" } else { "livenessProbe" }),
                "find why the probe failed, in `kubectl describe pod`, or give it more time",
            ),
            None if self.is_of_the_pod() => (
                if overrun.is_some() { Status::Warn } else { Status::Pass },
                "it was stopped with its pod".to_owned(),
                overrun.map(|_| "terminationGracePeriodSeconds"),
                "have it end on SIGTERM, or raise terminationGracePeriodSeconds",
            ),
            None => (
                Status::Fail,
                "containerd was told to stop it while its pod ran on, which the kubelet does after a failed \
                 liveness or startup probe, or for a change of the container"
                    .to_owned(),
                None,
                "`kubectl describe pod` has the kubelet's reason",
            ),
        };
        (status, why + &overran.unwrap_or_default(), field, remedy)
    }
}

#[cfg(test)]
mod tests {
    use super::super::runs::examples::{at, kill, logs, of_one_run, pod};
    use super::*;
    use crate::usage::examples::{OWN, POD};

    const STOP: &str = r#"level=info msg="StopContainer for \"1app\" with timeout 30 (s)"
level=info msg="Stop container \"1app\" with signal terminated""#;
    const KILL: &str = r#"level=info msg="Kill container \"1app\"""#;
    const PROBE: &str =
        r#""Probe failed" probeType="Liveness" pod="shop/web" podUID="1" containerName="app""#;
    const EVICTION: &str = r#""Eviction manager: pod is evicted successfully" pod="shop/web""#;

    /// Both kinds of cause, as `why` asks for them.
    fn said(is_ready: bool, code: i32, reason: &str, logs: &Logs) -> Vec<String> {
        let (pod, mut told) = (pod(is_ready, &["1app"]), Told::default());
        let evidence = of_one_run(&pod, Some(code), reason);
        let mut all = super::super::oom::causes(&evidence, logs, &mut told);
        all.extend(causes(&evidence, logs, &mut told, None));
        assert_eq!(causes(&evidence, logs, &mut told, None), []);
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
    fn the_agent_waits_to_see_what_a_stop_was_for() {
        let logs = logs(&[], &[STOP]);
        for (ids, now, count) in
            [(&["1app"][..], 105, 0), (&["1app"], 200, 1), (&["1app", "2app"], 105, 1)]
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
