//! A file that receives a process's output.
//!
//! Any call on a file can wait for a slow disk, so each runs on a blocking thread. That thread
//! exits soon after the output stops, and a pod whose output goes to fifos never starts one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use crate::deadline::Deadline;
use crate::error::{Context, Result};

pub struct LogFile {
    file: Arc<File>,
    /// The last write failed, and that has been logged.
    is_failing: bool,
}

impl LogFile {
    /// Opens `path` for appending, and creates it and its directory if they are missing.
    pub async fn open(path: &Path, deadline: Deadline) -> Result<Self> {
        let what = format!("open the log file {}", path.display());
        let path = path.to_owned();
        let opening = on_blocking_thread(move || {
            path.parent().map(fs::create_dir_all).transpose()?;
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            File::options().append(true).create(true).mode(0o644).custom_flags(flags).open(path)
        });
        let file = deadline.timeout(&what, opening).await?.context(&what)?;
        Ok(Self { file: Arc::new(file), is_failing: false })
    }

    /// Drops output that cannot be written. A full disk may clear, so every write is tried.
    pub async fn write(&mut self, bytes: &[u8]) {
        let (file, bytes) = (self.file.clone(), bytes.to_vec());
        let failure = on_blocking_thread(move || file.as_ref().write_all(&bytes)).await.err();
        if let Some(error) = failure.as_ref().filter(|_| !self.is_failing) {
            log::warn!("dropping output until its log file takes it again: {error}");
        }
        self.is_failing = failure.is_some();
    }

    /// On a network filesystem, closing a file waits until its data has reached the server.
    pub async fn close(self) {
        let _ = spawn_blocking(move || drop(self)).await;
    }
}

/// tokio panics if it cannot start a thread. The extra task turns that into an error, because a
/// panic in the caller would close the process's pipe and so send the process SIGPIPE.
async fn on_blocking_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::spawn(async { spawn_blocking(work).await }).await??
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;
    use crate::launch::event_loop;

    #[tokio::test]
    async fn output_is_appended_in_order_to_a_file_in_a_new_directory() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/app.log");
        for parts in [["a", "b"], ["c", "d"]] {
            let mut log = LogFile::open(&path, Deadline::for_cleanup()).await.unwrap();
            for part in parts {
                log.write(part.as_bytes()).await;
            }
            log.close().await;
        }
        assert_eq!(fs::read_to_string(path).unwrap(), "abcd");
    }

    /// A pipe that is not being read stands in for a disk that has stalled.
    #[test]
    fn stalled_logs_hold_up_neither_the_event_loop_nor_each_other() {
        const BYTES: usize = 2 << 20;
        let scenario = async {
            let mut disks = Vec::new();
            for _ in 0..4 {
                let (disk, writer) = io::pipe().unwrap();
                let file = Arc::new(OwnedFd::from(writer).into());
                let mut log = LogFile { file, is_failing: false };
                tokio::spawn(async move { log.write(&vec![0; BYTES]).await });
                disks.push(disk);
            }
            // This job needs a blocking thread too, and ends only if every write has begun.
            let reader = spawn_blocking(move || {
                disks.iter().for_each(|mut disk| disk.read_exact(&mut [0]).unwrap());
                let rest =
                    |mut disk: &io::PipeReader| io::copy(&mut disk, &mut io::sink()).unwrap();
                disks.iter().map(|disk| 1 + rest(disk) as usize).collect::<Vec<_>>()
            });
            reader.await.unwrap()
        };
        let (done, outcome) = mpsc::channel();
        std::thread::spawn(move || done.send(event_loop().unwrap().block_on(scenario)));
        assert_eq!(outcome.recv_timeout(Duration::from_secs(120)), Ok(vec![BYTES; 4]));
    }
}
