//! Samples for tests, here and in the crates that print them.

use std::time::{Duration, Instant};

use super::{Chain, Details, KillCounters, Reading, Sample};
use crate::CgroupVersion;
use crate::level::Level;
use crate::limit::Limit;
use crate::node::{Node, Systemd};

pub const NODE: &str = "/kubepods";
pub const QOS: &str = "/kubepods/burstable";
pub const POD: &str = "/kubepods/burstable/pod1";
pub const OWN: &str = "/kubepods/burstable/pod1/1app";

/// A second in the life of a cgroup that has these limits, and in which nothing happened.
pub fn idle(path: &str, limits: &[(&str, &str)]) -> Sample {
    let node = Node::new(CgroupVersion::V2, Systemd::Absent);
    let zero = Some(0);
    let earlier = Reading {
        taken: Some(Instant::now()),
        limits: limits.iter().filter_map(|(name, text)| Limit::parse(name, text, &node)).collect(),
        cpu_time: zero,
        periods: zero,
        throttled_periods: zero,
        throttled_time: zero,
        ..Reading::default()
    };
    let latest =
        Reading { taken: earlier.taken.map(|at| at + Duration::from_secs(1)), ..earlier.clone() };
    Sample { path: path.into(), level: Level::of(path, OWN), earlier, latest }
}

/// A second in which it used `millicores`, and its quota ran out in `throttled` of ten periods.
pub fn busy(path: &str, quota: &str, millicores: u64, throttled: u64) -> Sample {
    let mut sample = idle(path, &[("cpu.max", quota)]);
    sample.latest.cpu_time = Some(millicores * 1000);
    (sample.latest.periods, sample.latest.throttled_periods) = (Some(10), Some(throttled));
    sample
}

/// The kernel has killed so many processes there, and so many cgroups as a whole.
pub fn killed(path: &str, processes: u64, groups: u64) -> Sample {
    let mut sample = idle(path, &[("memory.max", "24M")]);
    let ooms = Some(if groups > 0 { groups } else { processes });
    sample.latest.details_mut().kills =
        Some(KillCounters { processes, groups: Some(groups), ooms });
    sample
}

/// Has a counter go from zero to `amount` during the sample.
pub fn grow(sample: &mut Sample, counter: fn(&mut Details) -> &mut Option<u64>, amount: u64) {
    *counter(sample.earlier.details_mut()) = Some(0);
    *counter(sample.latest.details_mut()) = Some(amount);
}

pub fn chain(samples: &[Sample]) -> Chain<'_> {
    Chain { own: &samples[0], ancestors: samples[1..].iter().collect() }
}
