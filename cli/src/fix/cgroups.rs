//! The cgroup half of `cgward fix`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use cgward_guard::apply::{Gate, Purpose, Realized, Scope};
use cgward_host::LiveHost;
use cgward_host::config::{CONFIG_PATH, load};
use cgward_inventory::Inventory;
use cgward_inventory::survey::{Depth, Survey, Target};
use cgward_policy::config::Config;
use cgward_policy::drift::Drift;
use cgward_policy::finding::{Finding, Status};

use crate::options::Global;
use crate::repairs::{ID, about, outcome, postponed, repair_target, summary};

/// Repairs one pod or container, or all. What remains afterwards is reported as `drift` would.
pub async fn run(global: &Global, name: Option<&str>, dry_run: bool) -> Result<Vec<Finding>> {
    repair_each(&Inventory::list(global.sources().await, name).await?, dry_run).await
}

async fn repair_each(inventory: &Inventory, dry_run: bool) -> Result<Vec<Finding>> {
    let (survey, config) = (Survey::of(inventory, false).await?, config()?);
    let is_open = |drift: &Drift| {
        let is_accepted = config.ignores(&drift.finding) || drift.is_rounding;
        let is_among_the_steps = dry_run && drift.is_repairable;
        drift.finding.status != Status::Pass && !is_accepted && !is_among_the_steps
    };
    let (mut report, mut has_repaired_a_level) = (Vec::new(), false);
    let (mut said_of_the_node, realized) = (BTreeSet::new(), Realized::default());
    // All are observed first, so that they settle together before their repairs.
    for (target, mut look) in survey.look_at_all(Depth::Every, |look| look).await {
        // What was found may have followed from a cgroup above, which has been repaired since.
        if has_repaired_a_level && look.findings.iter().any(is_open) {
            look = survey.look(target).await;
        }
        if let Some(first) = look.observation.take() {
            let cgroup = first.cgroup.path().to_owned();
            let gate = Gate::new(&LiveHost::TOOL, Purpose::Fix, target.subject(), config.clone())
                .among(&realized);
            let said = if dry_run || gate.files_to_repair(&first, Scope::default()).is_empty() {
                let actions = gate.actions(&first, Scope::default());
                let would = |steps| Finding::new(ID, Status::Warn, format!("would {steps}"));
                postponed(&actions).into_iter().chain(summary(&actions).map(would)).collect()
            } else {
                let repair = repair_target(&gate, &survey, target, first, Scope::default()).await;
                has_repaired_a_level |= matches!(target, Target::Level(_));
                look = survey.look(target).await;
                outcome(&repair)
            };
            report.extend(said.into_iter().map(|finding| about(finding, target, &cgroup)));
        }
        for mut drift in look.findings.into_iter().filter(is_open) {
            if drift.is_node_wide && inventory.selection.is_none() {
                // It is true of nearly every container, so it is said once, and of none.
                if !said_of_the_node.insert(drift.resource.clone()) {
                    continue;
                }
                (drift.finding.subject, drift.finding.cgroup) = (None, None);
            }
            report.push(remaining(drift));
        }
    }
    report.extend(survey.other_findings().into_iter().filter(is_open).map(remaining));
    Ok(report)
}

/// Repairs all, and counts the repairs. Fails if one did.
pub async fn repair_all(global: &Global) -> Result<usize> {
    let inventory = Inventory::list(global.sources().await, None).await?;
    inventory.require_pods()?;
    if let Some(unseen) = inventory.unseen.first() {
        bail!("{}: {}", unseen.subject, unseen.why);
    }
    let mut repairs = repair_each(&inventory, false).await?;
    repairs.retain(|finding| finding.id == ID && finding.status != Status::Skip);
    match repairs.iter().find(|finding| finding.status != Status::Pass) {
        Some(failed) => {
            bail!("{}: {}", failed.cgroup.as_deref().unwrap_or_default(), failed.message)
        }
        None => Ok(repairs.len()),
    }
}

/// An operator who types `fix` can correct a broken file first, and may be adding to `ignore`.
fn config() -> Result<Config> {
    load(CONFIG_PATH.as_ref())
        .context("no container is repaired until the configuration can be read")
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
