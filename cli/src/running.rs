//! The running containers of every handler, as containerd knows them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cgward_guard::container::{ObservedContainer, RunningContainer};
use cgward_guard::observe::Observer;
use cgward_host::{Host, LiveHost};
use cgward_policy::finding::Subject;
use cgward_policy::spec::Spec;
use cgward_policy::verdict::quoted;
use cgward_proto::containerd::{Containerd, TaskStatus};
use cgward_proto::cri::{Cri, PodSandbox};
use cgward_proto::grpc::Channel;

use crate::exit::Misuse;
use crate::{Global, socket};

const TASKS: &str = "io.containerd.runtime.v2.task";
const STATE_DIRECTORIES: [&str; 4] = [
    "/run/containerd",
    "/run/k3s/containerd",
    "/run/k0s/containerd",
    "/var/snap/microk8s/common/run/containerd",
];

pub struct Task {
    /// containerd's, not the pod's.
    pub namespace: String,
    pub id: String,
    pub pid: i32,
}

pub struct Running {
    containerd: Containerd,
    /// By namespace and name.
    handlers: BTreeMap<(Option<String>, Option<String>), String>,
    pub tasks: Vec<Task>,
}

impl Running {
    /// Every running container or, given the start of an id, the one that has it.
    pub async fn list(global: &Global, id: Option<&str>) -> Result<Self> {
        let channel = socket::connect(global).await?;
        let containerd = Containerd(channel.clone());
        let mut tasks = Vec::new();
        for namespace in containerd.namespaces().await? {
            let running = containerd.tasks(&namespace).await?.into_iter().filter(|task| {
                matches!(task.status.enum_value(), Ok(TaskStatus::RUNNING | TaskStatus::PAUSED))
                    && id.is_none_or(|id| task.id.starts_with(id))
            });
            tasks.extend(running.map(|task| Task {
                namespace: namespace.clone(),
                id: task.id,
                pid: task.pid.cast_signed(),
            }));
        }
        // containerd lists them in no set order.
        tasks.sort_by(|a, b| (&a.namespace, &a.id).cmp(&(&b.namespace, &b.id)));
        if let Some(id) = id {
            if tasks.iter().any(|task| task.id == id) {
                tasks.retain(|task| task.id == id);
            }
            if tasks.len() != 1 {
                let message = format!(
                    "{} running containers have an id that starts with {}",
                    tasks.len(),
                    quoted(id)
                );
                return Err(Misuse(message + "; `crictl ps` lists the ids").into());
            }
        }
        Ok(Self { containerd, handlers: handlers(channel).await, tasks })
    }

    /// containerd's copy, which follows CRI's resizes. The bundle's copy goes stale with the first resize.
    pub async fn spec(&self, task: &Task) -> Result<Spec> {
        Ok(self.describe(task).await?.spec)
    }

    /// Asks containerd about the container anew, and looks at its cgroup. `None` if it has ended.
    pub async fn observe(
        &self,
        observer: &Observer<'_>,
        task: &Task,
    ) -> (Subject, Result<Option<ObservedContainer>>) {
        match self.describe(task).await {
            Ok(container) => {
                let observed = observer.container(&container).await;
                (container.spec.subject, observed.map_err(Into::into))
            }
            Err(error) => {
                let subject = Spec::default().subject_in(&task.namespace, &task.id);
                (subject, if LiveHost::TOOL.has_exited(task.pid) { Ok(None) } else { Err(error) })
            }
        }
    }

    async fn describe(&self, task: &Task) -> Result<RunningContainer> {
        let container = self.containerd.container(&task.namespace, &task.id).await?;
        let mut spec = Spec::parse(&container.spec.value).context("cannot read its spec")?;
        let handler =
            self.handlers.get(&(spec.subject.namespace.clone(), spec.subject.pod.clone())).cloned();
        let runtime = container.runtime.into_option().map(|runtime| runtime.name);
        let handler = handler.or_else(|| runtime.clone());
        spec.subject = Subject { handler, ..spec.subject_in(&task.namespace, &task.id) };
        Ok(RunningContainer {
            namespace: task.namespace.clone(),
            id: task.id.clone(),
            pid: task.pid,
            runtime: runtime.unwrap_or_default(),
            bundle: task.bundle(),
            spec,
        })
    }
}

/// Empty without CRI, as under Docker.
async fn handlers(channel: Channel) -> BTreeMap<(Option<String>, Option<String>), String> {
    let mut pods = Cri(channel).list_pods().await.unwrap_or_default();
    pods.sort_by_key(|pod| pod.created_at);
    let entry = |pod: PodSandbox| {
        let handler = if pod.runtime_handler.is_empty() {
            "(default)".to_owned()
        } else {
            pod.runtime_handler
        };
        ((Some(pod.metadata.namespace.clone()), Some(pod.metadata.name.clone())), handler)
    };
    pods.into_iter().map(entry).collect()
}

impl Task {
    /// containerd does not say where bundles are, but a shim starts in the first of its pod's.
    pub fn bundle(&self) -> Option<PathBuf> {
        let usual = STATE_DIRECTORIES
            .iter()
            .map(|state| Path::new(state).join(TASKS).join(&self.namespace));
        let beside_shim = std::iter::once_with(|| {
            let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
            let shim = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
            Some(fs::read_link(format!("/proc/{shim}/cwd")).ok()?.parent()?.to_owned())
        });
        usual
            .chain(beside_shim.flatten())
            .map(|bundles| bundles.join(&self.id))
            .find(|bundle| bundle.is_dir())
    }
}
