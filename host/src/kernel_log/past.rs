//! All that the kernel's log still holds of kills, with the details of each report.

use std::cmp::Reverse;
use std::io;
use std::mem;
use std::time::{Duration, SystemTime};

use cgward_policy::causes::logs::{Holder, KernelLog, LoggedKill, UserspaceKill};
use cgward_policy::oom::Kill;
use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};

use super::{Parser, booted};

/// The actions of `syslog(2)`.
const READ_ALL: i32 = 3;
const SIZE_BUFFER: i32 = 10;
const MOST_HOLDERS: usize = 64;

/// Unlike `/dev/kmsg` this needs no device, so it works in a pod that has `CAP_SYSLOG`.
#[allow(unsafe_code)]
pub fn read_past() -> io::Result<KernelLog> {
    // SAFETY: this action only returns a size, and ignores the buffer.
    let size = Errno::result(unsafe { libc::klogctl(SIZE_BUFFER, std::ptr::null_mut(), 0) })?;
    // That size leaves out each line's priority and time.
    let size = size.saturating_mul(2);
    let mut buffer = vec![0u8; size as usize];
    // SAFETY: the kernel writes at most `size` bytes, which is the buffer's length.
    let length = unsafe { libc::klogctl(READ_ALL, buffer.as_mut_ptr().cast(), size) };
    buffer.truncate(Errno::result(length)? as usize);
    Ok(parse_past(&String::from_utf8_lossy(&buffer), booted()))
}

/// Takes the lines of `syslog(2)`.
pub fn parse_past(text: &str, booted: Option<SystemTime>) -> KernelLog {
    let (mut log, mut parser, mut report) =
        (KernelLog::default(), Parser::default(), Report::default());
    for (priority, since_boot, text) in text.lines().filter_map(split) {
        let time = since_boot.and_then(|since_boot| booted?.checked_add(since_boot));
        log.begins = log.begins.or(time);
        if priority.parse::<u32>().is_ok_and(|priority| priority >= 8) {
            log.userspace_kills.extend(UserspaceKill::in_line(text, time));
        } else if let Some(kill) = parser.feed(priority, text) {
            // The other processes of a group follow its first at once, and have no report.
            let follows = |first: &LoggedKill| {
                let gap = since_boot
                    .zip(first.kill.since_boot)
                    .map(|(now, then)| now.saturating_sub(then));
                first.is_group
                    && kill.victim_cgroup.is_none()
                    && gap.is_none_or(|gap| gap < Duration::from_secs(1))
            };
            let is_of_a_group = log.kills.last().is_some_and(follows);
            report.follower = is_of_a_group.then(|| Kill { since_boot, ..kill.clone() });
            if !is_of_a_group {
                log.kills
                    .push(mem::take(&mut report).ending_with(Kill { since_boot, ..kill }, time));
            }
        } else if let Some(cgroup) = group_in(text) {
            // So the line before this one was not of the last group, but the first of this one.
            log.kills.extend(
                report.follower.take().map(|kill| Report::default().ending_with(kill, time)),
            );
            if let Some(first) = log.kills.last_mut() {
                first.is_group = true;
                first.kill.victim_cgroup.get_or_insert_with(|| cgroup.to_owned());
            }
        } else {
            report.add_line(text);
        }
    }
    log
}

/// `<PRIORITY>[SECONDS] TEXT`. The time can be switched off, and the caller's id may follow it in
/// brackets of its own.
fn split(line: &str) -> Option<(&str, Option<Duration>, &str)> {
    let (priority, rest) = line.strip_prefix('<')?.split_once('>')?;
    let stamped = rest.strip_prefix('[').and_then(|rest| rest.split_once("] "));
    let (stamp, text) = stamped.filter(|(stamp, _)| stamp.contains('.')).unwrap_or(("", rest));
    let seconds = stamp.split(']').next()?.trim().parse().ok();
    Some((priority, seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()), text))
}

/// The kernel writes this line even when it leaves reports out.
fn group_in(text: &str) -> Option<&str> {
    text.strip_prefix("Tasks in ")?
        .strip_suffix(" are going to be killed due to memory.oom.group set")
}

/// The lines that come before a kill.
#[derive(Default)]
struct Report {
    logged: LoggedKill,
    /// How many numbers stand between a pid and a name in the table of processes.
    columns: Option<usize>,
    /// The last kill, if it was taken to be part of a group.
    follower: Option<Kill>,
}

impl Report {
    fn add_line(&mut self, text: &str) {
        if text.contains(" invoked oom-killer: ") {
            *self = Self::default();
        } else if let Some(titles) = text.strip_prefix("[  pid  ]").or(text.strip_prefix("[ pid ]"))
        {
            self.columns = titles.split_whitespace().count().checked_sub(1);
        } else if let Some(columns) = self.columns {
            self.logged.holders.extend(holder_in(text, columns));
        } else if let Some((kibibytes, _)) =
            text.strip_prefix("kmem: usage ").and_then(|it| it.split_once("kB"))
        {
            self.logged.used.kernel = kibibytes.parse::<u64>().unwrap_or(0).saturating_mul(1024);
        } else {
            self.logged.used.add_line(text);
        }
    }

    fn ending_with(self, kill: Kill, time: Option<SystemTime>) -> LoggedKill {
        // Lines that no summary has tied to this kill may be of another.
        let mut logged =
            if kill.victim_cgroup.is_some() { self.logged } else { LoggedKill::default() };
        logged.holders.sort_by_key(|holder| Reverse(holder.bytes));
        logged.holders.truncate(MOST_HOLDERS);
        LoggedKill { kill, time, ..logged }
    }
}

/// `[PID] UID TGID TOTAL_VM RSS … NAME`, with sizes in pages.
fn holder_in(text: &str, columns: usize) -> Option<Holder> {
    let (pid, rest) = text.strip_prefix('[')?.split_once(']')?;
    let words: Vec<&str> = rest.split_whitespace().collect();
    let page = u64::try_from(sysconf(SysconfVar::PAGE_SIZE).ok()??).ok()?;
    Some(Holder {
        pid: pid.trim().parse().ok()?,
        process: words.get(columns..)?.join(" "),
        bytes: words.get(3)?.parse::<u64>().ok()?.checked_mul(page)?,
        owner: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(lines: &[&str]) -> KernelLog {
        let lines: Vec<_> = lines.iter().map(|line| format!("<6>[   12.500000] {line}")).collect();
        parse_past(&lines.join("\n"), Some(SystemTime::UNIX_EPOCH))
    }

    fn killed(pid: i32) -> String {
        format!("Memory cgroup out of memory: Killed process {pid} (dd) total-vm:1kB")
    }

    fn group(name: &str) -> String {
        format!("Tasks in /pod/{name} are going to be killed due to memory.oom.group set")
    }

    #[test]
    fn a_report_has_what_filled_the_limit_and_who_held_it() {
        let log = parsed(&[
            "dd invoked oom-killer: gfp_mask=0xcc0",
            "anon 4096",
            "shmem 8192",
            "[  pid  ]   uid  tgid total_vm      rss pgtables_bytes swapents oom_score_adj name",
            "[     39]     0    39      100        0    4096        0          -998 pause",
            "[     40]     0    40      100       25    4096        0          1000 web worker",
            "oom-kill:constraint=CONSTRAINT_MEMCG,oom_memcg=/pod,task_memcg=/pod/a,task=dd,pid=40,uid=0",
            &killed(40),
            &killed(41),
        ]);
        let [reported, unreported] = &log.kills[..] else { panic!("{log:?}") };
        assert_eq!(
            (reported.used.heap, reported.used.tmpfs, unreported.used.heap),
            (4096, 8192, 0)
        );
        assert_eq!(
            Vec::from_iter(reported.holders.iter().map(|it| it.process.as_str())),
            ["web worker", "pause"]
        );
    }

    #[test]
    fn a_group_is_one_kill_with_its_cgroup_even_without_a_report() {
        let lines = [killed(1), group("a"), killed(1), killed(2), killed(5), group("b"), killed(5)];
        let kills = parsed(&lines.each_ref().map(String::as_str)).kills;
        let found: Vec<_> = kills
            .iter()
            .map(|it| (it.kill.pid, it.kill.victim_cgroup.as_deref(), it.is_group))
            .collect();
        assert_eq!(found, [(1, Some("/pod/a"), true), (5, Some("/pod/b"), true)]);
    }

    #[test]
    fn a_line_may_have_a_time_and_a_caller_and_a_programs_is_no_kill() {
        let time = Some(Duration::from_millis(12_500));
        for (stamp, since_boot) in [("[   12.500000] ", time), ("[12.5][ T7] ", time), ("", None)] {
            let kills =
                |priority| parse_past(&format!("<{priority}>{stamp}{}", killed(7)), None).kills;
            assert_eq!((kills(3)[0].kill.since_boot, kills(11)), (since_boot, vec![]));
        }
    }
}
