//! Pipes and fifos on the event loop, and moving bytes between them inside the kernel.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::coop::consume_budget;

use super::Owner;

/// The size that both pipes of a stream grow to once its reader falls behind. splice(2) does not
/// merge small writes, so the default size would soon block a container while containerd is down.
const GROWN_SIZE: i32 = 256 << 10;

/// The shim's end of a pipe, fifo or terminal.
pub type End = AsyncFd<File>;

/// A pipe, as (reader, writer), that the process can reopen through `/dev/stdout` and the like.
pub fn owned_by(owner: &Owner) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    if (owner.uid, owner.gid) != (0, 0) {
        fchown(&reader, Some(owner.uid), Some(owner.gid))?;
    }
    Ok((reader.into(), writer.into()))
}

pub fn reading(fd: impl Into<OwnedFd>) -> io::Result<End> {
    register(fd.into(), Interest::READABLE)
}

pub fn writing(fd: impl Into<OwnedFd>) -> io::Result<End> {
    register(fd.into(), Interest::WRITABLE)
}

pub fn register(fd: OwnedFd, interest: Interest) -> io::Result<End> {
    fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    // SAFETY: the file owns its descriptor, and nothing here replaces the file.
    Ok(unsafe { AsyncFd::register_with_interest(fd.into(), interest) }?)
}

/// Opens both ends of a fifo, as (reader, writer), without waiting for anyone.
pub fn open_fifo(path: &Path) -> io::Result<(File, File)> {
    let reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let writer = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    Ok((reader, writer))
}

/// Opens a stdin fifo. The reader sees no end of file until the returned writer is dropped.
pub fn open_input(path: &Path) -> io::Result<(End, File)> {
    let (reader, writer) = open_fifo(path)?;
    Ok((reading(reader)?, writer))
}

/// Polls `fd` without waiting. Returns any of `events` that are ready, a hang-up or an error.
pub fn poll_now(fd: impl AsFd, events: PollFlags) -> PollFlags {
    let mut fds = [PollFd::new(fd.as_fd(), events)];
    while poll(&mut fds, PollTimeout::ZERO) == Err(Errno::EINTR) {}
    fds[0].revents().unwrap_or(PollFlags::empty())
}

/// Moves everything from one pipe to another.
pub async fn splice_all(source: &End, destination: &End) -> io::Result<()> {
    let mut has_grown = false;
    loop {
        consume_budget().await;
        let mut readable = source.readable().await?;
        let mut writable = destination.writable().await?;
        let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
        match splice(source, None, destination, None, GROWN_SIZE as usize, flags) {
            Ok(0) => return Ok(()),
            Ok(_) | Err(Errno::EINTR) => {}
            // The error does not say which side is not ready.
            Err(Errno::EAGAIN) if poll_now(source, PollFlags::POLLIN).is_empty() => {
                // tokio never clears "closed". If the fifo was closed and has a new writer, it
                // would seem ready for ever and this loop would spin.
                if readable.ready().is_read_closed() {
                    return Ok(());
                }
                readable.clear_ready();
            }
            Err(Errno::EAGAIN) if !poll_now(destination, PollFlags::POLLOUT).is_empty() => {}
            Err(Errno::EAGAIN) if has_grown => writable.clear_ready(),
            Err(Errno::EAGAIN) => {
                has_grown = true;
                for pipe in [source, destination] {
                    let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(GROWN_SIZE));
                }
            }
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Waits for data and reads it. Zero means end of file.
pub async fn read(source: &End, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        consume_budget().await;
        let mut readable = source.readable().await?;
        let has_ended = readable.ready().is_read_closed();
        match readable.try_io(|source| source.get_ref().read(buffer)) {
            Ok(read) => return read,
            Err(_) if has_ended => return Ok(0),
            Err(_) => {}
        }
    }
}

pub async fn write_all(destination: &End, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut writable = destination.writable().await?;
        let has_ended = writable.ready().is_write_closed();
        match writable.try_io(|destination| destination.get_ref().write(bytes)) {
            Ok(written) => bytes = &bytes[written?..],
            Err(_) if has_ended => return Err(io::ErrorKind::BrokenPipe.into()),
            Err(_) => {}
        }
    }
    Ok(())
}
