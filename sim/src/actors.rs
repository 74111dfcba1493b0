//! The product's callers, as thin as the real ones: the shim, `fix` and the agent.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use cgward_guard::container::RunningContainer;
use cgward_guard::lifecycle::{Admission, ContainerGuard, PodGuard};
use cgward_guard::observe::{Observation, Observer};
use cgward_guard::repair::{Repair, repair};
use cgward_guard::repair_backoff::{Decision, RepairBackoff};
use cgward_policy::reconcile::Restrictions;
use cgward_policy::spec::Spec;
use serde_json::{Value as Json, json};

use crate::host::{SimHost, block_on};
use crate::kernel::{Knob, parent};
use crate::runtime::{Request, Runtime};
use crate::systemd::{Properties, property_of};
use crate::world::{Container, NAMESPACE};

fn bundle(container: &Container) -> PathBuf {
    PathBuf::from("/bundles").join(&container.id)
}

fn spec(container: &Container) -> Vec<u8> {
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
fn run_create(host: &SimHost, mut container: Container, spec: &[u8], has_gpu: bool) -> bool {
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
    guards: Vec<ContainerGuard>,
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
            runtime_is_crun: container.state.runtime == Runtime::Crun,
        };
        let Ok(guard) = block_on(pod.admit(admission)) else { return false };
        let edited = self.host.world().files.get(&bundle.join("config.json")).cloned();
        if !run_create(&self.host, container, &edited.unwrap_or(spec), has_gpu) {
            return false;
        }
        if block_on(guard.confirm(pid, false)).is_err() {
            let world = &mut *self.host.world();
            let refused = world.containers.pop().expect("it was just created");
            world.systemd.stop(&mut world.kernel, &refused.state.path);
            return false;
        }
        self.guards.push(guard);
        true
    }

    /// Whether the update succeeds. See [`crate::runtime::RuntimeState::update`] for `fails_after`.
    pub fn update(&self, index: usize, request: &Request, fails_after: Option<usize>) -> bool {
        let Some(guard) = self.guards.get(index) else {
            return self.host.world().run_update(index, request, fails_after);
        };
        let run = |given: Vec<u8>| async move {
            let given = Request::from_json(&serde_json::from_slice(&given).expect("it is JSON"));
            self.host.world().run_update(index, &given, fails_after).then_some(()).ok_or(())
        };
        block_on(guard.update(request.to_json().to_string().as_bytes(), run)).is_ok()
    }
}

/// As `fix` without `backoff`, and as one scan of the agent with it. `None` if nothing was tried.
pub fn repair_container(
    host: &SimHost,
    index: usize,
    ignore: &[String],
    backoff: Option<&mut RepairBackoff>,
) -> Option<Repair> {
    let observer = block_on(Observer::new(host)).ok()?;
    let look = async || -> io::Result<Option<Observation>> {
        let container = host.world().containers[index].clone();
        let running = RunningContainer {
            namespace: NAMESPACE.to_owned(),
            pid: container.pid,
            runtime: format!(
                "io.containerd.{}",
                if container.is_sandboxed { "runsc.v1" } else { "runc.v2" }
            ),
            bundle: Some(bundle(&container)),
            spec: Spec::parse(&spec(&container))?,
            id: container.id,
            plugin_runs: false,
        };
        Ok(observer.container(&running).await?.and_then(|observed| observed.limits))
    };
    let first = block_on(look()).ok()??;
    let excluded =
        match backoff.map(|backoff| backoff.decide(&index.to_string(), &first, ignore, 0)) {
            Some(Decision::RepairExcept(given_up)) => given_up,
            Some(Decision::Later | Decision::NothingToRepair) => return None,
            None => Vec::new(),
        };
    let restrictions = Restrictions { ignore, excluded: &excluded, files_only: false };
    Some(block_on(repair(host, first, look, restrictions)))
}
