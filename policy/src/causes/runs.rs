//! What is known of the runs of a pod's containers, and which of their endings have been told.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::logs::{LoggedKill, Logs, Stop, UserspaceKill};
use crate::event::Event;
use crate::finding::Subject;
use crate::level::lies_in;
use crate::pods::{Member, Pod, SHORT_ID};
use crate::usage::Chain;

pub const SIGKILLED: i32 = 137;
const START_FAILED: i32 = 128;
const ID_LENGTH: usize = 64;

/// A pod, or a container of no pod.
#[derive(Clone, Debug)]
pub struct PodEvidence<'a> {
    pub pod: &'a Pod,
    /// Oldest first.
    pub runs: Vec<Run<'a>>,
    /// Of the pod's own cgroup, while that exists.
    pub chain: Option<Chain<'a>>,
    /// The OOM kills that it counts, with those of removed containers. cgroup v1 has no such count.
    pub counted: Option<u64>,
}

/// A container or a sandbox. Each restart is another run, with another id.
#[derive(Clone, Debug, Default)]
pub struct Run<'a> {
    pub id: String,
    pub subject: Subject,
    pub is_sandbox: bool,
    pub cgroup: Option<String>,
    pub memory_limit: Option<u64>,
    /// While it runs: its cgroups, its first process and the OOM kills that it counts.
    pub chain: Option<Chain<'a>>,
    pub pid: Option<i32>,
    pub counted: Option<u64>,
    /// `None` if it has not ended, if its end has been told, or if nothing is left of that.
    pub ending: Option<Ending>,
    /// The shim's record of its latest OOM kill.
    pub recorded: Option<&'a Event>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub code: i32,
    /// As CRI gives it, such as `OOMKilled`. Empty if the container has been removed.
    pub reason: String,
    pub time: SystemTime,
    pub started: Option<SystemTime>,
}

impl Ending {
    /// containerd replaces its reason `StartError` if the runtime was killed.
    pub(super) fn is_start_error(&self) -> bool {
        self.reason == "StartError"
            || (self.code == START_FAILED && self.started.is_none() && self.reason == "OOMKilled")
    }
}

/// What has been told of a pod. The history stores it, so that the agent after a restart, and `why`,
/// add only what is new.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Told {
    /// The boot that the two sums are of.
    pub boot: String,
    /// The OOM kills of all of its runs, and the most that its cgroup has counted. Each sum may
    /// lack kills that the other has, so the larger one has been told.
    pub kills_of_runs: u64,
    pub kills_counted: u64,
    /// By the start of the id, for as long as there is evidence of the run.
    pub runs: BTreeMap<String, ToldRun>,
    pub is_evicted: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ToldRun {
    pub kills: u64,
    pub is_killed: bool,
    pub has_ended: bool,
}

impl Told {
    /// The counters of cgroups start again with each boot, while CRI remembers the containers.
    pub fn enter_boot(&mut self, boot: &str) {
        if self.boot != boot {
            (self.boot, self.kills_of_runs, self.kills_counted) = (boot.to_owned(), 0, 0);
        }
    }

    pub fn run(&self, id: &str) -> ToldRun {
        self.runs.get(key_of(id)).copied().unwrap_or_default()
    }

    pub(super) fn run_mut(&mut self, id: &str) -> &mut ToldRun {
        self.runs.entry(key_of(id).to_owned()).or_default()
    }

    /// In this boot.
    pub fn kills(&self) -> u64 {
        self.kills_of_runs.max(self.kills_counted)
    }
}

pub(super) fn key_of(id: &str) -> &str {
    id.get(..SHORT_ID).unwrap_or(id)
}

/// The id of the container that a cgroup's path names, under either driver.
pub fn id_in(path: &str) -> Option<&str> {
    let is_id =
        |word: &&str| word.len() == ID_LENGTH && word.bytes().all(|it| it.is_ascii_hexdigit());
    path.split(['/', '-', '.', ':']).find(is_id)
}

/// What has ended a run from outside, other than the kernel.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sender<'a> {
    Stop(Stop),
    Userspace(&'a UserspaceKill),
}

impl Run<'_> {
    pub(super) fn is_victim_of(&self, logged: &LoggedKill) -> bool {
        logged.kill.victim_cgroup.as_ref().is_some_and(|path| {
            id_in(path) == Some(&self.id)
                || self.cgroup.as_ref().is_some_and(|own| lies_in(path, own))
        })
    }

    pub(super) fn kills_in<'l>(
        &self,
        logs: &'l Logs,
    ) -> impl DoubleEndedIterator<Item = &'l LoggedKill> {
        logs.kernel.iter().flat_map(|log| &log.kills).filter(|kill| self.is_victim_of(kill))
    }

    pub(super) fn sender<'l>(&self, logs: &'l Logs) -> Option<Sender<'l>> {
        let ending = self.ending.as_ref().filter(|ending| ending.code == SIGKILLED);
        let is_its_own = |kill: &&UserspaceKill| {
            let logged = LoggedKill { time: kill.time, ..LoggedKill::default() };
            // systemd-oomd writes its line just after the kill.
            let late = Duration::from_secs(5);
            self.cgroup.as_ref().is_some_and(|own| lies_in(own, &kill.cgroup))
                && ending
                    .is_some_and(|it| logged.precedes(it.time) || logged.precedes(it.time + late))
        };
        let of_kernel = logs.kernel.iter().flat_map(|log| &log.userspace_kills);
        let mut kills = of_kernel.chain(logs.daemons.iter().flat_map(|log| &log.userspace_kills));
        let stop = || {
            logs.daemons
                .as_ref()?
                .stops
                .get(&self.id)
                .filter(|it| it.is_signalled)
                .copied()
                .map(Sender::Stop)
        };
        kills.find(is_its_own).map(Sender::Userspace).or_else(stop)
    }

    /// Whether the OOM killer has ended it. CRI's reason does not settle that: it says `OOMKilled`
    /// after any earlier kill of a child, and the stock shim can miss the last one.
    pub(super) fn is_ended_by_oom(&self, logs: &Logs, is_a_kill_unexplained: bool) -> bool {
        let Some(ending) = &self.ending else { return false };
        let latest = self.kills_in(logs).next_back();
        if latest
            .is_some_and(|it| it.is_group || (ending.is_start_error() && it.precedes(ending.time)))
        {
            return true;
        }
        let is_forced = match self.sender(logs) {
            Some(Sender::Stop(stop)) => stop.is_forced,
            sender => sender.is_some(),
        };
        if ending.code != SIGKILLED || is_forced {
            return false;
        }
        let says_so = ending.reason == "OOMKilled";
        // The log has a line for each victim, but of ten in five seconds only it names the cgroup.
        match logs.kernel_at(ending.time) {
            Some(log) => log.kills.iter().filter(|it| it.precedes(ending.time)).any(|it| {
                self.is_victim_of(it)
                    || (it.kill.victim_cgroup.is_none() && (says_so || is_a_kill_unexplained))
            }),
            None => says_so || latest.is_some(),
        }
    }
}

impl PodEvidence<'_> {
    pub(super) fn has_unexplained_kill(&self, told: &Told) -> bool {
        self.counted > Some(told.kills_of_runs)
    }

    fn runs_like<'s>(&'s self, run: &Run<'_>) -> impl Iterator<Item = &'s Member> {
        self.pod.containers.iter().filter(|it| Some(&it.name) == run.subject.container.as_ref())
    }

    pub(super) fn next_run(&self, run: &Run<'_>) -> Option<&Member> {
        self.runs_like(run).skip_while(|it| it.id != run.id).nth(1)
    }

    /// Whether its container has been restarted, before it or after.
    pub(super) fn has_other_runs(&self, run: &Run<'_>) -> bool {
        self.runs_like(run).any(|it| it.id != run.id)
    }
}

#[cfg(test)]
pub(crate) mod examples {
    use super::super::logs::KernelLog;
    use super::*;
    use crate::oom::{Kill, OomScope};
    use crate::pods::State;
    use crate::usage::examples::OWN;

    pub fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    /// `shop/web`, whose container `app` has had runs with these ids.
    pub fn pod(is_ready: bool, ids: &[&str]) -> Pod {
        let member = |id: &str, name: &str, state| Member {
            id: id.into(),
            name: name.into(),
            state,
            created: None,
        };
        Pod {
            uid: "1".into(),
            subject: Subject {
                namespace: Some("shop".into()),
                pod: Some("web".into()),
                ..Subject::default()
            },
            created: Some(at(1)),
            sandboxes: vec![member(
                "0",
                "sandbox",
                if is_ready { State::Running } else { State::Unsure },
            )],
            containers: ids.iter().map(|id| member(id, "app", State::Exited)).collect(),
        }
    }

    /// The run `1app`, which has ended in second 100 if it has a `code`.
    pub fn of_one_run<'a>(pod: &'a Pod, code: Option<i32>, reason: &str) -> PodEvidence<'a> {
        let run = Run {
            id: "1app".into(),
            subject: pod.subject_of("app"),
            cgroup: Some(OWN.into()),
            memory_limit: Some(24 << 20),
            ending: code.map(|code| Ending {
                code,
                reason: reason.into(),
                time: at(100),
                started: Some(at(10)),
            }),
            ..Run::default()
        };
        PodEvidence { pod, runs: vec![run], chain: None, counted: None }
    }

    pub fn kill(victim: &str, fired: &str, mebibytes: u64, second: u64) -> LoggedKill {
        let kill = Kill {
            pid: 7,
            process: Some("dd".into()),
            victim_cgroup: Some(victim.into()),
            scope: Some(OomScope::Cgroup(fired.into())),
            limit: Some(mebibytes << 20),
            ..Kill::default()
        };
        LoggedKill { kill, time: Some(at(second)), ..LoggedKill::default() }
    }

    pub fn logs(kills: &[LoggedKill], of_daemons: &[&str]) -> Logs {
        let kernel =
            KernelLog { kills: kills.to_vec(), begins: Some(at(0)), ..KernelLog::default() };
        Logs {
            kernel: Some(kernel),
            daemons: Some(super::super::logs::tests::log_of(of_daemons, at(99))),
        }
    }
}
