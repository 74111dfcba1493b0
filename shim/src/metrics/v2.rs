//! Metrics on cgroup v2.

use containerd_shim_protos::cgroups_v2::metrics::{
    CPUStat, HugeTlbStat, IOEntry, IOStat, MemoryEvents, MemoryStat, Metrics, PSIData, PSIStats,
    PidsStat, RdmaEntry, RdmaStat,
};

use super::{Files, device, from_rows, number, rows, setting};

pub fn read(files: &Files) -> Metrics {
    // Every cgroup has this file, so without it the cgroup is gone. Otherwise clients expect the
    // pids, memory and I/O sections to be present, even if they are empty.
    let Some(cpu) = files.text("cpu.stat") else { return Metrics::default() };
    let mut cpu = from_rows!(CPUStat, &cpu, {
        usage_usec, user_usec, system_usec, nr_periods, nr_throttled, throttled_usec, nr_bursts,
        burst_usec,
    });
    cpu.psi = pressure(files, "cpu.pressure").into();
    let events = files.text("memory.events").map(
        |text| from_rows!(MemoryEvents, &text, { low, high, max, oom, oom_kill, oom_group_kill }),
    );
    let pids = PidsStat {
        current: files.number("pids.current").unwrap_or(0),
        limit: files.number("pids.max").unwrap_or(0),
        ..PidsStat::default()
    };
    Metrics {
        pids: Some(pids).into(),
        cpu: Some(cpu).into(),
        memory: Some(memory(files)).into(),
        memory_events: events.into(),
        io: Some(io(files)).into(),
        rdma: Some(rdma(files)).into(),
        hugetlb: files.huge_page_sizes.iter().filter_map(|size| hugetlb(files, size)).collect(),
        ..Metrics::default()
    }
}

fn memory(files: &Files) -> MemoryStat {
    let text = files.text("memory.stat").unwrap_or_default();
    let counters = from_rows!(MemoryStat, &text, {
        anon, file, kernel_stack, slab, sock, shmem, file_mapped, file_dirty, file_writeback,
        anon_thp, inactive_anon, active_anon, inactive_file, active_file, unevictable,
        slab_reclaimable, slab_unreclaimable, pgfault, pgmajfault, workingset_refault,
        workingset_activate, workingset_nodereclaim, pgrefill, pgscan, pgsteal, pgactivate,
        pgdeactivate, pglazyfree, pglazyfreed, thp_fault_alloc, thp_collapse_alloc,
    });
    let number = |name| files.number(name).unwrap_or(0);
    MemoryStat {
        usage: number("memory.current"),
        usage_limit: number("memory.max"),
        max_usage: number("memory.peak"),
        swap_usage: number("memory.swap.current"),
        swap_limit: number("memory.swap.max"),
        swap_max_usage: number("memory.swap.peak"),
        psi: pressure(files, "memory.pressure").into(),
        ..counters
    }
}

fn io(files: &Files) -> IOStat {
    let text = files.text("io.stat").unwrap_or_default();
    let entries = text.lines().filter_map(|line| {
        let (major, minor) = device(line.split(' ').next()?)?;
        let [rbytes, wbytes, rios, wios] =
            ["rbytes", "wbytes", "rios", "wios"].map(|key| number(setting(line, key)));
        Some(IOEntry { major, minor, rbytes, wbytes, rios, wios, ..IOEntry::default() })
    });
    IOStat {
        usage: entries.collect(),
        psi: pressure(files, "io.pressure").into(),
        ..IOStat::default()
    }
}

fn pressure(files: &Files, name: &str) -> Option<PSIStats> {
    let text = files.text(name)?;
    let data = |kind| {
        let line = text.lines().find(|line| line.starts_with(kind))?;
        let [avg10, avg60, avg300] =
            ["avg10", "avg60", "avg300"].map(|key| setting(line, key).parse().unwrap_or(0.0));
        let total = number(setting(line, "total"));
        Some(PSIData { avg10, avg60, avg300, total, ..PSIData::default() })
    };
    Some(PSIStats { some: data("some").into(), full: data("full").into(), ..PSIStats::default() })
}

fn hugetlb(files: &Files, size: &str) -> Option<HugeTlbStat> {
    let current = files.number(&format!("hugetlb.{size}.current"))?;
    let events = files.text(&format!("hugetlb.{size}.events")).unwrap_or_default();
    Some(HugeTlbStat {
        current,
        max: files.number(&format!("hugetlb.{size}.max")).unwrap_or(0),
        failcnt: rows(&events).find(|row| row.0 == "max").map_or(0, |row| row.1),
        pagesize: size.into(),
        ..HugeTlbStat::default()
    })
}

fn rdma(files: &Files) -> RdmaStat {
    let entry = |(device, hca_handles, hca_objects)| RdmaEntry {
        device,
        hca_handles,
        hca_objects,
        ..RdmaEntry::default()
    };
    let [current, limit] = files.rdma().map(|rows| rows.into_iter().map(entry).collect());
    RdmaStat { current, limit, ..RdmaStat::default() }
}

#[cfg(test)]
mod tests {
    use super::super::with_files;
    use super::*;

    #[test]
    fn each_kind_of_file_reaches_its_fields() {
        let contents = [
            ("cpu.stat", "usage_usec 7\nfuture 1\nnr_throttled 2\n"),
            ("memory.stat", "anon 4096\nanon_thp 1\n"),
            ("memory.max", "max\n"),
            ("memory.events", "oom 1\noom_kill 3\n"),
            ("io.stat", "8:16 rbytes=1 wbytes=2 rios=3 wios=4 dbytes=5\n"),
            ("io.pressure", "some avg10=1.50 avg60=0.00 avg300=0.25 total=9\n"),
            ("hugetlb.2MB.current", "2097152\n"),
            ("hugetlb.2MB.events", "max 5\n"),
            ("rdma.current", "mlx4_0 hca_handle=0 hca_object=0\n"),
            ("rdma.max", "mlx4_0 hca_handle=2 hca_object=max\n"),
        ];
        let metrics = with_files(&contents, read);
        assert_eq!((metrics.cpu.usage_usec, metrics.cpu.nr_throttled), (7, 2));
        assert_eq!((metrics.memory.anon, metrics.memory.usage_limit), (4096, u64::MAX));
        assert_eq!(metrics.memory_events.oom_kill, 3);
        let disk = &metrics.io.usage[0];
        assert_eq!((disk.major, disk.minor, disk.wbytes, disk.wios), (8, 16, 2, 4));
        assert_eq!((metrics.io.psi.some.avg10, metrics.io.psi.some.total), (1.5, 9));
        let [pages] = &metrics.hugetlb[..] else { panic!("{:?}", metrics.hugetlb) };
        assert_eq!((pages.pagesize.as_str(), pages.current, pages.failcnt), ("2MB", 2 << 20, 5));
        let rdma = &metrics.rdma.limit[0];
        assert_eq!((rdma.hca_handles, rdma.hca_objects), (2, u32::MAX));
    }

    #[test]
    fn a_removed_cgroup_has_no_metrics() {
        assert_eq!(with_files(&[], read), Metrics::default());
    }
}
