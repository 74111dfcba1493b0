//! A container's cgroup files, as the messages that `Stats` returns.
//!
//! The metrics of each cgroup version are a pure function of [`Files`]. A missing or unreadable
//! file leaves its fields empty, because kernels differ and controllers may be off.

pub mod v1;
pub mod v2;

use std::cell::RefCell;

use cgward_host::cgroup::{Cgroup, Statistics, huge_page_sizes};
use cgward_policy::CgroupVersion;
use protobuf::well_known_types::any::Any;

use crate::events::pack;

/// The content of a cgroup's files, by name.
pub struct Files<'a> {
    pub read: &'a dyn Fn(&str) -> Option<String>,
    /// As spelled in the names of the hugetlb files, such as `2MB`.
    pub huge_page_sizes: &'a [String],
}

/// What to give as the number of OOM kills, in place of the cgroup's own counter.
#[derive(Clone, Copy)]
pub(crate) enum OomKills {
    AtLeast(u64),
    Withheld,
}

impl OomKills {
    fn given(self, counted: u64) -> u64 {
        match self {
            Self::AtLeast(known) => known.max(counted),
            Self::Withheld => 0,
        }
    }
}

/// Returns `None` if the cgroup is gone and `oom_kills` is `None`, because containerd cannot decode
/// an empty message.
pub(crate) fn collect(
    cgroup: &Cgroup,
    statistics: &mut Statistics,
    oom_kills: Option<OomKills>,
) -> Option<Any> {
    let statistics = RefCell::new(statistics);
    let read = |name: &str| statistics.borrow_mut().read(cgroup, name);
    let files = Files { read: &read, huge_page_sizes: huge_page_sizes() };
    match cgroup.version() {
        CgroupVersion::V1 => {
            let disks = || std::fs::read_to_string("/proc/diskstats").unwrap_or_default();
            let mut metrics = v1::read(&files, &disks);
            if let Some(oom_kills) = oom_kills {
                let control = metrics.memory_oom_control.mut_or_insert_default();
                control.oom_kill = oom_kills.given(control.oom_kill);
            }
            (metrics != Default::default()).then(|| pack("io.containerd.cgroups.v1", &metrics))
        }
        CgroupVersion::V2 => {
            let mut metrics = v2::read(&files);
            if let Some(oom_kills) = oom_kills {
                let events = metrics.memory_events.mut_or_insert_default();
                events.oom_kill = oom_kills.given(events.oom_kill);
            }
            (metrics != Default::default()).then(|| pack("io.containerd.cgroups.v2", &metrics))
        }
    }
}

impl Files<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.read)(name)
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.text(name).map(|text| number(text.trim()))
    }

    /// The rows of `rdma.current` and of `rdma.max`, as (device, handles, objects).
    fn rdma(&self) -> [Vec<(String, u32, u32)>; 2] {
        let row = |line: &str| {
            let count = |key| u32::try_from(number(setting(line, key))).unwrap_or(u32::MAX);
            Some((line.split_once(' ')?.0.to_owned(), count("hca_handle"), count("hca_object")))
        };
        let rows =
            |name| Vec::from_iter(self.text(name).unwrap_or_default().lines().filter_map(row));
        // Both files have a row for each device, and most nodes have none.
        let current = rows("rdma.current");
        let limits = if current.is_empty() { Vec::new() } else { rows("rdma.max") };
        [current, limits]
    }
}

fn number(text: &str) -> u64 {
    if text == "max" { u64::MAX } else { text.parse().unwrap_or(0) }
}

/// The rows of a file of `key number` lines.
fn rows(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.lines().filter_map(|line| line.split_once(' ')).map(|(key, value)| (key, number(value)))
}

/// The value of `key` in a line of `key=value` words, or an empty string.
fn setting<'a>(line: &'a str, key: &str) -> &'a str {
    line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default()
}

/// Reads `major:minor`.
fn device(word: &str) -> Option<(u64, u64)> {
    let (major, minor) = word.split_once(':')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// Fills a message from `key number` lines. A field is named after its key unless `=` gives one.
macro_rules! from_rows {
    ($kind:ident, $text:expr, { $($field:ident $(= $key:literal)?),* $(,)? }) => {{
        let mut message = $kind::default();
        for (key, value) in super::rows($text) {
            match key {
                $(from_rows!(@key $field $($key)?) => message.$field = value,)*
                _ => {}
            }
        }
        message
    }};
    (@key $field:ident) => { stringify!($field) };
    (@key $field:ident $key:literal) => { $key };
}
use from_rows;

#[cfg(test)]
fn with_files<T>(contents: &[(&str, &str)], test: impl FnOnce(&Files) -> T) -> T {
    let read =
        |name: &str| contents.iter().find(|file| file.0 == name).map(|file| file.1.to_owned());
    test(&Files { read: &read, huge_page_sizes: &["2MB".into(), "1GB".into()] })
}
