//! Where the outcomes for one container go: the log, the node's record, and its bundle.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use cgward_host::Host;
use cgward_host::bundle_state::BundleState;
use cgward_host::record::RECORD_DIRECTORY;
use cgward_policy::config::{Config, Rule};
use cgward_policy::event::Event;
use cgward_policy::finding::{Finding, Status, Subject, one_line};
use cgward_policy::limit::Limit;
use cgward_policy::rules::durability::describe;
use cgward_policy::verdict::{Fault, Judge, Note, Outcome, WRITTEN_BACK};

use crate::lock;
use crate::write_back::{LIMITS, WriteBackEvent};

/// How many of a container's notes are remembered, so as not to repeat them.
const REMEMBERED: usize = 32;

pub struct Journal {
    host: Arc<dyn Host>,
    pub id: String,
    pub bundle: PathBuf,
    pub subject: Subject,
    /// Hashes of the latest notes.
    written: Mutex<Vec<u64>>,
}

impl Journal {
    pub fn new(host: Arc<dyn Host>, id: &str, bundle: &Path, subject: Subject) -> Self {
        Self { host, id: id.to_owned(), bundle: bundle.into(), subject, written: Mutex::default() }
    }

    /// The kubelet sends a refused `request` again and again; that is written once.
    pub fn write(&self, judge: Judge, request: &[u8]) {
        let notes = judge.into_notes().into_iter().filter(|note| self.is_new(note, request));
        self.record(notes.inspect(|note| self.log(note)).collect());
    }

    pub fn record(&self, notes: Vec<Note>) {
        let event = |mut note: Note| {
            note.finding.subject = Some(self.subject.clone());
            Event::new(SystemTime::now(), &self.id, note)
        };
        let events: Vec<Event> = notes.into_iter().map(event).collect();
        if !events.is_empty()
            && let Err(error) = self.host.record(&events)
        {
            log::warn!("write the record in {RECORD_DIRECTORY}: {error}");
        }
    }

    pub fn save(&self, state: BundleState) {
        if let Err(error) = state.save(&*self.host, &self.bundle) {
            log::warn!("save the plan in {}: {error}", self.bundle.display());
        }
    }

    pub fn note_write_back(&self, limit: &Limit, event: WriteBackEvent) {
        let mut judge = Judge::new(Config::default());
        let fault =
            |wrong: String, remedy| Fault::new(Rule::Durability, describe([limit]), wrong, remedy);
        let gave_up = format!("so it is no longer written back after {} attempts", LIMITS.attempts);
        match &event {
            WriteBackEvent::Written => {
                let message = format!("{} was reset, and is written back", describe([limit]));
                let finding = Finding::new(WRITTEN_BACK, Status::Warn, message);
                judge.notes.push(Note { finding, action: Outcome::Repaired });
            }
            WriteBackEvent::Audited => {
                let message = format!("{} was reset, and would be written back", describe([limit]));
                let finding = Finding::new(WRITTEN_BACK, Status::Warn, message);
                judge.notes.push(Note { finding, action: Outcome::WouldRepair });
            }
            WriteBackEvent::GaveUp(None) => judge.report(fault(
                format!("another writer keeps changing it, {gave_up}"),
                "stop that writer, then update or restart the container",
            )),
            WriteBackEvent::GaveUp(Some(error)) => judge.report(fault(
                format!("{error}, {gave_up}"),
                "remove the cause, then update or restart the container",
            )),
            WriteBackEvent::LeftAlone => {}
        }
        self.write(judge, &[]);
        // `cgward drift` must not count on a write-back that has stopped.
        if !matches!(event, WriteBackEvent::Written | WriteBackEvent::Audited)
            && let Ok(Some(mut state)) = BundleState::load(&*self.host, &self.bundle)
        {
            state.written_back.retain(|name| *name != limit.name);
            self.save(state);
        }
    }

    fn is_new(&self, note: &Note, request: &[u8]) -> bool {
        let mut hasher = DefaultHasher::new();
        (&note.finding.id, note.action).hash(&mut hasher);
        match note.action {
            // Its message may quote a figure that moves, such as the memory in use.
            Outcome::Refused | Outcome::WouldRefuse if !request.is_empty() => {
                request.hash(&mut hasher)
            }
            _ => note.finding.message.hash(&mut hasher),
        }
        let (key, mut written) = (hasher.finish(), lock(&self.written));
        let is_new = !written.contains(&key);
        if is_new {
            written.insert(0, key);
            written.truncate(REMEMBERED);
        }
        is_new
    }

    fn log(&self, note: &Note) {
        let level =
            if note.action == Outcome::Repaired { log::Level::Info } else { log::Level::Warn };
        let (rule, subject) = (&note.finding.id, one_line(&self.subject.to_string()));
        let target = if note.is_routine() { crate::ROUTINE_LOG } else { module_path!() };
        log::log!(target: target, level, "cgward: {rule}: {}: {subject}: {}", note.action, note.finding.message);
    }
}
