//! Which repairs a long-running caller makes: not too many at once, and none in a fight with
//! another writer.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use cgward_policy::backoff::{Backoff, BackoffLimits, Disturbance, NextAttempt};
use cgward_policy::limit;
use cgward_policy::reconcile::Restrictions;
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
    /// `interval` is the time between scans, which is also the pause between attempts.
    pub fn new(per_minute: usize, interval: Duration) -> Self {
        let window = (60 * MINUTE).max(10 * interval);
        let limits = BackoffLimits { attempts: ATTEMPTS, window, first_pause: Duration::ZERO };
        Self { per_minute, limits, recent: VecDeque::new(), files: BTreeMap::new() }
    }

    /// `reloads` counts systemd's reloads so far.
    pub fn decide(
        &mut self,
        id: &str,
        target: &Observation,
        ignore: &[String],
        reloads: u64,
    ) -> Decision {
        let now = target.taken;
        let (mut attempts, mut given_up) = (Vec::new(), Vec::new());
        for file in target.files_to_repair(Restrictions { ignore, ..Restrictions::default() }) {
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

    pub fn has_given_up(&self, id: &str, file: &str) -> bool {
        let history = self.files.get(&(id.to_owned(), file.to_owned()));
        history.is_some_and(|history| history.backoff.has_given_up())
    }

    pub fn forget_unless(&mut self, is_running: impl Fn(&str) -> bool) {
        self.files.retain(|(id, _), _| is_running(id));
    }
}
