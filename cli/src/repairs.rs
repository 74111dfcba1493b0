//! Runs the guard's repairs for `fix` and the agent, and puts their outcomes into words.

use cgward_guard::apply::intent::{self, Interrupted};
use cgward_guard::apply::{Gate, Scope};
use cgward_guard::observe::Observation;
use cgward_guard::repair::{Repair, RepairOutcome, SETTLE, repair};
use cgward_host::LiveHost;
use cgward_inventory::survey::{Survey, Target};
use cgward_policy::devices::list;
use cgward_policy::finding::{Finding, Status, Subject};
use cgward_policy::reconcile::Action;
use cgward_policy::unit::Setting;
use cgward_policy::value::Value;

pub const ID: &str = "drift";

/// Says in a repair's finding what it was made on.
pub fn about(finding: Finding, target: Target<'_>, cgroup: &str) -> Finding {
    let subject = Some(target.subject().clone()).filter(|subject| *subject != Subject::default());
    Finding { subject, level: Some(target.level()), cgroup: Some(cgroup.to_owned()), ..finding }
}

pub async fn repair_target(
    gate: &Gate<'_>,
    survey: &Survey<'_>,
    target: Target<'_>,
    first: Observation,
    scope: Scope<'_>,
) -> Repair {
    repair(gate, first, || survey.look_before_write(target), scope, SETTLE).await
}

/// Cleans up after repairs that were killed, and says what came of that.
pub async fn recover(dry_run: bool) -> Vec<Finding> {
    let describe = |Interrupted { target, failures }| {
        let what = format!("an interrupted repair of {target}");
        match (failures.is_empty(), dry_run) {
            (true, true) => Finding::new(ID, Status::Warn, format!("would clean up after {what}")),
            (true, false) => Finding::new(ID, Status::Pass, format!("done: clean up after {what}")),
            (false, _) => {
                let message = format!("cannot clean up after {what}: {}", failures.join("; "));
                Finding::new(ID, Status::Fail, message)
            }
        }
    };
    match intent::recover(&LiveHost::TOOL, dry_run).await {
        Ok(interrupted) => interrupted.into_iter().map(describe).collect(),
        Err(error) => {
            let message =
                format!("cannot look for interrupted repairs in {}: {error}", intent::DIRECTORY);
            vec![Finding::new(ID, Status::Unknown, message)]
        }
    }
}

pub fn outcome(Repair { applied, outcome, .. }: &Repair) -> Vec<Finding> {
    let actions = &applied.actions;
    let steps = summary(actions).unwrap_or_else(|| "repair it".to_owned());
    let result = match outcome {
        RepairOutcome::NothingToDo => None,
        RepairOutcome::Done => Some((Status::Pass, format!("done: {steps}"))),
        RepairOutcome::Failed(failures) => {
            Some((Status::Fail, format!("tried to {steps}; {}", failures.join("; "))))
        }
        RepairOutcome::Unknown(why) => {
            Some((Status::Unknown, format!("tried to {steps}, with an unknown result: {why}")))
        }
        RepairOutcome::Stopped(why) => Some((Status::Skip, format!("did not {steps}: {why}"))),
        RepairOutcome::Gone => {
            Some((Status::Skip, "it ended or left its cgroup during the repair".to_owned()))
        }
    };
    let result = result.map(|(status, message)| Finding::new(ID, status, message));
    postponed(actions).into_iter().chain(result).collect()
}

pub fn postponed(actions: &[Action]) -> Option<Finding> {
    actions.iter().find_map(|action| match action {
        Action::PostponeMemory(Some(fault)) => {
            let message = format!("{}; {}", fault.asked, fault.wrong);
            Some(Finding::new(fault.rule.id(), Status::Warn, message).with_remedy(&fault.remedy))
        }
        Action::PostponeMemory(None) => {
            let message = "the memory limit is left alone, since the memory in use cannot be read";
            Some(Finding::new(ID, Status::Unknown, message))
        }
        _ => None,
    })
}

pub fn summary(actions: &[Action]) -> Option<String> {
    let step = |action: &Action| match action {
        Action::SetProperty { property: (name, Setting::Number(number)), .. } => {
            Some(format!("set {name}={}", Value::Number(*number)))
        }
        Action::SetProperty { property: (name, Setting::Cpus(cpus)), .. } => {
            Some(format!("set {name}={cpus}"))
        }
        Action::AllowDevices(devices) => Some(format!("list the devices {}", list(devices))),
        Action::Write(limit) => Some(format!("write {} to {}", limit.value, limit.name)),
        _ => None,
    };
    let steps: Vec<String> = actions.iter().filter_map(step).collect();
    (!steps.is_empty()).then(|| steps.join(", "))
}
