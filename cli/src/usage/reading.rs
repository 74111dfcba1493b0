//! One cgroup's upper limits and counters, at one moment.

use std::collections::BTreeMap;
use std::time::Instant;

use cgward_guard::cgroup_files::{read_if_present, read_text};
use cgward_guard::ownership::main_path;
use cgward_host::Host;
use cgward_host::cgroup::{Cgroup, counter, huge_page_sizes};
use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Node;
use cgward_policy::table::Role;
use cgward_policy::value::Format;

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

/// A placeholder for each file that limits an amount, and that an ancestor's file can override.
pub fn limit_files(node: &Node) -> Vec<Limit> {
    let mut files = limit::affected_by_systemd(node);
    files.retain(|file| file.is_upper_limit() && file.file.format != Format::CpuList);
    files.extend(huge_page_sizes().iter().filter_map(|size| Limit::of_huge_pages(size, 0, node)));
    files
}

impl Reading {
    pub fn take(host: &dyn Host, cgroup: &Cgroup, files: &[Limit]) -> Self {
        let mut reading = Self { taken: Some(host.now()), ..Self::default() };
        for file in files {
            match read_if_present(host, cgroup, file) {
                Ok(held) => reading.limits.extend(held),
                Err(error) => {
                    let path = main_path(cgroup);
                    reading
                        .unreadable
                        .push(format!("cannot read {} of {path}: {error}", file.name));
                }
            }
        }
        let counters = Counters { host, cgroup };
        reading.add_cpu(&counters);
        reading.add_memory(&counters);
        reading.add_pids(&counters);
        reading.add_huge_pages(&counters);
        reading
    }

    pub fn limit(&self, role: Role) -> Option<&Limit> {
        self.limits.iter().find(|limit| limit.role == role)
    }

    fn add_cpu(&mut self, counters: &Counters<'_>) {
        let stat = counters.text("cpu.stat");
        let throttled_time = |stat: &str| {
            counter(stat, "throttled_usec")
                .or_else(|| Some(counter(stat, "throttled_time")? / 1000))
        };
        self.cpu_time = match counters.cgroup.version() {
            V1 => counters.number("cpuacct.usage").map(|nanoseconds| nanoseconds / 1000),
            V2 => counter(&stat, "usage_usec"),
        };
        self.periods = counter(&stat, "nr_periods");
        self.throttled_periods = counter(&stat, "nr_throttled");
        self.throttled_time = throttled_time(&stat);
        self.throttled_time_in_all = throttled_time(&counters.text("cpu.stat.local"));
        self.cpu_pressure = counters.pressure("cpu.pressure");
    }

    fn add_memory(&mut self, counters: &Counters<'_>) {
        let (usage, inactive, events) = match counters.cgroup.version() {
            V1 => ("memory.usage_in_bytes", "total_inactive_file", "memory.oom_control"),
            V2 => ("memory.current", "inactive_file", "memory.events"),
        };
        self.memory = counters.number(usage);
        let inactive = counter(&counters.text("memory.stat"), inactive).unwrap_or(0);
        self.working_set = self.memory.map(|bytes| bytes.saturating_sub(inactive));
        self.oom_kills = counter(&counters.text(events), "oom_kill");
        let own = counters.text("memory.events.local");
        (self.own_ooms, self.own_stalls) = (counter(&own, "oom"), counter(&own, "high"));
        self.memory_pressure = counters.pressure("memory.pressure");
    }

    fn add_pids(&mut self, counters: &Counters<'_>) {
        self.pids = counters.number("pids.current");
        self.most_pids = counters.number("pids.peak");
        self.forks_refused_by_it = counter(&counters.text("pids.events.local"), "max");
        if self.forks_refused_by_it.is_none() {
            self.forks_refused_to_it = counter(&counters.text("pids.events"), "max");
        }
    }

    fn add_huge_pages(&mut self, counters: &Counters<'_>) {
        for limit in &self.limits {
            let Some(size) = limit.file.wildcard(&limit.name) else { continue };
            let number =
                |name: &str| counters.number(&format!("hugetlb.{size}.{name}")).unwrap_or(0);
            let pages = match counters.cgroup.version() {
                V1 => HugePages {
                    used: number("usage_in_bytes").max(number("rsvd.usage_in_bytes")),
                    failures: number("failcnt").saturating_add(number("rsvd.failcnt")),
                },
                V2 => HugePages {
                    used: number("current").max(number("rsvd.current")),
                    failures: counter(&counters.text(&format!("hugetlb.{size}.events")), "max")
                        .unwrap_or(0),
                },
            };
            self.huge_pages.insert(limit.name.clone(), pages);
        }
    }
}

struct Counters<'a> {
    host: &'a dyn Host,
    cgroup: &'a Cgroup,
}

impl Counters<'_> {
    fn text(&self, name: &str) -> String {
        read_text(self.host, self.cgroup, name).unwrap_or_default()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.text(name).trim().parse().ok()
    }

    fn pressure(&self, name: &str) -> Option<f64> {
        self.text(name).strip_prefix("some avg10=")?.split(' ').next()?.parse().ok()
    }
}
