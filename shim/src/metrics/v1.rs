//! Metrics on cgroup v1.

use containerd_shim_protos::cgroups::metrics::{
    BlkIOEntry, BlkIOStat, CPUStat, CPUUsage, HugetlbStat, MemoryEntry, MemoryOomControl,
    MemoryStat, Metrics, PidsStat, RdmaEntry, RdmaStat, Throttle,
};

use super::{Files, device, from_rows, number};

/// `cpuacct.stat` counts in hundredths of a second.
const NANOSECONDS_PER_TICK: u64 = 10_000_000;

/// `disks` gives the text of `/proc/diskstats`, which names the block devices.
pub fn read(files: &Files, disks: &dyn Fn() -> String) -> Metrics {
    let oom_control = files
        .text("memory.oom_control")
        .map(|text| from_rows!(MemoryOomControl, &text, { oom_kill_disable, under_oom, oom_kill }));
    let pids = files.number("pids.current").map(|current| PidsStat {
        current,
        // In the v1 message, zero means "no limit".
        limit: files.number("pids.max").filter(|&limit| limit != u64::MAX).unwrap_or(0),
        ..PidsStat::default()
    });
    Metrics {
        pids: pids.into(),
        cpu: cpu(files).into(),
        memory: memory(files).into(),
        memory_oom_control: oom_control.into(),
        blkio: block_io(files, disks).into(),
        rdma: rdma(files).into(),
        hugetlb: files.huge_page_sizes.iter().filter_map(|size| hugetlb(files, size)).collect(),
        ..Metrics::default()
    }
}

fn cpu(files: &Files) -> Option<CPUStat> {
    let total = files.number("cpuacct.usage")?;
    let text = |name| files.text(name).unwrap_or_default();
    let ticks = from_rows!(CPUUsage, &text("cpuacct.stat"), { user, kernel = "system" });
    let usage = CPUUsage {
        total,
        user: ticks.user.saturating_mul(NANOSECONDS_PER_TICK),
        kernel: ticks.kernel.saturating_mul(NANOSECONDS_PER_TICK),
        per_cpu: text("cpuacct.usage_percpu").split_whitespace().map(number).collect(),
        ..CPUUsage::default()
    };
    let throttling = from_rows!(Throttle, &text("cpu.stat"), {
        periods = "nr_periods", throttled_periods = "nr_throttled", throttled_time,
    });
    Some(CPUStat {
        usage: Some(usage).into(),
        throttling: Some(throttling).into(),
        ..CPUStat::default()
    })
}

fn memory(files: &Files) -> Option<MemoryStat> {
    let counters = from_rows!(MemoryStat, &files.text("memory.stat")?, {
        cache, rss, rss_huge, mapped_file, dirty, writeback,
        pg_pg_in = "pgpgin", pg_pg_out = "pgpgout", pg_fault = "pgfault", pg_maj_fault = "pgmajfault",
        inactive_anon, active_anon, inactive_file, active_file, unevictable,
        hierarchical_memory_limit, hierarchical_swap_limit = "hierarchical_memsw_limit",
        total_cache, total_rss, total_rss_huge, total_mapped_file, total_dirty, total_writeback,
        total_pg_pg_in = "total_pgpgin", total_pg_pg_out = "total_pgpgout",
        total_pg_fault = "total_pgfault", total_pg_maj_fault = "total_pgmajfault",
        total_inactive_anon, total_active_anon, total_inactive_file, total_active_file,
        total_unevictable,
    });
    let entry = |prefix| Some(counter(files, prefix).unwrap_or_default()).into();
    Some(MemoryStat {
        usage: entry("memory"),
        swap: entry("memory.memsw"),
        kernel: entry("memory.kmem"),
        kernel_tcp: entry("memory.kmem.tcp"),
        ..counters
    })
}

/// The four files that the kernel keeps for each kind of memory.
fn counter(files: &Files, prefix: &str) -> Option<MemoryEntry> {
    let number = |name| files.number(&format!("{prefix}.{name}"));
    Some(MemoryEntry {
        usage: number("usage_in_bytes")?,
        max: number("max_usage_in_bytes").unwrap_or(0),
        limit: number("limit_in_bytes").unwrap_or(0),
        failcnt: number("failcnt").unwrap_or(0),
        ..MemoryEntry::default()
    })
}

fn hugetlb(files: &Files, size: &str) -> Option<HugetlbStat> {
    let MemoryEntry { usage, max, failcnt, .. } = counter(files, &format!("hugetlb.{size}"))?;
    Some(HugetlbStat { usage, max, failcnt, pagesize: size.into(), ..HugetlbStat::default() })
}

fn block_io(files: &Files, disks: &dyn Fn() -> String) -> Option<BlkIOStat> {
    let disks = std::cell::LazyCell::new(disks);
    let entries = |name: &str| {
        let text = files.text(&format!("blkio.{name}"))?;
        Some(text.lines().filter_map(|line| block_entry(line, || &disks)).collect::<Vec<_>>())
    };
    // Only the CFQ scheduler keeps all of these counters. The `throttle` ones exist under any.
    let Some(serviced) = entries("io_serviced_recursive").filter(|found| !found.is_empty()) else {
        return Some(BlkIOStat {
            io_serviced_recursive: entries("throttle.io_serviced")?,
            io_service_bytes_recursive: entries("throttle.io_service_bytes").unwrap_or_default(),
            ..BlkIOStat::default()
        });
    };
    let recursive = |name| entries(&format!("{name}_recursive")).unwrap_or_default();
    Some(BlkIOStat {
        io_serviced_recursive: serviced,
        io_service_bytes_recursive: recursive("io_service_bytes"),
        io_queued_recursive: recursive("io_queued"),
        io_service_time_recursive: recursive("io_service_time"),
        io_wait_time_recursive: recursive("io_wait_time"),
        io_merged_recursive: recursive("io_merged"),
        io_time_recursive: recursive("time"),
        sectors_recursive: recursive("sectors"),
        ..BlkIOStat::default()
    })
}

/// Reads `major:minor [operation] value`.
fn block_entry<'a>(line: &str, disks: impl Fn() -> &'a str) -> Option<BlkIOEntry> {
    let mut words = line.split(' ');
    let (major, minor) = device(words.next()?)?;
    let value = number(words.next_back()?);
    let name = disks().lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let numbers = (number(words.next()?), number(words.next()?));
        words.next().filter(|_| numbers == (major, minor))
    });
    Some(BlkIOEntry {
        op: words.next().unwrap_or_default().into(),
        device: name.map(|name| format!("/dev/{name}")).unwrap_or_default(),
        major,
        minor,
        value,
        ..BlkIOEntry::default()
    })
}

fn rdma(files: &Files) -> Option<RdmaStat> {
    let entry = |(device, hca_handles, hca_objects)| RdmaEntry {
        device,
        hca_handles,
        hca_objects,
        ..RdmaEntry::default()
    };
    let [current, limit]: [Vec<_>; 2] =
        files.rdma().map(|rows| rows.into_iter().map(entry).collect());
    files.text("rdma.current").map(|_| RdmaStat { current, limit, ..RdmaStat::default() })
}

#[cfg(test)]
mod tests {
    use super::super::with_files;
    use super::*;

    fn metrics(contents: &[(&str, &str)]) -> Metrics {
        with_files(contents, |files| read(files, &|| " 254  0 vda 1 2\n 254  1 vda1 3 4\n".into()))
    }

    #[test]
    fn each_kind_of_file_reaches_its_fields() {
        let metrics = metrics(&[
            ("cpuacct.usage", "900\n"),
            ("cpuacct.stat", "user 2\nsystem 3\n"),
            ("cpuacct.usage_percpu", "400 500 \n"),
            ("cpu.stat", "nr_periods 6\nnr_throttled 1\n"),
            ("memory.stat", "rss 1\ntotal_pgfault 8\n"),
            ("memory.memsw.usage_in_bytes", "12\n"),
            ("pids.current", "2\n"),
            ("pids.max", "max\n"),
            ("blkio.throttle.io_serviced", "254:1 Read 5\nTotal 5\n"),
            ("hugetlb.1GB.usage_in_bytes", "0\n"),
        ]);
        let usage = &metrics.cpu.usage;
        assert_eq!(
            (usage.total, usage.kernel, &usage.per_cpu[..]),
            (900, 30_000_000, &[400, 500][..])
        );
        assert_eq!(metrics.cpu.throttling.periods, 6);
        assert_eq!((metrics.memory.total_pg_fault, metrics.memory.swap.usage), (8, 12));
        assert_eq!((metrics.pids.current, metrics.pids.limit), (2, 0));
        let [entry] = &metrics.blkio.io_serviced_recursive[..] else {
            panic!("{:?}", metrics.blkio)
        };
        assert_eq!(
            (entry.device.as_str(), entry.op.as_str(), entry.value),
            ("/dev/vda1", "Read", 5)
        );
        assert_eq!(metrics.hugetlb[0].pagesize, "1GB");
    }

    #[test]
    fn a_removed_cgroup_has_no_metrics() {
        assert_eq!(metrics(&[]), Metrics::default());
    }
}
