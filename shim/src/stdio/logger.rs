//! A `binary://` logger: a program that reads a process's output on descriptors 3 and 4, and
//! closes or writes to 5 when it is ready.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::errno::Errno;
use tokio::time::timeout;

use super::target::LoggerCommand;
use super::{Owner, pipe};
use crate::deadline::Deadline;
use crate::error::{Context, Error, Result};
use crate::reaper::{self, Child};

/// How long a logger may take to exit at the end of its input, before it is sent SIGTERM.
const FINISH_TIMEOUT: Duration = Duration::from_secs(1);
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(12);

/// A running logger. It is killed when this value is dropped.
pub struct Logger(Child);

impl Logger {
    /// Returns the logger with the pipes to it, for stdout and stderr.
    pub async fn start(
        command: &LoggerCommand,
        owner: &Owner<'_>,
        deadline: Deadline,
    ) -> Result<(Self, [OwnedFd; 2])> {
        let what = format!("the logger {}", command.program.display());
        let (logger, outputs, ready) =
            Self::spawn(command, owner).with_context(|| format!("start {what}"))?;
        let confirmed = deadline
            .timeout(&format!("the start of {what}"), pipe::read(&ready, &mut [0]))
            .await?
            .with_context(|| format!("wait for {what}"))?;
        if command.must_confirm && confirmed == 0 {
            return Err(Error::failed(format_args!(
                "{what} ended without saying that it is ready"
            )));
        }
        Ok((logger, outputs))
    }

    fn spawn(logger: &LoggerCommand, owner: &Owner) -> io::Result<(Self, [OwnedFd; 2], pipe::End)> {
        let (stdout_reader, stdout) = pipe::owned_by(owner)?;
        let (stderr_reader, stderr) = pipe::owned_by(owner)?;
        let (ready, ready_writer) = io::pipe()?;
        // Renumbered to above 5, so that placing one descriptor cannot overwrite another.
        let renumber = |fd: OwnedFd| rustix::io::fcntl_dupfd_cloexec(fd, 6);
        let passed =
            [renumber(stdout_reader)?, renumber(stderr_reader)?, renumber(ready_writer.into())?];

        let mut command = Command::new(&logger.program);
        command
            .args(&logger.arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
            .env_clear()
            .env("CONTAINER_ID", owner.id)
            .env("CONTAINER_NAMESPACE", owner.namespace);
        // SAFETY: dup2 is safe between fork and exec. The daemon holds descriptors 3 to 5 for its
        // whole life, so none of them is the pipe over which std reports a failed exec.
        unsafe {
            command.pre_exec(move || {
                for (fd, number) in passed.iter().zip(3..) {
                    Errno::result(libc::dup2(fd.as_raw_fd(), number))?;
                }
                Ok(())
            });
        }
        Ok((Self(reaper::spawn(&mut command)?), [stdout, stderr], pipe::reading(ready)?))
    }

    pub async fn stop(mut self) {
        if timeout(FINISH_TIMEOUT, self.0.wait()).await.is_ok() {
            return;
        }
        let _ = reaper::send_signal(self.0.pid, libc::SIGTERM);
        if timeout(TERMINATE_TIMEOUT, self.0.wait()).await.is_err() {
            log::warn!("killing a logger that ignores SIGTERM");
        }
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        self.0.kill_group();
    }
}
