//! Reads how much memory a cgroup could not give back.

use std::io;
use std::path::Path;

use cgward_host::Host;
use cgward_host::cgroup::{Cgroup, counter};
use cgward_policy::CgroupVersion::V1;
use cgward_policy::rules::memory_shrink::MemoryInUse;
use cgward_policy::table::{self, Role};
use cgward_policy::value::{Format, MAX};

use crate::cgroup_files::{parse, read_text};

/// All that counts against the limit now, page cache too.
pub(crate) fn charged(host: &dyn Host, cgroup: &Cgroup) -> io::Result<u64> {
    size(
        host,
        cgroup,
        if cgroup.version() == V1 { "memory.usage_in_bytes" } else { "memory.current" },
    )
}

pub fn usage(host: &dyn Host, cgroup: &Cgroup) -> io::Result<MemoryInUse> {
    let version = cgroup.version();
    let stat = read_text(host, cgroup, "memory.stat")?;
    let prefix = if version == V1 { "total_" } else { "" };
    let sum = |keys: &[&str]| sum(&stat, keys.iter().map(|key| format!("{prefix}{key}")));
    let size = |file| size(host, cgroup, file);
    let file_of = |role| {
        let mut files = table::files(version);
        files.find(|(_, resource)| resource.role == role).map_or("", |(file, _)| file.name)
    };
    let meminfo = host.read_kernel_file(Path::new("/proc/meminfo"))?;
    let free_swap = counter(&meminfo, "SwapFree:").unwrap_or(0);
    let pinned = sum(&["unevictable", "kernel_stack", "pagetables", "slab_unreclaimable"]);
    Ok(MemoryInUse {
        limit: size(file_of(Role::MemoryLimit))?,
        // The reclaim lists count tmpfs as anonymous memory, and lazily freed memory as cache.
        swappable: sum(&["active_anon", "inactive_anon"]),
        pinned: pinned.saturating_add(charged_huge_pages(host, cgroup, &stat)?),
        swapped: if version == V1 {
            sum(&["swap"])
        } else {
            size("memory.swap.current").unwrap_or(0)
        },
        swap_limit: size(file_of(Role::SwapLimit)).unwrap_or(MAX),
        node_free_swap: free_swap.saturating_mul(1024),
    })
}

/// From Linux 6.7, huge pages count against the memory limit if cgroup2 was mounted with
/// `memory_hugetlb_accounting` when they were taken. Only 6.13 and later list them in `memory.stat`,
/// and only while the option is set. Otherwise they show as a charge that the file does not explain.
fn charged_huge_pages(host: &dyn Host, cgroup: &Cgroup, stat: &str) -> io::Result<u64> {
    if let Some(listed) = counter(stat, "hugetlb") {
        return Ok(listed);
    }
    // Any kernel that can charge them has this line.
    let Some(directory) = cgroup.dir("hugetlb").filter(|_| counter(stat, "kernel").is_some())
    else {
        return Ok(0);
    };
    let mut in_use = 0_u64;
    for entry in host.list(&directory)? {
        if let ["hugetlb", _, "current"] = entry.name.split('.').collect::<Vec<_>>()[..] {
            in_use = in_use.saturating_add(size(host, cgroup, &entry.name)?);
        }
    }
    let explained = sum(stat, ["anon", "file", "kernel", "sock"].map(str::to_owned));
    Ok(in_use.min(charged(host, cgroup)?.saturating_sub(explained)))
}

fn sum(stat: &str, keys: impl IntoIterator<Item = String>) -> u64 {
    keys.into_iter().filter_map(|key| counter(stat, &key)).fold(0, u64::saturating_add)
}

fn size(host: &dyn Host, cgroup: &Cgroup, file: &str) -> io::Result<u64> {
    Ok(parse(Format::Bytes, file, &read_text(host, cgroup, file)?)?.number().unwrap_or(MAX))
}

#[cfg(test)]
mod tests {
    use cgward_host::LiveHost;
    use cgward_host::cgroup::Mounts;

    use super::*;

    /// What is pinned in a cgroup with 10 bytes of anonymous memory and 40 of huge pages.
    fn pinned(more_statistics: &str, charged: u64) -> u64 {
        let directory = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("memory.stat", format!("anon 10\nactive_anon 10\nfile 5\n{more_statistics}")),
            ("memory.current", charged.to_string()),
            ("memory.max", "max".to_owned()),
            ("hugetlb.2MB.current", "40".to_owned()),
            ("hugetlb.2MB.rsvd.current", "400".to_owned()),
            ("hugetlb.1GB.current", "0".to_owned()),
        ] {
            std::fs::write(directory.path().join(file), text).unwrap();
        }
        usage(&LiveHost::TOOL, &Mounts::unified(directory.path()).cgroup("/")).unwrap().pinned
    }

    #[test]
    fn huge_pages_are_pinned_wherever_they_are_charged() {
        assert_eq!(pinned("kernel 1\nhugetlb 40", 56), 40);
        // Linux 6.7 to 6.12, with the mount's option and without it.
        assert_eq!([pinned("kernel 1", 59), pinned("kernel 1", 16)], [40, 0]);
        assert_eq!(pinned("", 56), 0);
    }
}
