//! After a create or an update: the `verify` and `durability` rules, on top of `reconcile`.
//!
//! The judge says what may be repaired. A repair is recorded only once it has been made.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cgward_policy::config::Rule;
use cgward_policy::devices::list;
use cgward_policy::drift::{Problem, compare};
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Node;
use cgward_policy::plan::ContainerPlan;
use cgward_policy::reconcile::{Action, Restrictions};
use cgward_policy::rules::durability::{describe, overridden};
use cgward_policy::rules::verify;
use cgward_policy::verdict::{Fault, Judge, RuleRefusal};
use cgward_policy::wanted::Wanted;

use super::ContainerGuard;
use crate::apply::{Failures, UnitError, apply};
use crate::cgroup_files::write_all;
use crate::observe::{Observation, Observer};
use crate::ownership::OwnedCgroup;
use crate::write_back::{Listener, WriteBackSet};

impl ContainerGuard {
    /// Makes the cgroup hold the plan, now and after a reload. Only a limit that is not among the
    /// `earlier` ones can be a reason to refuse.
    pub(super) async fn hold(
        &self,
        owned: &OwnedCgroup,
        plan: &ContainerPlan,
        earlier: &[Limit],
        node: &Node,
        judge: &mut Judge,
    ) -> Result<(), RuleRefusal> {
        // These are no fault of the runtime's. If a write fails, the comparison below finds that.
        let ours = plan.limits.iter().filter(|limit| plan.is_written_by_shim(limit));
        write_all(&*self.host, ours.map(|limit| (&owned.cgroup, limit)));
        let observer = Observer::without_bus(&*self.host, *node);
        let observe = || observer.observe_briefly(owned, Wanted::planned(plan.limits.clone()));
        let target = observe();
        let (repairs, excluded) =
            judge_values(&target, &limit::changed_since(&plan.limits, earlier), judge)?;
        let restrictions = Restrictions { excluded: &excluded, ..Restrictions::default() };
        let durable = target.actions(restrictions);
        judge_drop_ins(&target, &durable, judge)?;

        let files_only = !judge.enforces(Rule::Durability);
        let actions = target.actions(Restrictions { files_only, ..restrictions });
        let mut failures = apply(&*self.host, &target, &actions).await;
        for (limit, mut fault) in repairs {
            match failures.writes.extract_if(.., |(name, _)| *name == limit.name).next() {
                Some((_, error)) => {
                    fault.wrong = format!("{}, and {error}", fault.wrong);
                    verify::unmet(&limit, fault, node, judge)?;
                }
                None => drop(judge.repair_always(fault, "write the value")),
            }
        }
        let mut problems = target.gaps.clone();
        if !files_only {
            // Only the unit's files, read again, show what the call has achieved.
            let has_called =
                actions.iter().any(|action| matches!(action, Action::SetProperty { .. }));
            let after = has_called.then(observe);
            problems.extend(after.iter().flat_map(|after| after.gaps.clone()));
            let after = after.as_ref().filter(|after| after.snapshot.saved.is_some());
            let started = self.start_write_back(after.unwrap_or(&target), plan, restrictions);
            problems.extend(started.err().map(|error| format!("cannot watch for resets: {error}")));
        }
        if !plan.limits.is_empty() {
            problems.iter().for_each(|problem| judge.repairs_failed(Rule::Durability, problem));
        }
        note_durability(&durable, failures, problems.is_empty(), judge);
        Ok(())
    }

    fn start_write_back(
        &self,
        target: &Observation,
        plan: &ContainerPlan,
        restrictions: Restrictions<'_>,
    ) -> std::io::Result<()> {
        if self.has_ended.load(Ordering::Relaxed) {
            return Ok(());
        }
        let limits = target.actions(restrictions).into_iter().filter_map(|action| match action {
            // If a reload raises a pair that an ancestor had capped, it comes closer to what was asked.
            Action::WriteBack(limit) if limit.value.bandwidth().is_some() && plan.is_capped() => {
                None
            }
            Action::WriteBack(limit) => Some(limit),
            _ => None,
        });
        let journal = self.journal.clone();
        let listener: Listener =
            Arc::new(move |limit, event| journal.note_write_back(limit, event));
        self.write_back.start(WriteBackSet::new(
            &*self.host,
            &self.journal.subject,
            target,
            limits.collect(),
            &listener,
        )?)
    }
}

/// The wrong values that are to be repaired, and the files that are to be left as they are.
type ValueVerdicts = (Vec<(Limit, Fault)>, Vec<String>);

fn judge_values(
    target: &Observation,
    new: &[&Limit],
    judge: &mut Judge,
) -> Result<ValueVerdicts, RuleRefusal> {
    let Observation { wanted, snapshot, .. } = target;
    for (file, error) in &snapshot.unreadable {
        judge.unknown(Rule::Verify, &format!("cannot read {file}: {error}"));
    }
    let new: std::collections::BTreeSet<&String> = new.iter().map(|limit| &limit.name).collect();
    let (mut repairs, mut excluded) = (Vec::new(), Vec::new());
    for row in compare(wanted, snapshot) {
        let Some(asked) = row.asked.filter(|_| row.problem == Some(Problem::Lost)) else {
            continue;
        };
        let fault = verify::mismatch(asked, row.kernel);
        match (new.contains(&asked.name), row.kernel) {
            (true, None) => verify::unmet(asked, fault, &snapshot.node, judge)?,
            (true, Some(_)) if judge.repairs(Rule::Verify) => repairs.push((asked.clone(), fault)),
            (true, Some(_)) => {
                judge.repairable(fault, "write the value")?;
                excluded.push(asked.name.clone());
            }
            // The runtime's update has made systemd reset it, which is the `durability` rule's concern.
            (false, _) if judge.enforces(Rule::Durability) => {}
            (false, _) => excluded.push(asked.name.clone()),
        }
    }
    Ok((repairs, excluded))
}

fn judge_drop_ins(
    target: &Observation,
    actions: &[Action],
    judge: &mut Judge,
) -> Result<(), RuleRefusal> {
    let faults = actions.iter().filter_map(|action| match (action, &target.snapshot.saved) {
        (Action::WriteBack(limit), Some(unit)) => overridden(unit, limit, &target.snapshot.node),
        _ => None,
    });
    for fault in faults {
        if judge.is_strict(Rule::Durability) {
            judge.fatal(fault)?;
        } else {
            judge.report(fault);
        }
    }
    Ok(())
}

/// `actions` are those of the rule in force, whether or not it only audits.
fn note_durability(actions: &[Action], failures: Failures, is_verified: bool, judge: &mut Judge) {
    let needs_property = |limit: &Limit| {
        actions
            .iter()
            .any(|action| matches!(action, Action::SetProperty { file, .. } if *file == limit.name))
    };
    let mut at_risk = Vec::new();
    for action in actions {
        match action {
            // The plan has already named what runtimes never send.
            Action::WriteBack(limit) if !limit.is_unsent() && needs_property(limit) => {
                at_risk.push(describe([limit]));
            }
            Action::AllowDevices(devices) => {
                at_risk.push(format!("the container can use the devices {}", list(devices)));
            }
            _ => {}
        }
    }
    let unwritten = failures.writes.iter().map(|(_, error)| error.to_string());
    let problems: Vec<String> = unwritten.chain(failures.clean_up).collect();
    let asked = if at_risk.is_empty() {
        "the unit lacks some limits".to_owned()
    } else {
        at_risk.join(", ")
    };
    match failures.unit {
        Some(error @ UnitError::WouldRevoke(_)) => {
            let remedy = "name each device in the spec, as CDI does";
            judge.report(Fault::new(
                Rule::Durability,
                asked,
                format!("{error}, so it was not called"),
                remedy,
            ));
        }
        Some(error) => judge.repairs_failed(
            Rule::Durability,
            &format!("the unit's properties were not set: {error}"),
        ),
        None if !at_risk.is_empty() && is_verified && problems.is_empty() => {
            let wrong = "systemd would change that at its next reload";
            judge.repair_always(
                Fault::new(Rule::Durability, asked, wrong, ""),
                "set it on the unit",
            );
        }
        None => {}
    }
    problems.iter().for_each(|problem| judge.repairs_failed(Rule::Durability, problem));
}
