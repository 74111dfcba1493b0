//! The socket that a pod's shim listens on. The process that binds it first becomes that shim.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

pub fn path_of(address: &str) -> PathBuf {
    address.trim_start_matches("unix://").into()
}

pub fn directory_of(socket: &Path) -> &Path {
    socket.parent().unwrap_or(Path::new("/"))
}

/// Binds the socket, replacing a dead shim's. `None` means that a live shim has it.
pub fn claim(socket: &Path) -> io::Result<Option<UnixListener>> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory_of(socket))?;
    let _exclusive = lock_directory(socket)?;
    if has_listener(socket)? {
        return Ok(None);
    }
    remove(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    Ok(Some(listener))
}

/// Removes the socket if its shim was killed, and says whether it was.
pub fn remove_if_dead(socket: &Path) -> io::Result<bool> {
    if !socket.exists() {
        return Ok(false);
    }
    let _exclusive = lock_directory(socket)?;
    let is_dead = socket.exists() && !has_listener(socket)?;
    if is_dead {
        remove(socket);
    }
    Ok(is_dead)
}

pub fn remove(socket: &Path) {
    let _ = fs::remove_file(socket);
}

/// Without this lock, two processes could both find a socket dead, and one could then remove the
/// socket that the other has just bound.
fn lock_directory(socket: &Path) -> io::Result<File> {
    let directory = File::open(directory_of(socket))?;
    directory.lock()?;
    Ok(directory)
}

fn has_listener(socket: &Path) -> io::Result<bool> {
    match UnixStream::connect(socket) {
        Ok(_) => Ok(true),
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(false),
            _ => Err(error),
        },
    }
}
