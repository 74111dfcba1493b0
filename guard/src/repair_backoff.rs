//! Which repairs a long-running caller makes: not too many at once, and none in a fight with
//! another writer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use cgward_policy::backoff::{Backoff, BackoffLimits, Disturbance, NextAttempt};
use cgward_policy::limit;
use cgward_policy::snapshot::AfterReload;
use cgward_policy::value::Value;

use crate::observe::Observation;

/// A value that needs one more repair than this within an hour is given up.
pub const ATTEMPTS: usize = 3;
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    /// Repair the target, but for these files, which have been given up.
    RepairExcept(Vec<String>),
    /// The rate limit is reached.
    Later,
    NothingToRepair,
}

#[derive(Default)]
struct History {
    asked: Option<Value>,
    backoff: Backoff,
}

pub struct RepairBackoff {
    per_minute: usize,
    limits: BackoffLimits,
    recent: VecDeque<Instant>,
    /// By target and file.
    files: BTreeMap<(String, String), History>,
}

impl RepairBackoff {
    /// `interval` is the time between scans, which is also the pause after a repair that failed.
    pub fn new(per_minute: usize, interval: Duration) -> Self {
        let window = (60 * MINUTE).max(10 * interval);
        let limits = BackoffLimits { attempts: ATTEMPTS, window, first_pause: Duration::ZERO };
        Self { per_minute, limits, recent: VecDeque::new(), files: BTreeMap::new() }
    }

    /// `files` are those that a repair would change. `reloads` changes with each systemd reload.
    pub fn decide(
        &mut self,
        id: &str,
        target: &Observation,
        files: BTreeSet<String>,
        reloads: u64,
    ) -> Decision {
        let now = target.taken;
        let (mut attempts, mut given_up) = (Vec::new(), Vec::new());
        for file in files {
            let asked = limit::find(&target.wanted.limits, &file).map(|limit| limit.value.clone());
            let is_systemds_value =
                limit::find(&target.snapshot.kernel, &file).is_some_and(|held| {
                    target.snapshot.after_reload(held) == AfterReload::Holds(held.value.clone())
                });
            let seen = Disturbance { now, reload: reloads, is_systemds_value };
            let history = self.files.entry((id.to_owned(), file.clone())).or_default();
            if history.asked != asked {
                *history = History { asked, ..History::default() };
            }
            match history.backoff.next_attempt(seen, self.limits) {
                NextAttempt::Now => attempts.push((file, seen)),
                NextAttempt::At(_) | NextAttempt::Never => given_up.push(file),
            }
        }
        self.recent.retain(|&time| now.duration_since(time) < MINUTE);
        if attempts.is_empty() {
            return Decision::NothingToRepair;
        } else if self.recent.len() >= self.per_minute {
            return Decision::Later;
        }
        self.recent.push_back(now);
        for (file, seen) in attempts {
            self.files.entry((id.to_owned(), file)).or_default().backoff.count_attempt(seen);
        }
        Decision::RepairExcept(given_up)
    }

    /// How many more repairs the rate limit allows.
    pub fn room(&self, now: Instant) -> usize {
        let recent = self.recent.iter().filter(|&&time| now.duration_since(time) < MINUTE);
        self.per_minute.saturating_sub(recent.count())
    }

    pub fn has_given_up(&self, id: &str, file: &str) -> bool {
        let history = self.files.get(&(id.to_owned(), file.to_owned()));
        history.is_some_and(|history| history.backoff.has_given_up())
    }

    pub fn forget_unless(&mut self, is_running: impl Fn(&str) -> bool) {
        self.files.retain(|(id, _), _| is_running(id));
    }
}

#[cfg(test)]
mod tests {
    use cgward_host::cgroup::Mounts;
    use cgward_policy::CgroupVersion::V2;
    use cgward_policy::limit::Limit;
    use cgward_policy::node::{Node, Systemd};
    use cgward_policy::snapshot::CgroupSnapshot;
    use cgward_policy::unit::Unit;
    use cgward_policy::wanted::Wanted;

    use super::Decision::{Later, NothingToRepair, RepairExcept};
    use super::*;
    use crate::ownership::OwnedCgroup;

    const ALL: Decision = RepairExcept(Vec::new());
    const CONTESTED: (&str, &str, &str) = ("pids.max", "10", "7");

    /// Each file comes with what was asked and what it holds.
    fn target(files: &[(&str, &str, &str)], taken: Instant) -> Observation {
        let node = Node::new(V2, Systemd::Version(257));
        let limit = |name, text| Limit::parse(name, text, &node).unwrap();
        let limits = files.iter().map(|file| limit(file.0, file.1)).collect();
        let kernel = files.iter().map(|file| limit(file.0, file.2)).collect();
        let cgroup = Mounts::unified("/sys/fs/cgroup").cgroup("/a.scope");
        Observation {
            cgroup: OwnedCgroup { cgroup, unit: None, nested: false, pid: None },
            wanted: Wanted { limits, ..Wanted::default() },
            snapshot: CgroupSnapshot {
                saved: Some(Unit::default()),
                ..CgroupSnapshot::of_files(node, kernel)
            },
            tighter_ancestors: Vec::new(),
            gaps: Vec::new(),
            taken,
            records: Default::default(),
            unit_files: Default::default(),
        }
    }

    impl RepairBackoff {
        /// Every file of the target is wrong.
        fn decide_all(&mut self, id: &str, target: &Observation, reloads: u64) -> Decision {
            let files = target.wanted.limits.iter().map(|limit| limit.name.clone());
            self.decide(id, target, files.collect(), reloads)
        }
    }

    #[test]
    fn the_rate_limit_defers_and_costs_no_attempts() {
        let (mut backoff, start) = (RepairBackoff::new(2, MINUTE), Instant::now());
        let mut at = |seconds, id| {
            backoff.decide_all(id, &target(&[CONTESTED], start + Duration::from_secs(seconds)), 0)
        };
        assert_eq!([at(0, "a"), at(30, "b")], [ALL, ALL]);
        assert!((31..60).all(|seconds| at(seconds, "c") == Later));
        assert_eq!([at(60, "c"), at(61, "d"), at(90, "d")], [ALL, Later, ALL]);
    }

    #[test]
    fn a_contested_value_is_given_up_alone_until_another_is_asked() {
        let (mut backoff, now) = (RepairBackoff::new(99, MINUTE), Instant::now());
        let contested = target(&[CONTESTED], now);
        // Reloads do not excuse a value that no reload would write.
        let decisions = [0, 1, 2, 3].map(|reloads| backoff.decide_all("a", &contested, reloads));
        assert_eq!(decisions, [ALL, ALL, ALL, NothingToRepair]);
        let much_later = target(&[CONTESTED], now + 600 * MINUTE);
        assert_eq!(backoff.decide_all("a", &much_later, 3), NothingToRepair);

        let both = target(&[CONTESTED, ("cpu.weight", "50", "7")], now + 600 * MINUTE);
        assert_eq!(backoff.decide_all("a", &both, 3), RepairExcept(vec!["pids.max".into()]));
        assert_eq!(backoff.decide_all("b", &much_later, 3), ALL);
        assert!(backoff.has_given_up("a", "pids.max"));
        let resized = target(&[("pids.max", "20", "7")], now + 600 * MINUTE);
        assert_eq!(backoff.decide_all("a", &resized, 3), ALL);

        backoff.forget_unless(|id| id == "b");
        assert_eq!(backoff.files.len(), 1);
    }

    #[test]
    fn neither_reloads_nor_rare_changes_are_a_fight() {
        let (mut backoff, now) = (RepairBackoff::new(99, MINUTE), Instant::now());
        let reset = target(&[("memory.oom.group", "1", "0")], now);
        assert!((1..10).all(|reloads| backoff.decide_all("a", &reset, reloads) == ALL));
        let without_a_reload = [9; 4].map(|reloads| backoff.decide_all("a", &reset, reloads));
        assert_eq!(without_a_reload, [ALL, ALL, ALL, NothingToRepair]);

        let rare = |step: u32| target(&[CONTESTED], now + step * 25 * MINUTE);
        assert!((0..10).all(|step| backoff.decide_all("b", &rare(step), 9) == ALL));
    }
}
