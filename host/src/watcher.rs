//! Watches files through inotify, on the async runtime.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Watcher;

pub(crate) struct InotifyWatcher {
    inotify: Inotify,
    /// A copy of the same descriptor, registered with the async runtime.
    readiness: AsyncFd<OwnedFd>,
    watches: Mutex<BTreeMap<PathBuf, WatchDescriptor>>,
}

impl InotifyWatcher {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        let copy = inotify.as_fd().try_clone_to_owned()?;
        // SAFETY: `copy` owns its descriptor, and nothing here replaces it.
        let readiness = unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?;
        Ok(Self { inotify, readiness, watches: Mutex::default() })
    }

    fn watches(&self) -> MutexGuard<'_, BTreeMap<PathBuf, WatchDescriptor>> {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Watcher for InotifyWatcher {
    fn watch(&self, path: &Path) -> io::Result<()> {
        let watch = self.inotify.add_watch(path, AddWatchFlags::IN_MODIFY)?;
        self.watches().insert(path.to_owned(), watch);
        Ok(())
    }

    fn unwatch(&self, path: &Path) {
        if let Some(watch) = self.watches().remove(path) {
            // The watch is gone already if its cgroup is.
            let _ = self.inotify.rm_watch(watch);
        }
    }

    async fn changed(&self) -> io::Result<()> {
        let read = |_: &_| Ok(self.inotify.read_events()?);
        self.readiness.async_io(Interest::READABLE, read).await.map(drop)
    }
}
