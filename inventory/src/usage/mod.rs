//! Reads what the running containers and the cgroups above them use, for `tree`, `why` and the
//! agent's metrics.

pub(crate) mod contention;
mod eviction;
mod io;
pub(crate) mod open_files;
mod reading;
pub(crate) mod unnamed;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use cgward_guard::observe::Observer;
use cgward_guard::ownership::main_path;
use cgward_host::cgroup::Cgroup;
use cgward_host::plugin_status::{CONTAINERS, PluginMode, PluginStatus};
use cgward_host::{Host, config};
use cgward_node::containerd::OUR_TYPE;
use cgward_policy::config::Mode;
use cgward_policy::finding::{Finding, Status};
use cgward_policy::level::Level;
use cgward_policy::limit::Limit;
use cgward_policy::table::Role;
use cgward_policy::usage::{Container, Reading, Sample, UNKNOWN, Usage};

pub use self::eviction::Eviction;
pub(crate) use self::reading::Counters;
use self::reading::Needs;
use crate::{Inventory, Task};

/// Ten periods of the usual length, so that throttling shows.
const SAMPLE: Duration = Duration::from_secs(1);

pub struct Sampler {
    pub usage: Usage,
    host: &'static dyn Host,
    /// By path, as the samples are.
    cgroups: BTreeMap<String, Cgroup>,
    files: Vec<Limit>,
    /// Whether it also reads what only the causes of `why` need.
    reads_evidence: bool,
    pub reads_protections: bool,
}

impl Sampler {
    /// Finds each container's cgroup, and reads nothing yet.
    pub async fn of(inventory: &Inventory) -> Result<Self> {
        Self::of_some(inventory, |_| true, false).await
    }

    pub(crate) async fn of_some(
        inventory: &Inventory,
        is_wanted: impl Fn(&str) -> bool,
        reads_evidence: bool,
    ) -> Result<Self> {
        let host = inventory.sources.host;
        let node = host.describe(false).await.context("cannot see this node's cgroups")?;
        let observer = Observer::without_bus(host, node);
        let mount_options = host.mount_options().unwrap_or_default();
        let usage = Usage { mount_options, ..Usage::default() };
        let (cgroups, files) = (BTreeMap::new(), reading::limit_files(&node));
        let mut sampler =
            Self { usage, host, cgroups, files, reads_evidence, reads_protections: false };
        let unknown = |why: String| Finding::new(UNKNOWN, Status::Unknown, why);
        for task in inventory.tasks.iter().filter(|task| is_wanted(task.id())) {
            let (id, subject) = (task.id().to_owned(), task.container.spec.subject.clone());
            match observer.cgroup_in_effect(&task.container) {
                Ok(cgroup) => {
                    let own = cgroup.as_ref().map(|cgroup| main_path(cgroup).to_owned());
                    sampler.add(
                        Container {
                            id,
                            subject,
                            is_sandbox: task.is_sandbox(),
                            cgroup: own,
                            guard: None,
                        },
                        cgroup,
                    );
                }
                Err(_) if host.has_exited(task.container.pid) => {}
                Err(error) => {
                    sampler.usage.unseen.push(unknown(error.to_string()).with_subject(subject))
                }
            }
        }
        let unseen = inventory.unseen.iter().filter(|it| is_wanted(&it.id));
        sampler
            .usage
            .unseen
            .extend(unseen.map(|it| unknown(it.why.clone()).with_subject(it.subject.clone())));
        if let Some(why) = inventory.pods_unknown.as_ref().or(inventory.tasks_unknown.as_ref()) {
            let message = format!("only files were read: {why}");
            sampler.usage.unseen.push(Finding::new("error", Status::Unknown, message));
        }
        Ok(sampler)
    }

    /// Where containerd cannot be asked, the cgroups themselves may show other workloads. This adds
    /// them, or those with this name.
    pub fn add_unnamed(&mut self, inventory: &Inventory, name: Option<&str>) {
        let (sources, Ok(mounts)) = (&inventory.sources, self.host.mounts()) else { return };
        if sources.containerd_failure().is_none() {
            return;
        }
        for workload in unnamed::workloads(sources) {
            let path = workload.cgroup.as_ref().filter(|it| !self.cgroups.contains_key(*it));
            if let Some(cgroup) = path.map(|path| mounts.cgroup(path))
                && name.is_none_or(|name| unnamed::answers_to(&workload, name))
            {
                self.add(workload, Some(cgroup));
            }
        }
    }

    /// A pod's cgroup counts its kills even while no container runs in it.
    pub(crate) fn add_pod(&mut self, path: &str) {
        self.add_cgroups(self.host.mounts().ok().map(|mounts| mounts.cgroup(path)), "");
    }

    /// Says of each container what keeps its limits.
    pub fn add_guards(&mut self, inventory: &Inventory) {
        let config = config::in_effect(self.host).config;
        let plugin = PluginStatus::read().ok().flatten().filter(|it| it.problem.is_none());
        let guard = |Task { container, .. }: &Task| {
            let plugin = plugin.as_ref().filter(|_| container.plugin_runs);
            let is_followed =
                || inventory.sources.exists(&Path::new(CONTAINERS).join(&container.id));
            match plugin.map(|it| PluginMode::of(it.enforces, &config)) {
                _ if container.runtime == OUR_TYPE && config.mode == Mode::Audit => "shim-audit",
                _ if container.runtime == OUR_TYPE => "shim",
                Some(PluginMode::Enforcing) if is_followed() => "nri",
                Some(PluginMode::Auditing | PluginMode::AuditingAsConfigured) => "nri-audit",
                _ => "none",
            }
        };
        let guards: BTreeMap<_, _> =
            inventory.tasks.iter().map(|it| (it.id(), guard(it))).collect();
        for container in &mut self.usage.containers {
            container.guard = guards.get(container.id.as_str()).copied();
        }
    }

    /// Reads everything twice, a second apart.
    pub async fn sampled(mut self) -> Usage {
        self.read_all();
        self.host.sleep_until(self.host.now() + SAMPLE).await;
        self.read_all();
        let workloads =
            self.usage.containers.iter().filter(|it| self.reads_evidence && !it.is_sandbox);
        for path in workloads.filter_map(|it| it.cgroup.as_ref()) {
            if let Some((sample, cgroup)) =
                self.usage.samples.get_mut(path).zip(self.cgroups.get(path))
            {
                sample.latest.details_mut().open_files =
                    open_files::fullest(&Counters { host: self.host, cgroup });
            }
        }
        self.usage
    }

    pub fn read_all(&mut self) {
        for (sample, cgroup) in self.usage.samples.values_mut().zip(self.cgroups.values()) {
            let mut latest = reading::limits(self.host, cgroup, &self.files);
            let counters = Counters { host: self.host, cgroup };
            reading::add_usage(&mut latest, &counters, &self.usage.mount_options);
            if self.reads_protections {
                reading::add_protections(&mut latest, &counters);
            }
            if self.reads_evidence {
                reading::add_evidence(&mut latest, &counters);
            }
            sample.earlier = mem::replace(&mut sample.latest, latest);
        }
    }

    /// Goes on from the readings of an earlier sampler, for the cgroups that both have.
    pub fn resume(&mut self, mut earlier: Usage) {
        for (path, sample) in &mut self.usage.samples {
            sample.latest = earlier.samples.remove(path).map(|it| it.latest).unwrap_or_default();
        }
    }

    /// Reads only how much the quotas throttle and how full the limits on processes are. It reads a
    /// cgroup's limits the first time, and again if `was_written` picks its path.
    pub fn read_few(&mut self, was_written: impl Fn(&str) -> bool) {
        self.files.retain(|file| matches!(file.role, Role::CpuQuota | Role::PidsLimit));
        let mut needs: BTreeMap<String, Needs> = BTreeMap::new();
        let sandboxes = self.usage.containers.iter().filter(|it| it.is_sandbox);
        let sandboxes: BTreeSet<_> = sandboxes.filter_map(|it| it.cgroup.as_ref()).collect();
        for (sample, cgroup) in self.usage.samples.values_mut().zip(self.cgroups.values()) {
            let Sample { path, earlier, latest, .. } = sample;
            *earlier = mem::take(latest);
            if sandboxes.contains(path) {
                continue;
            }
            *latest = match earlier.taken.is_none()
                || !earlier.unreadable.is_empty()
                || was_written(path)
            {
                true => reading::limits(self.host, cgroup, &self.files),
                false => Reading { limits: mem::take(&mut earlier.limits), ..Reading::default() },
            };
        }
        for (_, chain) in self.usage.workloads() {
            let time_throttled_above =
                chain.ancestors.iter().any(|it| it.limit(Role::CpuQuota).is_some());
            needs.insert(chain.own.path.clone(), Needs { cpu_time: true, time_throttled_above });
        }
        for (sample, cgroup) in self.usage.samples.values_mut().zip(self.cgroups.values()) {
            let needs = needs.get(&sample.path).copied().unwrap_or_default();
            reading::add_few_counters(&mut sample.latest, self.host, cgroup, needs);
        }
    }

    pub(crate) fn counters(&self, path: &str) -> Option<Counters<'_>> {
        Some(Counters { host: self.host, cgroup: self.cgroups.get(path)? })
    }

    fn add(&mut self, container: Container, cgroup: Option<Cgroup>) {
        self.add_cgroups(cgroup, container.cgroup.as_deref().unwrap_or_default());
        self.usage.containers.push(container);
    }

    /// With those above it. `container` is the path of the container's own, if it is that.
    fn add_cgroups(&mut self, cgroup: Option<Cgroup>, container: &str) {
        for cgroup in std::iter::successors(cgroup, Cgroup::parent) {
            let path = main_path(&cgroup).to_owned();
            if self.cgroups.contains_key(&path) {
                break;
            }
            let level = Level::of(&path, container);
            let (earlier, latest) = Default::default();
            self.usage
                .samples
                .insert(path.clone(), Sample { path: path.clone(), level, earlier, latest });
            self.cgroups.insert(path, cgroup);
        }
    }
}
