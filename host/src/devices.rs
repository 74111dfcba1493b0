//! Asks the kernel which devices a container can use.

use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use cgward_policy::device_filter;
use cgward_policy::devices::{DeviceNames, Grant};

use crate::{LiveHost, bpf};

/// What the eBPF filters of a v2 cgroup allow, whoever attached them.
pub(crate) fn allowed_by_filters(directory: &Path) -> io::Result<Vec<Grant>> {
    device_filter::usable(&bpf::device_filters(directory)?)
        .ok_or_else(|| io::Error::other("a device filter does more than compare numbers"))
}

impl DeviceNames for LiveHost {
    fn node(&self, path: &str) -> Option<(bool, u32, u32)> {
        let node = fs::metadata(path).ok()?;
        let (kind, numbers) = (node.file_type(), node.rdev());
        (kind.is_block_device() || kind.is_char_device())
            .then(|| (kind.is_block_device(), libc::major(numbers), libc::minor(numbers)))
    }

    fn majors(&self, block: bool, pattern: &str) -> Vec<u32> {
        let text = fs::read_to_string("/proc/devices").unwrap_or_default();
        let (characters, blocks) = text.split_once("Block devices:").unwrap_or((&text, ""));
        let matches = |name: &str| {
            pattern.strip_suffix('*').map_or(name == pattern, |prefix| name.starts_with(prefix))
        };
        let drivers = if block { blocks } else { characters }
            .lines()
            .filter_map(|line| line.trim().split_once(' '));
        drivers
            .filter(|(_, name)| matches(name))
            .filter_map(|(major, _)| major.parse().ok())
            .collect()
    }
}
