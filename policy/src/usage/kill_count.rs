//! How many OOM kills a cgroup's counters stand for. `why`, `tree` and the metrics all count so.

use std::collections::BTreeMap;

use super::Usage;
use crate::level::{Level, lineage};

/// On v2 they include the cgroups below, even removed ones. v1 counts only where the victim was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KillCounters {
    pub processes: u64,
    /// The kills of a whole cgroup. Linux counts them from 5.17.
    pub groups: Option<u64>,
    /// How often a limit here or below fired. `None` wherever the cgroups below are not counted.
    pub ooms: Option<u64>,
}

impl KillCounters {
    /// A kill of a whole container is one, though the kernel counts each process, and the first twice.
    fn kills(self, level: Level) -> u64 {
        match (self.groups, self.ooms) {
            (Some(groups @ 1..), _) => groups,
            (None, Some(ooms @ 1..)) => self.processes.min(ooms),
            // The node has killed in containers that are gone, and may have taken each as a whole.
            (None, Some(0)) if level != Level::Container => self.processes.min(1),
            _ => self.processes,
        }
    }

    fn less(self, below: Self) -> Self {
        let less = |all: Option<u64>, part: Option<u64>| Some(all?.saturating_sub(part?));
        Self {
            processes: self.processes.saturating_sub(below.processes),
            groups: less(self.groups, below.groups),
            ooms: less(self.ooms, below.ooms),
        }
    }
}

impl Usage {
    /// The kills in and below each cgroup, by its path. One container may be killed whole and
    /// another a process at a time, so each is counted by itself.
    pub fn oom_kills(&self) -> BTreeMap<&str, u64> {
        let (mut kills, mut children) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (path, sample) in self.samples.iter().rev() {
            let (counters, told) = (sample.latest.details().kills, self.kills_of_pods.get(path));
            let Some(all) =
                counters.filter(|it| it.ooms.is_some() || sample.level == Level::Container)
            else {
                kills.extend(told.map(|&count| (path.as_str(), count)));
                continue;
            };
            let below = children.remove(path.as_str()).unwrap_or_default();
            let rest = below.iter().fold(all, |rest, &(counters, _)| rest.less(counters));
            let count =
                rest.kills(sample.level) + below.iter().map(|(_, count)| count).sum::<u64>();
            // The counters miss single kills in removed containers, beside kills of whole ones.
            let count = count.max(told.copied().unwrap_or(0));
            kills.insert(path.as_str(), count);
            if let Some(parent) = lineage(path).nth(1) {
                children.entry(parent).or_default().push((all, count));
            }
        }
        kills
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::examples::{OWN, POD, QOS, killed};

    #[test]
    fn a_whole_containers_kill_counts_once_beside_single_ones() {
        let usage = Usage::of(vec![], [killed(OWN, 10, 0), killed(POD, 18, 4), killed(QOS, 19, 4)]);
        assert_eq!(usage.oom_kills(), [(OWN, 10), (POD, 14), (QOS, 15)].into());
        let usage = Usage { kills_of_pods: [(POD.to_owned(), 16)].into(), ..usage };
        assert_eq!(usage.oom_kills(), [(OWN, 10), (POD, 16), (QOS, 17)].into());
    }

    #[test]
    fn an_older_kernel_counts_no_more_kills_than_limits_that_fired() {
        let of_node = KillCounters { processes: 5, groups: None, ooms: Some(0) };
        assert_eq!(of_node.kills(Level::Pod), 1);
        let kills = |processes, ooms| {
            KillCounters { processes, groups: None, ooms }.kills(Level::Container)
        };
        assert_eq!(
            [kills(8, Some(4)), kills(1, Some(3)), kills(2, Some(0)), kills(2, None)],
            [4, 1, 2, 2]
        );
    }
}
