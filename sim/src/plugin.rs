//! The NRI plugin, and containerd's calls to it around the stock shim's creates and resizes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use cgward_guard::container::RuntimeOptions;
use cgward_guard::lifecycle::{FollowedContainer, Identity, PluginGuard, Sandbox, Verdict};
use cgward_host::plugin_status::CONTAINERS;
use cgward_policy::spec::{Edits, Resources, Spec};
use serde_json::json;

use crate::actors::{describe, remove_last, resize, run_create, spec};
use crate::host::{SimHost, block_on};
use crate::runtime::{Request, Runtime};
use crate::world::{Container, NAMESPACE};

pub struct Plugin {
    host: SimHost,
    guard: PluginGuard,
    /// By the container's number.
    followed: BTreeMap<usize, FollowedContainer>,
}

fn resources(request: &Request) -> Resources {
    Resources::parse(request.to_json().to_string().as_bytes()).expect("it is JSON")
}

fn edited(request: &Request, edits: &Edits) -> Request {
    Request::from_json(&json!(edits.apply_to_resources(resources(request))))
}

/// Takes one step, and returns the verdict that it answers with.
fn verdict_of(step: impl FnOnce(&mut dyn FnMut(Verdict) -> bool)) -> Verdict {
    let mut answered = None;
    step(&mut |verdict| answered.replace(verdict).is_none());
    answered.expect("each step answers")
}

impl Plugin {
    pub fn new(host: &SimHost) -> Self {
        let guard = PluginGuard::new(Arc::new(host.clone()), true);
        Self { host: host.clone(), guard, followed: BTreeMap::new() }
    }

    fn follow(&self, container: &Container) -> FollowedContainer {
        let directory = &Path::new(CONTAINERS).join(&container.id);
        let binary = if container.state.runtime == Runtime::Crun { "crun" } else { "" };
        let options = json!({"binary_name": binary, "systemd_cgroup": container.state.has_unit});
        let options: RuntimeOptions = serde_json::from_value(options).expect("these are options");
        let identity = Identity { namespace: NAMESPACE, id: &container.id, directory };
        let spec = Spec::parse(&spec(container)).expect("it is a spec");
        block_on(self.guard.follow(identity, &spec, &options))
    }

    /// Whether the container runs.
    pub fn create(&mut self, mut container: Container, has_gpu: bool) -> bool {
        let (host, index) = (&self.host, self.host.world().containers.len());
        let mut followed = self.follow(&container);
        let sandbox = describe(host, 0);
        let sandbox = Sandbox { cgroups_path: &sandbox.spec.cgroups_path, pid: sandbox.pid };
        let Ok(edits) =
            verdict_of(|answer| followed.create(sandbox, Default::default(), true, answer))
        else {
            return false;
        };
        let given = edits.apply_to_spec(&spec(&container)).expect("it is a spec");
        container.stored = edited(&container.stored, &edits);
        let (pid, spec) = (container.pid, Spec::parse(&given).expect("it is a spec"));
        if !run_create(host, container, &given, has_gpu) {
            return false;
        }
        let describe = async || Ok(describe(host, index));
        let runs =
            verdict_of(|answer| block_on(followed.start(spec, pid, describe, answer))).is_ok();
        match runs {
            true => drop(self.followed.insert(index, followed)),
            false => remove_last(host),
        }
        runs
    }

    /// Whether the resize succeeds.
    pub fn resize(&mut self, index: usize, request: &Request, fails_after: Option<usize>) -> bool {
        let (host, followed) = (&self.host, self.followed.get_mut(&index).expect("it is followed"));
        host.world().awaited_resize = Some(request.clone());
        let mut answered = None;
        followed.update(&resources(request), |verdict| {
            answered = host.world().awaited_resize.take().map(|_| verdict);
            answered.is_some()
        });
        let given = match answered {
            // containerd has gone on without the plugin, and so has dropped it.
            None => return false,
            Some(Err(_)) => return false,
            Some(Ok(edits)) => edited(request, &edits),
        };
        if !resize(host, None, index, &given, fails_after) {
            self.adopt(index);
            return false;
        }
        let mut world = host.world();
        world.containers[index].asked = request.over(&world.containers[index].asked);
        drop(world);
        let spec = describe(host, index).spec;
        block_on(followed.updated(spec, async || Ok(describe(host, index)), |_| true));
        true
    }

    /// As after a new connection.
    pub fn adopt(&mut self, index: usize) {
        let (host, container) = (&self.host, describe(&self.host, index));
        if let Some(followed) = self.followed.get_mut(&index) {
            block_on(followed.adopt(&container, async || Ok(describe(host, index))));
        }
    }

    /// As after the agent's restart, which remembers nothing of the container.
    pub fn adopt_anew(&mut self, index: usize) {
        self.followed.remove(&index);
        let container = self.host.world().containers[index].clone();
        self.followed.insert(index, self.follow(&container));
        self.adopt(index);
    }
}
