//! What mending a check takes. Planning only stages files, and judges the node that would result.

use std::collections::BTreeSet;
use std::time::Duration;

use cgward_node::Node;
use cgward_node::root::Root;
use cgward_node::source::Problem;
use cgward_policy::finding::Finding;

use super::{controllers, driver, shutdown};

/// Stages the changes on the root. No plan means that there is nothing that it can do.
pub type Planner = fn(&Node, &mut Root) -> Result<Option<Plan>, Refusal>;

const PLANNERS: [(&str, Planner); 6] = [
    ("driver-init-system", driver::switch),
    ("driver-agreement", driver::align),
    ("controllers-available", controllers::release),
    ("controllers-pinned", controllers::pin),
    ("shutdown-delay", shutdown::uncap),
    ("shutdown-inhibitor", shutdown::relock),
];

pub fn planner(check: &str) -> Option<Planner> {
    PLANNERS.iter().find(|(id, _)| *id == check).map(|(_, planner)| *planner)
}

pub fn can_mend(check: &str) -> bool {
    planner(check).is_some()
}

#[derive(Debug)]
pub struct Plan {
    /// What it does, to follow "would".
    pub summary: String,
    pub then: Aftermath,
    pub covers: Covers,
}

/// Which of a check's faults a plan mends.
#[derive(Debug)]
pub enum Covers {
    All,
    Handlers(BTreeSet<String>),
    /// Those for which `doctor` recommends it.
    Recommended,
}

impl Covers {
    pub fn includes(&self, fault: &Finding) -> bool {
        let handler = fault.subject.as_ref().and_then(|subject| subject.handler.as_ref());
        let command = format!("cgward fix {}", fault.id);
        match self {
            Self::All => true,
            Self::Handlers(names) => handler.is_some_and(|name| names.contains(name)),
            Self::Recommended => fault.remedy.as_ref().is_some_and(|text| text.contains(&command)),
        }
    }
}

/// What makes changed files take effect on a running node.
#[derive(Clone, Debug, Default)]
pub struct Aftermath {
    pub steps: Vec<Step>,
    /// Services that are restarted only on request, in this order.
    pub restarts: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    ReloadSystemd,
    /// With the delay that logind must then report.
    ReloadLogind(Duration),
    StartPin,
}

/// Why a change is not made.
#[derive(Debug)]
pub struct Refusal(pub String);

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self(format!("{problem}; {}", problem.remedy))
    }
}

impl Aftermath {
    /// For a check's files, changed in either direction, which leave the node as `next`.
    pub fn of(check: &str, next: &Node) -> Self {
        let containerd = Some(next.containerd.launch.unit.clone());
        let kubelet = next.kubelet.as_ref().filter(|kubelet| kubelet.is_running());
        let kubelet = kubelet.map(|kubelet| kubelet.launch.unit.clone());
        let delay = next.logind.as_ref().ok().map(|logind| Step::ReloadLogind(logind.delay.value));
        let (step, restarts) = match check {
            "driver-init-system" => (None, [containerd, kubelet]),
            "driver-agreement" => (None, [containerd, None]),
            "controllers-available" => (Some(Step::ReloadSystemd), [None, None]),
            "shutdown-delay" => (delay, [kubelet, None]),
            "shutdown-inhibitor" => (None, [kubelet, None]),
            _ => (None, [None, None]),
        };
        Self {
            steps: step.into_iter().collect(),
            restarts: restarts.into_iter().flatten().collect(),
        }
    }
}
