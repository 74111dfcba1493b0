//! The node's own daemons among the running processes.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cgward_host::cgroup::read_kernel_file;
use nix::unistd::geteuid;
use procfs_core::FromRead;
use procfs_core::process::Stat;

use crate::root::{Root, file_name};

/// `USER_HZ`, the same on every architecture that Kubernetes runs on.
const TICK: Duration = Duration::from_millis(10);
/// Prefixes of the daemons' `comm` names, which the kernel cuts to 15 bytes.
const DAEMONS: [&str; 4] = ["containerd", "kubelet", "kubelite", "k3s"];
const SHIM: &str = "containerd-shim";
/// The kernel's `PROC_PID_INIT_INO`.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: i32,
    pub arguments: Vec<String>,
    /// Its cgroup in the hierarchy that systemd keeps.
    pub cgroup: String,
    pub started: SystemTime,
}

/// The processes whose names are those of daemons and shims.
///
/// A daemon decides which programs we run and which files we read and edit. So only root's and our
/// own are listed, and never those of another user, even the one who ran us through sudo.
pub struct ProcessTable {
    proc: PathBuf,
    uids: Vec<u32>,
    daemons: Vec<i32>,
    shims: Vec<i32>,
}

impl ProcessTable {
    pub fn read() -> Self {
        Self::owned_by(Path::new("/proc"), &[0, geteuid().as_raw()])
    }

    fn owned_by(proc: &Path, uids: &[u32]) -> Self {
        let (mut daemons, mut shims) = (Vec::new(), Vec::new());
        for pid in pids(proc) {
            let name = read_kernel_file(&proc.join(format!("{pid}/comm"))).unwrap_or_default();
            if name.starts_with(SHIM) {
                shims.push(pid);
            } else if DAEMONS.iter().any(|daemon| name.starts_with(daemon)) {
                daemons.push(pid);
            }
        }
        Self { proc: proc.to_owned(), uids: uids.to_owned(), daemons, shims }
    }

    /// Oldest first.
    pub fn daemons(&self) -> Vec<Process> {
        let mut daemons: Vec<_> = self.daemons.iter().filter_map(|&it| self.process(it)).collect();
        daemons.sort_by_key(|daemon| daemon.started);
        daemons
    }

    pub fn shims(&self) -> impl Iterator<Item = Process> {
        self.shims.iter().filter_map(|&pid| self.process(pid))
    }

    pub fn childless_shims(&self) -> impl Iterator<Item = Process> {
        let parents: BTreeSet<i32> =
            pids(&self.proc).filter_map(|pid| Some(self.stat(pid)?.ppid)).collect();
        let childless = self.shims.iter().filter(move |pid| !parents.contains(pid));
        childless.filter_map(|&pid| self.process(pid))
    }

    fn stat(&self, pid: i32) -> Option<Stat> {
        Stat::from_file(self.proc.join(format!("{pid}/stat"))).ok()
    }

    fn process(&self, pid: i32) -> Option<Process> {
        let read = |name: &str| {
            let bytes = fs::read(self.proc.join(format!("{pid}/{name}"))).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        let status = read("status")?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let uid = field("Uid:")?.split_whitespace().next()?.parse().ok()?;
        let booted = boot_time().unwrap_or(SystemTime::UNIX_EPOCH);
        let process = Process {
            pid,
            arguments: read("cmdline")?.split_terminator('\0').map(str::to_owned).collect(),
            cgroup: systemd_cgroup(&read("cgroup")?).to_owned(),
            started: booted + TICK.mul_f64(self.stat(pid)?.starttime as f64),
        };
        // A daemon inside a container belongs to another node, such as one of kind's.
        let is_in_container = process.cgroup.contains("kubepods")
            || field("NSpid:").is_some_and(|pids| pids.split_whitespace().count() > 1);
        (self.uids.contains(&uid) && !is_in_container && !process.arguments.is_empty())
            .then_some(process)
    }
}

impl Process {
    /// The daemons of the user who ran us through sudo. Use nothing of them but their cgroups.
    pub(crate) fn of_sudo_caller() -> Vec<Self> {
        let caller = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
        caller
            .map_or(Vec::new(), |uid| ProcessTable::owned_by(Path::new("/proc"), &[uid]).daemons())
    }

    /// Whether a file has been written since this process started.
    pub fn predates(&self, root: &Root, path: &Path) -> bool {
        // A process's start time is only accurate to a clock tick or two.
        const CLOCK_SLACK: Duration = Duration::from_millis(100);
        let written = root.metadata(path).and_then(|metadata| metadata.modified().ok());
        // A time in the future means a wrong clock, not an edit.
        written.is_some_and(|at| at > self.started + CLOCK_SLACK && at.elapsed().is_ok())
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

    /// The program that it runs, even if an upgrade has since replaced the file.
    pub fn program(&self) -> Option<PathBuf> {
        let running = PathBuf::from(format!("/proc/{}/exe", self.pid));
        let named = self.arguments.first().map(PathBuf::from).filter(|path| path.is_absolute());
        if running.exists() { Some(running) } else { named }
    }

    /// The directories in which it looks for programs.
    pub fn search_path(&self) -> Option<Vec<PathBuf>> {
        let environment = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let path = environment.split('\0').find_map(|pair| pair.strip_prefix("PATH="))?;
        Some(std::env::split_paths(path).filter(|path| path.is_absolute()).collect())
    }
}

/// Whether this process, as `proc` shows it, is outside the machine's first PID namespace.
pub fn is_own_pid_namespace(proc: &Path) -> bool {
    fs::metadata(proc.join("self/ns/pid")).is_ok_and(|it| it.ino() != FIRST_PID_NAMESPACE)
}

/// The numbered entries of a directory under `/proc`.
pub fn pids(directory: &Path) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The path that a `/proc/PID/cgroup` file gives for systemd's hierarchy.
pub fn systemd_cgroup(membership: &str) -> &str {
    let path = |marker| membership.lines().find_map(|line| Some(line.split_once(marker)?.1));
    path(":name=systemd:").or_else(|| path("0::")).unwrap_or("/")
}

/// Computed from the uptime, because `/proc/stat` has only whole seconds.
fn boot_time() -> Option<SystemTime> {
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    let seconds = uptime.split_whitespace().next()?.parse().ok()?;
    SystemTime::now().checked_sub(Duration::try_from_secs_f64(seconds).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_daemons_of_the_given_users_are_listed() {
        let proc = tempfile::tempdir().unwrap();
        let own_stat = fs::read_to_string("/proc/self/stat").unwrap();
        let (_, counters) = own_stat.rsplit_once(')').unwrap();
        // The third is a set-user-ID program, whose real user chose its arguments and its PATH.
        for (pid, uids) in [(1, "0 0"), (2, "1000 1000"), (3, "1000 0")] {
            let directory = proc.path().join(pid.to_string());
            fs::create_dir(&directory).unwrap();
            for (name, text) in [
                ("stat", format!("{pid} (containerd){counters}")),
                ("comm", "containerd\n".to_owned()),
                ("status", format!("Uid:\t{uids}\n")),
                ("cmdline", "containerd\0".to_owned()),
                ("cgroup", "0::/\n".to_owned()),
            ] {
                fs::write(directory.join(name), text).unwrap();
            }
        }
        let listed = |uids| -> BTreeSet<i32> {
            ProcessTable::owned_by(proc.path(), uids)
                .daemons()
                .iter()
                .map(|process| process.pid)
                .collect()
        };
        assert_eq!(listed(&[0]), [1].into());
        assert_eq!(listed(&[0, 1000]), [1, 2, 3].into());
    }
}
