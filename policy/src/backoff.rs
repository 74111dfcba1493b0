//! When to repair one value again, and when to leave it to whoever keeps changing it.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct BackoffLimits {
    /// A value that needs one more repair than this within `window` is given up.
    pub attempts: usize,
    pub window: Duration,
    /// The pause after the first repair. It doubles with each further one.
    pub first_pause: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextAttempt {
    Now,
    At(Instant),
    Never,
}

/// The history of one value.
#[derive(Clone, Debug, Default)]
pub struct Backoff {
    attempts: Vec<Instant>,
    /// Identifies the last systemd reload before the last repair.
    reload: u64,
    has_given_up: bool,
}

/// What is known about a wrong value.
#[derive(Clone, Copy, Debug)]
pub struct Disturbance {
    pub now: Instant,
    /// Any number that changes with each systemd reload.
    pub reload: u64,
    /// The wrong value is the one that systemd writes.
    pub is_systemds_value: bool,
}

impl Backoff {
    pub fn since_reload(reload: u64) -> Self {
        Self { reload, ..Self::default() }
    }

    pub fn next_attempt(&mut self, seen: Disturbance, limits: BackoffLimits) -> NextAttempt {
        self.attempts.retain(|&time| seen.now.duration_since(time) < limits.window);
        if !self.has_given_up && self.follows_reload(seen) {
            return NextAttempt::Now;
        }
        self.has_given_up |= self.attempts.len() >= limits.attempts;
        let pause = limits.first_pause * (1 << self.attempts.len().saturating_sub(1).min(16));
        match self.attempts.last().map(|&last| last + pause) {
            _ if self.has_given_up => NextAttempt::Never,
            Some(due) if due > seen.now => NextAttempt::At(due),
            _ => NextAttempt::Now,
        }
    }

    pub fn count_attempt(&mut self, seen: Disturbance) {
        if !self.follows_reload(seen) {
            self.attempts.push(seen.now);
        }
        self.reload = seen.reload;
    }

    pub fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    /// Each reload resets a file once. That is no fight, however often systemd reloads.
    pub fn follows_reload(&self, seen: Disturbance) -> bool {
        seen.is_systemds_value && seen.reload != self.reload
    }
}
