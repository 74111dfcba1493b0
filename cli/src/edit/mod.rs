//! Changes to a node's files: shown as diffs, written atomically, and recorded so that they can be
//! taken back. Changes are first staged on a [`Root`], where every reader sees their effect.

mod journal;
mod revert;
pub mod toml;

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use cgward_host::files::{Persistence, write_atomic};
use cgward_node::root::{Entry, Root};
use cgward_policy::finding::one_line;
use serde::{Deserialize, Serialize};

pub use journal::{Journal, Record};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub path: PathBuf,
    pub before: Entry,
    pub after: Entry,
}

impl Change {
    /// What `next` has staged beyond `root`.
    pub fn between(root: &Root, next: &Root) -> anyhow::Result<Vec<Self>> {
        let mut changes = Vec::new();
        for (path, after) in next.staged() {
            let before = root.entry(path)?;
            if before != *after {
                changes.push(Self { path: path.clone(), before, after: after.clone() });
            }
        }
        Ok(changes)
    }

    pub fn diff(&self) -> String {
        let side = |entry: &Entry| match entry {
            Entry::Absent => ("/dev/null".to_owned(), String::new()),
            Entry::File(bytes) => (self.name(), String::from_utf8_lossy(bytes).into_owned()),
            Entry::Link(target) => (self.name(), format!("(a link to {})\n", target.display())),
        };
        let ((old_name, old), (new_name, new)) = (side(&self.before), side(&self.after));
        let diff = similar::TextDiff::from_lines(&old, &new);
        // No context: the lines nearby may be a registry's credentials.
        let diff = diff.unified_diff().context_radius(0).header(&old_name, &new_name).to_string();
        diff.lines().map(|line| one_line(&line.replace('\t', "    ")) + "\n").collect()
    }

    pub fn reversed(&self) -> Self {
        Self { path: self.path.clone(), before: self.after.clone(), after: self.before.clone() }
    }

    fn name(&self) -> String {
        self.path.display().to_string()
    }

    /// Makes the change on disk, unless someone else has changed the file since it was read.
    pub fn write(&self, root: &Root) -> anyhow::Result<()> {
        let written = root.entry_on_disk(&self.path).and_then(|found| match found {
            found if found == self.after => Ok(()),
            found if found == self.before => put(&root.on_host(&self.path), &self.after, 0o644),
            _ => Err(io::Error::other("it has just been changed by something else")),
        });
        written.map_err(|error| {
            let hint =
                if error.kind() == io::ErrorKind::PermissionDenied { "; run as root" } else { "" };
            anyhow::anyhow!("cannot write {}: {error}{hint}", self.path.display())
        })
    }
}

fn put(path: &Path, entry: &Entry, mode: u32) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("/"));
    fs::DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    match entry {
        Entry::Absent => fs::remove_file(path),
        Entry::File(bytes) => write_atomic(path, bytes, mode, Persistence::Synced),
        Entry::Link(target) => {
            let mut builder = tempfile::Builder::new();
            let staged = builder.prefix(".cgward-").make_in(directory, |at| symlink(target, at))?;
            staged.persist(path)?;
            fs::File::open(directory)?.sync_all()
        }
    }
}

/// Removes the temporary files that a killed run left beside a path. The journal's lock must be held.
pub fn sweep_beside(root: &Root, path: &Path) {
    let Ok(path) = root.resolve_parent(path) else { return };
    for stale in root.glob(&path.with_file_name(".cgward-??????")).unwrap_or_default() {
        let _ = fs::remove_file(root.on_host(&stale));
    }
}

/// The directories above a path that do not exist yet, innermost first.
fn missing_above(root: &Root, path: &Path) -> Vec<PathBuf> {
    path.ancestors().skip(1).take_while(|above| !root.is_dir(above)).map(Path::to_owned).collect()
}

/// Removes directories that we made, unless they have since been put to other use.
fn remove_if_empty(root: &Root, directories: &[PathBuf]) {
    for directory in directories.iter().filter_map(|path| root.resolve_parent(path).ok()) {
        let _ = fs::remove_dir(root.on_host(&directory));
    }
}
