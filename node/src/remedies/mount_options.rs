//! Gives the cgroup2 mount its options back. No file changes, so there is nothing to undo.

use super::plan::{Covers, FixPlan, FollowUp, Planned, Step};
use crate::doctor::mount_options::{lost, stripped};
use crate::{Node, Root};

pub fn restore(node: &Node, _: &mut Root) -> Planned {
    let (options, _) = lost(node).unwrap_or_default();
    let step = Step::AddMountOptions(options.iter().copied().map(str::to_owned).collect());
    Ok((!options.is_empty()).then(|| FixPlan {
        summary: format!("give cgroup2 back {}", options.join(", ")),
        follow_up: FollowUp { steps: vec![step], restarts: Vec::new() },
        covers: Covers::Findings(vec![stripped(&options)]),
    }))
}
