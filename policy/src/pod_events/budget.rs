//! A token bucket, kept as the moment at which it is full again.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy)]
pub struct Rate {
    pub burst: u32,
    /// The time in which one call is earned back.
    pub period: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    full_at: Option<SystemTime>,
}

impl Budget {
    /// When a call may be made that leaves room for `spare` more.
    pub fn allows_at(self, rate: Rate, spare: u32, now: SystemTime) -> SystemTime {
        let wait = self.owed(rate, now).saturating_sub(rate.period * (rate.burst - 1 - spare));
        now + wait
    }

    pub fn spend(&mut self, rate: Rate, now: SystemTime) {
        self.full_at = Some(now + self.owed(rate, now) + rate.period);
    }

    pub fn is_full(self, now: SystemTime) -> bool {
        self.full_at.is_none_or(|time| time <= now)
    }

    /// More than a burst cannot be owed, unless the clock has been set back. That is forgiven.
    fn owed(self, rate: Rate, now: SystemTime) -> Duration {
        let owed = self.full_at.and_then(|time| time.duration_since(now).ok());
        owed.filter(|&owed| owed <= rate.period * rate.burst).unwrap_or_default()
    }
}
