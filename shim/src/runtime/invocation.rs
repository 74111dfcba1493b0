//! One run of the runtime: builds its arguments, captures its output, and kills it at the deadline.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use super::failure;
use crate::deadline::Deadline;
use crate::error::{Context, Error, Result};
use crate::reaper;
use crate::stdio::ProcessEnds;

const OUTPUT_LIMIT: u64 = 1 << 20;
const ERROR_OUTPUT_LIMIT: u64 = 32 << 10;
/// How long to wait for a killed runtime to exit, so that a retry does not run at the same time.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Invocation {
    // Boxed because it is large, and every future that awaits the runtime would hold it.
    command: Box<Command>,
    verb: &'static str,
    /// The log file, and its length before this run.
    log: Option<(PathBuf, u64)>,
}

impl Invocation {
    pub fn new(binary: &Path, verb: &'static str) -> Self {
        let mut command = Box::new(Command::new(binary));
        // This is containerd's own sd_notify socket, and runc would pass it to the container.
        if std::env::var_os("NOTIFY_SOCKET").is_some() {
            command.env_remove("NOTIFY_SOCKET");
        }
        Self { command, verb, log: None }
    }

    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.command.arg(argument);
        self
    }

    pub fn flag(&mut self, name: &str, is_set: bool) -> &mut Self {
        if is_set { self.arg(name) } else { self }
    }

    /// Adds an option, unless its value is empty.
    pub fn option(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        if value.as_ref().is_empty() { self } else { self.arg(name).arg(value) }
    }

    /// Has the kernel kill the runtime if the shim dies. It could otherwise hang for ever, or create a
    /// container after `delete` has looked for it. The container does not inherit this.
    pub fn end_with_shim(&mut self) {
        // SAFETY: prctl is a plain system call, which is safe between fork and exec.
        unsafe { self.command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    }

    pub fn log_to(&mut self, path: PathBuf) {
        self.option("--log", &path).option("--log-format", "json");
        let length = path.metadata().map_or(0, |metadata| metadata.len());
        self.log = Some((path, length));
    }

    /// Runs a command that leaves no process running, and returns what it printed.
    pub async fn run(mut self, input: Option<&[u8]>, deadline: Deadline) -> Result<Vec<u8>> {
        let (output, errors) = self.capture(input).context("prepare the runtime's stdio")?;
        self.execute(Some(&errors), deadline).await?;
        read_from(&output, 0, OUTPUT_LIMIT).context("read the runtime's output")
    }

    /// Uses memfds instead of pipes. They need no copying while the runtime runs, and a hook that
    /// keeps one open cannot stall the shim.
    fn capture(&mut self, input: Option<&[u8]>) -> io::Result<(File, File)> {
        let in_memory = || memfd_create(c"runtime", MFdFlags::MFD_CLOEXEC).map(File::from);
        let stdin = match input {
            Some(input) => {
                let mut file = in_memory()?;
                file.write_all(input)?;
                io::Seek::rewind(&mut file)?;
                file.into()
            }
            None => Stdio::null(),
        };
        let (output, errors) = (in_memory()?, in_memory()?);
        self.command.stdin(stdin).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        Ok((output, errors))
    }

    /// Runs a command that creates a container process, which inherits these standard streams.
    pub async fn run_attached(mut self, ends: ProcessEnds, deadline: Deadline) -> Result<()> {
        let or_null = |end: Option<_>| end.map_or_else(Stdio::null, Stdio::from);
        self.command.stdin(or_null(ends.stdin));
        self.command.stdout(or_null(ends.stdout)).stderr(or_null(ends.stderr));
        self.execute(None, deadline).await
    }

    async fn execute(self, errors: Option<&File>, deadline: Deadline) -> Result<()> {
        let Self { mut command, verb, log } = self;
        let program = command.get_program().display().to_string();
        let what = format!("OCI runtime {verb}");
        log::debug!("{program} {:?}", command.get_args());
        let mut child = reaper::spawn(&mut command).map_err(|error| {
            // The quotes are the stock shim's too, and containerd's tests look for them.
            Error::failed(format_args!(
                "{what} failed: run {program:?}: {error}; install it, or set the handler's BinaryName"
            ))
        })?;
        drop(command);

        let status = match deadline.timeout(&what, child.wait()).await {
            Ok(exit) => exit.status,
            Err(error) => {
                log::warn!("{error}; killing {program}");
                child.kill_group();
                let _ = tokio::time::timeout(KILL_TIMEOUT, child.wait()).await;
                return Err(error);
            }
        };
        if status == 0 {
            return Ok(());
        }
        let logged = log.and_then(|(path, start)| {
            let file = File::open(path).ok()?;
            let start = start.max(file.metadata().ok()?.len().saturating_sub(ERROR_OUTPUT_LIMIT));
            failure::in_log(&read_from(&file, start, ERROR_OUTPUT_LIMIT).ok()?)
        });
        let is_logged_by_runtime = logged.is_some();
        let reason = logged
            .or_else(|| failure::in_output(&read_from(errors?, 0, ERROR_OUTPUT_LIMIT).ok()?))
            .unwrap_or_else(|| format!("{program} ended with status {status} and gave no reason"));
        Err(Error {
            is_logged_by_runtime,
            ..Error::failed(format_args!("{what} failed: {reason}"))
        })
    }
}

fn read_from(file: &File, start: u64, limit: u64) -> io::Result<Vec<u8>> {
    let length = file.metadata()?.len().saturating_sub(start).min(limit);
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, start)?;
    Ok(bytes)
}
