//! Reads the kernel's log and the daemons' logs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use cgward_guard::ownership::{cgroup_of, main_path};
use cgward_host::kernel_log;
use cgward_node::log_source::LogSource;
use cgward_policy::causes::logs::{DaemonLog, Holder, KernelLog, time_of};
use cgward_policy::level::pod_uid_of;
use cgward_policy::oom::OomScope;
use cgward_policy::pods::Pod;
use tokio::io::AsyncBufReadExt;
use tokio::process::Command;

use crate::Sources;
use crate::usage::unnamed;

/// How much of a log's end is read.
const JOURNAL_LINES: usize = 20_000;
const FILE_BYTES: u64 = 4 << 20;
const DEADLINE: Duration = Duration::from_secs(10);
/// A stop begins before the exit, by as much as its grace period.
const BEFORE_AN_EXIT: Duration = Duration::from_secs(300);

/// Names the owner of each process that held memory at a kill above the pods.
pub fn of_kernel(sources: &Sources, pods: &[Pod]) -> io::Result<KernelLog> {
    let mut log = kernel_log::read_past()?;
    let victims =
        log.kills.iter().filter_map(|it| Some((it.kill.pid, it.kill.victim_cgroup.clone()?)));
    let victims: BTreeMap<i32, String> = victims.collect();
    let owner = |Holder { pid, process, .. }: &Holder| {
        // The pid may be another process's by now.
        let is_same =
            sources.kernel_file(format!("/proc/{pid}/comm")).is_some_and(|it| it.trim() == process);
        let running = cgroup_of(sources.host, *pid).ok().filter(|_| is_same);
        let path = running.as_ref().map(main_path).or(victims.get(pid).map(String::as_str))?;
        let uid = pod_uid_of(path);
        let pod = pods.iter().find(|pod| Some(&pod.uid) == uid.as_ref());
        Some(
            pod.map_or_else(|| unnamed::named_after(path).subject, |pod| pod.subject.clone())
                .to_string(),
        )
    };
    let mut owners = BTreeMap::new();
    for logged in &mut log.kills {
        let is_of_a_pod = matches!(&logged.kill.scope, Some(OomScope::Cgroup(path)) if pod_uid_of(path).is_some());
        for holder in logged.holders.iter_mut().filter(|_| !is_of_a_pod) {
            let known =
                owners.entry((holder.pid, holder.process.clone())).or_insert_with(|| owner(holder));
            holder.owner = known.clone().filter(|name| !name.is_empty());
        }
    }
    Ok(log)
}

/// What containerd, the kubelet and systemd-oomd have logged of the exits from `since` on. `None`
/// if no log can be read.
pub async fn of_daemons(sources: &Sources, since: Option<SystemTime>) -> Option<DaemonLog> {
    let pids = sources.daemons.pids.iter();
    let places: BTreeSet<_> =
        pids.filter_map(|&pid| LogSource::of(Path::new("/proc"), pid).ok()).collect();
    // By name, so that an earlier process and an earlier boot count too.
    let mut programs = BTreeSet::from(["containerd", "kubelet"].map(str::to_owned));
    let (mut log, mut is_read) = (DaemonLog::default(), false);
    for place in places {
        match place {
            LogSource::Journal(pid) => {
                programs.extend(
                    sources.kernel_file(format!("/proc/{pid}/comm")).map(|it| it.trim().to_owned()),
                );
            }
            LogSource::File(path) => is_read |= add_file(&mut log, &path).is_ok(),
        }
    }
    let since = since.and_then(|since| since.checked_sub(BEFORE_AN_EXIT));
    let of_journal = tokio::time::timeout(DEADLINE, add_journal(&mut log, &programs, since)).await;
    // A part of the journal would make it seem that nothing was logged after that.
    (of_journal.ok()?.is_ok() || is_read).then_some(log)
}

fn add_file(log: &mut DaemonLog, path: &Path) -> io::Result<()> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(FILE_BYTES)))?;
    for line in BufReader::new(file.take(2 * FILE_BYTES)).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        log.add_line(&line, time_of(&line));
    }
    Ok(())
}

async fn add_journal(
    log: &mut DaemonLog,
    programs: &BTreeSet<String>,
    since: Option<SystemTime>,
) -> Result<()> {
    let since = since.and_then(|since| since.duration_since(UNIX_EPOCH).ok());
    let mut journalctl = Command::new("journalctl")
        // With `--since`, an older journalctl takes `--lines` from the start, so they are counted here.
        .args(["--quiet", "--output=short-unix", "--reverse"])
        .args(since.map(|since| format!("--since=@{}", since.as_secs())))
        .args(programs.iter().map(|name| format!("_COMM={name}")))
        // Any user can name a program so. systemd-oomd has a user of its own.
        .args(["_UID=0", "+", "_SYSTEMD_UNIT=systemd-oomd.service"])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let output = journalctl.stdout.take().context("journalctl has no output")?;
    let mut lines = tokio::io::BufReader::new(output).split(b'\n');
    let (mut kept, mut first_of_containerd, mut count) = (Vec::new(), None, 0);
    while count < JOURNAL_LINES
        && let Some(line) = lines.next_segment().await?
    {
        count += 1;
        let line = String::from_utf8_lossy(&line).into_owned();
        // The further lines of a message, such as a probe's output, are indented and have no time.
        let seconds = line.split(' ').next().and_then(|seconds| seconds.parse().ok());
        let time =
            seconds.and_then(|it| UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(it).ok()?));
        if time.is_some() && DaemonLog::may_matter(&line) {
            kept.push((line, time));
        } else if time.is_some() && DaemonLog::is_of_containerd(&line) {
            first_of_containerd = time;
        }
    }
    ensure!(count == JOURNAL_LINES || journalctl.wait().await?.success(), "journalctl has failed");
    kept.iter().rev().for_each(|(line, time)| log.add_line(line, *time));
    log.begins = log.begins.into_iter().chain(first_of_containerd).min();
    Ok(())
}
