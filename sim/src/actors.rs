//! The product's callers, as thin as the real ones: the shim, `fix` and the agent.

use std::path::PathBuf;
use std::sync::Arc;

use cgward_guard::apply::{Gate, Purpose, Scope};
use cgward_guard::container::RunningContainer;
use cgward_guard::lifecycle::{Admission, ContainerGuard, PodGuard};
use cgward_guard::observe::Observer;
use cgward_guard::repair::{Repair, SETTLE, repair};
use cgward_guard::repair_backoff::{Decision, RepairBackoff};
use cgward_host::config::{self, InEffect};
use cgward_policy::finding::Subject;
use cgward_policy::spec::Spec;
use serde_json::{Value as Json, json};

use crate::host::{SimHost, block_on};
use crate::kernel::{Knob, parent};
use crate::pod;
use crate::runtime::{Request, Runtime};
use crate::systemd::{Properties, property_of};
use crate::world::{Container, NAMESPACE};

fn bundle(container: &Container) -> PathBuf {
    PathBuf::from("/bundles").join(&container.id)
}

pub(crate) fn spec(container: &Container) -> Vec<u8> {
    let path = &container.state.path;
    let slice = parent(path).rsplit('/').next().unwrap_or_default();
    let path = match container.state.has_unit {
        true => format!("{slice}:cri-containerd:{}", container.id),
        false => path.clone(),
    };
    json!({"linux": {"cgroupsPath": path, "resources": container.stored.to_json()}})
        .to_string()
        .into()
}

/// Has the runtime create a container from this spec. On failure, nothing of it remains.
pub(crate) fn run_create(
    host: &SimHost,
    mut container: Container,
    spec: &[u8],
    has_gpu: bool,
) -> bool {
    let world = &mut *host.world();
    let spec: Json = serde_json::from_slice(spec).expect("a spec is JSON");
    let annotated = |knob| {
        let name = property_of(knob, world.kernel.is_v2)?;
        let text = spec["annotations"][format!("org.systemd.property.{name}")].as_str()?;
        Some((name, text.strip_prefix("uint64 ")?.parse().ok()?))
    };
    let annotated: Properties = Knob::ALL.into_iter().filter_map(annotated).collect();
    let request = Request::from_json(&spec["linux"]["resources"]);
    let path = container.state.path.clone();
    if container.state.create(&mut world.kernel, &mut world.systemd, &request, &annotated).is_err()
    {
        world.systemd.stop(&mut world.kernel, &path);
        return false;
    }
    // On v1 and under crun alike, the model keeps the device filter on the scope.
    world.kernel.cgroup_mut(&path).has_gpu = has_gpu;
    world.containers.push(container);
    true
}

/// A pod's shim: cgward's, or the stock one, which only runs the runtime.
pub struct Shim {
    host: SimHost,
    pod: Option<PodGuard>,
    /// In the order of the world's containers.
    guards: Vec<Arc<ContainerGuard>>,
}

impl Shim {
    pub fn new(host: &SimHost, is_cgward: bool) -> Self {
        let pod = is_cgward.then(|| PodGuard::new(Arc::new(host.clone())));
        Self { host: host.clone(), pod, guards: Vec::new() }
    }

    /// Whether the container runs.
    pub fn create(&mut self, container: Container, has_gpu: bool) -> bool {
        let (spec, bundle, pid) = (spec(&container), bundle(&container), container.pid);
        let Some(pod) = &self.pod else { return run_create(&self.host, container, &spec, has_gpu) };
        let admission = Admission {
            namespace: NAMESPACE,
            id: &container.id,
            bundle: &bundle,
            spec: &spec,
            systemd_cgroup: container.state.has_unit,
            runtime_is_sandboxed: false,
            runtime_is_crun: container.state.runtime == Runtime::Crun,
        };
        let Ok(guard) = block_on(pod.admit(admission)) else { return false };
        let edited = self.host.world().files.get(&bundle.join("config.json")).cloned();
        if !run_create(&self.host, container, &edited.unwrap_or(spec), has_gpu) {
            return false;
        }
        if block_on(guard.confirm(pid, false)).is_err() {
            remove_last(&self.host);
            return false;
        }
        self.guards.push(Arc::new(guard));
        true
    }

    /// `None` under the stock shim.
    pub fn guard_of(&self, index: usize) -> Option<Arc<ContainerGuard>> {
        self.guards.get(index).cloned()
    }
}

/// Deletes a container that has just been created, and refused.
pub(crate) fn remove_last(host: &SimHost) {
    let world = &mut *host.world();
    let refused = world.containers.pop().expect("it was just created");
    world.systemd.stop(&mut world.kernel, &refused.state.path);
}

/// `Task.Update`, through cgward's shim if there is a `guard`. Says whether it succeeds. See
/// [`crate::runtime::RuntimeState::update`] for `fails_after`.
pub(crate) fn update(
    host: &SimHost,
    guard: Option<&ContainerGuard>,
    index: usize,
    request: &Request,
    fails_after: Option<usize>,
) -> bool {
    let earlier = host.world().containers[index].asked.clone();
    let run = |given: &Request| {
        let mut world = host.world();
        let succeeded = world.run_update(index, given, fails_after);
        if succeeded {
            world.containers[index].asked = request.over(&earlier);
        }
        succeeded
    };
    let Some(guard) = guard else { return run(request) };
    let run = |given: Vec<u8>| async move {
        let given = Request::from_json(&serde_json::from_slice(&given).expect("it is JSON"));
        run(&given).then_some(()).ok_or(())
    };
    let succeeded = block_on(guard.update(request.to_json().to_string().as_bytes(), run)).is_ok();
    if !succeeded {
        host.world().containers[index].asked = earlier;
    }
    succeeded
}

/// The same through CRI, which stores the merged resources first and sends all of them.
pub(crate) fn resize(
    host: &SimHost,
    guard: Option<&ContainerGuard>,
    index: usize,
    request: &Request,
    fails_after: Option<usize>,
) -> bool {
    let earlier = host.world().containers[index].stored.clone();
    let merged = request.over(&earlier);
    host.world().containers[index].stored = merged.clone();
    let succeeded = update(host, guard, index, &merged, fails_after);
    if !succeeded {
        host.world().containers[index].stored = earlier;
    }
    succeeded
}

/// What containerd says of a container now.
pub fn describe(host: &SimHost, index: usize) -> RunningContainer {
    let container = host.world().containers[index].clone();
    let runtime = if container.is_sandboxed { "runsc.v1" } else { "runc.v2" };
    RunningContainer {
        namespace: NAMESPACE.to_owned(),
        pid: container.pid,
        runtime: format!("io.containerd.{runtime}"),
        bundle: Some(bundle(&container)),
        spec: Spec::parse(&spec(&container)).expect("it is a spec"),
        id: container.id,
        plugin_runs: true,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Container(usize),
    Pod,
}

/// As `fix` if it `is_typed`, and else as one scan of the agent. `None` if nothing was tried.
pub fn repair_target(
    host: &SimHost,
    target: Target,
    is_typed: bool,
    backoff: Option<&mut RepairBackoff>,
) -> Option<Repair> {
    let InEffect { config, problem } = config::put_into_effect(host);
    let observer = block_on(Observer::new(host)).ok().filter(|_| !is_typed || problem.is_none())?;
    let look = || async {
        match target {
            Target::Container(index) => {
                Ok(observer.container(&describe(host, index)).await?.and_then(|it| it.limits))
            }
            Target::Pod => pod::look(host, &observer).await,
        }
    };
    let first = block_on(look()).ok()??;
    let (purpose, subject) =
        (if is_typed { Purpose::Fix } else { Purpose::Repair }, Subject::default());
    let gate = Gate::new(host, purpose, &subject, config);
    let files = gate.files_to_repair(&first, Scope::default());
    let excluded = match backoff.map(|it| it.decide(&format!("{target:?}"), &first, files, 0)) {
        Some(Decision::RepairExcept(given_up)) => given_up,
        Some(Decision::Later | Decision::NothingToRepair) => return None,
        None => Vec::new(),
    };
    let scope = Scope { excluded: &excluded, files_only: false };
    Some(block_on(repair(&gate, first, look, scope, SETTLE)))
}
