//! Picks the containers that seem to be held back, with few reads, and samples only those.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use anyhow::Result;
use cgward_policy::causes::{self, Cause, Context, is_nearly_full, starvation, throttling};
use cgward_policy::finding::Status;
use cgward_policy::level::Level;
use cgward_policy::usage::{Chain, Container};

use super::ledger::Ledger;
use crate::changes::Change;
use crate::evidence::running::Neighbourhood;
use crate::usage::{Sampler, open_files};
use crate::{Inventory, pods};

/// A container that was sampled is left alone for this many scans.
const RESTING_SCANS: u64 = 4;
/// No event tells of open files, so each scan counts those of one container in so many.
const SCANS_FOR_ALL_FILES: u64 = 10;
/// The kernel averages a cgroup's pressure over its busy CPUs, so that of one container can be a
/// two-hundredth in the cgroup above. Below this percentage there, none is read further down.
const SOME_PRESSURE: f64 = 0.05;
/// Half of what makes a cause, since the figure is an average over ten seconds.
const SUSPECT_PRESSURES: [(&str, u64); 3] =
    [("cpu", starvation::NOTABLE_WAIT / 2), ("memory", 1), ("io", causes::NOTABLE_WAIT / 2)];

#[derive(Default)]
pub struct Slowness {
    scans: u64,
    /// The scan in which each container was last sampled, by its id.
    sampled: BTreeMap<String, u64>,
    /// The cgroups in which the kernel has refused something since the last scan.
    refusals: BTreeSet<String>,
}

impl Slowness {
    pub fn note(&mut self, changes: &BTreeSet<Change>) {
        for change in changes {
            if let Change::Refusal(path) = change {
                self.refusals.insert(path.clone());
            }
        }
    }

    pub async fn look(
        &mut self,
        inventory: &Inventory,
        scanned: &Sampler,
        ledger: &mut Ledger,
    ) -> Result<()> {
        self.scans += 1;
        self.sampled.retain(|_, scan| self.scans <= *scan + RESTING_SCANS);
        let (refusals, mut pressures) = (mem::take(&mut self.refusals), BTreeMap::new());
        let (mut found, mut suspects, mut refused) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        let mut neighbourhood = None;
        for (number, (container, chain)) in (self.scans..).zip(scanned.usage.workloads()) {
            if !throttling::causes(&chain, Context::NONE).is_empty() {
                let neighbourhood =
                    neighbourhood.get_or_insert_with(|| Neighbourhood::of(inventory));
                found.extend(neighbourhood.decide(container, &chain, throttling::causes));
            }
            let id = container.id.as_str();
            if chain.samples().any(|it| it.level <= Level::Pod && refusals.contains(&it.path)) {
                refused.insert(id);
            }
            let counts_files = number % SCANS_FOR_ALL_FILES == 0;
            if refused.contains(id)
                || (!self.sampled.contains_key(id)
                    && is_suspect(&chain, scanned, counts_files, &mut pressures))
            {
                suspects.insert(id);
            }
        }
        if !suspects.is_empty() {
            self.sampled.extend(suspects.iter().map(|id| ((*id).to_owned(), self.scans)));
            let usage = Sampler::of_some(inventory, |id| suspects.contains(id), true)
                .await?
                .sampled()
                .await;
            // One second says less of throttling than the time since the last scan has.
            let sampled = Neighbourhood::of(inventory).causes(&usage).await.into_iter();
            found.extend(sampled.filter(|cause| cause.finding.id != throttling::ID));
        }
        let is_refused =
            |cause: &Cause| cause.container_id.as_deref().is_some_and(|id| refused.contains(id));
        for cause in found {
            let is_new = is_refused(&cause) && cause.finding.status == Status::Fail;
            add(inventory, &scanned.usage.containers, ledger, cause, is_new);
        }
        Ok(())
    }
}

/// `pressures` remembers whether there is any in each topmost cgroup.
fn is_suspect<'a>(
    chain: &Chain<'a>,
    scanned: &Sampler,
    counts_files: bool,
    pressures: &mut BTreeMap<(&'a str, &'static str), bool>,
) -> bool {
    let pressure = |path: &str, resource| Some(scanned.counters(path)?.pressure(resource)?.0);
    let top = chain.samples().filter(|it| it.path != "/").last().unwrap_or(chain.own).path.as_str();
    let waits = SUSPECT_PRESSURES.into_iter().any(|(resource, least)| {
        let is_explained = resource == "cpu" && !chain.throttlings().is_empty();
        !is_explained
            && *pressures
                .entry((top, resource))
                .or_insert_with(|| pressure(top, resource) >= Some(SOME_PRESSURE))
            && pressure(&chain.own.path, resource) >= Some(least as f64)
    });
    let files = || open_files::fullest(&scanned.counters(&chain.own.path)?);
    waits
        || chain.fullest_pids().is_some_and(|(bound, used)| is_nearly_full(used, bound.amount()))
        || (counts_files && files().is_some_and(|it| is_nearly_full(it.open, it.soft_limit)))
}

/// What rests on a total is added once for each run, unless the total `has_grown`.
fn add(
    inventory: &Inventory,
    containers: &[Container],
    ledger: &mut Ledger,
    cause: Cause,
    has_grown: bool,
) {
    let Some(container) = containers.iter().find(|it| Some(&it.id) == cause.container_id.as_ref())
    else {
        return;
    };
    let listed = inventory.pods.iter().find(|pod| pod.ids().any(|id| id == container.id)).cloned();
    let pod = listed.unwrap_or_else(|| pods::of_lone(&container.id, &container.subject));
    ledger.entry(&pod, &inventory.sources.boot_id());
    if !cause.is_past || has_grown || !ledger.has(&pod.uid, &cause) {
        ledger.add(&pod.uid, false, |_| vec![Cause { is_past: false, ..cause }]);
    }
}
