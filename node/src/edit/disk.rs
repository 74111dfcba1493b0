//! Writes and removes files and directories.

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use crate::{Entry, Root};
use cgward_host::files::{Persistence, write_atomic};

/// Replaces whatever is at `path` in one step. `mode` applies to a new file.
pub fn put(path: &Path, entry: &Entry, mode: u32) -> io::Result<()> {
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
pub fn remove_temporaries_beside(root: &Root, path: &Path) {
    let Ok(path) = root.resolve_parent(path) else { return };
    for stale in root.glob(&path.with_file_name(".cgward-??????")).unwrap_or_default() {
        let _ = fs::remove_file(root.on_host(&stale));
    }
}

/// The directories above a path that do not exist yet, innermost first.
pub fn missing_above(root: &Root, path: &Path) -> Vec<PathBuf> {
    path.ancestors().skip(1).take_while(|above| !root.is_dir(above)).map(Path::to_owned).collect()
}

/// Removes directories that we made, unless they have since been put to other use.
pub fn remove_if_empty(root: &Root, directories: &[PathBuf]) {
    for directory in directories.iter().filter_map(|path| root.resolve_parent(path).ok()) {
        let _ = fs::remove_dir(root.on_host(&directory));
    }
}
