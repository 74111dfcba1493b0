//! Where the daemon runs: its cgroup, its OOM score and its core-scheduling group.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::error::{Context, Result};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

pub fn place(daemon: Pid, shim_cgroup: &str) -> Result<()> {
    if !shim_cgroup.is_empty() {
        join_cgroup(daemon, shim_cgroup).with_context(|| {
            format!("join ShimCgroup {shim_cgroup:?}, which must be an existing cgroup's path")
        })?;
    }
    // The score is containerd's plus one, so that the OOM killer picks a shim before containerd.
    containerd_shim::cgroup::adjust_oom_score(daemon.as_raw().cast_unsigned())
        .context("set the shim's OOM score")
}

fn join_cgroup(pid: Pid, cgroup: &str) -> io::Result<()> {
    let relative = Path::new(cgroup.trim_start_matches('/'));
    if relative.components().any(|component| component == Component::ParentDir) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut outcome = Err(Errno::ENOENT.into());
    // On cgroup v1 the path need not exist in every hierarchy.
    for hierarchy in hierarchies()? {
        match File::options().write(true).open(hierarchy.join(relative).join("cgroup.procs")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            procs => outcome = Ok(procs?.write_all(pid.to_string().as_bytes())?),
        }
    }
    outcome
}

fn hierarchies() -> io::Result<Vec<PathBuf>> {
    let root = Path::new(CGROUP_ROOT);
    if root.join("cgroup.controllers").exists() {
        return Ok(vec![root.into()]);
    }
    let entries = fs::read_dir(root)?.flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(directories.map(|entry| entry.path()).collect())
}

/// With `sched_core` set in containerd, no two pods share the hyperthreads of a core.
pub fn isolate_core_if_asked() -> Result<()> {
    const PR_SCHED_CORE: libc::c_int = 62;
    const CREATE: libc::c_ulong = 1;
    const THREAD_GROUP: libc::c_ulong = 1;
    const NONE: libc::c_ulong = 0;
    if std::env::var_os("SCHED_CORE").is_none_or(|value| value.is_empty()) {
        return Ok(());
    }
    // SAFETY: this operation takes only numbers.
    let result = unsafe { libc::prctl(PR_SCHED_CORE, CREATE, NONE, THREAD_GROUP, NONE) };
    Errno::result(result).map(drop).context("enable core scheduling")
}
