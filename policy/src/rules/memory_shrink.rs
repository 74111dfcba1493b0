//! `memory-shrink`: a lower memory limit must not kill the container.

use crate::CgroupVersion;
use crate::config::Rule;
use crate::limit::{Limit, number};
use crate::spec::MemoryLimits;
use crate::table::Role;
use crate::value::MAX;
use crate::verdict::Fault;

/// A container's memory, in bytes. Page cache is left out: the kernel can drop it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryInUse {
    /// The limit in force.
    pub limit: u64,
    /// Anonymous memory and tmpfs, which can only go to swap.
    pub swappable: u64,
    /// Locked pages, huge pages and the kernel's own, which can go nowhere.
    pub pinned: u64,
    pub swapped: u64,
    /// The swap limit in force, as this cgroup version counts it.
    pub swap_limit: u64,
    pub node_free_swap: u64,
}

/// The fault, if the limits lower the memory limit below what the container must keep.
pub fn check(limits: &[Limit], usage: &MemoryInUse, version: CgroupVersion) -> Option<Fault> {
    let limit = number(limits, Role::MemoryLimit).filter(|&limit| limit < usage.limit)?;
    let swap_limit = match number(limits, Role::SwapLimit).unwrap_or(usage.swap_limit) {
        total if version == CgroupVersion::V1 && total != MAX => total.saturating_sub(limit),
        swap => swap,
    };
    let swap_room = swap_limit.saturating_sub(usage.swapped).min(usage.node_free_swap);
    let needed = usage.pinned.saturating_add(usage.swappable.saturating_sub(swap_room));
    (needed > limit).then(|| {
        let asked = format!("the memory limit is to fall to {}", mebibytes(limit));
        let wrong = format!(
            "the container holds {} that it cannot give back, so the old limit stays",
            mebibytes(needed)
        );
        Fault::new(
            Rule::MemoryShrink,
            asked,
            wrong,
            "free memory in the container, ask for more, or restart it",
        )
    })
}

/// What to give a runtime so that it leaves the memory limit as `held` has it, if it would otherwise
/// lower that to one of `written`. The swap limit follows `named`, as far as it can.
pub fn kept_limits(
    held: &[Limit],
    written: impl IntoIterator<Item = u64>,
    named: &[Limit],
    version: CgroupVersion,
) -> Option<MemoryLimits> {
    let limit = number(held, Role::MemoryLimit)?;
    written.into_iter().find(|&written| written < limit)?;
    let (held_swap, named_swap) = (number(held, Role::SwapLimit), number(named, Role::SwapLimit));
    let with_swap = match version {
        CgroupVersion::V1 => held_swap.max(named_swap).map(|total| total.max(limit)),
        CgroupVersion::V2 => named_swap.or(held_swap).map(|swap| swap.saturating_add(limit)),
    };
    Some(MemoryLimits { limit, with_swap })
}

fn mebibytes(bytes: u64) -> String {
    format!("{}.{} MiB", bytes >> 20, ((bytes & 0xf_ffff) * 10) >> 20)
}
