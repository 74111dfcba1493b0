//! One cgroup's upper limits and counters, at one moment.

use std::collections::BTreeMap;
use std::time::Instant;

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
    /// The percentage of the last ten seconds in which some process waited for it.
    pub cpu_pressure: Option<f64>,
    pub memory_pressure: Option<f64>,

    /// With the page cache.
    pub memory: Option<u64>,
    /// Without the inactive page cache, as the kubelet counts it.
    pub working_set: Option<u64>,
    /// On v2 it includes the cgroups below, even removed ones.
    pub oom_kills: Option<u64>,
    /// How often this cgroup's own memory limit, or its `memory.high`, was reached.
    pub own_ooms: Option<u64>,
    pub own_stalls: Option<u64>,

    pub pids: Option<u64>,
    pub most_pids: Option<u64>,
    /// The forks that this cgroup's own limit refused. Linux counts so from 6.11, on v2.
    pub forks_refused_by_it: Option<u64>,
    /// Otherwise: its processes' forks that any limit refused.
    pub forks_refused_to_it: Option<u64>,

    /// By the name of the limit's file.
    pub huge_pages: BTreeMap<String, HugePages>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct HugePages {
    pub used: u64,
    /// v1 counts a failure at the cgroup whose limit caused it, and v2 at the one that asked.
    pub failures: u64,
}

impl Reading {
    pub fn limit(&self, role: Role) -> Option<&Limit> {
        self.limits.iter().find(|limit| limit.role == role)
    }
}
