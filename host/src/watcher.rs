//! Watches files through inotify, on the async runtime.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Watcher;

const CHANGES: AddWatchFlags = AddWatchFlags::IN_MODIFY
    .union(AddWatchFlags::IN_ATTRIB)
    .union(AddWatchFlags::IN_CREATE)
    .union(AddWatchFlags::IN_DELETE)
    .union(AddWatchFlags::IN_MOVE);

/// A read returns a page of events, and the kernel queues 16,384 by default.
const READS_OF_A_FULL_QUEUE: usize = 256;

pub(crate) struct InotifyWatcher {
    inotify: Inotify,
    watches: Mutex<Watches>,
}

#[derive(Default)]
struct Watches {
    by_path: BTreeMap<PathBuf, WatchDescriptor>,
    paths: BTreeMap<WatchDescriptor, PathBuf>,
}

impl InotifyWatcher {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        Ok(Self { inotify, watches: Mutex::default() })
    }

    fn watches(&self) -> MutexGuard<'_, Watches> {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Watcher for InotifyWatcher {
    fn watch(&self, path: &Path) -> io::Result<()> {
        let watch = self.inotify.add_watch(path, CHANGES)?;
        let mut watches = self.watches();
        watches.paths.insert(watch, path.to_owned());
        if let Some(earlier) =
            watches.by_path.insert(path.to_owned(), watch).filter(|it| *it != watch)
        {
            watches.paths.remove(&earlier);
        }
        Ok(())
    }

    fn unwatch(&self, path: &Path) {
        let mut watches = self.watches();
        if let Some(watch) = watches.by_path.remove(path) {
            watches.paths.remove(&watch);
            // The watch is gone already if its cgroup is.
            let _ = self.inotify.rm_watch(watch);
        }
    }

    async fn changed(&self) -> io::Result<Vec<PathBuf>> {
        // Registered only for this wait: otherwise each event would wake the thread, wanted or not.
        // SAFETY: `self` keeps the descriptor open for as long as it is borrowed.
        let readiness =
            unsafe { AsyncFd::register_with_interest(self.inotify.as_fd(), Interest::READABLE) }?;
        let read = |_: &_| Ok(self.inotify.read_events()?);
        let mut events = readiness.async_io(Interest::READABLE, read).await?;
        let more = std::iter::from_fn(|| self.inotify.read_events().ok());
        events.extend(more.take(READS_OF_A_FULL_QUEUE).flatten());
        let watches = self.watches();
        if events.iter().any(|event| event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)) {
            return Ok(watches.by_path.keys().cloned().collect());
        }
        let path_of = |event: &InotifyEvent| {
            let watched = watches.paths.get(&event.wd)?;
            Some(event.name.as_ref().map_or_else(|| watched.clone(), |name| watched.join(name)))
        };
        Ok(events.iter().filter_map(path_of).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_written_file_is_reported() {
        let directory = tempfile::tempdir().unwrap();
        let paths = ["idle", "dropped", "written"].map(|name| directory.path().join(name));
        let watcher = InotifyWatcher::new().unwrap();
        for path in &paths {
            std::fs::write(path, "").unwrap();
            watcher.watch(path).unwrap();
        }
        watcher.unwatch(&paths[1]);
        paths[1..].iter().for_each(|path| std::fs::write(path, "1").unwrap());
        let mut changed = watcher.changed().await.unwrap();
        changed.dedup();
        assert_eq!(changed, paths[2..]);
    }

    #[tokio::test]
    async fn writes_between_two_waits_wake_nobody_and_are_not_lost() {
        let (directory, watcher) = (tempfile::tempdir().unwrap(), InotifyWatcher::new().unwrap());
        watcher.watch(directory.path()).unwrap();
        let path = |number: u32| directory.path().join(number.to_string());
        std::fs::write(path(0), "").unwrap();
        watcher.changed().await.unwrap();

        let sleeps = || tokio::runtime::Handle::current().metrics().worker_park_count(0);
        let (before, paths) = (sleeps(), Vec::from_iter((1..=20).map(path)));
        let to_write = paths.clone();
        let writing = tokio::task::spawn_blocking(move || {
            for path in to_write {
                std::fs::write(path, "").unwrap();
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        writing.await.unwrap();
        assert!(sleeps() - before <= 2, "it went to sleep {} times", sleeps() - before);
        let mut changed = watcher.changed().await.unwrap();
        changed.dedup();
        assert_eq!(changed, paths);
    }
}
