//! The undo journal: what `fix` and `install` changed, with the bytes that were there before.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::{Entry, Root};
use anyhow::{Context, Result, anyhow, bail};
use cgward_host::files::read_limited;
use serde::{Deserialize, Serialize};

use super::change::{Change, write_all};
use super::disk::{missing_above, put, remove_if_empty, remove_temporaries_beside};
use super::undo_entry::{Purpose, UndoEntry};

const DIRECTORY: &str = "/var/lib/cgward";
const JOURNAL_PATH: &str = "/var/lib/cgward/undo.json";
const LOCK_PATH: &str = "/run/cgward-edit.lock";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 64 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    records: Vec<UndoEntry>,
    made_directories: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct UndoLog {
    root: Root,
    path: PathBuf,
    stored: Stored,
    _lock: Option<File>,
}

impl UndoLog {
    /// With `will_write`, this locks out other writers, so call it before observing the node.
    pub fn open(root: &Root, will_write: bool) -> Result<Self> {
        let _lock = will_write.then(|| lock(root)).transpose()?;
        let path = root.resolve(Path::new(JOURNAL_PATH))?;
        if will_write {
            // A run that was killed may have left these behind.
            remove_temporaries_beside(root, &path);
            remove_if_empty(root, &[DIRECTORY.into()]);
        }
        let stored = match read_limited(&root.on_host(&path), MAX_BYTES) {
            Err(error) if error.kind() == ErrorKind::NotFound => Stored {
                version: VERSION,
                made_directories: missing_above(root, &path),
                records: vec![],
            },
            bytes => parse(&bytes.with_context(|| format!("cannot read {JOURNAL_PATH}"))?)
                .with_context(|| format!("cannot use {JOURNAL_PATH}; move it aside to go on"))?,
        };
        if will_write {
            let changes = stored.records.iter().flat_map(|record| &record.changes);
            changes.for_each(|change| remove_temporaries_beside(root, &change.path));
        }
        Ok(Self { root: root.clone(), path, stored, _lock })
    }

    /// Oldest first.
    pub fn records(&self) -> &[UndoEntry] {
        &self.stored.records
    }

    /// Makes all of the changes or none. They are recorded first, so that even a run that is killed
    /// halfway can be undone.
    pub fn apply(&mut self, purpose: &Purpose, changes: &[Change]) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let mut made_directories: Vec<_> =
            changes.iter().flat_map(|change| missing_above(&self.root, &change.path)).collect();
        made_directories.sort_by(|a, b| b.cmp(a));
        let record =
            UndoEntry { purpose: purpose.clone(), changes: changes.to_vec(), made_directories };
        self.stored.records.push(record.clone());
        self.save().inspect_err(|_| drop(self.stored.records.pop()))?;
        let written = write_all(&self.root, changes);
        // If even the rollback failed, the record is still needed.
        let is_on_disk = |c: &Change| self.root.entry_on_disk(&c.path).is_ok_and(|e| e == c.after);
        if written.is_err() && !changes.iter().any(is_on_disk) {
            self.forget(&record)?;
        }
        written
    }

    /// Makes the changes that undo a record, and then forgets the record.
    pub fn undo(&mut self, record: &UndoEntry, changes: &[Change]) -> Result<()> {
        write_all(&self.root, changes)?;
        self.forget(record)
    }

    /// Removes a record whose changes are no longer in the files.
    pub fn forget(&mut self, record: &UndoEntry) -> Result<()> {
        remove_if_empty(&self.root, &record.made_directories);
        self.remove(record);
        self.save()
    }

    /// Replaces records of one purpose by a single record of their net changes, which may be none.
    pub fn merge(&mut self, records: &[UndoEntry], changes: Vec<Change>) -> Result<()> {
        records.iter().for_each(|record| self.remove(record));
        if let Some(UndoEntry { purpose, .. }) = records.first().filter(|_| !changes.is_empty()) {
            let merged = UndoEntry { purpose: purpose.clone(), changes, made_directories: vec![] };
            self.stored.records.push(merged);
        }
        self.save()
    }

    fn remove(&mut self, record: &UndoEntry) {
        // A directory that is still in use is removed along with the last record.
        let in_use = record.made_directories.iter().filter(|made| self.root.is_dir(made));
        self.stored.made_directories.extend(in_use.cloned());
        self.stored.made_directories.sort_by(|a, b| b.cmp(a));
        self.stored.made_directories.dedup();
        if let Some(index) = self.stored.records.iter().rposition(|kept| kept == record) {
            self.stored.records.remove(index);
        }
    }

    fn save(&self) -> Result<()> {
        let is_empty = self.stored.records.is_empty();
        let entry =
            if is_empty { Entry::Absent } else { Entry::File(serde_json::to_vec(&self.stored)?) };
        // Only root may read the journal, because it holds copies of files that may be secret.
        put(&self.root.on_host(&self.path), &entry, 0o600)
            .with_context(|| format!("cannot write {JOURNAL_PATH}"))?;
        if is_empty {
            remove_if_empty(&self.root, &[DIRECTORY.into()]);
            remove_if_empty(&self.root, &self.stored.made_directories);
        }
        Ok(())
    }
}

fn parse(bytes: &[u8]) -> Result<Stored> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    match serde_json::from_slice::<Header>(bytes)?.version {
        VERSION => Ok(serde_json::from_slice(bytes)?),
        other => bail!("it has version {other}, and this cgward reads version {VERSION}"),
    }
}

fn lock(root: &Root) -> Result<File> {
    let file = if root.is_live() {
        let opened = File::options().append(true).create(true).mode(0o600).open(LOCK_PATH);
        opened.map_err(|error| anyhow!("cannot open {LOCK_PATH}: {error}; run as root"))?
    } else {
        File::open(root.on_host(Path::new("/")))?
    };
    file.try_lock()
        .map_err(|_| anyhow!("another cgward is changing this node; wait for it to end"))?;
    Ok(file)
}
