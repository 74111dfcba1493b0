//! The warnings that nearly every container of a healthy node has under the stock shim. They say
//! something of the node, so the text gives each once and holds it against no container.

use crate::drift::{Problem, Row};
use crate::finding::{Finding, Status};
use crate::table::Role;

/// On cgroup v2 these limit nothing but swap. The file of v1 counts memory too.
const SWAP_FILES: [&str; 3] = ["memory.swap.max", "memory.zswap.max", "memory.zswap.writeback"];

/// Whether the node has swap. `Unknown` is judged as `On`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swap {
    On,
    Off,
    Unknown,
}

impl Swap {
    pub fn leaves_idle(self, row: &Row<'_>) -> bool {
        self == Self::Off && SWAP_FILES.contains(&row.file.name.as_str())
    }
}

/// It stays a warning, so that `fix` and the agent still keep the limit for the day that swap is on.
pub fn finding(row: &Row<'_>, swap: Swap) -> Option<Finding> {
    let problem = row.problem.as_ref()?;
    let (message, remedy) = match problem {
        Problem::UnitCannotHold if row.file.role == Role::OomGroup => (
            "it holds now, but a reload resets it; an OOM kill then ends one process, and the container runs on without it",
            "if a workload must restart as a whole, use the cgward handler or the NRI plugin \
             (`cgward agent --nri --nri-enforce`), or let `cgward agent --repair` restore this",
        ),
        Problem::Lost | Problem::LostOrResized | Problem::ReloadChanges | Problem::UnitStale
            if swap.leaves_idle(row) =>
        {
            (
                "it does not outlast a reload, which has no effect while this node has no swap",
                "none is needed; if you turn swap on, run `cgward fix --all`, \
                 and use the cgward handler or the NRI plugin for new pods",
            )
        }
        _ => return None,
    };
    Some(Finding::new(problem.id().name(), Status::Warn, message).with_remedy(remedy))
}
