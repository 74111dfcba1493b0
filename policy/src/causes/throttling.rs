//! A CPU quota that holds a container back, during the sample or before it.

use std::time::Duration;

use super::{CPU_LIMIT, Cause, Context, is_the_pods_own};
use crate::finding::Status;
use crate::level::Level;
use crate::quantity;
use crate::table::Role;
use crate::text::span;
use crate::usage::chain::Throttling;
use crate::usage::{Chain, Sample};

pub const ID: &str = "cpu-throttled";
/// Nearly every container with a limit is throttled in fewer periods than this percentage.
pub const NOTABLE_PERCENT: u64 = 25;
/// Five seconds of the usual periods. A short sample needs a third of its own.
const NOTABLE_PERIODS: u64 = 50;
/// The runtime itself uses less than this to start a container, in microseconds.
const CPU_OF_A_START: u64 = 1_000_000;

pub fn causes(chain: &Chain<'_>, context: Context<'_>) -> Vec<Cause> {
    let found = chain.throttlings().into_iter().filter(|found| is_notable(chain, found));
    let causes: Vec<Cause> = found.map(|found| during_the_sample(chain, found, context)).collect();
    if causes.is_empty() { Vec::from_iter(before_the_sample(chain, context)) } else { causes }
}

fn is_notable(chain: &Chain<'_>, found: &Throttling<'_>) -> bool {
    let periods = |it: &Sample| it.growth(|it| it.throttled_periods).unwrap_or(0);
    let a_third = chain.own.elapsed().unwrap_or_default().as_millis() as u64 / 300;
    found.percent >= NOTABLE_PERCENT
        && chain.samples().any(|it| periods(it) >= a_third.min(NOTABLE_PERIODS))
        && (a_third < NOTABLE_PERIODS || chain.own.latest.cpu_time >= Some(CPU_OF_A_START))
}

fn during_the_sample(chain: &Chain<'_>, found: Throttling<'_>, context: Context<'_>) -> Cause {
    let used = |sample: &Sample| quantity::cpus(sample.millicores().unwrap_or(0));
    let (quota, level) = (found.quota, found.quota.by.level);
    let mut message = format!(
        "{} CPU limit of {} {} it in {}% of the periods within {}, while it used {}",
        level.owner(),
        quota.text(),
        if found.is_certain { "throttled" } else { "probably throttled" },
        found.percent,
        span(chain.own.elapsed().unwrap_or_default()),
        used(chain.own),
    );
    if let Some(others) = (context.sharers)(quota.by).filter(|_| level != Level::Container) {
        message += &format!(
            "; it shares that limit with {others}, and together they used {}",
            used(quota.by)
        );
    }
    // The kernel adds up the time of each CPU, which can be more than has passed.
    let lost = chain.samples().filter_map(|it| it.percent(|it| it.throttled_time)).max();
    Cause::in_cgroup(ID, Status::Warn, message, chain)
        .bound_by(quota)
        .advising_to_raise(CPU_LIMIT, "CPU limit")
        .losing(lost.map(|lost| lost.min(found.percent)))
}

/// Between two bursts, only the totals show it. They have no dates, and leave out idle periods.
fn before_the_sample(chain: &Chain<'_>, context: Context<'_>) -> Option<Cause> {
    let own_time = chain.own.latest.cpu_time.filter(|&time| time >= CPU_OF_A_START)?;
    let of_cgroup = |sample: &Sample| {
        let (quota, totals) = (sample.limit(Role::CpuQuota)?, &sample.latest);
        let (periods, throttled) = (totals.periods?, totals.throttled_periods?);
        let percent = throttled.saturating_mul(100).checked_div(periods)?;
        // A pod's totals may be those of another container, or of an earlier run of this one.
        let is_its_own = own_time >= totals.cpu_time? / 2;
        let lost = totals.throttled_time.filter(|&lost| context.has_lost_much(lost))?;
        (is_its_own && throttled >= NOTABLE_PERIODS && percent >= NOTABLE_PERCENT).then_some(())?;
        let (quota, lost) = (chain.own_if_equal(quota), Duration::from_micros(lost));
        // The agent's first reading of a container has only the totals.
        let is_free = sample.growth(|it| it.throttled_periods) == Some(0);
        let message = format!(
            "since it started, {} CPU limit of {} has throttled it in {percent}% of the periods in which it ran, \
             for {} in all{}",
            quota.by.level.owner(),
            quota.text(),
            span(lost),
            if is_free { "; it is not held back now" } else { "" },
        );
        let share =
            context.age.and_then(|age| (100 * lost.as_millis()).checked_div(age.as_millis()));
        let cause = Cause::in_cgroup(ID, Status::Warn, message, chain)
            .bound_by(quota)
            .advising_to_raise(CPU_LIMIT, "CPU limit")
            .losing(share.map(|share| share.min(100) as u64));
        Some(Cause { is_past: true, ..cause })
    };
    chain.samples().filter(|it| is_the_pods_own(it)).find_map(of_cgroup)
}

#[cfg(test)]
mod tests {
    use super::super::brief;
    use super::*;
    use crate::usage::examples::{OWN, QOS, busy, chain, idle};

    #[test]
    fn throttling_by_an_ancestor_names_who_shares_the_quota() {
        let samples = [busy(OWN, "max 100000", 5, 0), busy(QOS, "1000 100000", 10, 10)];
        let context = Context { sharers: &|_| Some("the pod a/b".into()), ..Context::NONE };
        assert_eq!(
            causes(&chain(&samples), context)[0].finding.message,
            "the QoS class's CPU limit of 10m probably throttled it in 100% of the periods within 1 s, \
             while it used 5m; it shares that limit with the pod a/b, and together they used 10m"
        );
    }

    #[test]
    fn a_period_or_two_is_no_cause() {
        for (throttled, found) in [(2, 0), (3, 1)] {
            let samples = [busy(OWN, "20000 100000", 100, throttled)];
            assert_eq!(causes(&chain(&samples), Context::NONE).len(), found);
        }
    }

    #[test]
    fn totals_alone_do_not_show_that_it_has_ended() {
        let mut own = idle(OWN, &[("cpu.max", "20000 100000")]);
        (own.latest.periods, own.latest.throttled_periods) = (Some(85), Some(80));
        (own.latest.throttled_time, own.latest.cpu_time) = (Some(6_400_000), Some(1_600_000));
        let context = Context { age: Some(Duration::from_secs(16)), ..Context::NONE };
        for (earlier, end) in
            [(own.latest.clone(), "not held back now"), (Default::default(), "for 6 s in all")]
        {
            let found = causes(&chain(&[Sample { earlier, ..own.clone() }]), context);
            assert!(found[0].finding.message.ends_with(end), "{found:?}");
        }
    }

    #[test]
    fn past_bursts_count_but_a_start_does_not() {
        let found = |periods: u64, cpu_milliseconds: u64, age| {
            let mut own = idle(OWN, &[("cpu.max", "20000 100000")]);
            for it in [&mut own.earlier, &mut own.latest] {
                (it.periods, it.throttled_periods) = (Some(periods + 5), Some(periods));
                (it.throttled_time, it.cpu_time) =
                    (Some(periods * 80_000), Some(cpu_milliseconds * 1000));
            }
            let context = Context { age: Some(Duration::from_secs(age)), ..Context::NONE };
            brief(causes(&chain(&[own]), context))
        };
        assert_eq!(found(80, 1600, 16), [format!("warn cpu-throttled {OWN} 20000 100000")]);
        for quiet in [found(15, 1100, 16), found(300, 300, 60), found(300, 6000, 86_400)] {
            assert_eq!(quiet, [""; 0]);
        }
    }
}
