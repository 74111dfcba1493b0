//! What a running container is refused: a process, a huge page or a file.

use super::{Cause, NOT_THE_KUBELETS, is_the_pods_own, times};
use crate::finding::Status;
use crate::level::Level;
use crate::table::Role;
use crate::usage::{Bound, Chain, OpenFiles, Sample};
use crate::value::MAX;

pub const PIDS: &str = "pids-exhausted";
pub const HUGE_PAGES: &str = "hugepages-exhausted";
pub const FILES: &str = "files-exhausted";

pub fn causes(chain: &Chain<'_>) -> impl Iterator<Item = Cause> {
    pids(chain).into_iter().chain(huge_pages(chain)).chain(open_files(chain))
}

/// From 90% of a limit.
pub fn is_nearly_full(used: u64, limit: u64) -> bool {
    used.saturating_mul(10) >= limit.saturating_mul(9)
}

fn pids(chain: &Chain<'_>) -> Option<Cause> {
    let is_nearly_full =
        |bound: &Bound<'_>| is_nearly_full(bound.by.latest.pids.unwrap_or(0), bound.amount());
    let bounds = || chain.samples().filter_map(|sample| sample.limit(Role::PidsLimit));
    let counted_by_the_limit = bounds().find_map(|bound| {
        let count = bound.by.latest.details().forks_refused_by_it.filter(|&count| count > 0)?;
        let is_recent = bound.by.growth(|it| it.details().forks_refused_by_it) > Some(0)
            || is_nearly_full(&bound);
        (is_recent || is_the_pods_own(bound.by)).then_some((bound, count))
    });
    // An older kernel does not say which limit refused, so it is one that has been reached.
    let counted_by_the_container = || {
        let count = chain.own.latest.details().forks_refused_to_it.filter(|&count| count > 0)?;
        let reached =
            bounds().find(|bound| bound.by.latest.details().most_pids >= Some(bound.amount()));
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
    let cause = Cause::in_cgroup(PIDS, status, message, chain).bound_by(bound).with_remedy(remedy);
    Some(Cause { is_past: !is_nearly_full(&bound), ..cause })
}

fn huge_pages(chain: &Chain<'_>) -> Vec<Cause> {
    let of_size = |file: &String| {
        let pages = |sample: &Sample| {
            sample.latest.details().huge_pages.get(file).copied().unwrap_or_default()
        };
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
        let cause = Cause::in_cgroup(HUGE_PAGES, Status::Fail, message, chain).bound_by(bound);
        Some(Cause { is_past: true, ..cause.with_field("resources.limits").with_remedy(remedy) })
    };
    // A container whose runtime leaves the controller off is limited by its pod's files.
    let files =
        chain.samples().map(|it| &it.latest.details().huge_pages).find(|files| !files.is_empty());
    files.into_iter().flat_map(|files| files.keys()).filter_map(of_size).collect()
}

/// This limit is a process's, not a cgroup's.
fn open_files(chain: &Chain<'_>) -> Option<Cause> {
    let OpenFiles { pid, process, open, soft_limit, hard_limit } =
        chain.own.latest.details().open_files.as_ref()?;
    // A sandboxed helper sets its own limit to zero, and keeps the files that it had.
    (is_nearly_full(*open, *soft_limit) && open <= soft_limit && *open > 0).then_some(())?;
    let status = if open == soft_limit { Status::Fail } else { Status::Warn };
    let message =
        format!("{process} (pid {pid}) has {open} files open, and its limit is {soft_limit}");
    let remedy = match hard_limit > soft_limit {
        true => format!(
            "have the program raise its soft limit, as `ulimit -n` does, up to {hard_limit}; no field of a Pod \
             sets it, and it comes from LimitNOFILE in containerd's unit"
        ),
        false => {
            "close files, or raise LimitNOFILE in containerd's unit; no field of a Pod sets it"
                .to_owned()
        }
    };
    let cause = Cause::in_cgroup(FILES, status, message, chain).with_remedy(remedy);
    Some(cause.bound_by_file(chain.own, "RLIMIT_NOFILE", soft_limit.to_string()))
}

#[cfg(test)]
mod tests {
    use super::super::brief;
    use super::*;
    use crate::usage::HugePages;
    use crate::usage::examples::{NODE, OWN, POD, chain, idle};

    fn found(samples: &[Sample]) -> Vec<String> {
        brief(causes(&chain(samples)))
    }

    fn with_pids(path: &str, limit: &str, used: u64) -> Sample {
        let mut sample = idle(path, &[("pids.max", limit)]);
        sample.latest.pids = Some(used);
        sample
    }

    #[test]
    fn a_refused_fork_goes_to_the_limit_that_was_reached() {
        let mut samples =
            [with_pids(OWN, "9", 1), with_pids(POD, "20", 2), with_pids(NODE, "99", 50)];
        assert_eq!(found(&samples), [""; 0]);
        (
            samples[0].latest.details_mut().forks_refused_to_it,
            samples[1].latest.details_mut().most_pids,
        ) = (Some(1), Some(20));
        assert_eq!(found(&samples), [format!("fail pids-exhausted {POD} 20")]);
    }

    #[test]
    fn other_pods_old_troubles_are_not_this_ones() {
        let mut node = with_pids(NODE, "27", 5);
        for reading in [&mut node.earlier, &mut node.latest] {
            reading.details_mut().forks_refused_by_it = Some(3);
        }
        assert_eq!(found(&[idle(OWN, &[]), node]), [""; 0]);
        let nearly = [idle(OWN, &[]), with_pids(NODE, "27", 26)];
        assert_eq!(found(&nearly), [format!("warn pids-exhausted {NODE} 27")]);
    }

    #[test]
    fn a_low_limit_on_files_matters_only_when_it_is_nearly_used_up() {
        let with_files = |open, soft_limit| {
            let mut own = idle(OWN, &[]);
            let files =
                OpenFiles { pid: 7, process: "db".into(), open, soft_limit, hard_limit: 4096 };
            own.latest.details_mut().open_files = Some(files);
            found(&[own]).concat()
        };
        assert_eq!(with_files(1024, 1024), format!("fail files-exhausted {OWN} 1024"));
        assert_eq!(with_files(1000, 1024), format!("warn files-exhausted {OWN} 1024"));
        assert_eq!([with_files(20, 1024), with_files(5, 0), with_files(0, 0)], [""; 3]);
    }

    #[test]
    fn a_refused_huge_page_goes_to_the_limit_with_the_least_room() {
        const FILE: &str = "hugetlb.2MB.max";
        let mut samples = [idle(OWN, &[(FILE, "8M")]), idle(POD, &[(FILE, "0")])];
        samples[0].latest.details_mut().huge_pages.insert(FILE.into(), HugePages::default());
        assert_eq!(found(&samples), [""; 0]);
        samples[0]
            .latest
            .details_mut()
            .huge_pages
            .insert(FILE.into(), HugePages { used: 0, failures: 1 });
        assert_eq!(found(&samples), [format!("fail hugepages-exhausted {POD} 0")]);
    }
}
