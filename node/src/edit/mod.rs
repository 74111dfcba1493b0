//! Changes to a node's files: shown as diffs, written atomically, and recorded so that they can be
//! undone. A change is first staged on a `Root`, where every reader sees its effect.

mod change;
mod disk;
mod journal;
mod record;
mod revert;
pub mod toml;

pub use change::{Change, Diffs, write_all};
pub use disk::{remove_if_empty, remove_temporaries_beside};
pub use journal::UndoLog;
pub use record::{EditedSince, Purpose, Record};
