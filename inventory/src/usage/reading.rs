//! Reads one cgroup's upper limits and counters.

use cgward_guard::cgroup_files::{read_if_present, read_text};
use cgward_guard::ownership::main_path;
use cgward_host::Host;
use cgward_host::cgroup::{Cgroup, counter, huge_page_sizes};
use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Node;
use cgward_policy::table::Role;
use cgward_policy::usage::{HugePages, Reading};
use cgward_policy::value::Format;

/// A placeholder for each file that limits an amount, and that an ancestor's file can override.
pub fn limit_files(node: &Node) -> Vec<Limit> {
    let mut files = limit::affected_by_systemd(node);
    files.retain(|file| file.is_upper_limit() && file.file.format != Format::CpuList);
    files.extend(huge_page_sizes().iter().filter_map(|size| Limit::of_huge_pages(size, 0, node)));
    files
}

/// The limits in these files, and no counter.
pub fn limits(host: &dyn Host, cgroup: &Cgroup, files: &[Limit]) -> Reading {
    let mut reading = Reading::default();
    for file in files {
        match read_if_present(host, cgroup, file) {
            Ok(held) => reading.limits.extend(held),
            Err(error) => {
                let path = main_path(cgroup);
                reading.unreadable.push(format!("cannot read {} of {path}: {error}", file.name));
            }
        }
    }
    reading
}

pub fn add_all_counters(reading: &mut Reading, host: &dyn Host, cgroup: &Cgroup) {
    let counters = Counters { host, cgroup };
    reading.taken = Some(host.now());
    for add in [add_cpu, add_memory, add_pids, add_huge_pages] {
        add(reading, &counters);
    }
}

/// Only what says how much a quota throttles, and how full a limit on processes is.
pub fn add_few_counters(reading: &mut Reading, host: &dyn Host, cgroup: &Cgroup, needs: Needs) {
    let counters = Counters { host, cgroup };
    let has = |role| reading.limit(role).is_some_and(|limit| !limit.is_unlimited());
    let (has_quota, has_pids_limit) = (has(Role::CpuQuota), has(Role::PidsLimit));
    reading.taken = Some(host.now());
    if has_quota || needs.cpu_time {
        add_throttling(reading, &counters, needs.time_throttled_above);
    }
    reading.pids = has_pids_limit.then(|| counters.number("pids.current")).flatten();
}

/// What is needed of a cgroup besides the counters of its own limits.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub cpu_time: bool,
    pub time_throttled_above: bool,
}

fn add_throttling(reading: &mut Reading, counters: &Counters<'_>, by_ancestors_too: bool) {
    let stat = counters.text("cpu.stat");
    let throttled_time = |stat: &str| {
        counter(stat, "throttled_usec").or_else(|| Some(counter(stat, "throttled_time")? / 1000))
    };
    reading.cpu_time = match counters.cgroup.version() {
        V1 => counters.number("cpuacct.usage").map(|nanoseconds| nanoseconds / 1000),
        V2 => counter(&stat, "usage_usec"),
    };
    reading.periods = counter(&stat, "nr_periods");
    reading.throttled_periods = counter(&stat, "nr_throttled");
    reading.throttled_time = throttled_time(&stat);
    if by_ancestors_too {
        reading.throttled_time_in_all = throttled_time(&counters.text("cpu.stat.local"));
    }
}

fn add_cpu(reading: &mut Reading, counters: &Counters<'_>) {
    add_throttling(reading, counters, true);
    reading.cpu_pressure = counters.pressure("cpu.pressure");
}

fn add_memory(reading: &mut Reading, counters: &Counters<'_>) {
    let (usage, inactive, events) = match counters.cgroup.version() {
        V1 => ("memory.usage_in_bytes", "total_inactive_file", "memory.oom_control"),
        V2 => ("memory.current", "inactive_file", "memory.events"),
    };
    reading.memory = counters.number(usage);
    let inactive = counter(&counters.text("memory.stat"), inactive).unwrap_or(0);
    reading.working_set = reading.memory.map(|bytes| bytes.saturating_sub(inactive));
    reading.oom_kills = counter(&counters.text(events), "oom_kill");
    let own = counters.text("memory.events.local");
    (reading.own_ooms, reading.own_stalls) = (counter(&own, "oom"), counter(&own, "high"));
    reading.memory_pressure = counters.pressure("memory.pressure");
}

fn add_pids(reading: &mut Reading, counters: &Counters<'_>) {
    reading.pids = counters.number("pids.current");
    reading.most_pids = counters.number("pids.peak");
    reading.forks_refused_by_it = counter(&counters.text("pids.events.local"), "max");
    if reading.forks_refused_by_it.is_none() {
        reading.forks_refused_to_it = counter(&counters.text("pids.events"), "max");
    }
}

fn add_huge_pages(reading: &mut Reading, counters: &Counters<'_>) {
    for limit in &reading.limits {
        let Some(size) = limit.file.wildcard(&limit.name) else { continue };
        let number = |name: &str| counters.number(&format!("hugetlb.{size}.{name}")).unwrap_or(0);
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
        reading.huge_pages.insert(limit.name.clone(), pages);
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
