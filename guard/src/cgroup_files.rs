//! Reads and writes a cgroup's limits.

use std::io::{self, ErrorKind};
use std::path::Path;

use cgward_host::Host;
use cgward_host::cgroup::{Cgroup, counter};
use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::bandwidth::Bandwidth;
use cgward_policy::devices::{Grant, parse_list};
use cgward_policy::limit::Limit;
use cgward_policy::rules::memory_shrink::Usage;
use cgward_policy::table::{self, Role, V1_PERIOD, V1_QUOTA};
use cgward_policy::value::{Format, MAX, Value};

pub fn read_text(host: &dyn Host, cgroup: &Cgroup, name: &str) -> io::Result<String> {
    host.read_kernel_file(&cgroup.file(name)?)
}

/// An error names the file and the value.
pub fn write_text(host: &dyn Host, cgroup: &Cgroup, name: &str, text: &str) -> io::Result<()> {
    let path = cgroup.file(name)?;
    host.write_cgroup_file(&path, text).map_err(|error| {
        io::Error::new(error.kind(), format!("writing {text:?} to {}: {error}", path.display()))
    })
}

/// The limit's file, with what it holds in this cgroup.
pub fn read(host: &dyn Host, cgroup: &Cgroup, file: &Limit) -> io::Result<Limit> {
    Ok(file.with(match file.name.as_str() {
        V1_QUOTA => read_v1_pair(host, cgroup)?,
        name => parse(file.file.format, name, &read_text(host, cgroup, name)?)?,
    }))
}

/// As [`read`], where a file that does not exist is no error.
pub fn read_if_present(
    host: &dyn Host,
    cgroup: &Cgroup,
    file: &Limit,
) -> io::Result<Option<Limit>> {
    match read(host, cgroup, file) {
        Err(error) if is_gone(&error) => Ok(None),
        read => read.map(Some),
    }
}

/// A cgroup that is removed while one of its files is open gives `ENODEV`.
pub fn is_gone(error: &io::Error) -> bool {
    const ENODEV: i32 = 19;
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(ENODEV)
}

/// The quota of a v1 cgroup, if it has one that can be read.
pub fn v1_quota(host: &dyn Host, cgroup: &Cgroup) -> Option<Bandwidth> {
    read_v1_pair(host, cgroup).ok()?.bandwidth().filter(|pair| pair.is_limited())
}

fn read_v1_pair(host: &dyn Host, cgroup: &Cgroup) -> io::Result<Value> {
    let (quota, period) = (read_text(host, cgroup, V1_QUOTA)?, read_text(host, cgroup, V1_PERIOD)?);
    parse(Format::Bandwidth, V1_QUOTA, &format!("{quota} {period}"))
}

fn parse(format: Format, file: &str, text: &str) -> io::Result<Value> {
    format.parse(text).ok_or_else(|| {
        io::Error::new(ErrorKind::InvalidData, format!("{file} holds {:?}", text.trim()))
    })
}

/// Writes each limit that its file does not hold, reads it back, and returns those that failed.
///
/// The kernel checks some files against others, such as memory against swap, and on v1 a quota
/// against those above and below. So failures are tried again as long as another write succeeds.
pub fn write_all<'a>(
    host: &dyn Host,
    writes: impl IntoIterator<Item = (&'a Cgroup, &'a Limit)>,
) -> Vec<(&'a Limit, io::Error)> {
    let mut pending: Vec<_> = writes.into_iter().collect();
    loop {
        let attempt = |&(cgroup, limit): &(&'a Cgroup, &'a Limit)| {
            Some((cgroup, limit, write_and_check(host, cgroup, limit).err()?))
        };
        let failed: Vec<_> = pending.iter().filter_map(attempt).collect();
        if failed.len() == pending.len() {
            return failed.into_iter().map(|(_, limit, error)| (limit, error)).collect();
        }
        pending = failed.into_iter().map(|(cgroup, limit, _)| (cgroup, limit)).collect();
    }
}

fn write_and_check(host: &dyn Host, cgroup: &Cgroup, limit: &Limit) -> io::Result<()> {
    let mut held = read(host, cgroup, limit)?;
    if held.value.includes(&limit.value) {
        return Ok(());
    }
    // The twin comes first: if its write fails, the wrong value in the file itself still shows that.
    if let Some(twin) = limit.twin()
        && let Some(old) = read_if_present(host, cgroup, &twin)?
        && old.value != Value::Number(MAX)
    {
        write(host, cgroup, &twin, &old)?;
    }
    // systemd may undo the first write, so it takes a second to show that the kernel ignores them.
    for _ in 0..2 {
        let written = write(host, cgroup, limit, &held)?;
        held = read(host, cgroup, limit)?;
        if written.is_met_by(&held.value) {
            return Ok(());
        }
    }
    // Some kernels keep a retired file, such as v1's soft limit, only to accept writes.
    Err(io::Error::other(format!("the kernel ignores a write to {}", limit.name)))
}

/// Returns what was written.
fn write(host: &dyn Host, cgroup: &Cgroup, limit: &Limit, held: &Limit) -> io::Result<Limit> {
    let write = |limit: &Limit, current| {
        let mut writes = limit.writes(current).into_iter();
        writes.try_for_each(|(file, text)| write_text(host, cgroup, file, &text))
    };
    let Err(error) = write(limit, Some(&held.value)) else { return Ok(limit.clone()) };
    match (&limit.value, cgroup.parent()) {
        // A failure halfway through a change of period would leave the quota lifted.
        (Value::Bandwidth(_), _) if limit.writes(Some(&held.value)).len() > 1 => {
            write(held, None).and(Err(error))
        }
        // Older kernels cannot empty the list of a cgroup in use. The parent's list means the same.
        (Value::Cpus(list), Some(parent)) if list.is_empty() => {
            let text = read_text(host, &parent, &format!("{}.effective", limit.name))?;
            let inherited = limit.with(parse(Format::CpuList, &limit.name, &text)?);
            write(&inherited, None).map(|()| inherited)
        }
        _ => Err(error),
    }
}

/// The devices that the cgroup can use, whatever granted them: the spec, the runtime or a hook.
pub fn usable_devices(host: &dyn Host, cgroup: &Cgroup) -> io::Result<Vec<Grant>> {
    match (cgroup.dir("devices"), cgroup.version()) {
        (None, _) => Ok(Grant::everything()),
        (Some(_), V1) => Ok(parse_list(&read_text(host, cgroup, "devices.list")?)),
        (Some(directory), V2) => host.filtered_devices(&directory),
    }
}

pub fn memory_usage(host: &dyn Host, cgroup: &Cgroup) -> io::Result<Usage> {
    let version = cgroup.version();
    let stat = read_text(host, cgroup, "memory.stat")?;
    let prefix = if version == V1 { "total_" } else { "" };
    let sum = |keys: &[&str]| {
        keys.iter().filter_map(|key| counter(&stat, &format!("{prefix}{key}"))).sum()
    };
    let size = |file| {
        io::Result::Ok(
            parse(Format::Bytes, file, &read_text(host, cgroup, file)?)?.number().unwrap_or(MAX),
        )
    };
    let file_of = |role| {
        let mut files = table::files(version);
        files.find(|(_, resource)| resource.role == role).map_or("", |(file, _)| file.name)
    };
    let meminfo = host.read_kernel_file(Path::new("/proc/meminfo"))?;
    let free_swap = counter(&meminfo, "SwapFree:").unwrap_or(0);
    Ok(Usage {
        limit: size(file_of(Role::MemoryLimit))?,
        // The reclaim lists count tmpfs as anonymous memory, and lazily freed memory as cache.
        swappable: sum(&["active_anon", "inactive_anon"]),
        pinned: sum(&["unevictable", "kernel_stack", "pagetables", "slab_unreclaimable"]),
        swapped: if version == V1 {
            sum(&["swap"])
        } else {
            size("memory.swap.current").unwrap_or(0)
        },
        swap_limit: size(file_of(Role::SwapLimit)).unwrap_or(MAX),
        node_free_swap: free_swap.saturating_mul(1024),
    })
}
