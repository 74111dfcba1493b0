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
use cgward_policy::level::Level;

use crate::changes::{Change, Changes, Marks};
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
    /// The next scan looks again: a write comes a moment before the records that explain it, and a
    /// look while a daemon does not answer may miss something.
    is_provisional: bool,
}

pub struct Monitor {
    pub inventory: Inventory,
    seen: BTreeMap<Identity, Seen>,
    others: Vec<Drift>,
    /// The listing of the last look, and when that was.
    surveyed: Option<(u64, Instant)>,
    watched_listing: u64,
    circumstances: Option<Circumstances>,
    /// The files of containers, and the levels, that have been compared.
    pub checked_files: BTreeSet<String>,
    pub checked_levels: BTreeSet<Level>,
}

impl Monitor {
    pub fn new(sources: Sources) -> Self {
        Self {
            inventory: Inventory::empty(Rc::new(sources)),
            seen: BTreeMap::new(),
            others: Vec::new(),
            surveyed: None,
            watched_listing: 0,
            circumstances: None,
            checked_files: BTreeSet::new(),
            checked_levels: BTreeSet::new(),
        }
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
        let (marks, circumstances) =
            (Marks::of(changes), Circumstances::observe(&self.inventory.sources));
        if self.circumstances.take().as_ref() != Some(&circumstances) {
            pass = pass.max(Pass::Files);
        }
        self.list(&marks, pass).await;
        let watches = watches.filter(|watches| {
            self.watched_listing != self.inventory.listing
                || !marks.unit_files.is_empty()
                || watches.has_lost_a_watch()
        });
        let is_idle =
            marks.is_empty() && watches.is_none() && pass < Pass::Files && !self.is_in_doubt(pass);
        let looked_at =
            if is_idle { BTreeSet::new() } else { self.look(&marks, pass, watches).await? };
        self.circumstances = Some(circumstances);
        Ok(looked_at)
    }

    fn is_in_doubt(&self, pass: Pass) -> bool {
        let now = self.inventory.sources.host.now();
        self.seen.values().any(|seen| seen.is_due(pass))
            || self.others.iter().any(Drift::is_unknown)
            || self.surveyed.is_none_or(|(listing, at)| {
                listing != self.inventory.listing || at + LEFTOVERS_EVERY <= now
            })
    }

    /// Lists the node anew if it may have changed.
    async fn list(&mut self, marks: &Marks<'_>, pass: Pass) {
        let (inventory, mut moved) = (&mut self.inventory, BTreeSet::new());
        let has_failed = |inventory: &Inventory| inventory.sources.containerd_failure().is_some();
        let checks = pass >= Pass::Scan || has_failed(inventory);
        if checks {
            inventory.sources.check_containerd().await;
        }
        if pass == Pass::Scan {
            for task in inventory.tasks.iter().filter(|task| !task.is_as_listed(&inventory.sources))
            {
                self.seen.remove(&Target::Container(task).identity());
                moved.insert(task.id().to_owned());
            }
        }
        let is_whole = pass >= Pass::Files;
        if is_whole
            || !(marks.tasks.is_empty() && moved.is_empty())
            || (checks && (has_failed(inventory) || !inventory.is_current()))
        {
            let is_marked = |id: &str| marks.tasks.contains(id) || moved.contains(id);
            inventory.refresh(|task| is_whole || is_marked(task.id())).await;
        }
    }

    /// `watches` are those that have to be brought up to date first.
    async fn look(
        &mut self,
        marks: &Marks<'_>,
        pass: Pass,
        watches: Option<&mut Changes>,
    ) -> Result<BTreeSet<Identity>> {
        let (survey, host) =
            (Survey::of(&self.inventory, false).await?, self.inventory.sources.host);
        if let Some(watches) = watches {
            let mounts = host.mounts()?;
            let cgroup_of = |target| match target {
                Target::Container(task) => task.cgroup.clone(),
                Target::Level(_) => mounts.cgroup(target.key()),
            };
            watches.watch_cgroups(survey.targets().map(cgroup_of).chain([mounts.cgroup("/")]));
            self.watched_listing = self.inventory.listing;
        }
        let (mut earlier, mut marked) = (mem::take(&mut self.seen), BTreeSet::new());
        let (mut deep, mut shallow) = (Vec::new(), Vec::new());
        for target in survey.targets() {
            let identity = target.identity();
            let seen = earlier.remove(&identity);
            let is_marked = match target {
                Target::Level(level) => marks.concern_level(&level.path, level.ids()),
                Target::Container(task) => {
                    let own = seen.as_ref().and_then(|seen| seen.cgroup.as_deref());
                    marks.concern_container(task.id(), own.unwrap_or(main_path(&task.cgroup)))
                }
            };
            marked.extend(is_marked.then(|| identity.clone()));
            match seen {
                Some(seen) if !is_marked && !seen.is_due(pass) => {
                    drop(self.seen.insert(identity, seen))
                }
                // A finding that only systemd's memory shows must not end because that was not asked.
                seen if pass == Pass::Full || seen.as_ref().is_some_and(Seen::is_suspect) => {
                    deep.push(target)
                }
                _ => shallow.push(target),
            }
        }
        drop(earlier);
        if pass >= Pass::Files {
            (self.checked_files, self.checked_levels) = Default::default();
        }
        let mut keep = |target: Target<'_>, Look { findings, observation, .. }| {
            let files = observation.iter().flat_map(|it| &it.snapshot.kernel);
            let names = files.flat_map(|file| file.contents(&file.value)).map(|(name, _)| name);
            self.checked_files.extend(names.take_while(|_| target.level() == Level::Container));
            self.checked_levels.extend(observation.as_ref().map(|_| target.level()));
            let cgroup = observation.map(|it| it.cgroup.path().to_owned());
            self.seen.insert(target.identity(), Seen { cgroup, findings, is_provisional: false });
        };
        survey.look_at_each(&deep, Depth::Every, &mut keep).await;
        survey.look_at_each(&shallow, Depth::Suspects, &mut keep).await;
        let looked_at: BTreeSet<Identity> =
            deep.into_iter().chain(shallow).map(Target::identity).collect();
        for identity in looked_at.iter().filter(|it| survey.is_partial() || marked.contains(it)) {
            self.seen.entry(identity.clone()).and_modify(|seen| seen.is_provisional = true);
        }
        self.others = survey.other_findings();
        self.surveyed = Some((self.inventory.listing, host.now()));
        Ok(looked_at)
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
    fn is_suspect(&self) -> bool {
        self.findings.iter().any(|drift| drift.is_alarm() && !drift.is_reset)
    }

    /// Whether a pass looks at it again although nothing has marked it.
    fn is_due(&self, pass: Pass) -> bool {
        // These findings can come to an end without an event.
        let silent = [DriftId::Unknown, DriftId::UnitStale, DriftId::DeviceRevoked];
        let is_silent = |drift: &Drift| silent.iter().any(|id| drift.finding.id == id.name());
        match pass {
            Pass::Changes => false,
            Pass::Scan => self.is_provisional || self.findings.iter().any(is_silent),
            Pass::Files | Pass::Full => true,
        }
    }
}
