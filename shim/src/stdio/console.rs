//! A process's terminal: getting its master side from the runtime, and relaying both ways.

use std::io::{self, IoSliceMut, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use tempfile::TempDir;
use tokio::io::Interest;
use tokio::net::UnixListener;
use tokio::sync::Notify;

use super::pipe::{self, End};
use super::sink::Sink;

const SOCKET_NAME: &str = "pty";
/// One read of a terminal returns at most this many bytes.
const BUFFER_SIZE: usize = 4096;
/// How many reads follow a hang-up. It is enough to empty the terminal, and is limited so that a
/// child that keeps writing cannot keep the relay running.
const LAST_READS: usize = 64;

/// The socket over which the runtime sends the terminal.
pub struct ConsoleSocket {
    listener: UnixListener,
    directory: TempDir,
}

impl ConsoleSocket {
    pub fn bind(parent: &Path) -> io::Result<Self> {
        let owner_only = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let directory = tempfile::Builder::new().permissions(owner_only).tempdir_in(parent)?;
        Ok(Self { listener: UnixListener::bind(directory.path().join(SOCKET_NAME))?, directory })
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join(SOCKET_NAME)
    }

    pub async fn receive(self) -> io::Result<Console> {
        let (stream, _) = self.listener.accept().await?;
        let master = stream.async_io(Interest::READABLE, || receive_fd(stream.as_raw_fd())).await?;
        let master = pipe::register(master, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Console { master, hang_up: Notify::new() })
    }
}

fn receive_fd(socket: RawFd) -> io::Result<OwnedFd> {
    let mut name = [0; 256];
    let mut data = [IoSliceMut::new(&mut name)];
    let mut space = nix::cmsg_space!(RawFd);
    let message = recvmsg::<()>(socket, &mut data, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let mut received = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(fds) = control {
            // SAFETY: the kernel has just made these descriptors, and nothing else knows them.
            received.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    received.into_iter().next().ok_or_else(|| io::Error::other("the runtime sent no descriptor"))
}

pub struct Console {
    master: End,
    hang_up: Notify,
}

impl Console {
    pub fn resize(&self, columns: u32, rows: u32) -> io::Result<()> {
        let clamp = |length| u16::try_from(length).unwrap_or(u16::MAX);
        let size = libc::winsize {
            ws_row: clamp(rows),
            ws_col: clamp(columns),
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: this request reads one `winsize`, which outlives the call.
        Errno::result(unsafe { libc::ioctl(self.master.as_raw_fd(), libc::TIOCSWINSZ, &size) })?;
        Ok(())
    }

    /// Ends the relay once the output written so far is delivered.
    pub fn hang_up(&self) {
        self.hang_up.notify_one();
    }

    /// Copies until the terminal closes or is hung up. The end of the input hangs it up, which is
    /// how a shell learns that its user has gone.
    pub async fn relay(&self, input: Option<End>, output: &mut Sink) {
        let feed = async {
            if let Some(input) = input {
                self.feed(&input).await;
                self.hang_up();
            }
            std::future::pending().await
        };
        tokio::select! {
            () = self.drain(output) => {}
            () = feed => {}
        }
    }

    async fn feed(&self, input: &End) {
        let mut buffer = vec![0; BUFFER_SIZE];
        while let Ok(length @ 1..) = pipe::read(input, &mut buffer).await {
            if pipe::write_all(&self.master, &buffer[..length]).await.is_err() {
                return;
            }
        }
    }

    async fn drain(&self, output: &mut Sink) {
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            let read = tokio::select! {
                biased;
                () = self.hang_up.notified() => break,
                read = pipe::read(&self.master, &mut buffer) => read,
            };
            // When its last process has closed it, reading a terminal fails with `EIO`.
            let Ok(length @ 1..) = read else { return };
            output.write(&buffer[..length]).await;
        }
        for _ in 0..LAST_READS {
            let Ok(length @ 1..) = self.master.get_ref().read(&mut buffer) else { return };
            output.write(&buffer[..length]).await;
        }
    }
}
