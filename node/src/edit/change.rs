//! A change to one file.

use std::io;
use std::path::PathBuf;

use crate::{Entry, Root};
use cgward_policy::finding::one_line;
use serde::{Deserialize, Serialize};

use super::disk::put;
use super::toml;

/// The changes as `fix`, `install` and `uninstall` report them.
#[derive(Debug, Serialize)]
pub struct Diffs {
    dry_run: bool,
    changes: Vec<Diff>,
}

#[derive(Debug, Serialize)]
struct Diff {
    path: String,
    diff: String,
}

impl Diffs {
    pub fn new(changes: &[Change], dry_run: bool) -> Self {
        Self { dry_run, changes: changes.iter().map(Change::diff).collect() }
    }

    pub fn text(&self) -> String {
        self.changes.iter().map(|change| format!("{}\n", change.diff)).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub path: PathBuf,
    pub before: Entry,
    pub after: Entry,
}

impl Change {
    /// The changes that turn the files of `root` into those staged on `next`.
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

    /// As [`Self::between`], but without the files that would only be rearranged.
    pub fn meaningful(root: &Root, next: &Root) -> anyhow::Result<Vec<Self>> {
        let meaning = |entry: &Entry| match entry {
            Entry::File(bytes) => {
                let text = str::from_utf8(bytes).ok()?;
                // A template is not TOML, so its set of lines is compared.
                let mut lines: Vec<&str> = text.lines().collect();
                lines.sort_unstable();
                Some(toml::meaning(text).unwrap_or_else(|| lines.into()))
            }
            _ => None,
        };
        let mut changes = Self::between(root, next)?;
        changes
            .retain(|c| meaning(&c.before).is_none_or(|before| Some(before) != meaning(&c.after)));
        Ok(changes)
    }

    fn diff(&self) -> Diff {
        let side = |entry: &Entry| match entry {
            Entry::Absent => ("/dev/null".to_owned(), String::new()),
            Entry::File(bytes) => (self.name(), String::from_utf8_lossy(bytes).into_owned()),
            Entry::Link(target) => (self.name(), format!("(a link to {})\n", target.display())),
        };
        let ((old_name, old), (new_name, new)) = (side(&self.before), side(&self.after));
        let diff = similar::TextDiff::from_lines(&old, &new);
        // Context lines are left out, because they may hold a registry's credentials.
        let diff = diff.unified_diff().context_radius(0).header(&old_name, &new_name).to_string();
        let lines = diff.lines().map(|line| one_line(&line.replace('\t', "    ")) + "\n");
        Diff { path: self.name(), diff: lines.collect() }
    }

    pub fn reversed(&self) -> Self {
        Self { path: self.path.clone(), before: self.after.clone(), after: self.before.clone() }
    }

    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    /// Makes the change on disk, unless someone else has changed the file since it was read.
    fn write(&self, root: &Root) -> anyhow::Result<()> {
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

/// Makes all of the changes or none.
pub fn write_all(root: &Root, changes: &[Change]) -> anyhow::Result<()> {
    for (done, change) in changes.iter().enumerate() {
        if let Err(error) = change.write(root) {
            changes.iter().take(done).rev().try_for_each(|each| each.reversed().write(root))?;
            return Err(error);
        }
    }
    Ok(())
}
