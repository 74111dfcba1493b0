//! One run of `fix`. Each plan is made for the node as the plans before it left it.

use anyhow::{Result, bail};
use cgward_node::layout::is_in_image;
use cgward_node::{Node, Root};
use cgward_policy::finding::{Finding, Status};

use super::steps;
use crate::options::Global;
use cgward_node::doctor::{CHECKS, Check};
use cgward_node::edit::{Change, Purpose, UndoEntry, UndoLog};
use cgward_node::remedies::plan::FollowUp;
use cgward_node::remedies::{self, Remedy};

pub struct Session<'a> {
    global: &'a Global,
    root: Root,
    node: Node,
    /// `None` in a dry run.
    journal: Option<UndoLog>,
    outcomes: Vec<Outcome>,
    changes: Vec<Change>,
}

struct Outcome {
    finding: Finding,
    /// `None` for a finding that `doctor` made, and that `fix` only passes on.
    progress: Option<Progress>,
    /// The services that have yet to restart before the change takes effect.
    restarts: Vec<String>,
}

enum Progress {
    Planned,
    /// The files were already right, so the fix consists of restarts alone.
    OnlyRestarts,
    Done,
}

impl Outcome {
    fn passed_on(finding: Finding) -> Self {
        Self { finding, progress: None, restarts: Vec::new() }
    }

    fn into_finding(self) -> Finding {
        let Self { mut finding, progress, restarts } = self;
        let prefix = match progress {
            None => "",
            Some(Progress::Planned) => "would ",
            Some(Progress::OnlyRestarts) if !restarts.is_empty() => "left to do: ",
            Some(Progress::OnlyRestarts | Progress::Done) => "done: ",
        };
        finding.message.insert_str(0, prefix);
        if !restarts.is_empty() {
            finding.status = finding.status.max(Status::Warn);
            finding.remedy = Some(format!("`systemctl restart {}`", restarts.join(" ")));
        }
        finding
    }
}

fn is_fault(finding: &Finding) -> bool {
    matches!(finding.status, Status::Warn | Status::Fail)
}

impl<'a> Session<'a> {
    pub fn new(global: &'a Global, root: Root, node: Node, journal: Option<UndoLog>) -> Self {
        Self { global, root, node, journal, outcomes: Vec::new(), changes: Vec::new() }
    }

    /// Fixes one check. Unless the operator named it, it is reported only if `fix` has a remedy for
    /// it, or if it failed to read a configuration.
    pub async fn fix(&mut self, check: &Check, is_named: bool) {
        let mut left = check.run(&self.node);
        let config = self.node.config();
        left.retain(|finding| is_named || !config.ignores(finding));
        let remedy = remedies::for_check(check.id);
        if let Some(remedy) = remedy.filter(|_| left.iter().any(is_fault))
            && let Err(error) = self.apply(check.id, remedy, &mut left).await
        {
            for fault in left.iter_mut().filter(|finding| is_fault(finding)) {
                fault.remedy = Some(format!("not fixed: {error:#}"));
            }
        }
        let is_reported = |finding: &Finding| match finding.status {
            Status::Skip | Status::Pass => is_named,
            Status::Warn => is_named || remedy.is_some(),
            Status::Unknown | Status::Fail => is_named || remedy.is_some() || check.is_of_config,
        };
        let is_unknown = left.iter().any(|finding| finding.status == Status::Unknown);
        self.outcomes.extend(left.into_iter().filter(is_reported).map(Outcome::passed_on));
        if is_named && is_unknown {
            self.report_bad_configs();
        }
    }

    /// Applies a remedy, and leaves in `findings` only the faults that it did not fix.
    async fn apply(&mut self, id: &str, remedy: Remedy, findings: &mut Vec<Finding>) -> Result<()> {
        let mut staged = self.root.clone();
        let Some(plan) = (remedy.plan)(&self.node, &mut staged)? else { return Ok(()) };
        if let Some(path) = staged.staged().keys().find(|path| is_in_image(path)) {
            bail!(
                "{} is part of the system's image; make the change in a copy under /etc",
                path.display()
            );
        }
        let purpose = Purpose::Fix(id.to_owned());
        let write = |journal: &mut UndoLog, changes: &[Change]| journal.apply(&purpose, changes);
        self.carry_out(id, &plan.summary, staged, |_| plan.follow_up, write).await?;
        findings.retain(|each| is_fault(each) && !plan.covers.includes(each));
        Ok(())
    }

    /// Names the files, with their lines, that kept a check from being made.
    fn report_bad_configs(&mut self) {
        let checks = CHECKS.iter().filter(|check| check.is_of_config);
        for finding in checks.flat_map(|check| check.run(&self.node)) {
            let is_new = self.outcomes.iter().all(|earlier| earlier.finding != finding);
            if finding.status > Status::Warn && is_new {
                self.outcomes.push(Outcome::passed_on(finding));
            }
        }
    }

    /// Undoes a record that `fix` made for the check `id`.
    pub async fn undo(&mut self, id: &str, record: &UndoEntry) {
        let Some(remedy) = remedies::for_check(id) else { return };
        let mut staged = self.root.clone();
        let write = |journal: &mut UndoLog, changes: &[Change]| journal.undo(record, changes);
        let undone = async {
            record.stage_undo(&mut staged)?;
            self.carry_out(id, "restore the earlier files", staged, remedy.after_undo, write).await
        };
        if let Err(error) = undone.await {
            let mut finding = Finding::new(id, Status::Fail, format!("not undone: {error:#}"));
            finding.files = record.changes.iter().map(Change::name).collect();
            let remedy = "put that right and undo again, or change the files back by hand";
            self.outcomes.push(Outcome::passed_on(finding.with_remedy(remedy)));
        }
    }

    /// Writes the staged files and makes them take effect. An error means that no file was changed.
    async fn carry_out(
        &mut self,
        id: &str,
        summary: &str,
        staged: Root,
        follow_up: impl FnOnce(&Node) -> FollowUp,
        write: impl FnOnce(&mut UndoLog, &[Change]) -> Result<()>,
    ) -> Result<()> {
        let next = self.node.reread(&staged);
        if let Some(reason) = self.node.switch_under_pods(&next) {
            bail!("{reason}; drain the node first");
        }
        let changes = Change::between(&self.root, &staged)?;
        let FollowUp { steps, restarts } =
            if self.root.is_live() { follow_up(&next) } else { FollowUp::default() };
        let mut finding = Finding::new(id, Status::Warn, summary);
        finding.files = changes.iter().map(Change::name).collect();
        let mut progress = Progress::Planned;
        if let Some(journal) = &mut self.journal {
            write(journal, &changes)?;
            let is_idle = changes.is_empty() && steps.is_empty();
            progress = if is_idle { Progress::OnlyRestarts } else { Progress::Done };
            finding.status = Status::Pass;
            for step in steps {
                add_result(&mut finding, &steps::take(step, self.global).await);
            }
        }
        self.outcomes.push(Outcome { finding, progress: Some(progress), restarts });
        self.changes.extend(changes);
        (self.root, self.node) = (staged, next);
        Ok(())
    }

    /// With `may_restart`, restarts each service that needs it once, containerd first.
    pub async fn finish(mut self, may_restart: bool) -> (Vec<Finding>, Vec<Change>) {
        let mut units: Vec<_> = self.outcomes.iter().flat_map(|o| o.restarts.clone()).collect();
        units.sort_by_key(|unit| (*unit != self.node.containerd.launch.unit, unit.clone()));
        units.dedup();
        for unit in units.iter().filter(|_| may_restart && self.journal.is_some()) {
            let result = self.restart(unit).await;
            for outcome in self.outcomes.iter_mut().filter(|each| each.restarts.contains(unit)) {
                add_result(&mut outcome.finding, &result);
                outcome.restarts.retain(|waiting| waiting != unit || result.is_err());
            }
            if result.is_err() {
                break;
            }
        }
        (self.outcomes.into_iter().map(Outcome::into_finding).collect(), self.changes)
    }

    /// A restart also loads whatever others have written, which must not switch a driver either.
    async fn restart(&self, unit: &str) -> Result<String> {
        if let Some(reason) = self.node.restart_under_pods() {
            bail!("{unit} was not restarted: {reason}");
        }
        cgward_host::manager::restart(unit).await?;
        Ok(format!("restarted {unit}"))
    }
}

fn add_result(finding: &mut Finding, result: &Result<String>) {
    match result {
        Ok(seen) => finding.message += &format!("; {seen}"),
        Err(error) => {
            finding.status = Status::Fail;
            finding.message += &format!("; but {error:#}");
        }
    }
}
