//! The OOM killer's reports in the kernel's log, which outlive the victim's cgroup.

mod past;

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::{Duration, SystemTime};

use cgward_policy::oom::{Kill, OomScope};
use nix::time::ClockId;

pub use self::past::{parse_past, read_past};
use crate::cgroup::{counter, read_kernel_file};

/// The inode of the host's PID namespace. The log's process ids belong to that namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
const MAX_RECORD_BYTES: usize = 8192;

#[derive(Default)]
pub struct Parser {
    /// The limit that the report being read has named.
    limit: Option<u64>,
    /// What the last summary line said of the kill that follows it.
    from_summary: Kill,
    /// The kernel prints that line in pieces, between which another message can come.
    unfinished: Option<String>,
}

impl Parser {
    /// Takes one record of `/dev/kmsg`: `PRIORITY,SEQUENCE,TIME,FLAGS;TEXT`.
    pub fn feed_record(&mut self, record: &str) -> Option<Kill> {
        let (header, text) = record.lines().next()?.split_once(';')?;
        let mut fields = header.split(',');
        let kill = self.feed(fields.next()?, text)?;
        let microseconds = fields.nth(1).and_then(|time| time.parse().ok());
        Some(Kill { since_boot: microseconds.map(Duration::from_micros), ..kill })
    }

    fn feed(&mut self, priority: &str, text: &str) -> Option<Kill> {
        // A priority of 8 or more marks a line that a program wrote, which could be forged.
        priority.parse::<u32>().ok().filter(|&priority| priority < 8)?;
        if let Some(usage) = text.strip_prefix("memory: usage ") {
            let (kibibytes, _) = usage.split_once("limit ")?.1.split_once("kB")?;
            self.limit = kibibytes.parse::<u64>().ok()?.checked_mul(1024);
            return None;
        }
        let continued = || Some(self.unfinished.take_if(|_| text.starts_with([',', '/']))? + text);
        if let Some(summary) = text.strip_prefix("oom-kill:").map(str::to_owned).or_else(continued)
        {
            self.unfinished = None;
            match Self::summary(&summary, self.limit) {
                Some(kill) => (self.from_summary, self.limit) = (kill, None),
                None => self.unfinished = Some(summary).filter(|it| it.len() < MAX_RECORD_BYTES),
            }
            return None;
        }
        let (cause, victim) = text.split_once("Killed process ")?;
        let of_node = cause.starts_with("Out of memory");
        if !(of_node || cause.is_empty() || cause.starts_with("Memory cgroup out of memory")) {
            return None;
        }
        self.unfinished = None;
        let (pid, rest) = victim.split_once(" (")?;
        let pid = pid.parse().ok()?;
        let process = rest.rsplit_once(") total-vm").map(|(name, _)| name.to_owned());
        let reported = Some(std::mem::take(&mut self.from_summary)).filter(|kill| kill.pid == pid);
        let unreported = Kill { pid, scope: of_node.then_some(OomScope::Node), ..Kill::default() };
        Some(Kill { process, ..reported.unwrap_or(unreported) })
    }

    fn summary(text: &str, limit: Option<u64>) -> Option<Kill> {
        // The victim's name comes after the cgroups. A process chooses its name, so it may imitate
        // any field.
        let (cgroups, task) = text.split_once(",task=")?;
        let (scope, victim) = cgroups.split_once(",task_memcg=")?;
        let fired = scope.split_once(",oom_memcg=").map(|(_, path)| path.to_owned());
        Some(Kill {
            pid: task.rsplit_once(",pid=")?.1.split(',').next()?.parse().ok()?,
            victim_cgroup: Some(victim.to_owned()),
            limit: limit.filter(|_| fired.is_some()),
            scope: Some(fired.map_or(OomScope::Node, OomScope::Cgroup)),
            is_of_numa_nodes: ["CPUSET,", "MEMORY_POLICY,"].iter().any(|constraint| {
                text.strip_prefix("constraint=CONSTRAINT_")
                    .is_some_and(|it| it.starts_with(constraint))
            }),
            ..Kill::default()
        })
    }
}

/// How many processes the OOM killer has ended, on the whole machine.
pub fn kills_since_boot() -> Option<u64> {
    counter(&read_kernel_file("/proc/vmstat".as_ref()).ok()?, "oom_kill")
}

/// When a kill happened by the wall clock. The log's clock stands still during a suspend, so a kill
/// before one seems later than it was.
pub fn time_of(kill: &Kill) -> Option<SystemTime> {
    Some(booted()? + kill.since_boot?)
}

fn booted() -> Option<SystemTime> {
    SystemTime::now().checked_sub(ClockId::CLOCK_MONOTONIC.now().ok()?.into())
}

/// `/dev/kmsg`. It is read on demand and never polled, so it does not wake an idle shim.
pub struct KernelLog {
    file: File,
    parser: Parser,
    /// Whether the log's process ids are the ones that this process sees.
    pub shares_pids: bool,
}

impl KernelLog {
    /// Starts at the log's end.
    pub fn open() -> Option<Self> {
        let mut file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()?;
        // On a node that is itself a container, this path is often a link to a console or to
        // `/dev/null`.
        file.metadata().ok().filter(|device| device.rdev() == libc::makedev(1, 11))?;
        file.seek(SeekFrom::End(0)).ok()?;
        let shares_pids = fs::metadata("/proc/self/ns/pid")
            .is_ok_and(|namespace| namespace.ino() == HOST_PID_NAMESPACE);
        Some(Self { file, parser: Parser::default(), shares_pids })
    }

    pub fn new_kills(&mut self) -> Vec<Kill> {
        let mut kills = Vec::new();
        let mut record = vec![0; MAX_RECORD_BYTES];
        loop {
            match self.file.read(&mut record) {
                Ok(length @ 1..) => kills
                    .extend(self.parser.feed_record(&String::from_utf8_lossy(&record[..length]))),
                // The kernel has overwritten records that we had not read. Go on with the next.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => return kills,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kills(lines: &[&str]) -> Vec<Kill> {
        let mut parser = Parser::default();
        let kills = lines.iter().filter_map(|line| parser.feed_record(line));
        kills.map(|kill| Kill { since_boot: None, ..kill }).collect()
    }

    fn kill(pid: i32, process: &str) -> Kill {
        Kill { pid, process: Some(process.into()), ..Kill::default() }
    }

    #[test]
    fn a_kill_has_its_cgroups_only_after_a_summary_line() {
        let found = kills(&[
            "6,0,1,-;memory: usage 20476kB, limit 20480kB, failcnt 21\n",
            "6,1,2,-;oom-kill:constraint=CONSTRAINT_MEMCG,cpuset=c,oom_memcg=/pod,task_memcg=/pod/a,task=x,pid=1,pid=40,uid=0\n",
            "3,2,3,-;Memory cgroup out of memory: Killed process 40 (x,pid=1) total-vm:1kB\n",
            "3,3,4,-;Memory cgroup out of memory: Killed process 41 (dd) total-vm:1kB\n",
            "3,4,5,-;Out of memory: Killed process 42 (a (b)) total-vm:1kB\n",
        ]);
        let from_summary = Kill {
            victim_cgroup: Some("/pod/a".into()),
            scope: Some(OomScope::Cgroup("/pod".into())),
            limit: Some(20 << 20),
            ..kill(40, "x,pid=1")
        };
        let of_node = Kill { scope: Some(OomScope::Node), ..kill(42, "a (b)") };
        assert_eq!(found, [from_summary, kill(41, "dd"), of_node]);
    }

    #[test]
    fn a_summary_is_read_across_another_message_and_has_its_constraint() {
        let found = kills(&[
            "6,1,2,c;oom-kill:constraint=CONSTRAINT_CPUSET,nodemask=(null),cpuset=c,mems_allowed=1\n",
            "6,2,2,-;eth0: link up\n",
            "4,3,2,c;,global_oom,task_memcg=\n",
            "4,4,2,c;/pod/a,task=x,pid=40,uid=0\n",
            "3,5,3,-;Out of memory: Killed process 40 (x) total-vm:1kB\n",
        ]);
        let (victim_cgroup, scope) = (Some("/pod/a".into()), Some(OomScope::Node));
        assert_eq!(found, [Kill { victim_cgroup, scope, is_of_numa_nodes: true, ..kill(40, "x") }]);
    }

    #[test]
    fn only_the_oom_killers_own_lines_count() {
        let lines = [
            "11,1,2,-;Out of memory: Killed process 7 (x)\n",
            "6,1,2,-;Killed process 8[9]: segfault\n",
        ];
        assert_eq!(kills(&lines), []);
    }

    #[test]
    fn a_record_has_its_time_in_microseconds() {
        let kill =
            Parser::default().feed_record("3,9,12500000,-;Killed process 7 (dd) total-vm:1kB");
        assert_eq!(kill.unwrap().since_boot, Some(Duration::from_millis(12_500)));
    }
}
