//! The node's record of what the rules did: one JSON object per line, appended by every shim.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cgward_policy::verdict::Note;
use serde::{Deserialize, Serialize};

use crate::files::read_limited;

pub const RECORD_DIRECTORY: &str = "/run/cgward";
const FORMAT_VERSION: u32 = 1;
/// A full file replaces the previous one, so the record takes about twice this.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// Parsing a line can take sixty times its size in memory, so a longer one counts as unreadable.
const MAX_LINE_BYTES: usize = 512 << 10;
const CURRENT: &str = "events.jsonl";
const PREVIOUS: &str = "events.1.jsonl";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    version: u32,
    /// Milliseconds since the epoch.
    pub time: u64,
    pub container_id: String,
    #[serde(flatten)]
    pub note: Note,
}

impl Event {
    pub fn now(container_id: &str, note: Note) -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
        Self { version: FORMAT_VERSION, time, container_id: container_id.to_owned(), note }
    }

    pub fn at(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(self.time))
    }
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
        let key = |Event { time, container_id, note, .. }: &Event| {
            let mut hasher = DefaultHasher::new();
            (time, container_id, &note.finding.id, note.action, &note.finding.message)
                .hash(&mut hasher);
            hasher.finish()
        };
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

    /// Makes a single write in append mode, so lines from different shims never interleave.
    pub fn append(&self, events: &[Event]) -> io::Result<()> {
        let mut lines = Vec::new();
        for event in events {
            // The newline comes first, to end any line that a full disk cut short.
            lines.push(b'\n');
            serde_json::to_writer(&mut lines, event)?;
        }
        DirBuilder::new().recursive(true).mode(0o755).create(&self.0)?;
        let path = self.0.join(CURRENT);
        let mut file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NONBLOCK)
            .open(&path)?;
        file.write_all(&lines)?;
        let written = file.metadata()?;
        // The writer that gets the lock rotates the file, unless another has already done so.
        if written.len() > MAX_FILE_BYTES
            && file.try_lock().is_ok()
            && fs::metadata(&path)?.ino() == written.ino()
        {
            fs::rename(path, self.0.join(PREVIOUS))?;
        }
        Ok(())
    }

    /// The events, oldest first, and how many lines could not be read.
    pub fn read(&self) -> io::Result<(Vec<Event>, usize)> {
        let (mut events, mut unreadable) = (Vec::new(), 0);
        for name in [PREVIOUS, CURRENT] {
            for line in read_or_empty(&self.0.join(name))?
                .split(|&byte| byte == b'\n')
                .filter(|line| !line.is_empty())
            {
                match parse(line) {
                    Some(event) => events.push(event),
                    None => unreadable += 1,
                }
            }
        }
        Ok((events, unreadable))
    }
}

fn parse(line: &[u8]) -> Option<Event> {
    if line.len() > MAX_LINE_BYTES {
        return None;
    }
    serde_json::from_slice(line).ok().filter(|event: &Event| event.version == FORMAT_VERSION)
}

/// Only a file that is absent is empty. A fifo, a device or a dangling link is an error.
fn read_or_empty(path: &Path) -> io::Result<Vec<u8>> {
    let read = fs::metadata(path).and_then(|found| match found.is_file() {
        true => read_limited(path, 16 * MAX_FILE_BYTES as usize),
        false => Err(io::Error::other("it is not a regular file; remove it")),
    });
    match read {
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(Vec::new()),
        read => read.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
        }),
    }
}

#[cfg(test)]
mod tests {
    use cgward_policy::verdict::Outcome;

    use super::*;

    #[test]
    fn the_record_is_capped_and_keeps_the_newest() {
        let directory = tempfile::tempdir().unwrap();
        let record = Record::at(directory.path().join("new"));
        let note = Note::unknown("verify", &"x".repeat(10_000));
        for number in 0..500 {
            record.append(&[Event::now(&number.to_string(), note.clone())]).unwrap();
        }
        let (events, unreadable) = record.read().unwrap();
        assert!((100..=210).contains(&events.len()), "{} events", events.len());
        assert_eq!((events.last().unwrap().container_id.as_str(), unreadable), ("499", 0));
    }

    #[test]
    fn version_1_opens_and_a_torn_line_costs_only_itself() {
        let directory = tempfile::tempdir().unwrap();
        let line = r#"{"version":1,"time":5,"container_id":"c","id":"driver","status":"warn","message":"m","action":"would-repair"}"#;
        fs::write(directory.path().join(CURRENT), format!("\n{line}\n{{\"version\":1,\"ti"))
            .unwrap();
        let record = Record::at(directory.path());
        record.append(&[Event::now("d", Note::unknown("verify", "n"))]).unwrap();
        let (events, unreadable) = record.read().unwrap();
        let actions: Vec<_> = events.iter().map(|event| event.note.action).collect();
        assert_eq!((actions, unreadable), (vec![Outcome::WouldRepair, Outcome::Unknown], 1));
    }
}
