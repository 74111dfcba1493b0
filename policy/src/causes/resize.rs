//! A resize that the kubelet has granted and not carried out.

use super::{CPU_LIMIT, Cause, MEMORY_LIMIT};
use crate::finding::Status;
use crate::pod_limits::{Allocation, Amounts};
use crate::quantity::{self, millicores};
use crate::table::Role;
use crate::usage::Chain;

const ID: &str = "resize-stuck";
/// The kubelet raises a smaller quota to this many millicores, and rounds by less.
const CPU_ROUNDING: u64 = 10;

/// The limits in the container's own cgroup.
pub fn held_by(chain: &Chain<'_>) -> Amounts {
    let [memory, cpu] = [Role::MemoryLimit, Role::CpuQuota].map(|role| chain.own.limit(role));
    Amounts {
        memory: memory.map(|it| it.amount()),
        cpu: cpu.and_then(|it| it.limit.value.bandwidth()),
    }
}

/// `in_spec` is containerd's record. `is_settled` says that no resize has begun in the last seconds.
pub fn cause(
    chain: &Chain<'_>,
    granted: &Allocation,
    in_spec: Amounts,
    is_settled: bool,
) -> Option<Cause> {
    let of_memory = granted.memory.zip(in_spec.memory).filter(|(new, old)| new != old);
    let of_cpu = granted.millicores.zip(in_spec.cpu.map(millicores));
    let of_cpu = of_cpu.filter(|(new, old)| new.abs_diff(*old) > CPU_ROUNDING);
    let (role, field, spell, (new, old)): (_, _, fn(u64) -> String, _) = match of_memory {
        Some(amounts) => (Role::MemoryLimit, MEMORY_LIMIT, quantity::bytes, amounts),
        None => (Role::CpuQuota, CPU_LIMIT, quantity::cpus, of_cpu?),
    };
    let in_use =
        chain.own.latest.details().memory.filter(|&used| of_memory.is_some() && used >= new);
    (is_settled || in_use.is_some()).then_some(())?;
    let mut message = format!(
        "the kubelet has granted a resize of {field} to {}, but the container still has {}",
        spell(new),
        spell(old)
    );
    message.extend(
        in_use.map(|used| format!("; it uses {}, which is more than the new limit", spell(used))),
    );
    let remedy = match in_use {
        Some(_) => format!("free memory, restart the container, or set {field} above what it uses"),
        None => "`kubectl describe pod` gives the reason, under the condition PodResizeInProgress"
            .to_owned(),
    };
    let cause = Cause::in_cgroup(ID, Status::Warn, message, chain).bound_by(chain.own.limit(role)?);
    Some(cause.with_field(field).with_remedy(remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::examples::{OWN, chain, idle};

    #[test]
    fn a_resize_is_stuck_once_it_is_old_or_cannot_fit() {
        let mut own = [idle(OWN, &[("memory.max", "64M"), ("cpu.max", "1000 100000")])];
        own[0].latest.details_mut().memory = Some(40 << 20);
        let said = |mebibytes: u64, millicores, is_settled| {
            let granted = Allocation {
                memory: Some(mebibytes << 20),
                millicores: Some(millicores),
                ..Allocation::default()
            };
            let cause =
                cause(&chain(&own), &granted, Amounts::new(64 << 20, 1000, 100_000), is_settled);
            cause.map(|it| it.finding.message).unwrap_or_default()
        };
        assert!(
            said(24, 10, false)
                .ends_with("still has 64Mi; it uses 40Mi, which is more than the new limit")
        );
        assert!(said(64, 200, true).ends_with("to 200m, but the container still has 10m"));
        assert_eq!([said(96, 10, false), said(64, 1, true)], ["", ""]);
    }
}
