//! Follows containerd's own log.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cgward_host::record::RECORD_DIRECTORY;
use cgward_node::log_source::LogSource;
use nix::sys::inotify::{InitFlags, Inotify};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, sleep_until};

/// How far back the log is read.
const JOURNAL_LINES: &str = "--lines=50000";
const FILE_BYTES: u64 = 16 << 20;
const JOURNAL_POLL: Duration = Duration::from_millis(200);
const FILE_POLL: Duration = Duration::from_millis(20);

pub(super) enum ContainerdLog {
    /// With a directory for its `cursor`, `journalctl` does not follow, and is run again and again.
    Journal {
        pid: i32,
        journalctl: Box<Child>,
        cursor: Option<TempDir>,
        next_run: Option<Instant>,
    },
    File {
        path: PathBuf,
        file: File,
    },
}

impl ContainerdLog {
    pub fn open(containerds_pid: i32) -> Result<Self> {
        match LogSource::of(Path::new("/proc"), containerds_pid)? {
            LogSource::Journal(pid) => {
                // The stock shim takes an inotify instance for each container, and root has 128.
                let can_follow = Inotify::init(InitFlags::IN_CLOEXEC).is_ok();
                let cursor =
                    (!can_follow).then(|| tempfile::tempdir_in(RECORD_DIRECTORY)).transpose()?;
                let journalctl = journalctl(pid, cursor.as_ref(), true)?;
                Ok(Self::Journal { pid, journalctl, cursor, next_run: None })
            }
            LogSource::File(path) => {
                Self::of_file(&path).with_context(|| format!("cannot read {}", path.display()))
            }
        }
    }

    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(FILE_BYTES)))?;
        Ok(Self::File { path: path.to_owned(), file })
    }

    /// Waits for the next bytes. None are lost if it is cancelled.
    pub async fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        match self {
            Self::Journal { pid, journalctl: child, cursor, next_run } => loop {
                if let Some(time) = *next_run {
                    sleep_until(time).await;
                    (*child, *next_run) = (journalctl(*pid, cursor.as_ref(), false)?, None);
                }
                let length =
                    child.stdout.as_mut().context("journalctl has no output")?.read(buffer).await?;
                if length > 0 {
                    return Ok(length);
                }
                ensure!(cursor.is_some() && child.wait().await?.success(), "journalctl has ended");
                *next_run = Some(Instant::now() + JOURNAL_POLL);
            },
            Self::File { path, file } => loop {
                // Looked at first, so that all of a rotated file is read before the next one.
                let named = fs::metadata(&*path).ok();
                let (position, length) = (file.stream_position()?, file.read(buffer)?);
                if length > 0 {
                    return Ok(length);
                }
                let inode = file.metadata()?.ino();
                if named.is_some_and(|named| named.ino() != inode || named.len() < position) {
                    *file = File::open(&*path)?;
                } else {
                    sleep(FILE_POLL).await;
                }
            },
        }
    }
}

fn journalctl(pid: i32, cursor: Option<&TempDir>, is_first: bool) -> Result<Box<Child>> {
    let resumes = cursor.map(|it| format!("--cursor-file={}", it.path().join("cursor").display()));
    Command::new("journalctl")
        .args(["--quiet", "--boot", "--output=cat", resumes.as_deref().unwrap_or("--follow")])
        .args(is_first.then_some(JOURNAL_LINES))
        .arg(format!("_PID={pid}"))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .map(Box::new)
        .context("cannot run journalctl")
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_file_is_followed_through_both_kinds_of_rotation() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("containerd.log");
        let mut first = File::create(&path).unwrap();
        let mut log = ContainerdLog::of_file(&path).unwrap();
        let mut next = async || {
            let mut buffer = [0; 64];
            let length = log.read(&mut buffer).await.unwrap();
            String::from_utf8_lossy(&buffer[..length]).into_owned()
        };
        fs::rename(&path, directory.path().join("rotated")).unwrap();
        first.write_all(b"old").unwrap();
        fs::write(&path, "renamed").unwrap();
        assert_eq!([next().await, next().await], ["old", "renamed"]);
        fs::write(&path, "cut").unwrap();
        assert_eq!(next().await, "cut");
    }
}
