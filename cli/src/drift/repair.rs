//! The container half of `cgward fix`: runs the guard's repairs, and puts their outcomes into words.

use std::io;

use anyhow::{Context, Result};
use cgward_guard::intent::{self, Interrupted};
use cgward_guard::observe::{Observation, Observer};
use cgward_guard::repair::{Repair, RepairOutcome, repair};
use cgward_host::LiveHost;
use cgward_host::config::{CONFIG_PATH, load};
use cgward_policy::devices::list;
use cgward_policy::finding::{Finding, Status};
use cgward_policy::reconcile::{Action, Restrictions};
use cgward_policy::unit::Setting;
use cgward_policy::value::Value;

use super::findings::{Drift, findings};
use crate::Global;
use crate::running::{Running, Task};

const ID: &str = "drift";

/// Repairs one container or all. What remains afterwards is reported as `drift` would.
pub async fn run(global: &Global, container: Option<&str>, dry_run: bool) -> Result<Vec<Finding>> {
    let running = Running::list(global, container).await?;
    let (observer, ignore) = (super::observer().await?, ignored()?);
    let restrictions = Restrictions { ignore: &ignore, ..Restrictions::default() };
    // All are observed first, so that they settle together before their repairs.
    let mut first_looks = Vec::new();
    for task in &running.tasks {
        first_looks.push((task, running.observe(&observer, task).await));
    }
    let mut report = Vec::new();
    for (task, (subject, mut observed)) in first_looks {
        let mut said = Vec::new();
        if let Some(first) = observed.iter().flatten().find_map(|found| found.limits.clone()) {
            if dry_run || first.files_to_repair(restrictions).is_empty() {
                let actions = first.actions(restrictions);
                said.extend(postponed(&actions));
                let would = |steps| Finding::new(ID, Status::Warn, format!("would {steps}"));
                said.extend(summary(&actions).map(would));
            } else {
                said = outcome(&repair_task(&running, &observer, task, first, restrictions).await);
                observed = running.observe(&observer, task).await.1;
            }
        }
        let left = match observed {
            Ok(observed) => observed.iter().flat_map(findings).collect(),
            Err(error) => vec![Drift::unknown(format!("{error:#}"))],
        };
        let is_open = |drift: &Drift| {
            drift.finding.status != Status::Pass
                && !ignore.contains(&drift.finding.id)
                && !(dry_run && drift.is_repairable)
        };
        said.extend(left.into_iter().filter(is_open).map(remaining));
        report.extend(said.into_iter().map(|finding| finding.with_subject(subject.clone())));
    }
    Ok(report)
}

/// With a broken file it is unknown what the operator wants left alone, so nothing is repaired.
pub fn ignored() -> Result<Vec<String>> {
    let config = load(CONFIG_PATH.as_ref());
    Ok(config.context("no container is repaired until the configuration can be read")?.ignore)
}

pub async fn repair_task(
    running: &Running,
    observer: &Observer<'_>,
    task: &Task,
    first: Observation,
    restrictions: Restrictions<'_>,
) -> Repair {
    let look = async || match running.observe(observer, task).await.1 {
        Ok(observed) => Ok(observed.and_then(|observed| observed.limits)),
        Err(error) => Err(io::Error::other(format!("{error:#}"))),
    };
    repair(&LiveHost::TOOL, first, look, restrictions).await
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

pub fn outcome(Repair { actions, outcome }: &Repair) -> Vec<Finding> {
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
        RepairOutcome::Gone => {
            Some((Status::Skip, "it ended or left its cgroup during the repair".to_owned()))
        }
    };
    let result = result.map(|(status, message)| Finding::new(ID, status, message));
    postponed(actions).into_iter().chain(result).collect()
}

fn postponed(actions: &[Action]) -> Option<Finding> {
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

fn summary(actions: &[Action]) -> Option<String> {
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

fn remaining(Drift { mut finding, resource, is_repairable, .. }: Drift) -> Finding {
    if let Some(resource) = resource {
        finding.message = format!("{resource}: {}", finding.message);
    }
    // What `fix` can never repair is no failure of `fix`.
    if !is_repairable && finding.status == Status::Fail {
        finding.status = Status::Warn;
    }
    finding
}
