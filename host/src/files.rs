//! Bounded reads and atomic writes, and a file system that tests can replace.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::SystemTime;

use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::Mode;

use crate::unit_names::{self, Names};

/// Read access to a node's files: this machine's, a copy below a directory, or a simulated node's.
pub trait Files: Sync {
    /// Reads a whole file, refusing one of more than `limit` bytes.
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;

    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>>;

    /// The device and inode numbers of a file or directory, after following links.
    fn inode(&self, path: &Path) -> io::Result<(u64, u64)>;

    /// The slices, scopes and their drop-in directories in a directory. `None` if it cannot be read.
    fn unit_names(&self, directory: &Path) -> Option<Names> {
        self.list(directory).ok().map(unit_names::among)
    }
}

/// One name in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub is_directory: bool,
}

/// This machine's own files.
pub struct LiveFiles;

impl Files for LiveFiles {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        read_limited(path, limit)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok(Entry {
                name: entry.file_name().to_string_lossy().into_owned(),
                is_directory: entry.file_type().is_ok_and(|kind| kind.is_dir()),
            })
        };
        fs::read_dir(directory)?.map(describe).collect()
    }

    fn inode(&self, path: &Path) -> io::Result<(u64, u64)> {
        fs::metadata(path).map(|found| (found.dev(), found.ino()))
    }

    fn unit_names(&self, directory: &Path) -> Option<Names> {
        unit_names::in_directory(directory, SystemTime::now())
    }
}

/// For reading. musl's `open`, which `File::open` calls, makes a second system call each time.
pub(crate) fn open(path: &Path, flags: OFlag) -> io::Result<File> {
    Ok(openat(AT_FDCWD, path, flags | OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

/// Reads a whole file, refusing one of more than `limit` bytes. A fifo cannot make it wait.
pub fn read_limited(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = open(path, OFlag::O_NONBLOCK)?;
    let too_large = || {
        io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("larger than the limit of {limit} bytes"),
        )
    };
    let size = usize::try_from(file.metadata()?.len())
        .ok()
        .filter(|&size| size <= limit)
        .ok_or_else(too_large)?;
    // A file of the kernel's, or a fifo, gives its size as zero.
    let (mut bytes, most) = (Vec::with_capacity(size), if size == 0 { limit + 1 } else { size });
    file.take(most as u64).read_to_end(&mut bytes)?;
    if bytes.len() > limit { Err(too_large()) } else { Ok(bytes) }
}

/// Whether a write must outlast a power cut. Files under `/run` need not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Persistence {
    Volatile,
    Synced,
}

/// Replaces a file in one step. An existing file keeps its owner and mode; a new one gets `new_mode`.
pub fn write_atomic(
    path: &Path,
    bytes: &[u8],
    new_mode: u32,
    persistence: Persistence,
) -> io::Result<()> {
    let directory =
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut staged = tempfile::Builder::new().prefix(".cgward-").tempfile_in(directory)?;
    let mode = match fs::metadata(path) {
        Ok(old) => {
            fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
            old.mode()
        }
        Err(_) => new_mode,
    };
    staged.as_file().set_permissions(Permissions::from_mode(mode))?;
    staged.write_all(bytes)?;
    if persistence == Persistence::Synced {
        staged.as_file().sync_all()?;
    }
    staged.persist(path)?;
    if persistence == Persistence::Synced {
        File::open(directory)?.sync_all()?;
    }
    Ok(())
}
