//! What the running containers and the cgroups above them use, and what limits them. `tree`, `why`
//! and the agent's metrics all read this.

pub mod chain;
mod json;
mod reading;
mod unnamed;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use cgward_guard::container::RunningContainer;
use cgward_guard::observe::Observer;
use cgward_guard::ownership::main_path;
use cgward_host::cgroup::Cgroup;
use cgward_host::{Host, LiveHost};
use cgward_policy::finding::{Finding, Status, Subject};
use cgward_policy::level::{KubeletCgroup, Level, lineage, pod_uid_of};
use cgward_policy::limit::Limit;

pub use self::chain::{Bound, Chain, Sample};
pub use self::json::Cgroups;
pub use self::reading::{HugePages, Reading};
use crate::running::{Running, Task};
use crate::{Global, in_flight};

/// Ten periods of the usual length, so that throttling shows.
pub const SAMPLE: Duration = Duration::from_secs(1);
const UNKNOWN: &str = "usage-unknown";

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub id: String,
    pub subject: Subject,
    pub is_sandbox: bool,
    /// `None` inside the sandbox of a runtime such as gVisor.
    pub cgroup: Option<String>,
}

#[derive(Debug, Default)]
pub struct Usage {
    pub containers: Vec<Container>,
    /// By path.
    pub samples: BTreeMap<String, Sample>,
    /// Why containers could not be found.
    lost: Vec<Finding>,
    cgroups: BTreeMap<String, Cgroup>,
    files: Vec<Limit>,
}

impl Usage {
    /// Finds each container's cgroup, and takes the first reading.
    pub async fn begin(running: &Running) -> Result<Self> {
        let host = &LiveHost::TOOL;
        let node = host.describe(false).await.context("cannot see this node's cgroups")?;
        let observer = Observer::without_bus(host, node);
        let mut usage = Self { files: reading::limit_files(&node), ..Self::default() };
        let described = in_flight::each(&running.tasks, |task| running.identify(task)).await;
        for (task, container) in running.tasks.iter().zip(described) {
            match container.and_then(|container| usage.add_task(&observer, task, container)) {
                Err(error) if !task.has_exited() => {
                    let finding = Finding::new(UNKNOWN, Status::Unknown, format!("{error:#}"));
                    usage.lost.push(finding.with_subject(task.subject()));
                }
                _ => {}
            }
        }
        usage.read_again();
        Ok(usage)
    }

    /// As [`Self::begin`], for when containerd has failed with `error`: of the workloads that the
    /// cgroups themselves show, or those with this name. A socket that the user chose must work.
    pub async fn without_containerd(
        error: anyhow::Error,
        global: &Global,
        name: Option<&str>,
    ) -> Result<Self> {
        let host = &LiveHost::TOOL;
        let (None, Ok(mounts), Ok(node)) =
            (&global.address, host.mounts(), host.describe(false).await)
        else {
            return Err(error);
        };
        let lost = vec![Finding::new(
            "error",
            Status::Unknown,
            format!("only cgroups were read: {error:#}"),
        )];
        let mut usage = Self { files: reading::limit_files(&node), lost, ..Self::default() };
        for workload in unnamed::workloads() {
            if name.is_none_or(|name| unnamed::answers_to(&workload, name)) {
                let cgroup = workload.cgroup.as_ref().map(|path| mounts.cgroup(path));
                usage.add(workload, cgroup);
            }
        }
        usage.read_again();
        Ok(usage)
    }

    /// Takes a second reading after [`SAMPLE`].
    pub async fn sampled(mut self) -> Self {
        tokio::time::sleep(SAMPLE).await;
        self.read_again();
        self
    }

    /// Takes the earlier readings from `before`, so that the sample spans the time since then.
    pub fn since(&mut self, before: &Self) {
        for (path, sample) in &mut self.samples {
            sample.earlier =
                before.samples.get(path).map(|it| it.latest.clone()).unwrap_or_default();
        }
    }

    fn add_task(
        &mut self,
        observer: &Observer<'_>,
        task: &Task,
        container: RunningContainer,
    ) -> Result<()> {
        let cgroup = observer.cgroup_in_effect(&container)?;
        let own = cgroup.as_ref().map(|cgroup| main_path(cgroup).to_owned());
        let (id, subject) = (container.id, container.spec.subject);
        self.add(Container { id, subject, is_sandbox: task.is_sandbox, cgroup: own }, cgroup);
        Ok(())
    }

    fn add(&mut self, container: Container, cgroup: Option<Cgroup>) {
        for cgroup in std::iter::successors(cgroup, Cgroup::parent) {
            let path = main_path(&cgroup).to_owned();
            let level = Level::of(&path, container.cgroup.as_deref().unwrap_or_default());
            let (earlier, latest) = Default::default();
            let sample = Sample { path: path.clone(), level, earlier, latest };
            self.samples.entry(path.clone()).or_insert(sample);
            self.cgroups.entry(path).or_insert(cgroup);
        }
        self.containers.push(container);
    }

    fn read_again(&mut self) {
        for (sample, cgroup) in self.samples.values_mut().zip(self.cgroups.values()) {
            let latest = Reading::take(&LiveHost::TOOL, cgroup, &self.files);
            sample.earlier = std::mem::replace(&mut sample.latest, latest);
        }
    }

    pub fn chain(&self, path: &str) -> Option<Chain<'_>> {
        let above = lineage(path).skip(1).chain((path != "/").then_some("/"));
        let ancestors = above.filter_map(|path| self.samples.get(path)).collect();
        Some(Chain { own: self.samples.get(path)?, ancestors })
    }

    /// Each container that is no sandbox and has a cgroup.
    pub fn workloads(&self) -> impl Iterator<Item = (&Container, Chain<'_>)> {
        let containers = self.containers.iter().filter(|container| !container.is_sandbox);
        containers
            .filter_map(|container| Some((container, self.chain(container.cgroup.as_ref()?)?)))
    }

    /// The subject of each pod's cgroup, by its path.
    pub fn pods(&self) -> BTreeMap<&str, Subject> {
        let subjects = self.containers.iter().filter_map(|container| {
            let subject = Subject { container: None, ..container.subject.clone() };
            Some((pod_uid_of(container.cgroup.as_ref()?)?, subject))
        });
        let by_uid: BTreeMap<String, Subject> = subjects.collect();
        let pods = self.samples.keys().filter_map(|path| match KubeletCgroup::at(path)? {
            KubeletCgroup::Pod { uid, .. } => Some((path.as_str(), by_uid.get(&uid)?.clone())),
            _ => None,
        });
        pods.collect()
    }

    /// Whether it has every container that runs, or was selected.
    pub fn is_complete(&self) -> bool {
        self.lost.is_empty()
    }

    /// What could not be seen.
    pub fn unknowns(&self) -> Vec<Finding> {
        let unreadable = self.samples.values().flat_map(|sample| &sample.latest.unreadable);
        let unreadable = unreadable.map(|error| Finding::new(UNKNOWN, Status::Unknown, error));
        self.lost.iter().cloned().chain(unreadable).collect()
    }

    #[cfg(test)]
    pub fn of(containers: Vec<Container>, samples: impl IntoIterator<Item = Sample>) -> Self {
        let samples = samples.into_iter().map(|sample| (sample.path.clone(), sample)).collect();
        Self { containers, samples, ..Self::default() }
    }
}
