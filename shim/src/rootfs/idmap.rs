//! Idmapped mounts, which show an image's files to a user-namespace pod under its own ids.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{SIGKILL, kill};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::options::{escape, unescape};

/// Where in the bundle an overlay's mapped layers are mounted while the overlay is made.
const LAYERS_DIRECTORY: &str = "idmapped";

/// A user namespace that exists only to describe a mapping.
pub struct Mapping(File);

impl Mapping {
    pub fn new([uid_map, gid_map]: &[String; 2]) -> io::Result<Self> {
        let mut stack = vec![0; 32 << 10];
        let idle = || {
            let _ = nix::sys::prctl::set_pdeathsig(SIGKILL);
            loop {
                nix::unistd::pause();
            }
        };
        // SAFETY: the child has its own copy of memory, and makes only two plain system calls,
        // which take no lock and far less stack than it has.
        let holder = unsafe {
            clone(Box::new(idle), &mut stack, CloneFlags::CLONE_NEWUSER, Some(libc::SIGCHLD))
        }?;
        let namespace = fs::write(format!("/proc/{holder}/uid_map"), uid_map)
            .and_then(|()| fs::write(format!("/proc/{holder}/gid_map"), gid_map))
            .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
        kill(holder, SIGKILL)?;
        namespace.map(Self)
    }

    /// Mounts a mapped view of `target` over it.
    pub fn mount_over(&self, target: &Path) -> io::Result<()> {
        self.bind(target, target, 0)
    }

    /// Mounts a mapped view of each layer in the bundle, and points `layers` at the views. They are
    /// read-only, so that removing the bundle can never delete an image's files.
    pub fn mount_layers(&self, layers: &mut [String], bundle: &Path) -> io::Result<MappedLayers> {
        let mapped_layers = MappedLayers(bundle.into());
        for (index, layer) in layers.iter_mut().filter(|layer| !layer.is_empty()).enumerate() {
            let view = bundle.join(LAYERS_DIRECTORY).join(index.to_string());
            fs::create_dir_all(&view)?;
            self.bind(&unescape(layer), &view, libc::MOUNT_ATTR_RDONLY)?;
            *layer = escape(&view);
        }
        Ok(mapped_layers)
    }

    fn bind(&self, source: &Path, target: &Path, extra_attributes: u64) -> io::Result<()> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE;
        let tree = open_tree(CWD, source, flags)?;

        let attributes = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_IDMAP | extra_attributes,
            attr_clr: 0,
            propagation: 0,
            userns_fd: self.0.as_raw_fd().unsigned_abs().into(),
        };
        let (fd, empty) = (tree.as_raw_fd(), c"".as_ptr());
        let (flags, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&attributes));
        // SAFETY: the kernel reads `size` bytes of `attributes` and the empty C string. rustix has
        // no wrapper for this call.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_mount_setattr, fd, empty, flags, &raw const attributes, size)
        })?;
        move_mount(&tree, c"", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        Ok(())
    }
}

/// Removes the views of a bundle's layers when dropped.
pub struct MappedLayers(PathBuf);

impl Drop for MappedLayers {
    fn drop(&mut self) {
        unmount_layers(&self.0);
    }
}

pub fn unmount_layers(bundle: &Path) {
    let directory = bundle.join(LAYERS_DIRECTORY);
    let Ok(views) = fs::read_dir(&directory) else { return };
    for view in views.flatten().map(|entry| entry.path()) {
        let _ = umount2(&view, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        let _ = fs::remove_dir(view);
    }
    let _ = fs::remove_dir(directory);
}
