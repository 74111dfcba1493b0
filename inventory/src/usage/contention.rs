//! Who uses the node's CPUs. It reads every cgroup, so it is for when a container waits for one.

use std::collections::BTreeMap;
use std::time::Duration;

use cgward_host::cgroup::counter;
use cgward_policy::causes::starvation::{Contention, CpuUser};

use super::{Counters, unnamed};
use crate::{Inventory, Sources};

const SAMPLE: Duration = Duration::from_millis(500);

pub async fn observe(inventory: &Inventory) -> Option<Contention> {
    let sources = &*inventory.sources;
    let (host, mounts, workloads) =
        (sources.host, sources.host.mounts().ok()?, unnamed::workloads(sources));
    let used = |path: &str| {
        Some((counter(&sources.cgroup_file(path, "cpu.stat")?, "usage_usec")?, host.now()))
    };
    let before: Vec<_> = workloads.iter().map(|it| used(it.cgroup.as_ref()?)).collect();
    let ticks_before = ticks(sources);
    host.sleep_until(host.now() + SAMPLE).await;
    let busy = |(cpu, (idle, all)): (usize, (u64, u64))| {
        let (idle_before, all_before) = ticks_before.get(&cpu)?;
        let idle =
            (100 * idle.checked_sub(*idle_before)?).checked_div(all.checked_sub(*all_before)?)?;
        Some((cpu, 100u64.saturating_sub(idle)))
    };
    let cpus = ticks(sources).into_iter().filter_map(busy).collect();
    let members = inventory
        .pods
        .iter()
        .flat_map(|pod| pod.members().map(move |it| (it.id.as_str(), (pod, it))));
    let members: BTreeMap<_, _> = members.collect();
    let users = workloads.into_iter().zip(before).filter_map(|(workload, before)| {
        let (cgroup, (earlier, then)) = (workload.cgroup?, before?);
        let (latest, now) = used(&cgroup)?;
        let millicores =
            latest.checked_sub(earlier)?.checked_div((now - then).as_millis().try_into().ok()?)?;
        let named = members.get(workload.id.as_str()).map(|(pod, it)| pod.subject_of(&it.name));
        let cpus = || Counters { host, cgroup: &mounts.cgroup(&cgroup) }.cpus();
        let (name, cpus) =
            (named.unwrap_or(workload.subject).to_string(), (millicores > 0).then(cpus)?);
        Some(CpuUser { name, cgroup, millicores, cpus })
    });
    Some(Contention { cpus, users: users.collect() })
}

/// For each CPU, the time in which it was idle and all of its time.
fn ticks(sources: &Sources) -> BTreeMap<usize, (u64, u64)> {
    let of_cpu = |line: &str| {
        let (cpu, rest) = line.strip_prefix("cpu")?.split_once(' ')?;
        // The last two are counted in the first two as well.
        let times: Vec<u64> = rest.split(' ').take(8).filter_map(|it| it.parse().ok()).collect();
        Some((cpu.parse().ok()?, (times.get(3)? + times.get(4)?, times.iter().sum())))
    };
    sources.kernel_file("/proc/stat").unwrap_or_default().lines().filter_map(of_cpu).collect()
}
