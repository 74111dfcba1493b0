//! This machine, as a [`Host`].

use std::any::Any;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use cgward_policy::CgroupVersion;
use cgward_policy::devices::Grant;
use cgward_policy::event::Event;
use cgward_policy::mount_options::MountOptions;
use cgward_policy::node::Node;
use nix::sys::signal::{SigSet, SigmaskHow};

use crate::bus::Bus;
use crate::cgroup::{self, Mounts};
use crate::files::{Entry, Files, LiveFiles, Persistence, write_atomic};
use crate::record::{RECORD_DIRECTORY, Record};
use crate::unit_names::Names;
use crate::watcher::InotifyWatcher;
use crate::write_window::{self, WRITE_WINDOW};
use crate::{BackgroundWork, Claim, Host, LastLook, UnitManager, Watcher, devices, node};

#[derive(Clone, Copy, Debug)]
pub struct LiveHost {
    blocks_signals: bool,
}

impl LiveHost {
    /// For a program on one thread, whose other threads, if any, block every signal.
    pub const TOOL: Self = Self { blocks_signals: true };
    /// The shim survives signals anyway, and the runtimes that it starts would inherit a mask.
    pub const SHIM: Self = Self { blocks_signals: false };
}

impl Files for LiveHost {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        LiveFiles.read(path, limit)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>> {
        LiveFiles.list(directory)
    }

    fn inode(&self, path: &Path) -> io::Result<(u64, u64)> {
        LiveFiles.inode(path)
    }

    fn unit_names(&self, directory: &Path) -> Option<Names> {
        LiveFiles.unit_names(directory)
    }
}

#[async_trait]
impl Host for LiveHost {
    fn mounts(&self) -> io::Result<&Mounts> {
        Mounts::live()
    }

    async fn describe(&self, with_version: bool) -> io::Result<Node> {
        node::observe(with_version).await
    }

    fn mount_options(&self) -> io::Result<MountOptions> {
        match self.mounts()?.version() {
            // They bear only on cgroup v2's controllers, and the search could read every mount.
            CgroupVersion::V1 => Ok(MountOptions::default()),
            CgroupVersion::V2 => cgroup::mount_options(),
        }
    }

    fn read_kernel_file(&self, path: &Path) -> io::Result<String> {
        cgroup::read_kernel_file(path)
    }

    fn write_cgroup_file(&self, path: &Path, text: &str) -> io::Result<()> {
        write_line(&open_cgroup_file(path)?, text)
    }

    fn write_cgroup_file_after(
        &self,
        path: &Path,
        text: &str,
        last_look: LastLook<'_>,
    ) -> io::Result<()> {
        let file = open_cgroup_file(path)?;
        let write = || last_look().map(|()| write_line(&file, text));
        let (written, is_late) = write_window::within(WRITE_WINDOW, file.as_fd(), write)?;
        written?.map_err(|error| if is_late { write_window::missed() } else { error })
    }

    fn create_cgroup(&self, directory: &Path) -> io::Result<()> {
        fs::create_dir_all(directory)
    }

    fn filtered_devices(&self, directory: &Path) -> io::Result<Vec<Grant>> {
        devices::allowed_by_filters(directory)
    }

    fn has_exited(&self, pid: i32) -> bool {
        // A process that has exited has no working directory.
        fs::read_link(format!("/proc/{pid}/cwd")).is_err_and(|e| e.kind() == ErrorKind::NotFound)
    }

    async fn connect_to_systemd(&self) -> io::Result<Box<dyn UnitManager>> {
        Ok(Box::new(Bus::to_systemd().await?))
    }

    fn last_change(&self, path: &Path) -> Option<u64> {
        let found = fs::metadata(path).ok()?;
        Some(
            (found.ctime() << 30 | found.ctime_nsec()).cast_unsigned() ^ found.ino().reverse_bits(),
        )
    }

    fn last_reload(&self) -> u64 {
        // Each reload makes the generators' output directories in here anew.
        self.last_change(Path::new("/run/systemd")).unwrap_or(0)
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o755).create(directory)
    }

    fn replace_file(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        write_atomic(path, bytes, 0o600, Persistence::Volatile)
    }

    fn claim(&self, path: &Path) -> io::Result<Box<dyn Claim>> {
        if let Some(directory) = path.parent() {
            self.create_directory(directory)?;
        }
        let mut options = File::options();
        options.append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK);
        let file = options.open(path)?;
        file.try_lock()?;
        // Its last holder may have removed the file between the open and the lock.
        if file.metadata()?.nlink() == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(Box::new(LockedFile { file, path: path.to_owned() }))
    }

    fn record(&self, events: &[Event]) -> io::Result<()> {
        Record::at(RECORD_DIRECTORY).append(events)
    }

    fn watcher(&self) -> io::Result<Arc<dyn Watcher>> {
        Ok(Arc::new(InotifyWatcher::new()?))
    }

    fn defer_signals(&self) -> Box<dyn Any + Send + Sync> {
        let block = || SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK).ok().map(RestoreMask);
        Box::new(self.blocks_signals.then(block))
    }

    fn spawn(&self, task: BackgroundWork) {
        tokio::spawn(task);
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    async fn sleep_until(&self, deadline: Instant) {
        tokio::time::sleep_until(deadline.into()).await;
    }
}

/// Truncating the file would wake its watchers even if the write then failed.
fn open_cgroup_file(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path)
}

/// The kernel needs the value in one write, and would not see an empty one.
fn write_line(mut file: &File, text: &str) -> io::Result<()> {
    file.write_all(format!("{text}\n").as_bytes())
}

struct LockedFile {
    file: File,
    path: PathBuf,
}

impl Claim for LockedFile {
    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.file).write_all(bytes)
    }

    fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

/// Signals that came meanwhile are delivered when this is dropped.
struct RestoreMask(SigSet);

impl Drop for RestoreMask {
    fn drop(&mut self) {
        // This fails only for an invalid argument.
        let _ = self.0.thread_set_mask();
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;

    use super::*;

    #[test]
    fn a_claim_is_exclusive_until_dropped() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/file");
        let claim = LiveHost::TOOL.claim(&path).unwrap();
        claim.append(b"a").unwrap();
        assert_eq!(LiveHost::TOOL.claim(&path).err().unwrap().kind(), ErrorKind::WouldBlock);
        drop(claim);
        let claim = LiveHost::TOOL.claim(&path).unwrap();
        claim.append(b"b").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"ab");
        claim.remove().unwrap();
        assert!(!path.exists());
    }

    #[test]
    fn the_tool_blocks_signals_only_while_they_are_deferred() {
        let blocked = || {
            let mask = SigSet::thread_get_mask().unwrap();
            [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGTSTP].map(|signal| mask.contains(signal))
        };
        let deferred = LiveHost::TOOL.defer_signals();
        assert_eq!(blocked(), [true; 3]);
        drop(deferred);
        assert_eq!(blocked(), [false; 3]);
    }
}
