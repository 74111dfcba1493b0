//! Finds a daemon's log from where its standard error leads.

use std::fs;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogSource {
    /// The entries of the process with this id.
    Journal(i32),
    File(PathBuf),
}

impl LogSource {
    pub fn of(proc: &Path, pid: i32) -> Result<Self> {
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
            Some(LogSource::Journal(2)),
            Some(LogSource::File(at("3/fd/2"))),
            Some(LogSource::File(at("containerd.log"))),
            Some(LogSource::Journal(2)),
            None,
            None,
        ];
        assert_eq!([2, 3, 5, 6, 7, 8].map(|pid| LogSource::of(node.path(), pid).ok()), expected);
    }
}
