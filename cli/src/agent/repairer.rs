//! `--repair`: makes the repairs of `cgward fix`, as far as the back-off allows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use cgward_guard::apply::{Gate, Purpose, Realized, Scope};
use cgward_guard::repair::RepairOutcome;
use cgward_guard::repair_backoff::{ATTEMPTS, Decision, RepairBackoff};
use cgward_host::{Host, LiveHost, config};
use cgward_inventory::changes::Change;
use cgward_inventory::monitor::{Monitor, Pass};
use cgward_inventory::survey::{Identity, Survey};
use cgward_policy::config::Config;
use cgward_policy::drift::Drift;
use cgward_policy::finding::{Finding, Status, Subject};
use cgward_policy::table::{V1_PERIOD, V1_QUOTA};

use super::log::line;
use super::scan::{Part, State, trouble};
use crate::repairs;
use crate::report::{Report, note};

/// No repair begins later than this into a round, so that a signal is soon obeyed.
const ROUND_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcomes {
    pub done: u64,
    pub failed: u64,
    pub deferred: u64,
}

pub struct Repairer {
    backoff: RepairBackoff,
    outcomes: Outcomes,
    only_audits: bool,
    /// Each write is an event, so a failed repair would otherwise use up its attempts in seconds.
    failed_since_scan: BTreeSet<Identity>,
    /// The back-off takes zero to mean that there has been no reload.
    reload_at_start: u64,
}

impl Repairer {
    pub fn new(per_minute: u16, interval: Duration) -> Self {
        let backoff = RepairBackoff::new(per_minute.into(), interval);
        let (outcomes, only_audits, failed_since_scan) = Default::default();
        let reload_at_start = LiveHost::TOOL.last_reload();
        Self { backoff, outcomes, only_audits, failed_since_scan, reload_at_start }
    }

    pub fn outcomes(&self) -> &Outcomes {
        &self.outcomes
    }

    /// Between scans it repairs only `looked_at`. Leaves in `state` the cgroups as they are afterwards.
    pub async fn repair(
        &mut self,
        monitor: &mut Monitor,
        pass: Pass,
        looked_at: &BTreeSet<Identity>,
        state: &mut State,
    ) {
        if pass >= Pass::Scan {
            self.failed_since_scan.clear();
        }
        let is_due = |target: &Identity| pass >= Pass::Scan || looked_at.contains(target);
        let repairing = async {
            let written = Box::pin(self.round(monitor, is_due)).await?;
            if !written.is_empty() {
                Box::pin(monitor.update(&written, Pass::Changes, None)).await?;
                state.copy_findings(monitor);
            }
            Ok(())
        };
        let mut own = Vec::from_iter(repairing.await.err().map(|error| trouble("repair", &error)));
        let open = state.cgroups.iter().filter(|drift| drift.needs_repair());
        own.extend(open.filter(|drift| self.has_given_up(drift)).map(given_up));
        state.report(Part::Repairs, Report::new(own, ()).ignoring(&state.config).findings);
    }

    fn note_mode(&mut self, only_audits: bool) {
        if std::mem::replace(&mut self.only_audits, only_audits) != only_audits {
            note(match only_audits {
                true => "--repair writes nothing while the configuration says to audit",
                false => "--repair writes again, since the configuration says to enforce",
            });
        }
    }

    fn has_given_up(&self, drift: &Drift) -> bool {
        // A v1 CPU pair is two files, and is repaired as one.
        let file = drift.resource.as_deref().unwrap_or_default().replace(V1_PERIOD, V1_QUOTA);
        self.backoff.has_given_up(drift.target(), &file)
    }

    /// Returns the cgroups that it may have written.
    async fn round(
        &mut self,
        monitor: &mut Monitor,
        is_due: impl Fn(&Identity) -> bool,
    ) -> Result<BTreeSet<Change>> {
        let (config, mut written) =
            (config::put_into_effect(&LiveHost::TOOL).config, BTreeSet::new());
        self.note_mode(gate(&Subject::default(), &config).only_audits());
        let (mut due, mut running) = (BTreeMap::new(), BTreeSet::new());
        for (target, findings) in monitor.by_target() {
            let open =
                || findings.iter().filter(|it| it.needs_repair() && !config.ignores(&it.finding));
            let worst = open().map(|drift| drift.finding.status).max();
            if let Some(worst) =
                worst.filter(|_| is_due(target) && !self.failed_since_scan.contains(target))
            {
                due.insert(target.clone(), (worst, open().all(|drift| self.has_given_up(drift))));
            }
            running.insert(target.0.as_str());
        }
        // A write needs containerd's word.
        if self.only_audits || !monitor.sees_the_node() {
            return Ok(written);
        }
        self.backoff.forget_unless(|key| running.contains(key));
        if due.is_empty() {
            return Ok(written);
        } else if due.keys().any(|(_, pid)| *pid == 0) {
            // What a pod should have depends on which of its containers run at this moment.
            monitor.inventory.refresh(|_| false).await;
        }
        let survey = Survey::of(&monitor.inventory, false).await?;
        let mut targets: Vec<_> =
            survey.targets().filter_map(|it| Some((due.get(&it.identity())?, it))).collect();
        targets.sort_by_key(|((worst, _), _)| Reverse(*worst));

        // All are observed first, so that they settle together before their repairs.
        let (mut room, mut observed) = (self.backoff.room(Instant::now()), Vec::new());
        for (&(_, is_given_up), target) in targets {
            if room == 0 && !is_given_up {
                self.outcomes.deferred += 1;
            } else if let Ok(Some(first)) = survey.look_before_write(target).await {
                let files =
                    gate(target.subject(), &config).files_to_repair(&first, Scope::default());
                room -= usize::from(!files.is_empty() && !is_given_up);
                observed.push((target, first, files));
            }
        }
        let (started, reloads) =
            (Instant::now(), LiveHost::TOOL.last_reload() ^ self.reload_at_start);
        let realized = Realized::default();
        for (target, first, files) in observed {
            let decision = match started.elapsed() > ROUND_LIMIT {
                true => Decision::Later,
                false => self.backoff.decide(target.key(), &first, files, reloads),
            };
            let excluded = match decision {
                Decision::RepairExcept(given_up) => given_up,
                Decision::Later => {
                    self.outcomes.deferred += 1;
                    continue;
                }
                Decision::NothingToRepair => continue,
            };
            let scope = Scope { excluded: &excluded, files_only: false };
            let (gate, cgroup) =
                (gate(target.subject(), &config).among(&realized), first.cgroup.path().to_owned());
            let repair = repairs::repair_target(&gate, &survey, target, first, scope).await;
            match repair.outcome {
                RepairOutcome::Done => self.outcomes.done += 1,
                RepairOutcome::Failed(_) | RepairOutcome::Unknown(_) => {
                    self.outcomes.failed += 1;
                    self.failed_since_scan.insert(target.identity());
                }
                RepairOutcome::NothingToDo | RepairOutcome::Stopped(_) | RepairOutcome::Gone => {}
            }
            for finding in repairs::outcome(&repair) {
                note(&line(&repairs::about(finding, target, &cgroup)));
            }
            written.insert(Change::Ancestor(cgroup));
        }
        Ok(written)
    }
}

fn gate<'a>(subject: &'a Subject, config: &Config) -> Gate<'a> {
    Gate::new(&LiveHost::TOOL, Purpose::Repair, subject, config.clone())
}

fn given_up(drift: &Drift) -> Finding {
    let resource = drift.resource.as_deref().unwrap_or_default();
    let message =
        format!("{resource} did not hold after {ATTEMPTS} repairs, and is now left alone");
    let remedy = "stop whatever else writes it, then run `cgward fix --all`";
    let finding = Finding::new("repair-abandoned", Status::Warn, message).with_remedy(remedy);
    let Finding { subject, level, cgroup, .. } = drift.finding.clone();
    Finding { subject, level, cgroup, ..finding }
}
