//! Reads everything that bears on one running container's limits. Changes nothing.

use std::io::ErrorKind;

use anyhow::{Context, Result};
use cgward_host::bundle_state::BundleState;
use cgward_host::bus::Bus;
use cgward_host::cgroup::{Cgroup, Mounts};
use cgward_host::group::{self, Group};
use cgward_host::systemd::MANAGER;
use cgward_host::unit_files::UnitFiles;
use cgward_host::{ancestry, devices, unit};
use cgward_policy::devices::Grant;
use cgward_policy::drift::{Sighting, files_to_read};
use cgward_policy::finding::Subject;
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::{Node, Systemd};
use cgward_policy::path::{Location, form_of, locate};
use cgward_policy::rules::durability::is_upper_bound;
use cgward_policy::spec::Spec;
use cgward_policy::unit::{Rewrite, Setting, Unit};
use cgward_policy::value::Value;
use cgward_policy::{CgroupVersion, Driver};

use crate::running::{Running, Task};

pub struct Observer {
    node: Node,
    units: UnitFiles<'static>,
    bus: Option<Bus>,
    default_tasks_max: Option<u64>,
}

pub struct Seen {
    pub subject: Subject,
    pub group: Group,
    pub sighting: Sighting,
    /// Where the container belongs and where it is, if it is elsewhere.
    pub outside: Option<(String, String)>,
    /// An asked limit, and the nearest ancestor that allows less, with what it allows.
    pub tighter: Vec<(Limit, String, Value)>,
    pub devices_at_risk: Vec<Grant>,
    /// What could not be read.
    pub gaps: Vec<String>,
}

impl Observer {
    pub async fn new() -> Result<Self> {
        let node =
            cgward_host::node::observe(true).await.context("cannot see this node's cgroups")?;
        let bus = if node.systemd == Systemd::Absent { None } else { Bus::to_systemd().await.ok() };
        let default_tasks_max = match &bus {
            Some(bus) => bus.property(MANAGER, "DefaultTasksMax").await.ok(),
            None => None,
        };
        Ok(Self { node, units: UnitFiles::live(), bus, default_tasks_max })
    }

    /// `None` if the container has ended since it was listed.
    pub async fn see(&self, running: &Running, task: &Task) -> Option<Result<Seen>> {
        let seen = async { self.observe(task, running.spec(task).await?).await }.await;
        // A process that has exited has no working directory, even before it is reaped.
        let has_ended = std::fs::read_link(format!("/proc/{}/cwd", task.pid))
            .is_err_and(|error| error.kind() == ErrorKind::NotFound);
        (!has_ended).then_some(seen)
    }

    async fn observe(&self, task: &Task, spec: Spec) -> Result<Seen> {
        let found = Cgroup::of_pid(task.pid).context("cannot read its cgroup")?;
        let location = self.locate(&spec.cgroups_path);
        let group = Group::find(&found, location.as_ref());
        let outside = location.as_ref().and_then(|location| {
            let path = ["memory", "cpu"]
                .into_iter()
                .filter_map(|name| found.path(name))
                .find(|path| location.within(path).is_none())?;
            Some((location.path.clone(), path.to_owned()))
        });
        let resources = spec.resources.typed().context("cannot read its resources")?;
        let asked = limit::limits(
            &resources,
            &self.node,
            &ancestry::observe(Mounts::live()?, None, &resources, &self.node),
        );

        let mut gaps = Vec::new();
        let mut kernel = Vec::new();
        for file in files_to_read(&asked, &self.node) {
            match group::read(&group.cgroup, &file) {
                Ok(value) => kernel.push(file.with(value)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    return Err(error).with_context(|| format!("cannot read {}", file.name));
                }
            }
        }
        let (saved, loaded) = self.units_of(&group, &mut gaps).await;
        let (mut slices, mut disabled) = (Vec::new(), Vec::new());
        for path in location.iter().filter(|_| saved.is_some()).flat_map(Location::ancestors) {
            if let Ok(slice) = self.units.load(ancestry::slice_of(path)) {
                disabled.extend(self.vetoes(ancestry::slice_of(path), &slice).await);
                slices.push(slice);
            }
        }
        let restricts = |unit: &&Unit| !devices::at_risk(&Grant::everything(), unit).is_empty();
        let devices_at_risk = saved.as_ref().filter(restricts).and_then(|unit| {
            let usable = noting(&mut gaps, "its device access", devices::usable(&group.cgroup))?;
            Some(devices::given_and_at_risk(&usable, unit))
        });
        let state = task
            .bundle()
            .and_then(|bundle| noting(&mut gaps, "its shim's plan", BundleState::load(&bundle))?);
        let tighter =
            asked.iter().filter_map(|asked| tighter_ancestor(&group.cgroup, asked)).collect();
        let sighting = Sighting {
            node: self.node,
            ceiling: self.ceiling(&slices, &kernel),
            disabled,
            written_back: state.map(|state| state.written_back).unwrap_or_default(),
            nested: group.nested,
            asked,
            kernel,
            saved,
            loaded,
        };
        let devices_at_risk = devices_at_risk.unwrap_or_default();
        Ok(Seen { subject: spec.subject, group, sighting, outside, tighter, devices_at_risk, gaps })
    }

    fn locate(&self, path: &str) -> Option<Location> {
        let location = locate(path, form_of(path, Driver::Cgroupfs)?, self.node.rootless).ok()?;
        Some(Location {
            unit: location.unit.filter(|_| self.node.systemd != Systemd::Absent),
            ..location
        })
    }

    async fn units_of(
        &self,
        group: &Group,
        gaps: &mut Vec<String>,
    ) -> (Option<Unit>, Option<Unit>) {
        let Some(name) = &group.unit else { return (None, None) };
        let Some(mut saved) = noting(gaps, "its unit's files", self.units.load(name)) else {
            return (None, None);
        };
        if let Some(default) = self.default_tasks_max {
            saved.settings.entry("TasksMax").or_insert(Setting::Number(default));
        }
        let loaded = match &self.bus {
            Some(bus) => noting(gaps, "its unit", unit::loaded(bus, name).await),
            None => noting(gaps, "its unit", Err("systemd does not answer")),
        };
        (Some(saved), loaded)
    }

    /// The controllers that a slice will take away. On v1 the runtime makes cgroups behind systemd's
    /// back, which it leaves alone: only a setting that it has yet to load removes any.
    async fn vetoes(&self, name: &str, slice: &Unit) -> Vec<(String, String)> {
        let mut vetoes = slice.disabled.clone();
        if self.node.cgroup == CgroupVersion::V1
            && !vetoes.is_empty()
            && let Some(bus) = &self.bus
            && let Ok(loaded) = unit::loaded(bus, name).await
        {
            vetoes.retain(|veto| loaded.disabled.iter().all(|known| known.0 != veto.0));
        }
        vetoes
    }

    fn ceiling(
        &self,
        slices: &[Unit],
        kernel: &[Limit],
    ) -> Option<cgward_policy::bandwidth::Bandwidth> {
        let quota = kernel.iter().find(|limit| limit.value.bandwidth().is_some())?;
        let pair = |slice: &Unit| {
            if let Rewrite::To(value) = slice.rewrite(quota, &self.node) {
                value.bandwidth()
            } else {
                None
            }
        };
        slices.iter().filter_map(pair).filter(|pair| pair.is_limited()).min_by(|a, b| a.compare(*b))
    }
}

fn noting<T>(
    gaps: &mut Vec<String>,
    what: &str,
    read: Result<T, impl std::fmt::Display>,
) -> Option<T> {
    read.inspect_err(|error| gaps.push(format!("cannot read {what}: {error}"))).ok()
}

fn tighter_ancestor(cgroup: &Cgroup, asked: &Limit) -> Option<(Limit, String, Value)> {
    if !is_upper_bound(asked) || asked.is_vacuous() {
        return None;
    }
    std::iter::successors(cgroup.parent(), Cgroup::parent).find_map(|ancestor| {
        let value = group::read(&ancestor, asked).ok()?;
        let path = ancestor.path(asked.controller())?.to_owned();
        (value.is_below(&asked.value) && !asked.is_met_by(&value, true))
            .then(|| (asked.clone(), path, value))
    })
}
