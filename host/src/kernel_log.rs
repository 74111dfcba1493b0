//! The OOM killer's reports in the kernel's log, which outlive the victim's cgroup.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

/// The inode of the host's PID namespace. The log's process ids belong to that namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
const MAX_RECORD_BYTES: usize = 8192;

/// One killed process. The kernel always logs its pid before it can exit. The cgroups come from a
/// summary line, which the kernel leaves out when it is rate limiting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Kill {
    pub pid: i32,
    pub victim_cgroup: Option<String>,
    pub limit: Option<OomScope>,
}

/// Whose memory ran out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OomScope {
    Node,
    Cgroup(String),
}

#[derive(Default)]
pub struct Parser {
    /// What the last summary line said of the kill that follows it.
    from_summary: Kill,
}

impl Parser {
    /// Takes one record of `/dev/kmsg`: `PRIORITY,SEQUENCE,TIME,FLAGS;TEXT`.
    pub fn feed(&mut self, record: &str) -> Option<Kill> {
        let (header, text) = record.lines().next()?.split_once(';')?;
        // A priority of 8 or more marks a line that a program wrote, which could be forged.
        header.split(',').next()?.parse::<u32>().ok().filter(|&priority| priority < 8)?;
        if let Some(summary) = text.strip_prefix("oom-kill:") {
            // The victim's name comes after the cgroups. A process chooses its name, so it may
            // imitate any field.
            let (cgroups, task) = summary.split_once(",task=")?;
            let (limit, victim) = cgroups.split_once(",task_memcg=")?;
            self.from_summary = Kill {
                pid: task.rsplit_once(",pid=")?.1.split(',').next()?.parse().ok()?,
                victim_cgroup: Some(victim.to_owned()),
                limit: Some(
                    limit
                        .split_once(",oom_memcg=")
                        .map_or(OomScope::Node, |(_, path)| OomScope::Cgroup(path.to_owned())),
                ),
            };
            return None;
        }
        let (cause, victim) = text.split_once("Killed process ")?;
        let of_node = cause.starts_with("Out of memory");
        if !(of_node || cause.is_empty() || cause.starts_with("Memory cgroup out of memory")) {
            return None;
        }
        let pid = victim.split(' ').next()?.parse().ok()?;
        let without_summary =
            Kill { pid, victim_cgroup: None, limit: of_node.then_some(OomScope::Node) };
        Some(
            Some(std::mem::take(&mut self.from_summary))
                .filter(|kill| kill.pid == pid)
                .unwrap_or(without_summary),
        )
    }
}

/// `/dev/kmsg`. It is read on demand and never polled, so it does not wake an idle shim.
pub struct KernelLog {
    file: File,
    parser: Parser,
    /// Whether the log's process ids are the ones that this shim sees.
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
                Ok(length @ 1..) => {
                    kills.extend(self.parser.feed(&String::from_utf8_lossy(&record[..length])))
                }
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
        lines.iter().filter_map(|line| parser.feed(line)).collect()
    }

    #[test]
    fn a_kill_has_its_cgroups_only_after_a_summary_line() {
        let found = kills(&[
            "6,1,2,-;oom-kill:constraint=CONSTRAINT_MEMCG,cpuset=c,oom_memcg=/pod,task_memcg=/pod/a,task=x,pid=1,pid=40,uid=0\n",
            "3,2,3,-;Memory cgroup out of memory: Killed process 40 (x,pid=1) total-vm:1kB\n",
            "3,3,4,-;Memory cgroup out of memory: Killed process 41 (dd) total-vm:1kB\n",
            "3,4,5,-;Out of memory: Killed process 42 (dd) total-vm:1kB\n",
        ]);
        let from_summary = Kill {
            pid: 40,
            victim_cgroup: Some("/pod/a".into()),
            limit: Some(OomScope::Cgroup("/pod".into())),
        };
        let of_node = Kill { pid: 42, limit: Some(OomScope::Node), ..Kill::default() };
        assert_eq!(found, [from_summary, Kill { pid: 41, ..Kill::default() }, of_node]);
    }

    #[test]
    fn only_the_oom_killers_own_lines_count() {
        let lines = [
            "11,1,2,-;Out of memory: Killed process 7 (x)\n",
            "6,1,2,-;Killed process 8[9]: segfault\n",
        ];
        assert_eq!(kills(&lines), []);
    }
}
