//! Writes the history, and keeps it within its size and its age.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::time::{Duration, SystemTime};

use cgward_host::files::{Persistence, write_atomic};
use cgward_policy::text::Timestamp;
use cgward_policy::workload::stem;

use crate::directory::{MAX_FILE_BYTES, REACH, naming, parts_of};
use crate::{History, MAX_AGE, MAX_BYTES, PodHistory, Reach, VERSION};

/// A file takes whole blocks.
const BLOCK: u64 = 4096;
/// Leaves room for the directory itself, and for one file while it is replaced.
const MOST_IN_FILES: u64 = MAX_BYTES - (2 << 20);
/// So that not every write has to make room.
const AFTER_MAKING_ROOM: u64 = MOST_IN_FILES - (1 << 20);

pub struct Writer {
    history: History,
    /// Closing it lets another agent write.
    _lock: File,
    /// No less than the pods' files take. `None` before they have been listed.
    bytes: Option<u64>,
}

struct Listed {
    name: String,
    bytes: u64,
    /// Its modification time is set to that of its oldest incident.
    oldest: SystemTime,
}

impl Writer {
    /// An agent notes that it is watching once an hour, so a longer silence is a gap.
    pub const LONGEST_SILENCE: Duration = Duration::from_secs(2 * 3600);

    /// Fails while another process writes there.
    pub fn open(history: &History) -> io::Result<Self> {
        let directory = history.directory();
        let open = || {
            directory.parent().map(fs::create_dir_all).transpose()?;
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            let lock = File::options()
                .create(true)
                .append(true)
                .mode(0o600)
                .open(directory.join("lock"))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => Err(io::Error::other("another agent keeps it")),
                locked => locked.map(|()| lock).map_err(io::Error::from),
            }
        };
        let lock = open().map_err(|error| naming(directory, &error))?;
        Ok(Self { history: history.clone(), _lock: lock, bytes: None })
    }

    /// Whether the directory is still the one that was opened.
    pub fn is_in_place(&self) -> bool {
        self.history.directory().join("lock").exists()
    }

    pub fn save(&mut self, pod: &PodHistory) -> io::Result<()> {
        let (name, text) = (History::file_name(&pod.uid, &pod.subject), pod.text()?);
        let path = self.history.directory().join(&name);
        if text.len() > MAX_FILE_BYTES {
            return Err(naming(&path, &io::ErrorKind::FileTooLarge.into()));
        }
        let bytes = (text.len() as u64).next_multiple_of(BLOCK);
        let others = match self.bytes.filter(|all| all + bytes <= MOST_IN_FILES) {
            Some(all) => all,
            None => self.make_room(&name, bytes)?,
        };
        self.bytes = Some(others + bytes);
        self.write(&name, text.as_bytes())?;
        let oldest = pod.incidents.iter().map(|incident| incident.latest()).min();
        oldest.map_or(Ok(()), |time| File::open(&path)?.set_modified(time))
    }

    /// Notes that the agent is watching, and drops what is too old. A pod that is `present` keeps
    /// its file, which says what has been told of it.
    pub fn tidy(&mut self, now: SystemTime, present: &BTreeSet<String>) -> io::Result<()> {
        for Listed { name, oldest, .. } in
            self.list()?.iter().filter(|it| it.oldest + MAX_AGE <= now)
        {
            match self.history.read(name, now) {
                // It may hold later incidents too, until it is twice as old.
                Err(_) if now < *oldest + 2 * MAX_AGE => {}
                Ok(Some(pod)) if !pod.incidents.is_empty() || present.contains(name) => {
                    self.save(&pod)?
                }
                _ => fs::remove_file(self.history.directory().join(name))?,
            }
        }
        let earlier = self.history.reach().filter(|it| now <= it.until.0 + Self::LONGEST_SILENCE);
        let since = earlier.map_or(now, |it| it.since.0).max(now - MAX_AGE);
        let reach = Reach { version: VERSION, since: Timestamp(since), until: Timestamp(now) };
        self.write(REACH, &serde_json::to_vec(&reach)?)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let path = self.history.directory().join(name);
        write_atomic(&path, bytes, 0o600, Persistence::Synced)
            .map_err(|error| naming(&path, &error))
    }

    /// Also removes what a killed writer has left half written.
    fn list(&self) -> io::Result<Vec<Listed>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(self.history.directory())? {
            let entry = entry?;
            let (name, found) =
                (entry.file_name().into_string().unwrap_or_default(), entry.metadata()?);
            if parts_of(&name).is_some() && found.is_file() {
                files.push(Listed {
                    name,
                    bytes: found.len().next_multiple_of(BLOCK),
                    oldest: found.modified()?,
                });
            } else if name.starts_with(".cgward-") {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(files)
    }

    /// Removes the oldest pods of the workloads that take the most, so that one which makes pod after
    /// pod pushes out only its own. Returns what the files other than `spared` take.
    fn make_room(&self, spared: &str, needed: u64) -> io::Result<u64> {
        let mut files = self.list()?;
        files.retain(|file| file.name != spared);
        let mut all: u64 = files.iter().map(|file| file.bytes).sum();
        if all + needed <= MOST_IN_FILES {
            return Ok(all);
        }
        files.sort_by_key(|file| Reverse(file.oldest));
        let (mut of_workload, mut ranked) = (BTreeMap::new(), Vec::new());
        for file in &files {
            let workload = parts_of(&file.name).map(|[namespace, pod, _]| (namespace, stem(pod)));
            let of_newer: &mut u64 = of_workload.entry(workload).or_default();
            ranked.push((*of_newer, file));
            *of_newer += file.bytes;
        }
        ranked.sort_by_key(|(of_newer, _)| *of_newer);
        while all + needed > AFTER_MAKING_ROOM
            && let Some((_, file)) = ranked.pop()
        {
            fs::remove_file(self.history.directory().join(&file.name))?;
            all -= file.bytes;
        }
        Ok(all)
    }
}
