//! One run's exit: who caused it, and whether it is routine.

use std::time::{Duration, SystemTime};

use super::{EXITED, has_ended};
use crate::causes::logs::{Logs, Stop};
use crate::causes::runs::{Ending, PodEvidence, Run, SIGKILLED, Sender};
use crate::causes::{Cause, MEMORY_LIMIT, MEMORY_REQUEST};
use crate::finding::{Finding, Status};
use crate::level::Level;
use crate::quantity::bytes;
use crate::text::span;

const SIGTERMED: i32 = 143;
/// So long after a stop's grace period, the kubelet has ended the pod if it was going to.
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

struct Explanation {
    status: Status,
    why: String,
    field: Option<&'static str>,
    remedy: &'static str,
}

impl Explanation {
    fn new(status: Status, why: impl Into<String>, remedy: &'static str) -> Self {
        Self { status, why: why.into(), field: None, remedy }
    }

    fn of_field(self, field: &'static str) -> Self {
        Self { field: Some(field), ..self }
    }
}

pub struct Exit<'a> {
    pub evidence: &'a PodEvidence<'a>,
    pub run: &'a Run<'a>,
    pub ending: &'a Ending,
    pub logs: &'a Logs,
    /// Whether its pod's cgroup counts an OOM kill that none of the pod's runs is known to have had.
    pub is_a_kill_unexplained: bool,
}

impl Exit<'_> {
    pub fn stop(&self) -> Option<Stop> {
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

    /// Whether it was its container's last run in a sandbox that has ended, as at a reboot.
    fn is_of_the_pod(&self) -> bool {
        let (pod, next) = (self.evidence.pod, self.evidence.next_run(self.run));
        let mut created = pod.sandboxes.iter().filter_map(|it| it.created);
        match (created.find(|&time| time > self.ending.time), next) {
            (Some(sandbox), Some(next)) => next.created > Some(sandbox),
            (Some(_), None) => true,
            (None, next) => next.is_none() && has_ended(pod),
        }
    }

    /// A stop that may yet turn out to be part of its pod's, whose other containers take longer.
    fn may_be_of_the_pod(&self) -> bool {
        !self.is_of_the_pod() && !self.evidence.has_other_runs(self.run) && self.probe().is_none()
    }

    pub fn is_undecided(&self, now: SystemTime) -> bool {
        let until = |stop: Stop| self.ending.time + stop.grace.unwrap_or_default() + PATIENCE;
        self.stop().is_some_and(|stop| now < until(stop)) && self.may_be_of_the_pod()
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

    pub fn cause(&self) -> Option<Cause> {
        let Ending { code, reason, time, .. } = self.ending;
        // containerd gives that reason to each container that a reboot has ended.
        if reason == "Unknown" || (*code == 0 && (self.stop().is_none() || self.is_of_the_pod())) {
            return None;
        }
        let sender = self.run.sender(self.logs);
        let is_ruled_out =
            *code != SIGKILLED || sender.is_some() || self.logs.kernel_at(*time).is_some();
        let Explanation { status, why, field, remedy } = match sender {
            Some(Sender::Stop(stop)) => self.of_stop(stop),
            Some(Sender::Userspace(kill)) => Explanation::new(
                Status::Fail,
                format!("a line in the log says that {} killed {}", kill.killer, kill.cgroup),
                "such a killer acts on memory pressure; raise resources.requests.memory to what the pod uses",
            )
            .of_field(MEMORY_REQUEST),
            None if self.ending.is_start_error() => self.of_start(),
            None if !is_ruled_out && self.is_a_kill_unexplained => Explanation::new(
                Status::Fail,
                "its pod counts an OOM kill, which may be this one",
                "deal with that kill first",
            ),
            None => self.without_a_sender(),
        };
        let signal = SIGNALS.iter().find(|(number, _)| 128 + number == *code);
        let signal = signal.map(|(_, name)| format!(" ({name})")).unwrap_or_default();
        let oom = if is_ruled_out {
            "not by the kernel's OOM killer"
        } else if self.is_a_kill_unexplained {
            "the kernel's log of that time is gone"
        } else {
            "no OOM kill is known, though the kernel's log of that time is gone"
        };
        let mut message = format!("it exited with {code}{signal}, and {oom}: {why}");
        if sender.is_none() && self.run.kills_in(self.logs).any(|kill| kill.precedes(*time)) {
            message += "; the kernel had killed one of its processes just before, which may be why";
        }
        let (cgroup, level) = (self.run.cgroup.clone(), Some(Level::Container));
        let finding = Finding { cgroup, level, ..Finding::new(EXITED, status, message) };
        let cause =
            Cause { exit_code: Some(*code), field: field.map(str::to_owned), ..finding.into() };
        let cause = if status == Status::Pass { cause } else { cause.with_remedy(remedy) };
        Some(cause.of(Some(&self.run.id), &self.run.subject).occurred(1, Some(*time)))
    }

    fn of_start(&self) -> Explanation {
        const WHY: &str = "the runtime could not start it";
        match self.run.memory_limit.filter(|&limit| limit < LEAST_TO_START) {
            Some(limit) => Explanation::new(
                Status::Fail,
                format!(
                    "{WHY}, and its memory limit of {} may be too small for that",
                    bytes(limit)
                ),
                "raise resources.limits.memory; check its unit, as in 64Mi",
            )
            .of_field(MEMORY_LIMIT),
            None => Explanation::new(
                Status::Fail,
                WHY,
                "`kubectl describe pod` has the runtime's message",
            ),
        }
    }

    fn without_a_sender(&self) -> Explanation {
        const OWN_LOG: &str = "read its last output, with `kubectl logs --previous`";
        let is_signal = [SIGKILLED, SIGTERMED].contains(&self.ending.code);
        // At a shutdown it is systemd that sends the signals.
        let has_new_sandbox = self.is_of_the_pod() && !has_ended(self.evidence.pod);
        if self.is_of_the_pod() && (self.ending.code == SIGTERMED || (is_signal && has_new_sandbox))
        {
            Explanation::new(Status::Pass, "it ended with its pod's sandbox", OWN_LOG)
        } else if !self.is_logged() {
            let status = if self.is_of_the_pod() { Status::Warn } else { Status::Fail };
            Explanation::new(
                status,
                "containerd's log of that time cannot be read, so any sender is unknown",
                OWN_LOG,
            )
        } else if is_signal {
            Explanation::new(
                Status::Fail,
                "containerd logged no stop, so the signal came from another program, or from inside",
                "look for what kills processes on this node, such as earlyoom or an administrator",
            )
        } else {
            Explanation::new(
                Status::Fail,
                "nothing on the node is seen to have stopped it",
                OWN_LOG,
            )
        }
    }

    fn of_stop(&self, stop: Stop) -> Explanation {
        const EVENTS: &str = "`kubectl describe pod` has the kubelet's reason";
        let overrun = stop
            .grace
            .filter(|it| stop.is_forced && self.ending.code == SIGKILLED && !it.is_zero());
        let mut explanation = match self.probe() {
            Some(kind) => Explanation::new(
                Status::Fail,
                format!("the kubelet stopped it after its {kind} probe had failed"),
                "find why the probe failed, in `kubectl describe pod`, or give it more time",
            )
            .of_field(if kind == "startup" { "startupProbe" } else { "livenessProbe" }),
            None if self.is_of_the_pod() => Explanation::new(
                if overrun.is_some() { Status::Warn } else { Status::Pass },
                "it was stopped with its pod",
                "have it end on SIGTERM, or raise terminationGracePeriodSeconds",
            )
            .of_field("terminationGracePeriodSeconds"),
            None if self.may_be_of_the_pod() => Explanation::new(
                Status::Warn,
                "containerd was told to stop it, and its pod has neither ended nor started it again",
                EVENTS,
            ),
            None => Explanation::new(
                if self.ending.code == 0 { Status::Warn } else { Status::Fail },
                "containerd was told to stop it while its pod ran on, which the kubelet does after a failed \
                 liveness or startup probe, or for a change of the container",
                EVENTS,
            ),
        };
        let overran = |grace| {
            format!("; it outlasted its grace period of {}, so containerd killed it", span(grace))
        };
        explanation.why.extend(overrun.map(overran));
        explanation
    }
}
