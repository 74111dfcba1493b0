//! The control files of a cgroup at one moment. The list is the lab's own, not the product's table.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::prelude::*;
use crate::trial::{Report, wait_for};

const FILES: &str = "
    cpu.max cpu.max.burst cpu.weight cpu.idle cpuset.cpus cpuset.mems pids.max
    memory.max memory.high memory.low memory.min memory.swap.max memory.swap.high memory.oom.group
    memory.zswap.max memory.zswap.writeback io.weight io.bfq.weight io.max hugetlb.2MB.max
    cpu.cfs_quota_us cpu.cfs_period_us cpu.cfs_burst_us cpu.shares memory.limit_in_bytes
    memory.memsw.limit_in_bytes memory.soft_limit_in_bytes memory.swappiness net_cls.classid
    blkio.weight blkio.bfq.weight blkio.throttle.read_bps_device blkio.throttle.write_bps_device
    blkio.throttle.read_iops_device blkio.throttle.write_iops_device hugetlb.2MB.limit_in_bytes";

pub type Files = BTreeMap<String, String>;
/// What each file that differs holds afterwards; `None` if it is gone.
pub type Changes = BTreeMap<String, Option<String>>;

pub fn take(cgroup: &Cgroup) -> Result<Files> {
    cgroup.read_all(&FILES.split_whitespace().collect::<Vec<_>>())
}

pub fn changes(before: &Files, after: &Files) -> Changes {
    let differing =
        before.keys().chain(after.keys()).filter(|file| before.get(*file) != after.get(*file));
    differing.map(|file| (file.clone(), after.get(file).cloned())).collect()
}

/// What has changed since `before`. A write-back follows systemd's reset by a moment, so under
/// cgward a change is given some seconds to go away.
pub fn changes_since(t: &Trial, before: &Files, cgroup: &Cgroup) -> Result<Changes> {
    let timeout = Duration::from_secs(if t.is_stock() { 0 } else { 10 });
    let _ = wait_for(timeout, "nothing differs", || Ok(take(cgroup)? == *before));
    Ok(changes(before, &take(cgroup)?))
}

pub fn describe(before: &Files, changes: &Changes) -> String {
    let change = |(file, now): (&String, &Option<String>)| {
        format!(
            "{file} {} -> {}",
            before.get(file).map_or("absent", String::as_str),
            now.as_deref().unwrap_or("absent")
        )
    };
    changes.iter().map(change).collect::<Vec<_>>().join(", ")
}

pub fn ensure_unchanged(t: &Trial, before: &Files, cgroup: &Cgroup, when: &str) -> Result<()> {
    let changes = changes_since(t, before, cgroup)?;
    ensure!(changes.is_empty(), "{when}: {}", describe(before, &changes));
    Ok(())
}

/// What `drift` says that a reload will change, by cgroup.
pub fn predicted_changes(drift: &Report) -> Result<BTreeMap<String, Changes>> {
    let mut changes = BTreeMap::<_, Changes>::new();
    for finding in drift.findings() {
        let text = |field: &str| finding[field].as_str().map(str::to_owned);
        ensure!(finding["status"] != "unknown", "drift could not tell: {finding}");
        if finding["kernel"] != finding["after_reload"] {
            let of_cgroup = changes.entry(text("cgroup").context("a cgroup")?).or_default();
            of_cgroup.insert(text("resource").context("a resource")?, text("after_reload"));
        }
    }
    Ok(changes)
}

/// The control files of every cgroup on the node, by its path.
pub struct AllCgroups(BTreeMap<String, Files>);

impl AllCgroups {
    pub fn take(t: &Trial) -> Result<Self> {
        let root = if t.node.cgroup_v2 { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/memory" };
        let paths = t.sh(format!("find {root} -mindepth 1 -type d -printf '/%P\\n'"))?;
        let read = |path: &str| Ok((path.to_owned(), take(&Cgroup::at(t, path))?));
        paths.lines().map(read).collect::<Result<_>>().map(Self)
    }

    pub fn except(mut self, cgroup: &Cgroup) -> Self {
        self.0.remove(&cgroup.path);
        self
    }

    /// What has changed since in `top` and below it, with each value as `drift` spells it.
    pub fn changes_below(&self, t: &Trial, top: &str) -> Result<BTreeMap<String, Changes>> {
        const V1_UNLIMITED: &str = "9223372036854771712";
        let mut all = BTreeMap::new();
        for (path, before) in self.0.iter().filter(|(path, _)| path.starts_with(top)) {
            let mut changes = changes(before, &take(&Cgroup::at(t, path))?);
            changes.values_mut().flatten().for_each(|it| *it = it.replace(V1_UNLIMITED, "max"));
            all.extend((!changes.is_empty()).then(|| (path.clone(), changes)));
        }
        Ok(all)
    }

    pub fn ensure_unchanged(&self, t: &Trial, when: &str) -> Result<()> {
        let mut changed = Vec::new();
        for (path, before) in &self.0 {
            let changes = changes(before, &take(&Cgroup::at(t, path))?);
            if !changes.is_empty() {
                changed.push(format!("{path}: {}", describe(before, &changes)));
            }
        }
        ensure!(changed.is_empty(), "{when}:\n{}", changed.join("\n"));
        Ok(())
    }
}
