//! The histories of the pods that are on the node, and their way to the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem;
use std::time::{Duration, Instant, SystemTime};

use cgward_history::{Added, History, PodHistory, Writer};
use cgward_policy::causes::Cause;
use cgward_policy::causes::runs::Told;
use cgward_policy::finding::{Finding, Status, Subject};
use cgward_policy::pods::Pod;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use super::News;
use crate::Inventory;

/// The agent waits so long for the disk, and then goes on while the write does.
const WRITE_WAIT: Duration = Duration::from_secs(2);
/// An episode that only goes on is not worth a write at each scan.
const RESAVE_AFTER: Duration = Duration::from_secs(300);
const TIDY_EVERY: Duration = Duration::from_secs(3600);
/// A pod stays in memory for this long after it was last needed, if it has gone.
const KEPT_FOR: Duration = Duration::from_secs(120);
/// While the disk fails, so many pods that have gone wait in memory.
const MOST_UNSAVED: usize = 256;

/// The writer comes back with the outcome, if it could be opened.
type Written = (Option<Writer>, io::Result<()>);

pub struct Ledger {
    history: Option<History>,
    /// By uid.
    pods: BTreeMap<String, Entry>,
    news: Vec<News>,
    /// Whether the first look's incidents count as news, and whether that look is over.
    tells_news: bool,
    has_caught_up: bool,
    writer: Option<Writer>,
    /// With the uids of the pods that it writes.
    writing: Option<(JoinHandle<Written>, Vec<String>)>,
    tidied: Option<Instant>,
    failure: Option<String>,
}

pub struct Entry {
    history: PodHistory,
    /// Its file could not be read, and so must not be replaced yet.
    is_unread: bool,
    is_unsaved: bool,
    needed: Instant,
    saved: Option<Instant>,
    /// The processes that its cgroups had counted as killed, when it was last looked at.
    pub counted: u64,
    /// When it was first seen without a sandbox, and whether the reason for that has been looked for.
    pub ended: Option<(Instant, bool)>,
}

impl Entry {
    pub fn told(&self) -> &Told {
        &self.history.told
    }
}

impl Ledger {
    pub fn new(history: Option<History>, tells_the_past: bool) -> Self {
        let (pods, news, writer, writing, tidied, failure) = Default::default();
        Self {
            tells_news: tells_the_past || history.is_some(),
            has_caught_up: false,
            history,
            pods,
            news,
            writer,
            writing,
            tidied,
            failure,
        }
    }

    /// Whether the kills of a pod that was gone before the first look have been told, or would be
    /// told again after each restart.
    pub fn has_told_of(&self, uid: &str) -> bool {
        self.history.as_ref().map_or(!self.tells_news, |history| history.has_uid(uid))
    }

    pub fn get(&self, uid: &str) -> Option<&Entry> {
        self.pods.get(uid)
    }

    /// Reads the pod's file the first time.
    pub fn entry(&mut self, pod: &Pod, boot: &str) -> &mut Entry {
        let entry = self.pods.entry(pod.uid.clone()).or_insert_with(|| {
            let stored = read(self.history.as_ref(), &pod.uid, &pod.subject);
            let (is_unread, mut history) = (stored.is_err(), stored.unwrap_or_default());
            (history.uid, history.subject) = (pod.uid.clone(), pod.subject.clone());
            history.told.enter_boot(boot);
            let (needed, saved) = (Instant::now(), None);
            Entry { history, is_unread, is_unsaved: false, needed, saved, counted: 0, ended: None }
        });
        entry.needed = Instant::now();
        entry
    }

    /// `decide` says what is new, given what has been told, and adds that to it.
    pub fn add(
        &mut self,
        uid: &str,
        is_catching_up: bool,
        decide: impl FnOnce(&mut Told) -> Vec<Cause>,
    ) {
        let (Some(entry), now) = (self.pods.get_mut(uid), SystemTime::now()) else { return };
        let before = entry.history.told.clone();
        for mut cause in decide(&mut entry.history.told)
            .into_iter()
            .filter(|it| it.finding.status > Status::Pass)
        {
            if cause.time.is_none() && !is_catching_up && cause.count != Some(0) {
                cause = Cause { count: cause.count, ..cause.occurred(0, Some(now)) };
            }
            let added = entry.history.add(cause.clone(), now);
            let only_goes_on = added == Added::Continued && cause.count.is_none();
            entry.is_unsaved |=
                !only_goes_on || entry.saved.is_none_or(|at| at.elapsed() >= RESAVE_AFTER);
            let count = match added {
                Added::New(count) => count,
                // Whose kill this is the detail of is not known, if the history did not take it.
                Added::Continued if cause.count.is_some() && !entry.history.ends_with(&cause) => {
                    continue;
                }
                Added::Continued => 0,
            };
            self.news
                .push(News { uid: uid.to_owned(), cause: Cause { count: Some(count), ..cause } });
        }
        entry.is_unsaved |= entry.history.told != before && !entry.history.incidents.is_empty();
    }

    /// Whether the pod's history has this cause for this very run of the container.
    pub fn has(&self, uid: &str, cause: &Cause) -> bool {
        let mut incidents = self.pods.get(uid).into_iter().flat_map(|it| &it.history.incidents);
        incidents.any(|it| {
            it.cause.finding.id == cause.finding.id && it.cause.container_id == cause.container_id
        })
    }

    pub fn take_news(&mut self, has_looked: bool) -> Vec<News> {
        let news = mem::take(&mut self.news);
        // What could not be stored will seem new to the next agent too.
        let tells_news = self.has_caught_up || (self.tells_news && self.failure.is_none());
        self.has_caught_up |= has_looked;
        if tells_news { news } else { Vec::new() }
    }

    pub fn failure(&self) -> Option<Finding> {
        let message = format!("new incidents are not kept: {}", self.failure.as_ref()?);
        let remedy =
            "make that directory writable, name another with --history-dir, or give --no-history";
        Some(Finding::new("history", Status::Warn, message).with_remedy(remedy))
    }

    /// After a failure it tries again at each scan.
    pub async fn save(&mut self, inventory: &Inventory, is_scan: bool) {
        if self.writing.is_none() && (is_scan || self.failure.is_none()) {
            self.start_writing(inventory);
        }
        if let Some((mut task, uids)) = self.writing.take() {
            let wait = if self.failure.is_none() || is_scan { WRITE_WAIT } else { Duration::ZERO };
            let Ok(joined) = timeout(wait, &mut task).await else {
                (self.writing, self.failure) =
                    (Some((task, uids)), Some("the disk does not answer".to_owned()));
                return;
            };
            let (writer, written) = joined.unwrap_or_else(|error| (None, Err(error.into())));
            (self.writer, self.failure) = (writer, written.err().map(|error| error.to_string()));
            if self.failure.is_some() {
                self.tidied = None;
                self.pods
                    .iter_mut()
                    .for_each(|(uid, entry)| entry.is_unsaved |= uids.contains(uid));
            }
        }
        if is_scan && inventory.pods_unknown.is_none() {
            self.forget_gone(inventory);
        }
    }

    fn start_writing(&mut self, inventory: &Inventory) {
        let (Some(history), now) = (self.history.clone(), SystemTime::now()) else { return };
        let tidies = self.tidied.is_none_or(|at| at.elapsed() >= TIDY_EVERY);
        let (mut pods, mut unread) = (Vec::new(), None);
        for entry in self.pods.values_mut().filter(|entry| entry.is_unsaved) {
            if entry.is_unread {
                match read(Some(&history), &entry.history.uid, &entry.history.subject) {
                    Ok(stored) => drop(entry.history.incidents.splice(..0, stored.incidents)),
                    Err(error) => {
                        unread = Some(error);
                        continue;
                    }
                }
            }
            entry.history.expire(now);
            (entry.is_unread, entry.is_unsaved, entry.saved) = (false, false, Some(Instant::now()));
            pods.push(entry.history.clone());
        }
        if pods.is_empty() && !tidies && unread.is_none() {
            return;
        }
        let present = inventory
            .pods
            .iter()
            .filter(|_| tidies)
            .map(|it| History::file_name(&it.uid, &it.subject));
        let (present, writer): (BTreeSet<_>, _) = (present.collect(), self.writer.take());
        self.tidied = if tidies { Some(Instant::now()) } else { self.tidied };
        let uids = pods.iter().map(|pod| pod.uid.clone()).collect();
        let write = move || {
            let mut writer =
                match writer.filter(Writer::is_in_place).map_or_else(|| Writer::open(&history), Ok)
                {
                    Ok(writer) => writer,
                    Err(error) => return (None, Err(error)),
                };
            // Each is tried, so that one pod's file cannot keep out the others.
            let mut outcomes: Vec<_> = pods.iter().map(|pod| writer.save(pod)).collect();
            outcomes.extend(tidies.then(|| writer.tidy(now, &present)));
            outcomes.extend(unread.map(Err));
            (Some(writer), outcomes.into_iter().collect())
        };
        self.writing = Some((spawn_blocking(write), uids));
    }

    fn forget_gone(&mut self, inventory: &Inventory) {
        let listed = inventory.pods.iter().chain(inventory.departed.iter().map(|(_, pod)| pod));
        let present: BTreeSet<&str> =
            listed.map(|pod| pod.uid.as_str()).chain(inventory.ids()).collect();
        let mut room = if self.history.is_some() { MOST_UNSAVED } else { 0 };
        self.pods.retain(|uid, entry| {
            let mut waits =
                || entry.is_unsaved && room.checked_sub(1).inspect(|left| room = *left).is_some();
            present.contains(uid.as_str()) || entry.needed.elapsed() < KEPT_FOR || waits()
        });
    }
}

/// Empty if there is no history, or no file.
fn read(history: Option<&History>, uid: &str, subject: &Subject) -> io::Result<PodHistory> {
    let stored = history.map(|it| it.read(&History::file_name(uid, subject), SystemTime::now()));
    Ok(stored.transpose()?.flatten().unwrap_or_default())
}
