//! The one place that starts and reaps child processes.
//!
//! The shim is a subreaper: containers become its children when runc exits, and so do their
//! orphans. It must therefore wait for any child, and nothing else in the process may wait for one.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::sync::lock;

/// The exit status of a process that SIGKILL ended, or of a shell whose child it ended.
pub const KILLED: u32 = 128 + libc::SIGKILL.cast_unsigned();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    /// The exit code, or 128 plus the fatal signal.
    pub status: u32,
    pub signalled: bool,
    pub at: SystemTime,
}

impl Exit {
    pub fn now(status: u32) -> Self {
        Self { status, signalled: false, at: SystemTime::now() }
    }
}

struct Table {
    children: BTreeMap<i32, oneshot::Sender<Exit>>,
    /// For each open [`Adoption`], the exits of unknown processes since it began.
    adoptions: Vec<(u64, Vec<(i32, Exit)>)>,
    adoptions_begun: u64,
}

static TABLE: Mutex<Table> =
    Mutex::new(Table { children: BTreeMap::new(), adoptions: Vec::new(), adoptions_begun: 0 });

/// The open-file limits that the shim was started with, if it has raised its own.
static INHERITED_FILE_LIMITS: OnceLock<(libc::rlim_t, libc::rlim_t)> = OnceLock::new();

/// Starts reaping children, on the current tokio runtime.
pub fn start() -> io::Result<()> {
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut child_signals = signal(SignalKind::child())?;
    tokio::spawn(async move {
        while child_signals.recv().await.is_some() {
            reap();
        }
    });
    Ok(())
}

/// Lets the shim hold the pipes of many execs. Its children still get the original limit.
pub fn raise_file_limit() -> io::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if soft < hard {
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        INHERITED_FILE_LIMITS.get_or_init(|| (soft, hard));
    }
    Ok(())
}

fn reap() {
    loop {
        let mut status = 0;
        // SAFETY: `status` outlives the call. nix's wrapper would lose a child that a real-time
        // signal killed.
        let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        if pid <= 0 {
            return;
        }
        let code = match libc::WIFSIGNALED(status) {
            true => 128 + libc::WTERMSIG(status),
            false => libc::WEXITSTATUS(status),
        };
        let exit = Exit { signalled: libc::WIFSIGNALED(status), ..Exit::now(code.unsigned_abs()) };
        let mut table = lock(&TABLE);
        match table.children.remove(&pid) {
            Some(waiter) => drop(waiter.send(exit)),
            None => table.adoptions.iter_mut().for_each(|(_, exits)| exits.push((pid, exit))),
        }
    }
}

pub struct Child {
    pub pid: i32,
    exit: oneshot::Receiver<Exit>,
}

impl Child {
    fn register(pid: i32, early_exit: Option<Exit>) -> Self {
        let (sender, exit) = oneshot::channel();
        match early_exit {
            Some(early) => drop(sender.send(early)),
            None => drop(lock(&TABLE).children.insert(pid, sender)),
        }
        Self { pid, exit }
    }

    /// May be cancelled and called again, until it has returned once.
    pub async fn wait(&mut self) -> Exit {
        (&mut self.exit).await.unwrap_or_else(|_| Exit::now(255))
    }

    /// Kills the child's whole process group.
    pub fn kill_group(&self) {
        if is_unreaped(self.pid) {
            let _ = nix::sys::signal::killpg(Pid::from_raw(self.pid), nix::sys::signal::SIGKILL);
        }
    }
}

/// Starts `command` as the leader of a new process group. Call it on the event loop's thread, so
/// that the child cannot be reaped before it is registered.
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    if let Some(&(soft, hard)) = INHERITED_FILE_LIMITS.get() {
        // SAFETY: setrlimit is a plain system call, which is safe between fork and exec.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?)) };
    }
    let pid = command.process_group(0).spawn()?.id();
    Ok(Child::register(pid.cast_signed(), None))
}

/// Signals a child. Fails with `ESRCH` once it has been reaped, because its pid may have been
/// reused.
pub fn send_signal(pid: i32, signal: i32) -> Result<(), Errno> {
    if !is_unreaped(pid) {
        return Err(Errno::ESRCH);
    }
    // SAFETY: kill takes no pointers. nix's wrapper has no real-time signals.
    Errno::result(unsafe { libc::kill(pid, signal) }).map(drop)
}

fn is_unreaped(pid: i32) -> bool {
    lock(&TABLE).children.contains_key(&pid)
}

/// Records the exits of unknown children while runc runs. The process that runc creates can exit
/// before the shim has read its pid, and that exit must not be lost.
pub struct Adoption(u64);

impl Adoption {
    pub fn begin() -> Self {
        let mut table = lock(&TABLE);
        table.adoptions_begun += 1;
        let key = table.adoptions_begun;
        table.adoptions.push((key, Vec::new()));
        Self(key)
    }

    pub fn adopt(self, pid: i32) -> Child {
        let seen = lock(&TABLE)
            .adoptions
            .iter()
            .filter(|(key, _)| *key == self.0)
            .find_map(|(_, exits)| exits.iter().rfind(|exit| exit.0 == pid).map(|exit| exit.1));
        // If a child has this pid now, the pid was reused and the recorded exit is another
        // process's.
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        let is_gone = |_: &Exit| waitid(Id::Pid(Pid::from_raw(pid)), peek) == Err(Errno::ECHILD);
        Child::register(pid, seen.filter(is_gone))
    }
}

impl Drop for Adoption {
    fn drop(&mut self) {
        lock(&TABLE).adoptions.retain(|(key, _)| *key != self.0);
    }
}
