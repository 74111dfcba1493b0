//! One run of `fix`. Each plan is made for the node as the plans before it left it.

use anyhow::{Result, anyhow};
use cgward_node::Node;
use cgward_node::root::Root;
use cgward_policy::finding::{Finding, Status};

use super::plan::{Aftermath, Refusal, can_mend, planner};
use super::steps;
use crate::doctor::Check;
use crate::edit::{Change, Journal, Record};

pub struct Session {
    root: Root,
    node: Node,
    /// `None` in a dry run.
    journal: Option<Journal>,
    /// Each finding, with the services that must restart before it holds.
    findings: Vec<(Finding, Vec<String>)>,
    changes: Vec<Change>,
}

impl Session {
    pub fn new(root: Root, node: Node, journal: Option<Journal>) -> Self {
        Self { root, node, journal, findings: Vec::new(), changes: Vec::new() }
    }

    /// A check that was not named is mentioned only if it has a fault that `fix` knows, or that
    /// keeps `fix` from reading a file.
    pub async fn mend(&mut self, check: &Check, is_named: bool) {
        let mut left = check.run(&self.node);
        let is_fault = |finding: &Finding| matches!(finding.status, Status::Warn | Status::Fail);
        if let Some(planner) = planner(check.id).filter(|_| left.iter().any(is_fault)) {
            let mut staged = self.root.clone();
            let outcome = match planner(&self.node, &mut staged) {
                Ok(None) => Ok(()),
                Err(Refusal(reason)) => Err(anyhow!(reason)),
                Ok(Some(plan)) => {
                    let apply = |journal: &mut Journal, changes: &[Change]| {
                        journal.apply(check.id, changes)
                    };
                    let done =
                        self.carry_out(check.id, &plan.summary, staged, |_| plan.then, apply).await;
                    done.map(|()| left.retain(|each| is_fault(each) && !plan.covers.includes(each)))
                }
            };
            if let Err(error) = outcome {
                for fault in left.iter_mut().filter(|finding| is_fault(finding)) {
                    fault.remedy = Some(format!("not mended: {error:#}"));
                }
            }
        }
        let blocks = check.id.ends_with("-config");
        let matters = |finding: &Finding| match finding.status {
            Status::Skip | Status::Pass => is_named,
            Status::Warn => is_named || can_mend(check.id),
            Status::Unknown | Status::Fail => is_named || can_mend(check.id) || blocks,
        };
        let unknown = left.iter().any(|finding| finding.status == Status::Unknown);
        self.findings.extend(left.into_iter().filter(matters).map(|finding| (finding, Vec::new())));
        if is_named && unknown {
            self.explain_unread();
        }
    }

    /// Names the files, with their lines, that kept a check from being made.
    fn explain_unread(&mut self) {
        let checks = crate::doctor::CHECKS.iter().filter(|check| check.id.ends_with("-config"));
        for finding in checks.flat_map(|check| check.run(&self.node)) {
            if finding.status > Status::Warn
                && !self.findings.iter().any(|(seen, _)| *seen == finding)
            {
                self.findings.push((finding, Vec::new()));
            }
        }
    }

    pub async fn undo(&mut self, record: &Record) {
        let id = &record.purpose;
        let mut staged = self.root.clone();
        let take_back =
            |journal: &mut Journal, changes: &[Change]| journal.take_back(record, changes);
        let done = match record.stage_undo(&mut staged) {
            Ok(()) => {
                let then = |next: &Node| Aftermath::of(id, next);
                self.carry_out(id, "restore the earlier files", staged, then, take_back).await
            }
            Err(error) => Err(error),
        };
        if let Err(error) = done {
            let mut finding = Finding::new(id, Status::Fail, format!("not undone: {error:#}"));
            finding.files = paths(&record.changes);
            let remedy = "put that right and undo again, or change the files back by hand";
            self.findings.push((finding.with_remedy(remedy), Vec::new()));
        }
    }

    /// An error means that no file was changed.
    async fn carry_out(
        &mut self,
        id: &str,
        summary: &str,
        staged: Root,
        then: impl FnOnce(&Node) -> Aftermath,
        write: impl FnOnce(&mut Journal, &[Change]) -> Result<()>,
    ) -> Result<()> {
        let next = self.node.reread(&staged);
        if let Some(reason) = self.node.switch_under_pods(&next) {
            return Err(anyhow!("{reason}; drain the node first"));
        }
        let changes = Change::between(&self.root, &staged)?;
        let then = if self.root.is_live() { then(&next) } else { Aftermath::default() };
        let mut finding = Finding::new(id, Status::Warn, format!("would {summary}"));
        finding.files = paths(&changes);
        if let Some(journal) = &mut self.journal {
            write(journal, &changes)?;
            let verb =
                if changes.is_empty() && then.steps.is_empty() { "left to do" } else { "done" };
            (finding.status, finding.message) = (Status::Pass, format!("{verb}: {summary}"));
            for step in then.steps {
                let seen = steps::take(step).await.unwrap_or_else(|error| {
                    finding.status = Status::Fail;
                    format!("but {error:#}")
                });
                finding.message += &format!("; {seen}");
            }
        }
        self.findings.push((finding, then.restarts));
        self.changes.extend(changes);
        (self.root, self.node) = (staged, next);
        Ok(())
    }

    /// Restarts each service once if asked to, containerd first; else says which need it.
    pub async fn finish(mut self, may_restart: bool) -> (Vec<Finding>, Vec<Change>) {
        let mut units: Vec<String> =
            self.findings.iter().flat_map(|(_, units)| units.clone()).collect();
        units.sort_by_key(|unit| (*unit != self.node.containerd.launch.unit, unit.clone()));
        units.dedup();
        let mut outcomes = Vec::new();
        for unit in units.iter().filter(|_| may_restart && self.journal.is_some()) {
            let outcome = self.restart(unit).await;
            let has_failed = outcome.is_err();
            outcomes.push((unit, outcome));
            if has_failed {
                break;
            }
        }
        for (finding, needed) in &mut self.findings {
            needed.dedup();
            for (unit, outcome) in outcomes.iter().filter(|(unit, _)| needed.contains(unit)) {
                finding.message = finding.message.replacen("left to do", "done", 1);
                finding.message += &match outcome {
                    Ok(()) => format!("; restarted {unit}"),
                    Err(error) => {
                        finding.status = Status::Fail;
                        format!("; but {error:#}")
                    }
                };
            }
            needed.retain(|unit| {
                !outcomes.iter().any(|(done, outcome)| *done == unit && outcome.is_ok())
            });
            if !needed.is_empty() {
                finding.status = finding.status.max(Status::Warn);
                finding.remedy = Some(format!("`systemctl restart {}`", needed.join(" ")));
            }
        }
        (self.findings.into_iter().map(|(finding, _)| finding).collect(), self.changes)
    }

    /// A restart also loads whatever others have written, which must not switch a driver either.
    async fn restart(&self, unit: &str) -> Result<()> {
        if let Some(reason) = self.node.restart_under_pods() {
            return Err(anyhow!("{unit} was not restarted: {reason}"));
        }
        steps::restart(unit).await
    }
}

fn paths(changes: &[Change]) -> Vec<String> {
    changes.iter().map(|change| change.path.display().to_string()).collect()
}
