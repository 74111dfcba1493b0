//! CPU quota and period: the kernel's bounds, and what systemd makes of a pair. Times are µs.
//!
//! Every rounding here goes up, so that no container gets less than it asked for. Only an ancestor's
//! limit on cgroup v1 lowers a share.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::node::Systemd;

pub const MIN_QUOTA: u64 = 1000;
pub const MAX_QUOTA: u64 = (1 << 44) - 1;
pub const MIN_PERIOD: u64 = 1000;
pub const MAX_PERIOD: u64 = SECOND;
pub const DEFAULT_PERIOD: u64 = 100_000;
pub const UNLIMITED: u64 = u64::MAX;
/// The first systemd with `CPUQuotaPeriodUSec`.
pub const PERIOD_SINCE: u32 = 242;
/// The first systemd that saves `CPUQuota=` with two decimals.
const DECIMALS_SINCE: u32 = 257;

const SECOND: u64 = 1_000_000;
/// One percent of a CPU, per second.
const PERCENT: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bandwidth {
    pub quota: u64,
    /// Never zero.
    pub period: u64,
}

impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_limited() {
            write!(f, "{}/{}", self.quota, self.period)
        } else {
            write!(f, "max/{}", self.period)
        }
    }
}

impl Bandwidth {
    pub const NONE: Self = Self { quota: UNLIMITED, period: DEFAULT_PERIOD };

    /// As runtimes read a spec: a period of zero is the default.
    pub fn new(quota: u64, period: u64) -> Self {
        Self { quota, period: if period == 0 { DEFAULT_PERIOD } else { period } }
    }

    pub fn is_limited(self) -> bool {
        self.quota != UNLIMITED
    }

    pub fn is_legal(self) -> bool {
        (MIN_PERIOD..=MAX_PERIOD).contains(&self.period)
            && (!self.is_limited() || (MIN_QUOTA..=MAX_QUOTA).contains(&self.quota))
    }

    /// Orders two pairs by their share of a CPU.
    pub fn compare(self, other: Self) -> Ordering {
        match (self.is_limited(), other.is_limited()) {
            (true, true) => wide(self.quota, other.period).cmp(&wide(other.quota, self.period)),
            (this, that) => that.cmp(&this),
        }
    }

    pub fn exceeds(self, other: Self) -> bool {
        self.compare(other).is_gt()
    }

    /// Whether the shares differ by at most one percent of a CPU.
    pub fn is_near(self, other: Self) -> bool {
        if !self.is_limited() || !other.is_limited() {
            return self.is_limited() == other.is_limited();
        }
        let gap = wide(self.quota, other.period).abs_diff(wide(other.quota, self.period));
        gap <= wide(self.period, other.period) / 100
    }

    /// Whether a rounding for systemd's sake can have made this pair of `asked`. None gives less.
    pub fn is_rounding_of(self, asked: Self) -> bool {
        if !self.is_limited() || !asked.is_limited() {
            return self.is_limited() == asked.is_limited();
        }
        let (rate, asked_rate) = (self.over(SECOND).quota, asked.over(SECOND).quota);
        let is_whole_percent = self.rounded_up(PERCENT) == Some(self);
        let is_close = is_whole_percent || rate.abs_diff(asked_rate) <= PERCENT / 100;
        self.is_near(asked) && is_close && !asked.exceeds(self)
    }

    /// The legal pair with the same share: exactly where one exists, else rounded up to a whole µs.
    pub fn legalized(self) -> Option<Self> {
        if self.is_legal() {
            return Some(self);
        }
        if !self.is_limited() {
            return Some(Self::NONE);
        }
        let divisor = gcd(self.quota, self.period);
        let (quota, period) = (self.quota / divisor, self.period / divisor);
        let least = MIN_QUOTA
            .checked_next_multiple_of(quota)?
            .checked_div(quota)?
            .max(MIN_PERIOD.div_ceil(period));
        let most = (MAX_QUOTA / quota).min(MAX_PERIOD / period);
        if least <= most {
            let factor = divisor.clamp(least, most);
            return Some(Self { quota: quota * factor, period: period * factor });
        }
        [MAX_PERIOD, MIN_PERIOD]
            .into_iter()
            .find(|&period| self.over(period).is_legal())
            .map(|period| self.at_least_over(period))
            .filter(|pair| pair.is_legal())
    }

    /// The same share over another period, rounded down.
    pub fn over(self, period: u64) -> Self {
        let quota =
            if self.is_limited() { scale(self.quota, period, self.period) } else { UNLIMITED };
        Self { quota, period }
    }

    /// The most that fits under `ceiling`, over this period if the kernel allows that.
    pub fn capped(self, ceiling: Self) -> Self {
        Some(ceiling.over(self.period)).filter(|pair| pair.is_legal()).unwrap_or(ceiling)
    }

    /// What systemd writes for a unit's `CPUQuotaPerSecUSec` and `CPUQuotaPeriodUSec`.
    pub fn of_unit(per_second: u64, period: Option<u64>) -> Self {
        if per_second == UNLIMITED || per_second == 0 {
            return Self::NONE;
        }
        let period = period
            .unwrap_or(DEFAULT_PERIOD)
            .max(MIN_QUOTA * SECOND / per_second)
            .clamp(MIN_PERIOD, MAX_PERIOD);
        Self { quota: scale(per_second, period, SECOND).max(MIN_QUOTA), period }
    }

    /// The least `CPUQuotaPerSecUSec` that survives a reload and gives at least this share.
    pub fn unit_rate(self, systemd: Systemd) -> Option<u64> {
        if !self.is_limited() {
            return Some(UNLIMITED);
        }
        let rate = self.rate_rounded_up(step(systemd))?;
        // systemd reads the percentage back into an int of hundredths.
        (rate / 100 <= i32::MAX as u64).then_some(rate)
    }

    /// Whether a unit can keep exactly this pair through a reload.
    pub fn survives_reload(self, systemd: Systemd) -> bool {
        let period = systemd.at_least(PERIOD_SINCE).then_some(self.period);
        self.unit_rate(systemd).is_some_and(|rate| Self::of_unit(rate, period) == self)
    }

    /// The nearest pair at or above this one that a unit can keep, if that fits under `ceiling`.
    pub fn stable(self, systemd: Systemd, ceiling: Option<Self>) -> Option<Self> {
        if !self.is_limited() {
            return Some(Self::NONE);
        }
        let pair = if systemd.at_least(PERIOD_SINCE) { self } else { self.over_default_period() };
        let fits = |pair: &Self| pair.survives_reload(systemd) && !pair.is_above(ceiling);
        [Some(pair), pair.rounded_up(step(systemd))].into_iter().flatten().find(fits)
    }

    /// Whether cgroup v1 refuses this pair below an ancestor that has `ceiling`.
    pub fn is_above(self, ceiling: Option<Self>) -> bool {
        self.is_limited() && ceiling.is_some_and(|ceiling| self.exceeds(ceiling))
    }

    /// This share over 100 ms, the only period that old systemd knows; at least one percent.
    pub fn over_default_period(self) -> Self {
        let pair = self.at_least_over(DEFAULT_PERIOD);
        Self { quota: pair.quota.max(MIN_QUOTA), ..pair }
    }

    /// The pair to give a runtime under the systemd driver, where it rounds up to a whole percent.
    ///
    /// If the kernel would refuse that above a v1 ancestor, the runtime gets no quota: the ancestor,
    /// which is less than a percent away, limits the container until the exact pair is written.
    /// A share below one percent is raised, since the runtime's own set-up would take minutes.
    pub fn safe_to_round(self, ceiling: Option<Self>) -> Self {
        match self.rounded_up(PERCENT).filter(|_| self.is_limited()) {
            Some(rounded) if rounded.is_above(ceiling) => Self::NONE,
            Some(rounded) if self.over(SECOND).quota < PERCENT => rounded,
            _ => self,
        }
    }

    /// The same share over another period, rounded up.
    fn at_least_over(self, period: u64) -> Self {
        let pair = self.over(period);
        Self { quota: pair.quota + u64::from(self.exceeds(pair)), period }
    }

    fn rate_rounded_up(self, step: u64) -> Option<u64> {
        self.at_least_over(SECOND).quota.checked_next_multiple_of(step)
    }

    /// The next multiple of `step` µs per second, over this period or one just long enough for a
    /// legal quota.
    fn rounded_up(self, step: u64) -> Option<Self> {
        let rate = self.rate_rounded_up(step)?;
        let period = self.period.max((MIN_QUOTA * SECOND).div_ceil(rate.max(1)));
        Some(Self { quota: rate, period: SECOND }.over(period)).filter(|pair| pair.is_legal())
    }
}

/// The smallest change in CPU time per second that survives a reload.
fn step(systemd: Systemd) -> u64 {
    if systemd.at_least(DECIMALS_SINCE) { PERCENT / 100 } else { PERCENT }
}

fn wide(a: u64, b: u64) -> u128 {
    u128::from(a) * u128::from(b)
}

/// `value * numerator / denominator`, rounded down and kept short of [`UNLIMITED`].
pub(crate) fn scale(value: u64, numerator: u64, denominator: u64) -> u64 {
    let scaled = wide(value, numerator) / u128::from(denominator.max(1));
    u64::try_from(scaled).unwrap_or(UNLIMITED).min(UNLIMITED - 1)
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
