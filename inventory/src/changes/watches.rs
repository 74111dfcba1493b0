//! A set of watched directories, within the kernel's limits on inotify.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cgward_host::{Host, Watcher};
use cgward_policy::finding::{Finding, Status};

const ID: &str = "inotify";
/// All of root's processes share the limit on watches, and the kubelet fails without them.
const SHARE_OF_WATCHES: usize = 2;

pub struct Watches {
    host: &'static dyn Host,
    watcher: Result<Arc<dyn Watcher>, String>,
    watched: BTreeSet<PathBuf>,
    has_lost_one: bool,
    /// The kernel's limits on watches and on instances, when `watcher` was made.
    limits: [usize; 2],
}

impl Watches {
    pub fn new(host: &'static dyn Host) -> Self {
        let watcher =
            host.watcher().map_err(|error| format!("no inotify instance is left: {error}"));
        Self { host, watcher, watched: BTreeSet::new(), has_lost_one: true, limits: limits(host) }
    }

    pub fn failure(&self) -> Option<Finding> {
        let (why, [watches, instances]) = (self.watcher.as_ref().err()?, self.limits);
        let message =
            format!("changes are noticed only at each scan, which reads every cgroup: {why}");
        Some(Finding::new(ID, Status::Warn, message).with_remedy(format!(
            "raise the sysctl fs.inotify.max_user_watches, now {watches}, \
             or fs.inotify.max_user_instances, now {instances}"
        )))
    }

    /// An attempt takes the last watches from other programs for a moment, so it is made rarely.
    pub fn recover(&mut self, is_due: bool) {
        if self.watcher.is_err() && (is_due || limits(self.host) != self.limits) {
            *self = Self::new(self.host);
        }
    }

    pub fn has_lost_one(&self) -> bool {
        self.has_lost_one && self.watcher.is_ok()
    }

    /// Whether it works, and yet does not watch this directory.
    pub fn has_passed_over(&self, directory: &Path) -> bool {
        self.watcher.is_ok() && !self.watched.contains(directory)
    }

    /// Watches those of the directories that exist, and no other. Says whether one is new.
    pub fn keep_only(&mut self, directories: BTreeSet<&Path>) -> bool {
        let Ok(watcher) = self.watcher.clone() else { return false };
        let unwanted = self.watched.extract_if(.., |it| !directories.contains(it.as_path()));
        unwanted.for_each(|directory| watcher.unwatch(&directory));
        let before = self.watched.len();
        self.has_lost_one = false;
        for directory in directories {
            if self.watched.contains(directory) {
                continue;
            }
            match watcher.watch(directory) {
                Ok(()) => drop(self.watched.insert(directory.to_owned())),
                Err(error) if is_no_directory(&error) => {}
                Err(error) if error.kind() == ErrorKind::StorageFull => {
                    return self.give_up("no inotify watch is left".to_owned());
                }
                Err(error) => {
                    return self.give_up(format!("cannot watch {}: {error}", directory.display()));
                }
            }
            if self.watched.len() > self.limits[0] / SHARE_OF_WATCHES {
                return self
                    .give_up("it would take over half of root's inotify watches".to_owned());
            }
        }
        self.watched.len() > before
    }

    /// Closing the instance gives all of its watches back.
    fn give_up(&mut self, why: String) -> bool {
        (self.watcher, self.watched) = (Err(why), BTreeSet::new());
        false
    }

    /// The files that have changed. `None` if others may have too.
    pub async fn changed(&mut self) -> Option<BTreeSet<PathBuf>> {
        let Ok(watcher) = self.watcher.clone() else { return std::future::pending().await };
        let changed: BTreeSet<PathBuf> = match watcher.changed().await {
            Ok(changed) => changed.into_iter().collect(),
            Err(error) => {
                self.give_up(format!("cannot read from inotify: {error}"));
                return None;
            }
        };
        let has_overflowed = changed.is_superset(&self.watched) && !self.watched.is_empty();
        // A directory that is itself reported may have been replaced, and its watch is on the old one.
        for directory in changed.iter().filter(|path| self.watched.remove(*path)) {
            watcher.unwatch(directory);
            self.has_lost_one = true;
        }
        (!has_overflowed).then_some(changed)
    }
}

fn is_no_directory(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn limits(host: &dyn Host) -> [usize; 2] {
    ["watches", "instances"].map(|name| {
        let path = format!("/proc/sys/fs/inotify/max_user_{name}");
        let text = host.read_kernel_file(Path::new(&path)).unwrap_or_default();
        text.trim().parse().unwrap_or(usize::MAX)
    })
}
