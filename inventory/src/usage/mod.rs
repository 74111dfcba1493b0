//! Reads what the running containers and the cgroups above them use, for `tree`, `why` and the
//! agent's metrics.

mod reading;
mod unnamed;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use anyhow::{Context, Result};
use cgward_guard::observe::Observer;
use cgward_guard::ownership::main_path;
use cgward_host::Host;
use cgward_host::cgroup::Cgroup;
use cgward_policy::finding::{Finding, Status};
use cgward_policy::level::Level;
use cgward_policy::limit::Limit;
use cgward_policy::table::Role;
use cgward_policy::usage::{Container, Reading, Sample, UNKNOWN, Usage};

use self::reading::Needs;
use crate::Inventory;

/// Ten periods of the usual length, so that throttling shows.
const SAMPLE: Duration = Duration::from_secs(1);

pub struct Sampler {
    pub usage: Usage,
    host: &'static dyn Host,
    /// By path, as the samples are.
    cgroups: BTreeMap<String, Cgroup>,
    files: Vec<Limit>,
}

impl Sampler {
    /// Finds each container's cgroup, and reads nothing yet.
    pub async fn of(inventory: &Inventory) -> Result<Self> {
        let host = inventory.sources.host;
        let node = host.describe(false).await.context("cannot see this node's cgroups")?;
        let observer = Observer::without_bus(host, node);
        let (usage, cgroups, files) =
            (Usage::default(), BTreeMap::new(), reading::limit_files(&node));
        let mut sampler = Self { usage, host, cgroups, files };
        let unknown = |why: String| Finding::new(UNKNOWN, Status::Unknown, why);
        for task in &inventory.tasks {
            let (id, subject) = (task.id().to_owned(), task.container.spec.subject.clone());
            match observer.cgroup_in_effect(&task.container) {
                Ok(cgroup) => {
                    let own = cgroup.as_ref().map(|cgroup| main_path(cgroup).to_owned());
                    sampler.add(
                        Container { id, subject, is_sandbox: task.is_sandbox(), cgroup: own },
                        cgroup,
                    );
                }
                Err(_) if host.has_exited(task.container.pid) => {}
                Err(error) => {
                    sampler.usage.unseen.push(unknown(error.to_string()).with_subject(subject))
                }
            }
        }
        let unseen = inventory.unseen.iter();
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

    /// Reads everything twice, a second apart.
    pub async fn sampled(mut self) -> Usage {
        self.read_all();
        self.host.sleep_until(self.host.now() + SAMPLE).await;
        self.read_all();
        self.usage
    }

    pub fn read_all(&mut self) {
        for (sample, cgroup) in self.usage.samples.values_mut().zip(self.cgroups.values()) {
            let mut latest = reading::limits(self.host, cgroup, &self.files);
            reading::add_all_counters(&mut latest, self.host, cgroup);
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

    fn add(&mut self, container: Container, cgroup: Option<Cgroup>) {
        for cgroup in std::iter::successors(cgroup, Cgroup::parent) {
            let path = main_path(&cgroup).to_owned();
            if self.cgroups.contains_key(&path) {
                break;
            }
            let level = Level::of(&path, container.cgroup.as_deref().unwrap_or_default());
            let (earlier, latest) = Default::default();
            self.usage
                .samples
                .insert(path.clone(), Sample { path: path.clone(), level, earlier, latest });
            self.cgroups.insert(path, cgroup);
        }
        self.usage.containers.push(container);
    }
}
