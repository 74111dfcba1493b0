//! Keeps the Kubernetes Events that are to be published, and hands each to the publisher when it is due.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use cgward_host::files::{Persistence, read_limited, write_atomic};
use cgward_inventory::recorder::News;
use cgward_policy::drift::Drift;
use cgward_policy::event::Event;
use cgward_policy::finding::Subject;
use cgward_policy::pod_events::lost_limits::LostLimits;
use cgward_policy::pod_events::outbox::Outbox;
use cgward_policy::pod_events::{Answer, Occurrence, SOCKET, Series, wording};
use cgward_policy::pods::Pod;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::report::note;

/// In memory, so that a disk which hangs cannot hold up the agent.
const FILE: &str = "/run/cgward/outbox.json";
const VERSION: u32 = 1;
const MOST_BYTES: usize = 4 << 20;
/// Longer than the publisher's pause and its own deadline together.
const ANSWER_DEADLINE: Duration = Duration::from_secs(45);

/// What the next agent goes on with.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    outbox: Outbox,
    lost_limits: LostLimits,
    /// The record's lines up to this time, in milliseconds, have been dealt with.
    record_until: u64,
    #[serde(skip)]
    calls: Calls,
    #[serde(skip)]
    is_unwritable: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Calls {
    pub published: u64,
    pub rejected: u64,
    pub failed: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub calls: Calls,
    pub pending: usize,
    pub dropped: u64,
}

#[derive(Clone)]
pub struct PodEvents {
    stored: watch::Sender<Stored>,
    file: Arc<PathBuf>,
    /// Shims append to the record in no strict order, so only an earlier agent's mark is used.
    record_from: u64,
}

impl PodEvents {
    /// Only a process of this user is taken for the publisher.
    pub fn start(publisher: u32) -> Result<Self> {
        let listener = UnixListener::bind(SOCKET)
            .context("cannot listen for the publisher of Events; does another agent run here?")?;
        let events = Self::open(Path::new(FILE));
        tokio::spawn(events.clone().serve(listener, publisher));
        Ok(events)
    }

    fn open(file: &Path) -> Self {
        let read = read_limited(file, MOST_BYTES).and_then(|bytes| {
            let stored: Stored = serde_json::from_slice(&bytes)?;
            let other = || io::Error::other("it is of a later release");
            (stored.version == VERSION).then_some(stored).ok_or_else(other)
        });
        let stored = read.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                note(&format!("the Events in {} are lost: {error}", file.display()));
            }
            Stored { version: VERSION, ..Stored::default() }
        });
        let record_from = stored.record_until;
        Self { stored: watch::Sender::new(stored), file: Arc::new(file.into()), record_from }
    }

    pub fn add_incidents(&self, news: &[News]) {
        let now = SystemTime::now();
        self.add(|_| {
            news.iter().flat_map(|it| wording::of_cause(&it.cause, &it.uid, now)).collect()
        });
    }

    /// A sandbox that was refused has left no uid, and the kubelet's own Event has the error.
    pub fn add_refusals(&self, events: &[Event], pods: &[Pod]) {
        self.add(|stored| {
            let of_event = |event: &Event| {
                // A container that was refused at its creation has no id that CRI lists.
                let Subject { namespace, pod, .. } = event.note.finding.subject.as_ref()?;
                let is_its_pod =
                    |it: &&Pod| (&it.subject.namespace, &it.subject.pod) == (namespace, pod);
                let pod = pods.iter().filter(is_its_pod).max_by_key(|it| it.created)?;
                let occurrence = wording::of_refusal(event, &pod.uid)?;
                stored.record_until = stored.record_until.max(event.time);
                Some(occurrence)
            };
            events.iter().filter(|it| it.time > self.record_from).filter_map(of_event).collect()
        });
    }

    pub fn follow_limits(&self, findings: &[Drift], pods: &[Pod]) {
        self.add(|stored| stored.lost_limits.follow(findings, pods, SystemTime::now()));
    }

    pub fn figures(&self) -> Figures {
        let Stored { outbox, calls, .. } = &*self.stored.borrow();
        Figures { calls: *calls, pending: outbox.pending(), dropped: outbox.dropped }
    }

    fn add(&self, find: impl FnOnce(&mut Stored) -> Vec<Occurrence>) {
        self.change(|stored| {
            let new = find(stored);
            let has_changed = !new.is_empty();
            new.into_iter().for_each(|it| stored.outbox.add(it, SystemTime::now()));
            has_changed
        });
    }

    /// `change` says whether it has changed anything.
    fn change(&self, change: impl FnOnce(&mut Stored) -> bool) {
        if !self.stored.send_if_modified(change) {
            return;
        }
        let bytes = serde_json::to_vec(&*self.stored.borrow());
        let write = || {
            self.file.parent().map(std::fs::create_dir_all).transpose()?;
            write_atomic(&self.file, &bytes?, 0o600, Persistence::Volatile)
        };
        let failure = write().err();
        self.stored.send_if_modified(|stored| {
            let was_unwritable = std::mem::replace(&mut stored.is_unwritable, failure.is_some());
            if let Some(error) = failure.filter(|_| !was_unwritable) {
                let file = self.file.display();
                note(&format!("a restart would lose the Events that wait: {file}: {error}"));
            }
            false
        });
    }

    async fn serve(self, listener: UnixListener, publisher: u32) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|it| it.uid() == publisher) => {
                    self.feed(stream).await;
                }
                Ok(_) => {}
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// Returns when the publisher has gone, or does not answer.
    async fn feed(&self, stream: UnixStream) {
        let mut stream = BufReader::new(stream);
        loop {
            let series = self.next_due().await;
            let answer = timeout(ANSWER_DEADLINE, exchange(&mut stream, &series)).await;
            let Ok(Ok(answer)) = answer else { return };
            self.change(|Stored { outbox, calls, .. }| {
                outbox.settle(&series, answer, SystemTime::now());
                *match answer {
                    Answer::Published => &mut calls.published,
                    Answer::Rejected => &mut calls.rejected,
                    Answer::Failed => &mut calls.failed,
                } += 1;
                true
            });
        }
    }

    async fn next_due(&self) -> Series {
        let mut changes = self.stored.subscribe();
        loop {
            let now = SystemTime::now();
            let wait = match changes.borrow_and_update().outbox.next(now) {
                Some((due, series)) if due <= now => return series.clone(),
                Some((due, _)) => due.duration_since(now).unwrap_or_default(),
                None => Duration::MAX,
            };
            let _ = timeout(wait, changes.changed()).await;
        }
    }
}

async fn exchange(stream: &mut BufReader<UnixStream>, series: &Series) -> io::Result<Answer> {
    stream.write_all((serde_json::to_string(series)? + "\n").as_bytes()).await?;
    let mut line = String::new();
    stream.take(64).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}

#[cfg(test)]
mod tests {
    use cgward_policy::causes::Cause;
    use cgward_policy::finding::{Finding, Status};
    use cgward_policy::verdict::{Note, Outcome};

    use super::*;

    fn subject() -> Subject {
        Subject { namespace: Some("a".into()), pod: Some("p".into()), ..Subject::default() }
    }

    /// Takes one series as the publisher would, and hangs up.
    async fn take_one(events: &PodEvents, answer: &str) -> Series {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let publisher = async {
            let (mut theirs, mut line) = (BufReader::new(theirs), String::new());
            let mut changes = events.stored.subscribe();
            theirs.read_line(&mut line).await.unwrap();
            if !answer.is_empty() {
                theirs.write_all(answer.as_bytes()).await.unwrap();
                changes.changed().await.unwrap();
            }
            serde_json::from_str(&line).unwrap()
        };
        tokio::select! { biased; series = publisher => series, () = events.feed(ours) => panic!("it hung up") }
    }

    #[tokio::test]
    async fn the_next_agent_sends_the_same_event_until_it_is_published_and_then_no_more() {
        let directory = tempfile::tempdir().unwrap();
        let open = || PodEvents::open(&directory.path().join("run/outbox.json"));
        let cause = Cause::from(Finding::new("oom-killed", Status::Fail, "m")).of(None, &subject());
        open().add_incidents(&[News { uid: "u".into(), cause }]);

        let unanswered = take_one(&open(), "").await;
        assert_eq!(take_one(&open(), "\"published\"\n").await, unanswered);
        assert_eq!(open().figures().pending, 0);
    }

    #[test]
    fn the_next_agent_does_not_count_a_refusal_again() {
        let directory = tempfile::tempdir().unwrap();
        let open = || PodEvents::open(&directory.path().join("outbox.json"));
        let mut note = Note { action: Outcome::Refused, ..Note::unknown("verify", "m") };
        note.finding.subject = Some(subject());
        let pods = [Pod { subject: subject(), ..Pod::default() }];
        let record = [Event::new(SystemTime::now(), "c", note)];
        (0..2).for_each(|_| open().add_refusals(&record, &pods));
        assert_eq!(open().stored.borrow().outbox.next(SystemTime::now()).unwrap().1.all.count, 1);
    }
}
