//! What the limits on a running container do to it, as its cgroups' counters show.

use crate::finding::Status;
use crate::level::Level;
use crate::quantity;
use crate::table::Role;
use crate::value::MAX;

use super::{Cause, times};
use crate::usage::{Bound, Chain, Sample};

/// A limit on processes counts as nearly reached from this percentage.
const NEARLY_FULL: u64 = 90;
const NOT_THE_KUBELETS: &str =
    "the kubelet sets no such limit there, so find what did, and remove it";

/// `sharers` says who else is below a cgroup, as in "the containers a and b".
pub fn causes(chain: &Chain<'_>, sharers: &dyn Fn(&Sample) -> Option<String>) -> Vec<Cause> {
    let mut causes = throttling(chain, sharers);
    causes.extend(stalls(chain));
    causes.extend(pids(chain));
    causes.extend(huge_pages(chain));
    causes
}

fn throttling(chain: &Chain<'_>, sharers: &dyn Fn(&Sample) -> Option<String>) -> Vec<Cause> {
    let used = |sample: &Sample| quantity::cpus(sample.millicores().unwrap_or(0));
    let causes = chain.throttlings().into_iter().map(|found| {
        let (quota, level) = (found.quota, found.quota.by.level);
        let mut message = format!(
            "{} CPU limit of {} {} it in {}% of the periods during the sample, while it used {}",
            level.owner(),
            quota.text(),
            if found.is_certain { "throttled" } else { "probably throttled" },
            found.percent,
            used(chain.own),
        );
        if let Some(others) = sharers(quota.by).filter(|_| level != Level::Container) {
            message += &format!("; it shares that limit with {others}, and together they used {}", used(quota.by));
        }
        Cause::new("cpu-throttled", Status::Warn, message, chain, quota).with_remedy(match level {
            Level::Container => "raise or remove the container's CPU limit",
            Level::Pod => "raise the pod's CPU limit; if the pod did not ask for this one, `cgward drift` shows that",
            _ => NOT_THE_KUBELETS,
        })
    });
    causes.collect()
}

/// A counter above the pod counts other pods' troubles too, and from before this one began.
fn is_the_pods_own(sample: &Sample) -> bool {
    matches!(sample.level, Level::Container | Level::Pod)
}

fn stalls(chain: &Chain<'_>) -> Vec<Cause> {
    let stall = |sample: &Sample| {
        let (high, latest) = (sample.limit(Role::MemoryHigh)?, &sample.latest);
        let count = latest.own_stalls.filter(|&count| count > 0)?;
        let is_going_on =
            sample.growth(|it| it.own_stalls) > Some(0) || latest.memory > Some(high.amount());
        let mut message = format!(
            "{} memory.high of {} was reached {}, and each time the kernel slows the processes down",
            sample.level.owner(),
            high.text(),
            times(count),
        );
        if let Some(percent) = chain.own.latest.memory_pressure {
            message += &format!(
                "; this container waited for memory {percent:.0}% of the last ten seconds"
            );
        }
        let remedy = match sample.level {
            Level::Container => {
                "raise the container's memory request or limit, from which the kubelet derives it; \
                 if the container did not ask for it, `cgward drift` shows that"
            }
            _ => NOT_THE_KUBELETS,
        };
        let cause = Cause::new("memory-stalled", Status::Warn, message, chain, high);
        (is_going_on || is_the_pods_own(sample)).then(|| cause.with_remedy(remedy))
    };
    chain.samples().filter_map(stall).collect()
}

fn pids(chain: &Chain<'_>) -> Option<Cause> {
    let is_nearly_full = |bound: &Bound<'_>| {
        let used = bound.by.latest.pids.unwrap_or(0);
        used.saturating_mul(100) >= bound.amount().saturating_mul(NEARLY_FULL)
    };
    let bounds = || chain.samples().filter_map(|sample| sample.limit(Role::PidsLimit));
    let counted_by_the_limit = bounds().find_map(|bound| {
        let count = bound.by.latest.forks_refused_by_it.filter(|&count| count > 0)?;
        let is_recent =
            bound.by.growth(|it| it.forks_refused_by_it) > Some(0) || is_nearly_full(&bound);
        (is_recent || is_the_pods_own(bound.by)).then_some((bound, count))
    });
    // An older kernel does not say which limit refused, so it is one that has been reached.
    let counted_by_the_container = || {
        let count = chain.own.latest.forks_refused_to_it.filter(|&count| count > 0)?;
        let reached = bounds().find(|bound| bound.by.latest.most_pids >= Some(bound.amount()));
        Some((reached.or(chain.fullest_pids().map(|(bound, _)| bound))?, count))
    };
    let (bound, status, what) = match counted_by_the_limit.or_else(counted_by_the_container) {
        Some((bound, count)) => {
            (bound, Status::Fail, format!("refused a new process or thread {}", times(count)))
        }
        None => (bounds().find(is_nearly_full)?, Status::Warn, "is nearly reached".to_owned()),
    };
    let (level, used) = (bound.by.level, bound.by.latest.pids.unwrap_or(0));
    let message = format!(
        "{} limit of {} processes {what}; {used} count against it now",
        level.owner(),
        bound.amount()
    );
    let remedy = match level {
        Level::Container => {
            "start fewer, or raise the container's limit, which is systemd's DefaultTasksMax unless it asked for one"
        }
        Level::Pod => "start fewer, or raise the kubelet's podPidsLimit and recreate the pod",
        Level::Qos => NOT_THE_KUBELETS,
        _ => {
            "find the pod that has the most in `cgward tree`; `cgward drift` shows a limit that the kubelet did not set"
        }
    };
    Some(Cause::new("pids-exhausted", status, message, chain, bound).with_remedy(remedy))
}

fn huge_pages(chain: &Chain<'_>) -> Vec<Cause> {
    let of_size = |file: &String| {
        let pages =
            |sample: &Sample| sample.latest.huge_pages.get(file).copied().unwrap_or_default();
        let failures =
            chain.samples().filter(|it| is_the_pods_own(it)).map(|it| pages(it).failures);
        let failures = failures.max().filter(|&count| count > 0)?;
        let room = |bound: &Bound<'_>| bound.amount().saturating_sub(pages(bound.by).used);
        // The kubelet gives the levels above a pod a number too large to be a limit.
        let bound =
            chain.bounds(file).filter(|bound| bound.amount() < MAX >> 3).min_by_key(room)?;
        let message = format!(
            "{} limit of {} on {} huge pages refused a page {}",
            bound.by.level.owner(),
            bound.text(),
            bound.limit.file.wildcard(file)?,
            times(failures),
        );
        let remedy = match bound.amount() {
            0 => {
                "if the pod asks for these pages, an in-place resize has zeroed its limit, and \
                  `cgward fix --container POD` restores it; otherwise add them to its limits"
            }
            _ => "raise the pod's hugepages limit, or use fewer",
        };
        Some(
            Cause::new("hugepages-exhausted", Status::Fail, message, chain, bound)
                .with_remedy(remedy),
        )
    };
    // A container whose runtime leaves the controller off is limited by its pod's files.
    let files = chain.samples().map(|it| &it.latest.huge_pages).find(|files| !files.is_empty());
    files.into_iter().flat_map(|files| files.keys()).filter_map(of_size).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::HugePages;
    use crate::usage::examples::{NODE, OWN, POD, QOS, busy, chain, idle};

    fn found(samples: &[Sample]) -> Vec<String> {
        let brief = |Cause { finding, value, .. }| {
            format!(
                "{} {} {} {}",
                finding.status,
                finding.id,
                finding.bound_by.unwrap(),
                value.unwrap()
            )
        };
        causes(&chain(samples), &|_| None).into_iter().map(brief).collect()
    }

    fn with_pids(path: &str, limit: &str, used: u64) -> Sample {
        let mut sample = idle(path, &[("pids.max", limit)]);
        sample.latest.pids = Some(used);
        sample
    }

    #[test]
    fn throttling_by_an_ancestor_names_who_shares_the_quota() {
        let samples = [busy(OWN, "max 100000", 5, 0), busy(QOS, "1000 100000", 10, 10)];
        let causes = causes(&chain(&samples), &|_| Some("the pod a/b".into()));
        assert_eq!(
            causes[0].finding.message,
            "the QoS class's CPU limit of 10m probably throttled it in 100% of the periods during the sample, \
             while it used 5m; it shares that limit with the pod a/b, and together they used 10m"
        );
    }

    #[test]
    fn a_refused_fork_goes_to_the_limit_that_was_reached() {
        let mut samples =
            [with_pids(OWN, "9", 1), with_pids(POD, "20", 2), with_pids(NODE, "99", 50)];
        assert_eq!(found(&samples), [""; 0]);
        (samples[0].latest.forks_refused_to_it, samples[1].latest.most_pids) = (Some(1), Some(20));
        assert_eq!(found(&samples), [format!("fail pids-exhausted {POD} 20")]);
    }

    #[test]
    fn other_pods_old_troubles_are_not_this_ones() {
        let mut node = idle(NODE, &[("pids.max", "27"), ("memory.high", "1G")]);
        for reading in [&mut node.earlier, &mut node.latest] {
            (reading.pids, reading.forks_refused_by_it, reading.own_stalls) =
                (Some(5), Some(3), Some(3));
        }
        assert_eq!(found(&[idle(OWN, &[]), node.clone()]), [""; 0]);
        node.latest.own_stalls = Some(4);
        assert_eq!(
            found(&[idle(OWN, &[]), node]),
            [format!("warn memory-stalled {NODE} 1073741824")]
        );
        let nearly = [idle(OWN, &[]), with_pids(NODE, "27", 26)];
        assert_eq!(found(&nearly), [format!("warn pids-exhausted {NODE} 27")]);
    }

    #[test]
    fn a_refused_huge_page_goes_to_the_limit_with_the_least_room() {
        const FILE: &str = "hugetlb.2MB.max";
        let mut samples = [idle(OWN, &[(FILE, "8M")]), idle(POD, &[(FILE, "0")])];
        samples[0].latest.huge_pages.insert(FILE.into(), HugePages::default());
        assert_eq!(found(&samples), [""; 0]);
        samples[0].latest.huge_pages.insert(FILE.into(), HugePages { used: 0, failures: 1 });
        assert_eq!(found(&samples), [format!("fail hugepages-exhausted {POD} 0")]);
    }
}
