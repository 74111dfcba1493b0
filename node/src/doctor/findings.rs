//! Helpers with which the checks build their findings. `Check::run` fills in the id afterwards.

use std::time::Duration;

use crate::drivers::DriverSetup;
use crate::kubelet::{Kubelet, Settings};
use crate::live::{Live, Observed};
use crate::runtime::Runtime;
use crate::{FileProblem, Node, Origin};
use cgward_policy::finding::{Finding, Status, Subject};

/// A check's findings, or else the single finding that says why the check could not be made.
pub type CheckResult = Result<Vec<Finding>, Box<Finding>>;
type Prerequisite<T> = Result<T, Box<Finding>>;

pub fn finding(status: Status, message: impl Into<String>) -> Finding {
    Finding::new("", status, message)
}

pub fn pass(message: impl Into<String>) -> CheckResult {
    Ok(vec![finding(Status::Pass, message)])
}

/// Returns these findings. If none of them reports a problem, a `pass` with this message comes
/// first.
pub fn or_pass(mut findings: Vec<Finding>, message: impl Into<String>) -> CheckResult {
    if findings.iter().all(|finding| finding.status <= Status::Pass) {
        findings.insert(0, finding(Status::Pass, message));
    }
    Ok(findings)
}

pub fn skip(reason: impl Into<String>) -> Box<Finding> {
    Box::new(finding(Status::Skip, reason))
}

pub fn unknown(reason: impl Into<String>) -> Box<Finding> {
    Box::new(finding(Status::Unknown, reason))
}

pub trait FindingDetails {
    /// Adds the files of these origins to the finding, each once.
    fn at<'a>(self, origins: impl IntoIterator<Item = &'a Origin>) -> Self;
    fn about_handler(self, name: &str) -> Self;
}

impl FindingDetails for Finding {
    fn at<'a>(mut self, origins: impl IntoIterator<Item = &'a Origin>) -> Self {
        for path in origins.into_iter().map(|origin| origin.path.display().to_string()) {
            if !self.files.contains(&path) {
                self.files.push(path);
            }
        }
        self
    }

    fn about_handler(self, name: &str) -> Self {
        self.with_subject(Subject { handler: Some(name.to_owned()), ..Subject::default() })
    }
}

pub fn of_problem(problem: &FileProblem) -> Box<Finding> {
    Box::new(
        finding(problem.status, problem.to_string())
            .at([&problem.origin])
            .with_remedy(&problem.remedy),
    )
}

pub fn of_problems<'a>(
    problems: impl IntoIterator<Item = &'a FileProblem>,
) -> impl Iterator<Item = Finding> {
    problems.into_iter().map(|problem| *of_problem(problem))
}

/// A fault in a handler is only a warning while no pod depends on that handler.
pub fn status_of_handler(node: &Node, name: &str) -> Status {
    if node.depends_on_handler(name) { Status::Fail } else { Status::Warn }
}

/// Skips a check of containerd if the kubelet uses another runtime, or the host has none.
pub fn require_containerd(node: &Node) -> Prerequisite<()> {
    match &node.runtime {
        Runtime::Other { name, source } => {
            Err(skip(format!("the kubelet uses {name} ({source}), not containerd")))
        }
        _ if node.lacks_containerd() => Err(skip("this node has no containerd")),
        _ => Ok(()),
    }
}

pub fn require_live(node: &Node) -> Prerequisite<&Live> {
    node.live.as_ref().ok_or_else(|| skip("needs a running node"))
}

pub fn observed<T>(fact: &Observed<T>) -> Prerequisite<&T> {
    fact.as_ref().map_err(unknown)
}

pub fn require_installed_kubelet(node: &Node) -> Prerequisite<&Kubelet> {
    node.kubelet.as_ref().ok_or_else(|| match node.live {
        Some(_) => skip("this node has no kubelet"),
        None => skip("the sysroot holds no kubelet service and no /var/lib/kubelet/config.yaml"),
    })
}

pub fn require_kubelet(node: &Node) -> Prerequisite<(&Kubelet, &Settings)> {
    let kubelet = require_installed_kubelet(node)?;
    let unread = |_| unknown("the kubelet's settings are not known; see kubelet-config");
    Ok((kubelet, kubelet.settings.as_ref().map_err(unread)?))
}

pub fn require_running(node: &Node) -> Prerequisite<DriverSetup<'_>> {
    require_containerd(node)?;
    node.running()
        .ok_or_else(|| unknown("containerd's handlers are not known; see containerd-config"))
}

/// `1 pod`, `2 pods`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Joins the first few items of a list that may be long.
pub fn first_few(items: impl IntoIterator<Item: ToString>) -> String {
    const SHOWN: usize = 5;
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_at_checked(SHOWN).filter(|(_, rest)| !rest.is_empty()) {
        Some((shown, rest)) => format!("{} and {} more", shown.join(", "), rest.len()),
        None => items.join(", "),
    }
}

pub fn format_duration(duration: Duration) -> String {
    if duration == Duration::from_micros(u64::MAX) {
        "infinity".into()
    } else {
        format!("{duration:?}")
    }
}
