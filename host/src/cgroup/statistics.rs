//! Reads a cgroup's statistics with the fewest calls: containerd asks for them every second.

use std::cell::RefCell;
use std::os::fd::OwnedFd;

use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::Mode;
use nix::unistd::read;

use super::Cgroup;

/// Holds `memory.stat`. Only a list of many devices is longer.
const BUFFER_SIZE: usize = 4096;

/// For files that the kernel renders in one piece, which a list of processes is not.
pub struct Statistics<'a> {
    cgroup: &'a Cgroup,
    /// The last directory opened, by its hierarchy's index.
    directory: RefCell<Option<(usize, OwnedFd)>>,
}

impl<'a> Statistics<'a> {
    pub fn of(cgroup: &'a Cgroup) -> Self {
        Self { cgroup, directory: RefCell::default() }
    }

    pub fn read(&self, name: &str) -> Option<String> {
        let (controller, _) = name.split_once('.').filter(|_| !name.contains('/'))?;
        let index = self.cgroup.places.iter().position(|(mount, _)| mount.serves(controller))?;
        let mut directory = self.directory.borrow_mut();
        if directory.as_ref().is_none_or(|(opened, _)| *opened != index) {
            let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
            let opened = open(&self.cgroup.dir(controller)?, flags, Mode::empty()).ok()?;
            *directory = Some((index, opened));
        }
        let file = openat(&directory.as_ref()?.1, name, OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        let (mut bytes, mut buffer) = (Vec::new(), [0; BUFFER_SIZE]);
        loop {
            let length = read(&file, &mut buffer).ok()?;
            bytes.extend_from_slice(buffer.get(..length)?);
            if length < BUFFER_SIZE {
                return String::from_utf8(bytes).ok();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Mounts;
    use super::*;

    #[test]
    fn a_file_of_any_length_is_read_whole() {
        let root = tempfile::tempdir().unwrap();
        let cgroup = Mounts::unified(root.path()).cgroup("/");
        let statistics = Statistics::of(&cgroup);
        for length in [0, 1, BUFFER_SIZE - 1, BUFFER_SIZE, BUFFER_SIZE + 1, 3 * BUFFER_SIZE] {
            std::fs::write(root.path().join("io.stat"), "x".repeat(length)).unwrap();
            assert_eq!(statistics.read("io.stat").map(|text| text.len()), Some(length));
        }
        assert_eq!(statistics.read("io.pressure"), None);
    }
}
