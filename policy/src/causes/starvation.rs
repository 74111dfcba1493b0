//! A container that waits for a CPU with no quota in the way.

use std::cmp::Reverse;

use super::{CPU_LIMIT, CPU_REQUEST, Cause, Context, listed};
use crate::cpu_list::CpuList;
use crate::finding::Status;
use crate::level::lineage;
use crate::quantity;
use crate::usage::Chain;

pub const ID: &str = "cpu-starved";
/// Everything waits a little on a busy node. These are percentages of the time.
pub const NOTABLE_WAIT: u64 = 25;
const BUSY: u64 = 85;
/// A neighbour that uses less than this many millicores is not worth naming.
const NOTABLE_NEIGHBOUR: u64 = 50;

/// Who used the node's CPUs during a moment.
#[derive(Clone, Debug, Default)]
pub struct Contention {
    /// Each online CPU's number, and the percentage of the time in which it was busy.
    pub cpus: Vec<(usize, u64)>,
    pub users: Vec<CpuUser>,
}

/// A container or a service.
#[derive(Clone, Debug, Default)]
pub struct CpuUser {
    pub name: String,
    pub cgroup: String,
    pub millicores: u64,
    /// `None` for all of them.
    pub cpus: Option<CpuList>,
}

/// Whether it is worth observing the [`Contention`].
pub fn is_suspect(chain: &Chain<'_>) -> bool {
    waited(chain).is_some()
}

/// The kernel counts a wait for quota as one for a CPU too.
fn waited(chain: &Chain<'_>) -> Option<u64> {
    let waited = chain.own.percent(|it| it.details().cpu_wait)?;
    let is_throttled = !chain.throttlings().is_empty();
    (waited >= NOTABLE_WAIT && !is_throttled).then_some(waited)
}

pub fn cause(chain: &Chain<'_>, context: Context<'_>) -> Option<Cause> {
    let (waited, used, contention) = (waited(chain)?, chain.own.millicores()?, context.contention?);
    let cpuset = chain.samples().find_map(|it| it.latest.details().cpus.as_ref());
    let may_use = |cpus: Option<&CpuList>, cpu| cpus.is_none_or(|it| it.has(cpu));
    let (allowed, others): (Vec<_>, Vec<_>) =
        contention.cpus.iter().partition(|(cpu, _)| may_use(cpuset, *cpu));
    let busy = |cpus: &[(usize, u64)]| {
        cpus.iter().map(|(_, it)| it).sum::<u64>().checked_div(cpus.len() as u64)
    };
    busy(&allowed).filter(|&busy| busy >= BUSY)?;
    let what = format!(
        "it waited for a CPU {waited}% of the time, while it used {}",
        quantity::cpus(used)
    );

    let own = &chain.own.path;
    let is_rival = |user: &&CpuUser| {
        user.cgroup != *own
            && user.millicores >= NOTABLE_NEIGHBOUR
            && allowed.iter().any(|(cpu, _)| may_use(user.cpus.as_ref(), *cpu))
    };
    let mut rivals: Vec<&CpuUser> = contention.users.iter().filter(is_rival).collect();
    rivals.sort_by_key(|user| Reverse(user.millicores));
    // Its own threads wait for each other too. That is no fault if it has a fair part of the CPUs.
    let has_little = 3 * used < 1000 * allowed.len() as u64 && 2 * used < 10 * waited;
    let cause = if has_little && rivals.iter().map(|it| it.millicores).sum::<u64>() >= 2 * used {
        by_weight(chain, &what, &rivals)?
    } else if used >= 7 * 100 * allowed.len() as u64
        && busy(&others).is_some_and(|busy| busy < BUSY)
    {
        by_cpuset(chain, &what, cpuset?, contention.cpus.len())?
    } else {
        return None;
    };
    Some(cause.losing(Some(waited)))
}

/// Two cgroups compete by the weights of their ancestors that are siblings.
fn by_weight(chain: &Chain<'_>, what: &str, rivals: &[&CpuUser]) -> Option<Cause> {
    let strongest = rivals.first()?;
    let apart =
        chain.samples().take_while(|it| lineage(&strongest.cgroup).all(|path| path != it.path));
    let (by, weight) = apart.filter_map(|it| Some((it, it.latest.details().cpu_weight?))).last()?;
    let names = rivals.iter().map(|it| format!("{} ({})", it.name, quantity::cpus(it.millicores)));
    let message = format!(
        "{what}; {} CPU weight is {weight}, and the CPUs that it may use went to {}",
        by.level.owner(),
        listed(names)
    );
    let cause = Cause::in_cgroup(ID, Status::Warn, message, chain);
    Some(
        cause
            .bound_by_file(by, "cpu.weight", weight.to_string())
            .with_field(CPU_REQUEST)
            .with_remedy(format!(
                "raise the container's {CPU_REQUEST}, which sets its weight, or move the neighbours"
            )),
    )
}

fn by_cpuset(chain: &Chain<'_>, what: &str, cpuset: &CpuList, of_node: usize) -> Option<Cause> {
    // A cgroup without a set of its own inherits its parent's.
    let same = chain.samples().filter(|it| it.latest.details().cpus.as_ref() == Some(cpuset));
    let by = same.last()?;
    let message = format!(
        "{what}; {} cpuset, {cpuset}, keeps it to {} of the node's {of_node} CPUs, and others had time to spare",
        by.level.owner(),
        cpuset.numbers().count(),
    );
    let cause = Cause::in_cgroup(ID, Status::Warn, message, chain);
    Some(
        cause
            .bound_by_file(by, "cpuset.cpus", cpuset.to_string())
            .with_field(CPU_REQUEST)
            .with_remedy(format!(
                "run fewer threads, or widen the cpuset; under the kubelet's static CPU policy, \
             raise {CPU_REQUEST} and {CPU_LIMIT} together"
            )),
    )
}

#[cfg(test)]
mod tests {
    use super::super::brief;
    use super::*;
    use crate::usage::examples::{OWN, POD, QOS, busy, chain, grow};

    /// It may use CPU 0 of two. `busy_cpus` says how busy each was.
    fn found(used: u64, waited: u64, of_neighbour: u64, busy_cpus: [u64; 2]) -> Option<Cause> {
        let mut samples = [OWN, POD, QOS].map(|path| busy(path, "max 100000", used, 0));
        for (sample, (weight, cpus)) in samples.iter_mut().zip([(7, "0"), (1, "0-1"), (80, "0-1")])
        {
            let details = sample.latest.details_mut();
            (details.cpu_weight, details.cpus) = (Some(weight), CpuList::parse(cpus));
        }
        grow(&mut samples[0], |it| &mut it.cpu_wait, waited * 10_000);
        let user = |name: &str, millicores, cpus| CpuUser {
            name: name.into(),
            cgroup: format!("{QOS}/{name}"),
            millicores,
            cpus: CpuList::parse(cpus),
        };
        let users = vec![user("near", of_neighbour, "0"), user("far", 10 * busy_cpus[1], "1")];
        let contention = Contention { cpus: busy_cpus.into_iter().enumerate().collect(), users };
        cause(&chain(&samples), Context { contention: Some(&contention), ..Context::NONE })
    }

    #[test]
    fn a_low_weight_names_the_neighbours_on_its_cpus_and_the_level_where_they_compete() {
        let cause = found(12, 98, 980, [100, 100]).unwrap();
        assert!(cause.finding.message.ends_with("went to near (980m)"), "{cause:?}");
        assert_eq!(brief([cause]), [format!("warn cpu-starved {POD} 1")]);
    }

    #[test]
    fn a_cpuset_is_too_narrow_only_if_it_waits_while_other_cpus_are_free() {
        assert_eq!(brief(found(990, 99, 0, [100, 5])), [format!("warn cpu-starved {OWN} 0")]);
        assert_eq!([found(990, 2, 0, [100, 5]), found(990, 99, 0, [100, 100])], [None, None]);
    }

    #[test]
    fn a_fair_share_and_a_wait_on_idle_cpus_are_no_starvation() {
        assert_eq!([found(500, 50, 500, [100, 100]), found(12, 40, 300, [35, 5])], [None, None]);
    }
}
