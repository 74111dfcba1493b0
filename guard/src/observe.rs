//! Takes a snapshot of a cgroup and its unit. Changes nothing.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cgward_host::cgroup::Cgroup;
use cgward_host::unit_files::UnitFiles;
use cgward_host::{Host, UnitManager};
use cgward_policy::CgroupVersion::V1;
use cgward_policy::config::Config;
use cgward_policy::devices::{self, Grant};
use cgward_policy::drift::TighterAncestor;
use cgward_policy::expected::Expected;
use cgward_policy::limit::{self, Limit};
use cgward_policy::mount_options::{MountOptions, RECURSIVE_PROTECTION};
use cgward_policy::node::{Node, Systemd};
use cgward_policy::path::{Location, slice_of};
use cgward_policy::protection;
use cgward_policy::snapshot::CgroupSnapshot;
use cgward_policy::table::Role;
use cgward_policy::unit::{Defaults, Rewrite, Unit};
use cgward_policy::value::Value;
use cgward_policy::wanted::Wanted;

use crate::cgroup_files::{read, read_if_present, usable_devices, v1_quota};
use crate::memo::Memo;
use crate::memory;
use crate::ownership::{OwnedCgroup, main_path};
use crate::stamps::Stamps;

/// A target at one moment: its cgroup, what is wanted of it, and what it holds.
#[derive(Clone, Debug)]
pub struct Observation {
    pub cgroup: OwnedCgroup,
    pub wanted: Wanted,
    pub snapshot: CgroupSnapshot,
    pub tighter_ancestors: Vec<TighterAncestor>,
    /// What could not be read, apart from cgroup files.
    pub gaps: Vec<String>,
    /// When the cgroup's files had been read.
    pub taken: Instant,
    /// Of the files from which the wanted values come, where another program can change those.
    pub records: Stamps,
    pub unit_files: Stamps,
}

impl Observation {
    /// Everything that could not be read.
    pub fn unknowns(&self) -> impl Iterator<Item = String> {
        let unreadable = self.snapshot.unreadable.iter();
        let files = unreadable.map(|(file, error)| format!("cannot read {file}: {error}"));
        files.chain(self.gaps.iter().cloned())
    }

    pub(crate) fn wants_the_same_as(&self, other: &Self) -> bool {
        self.wanted.limits == other.wanted.limits
            && self.wanted.overridden == other.wanted.overridden
    }

    /// Whether the same is wanted, and the wanted files and the unit's files hold the same.
    pub(crate) fn shows_the_same_as(&self, other: &Self) -> bool {
        self.wants_the_same_as(other)
            && self.wanted_files().eq(other.wanted_files())
            && self.snapshot.saved == other.snapshot.saved
    }

    fn wanted_files(&self) -> impl Iterator<Item = &Limit> {
        let kernel = self.snapshot.kernel.iter();
        kernel.filter(|held| limit::find(&self.wanted.limits, &held.name).is_some())
    }
}

/// For one scan: it holds a connection to systemd.
pub struct Observer<'a> {
    pub(crate) host: &'a dyn Host,
    pub(crate) node: Node,
    /// Finding systemd's directories takes a dozen system calls, which reading files does not need.
    units: OnceLock<UnitFiles<'a>>,
    pub(crate) config: OnceLock<Config>,
    manager: Option<Arc<dyn UnitManager>>,
    defaults: Defaults,
    /// Whether a unit's files stand in for what systemd has in memory.
    trusts_unit_files: bool,
    /// The ancestors' units by name, and their limits by path and file.
    slices: Memo<String, Unit>,
    ancestors: Memo<(String, String), Value>,
    mount_options: Memo<(), MountOptions>,
}

impl<'a> Observer<'a> {
    pub async fn new(host: &'a dyn Host) -> io::Result<Self> {
        let mut observer = Self::without_bus(host, host.describe(true).await?);
        if observer.node.systemd != Systemd::Absent
            && let Ok(manager) = host.connect_to_systemd().await
        {
            let defaults = manager.defaults().await;
            // Each further call to a systemd that hangs would wait for its whole deadline too.
            let hangs = defaults.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::TimedOut);
            observer.defaults = defaults.unwrap_or_default();
            observer.manager = (!hangs).then(|| manager.into());
        }
        Ok(observer)
    }

    /// For looking at cgroups alone, and not at their units in memory.
    pub fn without_bus(host: &'a dyn Host, node: Node) -> Self {
        let (units, config, manager, defaults, trusts_unit_files) = Default::default();
        Self {
            host,
            node,
            units,
            config,
            manager,
            defaults,
            trusts_unit_files,
            slices: Memo::off(),
            ancestors: Memo::off(),
            mount_options: Memo::off(),
        }
    }

    fn units(&self) -> &UnitFiles<'a> {
        self.units.get_or_init(|| UnitFiles::under(self.host, Path::new("/")))
    }

    /// For one pass over many cgroups: it reads what they have in common only once. A repair
    /// needs this observer, which reads everything anew.
    pub fn for_one_pass(&self, has_many_units: bool) -> Self {
        let units = UnitFiles::under(self.host, Path::new("/"));
        Self {
            units: if has_many_units { units.listed_once() } else { units }.into(),
            config: OnceLock::new(),
            manager: self.manager.clone(),
            slices: Memo::on(),
            ancestors: Memo::on(),
            mount_options: Memo::on(),
            ..*self
        }
    }

    /// The same, but it asks systemd about no unit. What it sees is no ground for a write.
    #[must_use]
    pub fn trusting_unit_files(self) -> Self {
        Self { trusts_unit_files: true, ..self }
    }

    /// Whether systemd runs here, and did not answer.
    pub fn lacks_systemd(&self) -> bool {
        self.node.systemd != Systemd::Absent && self.defaults.tasks_max.is_none()
    }

    /// Whether the records, the unit's files and the wanted files are still as they were observed.
    pub fn is_unchanged(&self, earlier: &Observation) -> bool {
        let mut now = CgroupSnapshot::of_files(self.node, Vec::new());
        self.read_files(&earlier.cgroup.cgroup, &earlier.wanted.limits, &mut now);
        now.kernel.iter().eq(earlier.wanted_files())
            && earlier.records.are_current(self.host)
            && earlier.unit_files.are_current(self.host)
    }

    /// Reads only the wanted files and, if the memory limit is above the wanted one, the memory in use.
    pub(crate) fn observe_files(&self, owned: &OwnedCgroup, mut wanted: Wanted) -> Observation {
        let unit_files = Stamps::of_unit(self.host, owned.unit.as_deref());
        let mut snapshot = CgroupSnapshot::of_files(self.node, Vec::new());
        (snapshot.nested, snapshot.default_tasks_max) = (owned.nested, self.defaults.tasks_max);
        self.read_files(&owned.cgroup, &wanted.limits, &mut snapshot);
        wanted.doubt_the_record(&snapshot.kernel);
        let limit_in = |limits: &[Limit]| limit::number(limits, Role::MemoryLimit);
        if limit_in(&wanted.limits).is_some_and(|asked| Some(asked) < limit_in(&snapshot.kernel)) {
            snapshot.memory = memory::usage(self.host, &owned.cgroup).ok();
        }
        let taken = self.host.now();
        let (cgroup, (tighter_ancestors, gaps, records)) = (owned.clone(), Default::default());
        Observation {
            cgroup,
            wanted,
            snapshot,
            tighter_ancestors,
            gaps,
            taken,
            records,
            unit_files,
        }
    }

    /// Also reads the unit's files and the devices. That is enough just after a runtime has set the
    /// cgroup up, and it is on the path of every container's start.
    pub(crate) fn observe_briefly(&self, owned: &OwnedCgroup, wanted: Wanted) -> Observation {
        let mut observation = self.observe_files(owned, wanted);
        let Observation { snapshot, gaps, .. } = &mut observation;
        let Some(name) = &owned.unit else { return observation };
        let saved = self.units().load(name).map(|unit| unit.with_defaults(name, self.defaults));
        snapshot.saved = or_gap(gaps, "its unit's files", saved);
        if let Some(unit) = &snapshot.saved {
            let devices = unlisted_devices(self.host, &owned.cgroup, unit);
            let devices = or_gap(gaps, "its device access", devices);
            snapshot.devices_at_risk = devices.map(|devices| devices.given).unwrap_or_default();
        }
        observation
    }

    /// Reads everything that bears on the cgroup's limits, now and after a reload.
    pub async fn observe(&self, owned: &OwnedCgroup, wanted: Wanted) -> Observation {
        let mut observation = self.observe_briefly(owned, wanted);
        let Observation { wanted, snapshot, tighter_ancestors, gaps, .. } = &mut observation;
        let mut others = limit::affected_by_systemd(&self.node);
        others.retain(|file| limit::find(&wanted.limits, &file.name).is_none());
        self.read_files(&owned.cgroup, &others, snapshot);

        let ancestors = owned.cgroup.ancestors();
        if self.node.cgroup == V1 {
            snapshot.ceiling = ancestors.iter().find_map(|cgroup| v1_quota(self.host, cgroup));
        }
        if let (Some(name), Some(saved)) = (&owned.unit, &snapshot.saved) {
            snapshot.loaded = match self.trusts_unit_files {
                true => Some(saved.clone()),
                false => or_gap(gaps, "its unit", self.loaded_unit(name).await),
            };
            let slices = ancestors.iter().map(|cgroup| slice_of(main_path(cgroup)));
            for slice in slices.filter(|name| name.ends_with(".slice")) {
                if let Some(unit) = or_gap(
                    gaps,
                    slice,
                    self.slices.or_read(slice.to_owned(), || self.units().load(slice)),
                ) {
                    self.note_slice(slice, &unit, snapshot).await;
                }
            }
        }
        let tighter = wanted.limits.iter().filter_map(|asked| {
            self.tighter(&ancestors, asked).or_else(|| self.capping(&ancestors, asked))
        });
        *tighter_ancestors = tighter.collect();
        observation
    }

    /// Observes a cgroup above the containers, such as a pod's, which its path alone identifies.
    pub async fn level(&self, path: &str, expected: &Expected) -> io::Result<Observation> {
        let name = slice_of(path);
        let is_unit = self.node.systemd != Systemd::Absent
            && (name.ends_with(".slice") || name.ends_with(".service"));
        let location = Location { path: path.to_owned(), unit: is_unit.then(|| name.to_owned()) };
        let owned = OwnedCgroup::named(self.host, &location)?;
        // What is wanted depends on the unit, so it is known only once that has been read.
        let placeholders =
            Wanted { limits: expected.placeholders(&self.node), ..Wanted::default() };
        let observation = self.observe(&owned, placeholders).await;
        let wanted = expected.wanted(&observation.snapshot);
        // A tighter limit above is reported for the containers, which it binds.
        let ancestors = owned.cgroup.ancestors();
        let capped = wanted.limits.iter().filter_map(|asked| self.capping(&ancestors, asked));
        Ok(Observation { tighter_ancestors: capped.collect(), wanted, ..observation })
    }

    fn read_files(&self, cgroup: &Cgroup, files: &[Limit], snapshot: &mut CgroupSnapshot) {
        for file in files {
            match read_if_present(self.host, cgroup, file) {
                Ok(held) => snapshot.kernel.extend(held),
                Err(error) => snapshot.unreadable.push((file.name.clone(), error.to_string())),
            }
        }
    }

    async fn loaded_unit(&self, name: &str) -> io::Result<Unit> {
        let manager = self.manager.as_ref().ok_or(io::Error::other("systemd does not answer"))?;
        manager.loaded_unit(name).await
    }

    /// Adds what the next reload makes of a slice above the cgroup.
    async fn note_slice(&self, name: &str, slice: &Unit, snapshot: &mut CgroupSnapshot) {
        let mut disabled = slice.disabled.clone();
        if self.node.cgroup == V1 {
            // On v1 the runtime creates cgroups that systemd does not know of and leaves alone.
            // Only a setting that systemd has yet to load removes any.
            if !disabled.is_empty()
                && let Ok(loaded) = self.loaded_unit(name).await
            {
                disabled.retain(|new| loaded.disabled.iter().all(|known| known.0 != new.0));
            }
            let pairs =
                snapshot.kernel.iter().filter_map(|file| match slice.rewrite(file, &self.node) {
                    Rewrite::To(Value::Bandwidth(pair)) if pair.is_limited() => Some(pair),
                    _ => None,
                });
            snapshot.ceiling_after_reload =
                pairs.chain(snapshot.ceiling_after_reload).min_by(|a, b| a.compare(*b));
        }
        snapshot.disabled.extend(disabled);
    }

    fn setting_of(&self, ancestor: &Cgroup, file: &Limit) -> io::Result<Value> {
        let key = (ancestor.path(file.controller()).unwrap_or_default().into(), file.name.clone());
        self.ancestors.or_read(key, || read(self.host, ancestor, file).map(|held| held.value))
    }

    /// The ancestor that makes a memory protection void, wholly or in part.
    fn capping(&self, ancestors: &[Cgroup], asked: &Limit) -> Option<TighterAncestor> {
        let is_protection = protection::FILES.contains(&asked.name.as_str());
        let own = asked.value.number().filter(|&bytes| is_protection && bytes > 0)?;
        let mut settings = Vec::new();
        for ancestor in ancestors {
            match (main_path(ancestor), self.setting_of(ancestor, asked)) {
                (path, Ok(setting)) => settings.push((path, setting.number()?)),
                ("/", Err(_)) => {}
                (_, Err(_)) => return None,
            }
        }
        // The kernel keeps whole pages.
        let own = own - own % self.node.page_size;
        // Most protections are granted in full, whatever the mount's options are.
        protection::cap(own, &settings, false)?;
        let options = self.mount_options.or_read((), || self.host.mount_options());
        let is_recursive = options.ok()?.has(RECURSIVE_PROTECTION);
        let (path, grants) = protection::cap(own, &settings, is_recursive)?;
        Some(TighterAncestor { asked: asked.clone(), path: path.into(), allows: grants.into() })
    }

    fn tighter(&self, ancestors: &[Cgroup], asked: &Limit) -> Option<TighterAncestor> {
        if !asked.is_upper_limit() || asked.asks_nothing() {
            return None;
        }
        ancestors.iter().find_map(|ancestor| {
            let path = ancestor.path(asked.controller())?.to_owned();
            let allows = self.setting_of(ancestor, asked).ok()?;
            // A pod and its container may round the same CPU limit differently.
            let pairs = allows.bandwidth().zip(asked.value.bandwidth());
            let is_rounding = pairs.is_some_and(|(allowed, asked)| allowed.is_near(asked));
            (allows.is_below(&asked.value) && !is_rounding).then(|| TighterAncestor {
                asked: asked.clone(),
                path,
                allows,
            })
        })
    }
}

/// The devices that a cgroup can use and that systemd revokes when it next realizes the unit.
#[derive(Debug, Default)]
pub(crate) struct UnlistedDevices {
    pub all: Vec<Grant>,
    /// Without those that every container has.
    pub given: Vec<Grant>,
    /// Whether the unit has a device list at all.
    pub is_restricted: bool,
}

pub(crate) fn unlisted_devices(
    host: &dyn Host,
    cgroup: &Cgroup,
    unit: &Unit,
) -> io::Result<UnlistedDevices> {
    let allowed = devices::allowed_by(unit, host);
    if devices::revoked(&Grant::everything(), &allowed).is_empty() {
        return Ok(UnlistedDevices::default());
    }
    let usable = usable_devices(host, cgroup)?;
    let all = devices::revoked(&usable, &allowed);
    Ok(UnlistedDevices { given: devices::extraordinary(&usable, &all), all, is_restricted: true })
}

pub(crate) fn or_gap<T>(
    gaps: &mut Vec<String>,
    what: &str,
    read: Result<T, impl Display>,
) -> Option<T> {
    read.inspect_err(|error| gaps.push(format!("cannot read {what}: {error}"))).ok()
}
