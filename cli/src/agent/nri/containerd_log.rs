//! Finds containerd's own log from where its standard error leads, and follows it.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::time::sleep;

/// How far back the log is read.
const JOURNAL_LINES: &str = "--lines=50000";
const FILE_BYTES: u64 = 16 << 20;
const FILE_POLL: Duration = Duration::from_millis(20);

#[derive(Debug, PartialEq, Eq)]
enum Source {
    /// The entries of the process with this id.
    Journal(i32),
    File(PathBuf),
}

pub(super) enum ContainerdLog {
    Journal(Child),
    File { path: PathBuf, file: File },
}

impl ContainerdLog {
    pub fn open(containerds_pid: i32) -> Result<Self> {
        match Source::of(Path::new("/proc"), containerds_pid)? {
            Source::Journal(pid) => Command::new("journalctl")
                .args(["--quiet", "--boot", "--follow", "--output=cat", JOURNAL_LINES])
                .arg(format!("_PID={pid}"))
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .kill_on_drop(true)
                .spawn()
                .map(Self::Journal)
                .context("cannot run journalctl"),
            Source::File(path) => {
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
            Self::Journal(journalctl) => {
                let output = journalctl.stdout.as_mut().context("journalctl has no output")?;
                let length = output.read(buffer).await?;
                ensure!(
                    length > 0,
                    "journalctl has ended, as it does if fs.inotify.max_user_instances is used up"
                );
                Ok(length)
            }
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

impl Source {
    fn of(proc: &Path, pid: i32) -> Result<Self> {
        let unseen = || format!("cannot see where process {pid} logs");
        if let Some(source) = Self::of_standard_error(proc, pid).with_context(unseen)? {
            return Ok(source);
        }
        // k3s and RKE2 copy containerd's output from a pipe to a file, and k0s to its own log.
        let status = fs::read_to_string(proc.join(format!("{pid}/status"))).with_context(unseen)?;
        let parent =
            status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok());
        let parent: i32 = parent.with_context(unseen)?;
        let open = fs::read_dir(proc.join(format!("{parent}/fd"))).with_context(unseen)?;
        let mut paths = open.filter_map(|descriptor| fs::read_link(descriptor.ok()?.path()).ok());
        if let Some(path) = paths.find(|path| path.ends_with("containerd.log") && path.is_file()) {
            return Ok(Self::File(path));
        }
        match Self::of_standard_error(proc, parent).with_context(unseen)? {
            Some(source) => Ok(source),
            None => bail!("it goes neither to the journal nor to a file"),
        }
    }

    fn of_standard_error(proc: &Path, pid: i32) -> io::Result<Option<Self>> {
        let descriptor = proc.join(format!("{pid}/fd/2"));
        let kind = fs::metadata(&descriptor)?.file_type();
        let file = kind.is_file().then_some(Self::File(descriptor));
        Ok(file.or(kind.is_socket().then_some(Self::Journal(pid))))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::symlink;
    use std::os::unix::net::UnixListener;

    use nix::sys::stat::Mode;

    use super::*;

    #[test]
    fn the_log_is_where_containerd_or_its_parent_writes() {
        let node = tempfile::tempdir().unwrap();
        let at = |name: &str| node.path().join(name);
        let _journal = UnixListener::bind(at("journal")).unwrap();
        nix::unistd::mkfifo(&at("pipe"), Mode::S_IRWXU).unwrap();
        fs::write(at("containerd.log"), "").unwrap();
        let processes: [(i32, i32, &[&str]); 7] = [
            (1, 0, &["pipe"]),
            (2, 1, &["journal"]),
            (3, 1, &["containerd.log"]),
            (4, 1, &["journal", "containerd.log"]),
            (5, 4, &["pipe"]),
            (6, 2, &["pipe"]),
            (7, 1, &["pipe"]),
        ];
        for (pid, parent, open) in processes {
            fs::create_dir_all(at(&format!("{pid}/fd"))).unwrap();
            fs::write(at(&format!("{pid}/status")), format!("PPid:\t{parent}\n")).unwrap();
            for (descriptor, target) in (2..).zip(open) {
                symlink(at(target), at(&format!("{pid}/fd/{descriptor}"))).unwrap();
            }
        }
        let expected = [
            Some(Source::Journal(2)),
            Some(Source::File(at("3/fd/2"))),
            Some(Source::File(at("containerd.log"))),
            Some(Source::Journal(2)),
            None,
            None,
        ];
        assert_eq!([2, 3, 5, 6, 7, 8].map(|pid| Source::of(node.path(), pid).ok()), expected);
    }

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
