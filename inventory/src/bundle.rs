//! One task, as its bundle describes it. containerd is asked only where the bundle does not say.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cgward_guard::container::{RunningContainer, RuntimeOptions};
use cgward_guard::ownership::{cgroup_of, main_path};
use cgward_host::cgroup::Cgroup;
use cgward_policy::path::possible_locations;
use cgward_policy::pods::State;
use cgward_policy::spec::{MAX_SPEC_BYTES, PodAnnotations, Spec};
use cgward_proto::containerd::{Containerd, TaskStatus};

use crate::Sources;

const SHIM_PATH: &str = "shim-binary-path";
const MAX_LINE_BYTES: usize = 4096;

/// A running container or sandbox.
#[derive(Clone, Debug)]
pub struct Task {
    /// With the spec that it was created from.
    pub container: RunningContainer,
    pub pod: PodAnnotations,
    /// Where its first process was when it was listed.
    pub cgroup: Cgroup,
}

impl Task {
    pub fn id(&self) -> &str {
        &self.container.id
    }

    /// A sandbox only holds a pod's namespaces.
    pub fn is_sandbox(&self) -> bool {
        self.pod.sandbox_id.as_deref() == Some(self.id())
    }

    /// Whether its process still runs where it was listed.
    pub(crate) fn is_as_listed(&self, sources: &Sources) -> bool {
        cgroup_of(sources.host, self.container.pid).is_ok_and(|now| now == self.cgroup)
    }
}

impl Sources {
    /// `None` unless it runs. `state` is what CRI says of it.
    pub(crate) async fn task(
        &self,
        namespace: &str,
        id: &str,
        state: Option<State>,
    ) -> Result<Option<Task>> {
        let is_running = state == Some(State::Running);
        let (mut container, pod) = match self.created(namespace, id)? {
            Some(created) => created,
            None if is_running => return self.task_without_bundle(namespace, id).await,
            None => return Ok(None),
        };
        if container.pid == 0 {
            // The shims that leave options.json write the pid too, once the runtime has created it.
            if !is_running && (state.is_some() || self.in_bundle(&container, "options.json")) {
                return Ok(None);
            }
            let Some(pid) = self.running_pid(namespace, id).await? else { return Ok(None) };
            container.pid = pid;
        } else if !is_running && self.awaits_start(&container)? {
            return Ok(None);
        }
        let Some(task) = self.with_cgroup(container, pod)? else { return Ok(None) };
        // The bundle of an ended task can stay for long enough that its pid is another process's.
        let RunningContainer { spec, .. } = &task.container;
        let mut places = possible_locations(&spec.cgroups_path, id, false).into_iter();
        if !is_running && places.all(|place| place.within(main_path(&task.cgroup)).is_none()) {
            return Ok(self.running_pid(namespace, id).await?.map(|_| task));
        }
        Ok(Some(task))
    }

    /// What a bundle says, with a pid of zero if it has none. `None` without a bundle.
    pub fn created(
        &self,
        namespace: &str,
        id: &str,
    ) -> Result<Option<(RunningContainer, PodAnnotations)>> {
        let Some(bundle) = self.bundle(namespace, id) else { return Ok(None) };
        let Some(bytes) = self.read(&bundle, "config.json", MAX_SPEC_BYTES)? else {
            return Ok(None);
        };
        let line = |name| self.line(&bundle, name);
        let (pid, mut shim) = (line("init.pid")?.parse().unwrap_or(0), line(SHIM_PATH)?);
        let (spec, pod) = match Spec::parse_with_pod(&bytes) {
            // containerd may be in the middle of writing it.
            Err(_) if shim.is_empty() && pid == 0 => return Ok(None),
            parsed => parsed.context("cannot read its bundle's config.json")?,
        };
        // containerd 2 names the shim only in the bundle that it was started for.
        if shim.is_empty()
            && let Some(sandbox) = pod.sandbox_id.as_ref().filter(|id| !id.contains('/'))
        {
            shim = self.line(&bundle.with_file_name(sandbox), SHIM_PATH)?;
        }
        Ok(Some((self.describe(namespace, id, pid, runtime_type(&shim), spec), pod)))
    }

    pub(crate) async fn task_without_bundle(
        &self,
        namespace: &str,
        id: &str,
    ) -> Result<Option<Task>> {
        let Some(pid) = self.running_pid(namespace, id).await? else { return Ok(None) };
        let (container, pod) = self.stored(namespace, id, pid).await?;
        self.with_cgroup(RunningContainer { bundle: None, ..container }, pod)
    }

    /// The container as containerd has it now.
    pub async fn stored(
        &self,
        namespace: &str,
        id: &str,
        pid: i32,
    ) -> Result<(RunningContainer, PodAnnotations)> {
        let stored = self.ask(async |it| Containerd(it).container(namespace, id).await).await?;
        let (spec, pod) =
            Spec::parse_with_pod(&stored.spec.value).context("cannot read its spec")?;
        Ok((self.describe(namespace, id, pid, stored.runtime.name.clone(), spec), pod))
    }

    /// Of a task that has been created, started or not. It may have ended since.
    pub async fn pid_of(&self, namespace: &str, id: &str) -> Result<Option<i32>> {
        match self.bundle(namespace, id).filter(|bundle| self.exists(bundle)) {
            Some(bundle) => Ok(self.line(&bundle, "init.pid")?.parse().ok()),
            None => self.running_pid(namespace, id).await,
        }
    }

    fn describe(
        &self,
        namespace: &str,
        id: &str,
        pid: i32,
        runtime: String,
        spec: Spec,
    ) -> RunningContainer {
        let spec = Spec { subject: spec.subject_in(namespace, id), ..spec };
        let (bundle, namespace, id) =
            (self.bundle(namespace, id), namespace.to_owned(), id.to_owned());
        RunningContainer { namespace, id, pid, runtime, bundle, spec, plugin_runs: false }
    }

    fn with_cgroup(
        &self,
        container: RunningContainer,
        pod: PodAnnotations,
    ) -> Result<Option<Task>> {
        ensure!(
            !self.daemons.are_out_of_sight,
            "its process is outside this PID namespace; run cgward on the node, or in a pod with hostPID"
        );
        let cgroup = cgroup_of(self.host, container.pid);
        if self.host.has_exited(container.pid) {
            return Ok(None);
        }
        Ok(Some(Task { container, pod, cgroup: cgroup.context("cannot read its cgroup")? }))
    }

    /// This makes containerd call the task's shim. `None` unless the task runs.
    async fn running_pid(&self, namespace: &str, id: &str) -> Result<Option<i32>> {
        let task = self.ask(async |it| Containerd(it).task(namespace, id).await).await;
        let Some(task) = task.context("its shim cannot be asked")? else { return Ok(None) };
        match task.status.enum_value() {
            Ok(TaskStatus::CREATED | TaskStatus::STOPPED) => Ok(None),
            Ok(TaskStatus::UNKNOWN) | Err(_) => bail!("its shim does not answer"),
            Ok(_) => Ok(Some(task.pid.cast_signed())),
        }
    }

    /// runc and crun keep a fifo beside their state until the workload begins.
    fn awaits_start(&self, container: &RunningContainer) -> Result<bool> {
        let Some(bundle) = &container.bundle else { return Ok(false) };
        let state = RuntimeOptions::of_bundle(self.host, bundle)?.state_of(container);
        Ok(self.exists(&state.with_file_name("exec.fifo")))
    }

    fn in_bundle(&self, container: &RunningContainer, name: &str) -> bool {
        container.bundle.as_ref().is_some_and(|bundle| self.exists(&bundle.join(name)))
    }

    /// Empty if the file does not exist.
    fn line(&self, bundle: &Path, name: &str) -> Result<String> {
        let bytes = self.read(bundle, name, MAX_LINE_BYTES)?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// `None` if the file does not exist.
    fn read(&self, bundle: &Path, name: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        match self.host.read(&bundle.join(name), limit) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("cannot read its bundle's {name}")),
        }
    }
}

/// The reverse of how containerd finds `containerd-shim-runc-v2` for `io.containerd.runc.v2`.
fn runtime_type(shim: &str) -> String {
    let name = shim.rsplit('/').next().and_then(|name| name.strip_prefix("containerd-shim-"));
    match name.and_then(|name| name.rsplit_once('-')) {
        Some((name, version)) => format!("io.containerd.{name}.{version}"),
        None => shim.to_owned(),
    }
}
