//! Keeps the findings on every cgroup up to date, and looks only at those that a change concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use cgward_guard::ownership::main_path;
use cgward_host::{config, plugin_status};
use cgward_policy::config::Config;
use cgward_policy::drift::{Drift, DriftId, Swap};
use cgward_policy::level::{Level, lineage};
use cgward_policy::path::slice_of;
use cgward_policy::unit_file::applies_to;

use crate::changes::{Change, Changes};
use crate::survey::{Depth, Identity, Look, Survey, Target};
use crate::{Inventory, Sources};

/// Cgroups are leaked by nothing happening, which no event tells of.
const LEFTOVERS_EVERY: Duration = Duration::from_secs(600);

/// How much is looked at besides what has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pass {
    Changes,
    /// Whether containerd answers and each process is where it was, and whatever is still in doubt.
    Scan,
    /// Every cgroup's files.
    Files,
    /// Those, and every unit in systemd's memory.
    Full,
}

/// What every finding depends on.
#[derive(PartialEq)]
struct Circumstances {
    swap: Swap,
    config: Config,
    plugin_runs: bool,
    bundles: Option<PathBuf>,
    /// Its pid, and whether its settings are known.
    kubelet: Option<(i32, bool)>,
}

struct Seen {
    /// `None` unless a cgroup is provably the target's own.
    cgroup: Option<String>,
    findings: Vec<Drift>,
    /// A write comes a moment before the records that explain it, so the next scan looks again.
    is_fresh: bool,
}

pub struct Monitor {
    pub inventory: Inventory,
    seen: BTreeMap<Identity, Seen>,
    others: Vec<Drift>,
    others_at: Option<Instant>,
    circumstances: Option<Circumstances>,
    /// The files of containers, and the levels, that have been compared.
    pub checked_files: BTreeSet<String>,
    pub checked_levels: BTreeSet<Level>,
}

impl Monitor {
    pub fn new(sources: Sources) -> Self {
        let (seen, others, others_at, circumstances, checked_files, checked_levels) =
            Default::default();
        let inventory = Inventory::empty(Rc::new(sources));
        Self { inventory, seen, others, others_at, circumstances, checked_files, checked_levels }
    }

    /// All that is not as it should be.
    pub fn findings(&self) -> impl Iterator<Item = &Drift> {
        self.seen.values().flat_map(|seen| &seen.findings).chain(&self.others)
    }

    /// The same, for each target.
    pub fn by_target(&self) -> impl Iterator<Item = (&Identity, &[Drift])> {
        self.seen.iter().map(|(identity, seen)| (identity, seen.findings.as_slice()))
    }

    /// Whether it has reached containerd and the containers, whatever it has found there.
    pub fn sees_the_node(&self) -> bool {
        let Inventory { sources, tasks_unknown, .. } = &self.inventory;
        sources.containerd_failure().is_none()
            && tasks_unknown.is_none()
            && !sources.daemons.are_out_of_sight
    }

    /// Returns the targets that it has looked at. If it fails or is dropped, the next call looks at all.
    pub async fn update(
        &mut self,
        changes: &BTreeSet<Change>,
        mut pass: Pass,
        watches: Option<&mut Changes>,
    ) -> Result<BTreeSet<Identity>> {
        let (sources, before) = (self.inventory.sources.clone(), self.circumstances.take());
        let circumstances = Circumstances::observe(&sources);
        if before.as_ref() != Some(&circumstances) {
            pass = pass.max(Pass::Files);
        }
        let is_relisted = self.list(changes, pass).await;
        let is_whole = pass >= Pass::Files;
        let is_idle = !is_relisted
            && changes
                .iter()
                .all(|change| matches!(change, Change::Service | Change::Configuration))
            && !self.seen.values().any(|seen| pass >= Pass::Scan && seen.is_in_doubt())
            && !self.others.iter().any(Drift::is_unknown)
            && self.others_at.is_some_and(|at| sources.host.now() < at + LEFTOVERS_EVERY)
            && watches.as_ref().is_none_or(|watches| !watches.has_lost_a_watch());
        if is_idle {
            self.circumstances = Some(circumstances);
            return Ok(BTreeSet::new());
        }

        let survey = Survey::of(&self.inventory, false).await?;
        let has_new_units = changes.iter().any(|change| matches!(change, Change::UnitFiles(_)));
        if let Some(watches) =
            watches.filter(|it| is_relisted || has_new_units || it.has_lost_a_watch())
        {
            let mounts = sources.host.mounts()?;
            let cgroup_of = |target| match target {
                Target::Container(task) => task.cgroup.clone(),
                Target::Level(_) => mounts.cgroup(target.key()),
            };
            watches.watch_cgroups(survey.targets().map(cgroup_of).chain([mounts.cgroup("/")]));
        }
        let (mut earlier, mut due, mut fresh) =
            (mem::take(&mut self.seen), Vec::new(), BTreeSet::new());
        for target in survey.targets() {
            let identity = target.identity();
            let seen = earlier.remove(&identity);
            let is_changed = changes.iter().any(|change| concerns(change, target, seen.as_ref()));
            if is_changed {
                fresh.insert(identity.clone());
            }
            match seen.filter(|seen| {
                !(is_whole || is_changed || pass >= Pass::Scan && seen.is_in_doubt())
            }) {
                Some(seen) => drop(self.seen.insert(identity, seen)),
                None => due.push(target),
            }
        }
        drop(earlier);
        if is_whole {
            (self.checked_files, self.checked_levels) = Default::default();
        }
        let keep = |target: Target<'_>, Look { findings, observation, .. }| {
            if let Some(observation) = &observation {
                self.checked_levels.insert(target.level());
                let files = observation
                    .snapshot
                    .kernel
                    .iter()
                    .filter(|_| target.level() == Level::Container);
                let names = files.flat_map(|file| file.contents(&file.value)).map(|(name, _)| name);
                self.checked_files.extend(names);
            }
            let (identity, cgroup) =
                (target.identity(), observation.map(|it| it.cgroup.path().to_owned()));
            let is_fresh = fresh.contains(&identity);
            self.seen.insert(identity, Seen { cgroup, findings, is_fresh });
        };
        let depth = if pass == Pass::Full { Depth::Every } else { Depth::Suspects };
        survey.look_at_each(&due, depth, keep).await;
        (self.others, self.others_at) = (survey.other_findings(), Some(sources.host.now()));
        self.circumstances = Some(circumstances);
        Ok(due.into_iter().map(Target::identity).collect())
    }

    /// Says whether the node had to be listed anew.
    async fn list(&mut self, changes: &BTreeSet<Change>, pass: Pass) -> bool {
        let (inventory, mut doubted) = (&mut self.inventory, BTreeSet::new());
        for change in changes {
            if let Change::Task(id) = change {
                doubted.insert(id.clone());
            }
        }
        if pass >= Pass::Scan {
            inventory.sources.check_containerd().await;
        }
        if pass == Pass::Scan {
            let moved =
                inventory.tasks.iter().filter(|task| !task.is_as_listed(&inventory.sources));
            let moved: Vec<_> =
                moved.map(|task| (task.id().to_owned(), task.container.pid)).collect();
            for identity in moved {
                self.seen.remove(&identity);
                doubted.insert(identity.0);
            }
        }
        let has_failed = || inventory.sources.containerd_failure().is_some();
        let is_stale = pass >= Pass::Files
            || !doubted.is_empty()
            || (pass == Pass::Scan && (has_failed() || !inventory.is_current()));
        if is_stale {
            inventory.refresh(|task| pass >= Pass::Files || doubted.contains(task.id())).await;
        }
        is_stale
    }
}

impl Circumstances {
    fn observe(sources: &Sources) -> Self {
        let kubelet = sources.daemons.kubelet.as_ref();
        Self {
            swap: sources.swap(),
            config: config::in_effect(sources.host).config,
            plugin_runs: plugin_status::is_running(),
            bundles: sources.daemons.bundles.clone(),
            kubelet: kubelet.map(|kubelet| (kubelet.pid, kubelet.settings.is_some())),
        }
    }
}

impl Seen {
    /// Whether its findings can come to an end without an event.
    fn is_in_doubt(&self) -> bool {
        let silent = [DriftId::Unknown, DriftId::UnitStale, DriftId::DeviceRevoked];
        self.is_fresh
            || self.findings.iter().any(|it| silent.iter().any(|id| it.finding.id == id.name()))
    }
}

/// Whether a change can alter the findings on a target.
fn concerns(change: &Change, target: Target<'_>, seen: Option<&Seen>) -> bool {
    let (found, is_container) = match target {
        Target::Container(task) => (main_path(&task.cgroup), true),
        Target::Level(_) => (target.key(), false),
    };
    let own = seen.and_then(|seen| seen.cgroup.as_deref()).unwrap_or(found);
    match (change, target) {
        (Change::Cgroup(path), _) => {
            path == own
                || (is_container
                    && own.starts_with(path)
                    && Level::of(path, own) == Level::Container)
        }
        (Change::Ancestor(path), _) => path == "/" || lineage(own).any(|above| above == path),
        (Change::UnitFiles(name), _) => {
            lineage(own).chain(["/"]).any(|path| applies_to(name, slice_of(path)))
        }
        (Change::Task(id), Target::Level(level)) => level.has(id),
        (Change::Task(id) | Change::Plan(id), _) => id == target.key(),
        _ => false,
    }
}
