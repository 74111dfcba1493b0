//! Changes to a node's files: shown as diffs, written atomically, and recorded so that they can be
//! undone. A change is first staged on a `Root`, where every reader sees its effect.

mod change;
mod disk;
mod revert;
pub mod toml;
mod undo_entry;
mod undo_log;

pub use change::{Change, Diffs, write_all};
pub use disk::{remove_if_empty, remove_temporaries_beside};
pub use undo_entry::{EditedSince, Purpose, UndoEntry};
pub use undo_log::UndoLog;
