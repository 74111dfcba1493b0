//! The record of what was changed, with the bytes that were there before.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cgward_host::files::read_limited;
use cgward_node::root::{Entry, Root};
use serde::{Deserialize, Serialize};

use super::{Change, missing_above, put, remove_if_empty, sweep_beside};

pub const JOURNAL_PATH: &str = "/var/lib/cgward/undo.json";
const LOCK_PATH: &str = "/run/cgward-edit.lock";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 64 << 20;

/// Changes that were made together, and are taken back together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// What they were made for, such as a check's id.
    pub purpose: String,
    pub changes: Vec<Change>,
    made_directories: Vec<PathBuf>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    records: Vec<Record>,
    made_directories: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct Journal {
    root: Root,
    path: PathBuf,
    stored: Stored,
    _lock: Option<File>,
}

impl Journal {
    /// To write, it must be opened before the node is observed: it keeps other writers out.
    pub fn open(root: &Root, will_write: bool) -> Result<Self> {
        let _lock = will_write.then(|| lock(root)).transpose()?;
        let path = root.resolve(Path::new(JOURNAL_PATH))?;
        let stored = match read_limited(&root.on_host(&path), MAX_BYTES) {
            Err(error) if error.kind() == ErrorKind::NotFound => Stored {
                version: VERSION,
                made_directories: missing_above(root, &path),
                records: vec![],
            },
            bytes => parse(&bytes.with_context(|| format!("cannot read {JOURNAL_PATH}"))?)
                .with_context(|| format!("{JOURNAL_PATH} is of no use; move it aside to go on"))?,
        };
        if will_write {
            let changes = stored.records.iter().flat_map(|record| &record.changes);
            changes.map(|change| &change.path).chain([&path]).for_each(|p| sweep_beside(root, p));
        }
        Ok(Self { root: root.clone(), path, stored, _lock })
    }

    /// Oldest first.
    pub fn records(&self) -> &[Record] {
        &self.stored.records
    }

    /// Makes all of the changes or none. They are recorded first, so that even a run that is killed
    /// halfway can be undone.
    pub fn apply(&mut self, purpose: &str, changes: &[Change]) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let mut made: Vec<_> =
            changes.iter().flat_map(|c| missing_above(&self.root, &c.path)).collect();
        made.sort_by(|a, b| b.cmp(a));
        let record = Record {
            purpose: purpose.to_owned(),
            changes: changes.to_vec(),
            made_directories: made,
        };
        self.stored.records.push(record.clone());
        self.save().inspect_err(|_| drop(self.stored.records.pop()))?;
        for (done, change) in changes.iter().enumerate() {
            if let Err(error) = change.write(&self.root) {
                let written = changes.iter().take(done).rev().map(Change::reversed);
                self.take_back(&record, &written.collect::<Vec<_>>())?;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Makes the changes that undo a record, and forgets it.
    pub fn take_back(&mut self, record: &Record, changes: &[Change]) -> Result<()> {
        changes.iter().try_for_each(|change| change.write(&self.root))?;
        remove_if_empty(&self.root, &record.made_directories);
        // One that a later record's file keeps in use goes with the last record.
        let in_use = record.made_directories.iter().filter(|made| self.root.is_dir(made));
        self.stored.made_directories.extend(in_use.cloned());
        self.stored.made_directories.sort_by(|a, b| b.cmp(a));
        self.stored.made_directories.dedup();
        if let Some(index) = self.stored.records.iter().rposition(|kept| kept == record) {
            self.stored.records.remove(index);
        }
        self.save()
    }

    fn save(&self) -> Result<()> {
        let is_empty = self.stored.records.is_empty();
        let entry =
            if is_empty { Entry::Absent } else { Entry::File(serde_json::to_vec(&self.stored)?) };
        // It holds copies of files that may be secret.
        put(&self.root.on_host(&self.path), &entry, 0o600)
            .with_context(|| format!("cannot write {JOURNAL_PATH}"))?;
        if is_empty {
            remove_if_empty(&self.root, &self.stored.made_directories);
        }
        Ok(())
    }
}

impl Record {
    /// Stages the earlier bytes. A file that has been edited since is never overwritten.
    pub fn stage_undo(&self, root: &mut Root) -> Result<()> {
        for Change { path, before, after } in &self.changes {
            let found = root.entry(&root.resolve_parent(path)?)?;
            ensure!(
                found == *after || found == *before,
                "{} has been changed since",
                path.display()
            );
            root.stage(path, before.clone())?;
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
