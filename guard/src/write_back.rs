//! Writes back what a unit cannot hold, as soon as systemd resets it. inotify wakes it; nothing polls.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cgward_host::{Host, Watcher, config};
use cgward_policy::backoff::{Backoff, BackoffLimits, Disturbance, NextAttempt};
use cgward_policy::drift::DriftId;
use cgward_policy::finding::Subject;
use cgward_policy::limit::Limit;
use cgward_policy::node::Node;
use cgward_policy::side_effects::Preserved;

use crate::cgroup_files::write_all;
use crate::lock;
use crate::neighbours::was_disturbed;
use crate::observe::Observation;
use crate::ownership::OwnedCgroup;

/// Eight write-backs take about six seconds in all.
pub const LIMITS: BackoffLimits = BackoffLimits {
    attempts: 8,
    window: Duration::from_secs(600),
    first_pause: Duration::from_millis(50),
};

pub enum WriteBackEvent {
    Written,
    /// The file is no longer written back. Has the last error, unless another writer is the cause.
    GaveUp(Option<String>),
    /// The file is no longer written back, because the operator accepts lost limits.
    Ignored,
}

pub type Listener = Arc<dyn Fn(&Limit, WriteBackEvent) + Send + Sync>;

/// The write-backs of one process. It has one inotify instance, and none until it needs one, since
/// the kernel allows root only 128.
pub struct WriteBack {
    host: Arc<dyn Host>,
    watcher: Mutex<Option<Arc<dyn Watcher>>>,
    files: Mutex<Vec<Arc<WatchedFile>>>,
}

struct WatchedFile {
    path: PathBuf,
    subject: Subject,
    owned: OwnedCgroup,
    node: Node,
    limit: Limit,
    preserved: Preserved,
    listener: Listener,
    attempts: Mutex<(Backoff, Option<String>)>,
}

/// One target's files, while they are not being written back.
#[derive(Default)]
pub struct WriteBackSet(Vec<Arc<WatchedFile>>);

impl WriteBackSet {
    pub fn new(
        host: &dyn Host,
        subject: &Subject,
        target: &Observation,
        limits: Vec<Limit>,
        listener: &Listener,
    ) -> io::Result<Self> {
        let (node, units) = (target.snapshot.node, target.snapshot.saved.as_slice());
        let watched = |limit: Limit| {
            Ok(Arc::new(WatchedFile {
                path: target.cgroup.cgroup.file(&limit.name)?,
                subject: subject.clone(),
                owned: target.cgroup.clone(),
                node,
                preserved: Preserved::new(&limit, units, &node),
                limit,
                listener: listener.clone(),
                attempts: Mutex::new((Backoff::since_reload(host.last_reload()), None)),
            }))
        };
        limits.into_iter().map(watched).collect::<io::Result<_>>().map(Self)
    }

    /// What a file that holds `held` would hold had a write-back that is due already been made.
    pub fn once_written_back(&self, held: Limit) -> Limit {
        let is_due = |file: &&Arc<WatchedFile>| {
            file.limit.name == held.name && file.preserved.was_disturbed(&held, None, &file.node)
        };
        self.0.iter().find(is_due).map_or(held.clone(), |file| file.limit.clone())
    }
}

impl WriteBack {
    pub fn new(host: Arc<dyn Host>) -> Arc<Self> {
        Arc::new(Self { host, watcher: Mutex::default(), files: Mutex::default() })
    }

    pub fn start(self: &Arc<Self>, set: WriteBackSet) -> io::Result<()> {
        for file in set.0 {
            self.watcher()?.watch(&file.path)?;
            lock(&self.files).push(file.clone());
            // systemd may have reset the file just before the watch began.
            self.check(&file);
        }
        Ok(())
    }

    /// Stops writing back the files of one cgroup, and returns them.
    pub fn stop(&self, owned: &OwnedCgroup) -> WriteBackSet {
        self.stop_where(|file| file.owned.path() == owned.path())
    }

    /// The names of the files of one cgroup that are written back.
    pub fn files_of(&self, owned: &OwnedCgroup) -> Vec<String> {
        let files = lock(&self.files);
        let own = files.iter().filter(|file| file.owned.path() == owned.path());
        own.map(|file| file.limit.name.clone()).collect()
    }

    fn stop_where(&self, is_stopped: impl Fn(&WatchedFile) -> bool) -> WriteBackSet {
        let stopped: Vec<_> = lock(&self.files).extract_if(.., |file| is_stopped(file)).collect();
        if let Some(watcher) = &*lock(&self.watcher) {
            stopped.iter().for_each(|file| watcher.unwatch(&file.path));
        }
        WriteBackSet(stopped)
    }

    fn watcher(self: &Arc<Self>) -> io::Result<Arc<dyn Watcher>> {
        let mut slot = lock(&self.watcher);
        if let Some(watcher) = &*slot {
            return Ok(watcher.clone());
        }
        let watcher = self.host.watcher()?;
        self.host.spawn(Box::pin(self.clone().run(watcher.clone())));
        Ok(slot.insert(watcher).clone())
    }

    /// Our own write wakes this once more. It then finds the value right, and sleeps again.
    async fn run(self: Arc<Self>, watcher: Arc<dyn Watcher>) {
        let mut next: Option<Instant> = None;
        loop {
            let pause = async {
                match next {
                    Some(due) => self.host.sleep_until(due).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                changed = watcher.changed() => if let Err(error) = changed {
                    for file in self.stop_where(|_| true).0 {
                        (file.listener)(&file.limit, WriteBackEvent::GaveUp(Some(error.to_string())));
                    }
                    *lock(&self.watcher) = None;
                    return;
                },
                () = pause => {}
            }
            // A pod has few such files, and looking at all of them also covers a queue overflow.
            let files = lock(&self.files).clone();
            next = files.iter().filter_map(|file| self.check(file)).min();
        }
    }

    /// Writes the file back if that is due, and says when to look at it again unprompted.
    fn check(&self, file: &WatchedFile) -> Option<Instant> {
        let WatchedFile { owned, node, limit, preserved, .. } = file;
        let host = &*self.host;
        // Any value but systemd's is a resize or another agent's, which `cgward drift` reports.
        let disturbed =
            was_disturbed(host, node, &owned.cgroup, owned.unit.as_deref(), limit, preserved);
        if matches!(disturbed, Ok(false)) {
            return None;
        }
        let seen =
            Disturbance { now: host.now(), reload: host.last_reload(), is_systemds_value: true };
        let (mut backoff, last_error) = lock(&file.attempts).clone();
        let end = |event| {
            self.stop_where(|other| other.path == file.path);
            (file.listener)(limit, event);
            None
        };
        let is_another_writers = !backoff.follows_reload(seen) && last_error.is_none();
        let ignored = || config::judge(host).ignored_for(&file.subject, owned.path());
        if is_another_writers && DriftId::LimitLost.is_in(&ignored()) {
            return end(WriteBackEvent::Ignored);
        }
        match backoff.next_attempt(seen, LIMITS) {
            NextAttempt::Never => return end(WriteBackEvent::GaveUp(last_error)),
            NextAttempt::At(due) => return Some(due),
            NextAttempt::Now => backoff.count_attempt(seen),
        }
        let error =
            disturbed.err().or_else(|| Some(write_all(host, [(&owned.cgroup, limit)]).pop()?.1));
        if error.is_none() {
            (file.listener)(limit, WriteBackEvent::Written);
        }
        let retry = error.is_some().then_some(seen.now);
        *lock(&file.attempts) = (backoff, error.map(|error| error.to_string()));
        retry
    }
}
