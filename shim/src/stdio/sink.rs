//! The destination of an output stream. Even if it fails, the process is never sent SIGPIPE.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use nix::poll::PollFlags;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::log_file::LogFile;
use super::pipe::{self, End};
use super::target::fifo_path;
use crate::deadline::Deadline;
use crate::error::{Context, Result};

const BUFFER_SIZE: usize = 16 << 10;

pub enum Sink {
    Pipe { writer: End, fifo: Option<Fifo> },
    File(LogFile),
    Discard,
}

pub struct Fifo {
    path: PathBuf,
    /// Held open but never read, so that output waits in the fifo while containerd restarts.
    spare_reader: File,
}

impl Sink {
    /// A fifo, or an existing file in its place; `None` for an empty name.
    pub async fn named(name: &str, deadline: Deadline) -> Result<Option<Self>> {
        if name.is_empty() {
            return Ok(None);
        }
        let (path, what) = (fifo_path(name), format!("open {name}"));
        if !fs::metadata(&path).context(&what)?.file_type().is_fifo() {
            return Self::log_file(&path, deadline).await.map(Some);
        }
        let (spare_reader, writer) = pipe::open_fifo(&path).context(&what)?;
        let writer = pipe::writing(writer).context(&what)?;
        Ok(Some(Self::Pipe { writer, fifo: Some(Fifo { path, spare_reader }) }))
    }

    pub async fn log_file(path: &Path, deadline: Deadline) -> Result<Self> {
        LogFile::open(path, deadline).await.map(Self::File)
    }

    pub fn pipe(writer: OwnedFd) -> io::Result<Self> {
        Ok(Self::Pipe { writer: pipe::writing(writer)?, fifo: None })
    }

    /// Copies from `source` until its end of file.
    pub async fn copy_from(&mut self, source: &End) {
        if let Self::Pipe { writer, .. } = self {
            match pipe::splice_all(source, writer).await {
                Ok(()) => return,
                Err(error) => self.give_up(&error),
            }
        }
        let mut buffer = vec![0; BUFFER_SIZE];
        while let Ok(length @ 1..) = pipe::read(source, &mut buffer).await {
            self.write(&buffer[..length]).await;
        }
    }

    pub async fn write(&mut self, bytes: &[u8]) {
        match self {
            Self::Pipe { writer, .. } => {
                if let Err(error) = pipe::write_all(writer, bytes).await {
                    self.give_up(&error);
                }
            }
            Self::File(file) => file.write(bytes).await,
            Self::Discard => {}
        }
    }

    fn give_up(&mut self, error: &io::Error) {
        log::warn!("dropping the rest of a process's output: {error}");
        *self = Self::Discard;
    }

    /// Ends the stream. A fifo that nobody has open would lose its content, so this first waits
    /// for a reader: a containerd that was down at the exit still gets the last lines.
    pub async fn close(self) {
        match self {
            Self::Pipe { writer, fifo: Some(Fifo { path, spare_reader }) } => {
                drop(spare_reader);
                if let Err(error) = await_reader(&writer, &path).await {
                    log::debug!("not waiting for a reader of {}: {error}", path.display());
                }
            }
            Self::File(file) => file.close().await,
            Self::Pipe { fifo: None, .. } | Self::Discard => {}
        }
    }
}

async fn await_reader(writer: &End, path: &Path) -> io::Result<()> {
    let has_reader = || !pipe::poll_now(writer, PollFlags::empty()).contains(PollFlags::POLLERR);
    if has_reader() {
        return Ok(());
    }
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC)?;
    inotify.add_watch(path, AddWatchFlags::IN_OPEN)?;
    let openings = pipe::reading(inotify)?;
    while !has_reader() {
        pipe::read(&openings, &mut [0; 64]).await?;
    }
    Ok(())
}
