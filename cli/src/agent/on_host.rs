//! `cgward on-host`: runs a command in the node's namespaces from the chart's pod, whose image has
//! no `nsenter`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use cgward_host::files::{Persistence, write_atomic};
use cgward_node::containerd::OUR_SHIM;
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

use super::shims;
use crate::exit::{Exit, Misuse};
use crate::report::note;

const TOOL: &str = "cgward";
/// The shim is copied first, so that the tool on the node never finds an older shim beside it.
const PROGRAMS: [&str; 2] = [OUR_SHIM, TOOL];
const NAMESPACES: [(&str, CloneFlags); 2] =
    [("cgroup", CloneFlags::CLONE_NEWCGROUP), ("mnt", CloneFlags::CLONE_NEWNS)];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// First copy both programs to this directory of the node, and run that copy
    #[arg(long, value_name = "DIR")]
    copy_to: Option<PathBuf>,
    /// The command is an uninstall: skip the restart while pods use the shim, and remove the copies
    /// once none does
    #[arg(long, requires = "copy_to")]
    removing: bool,
    /// Enter the node in a child process. `kubectl exec` joins the namespaces of a container's first
    /// process, and finds cgward only if those are still the image's
    #[arg(long, conflicts_with = "copy_to")]
    in_child: bool,
    /// The arguments for cgward
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub async fn run(args: &Args) -> Result<Exit> {
    if args.in_child {
        let status = run_in_child(&args.command).await.context("cannot run cgward in a child")?;
        // As a shell reports a command that a signal has ended.
        std::process::exit(status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1));
    }
    let Some(directory) = &args.copy_to else {
        enter_host()?;
        let error = Command::new("/proc/self/exe").arg0(TOOL).args(&args.command).exec();
        return Err(error).context("cannot run cgward on the node");
    };
    let own = std::env::current_exe()?;
    let read = |name| {
        let path = own.with_file_name(name);
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let contents = PROGRAMS.into_iter().map(read).collect::<Result<Vec<_>>>()?;
    enter_host()?;
    for (name, content) in PROGRAMS.iter().zip(contents) {
        let path = directory.join(name);
        copy(&content, &path).with_context(|| {
            format!("cannot write {}; set install.binDir to a writable directory", path.display())
        })?;
    }
    let tool = directory.join(TOOL);
    let outcome = match args.removing {
        true => remove(directory, &args.command),
        false => Err(Command::new(&tool).args(&args.command).exec().into()),
    };
    outcome.with_context(|| format!("running {}", tool.display()))
}

/// Passes on the signals that ask a container to stop.
async fn run_in_child(command: &[OsString]) -> Result<ExitStatus> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut on_host = tokio::process::Command::new("/proc/self/exe");
    let mut child = on_host.arg0(TOOL).args(["on-host", "--"]).args(command).spawn()?;
    let pid = Pid::from_raw(child.id().context("it has no process id")?.cast_signed());
    loop {
        let received = tokio::select! {
            status = child.wait() => return Ok(status?),
            _ = terminate.recv() => Signal::SIGTERM,
            _ = interrupt.recv() => Signal::SIGINT,
        };
        kill(pid, received)?;
    }
}

fn remove(directory: &Path, uninstall: &[OsString]) -> Result<Exit> {
    let mut uninstall = uninstall.to_vec();
    // A restarted containerd would no longer have the handler, so those pods could start no
    // container.
    if shims::running().next().is_some() {
        note("pods still run under the shim, so containerd is not restarted");
        uninstall.retain(|argument| argument != "--restart");
    }
    let tool = || Command::new(directory.join(TOOL));
    if !tool().args(uninstall).status()?.success() {
        return Ok(Exit::Failed);
    }
    if tool().args(["uninstall", "--check-unused"]).output()?.status.success() {
        for path in PROGRAMS.map(|name| directory.join(name)) {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
    } else {
        note(&format!(
            "the shim is still needed, so both programs stay in {}",
            directory.display()
        ));
    }
    Ok(Exit::Healthy)
}

/// Enters the node's namespaces. The kernel allows that only while the process has one thread.
fn enter_host() -> Result<()> {
    let needs = "the pod needs hostPID, SYS_PTRACE, SYS_ADMIN and SYS_CHROOT";
    let open = |name| {
        File::open(format!("/proc/1/ns/{name}"))
            .with_context(|| format!("cannot see the node; {needs}"))
    };
    if open("mnt")?.metadata()?.ino() == fs::metadata("/proc/self/ns/mnt")?.ino() {
        return Err(Misuse(format!("process 1 has the same mounts as this one; {needs}")).into());
    }
    for (name, kind) in NAMESPACES {
        setns(open(name)?, kind)
            .with_context(|| format!("cannot enter the node's {name} namespace; {needs}"))?;
    }
    Ok(())
}

/// Replaces the file by a rename, so that running shims keep the binary that they started from.
fn copy(content: &[u8], path: &Path) -> std::io::Result<()> {
    if fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    path.parent().map(fs::create_dir_all).transpose()?;
    write_atomic(path, content, 0o755, Persistence::Synced)
}
