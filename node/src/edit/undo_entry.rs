//! One entry of the undo journal, and what it means to undo it.

use std::path::PathBuf;

use crate::Root;
use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::change::Change;
use super::revert::revert;

/// Changes that were made together, and are undone together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UndoEntry {
    pub purpose: Purpose,
    pub changes: Vec<Change>,
    pub(super) made_directories: Vec<PathBuf>,
}

/// Why a record's changes were made. The journal stores it as a string.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Purpose {
    /// `fix` applied the remedy of the check with this id.
    Fix(String),
    /// `install` added the handler with this name.
    Handler(String),
    /// `install` prepared a file to take a handler. Handlers added later may rely on that too.
    Prerequisite,
    /// `install` wrote files that must stay for as long as the shim is in use.
    ShimFiles,
    /// `install` of the handler with this name turned audit mode on, or off again.
    AuditMode(String),
}

const HANDLER: &str = "install/handler/";
const PREREQUISITE: &str = "install/groundwork";
const SHIM_FILES: &str = "install/support";
const AUDIT_MODE: &str = "install/support/audit/";

impl From<String> for Purpose {
    fn from(stored: String) -> Self {
        let after = |prefix| stored.strip_prefix(prefix).map(str::to_owned);
        let named = after(HANDLER).map(Self::Handler).or(after(AUDIT_MODE).map(Self::AuditMode));
        named.unwrap_or(match stored.as_str() {
            PREREQUISITE => Self::Prerequisite,
            SHIM_FILES => Self::ShimFiles,
            _ => Self::Fix(stored),
        })
    }
}

impl From<Purpose> for String {
    fn from(purpose: Purpose) -> Self {
        match purpose {
            Purpose::Fix(check) => check,
            Purpose::Handler(name) => format!("{HANDLER}{name}"),
            Purpose::Prerequisite => PREREQUISITE.to_owned(),
            Purpose::ShimFiles => SHIM_FILES.to_owned(),
            Purpose::AuditMode(name) => format!("{AUDIT_MODE}{name}"),
        }
    }
}

/// A file cannot be restored without losing someone else's later edit.
#[derive(Debug, thiserror::Error)]
#[error("{} has been changed since cgward wrote it", .0.display())]
pub struct EditedSince(PathBuf);

impl UndoEntry {
    /// The handler that this record added, if it added one.
    pub fn handler(&self) -> Option<&str> {
        if let Purpose::Handler(name) = &self.purpose { Some(name) } else { None }
    }

    /// Stages the files as they would be without this record. A later edit is never lost.
    ///
    /// A file that nobody has touched gets its earlier bytes back. From an edited file, only the
    /// lines that `install` added are removed. What `fix` changed are the operator's own settings,
    /// which a later edit may rely on, so there an edited file is an [`EditedSince`] error.
    pub fn stage_undo(&self, root: &mut Root) -> Result<()> {
        let is_fix = matches!(self.purpose, Purpose::Fix(_));
        for change in &self.changes {
            // `fix` writes links of its own, whereas `install` edits the file behind a link.
            let path = if is_fix {
                root.resolve_parent(&change.path)
            } else {
                root.resolve(&change.path)
            }?;
            let undone = match root.entry(&path)? {
                found if found == change.after || found == change.before => {
                    Some(change.before.clone())
                }
                _ if is_fix => None,
                edited => revert(change, &edited, &|keys| self.owns_table(keys)),
            };
            root.stage(&path, undone.ok_or_else(|| EditedSince(path.clone()))?)?;
        }
        Ok(())
    }

    fn owns_table(&self, keys: &[&str]) -> bool {
        let ["plugins", _, "containerd", "runtimes", name] = keys else { return false };
        self.purpose == Purpose::Prerequisite || self.handler() == Some(name)
    }
}
