//! Keeps the undo journal from growing when `install` is run again and again.

use anyhow::Result;
use cgward_node::{Entry, Node, Root};

use super::removal;
use cgward_node::edit::{Change, Purpose, UndoEntry, UndoLog};

/// Makes room for one more record of this purpose. The journal then holds at most three of them:
/// the first, which knows the original files; the net effect of the later ones; and the new one,
/// which a failed restart rolls back.
pub fn before_adding(
    purpose: &Purpose,
    node: &Node,
    root: &Root,
    journal: &mut UndoLog,
) -> Result<()> {
    let records = journal.records().iter().filter(|record| record.purpose == *purpose);
    if *purpose == Purpose::Prerequisite {
        // These are undone one by one, as each file ceases to need its own, so they are not merged.
        let obsolete: Vec<UndoEntry> =
            records.filter(|each| is_obsolete(each, root)).cloned().collect();
        return if obsolete.is_empty() { Ok(()) } else { journal.merge(&obsolete, Vec::new()) };
    }
    let later: Vec<UndoEntry> = records.skip(1).cloned().collect();
    let mut undone = root.clone();
    if later.len() < 2 || later.iter().rev().any(|record| record.stage_undo(&mut undone).is_err()) {
        return Ok(());
    }
    if let Purpose::Handler(_) = purpose {
        // Only these records may still know that an earlier default was a handler of ours.
        removal::restore_default(node, &mut undone, journal.records(), &[])?;
    }
    journal.merge(&later, Change::between(root, &undone)?.iter().map(Change::reversed).collect())
}

/// Whether someone else has already removed everything that the record added.
fn is_obsolete(record: &UndoEntry, root: &Root) -> bool {
    let made_existing_file = |c: &Change| c.before == Entry::Absent && root.exists(&c.path);
    let mut undone = root.clone();
    !record.changes.iter().any(made_existing_file)
        && record.stage_undo(&mut undone).is_ok()
        && Change::between(root, &undone).is_ok_and(|changes| changes.is_empty())
}
