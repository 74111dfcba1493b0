//! Reads a cgroup's statistics with the fewest calls: containerd 2.3 asks for them every second.

use std::collections::btree_map::{BTreeMap, Entry};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cgward_policy::CgroupVersion;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::Mode;
use nix::sys::uio::pread;

use super::Cgroup;

/// Holds `memory.stat`. Only a list of many devices is longer.
const BUFFER_SIZE: usize = 4096;
/// Opening a file costs more than reading it, but an open one holds a page of the kernel's memory.
/// So files stay open only while they are asked for this often.
const OFTEN: Duration = Duration::from_secs(5);

/// For files that the kernel renders in one piece, which a list of processes is not.
#[derive(Default)]
pub struct Statistics {
    /// By the index of the hierarchy.
    directories: BTreeMap<usize, OwnedFd>,
    files: BTreeMap<Box<str>, OwnedFd>,
    last_round: Option<Instant>,
    version: Option<CgroupVersion>,
}

impl Statistics {
    /// Call it after each round of reads.
    pub fn end_round(&mut self, now: Instant) {
        let is_rare = self.last_round.is_none_or(|last| now - last > OFTEN);
        if is_rare {
            self.files.clear();
        }
        // On cgroup v1, systemd can remove a directory and make it again.
        if is_rare || self.version != Some(CgroupVersion::V2) {
            self.directories.clear();
        }
        self.last_round = Some(now);
    }

    pub fn read(&mut self, cgroup: &Cgroup, name: &str) -> Option<String> {
        if let Some(file) = self.files.get(name) {
            if let Some(text) = read_whole(file) {
                return Some(text);
            }
            // The cgroup is gone, or the controller was disabled and may be back with new files.
            self.files.remove(name);
        }
        let (controller, _) = name.split_once('.').filter(|_| !name.contains('/'))?;
        let index = cgroup.places.iter().position(|(mount, _)| mount.serves(controller))?;
        self.version = Some(cgroup.version());
        let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
        let directory = match self.directories.entry(index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(open(&cgroup.dir(controller)?, flags, Mode::empty()).ok()?)
            }
        };
        let file = openat(directory, name, OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        let text = read_whole(&file)?;
        self.files.insert(name.into(), file);
        Some(text)
    }
}

/// The kernel renders the file anew for each read from its start.
fn read_whole(file: &OwnedFd) -> Option<String> {
    let (mut bytes, mut buffer) = (Vec::new(), [0; BUFFER_SIZE]);
    loop {
        let length = pread(file, &mut buffer, bytes.len().try_into().ok()?).ok()?;
        bytes.extend_from_slice(buffer.get(..length)?);
        if length < BUFFER_SIZE {
            return String::from_utf8(bytes).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Mounts;
    use super::*;

    #[test]
    fn a_file_of_any_length_is_read_whole_and_anew() {
        let root = tempfile::tempdir().unwrap();
        let (cgroup, mut statistics) =
            (Mounts::unified(root.path()).cgroup("/"), Statistics::default());
        for length in [0, 1, BUFFER_SIZE - 1, BUFFER_SIZE, BUFFER_SIZE + 1, 3 * BUFFER_SIZE, 2] {
            std::fs::write(root.path().join("io.stat"), "x".repeat(length)).unwrap();
            assert_eq!(statistics.read(&cgroup, "io.stat").map(|text| text.len()), Some(length));
        }
        assert_eq!(statistics.read(&cgroup, "io.pressure"), None);
    }

    #[test]
    fn files_stay_open_only_under_a_frequent_poll() {
        let (root, began) = (tempfile::tempdir().unwrap(), Instant::now());
        std::fs::write(root.path().join("io.stat"), "x").unwrap();
        let (cgroup, mut statistics) =
            (Mounts::unified(root.path()).cgroup("/"), Statistics::default());
        for (second, open) in [(0, 0), (10, 0), (11, 1), (12, 1), (30, 0)] {
            statistics.read(&cgroup, "io.stat").unwrap();
            statistics.end_round(began + Duration::from_secs(second));
            assert_eq!(statistics.files.len(), open, "{second}");
        }
    }
}
