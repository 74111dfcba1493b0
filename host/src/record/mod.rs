//! The node's record of what the rules did: one JSON object per line, appended by every shim.

mod file;
mod kept;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::PathBuf;

use cgward_policy::event::{Event, FORMAT_VERSION};

pub const RECORD_DIRECTORY: &str = "/run/cgward";
/// A full file replaces the previous one, so all events together take about twice this.
const MAX_FILE_BYTES: u64 = 1 << 20;
const ALL_EVENTS: &str = "events";
const KEPT_DIRECTORY: &str = "kept";

fn key(Event { time, container_id, note, .. }: &Event) -> u64 {
    let mut hasher = DefaultHasher::new();
    (time, container_id, &note.finding.id, note.action, &note.finding.message).hash(&mut hasher);
    hasher.finish()
}

/// Tells, of each read of the record, which events are new.
#[derive(Default)]
pub struct NewEvents {
    /// Hashes of the events in the last two reads. One is not enough, because a read during a
    /// rotation misses a whole file.
    seen: [HashSet<u64>; 2],
}

impl NewEvents {
    pub fn among<'a>(&mut self, record: &'a [Event]) -> Vec<&'a Event> {
        let is_new = |event: &&Event| !self.seen.iter().any(|seen| seen.contains(&key(event)));
        let new = record.iter().filter(is_new).collect();
        self.seen.swap(0, 1);
        self.seen[0] = record.iter().map(key).collect();
        new
    }
}

pub struct Record(PathBuf);

impl Record {
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self(directory.into())
    }

    pub fn append(&self, events: &[Event]) -> io::Result<()> {
        file::append(&self.0, ALL_EVENTS, events, MAX_FILE_BYTES)?;
        let mut worth_keeping = events.iter().filter(|event| kept::is_worth_keeping(event));
        worth_keeping.try_for_each(|event| kept::append(&self.0.join(KEPT_DIRECTORY), event))
    }

    /// The file that each new event is appended to.
    pub fn current_file(&self) -> PathBuf {
        self.0.join(ALL_EVENTS).with_extension(file::CURRENT)
    }

    /// The events, oldest first, and how many lines could not be read.
    pub fn read(&self) -> io::Result<(Vec<Event>, usize)> {
        // The copies are written last and read first, so one without an original is an old one.
        let copies = read_all(kept::files_in(&self.0.join(KEPT_DIRECTORY))?)?;
        let names = [file::PREVIOUS, file::CURRENT];
        let latest = read_all(names.map(|it| self.0.join(ALL_EVENTS).with_extension(it)))?;
        let unreadable = copies.iter().chain(&latest).filter(|line| line.is_none()).count();
        let mut known: HashSet<u64> = latest.iter().flatten().map(key).collect();
        let mut events: Vec<Event> =
            copies.into_iter().flatten().filter(|copy| known.insert(key(copy))).collect();
        events.sort_by_key(|event| event.time);
        events.extend(latest.into_iter().flatten());
        Ok((events, unreadable))
    }
}

fn read_all(paths: impl IntoIterator<Item = PathBuf>) -> io::Result<Vec<Option<Event>>> {
    let mut lines = Vec::new();
    for path in paths {
        lines.extend(file::read(&path)?);
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use cgward_policy::verdict::Note;
    use std::fs;

    use cgward_policy::finding::Subject;
    use cgward_policy::oom::OOM_KILLED;
    use cgward_policy::verdict::Outcome;

    use super::*;

    /// Of a pod's container that has a new id each time.
    fn event(time: u64, pod: &str, id: &str, action: Outcome) -> Event {
        let mut note = Note { action, ..Note::unknown(id, &"x".repeat(5000)) };
        note.finding.subject = Some(Subject { pod: Some(pod.into()), ..Subject::default() });
        Event { time, ..Event::new(SystemTime::now(), &time.to_string(), note) }
    }

    #[test]
    fn refusals_and_kills_outlast_routine_events_and_a_noisy_container() {
        let directory = tempfile::tempdir().unwrap();
        let (record, mut reader) = (Record::at(directory.path()), NewEvents::default());
        let first = [
            event(0, "refused", "driver", Outcome::Refused),
            event(1, "killed", OOM_KILLED, Outcome::Reported),
            event(2, "noisy", "verify", Outcome::Refused),
        ];
        record.append(&first).unwrap();
        let mut counted = 0;
        for time in 3..1203 {
            let flood = match time % 2 {
                0 => event(time, "noisy", OOM_KILLED, Outcome::Reported),
                _ => event(time, &time.to_string(), "durability", Outcome::Repaired),
            };
            record.append(&[flood]).unwrap();
            if time % 150 == 2 {
                counted += reader.among(&record.read().unwrap().0).len();
            }
        }
        let (events, unreadable) = record.read().unwrap();
        assert_eq!((&events[..3], counted, unreadable), (&first[..], 1203, 0));
        assert!(events[3].time > 700 && events.is_sorted_by(|a, b| a.time < b.time));
    }

    #[test]
    fn a_kill_outlasts_the_rotations_of_an_earlier_release() {
        let directory = tempfile::tempdir().unwrap();
        let (record, kill) =
            (Record::at(directory.path()), [event(1, "a", OOM_KILLED, Outcome::Reported)]);
        record.append(&kill).unwrap();
        assert_eq!(record.read().unwrap().0, kill);
        fs::remove_file(directory.path().join("events.jsonl")).unwrap();
        assert_eq!(record.read().unwrap().0, kill);
    }

    #[test]
    fn the_copies_are_capped_and_the_oldest_go() {
        let directory = tempfile::tempdir().unwrap();
        let (record, kept) = (Record::at(directory.path()), directory.path().join(KEPT_DIRECTORY));
        let refuse = |time: u64| {
            record.append(&[event(time, &time.to_string(), "driver", Outcome::Refused)]).unwrap()
        };
        refuse(0);
        let oldest = kept::files_in(&kept).unwrap().remove(0);
        fs::File::open(&oldest).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        (1..=kept::MAX_FILES as u64).for_each(refuse);
        assert_eq!(
            (kept::files_in(&kept).unwrap().len(), oldest.exists()),
            (kept::MAX_FILES, false)
        );
    }

    #[test]
    fn the_record_is_capped_and_keeps_the_newest() {
        let directory = tempfile::tempdir().unwrap();
        let record = Record::at(directory.path().join("new"));
        let note = Note::unknown("verify", &"x".repeat(10_000));
        for number in 0..500 {
            record
                .append(&[Event::new(SystemTime::now(), &number.to_string(), note.clone())])
                .unwrap();
        }
        let (events, unreadable) = record.read().unwrap();
        assert!((100..=210).contains(&events.len()), "{} events", events.len());
        assert_eq!((events.last().unwrap().container_id.as_str(), unreadable), ("499", 0));
    }

    #[test]
    fn version_1_opens_and_a_torn_line_costs_only_itself() {
        let directory = tempfile::tempdir().unwrap();
        let line = r#"{"version":1,"time":5,"container_id":"c","id":"driver","status":"warn","message":"m","action":"would-repair"}"#;
        fs::write(directory.path().join("events.jsonl"), format!("\n{line}\n{{\"version\":1,\"ti"))
            .unwrap();
        let record = Record::at(directory.path());
        record.append(&[Event::new(SystemTime::now(), "d", Note::unknown("verify", "n"))]).unwrap();
        let (events, unreadable) = record.read().unwrap();
        let actions: Vec<_> = events.iter().map(|event| event.note.action).collect();
        assert_eq!((actions, unreadable), (vec![Outcome::WouldRepair, Outcome::Unknown], 1));
    }
}
