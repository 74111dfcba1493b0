//! What the kernel's log and the daemons' logs say of how containers ended. No line is kept as it
//! is, since a log can hold a probe's output or a command's arguments.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use crate::oom::Kill;
use crate::text::Timestamp;
use crate::usage::MemoryUse;

#[derive(Clone, Debug, Default)]
pub struct Logs {
    /// `None` if it was not read.
    pub kernel: Option<KernelLog>,
    pub daemons: Option<DaemonLog>,
}

#[derive(Clone, Debug, Default)]
pub struct KernelLog {
    /// Oldest first. The kill of a whole container is one.
    pub kills: Vec<LoggedKill>,
    pub userspace_kills: Vec<UserspaceKill>,
    /// Of its oldest line.
    pub begins: Option<SystemTime>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LoggedKill {
    pub kill: Kill,
    pub time: Option<SystemTime>,
    /// What filled the limit that fired.
    pub used: MemoryUse,
    /// `memory.oom.group` took the victim's whole cgroup with it.
    pub is_group: bool,
    /// The largest processes that the kernel chose among.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    pub pid: i32,
    pub process: String,
    pub bytes: u64,
    /// Its pod or service. The log does not say, so this is known only if the process still runs.
    pub owner: Option<String>,
}

/// A program's own word that it has killed a cgroup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserspaceKill {
    pub killer: &'static str,
    pub cgroup: String,
    pub time: Option<SystemTime>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DaemonLog {
    /// By the container's id.
    pub stops: BTreeMap<String, Stop>,
    /// The probes that failed and that restart a container, by `NAMESPACE/POD/CONTAINER`.
    pub failed_probes: BTreeMap<String, BTreeSet<(Option<SystemTime>, &'static str)>>,
    pub evictions: Vec<Eviction>,
    pub userspace_kills: Vec<UserspaceKill>,
    /// From when containerd is known to have logged its stops.
    pub begins: Option<SystemTime>,
    /// Why the kubelet has last set out to evict.
    reclaiming: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stop {
    pub grace: Option<Duration>,
    /// It still ran then, so containerd has sent it a signal.
    pub is_signalled: bool,
    /// containerd has sent SIGKILL.
    pub is_forced: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Eviction {
    /// `NAMESPACE/POD`.
    pub pod: String,
    pub time: Option<SystemTime>,
    /// What the node was short of. The kubelet logs none for a pod that exceeds its own storage limit.
    pub resource: Option<&'static str>,
}

impl Logs {
    /// The kernel's log, if it reaches back to that time.
    pub fn kernel_at(&self, time: SystemTime) -> Option<&KernelLog> {
        self.kernel.as_ref().filter(|log| log.begins.is_some_and(|begins| begins < time))
    }
}

impl LoggedKill {
    /// Whether it came so shortly before `exit` that it can be the reason.
    pub fn precedes(&self, exit: SystemTime) -> bool {
        // A process takes about a second to give each gibibyte back.
        let held = self.holders.iter().find(|it| it.pid == self.kill.pid).map(|it| it.bytes);
        let dying = Duration::from_secs(5 + (held.or(self.kill.limit).unwrap_or(0) >> 30));
        // The log's clock is not corrected, and can be off by a ten-thousandth of the uptime.
        let error = Duration::from_secs(1) + self.kill.since_boot.unwrap_or_default() / 10_000;
        self.time.is_some_and(|time| time <= exit + error && exit <= time + dying + error)
    }
}

impl UserspaceKill {
    /// From a line of Talos's OOM controller or of systemd-oomd.
    pub fn in_line(line: &str, time: Option<SystemTime>) -> Option<Self> {
        let (killer, cgroup) = match line.split_once("Sending SIGKILL to cgroup") {
            Some((_, rest)) => ("Talos's OOM controller", rest.split_once("/sys/fs/cgroup")?.1),
            None => ("systemd-oomd", line.split_once(": Killed ")?.1.split_once(" due to ")?.0),
        };
        let cgroup = cgroup.split(['"', ' ']).next().filter(|path| path.starts_with('/'))?;
        Some(Self { killer, cgroup: cgroup.to_owned(), time })
    }
}

impl DaemonLog {
    /// Of the other lines, only the first of containerd matters.
    pub fn may_matter(line: &str) -> bool {
        ["Stop", "Kill", "Probe failed", "Eviction manager"].iter().any(|word| line.contains(word))
    }

    pub fn is_of_containerd(line: &str) -> bool {
        values(line, "level").next().map(word) == Some("info")
    }

    /// Takes the next line of containerd, the kubelet or systemd-oomd, as text or as JSON.
    pub fn add_line(&mut self, line: &str, time: Option<SystemTime>) {
        // What a probe or a command has printed comes after this, and could imitate any message.
        let line = line.split(" output=").next().unwrap_or_default();
        let value = |key| values(line, key).next().map(word);
        let message = |call| values(line, "msg").find_map(|it| id_after(call, it));
        if self.begins.is_none() && Self::is_of_containerd(line) {
            self.begins = time;
        }
        if let Some((id, rest)) = message("StopContainer for ") {
            // A longer one could not be added to a time.
            if let Some(grace) = grace_in(rest).filter(|it| it.as_secs() <= u32::MAX.into()) {
                self.stops.entry(id.to_owned()).or_default().grace.get_or_insert(grace);
            }
        } else if let Some((id, _)) = message("Stop container ") {
            self.stops.entry(id.to_owned()).or_default().is_signalled = true;
        } else if let Some((id, _)) = message("Kill container ") {
            let stop = self.stops.entry(id.to_owned()).or_default();
            (stop.is_signalled, stop.is_forced) = (true, true);
        } else if line.contains("Probe failed") {
            let kind = [("Liveness", "liveness"), ("Startup", "startup")]
                .into_iter()
                .find(|(logged, _)| value("probeType") == Some(logged));
            if let Some(((_, kind), (pod, name))) =
                kind.zip(pod_in(line).zip(value("containerName")))
            {
                self.failed_probes.entry(format!("{pod}/{name}")).or_default().insert((time, kind));
            }
        } else if line.contains("Eviction manager: must evict pod(s)") {
            let known = ["memory", "ephemeral-storage", "inodes", "pids"];
            self.reclaiming = known.into_iter().find(|it| value("resourceName") == Some(it));
        } else if line.contains("Eviction manager: pod is evicted successfully") {
            let resource = self.reclaiming.take();
            self.evictions.extend(pod_in(line).map(|pod| Eviction { pod, time, resource }));
        } else if line.contains("Eviction manager: eviction thresholds have been met, but no pods")
        {
            self.reclaiming = None;
        } else {
            self.userspace_kills.extend(UserspaceKill::in_line(line, time));
        }
    }
}

const QUOTE: [char; 2] = ['\\', '"'];

/// The rest of the line after each `key="` or `"key":"`. A supervisor may have quoted a daemon's
/// whole line inside its own, with more backslashes.
pub fn values<'a>(line: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    line.match_indices(key).filter_map(|(at, key)| {
        let rest = line.get(at + key.len()..)?.trim_start_matches(QUOTE);
        Some(rest.strip_prefix(['=', ':'])?.trim_start_matches(QUOTE))
    })
}

/// The start of one of [`values`], up to its closing quote or, as in `level=info`, a space.
fn word(rest: &str) -> &str {
    rest.split(|it| QUOTE.contains(&it) || it == ' ').next().unwrap_or_default()
}

/// The time that containerd has written into a line.
pub fn time_of(line: &str) -> Option<SystemTime> {
    values(line, "time")
        .find_map(|rest| Timestamp::try_from(word(rest).to_owned()).ok())
        .map(|it| it.0)
}

/// The quoted id in a message of containerd that begins with `call`, and what follows it.
pub fn id_after<'a>(call: &str, message: &'a str) -> Option<(&'a str, &'a str)> {
    let (id, rest) = message.strip_prefix(call)?.trim_start_matches(QUOTE).split_once(QUOTE)?;
    let is_id = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    is_id.then(|| (id, rest.trim_start_matches(QUOTE)))
}

/// From what follows the id of a stop.
pub fn grace_in(rest: &str) -> Option<Duration> {
    rest.strip_prefix(" with timeout ")?.split(' ').next()?.parse().ok().map(Duration::from_secs)
}

fn pod_in(line: &str) -> Option<String> {
    let pod = values(line, "pod").next()?;
    if !pod.starts_with('{') {
        return Some(word(pod).to_owned());
    }
    let member = |key| values(pod, key).next().map(word);
    Some(format!("{}/{}", member("namespace")?, member("name")?))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn log_of(lines: &[&str], time: SystemTime) -> DaemonLog {
        let mut log = DaemonLog::default();
        log.add_line(r#"level=info msg="starting containerd""#, Some(time));
        lines.iter().flat_map(|it| it.lines()).for_each(|line| log.add_line(line, Some(time)));
        log
    }

    #[test]
    fn an_eviction_has_the_resource_that_was_logged_just_before_it() {
        let lines = [
            r#"I0102 1 eviction_manager.go:387] "Eviction manager: must evict pod(s) to reclaim" resourceName="memory""#,
            r#"I0102 1 eviction_manager.go:629] "Eviction manager: pod is evicted successfully" pod="shop/web""#,
            r#"{"msg":"Eviction manager: pod is evicted successfully","v":0,"pod":{"name":"db","namespace":"shop"}}"#,
        ];
        let evictions = log_of(&lines, SystemTime::UNIX_EPOCH).evictions;
        let found: Vec<_> = evictions.iter().map(|it| (it.pod.as_str(), it.resource)).collect();
        assert_eq!(found, [("shop/web", Some("memory")), ("shop/db", None)]);
    }

    #[test]
    fn containerds_lines_are_known_in_each_format() {
        for (line, expected) in [
            (r#"1.5 node containerd[7]: time="2027-01-01T00:00:00Z" level=info msg="a""#, true),
            (r#"{"level":"info","msg":"a","time":"2027-01-01T00:00:00Z"}"#, true),
            (r#"msg="time=\"2027-01-01T00:00:00Z\" level=info msg=\"a\"""#, true),
            (r#"time="2027-01-01T00:00:00Z" level=warning msg="level=info""#, false),
        ] {
            assert_eq!(DaemonLog::is_of_containerd(line), expected, "{line}");
        }
    }

    #[test]
    fn a_probes_output_forges_nothing() {
        let line = r#""Probe failed" probeType="Readiness" pod="a/b" containerName="c" output="msg=\"Kill container \"1\"""#;
        assert_eq!(log_of(&[line], SystemTime::UNIX_EPOCH), log_of(&[], SystemTime::UNIX_EPOCH));
    }

    #[test]
    fn a_userspace_killer_is_known_by_its_line() {
        let cgroup = |line| UserspaceKill::in_line(line, None).map(|it| it.cgroup);
        let of_talos =
            r#"[talos] Sending SIGKILL to cgroup {"cgroup": "/sys/fs/cgroup/kubepods/pod1"}"#;
        let of_oomd =
            "systemd-oomd[7]: Killed /kubepods/pod1 due to memory pressure for /kubepods being 80%";
        assert_eq!(
            [cgroup(of_talos), cgroup(of_oomd)],
            [(); 2].map(|()| Some("/kubepods/pod1".into()))
        );
        assert_eq!(cgroup("Out of memory: Killed process 7 (a due to b)"), None);
    }
}
