//! The part of `verify` that comes before a create: values that the runtime or the kernel would
//! refuse with an error that names no cause, or that runtimes read differently.

use oci_spec::runtime::LinuxResources;

use crate::config::Rule;
use crate::limit::{self, Limit};
use crate::node::Node;
use crate::table::Role;
use crate::verdict::{Fault, Judge, RuleRefusal};
use crate::{CgroupVersion, asked};

/// A process's kernel stack and first page tables alone take this much.
const LEAST_MEMORY: u64 = 32 << 10;

pub fn memory(
    resources: &LinuxResources,
    limits: &[Limit],
    node: &Node,
    judge: &mut Judge,
) -> Result<(), RuleRefusal> {
    // Without root, a runtime may ignore every limit.
    if node.rootless {
        return Ok(());
    }
    if let Some(bytes @ ..LEAST_MEMORY) = limit::number(limits, Role::MemoryLimit) {
        let asked = match bytes {
            0 => format!("the memory limit is less than one page, {} bytes", node.page_size),
            _ => format!("the memory limit is {bytes} bytes, in whole pages"),
        };
        let remedy = "raise it; in Kubernetes, 128m means 0.128 bytes and 128Mi means 128 MiB";
        judge.fatal(Fault::new(Rule::Verify, asked, "no process can start in that", remedy))?;
    }
    let pair = resources.memory().as_ref().and_then(|it| it.limit().zip(it.swap()));
    let Some((limit, total)) = pair.filter(|&(limit, total)| 0 < total && total < limit) else {
        return Ok(());
    };
    judge.fatal(Fault::new(
        Rule::Verify,
        format!("memory.swap is {total}, and memory.limit is {limit}"),
        "memory.swap counts memory and swap together, so it cannot be the smaller",
        format!("give the sum, {}; or {limit} for no swap", limit.saturating_add(total)),
    ))
}

/// The shares that the runtime is to be given in place of those that were asked.
pub fn shares(resources: &LinuxResources, judge: &mut Judge) -> Result<Option<u64>, RuleRefusal> {
    let written = resources.cpu().as_ref().and_then(|cpu| cpu.shares());
    let Some((written, nearest)) =
        written.zip(asked::raw_shares(resources)).filter(|(a, b)| a != b)
    else {
        return Ok(None);
    };
    let wrong = "shares go from 2 to 262144, and some runtimes fail on others";
    let fault = Fault::new(
        Rule::Verify,
        format!("cpu.shares is {written}"),
        wrong,
        format!("ask for {nearest}"),
    );
    Ok(judge.repairable(fault, &format!("use {nearest}"))?.then_some(nearest))
}

/// Some runtimes start the container all the same, so these are no reason to refuse.
pub fn ambiguous(resources: &LinuxResources, node: &Node, judge: &mut Judge) {
    if resources.pids().as_ref().is_some_and(|pids| pids.limit() == 0) {
        let wrong = "runc takes that as no limit before 1.4, and as one task from then on";
        judge.report(Fault::new(Rule::Verify, "pids.limit is 0", wrong, "give -1 for no limit"));
    }
    let io = resources.block_io().iter();
    let of_devices =
        io.clone().flat_map(|io| io.weight_device().iter().flatten()).map(|it| it.leaf_weight());
    let mut weights = io.map(|io| io.leaf_weight()).chain(of_devices);
    if weights.any(|weight| weight > Some(0)) {
        let wrong = match node.cgroup {
            CgroupVersion::V2 => "cgroup v2 cannot apply that",
            CgroupVersion::V1 => "only the CFQ scheduler had that, which Linux 5.0 has removed",
        };
        judge.report(Fault::new(Rule::Verify, "the spec sets a leafWeight", wrong, "leave it out"));
    }
}
