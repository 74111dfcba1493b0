//! Reads one cgroup's upper limits and counters.

use cgward_guard::cgroup_files::{read_if_present, read_text};
use cgward_guard::ownership::main_path;
use cgward_host::Host;
use cgward_host::cgroup::{Cgroup, counter, huge_page_sizes};
use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::cpu_list::CpuList;
use cgward_policy::limit::{self, Limit};
use cgward_policy::mount_options::{LOCAL_MEMORY_EVENTS, MountOptions};
use cgward_policy::node::Node;
use cgward_policy::protection;
use cgward_policy::table::Role;
use cgward_policy::usage::{HugePages, KillCounters, Reading};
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

pub fn add_usage(reading: &mut Reading, counters: &Counters<'_>, options: &MountOptions) {
    reading.taken = Some(counters.host.now());
    for add in [add_cpu, add_memory, add_pids] {
        add(reading, counters);
    }
    reading.details_mut().kills = counters.kills(options);
}

pub fn add_protections(reading: &mut Reading, counters: &Counters<'_>) {
    let setting = |file| Some((file, Format::Bytes.parse(counters.text(file).trim())?.number()?));
    reading.details_mut().protections = protection::FILES.into_iter().filter_map(setting).collect();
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
    let details = reading.details_mut();
    (details.cpu_pressure, details.cpu_wait) = counters.pressure("cpu").unzip();
    details.cpu_weight = counters.number(counters.by_version("cpu.shares", "cpu.weight"));
}

fn add_memory(reading: &mut Reading, counters: &Counters<'_>) {
    let (details, stat) = (reading.details_mut(), counters.text("memory.stat"));
    details.memory =
        counters.number(counters.by_version("memory.usage_in_bytes", "memory.current"));
    details.most_memory =
        counters.number(counters.by_version("memory.max_usage_in_bytes", "memory.peak"));
    let inactive = counter(&stat, counters.by_version("total_inactive_file", "inactive_file"));
    details.working_set = details.memory.map(|bytes| bytes.saturating_sub(inactive.unwrap_or(0)));
    stat.lines().for_each(|line| details.memory_use.add_line(line));
    // Before Linux 5.9, only files had refaults.
    details.file_refaults =
        counter(&stat, "workingset_refault_file").or(counter(&stat, "workingset_refault"));
    details.anon_refaults = counter(&stat, "workingset_refault_anon");
    let own = counters.text("memory.events.local");
    [details.own_reclaims, details.own_ooms, details.own_stalls] =
        ["max", "oom", "high"].map(|key| counter(&own, key));
    (details.memory_pressure, details.memory_wait) = counters.pressure("memory").unzip();
}

fn add_pids(reading: &mut Reading, counters: &Counters<'_>) {
    reading.pids = counters.number("pids.current");
}

/// What only the causes of `why` need, so that `tree` does not pay for it.
pub fn add_evidence(reading: &mut Reading, counters: &Counters<'_>) {
    add_huge_pages(reading, counters);
    let details = reading.details_mut();
    details.cpus = counters.cpus();
    details.swap = counters.number("memory.swap.current");
    if counters.cgroup.version() == V1 {
        details.swap = counter(&counters.text("memory.stat"), "total_swap");
        let failures = ["memory.failcnt", "memory.memsw.failcnt"].map(|name| counters.number(name));
        details.own_reclaims = failures.into_iter().flatten().reduce(u64::saturating_add);
    }
    details.io_wait = counters.pressure("io").map(|(_, total)| total);
    details.io_limits = super::io::limits(counters);
    details.most_pids = counters.number("pids.peak");
    details.forks_refused_by_it = counter(&counters.text("pids.events.local"), "max");
    if details.forks_refused_by_it.is_none() {
        details.forks_refused_to_it = counter(&counters.text("pids.events"), "max");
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
        reading.details.get_or_insert_default().huge_pages.insert(limit.name.clone(), pages);
    }
}

/// A cgroup's files. One that cannot be read counts as absent.
pub struct Counters<'a> {
    pub host: &'a dyn Host,
    pub cgroup: &'a Cgroup,
}

impl Counters<'_> {
    pub fn text(&self, name: &str) -> String {
        read_text(self.host, self.cgroup, name).unwrap_or_default()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.text(name).trim().parse().ok()
    }

    fn by_version<T>(&self, on_v1: T, on_v2: T) -> T {
        if self.cgroup.version() == V1 { on_v1 } else { on_v2 }
    }

    /// For how long some process has waited: the percentage of the last ten seconds, and the
    /// microseconds in all.
    pub fn pressure(&self, resource: &str) -> Option<(f64, u64)> {
        let text = self.text(&format!("{resource}.pressure"));
        let (recent, rest) = text.lines().next()?.strip_prefix("some avg10=")?.split_once(' ')?;
        Some((recent.parse().ok()?, rest.split_once("total=")?.1.parse().ok()?))
    }

    pub fn kills(&self, options: &MountOptions) -> Option<KillCounters> {
        let events = self.text(self.by_version("memory.oom_control", "memory.events"));
        let [processes, groups, ooms] =
            ["oom_kill", "oom_group_kill", "oom"].map(|key| counter(&events, key));
        // With this option the file leaves out the cgroups below, as that of v1 does.
        let ooms = ooms.filter(|_| !options.has(LOCAL_MEMORY_EVENTS));
        Some(KillCounters { processes: processes?, groups, ooms })
    }

    pub fn cpus(&self) -> Option<CpuList> {
        let text = self.text(self.by_version("cpuset.effective_cpus", "cpuset.cpus.effective"));
        CpuList::parse(text.trim()).filter(|cpus| !cpus.is_empty())
    }
}
