//! One cgroup's upper limits and counters, at one moment.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Instant;

use super::KillCounters;
use crate::cpu_list::CpuList;
use crate::limit::Limit;
use crate::table::Role;

/// A counter is `None` where the kernel, the cgroup version or the cgroup's controllers lack it.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub taken: Option<Instant>,
    pub limits: Vec<Limit>,
    /// What went wrong with each limit that exists and could not be read.
    pub unreadable: Vec<String>,

    /// In microseconds, as the other times are.
    pub cpu_time: Option<u64>,
    /// These three count only what the cgroup's own quota did.
    pub periods: Option<u64>,
    pub throttled_periods: Option<u64>,
    pub throttled_time: Option<u64>,
    /// By any quota, its ancestors' too. Linux has this from 6.6.
    pub throttled_time_in_all: Option<u64>,

    pub pids: Option<u64>,
    /// Boxed, since the agent keeps two readings of every cgroup and needs none of these.
    pub details: Option<Box<Details>>,
}

#[derive(Clone, Debug, Default)]
pub struct Details {
    /// The percentage of the last ten seconds in which some process waited for it.
    pub cpu_pressure: Option<f64>,
    pub memory_pressure: Option<f64>,
    /// For how long some process has waited for it.
    pub cpu_wait: Option<u64>,
    pub memory_wait: Option<u64>,
    pub io_wait: Option<u64>,

    /// `cpu.weight`, or `cpu.shares` on v1.
    pub cpu_weight: Option<u64>,
    /// The CPUs that it may run on.
    pub cpus: Option<CpuList>,

    /// With the page cache.
    pub memory: Option<u64>,
    pub most_memory: Option<u64>,
    /// Without the inactive page cache, as the kubelet counts it.
    pub working_set: Option<u64>,
    pub memory_use: MemoryUse,
    pub swap: Option<u64>,
    /// By the name of the file, such as `memory.min`. Only `tree` reads them.
    pub protections: BTreeMap<&'static str, u64>,
    /// The pages that were pushed out and then needed again.
    pub file_refaults: Option<u64>,
    pub anon_refaults: Option<u64>,
    pub kills: Option<KillCounters>,
    /// How often this cgroup's own memory limit was reached, and how often reclaim did not help then.
    pub own_reclaims: Option<u64>,
    pub own_ooms: Option<u64>,
    /// How often its own `memory.high` was reached.
    pub own_stalls: Option<u64>,

    pub most_pids: Option<u64>,
    /// The forks that this cgroup's own limit refused. Linux counts so from 6.11, on v2.
    pub forks_refused_by_it: Option<u64>,
    /// Otherwise: its processes' forks that any limit refused.
    pub forks_refused_to_it: Option<u64>,

    /// By the name of the limit's file.
    pub huge_pages: BTreeMap<String, HugePages>,
    pub io_limits: Vec<IoLimit>,
    /// Of the process that has the least room left.
    pub open_files: Option<OpenFiles>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct HugePages {
    pub used: u64,
    /// v1 counts a failure at the cgroup whose limit caused it, and v2 at the one that asked.
    pub failures: u64,
}

/// One limit on one device, and the counter that it limits.
#[derive(Clone, Debug)]
pub struct IoLimit {
    pub file: &'static str,
    /// `MAJOR:MINOR`.
    pub device: String,
    /// As in `io.max`: `rbps`, `wbps`, `riops` or `wiops`.
    pub key: &'static str,
    pub per_second: u64,
    pub done: u64,
}

#[derive(Clone, Debug)]
pub struct OpenFiles {
    pub pid: i32,
    pub process: String,
    pub open: u64,
    pub soft_limit: u64,
    pub hard_limit: u64,
}

/// What a cgroup's memory holds, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUse {
    pub heap: u64,
    /// The page cache, with `tmpfs`.
    pub files: u64,
    /// The kernel does not tell it from shared memory.
    pub tmpfs: u64,
    pub kernel: u64,
    pub sockets: u64,
    pub huge_pages: u64,
}

impl MemoryUse {
    /// Takes a line of `memory.stat`, of either version. The kernel's report of a kill has them too.
    pub fn add_line(&mut self, line: &str) {
        let Some((key, bytes)) = line.split_once(' ') else { return };
        // Where several keys apply, the largest includes the others.
        let figure = match key.trim_start_matches("total_") {
            "anon" | "rss" => &mut self.heap,
            "file" | "cache" => &mut self.files,
            "shmem" => &mut self.tmpfs,
            "kernel" | "slab" => &mut self.kernel,
            "sock" => &mut self.sockets,
            "hugetlb" => &mut self.huge_pages,
            _ => return,
        };
        *figure = bytes.parse().unwrap_or(0).max(*figure);
    }
}

impl Reading {
    pub fn limit(&self, role: Role) -> Option<&Limit> {
        self.limits.iter().find(|limit| limit.role == role)
    }

    pub fn details(&self) -> &Details {
        static NONE: LazyLock<Details> = LazyLock::new(Details::default);
        self.details.as_deref().unwrap_or(&NONE)
    }

    pub fn details_mut(&mut self) -> &mut Details {
        self.details.get_or_insert_default()
    }
}
