//! The files in which a snap keeps a daemon's flags.

use std::path::Path;

use super::ExtraFlags;
use crate::launch::{Environment, expand, words};
use crate::root::{Format, Root};
use crate::source::FileProblem;

pub(super) fn flags(root: &Root, snap: &str, path: &Path) -> Result<ExtraFlags, FileProblem> {
    let environment = Environment::from([
        ("SNAP".to_owned(), format!("/snap/{snap}/current")),
        ("SNAP_DATA".to_owned(), format!("/var/snap/{snap}/current")),
        ("SNAP_COMMON".to_owned(), format!("/var/snap/{snap}/common")),
    ]);
    root.note_format(path, Format::Flags);
    let text = root.read_lossy(path)?.unwrap_or_default();
    let lines = text.lines().filter(|line| !line.trim().starts_with('#'));
    let words = lines.flat_map(words).flat_map(|word| expand(&word, &environment)).collect();
    Ok(ExtraFlags { words, files: vec![path.into()], ignored_lines: Vec::new() })
}
