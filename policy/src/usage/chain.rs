//! A cgroup with its ancestors: which limit is in effect there, and which quota throttles it.

use std::time::Duration;

use crate::level::Level;
use crate::limit::{self, Limit};
use crate::quantity;
use crate::table::Role;
use crate::value::{Format, Value};

use super::Reading;

/// Two readings of one cgroup, some time apart.
#[derive(Clone, Debug)]
pub struct Sample {
    pub path: String,
    pub level: Level,
    pub earlier: Reading,
    pub latest: Reading,
}

impl Sample {
    pub fn growth(&self, counter: impl Fn(&Reading) -> Option<u64>) -> Option<u64> {
        counter(&self.latest)?.checked_sub(counter(&self.earlier)?)
    }

    pub fn elapsed(&self) -> Option<Duration> {
        Some(self.latest.taken?.duration_since(self.earlier.taken?))
    }

    pub fn millicores(&self) -> Option<u64> {
        self.growth(|it| it.cpu_time)?.checked_div(self.elapsed()?.as_millis().try_into().ok()?)
    }

    /// The percentage of the sample that a counter of microseconds has grown by.
    pub fn percent(&self, counter: impl Fn(&Reading) -> Option<u64>) -> Option<u64> {
        let grown = u128::from(self.growth(counter)?) * 100;
        Some(grown.checked_div(self.elapsed()?.as_micros())?.min(100) as u64)
    }

    /// The percentage of the periods in which its own quota ran out.
    fn throttled_percent(&self) -> Option<u64> {
        let throttled = self.growth(|it| it.throttled_periods)?.saturating_mul(100);
        Some(throttled.checked_div(self.growth(|it| it.periods)?).unwrap_or(0).min(100))
    }

    /// Its limit for this purpose, unless that is "no limit".
    pub fn limit(&self, role: Role) -> Option<Bound<'_>> {
        let limit = self.latest.limit(role).filter(|limit| !limit.is_unlimited())?;
        Some(Bound { limit, by: self })
    }
}

/// A limit, and the cgroup that sets it.
#[derive(Clone, Copy, Debug)]
pub struct Bound<'a> {
    pub limit: &'a Limit,
    pub by: &'a Sample,
}

impl Bound<'_> {
    /// In the unit of its use: millicores, bytes or processes.
    pub fn amount(&self) -> u64 {
        match &self.limit.value {
            Value::Bandwidth(pair) => quantity::millicores(*pair),
            other => other.number().unwrap_or_default(),
        }
    }

    /// Such as `250m` or `64Mi`.
    pub fn text(&self) -> String {
        match self.limit.file.format {
            Format::Bandwidth => quantity::cpus(self.amount()),
            Format::Bytes => quantity::bytes(self.amount()),
            _ => quantity::count(self.amount()),
        }
    }

    /// A pod and its container may round the same CPU limit differently.
    pub(crate) fn is_clearly_below(&self, other: &Self) -> bool {
        let pairs = self.limit.value.bandwidth().zip(other.limit.value.bandwidth());
        self.limit.value.is_below(&other.limit.value)
            && !pairs.is_some_and(|(this, that)| that.is_rounding_of(this))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Throttling<'a> {
    pub quota: Bound<'a>,
    /// Of the periods during the sample.
    pub percent: u64,
    /// False if the kernel shows only that an ancestor was throttled while this cgroup ran.
    pub is_certain: bool,
}

#[derive(Clone, Debug)]
pub struct Chain<'a> {
    pub own: &'a Sample,
    /// The nearest first.
    pub ancestors: Vec<&'a Sample>,
}

impl<'a> Chain<'a> {
    pub fn samples(&self) -> impl Iterator<Item = &'a Sample> {
        std::iter::once(self.own).chain(self.ancestors.iter().copied())
    }

    /// Every limit on this file, the nearest first.
    pub fn bounds(&self, file: &str) -> impl Iterator<Item = Bound<'a>> {
        self.samples().filter_map(move |by| {
            let limit = limit::find(&by.latest.limits, file)?;
            (!limit.is_unlimited()).then_some(Bound { limit, by })
        })
    }

    /// The tightest limit on this file. Of equal ones it is the nearest.
    pub fn in_effect(&self, file: &str) -> Option<Bound<'a>> {
        self.bounds(file).reduce(|near, far| if far.is_clearly_below(&near) { far } else { near })
    }

    pub fn in_effect_for(&self, role: Role) -> Option<Bound<'a>> {
        self.in_effect(&self.samples().find_map(|sample| sample.latest.limit(role))?.name)
    }

    /// The memory limit that has made the kernel reclaim during the sample. A pod of one container
    /// reaches the same limit first, but the one to change is the container's.
    pub fn reclaiming(&self) -> Option<Bound<'a>> {
        let reached = self.samples().find(|it| it.growth(|it| it.details().own_reclaims) > Some(0));
        Some(self.own_if_equal(reached?.limit(Role::MemoryLimit)?))
    }

    /// This cgroup's own limit, if `bound` is its pod's and no tighter.
    pub fn own_if_equal(&self, bound: Bound<'a>) -> Bound<'a> {
        let own = self.own.limit(bound.limit.role).filter(|_| bound.by.level == Level::Pod);
        own.filter(|own| !bound.is_clearly_below(own) && !own.is_clearly_below(&bound))
            .unwrap_or(bound)
    }

    /// The quotas that held this cgroup back during the sample, the nearest first.
    pub fn throttlings(&self) -> Vec<Throttling<'a>> {
        let own = self.own;
        let by_own_quota = own.growth(|it| it.throttled_time).unwrap_or(0);
        let by_ancestors = own.growth(|it| it.throttled_time_in_all).map(|all| all > by_own_quota);
        let has_run = own.growth(|it| it.cpu_time) > Some(0);
        let mut found: Vec<Throttling<'a>> = Vec::new();
        for sample in self.samples() {
            let Some(quota) = sample.limit(Role::CpuQuota) else { continue };
            let percent = sample.throttled_percent().unwrap_or(0);
            let is_own = std::ptr::eq(sample, own);
            if percent == 0 || !(is_own || by_ancestors.unwrap_or(has_run)) {
                continue;
            }
            // A pod of one container has that container's quota too, and either may run out first.
            let same =
                own.limit(Role::CpuQuota).filter(|own| !is_own && self.merely_repeats(own, &quota));
            let (quota, is_certain) = match same {
                Some(own) => (own, true),
                None => (quota, is_own || by_ancestors.is_some()),
            };
            match found.iter_mut().find(|it| std::ptr::eq(it.quota.by, quota.by)) {
                Some(earlier) => earlier.percent = earlier.percent.max(percent),
                None => found.push(Throttling { quota, percent, is_certain }),
            }
        }
        found
    }

    /// The worst of [`Self::throttlings`].
    pub fn throttled_percent(&self) -> Option<u64> {
        self.own.millicores()?;
        Some(self.throttlings().iter().map(|it| it.percent).max().unwrap_or(0))
    }

    /// Whether an ancestor's quota allows as much as this cgroup's, which used nearly all of it.
    fn merely_repeats(&self, own: &Bound<'_>, above: &Bound<'_>) -> bool {
        let used = |sample: &Sample| sample.millicores().unwrap_or(0);
        !above.is_clearly_below(own)
            && used(self.own).saturating_mul(10) >= used(above.by).saturating_mul(9)
    }

    /// The limit on processes that has the least room left, and the processes that count against it.
    pub fn fullest_pids(&self) -> Option<(Bound<'a>, u64)> {
        let bounds = self
            .samples()
            .filter_map(|sample| Some((sample.limit(Role::PidsLimit)?, sample.latest.pids?)));
        bounds.min_by_key(|(bound, used)| bound.amount().saturating_sub(*used))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::examples::*;

    fn throttlings(samples: &[Sample]) -> Vec<(&str, u64, bool)> {
        let found = chain(samples).throttlings().into_iter();
        found.map(|it| (it.quota.by.path.as_str(), it.percent, it.is_certain)).collect()
    }

    #[test]
    fn the_tightest_limit_is_in_effect_and_the_nearest_of_equals() {
        let samples = [
            idle(OWN, &[("cpu.max", "12000 100000"), ("memory.max", "24M"), ("pids.max", "max")]),
            idle(
                POD,
                &[("cpu.max", "11700 100000"), ("memory.max", "24M"), ("memory.high", "max")],
            ),
            idle(NODE, &[("memory.max", "1G"), ("pids.max", "27")]),
        ];
        let bound_by =
            |file| chain(&samples).in_effect(file).map(|it| (it.by.path.as_str(), it.text()));
        assert_eq!(bound_by("cpu.max"), Some((OWN, "120m".into())));
        assert_eq!(bound_by("memory.max"), Some((OWN, "24Mi".into())));
        assert_eq!(bound_by("pids.max"), Some((NODE, "27".into())));
        assert_eq!(bound_by("memory.high"), None);
    }

    #[test]
    fn a_pods_quota_that_repeats_its_containers_is_the_containers() {
        let samples = [busy(OWN, "20000 100000", 198, 2), busy(POD, "20000 100000", 200, 9)];
        assert_eq!(throttlings(&samples), [(OWN, 90, true)]);
        let shared = [busy(OWN, "20000 100000", 100, 0), busy(POD, "20000 100000", 200, 9)];
        assert_eq!(throttlings(&shared), [(POD, 90, false)]);
    }

    #[test]
    fn an_ancestor_throttles_only_a_cgroup_that_wanted_to_run() {
        let above = busy(QOS, "1000 100000", 10, 10);
        assert_eq!(throttlings(&[idle(OWN, &[]), above.clone()]), []);
        for (waited, expected) in [(0, vec![]), (900_000, vec![(QOS, 100, true)])] {
            let mut own = busy(OWN, "max 100000", 5, 0);
            (own.earlier.throttled_time_in_all, own.latest.throttled_time_in_all) =
                (Some(0), Some(waited));
            assert_eq!(throttlings(&[own, above.clone()]), expected);
        }
    }
}
