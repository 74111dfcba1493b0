//! The node's own daemons among the running processes.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use procfs_core::FromRead;
use procfs_core::process::Stat;

use crate::root::file_name;

/// `USER_HZ`, the same on every architecture that Kubernetes runs on.
const TICK: Duration = Duration::from_millis(10);
/// Prefixes of the names that the kernel shows, which it cuts to 15 bytes.
const DAEMONS: [&str; 4] = ["containerd", "kubelet", "kubelite", "k3s"];

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: i32,
    pub uid: u32,
    pub arguments: Vec<String>,
    /// Its cgroup in the hierarchy that systemd keeps.
    pub cgroup: String,
    pub started: SystemTime,
    pub has_children: bool,
}

impl Process {
    /// The daemons and shims of this node, oldest first. Those inside a container belong to another
    /// node, and those of other users could be anything, so neither is listed.
    pub fn daemons() -> Vec<Self> {
        let stats: Vec<Stat> = pids("/proc")
            .filter_map(|pid| Stat::from_file(format!("/proc/{pid}/stat")).ok())
            .collect();
        let parents: BTreeSet<i32> = stats.iter().map(|stat| stat.ppid).collect();
        let booted = boot_time().unwrap_or(SystemTime::UNIX_EPOCH);
        let mut daemons: Vec<Self> = stats
            .iter()
            .filter(|stat| DAEMONS.iter().any(|name| stat.comm.starts_with(name)))
            .filter_map(|stat| Self::read(stat, booted, parents.contains(&stat.pid)))
            .collect();
        daemons.sort_by_key(|daemon| daemon.started);
        daemons
    }

    fn read(stat: &Stat, booted: SystemTime, has_children: bool) -> Option<Self> {
        let read = |name: &str| {
            let bytes = fs::read(format!("/proc/{}/{name}", stat.pid)).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        let status = read("status")?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let uid = field("Uid:")?.split_whitespace().next()?.parse().ok()?;
        let is_nested = field("NSpid:").is_some_and(|pids| pids.split_whitespace().count() > 1);
        let cgroup = systemd_cgroup(&read("cgroup")?).to_owned();
        let arguments: Vec<String> =
            read("cmdline")?.split_terminator('\0').map(str::to_owned).collect();
        let is_ours = is_trusted(uid) && !is_nested && !cgroup.contains("kubepods");
        let started = booted + TICK.mul_f64(stat.starttime as f64);
        (is_ours && !arguments.is_empty()).then_some(Self {
            pid: stat.pid,
            uid,
            arguments,
            cgroup,
            started,
            has_children,
        })
    }

    /// The program's name. k3s rewrites its command line into one argument, such as `k3s server`.
    pub fn name(&self) -> String {
        let first = self.arguments.first().and_then(|first| first.split_whitespace().next());
        file_name(Path::new(first.unwrap_or_default())).into_owned()
    }

    /// Whether a path that it was started with, or its service, is named after `word`.
    pub fn mentions(&self, word: &str) -> bool {
        let directory = format!("/{word}/");
        self.unit().is_some_and(|unit| unit.contains(word))
            || self.name().starts_with(word)
            || self.arguments.iter().any(|argument| argument.contains(&directory))
    }

    /// The system service that it runs in.
    pub fn unit(&self) -> Option<&str> {
        let unit = self.cgroup.split('/').find(|part| part.ends_with(".service"))?;
        (!unit.starts_with("user@")).then_some(unit)
    }

    /// The program that it runs, even if an upgrade has since replaced the file. Root is never
    /// handed another user's program.
    pub fn program(&self) -> Option<PathBuf> {
        let running = PathBuf::from(format!("/proc/{}/exe", self.pid));
        let named = self.arguments.first().map(PathBuf::from).filter(|path| path.is_absolute());
        let is_safe = self.uid == 0 || self.uid == nix::unistd::geteuid().as_raw();
        if running.exists() { Some(running) } else { named }.filter(|_| is_safe)
    }

    /// The directories in which it looks for programs.
    pub fn search_path(&self) -> Option<Vec<PathBuf>> {
        let environment = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let path = environment.split('\0').find_map(|pair| pair.strip_prefix("PATH="))?;
        Some(std::env::split_paths(path).filter(|path| path.is_absolute()).collect())
    }
}

/// Root's, ours, or those of the user who ran us through sudo to look at a rootless node.
fn is_trusted(uid: u32) -> bool {
    uid == 0
        || uid == nix::unistd::geteuid().as_raw()
        || std::env::var("SUDO_UID").is_ok_and(|caller| caller.parse() == Ok(uid))
}

/// The numbered entries of a directory under `/proc`.
pub fn pids(directory: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The path that a `/proc/PID/cgroup` file gives for systemd's hierarchy.
pub fn systemd_cgroup(membership: &str) -> &str {
    let path = |marker| membership.lines().find_map(|line| Some(line.split_once(marker)?.1));
    path(":name=systemd:").or_else(|| path("0::")).unwrap_or("/")
}

/// From the uptime, which is finer than the whole seconds of `/proc/stat`.
fn boot_time() -> Option<SystemTime> {
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    let seconds = uptime.split_whitespace().next()?.parse().ok()?;
    SystemTime::now().checked_sub(Duration::try_from_secs_f64(seconds).ok()?)
}
