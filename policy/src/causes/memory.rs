//! Time that a container loses for want of memory, although nothing is killed.

use std::time::Duration;

use super::{
    Cause, Context, MEMORY_LIMIT, MEMORY_REQUEST, NOT_THE_KUBELETS, NOTABLE_WAIT, is_the_pods_own,
    times,
};
use crate::finding::Status;
use crate::level::Level;
use crate::quantity;
use crate::table::Role;
use crate::text::span;
use crate::usage::{Chain, Sample};

pub const THRASHING: &str = "memory-thrashing";
pub const STALLED: &str = "memory-stalled";
pub const SWAPPING: &str = "swapping";
/// Fewer pages in a sample are an odd file or variable that is needed again.
const NOTABLE_REFAULTS: u64 = 16;
const SMALLEST_PAGE: u64 = 4096;

pub fn causes(chain: &Chain<'_>, context: Context<'_>) -> Vec<Cause> {
    let stalls: Vec<Cause> = chain.samples().filter_map(|it| stall(chain, it, context)).collect();
    // What `memory.high` pushes out comes back too, and the remedy is the stall's.
    if stalls.iter().any(|cause| !cause.is_past) {
        return stalls;
    }
    stalls.into_iter().chain(thrashing(chain)).chain(swapping(chain)).collect()
}

/// What reading `pages` back has cost, if that matters: the percentage of the time, where the kernel
/// measures it, and the start of a sentence.
fn cost_of_paging(own: &Sample, pages: u64) -> Option<(Option<u64>, String)> {
    // The wait for a page counts as one for memory only if the page was in active use, else for I/O.
    let for_memory = own.percent(|it| it.details().memory_wait);
    let lost = for_memory.map(|it| it.max(own.percent(|it| it.details().io_wait).unwrap_or(0)));
    // On a fast disk, much of the cost is CPU time, which is no wait.
    let all = own.latest.details().memory;
    let rereads_all = all.is_some_and(|all| pages.saturating_mul(SMALLEST_PAGE) >= all);
    let is_costly = for_memory != Some(0) && (lost >= Some(NOTABLE_WAIT) || rereads_all);
    let waited = lost.map(|lost| format!("waited {lost}% of the time, and ")).unwrap_or_default();
    let what = format!("it {waited}read back {pages} pages in {}", span(own.elapsed()?));
    (pages >= NOTABLE_REFAULTS && is_costly).then_some((lost, what))
}

/// A file that is read once fills the limit too, but none of its pages is needed again.
fn thrashing(chain: &Chain<'_>) -> Option<Cause> {
    let (lost, what) =
        cost_of_paging(chain.own, chain.own.growth(|it| it.details().file_refaults)?)?;
    Some(of_reclaim(THRASHING, &format!("{what} from files that"), chain).losing(lost))
}

/// Pages that only lie in swap cost nothing.
fn swapping(chain: &Chain<'_>) -> Option<Cause> {
    let (lost, what) =
        cost_of_paging(chain.own, chain.own.growth(|it| it.details().anon_refaults)?)?;
    let in_swap = quantity::bytes(chain.own.latest.details().swap.filter(|&it| it > 0)?);
    Some(
        of_reclaim(SWAPPING, &format!("{what} from the {in_swap} in swap that"), chain)
            .losing(lost),
    )
}

/// `what` is a sentence that lacks only who pushed the pages out.
fn of_reclaim(id: &str, what: &str, chain: &Chain<'_>) -> Cause {
    let bound = chain.reclaiming();
    let by = bound.map_or("the kernel, with no limit reached,".to_owned(), |bound| {
        format!("{} memory limit of {}", bound.by.level.owner(), bound.text())
    });
    let mut cause =
        Cause::in_cgroup(id, Status::Warn, format!("{what} {by} had pushed out"), chain);
    cause.finding.level = Some(Level::Node);
    let cause = match bound {
        Some(bound) => cause.bound_by(bound),
        None => cause,
    };
    if cause.finding.level != Some(Level::Node) {
        return cause.advising_to_raise(MEMORY_LIMIT, "memory limit");
    }
    cause.with_field(MEMORY_REQUEST).with_remedy(format!(
        "the node is short of memory: raise {MEMORY_REQUEST} of the pods that use more than they request; \
         `cgward tree --sort memory` lists them"
    ))
}

fn stall(chain: &Chain<'_>, sample: &Sample, context: Context<'_>) -> Option<Cause> {
    let (high, details) = (sample.limit(Role::MemoryHigh)?, sample.latest.details());
    let count = details.own_stalls.filter(|&count| count > 0)?;
    let lost = chain.own.percent(|it| it.details().memory_wait);
    let is_reached = sample.growth(|it| it.details().own_stalls) > Some(0)
        || details.memory > Some(high.amount());
    // Clean page cache is dropped there at no cost.
    let is_going_on = is_reached && lost.is_none_or(|lost| lost >= NOTABLE_WAIT);
    let in_all = chain.own.latest.details().memory_wait;
    let cost = match (lost, in_all) {
        (Some(lost), _) if is_going_on => format!("it waited for memory {lost}% of the time"),
        (_, Some(lost)) if is_the_pods_own(sample) && context.has_lost_much(lost) => {
            format!(
                "since it started, it has waited {} for memory",
                span(Duration::from_micros(lost))
            )
        }
        (None, _) if is_going_on => "each time, the kernel slows the processes down".to_owned(),
        _ => return None,
    };
    let (owner, amount) = (sample.level.owner(), high.text());
    let message =
        format!("{owner} memory.high of {amount} was reached {}, and {cost}", times(count));
    let cause = Cause::in_cgroup(STALLED, Status::Warn, message, chain).bound_by(high);
    let cause = match sample.level {
        Level::Container => cause.with_field(MEMORY_REQUEST).with_remedy(format!(
            "raise the container's {MEMORY_REQUEST} or its limit, from which the kubelet derives it; \
             if the container did not ask for it, `cgward drift` shows that"
        )),
        _ => cause.with_remedy(NOT_THE_KUBELETS),
    };
    Some(Cause { is_past: !is_going_on, ..cause.losing(lost.filter(|_| is_going_on)) })
}

#[cfg(test)]
mod tests {
    use super::super::brief;
    use super::*;
    use crate::usage::examples::{NODE, OWN, POD, chain, grow, idle};

    fn found(samples: &[Sample]) -> Vec<String> {
        brief(causes(&chain(samples), Context::NONE))
    }

    /// The pod's limit, which equals the container's, is reached.
    fn reclaimed(waited_percent: u64, file_refaults: u64, anon_refaults: u64) -> [Sample; 2] {
        let [mut own, mut pod] = [OWN, POD].map(|path| idle(path, &[("memory.max", "24M")]));
        grow(&mut pod, |it| &mut it.own_reclaims, 100);
        grow(&mut own, |it| &mut it.memory_wait, waited_percent * 10_000);
        grow(&mut own, |it| &mut it.file_refaults, file_refaults);
        grow(&mut own, |it| &mut it.anon_refaults, anon_refaults);
        own.latest.details_mut().swap = Some(8 << 20);
        own.latest.details_mut().memory = Some(24 << 20);
        [own, pod]
    }

    #[test]
    fn paging_needs_both_refaults_and_a_wait() {
        assert_eq!(
            found(&reclaimed(40, 5000, 0)),
            [format!("warn memory-thrashing {OWN} 25165824")]
        );
        assert_eq!(found(&reclaimed(40, 0, 5000)), [format!("warn swapping {OWN} 25165824")]);
        assert_eq!(found(&reclaimed(40, 0, 0)), [""; 0]);
        assert_eq!(found(&reclaimed(3, 5000, 5000)), [""; 0]);
        assert_eq!(found(&reclaimed(3, 50_000, 0)).len(), 1);
    }

    #[test]
    fn without_the_time_lost_only_heavy_paging_counts() {
        for (pages, causes) in [(5000, 0), (50_000, 1)] {
            let mut samples = reclaimed(0, pages, 0);
            samples[0].latest.details_mut().memory_wait = None;
            assert_eq!(found(&samples).len(), causes);
        }
    }

    #[test]
    fn with_no_limit_reached_it_is_the_nodes() {
        let causes = causes(&chain(&reclaimed(40, 5000, 0)[..1]), Context::NONE);
        assert_eq!(
            (causes[0].finding.level, causes[0].field.as_deref()),
            (Some(Level::Node), Some(MEMORY_REQUEST))
        );
    }

    #[test]
    fn memory_high_counts_only_where_it_costs_time() {
        let (mut own, mut node) = (idle(OWN, &[]), idle(NODE, &[("memory.high", "1G")]));
        grow(&mut node, |it| &mut it.own_stalls, 4);
        grow(&mut own, |it| &mut it.memory_wait, 10_000);
        assert_eq!(found(&[own.clone(), node.clone()]), [""; 0]);
        grow(&mut own, |it| &mut it.memory_wait, 3_000_000);
        assert_eq!(
            found(&[own.clone(), node.clone()]),
            [format!("warn memory-stalled {NODE} 1073741824")]
        );
        // Another pod may have reached it, long ago.
        node.earlier = node.latest.clone();
        assert_eq!(found(&[own, node]), [""; 0]);
    }
}
