//! What it takes to fix a check. Planning only stages files; it writes nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::{FileProblem, Node};
use cgward_policy::finding::Finding;

/// `None` means that `fix` has nothing to offer, and that the check's own remedy stands.
pub type Planned = Result<Option<FixPlan>, CannotFix>;

#[derive(Debug)]
pub struct FixPlan {
    /// What the plan does, worded to follow "would".
    pub summary: String,
    pub follow_up: FollowUp,
    pub covers: Covers,
}

/// Which of a check's faults a plan fixes.
#[derive(Debug)]
pub enum Covers {
    All,
    Handlers(BTreeSet<String>),
    Findings(Vec<Finding>),
}

impl Covers {
    pub fn includes(&self, fault: &Finding) -> bool {
        let handler = fault.subject.as_ref().and_then(|subject| subject.handler.as_ref());
        match self {
            Self::All => true,
            Self::Handlers(names) => handler.is_some_and(|name| names.contains(name)),
            // A check's own findings have no id yet.
            Self::Findings(all) => all.contains(&Finding { id: String::new(), ..fault.clone() }),
        }
    }
}

/// Why a planned change is not made.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CannotFix(pub String);

impl From<FileProblem> for CannotFix {
    fn from(problem: FileProblem) -> Self {
        Self(format!("{problem}; {}", problem.remedy))
    }
}

/// What makes changed files take effect on a running node.
#[derive(Clone, Debug, Default)]
pub struct FollowUp {
    pub steps: Vec<Step>,
    /// Services that are restarted only with `--restart`.
    pub restarts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    ReloadSystemd,
    /// Holds the delay that logind must report afterwards.
    ReloadLogind(Duration),
    StartPinUnit,
    AddMountOptions(Vec<String>),
}

/// Each of these takes the node as it is once its files have been changed.
impl FollowUp {
    pub fn nothing(_: &Node) -> Self {
        Self::default()
    }

    pub fn reload_systemd(_: &Node) -> Self {
        Self { steps: vec![Step::ReloadSystemd], restarts: Vec::new() }
    }

    pub fn restart_containerd(node: &Node) -> Self {
        Self { steps: Vec::new(), restarts: vec![node.containerd.launch.unit.clone()] }
    }

    pub fn restart_kubelet(node: &Node) -> Self {
        let running = node.kubelet.iter().filter(|kubelet| kubelet.is_running());
        Self { steps: Vec::new(), restarts: running.map(|each| each.launch.unit.clone()).collect() }
    }

    pub fn restart_both(node: &Node) -> Self {
        let mut both = Self::restart_containerd(node);
        both.restarts.extend(Self::restart_kubelet(node).restarts);
        // On k3s, one service runs both.
        both.restarts.dedup();
        both
    }

    pub fn reload_logind(node: &Node) -> Self {
        let reload = node.logind.iter().map(|logind| Step::ReloadLogind(logind.delay.value));
        Self { steps: reload.collect(), ..Self::restart_kubelet(node) }
    }
}
