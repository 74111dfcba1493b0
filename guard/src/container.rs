//! A running container of any handler as a target: which cgroup is its own, and what it asks for.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cgward_host::bundle_state::{self, BundleState};
use cgward_host::cgroup::Cgroup;
use cgward_host::config;
use cgward_host::files::Files;
use cgward_host::plugin_status::CONTAINERS;
use cgward_policy::config::Rule;
use cgward_policy::drift::Membership;
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Systemd;
use cgward_policy::path::{Location, possible_locations};
use cgward_policy::spec::{MAX_SPEC_BYTES, Spec};
use cgward_policy::wanted::{RuncState, Wanted, recorded_resources};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::ancestry;
use crate::observe::{Observation, Observer, or_gap};
use crate::ownership::{OwnedCgroup, cgroup_of};
use crate::stamps::Stamps;

/// Parts of the names of runtimes that run a container inside a kernel of their own. The process
/// that containerd knows is then the sandbox's, and its cgroup is not the container's.
const SANDBOXED_RUNTIMES: [&str; 4] = ["runsc", "gvisor", "kata", "firecracker"];
/// Where a runtime keeps its state, unless the handler has the option `Root`.
pub const DEFAULT_RUNTIME_ROOT: &str = "/run/containerd/runc";

/// A container as containerd describes it.
#[derive(Clone, Debug)]
pub struct RunningContainer {
    /// containerd's, not the pod's.
    pub namespace: String,
    pub id: String,
    pub pid: i32,
    /// Such as `io.containerd.runc.v2`.
    pub runtime: String,
    pub bundle: Option<PathBuf>,
    /// The bundle's copy goes stale with the first resize, so a write needs containerd's.
    pub spec: Spec,
    /// Whether the NRI plugin runs, so that the files which it says it writes back are written back.
    pub plugin_runs: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ObservedContainer {
    /// `None` if no cgroup is provably the container's own.
    pub limits: Option<Observation>,
    pub membership: Membership,
    pub sureness: Sureness,
}

/// How far the files alone settle what a container asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sureness {
    /// No record would show a resize, so the observation is only as recent as the spec.
    pub rests_on_spec: bool,
    /// cgward's shim or plugin has a plan for it, and may be carrying that out.
    pub is_guarded: bool,
}

/// What a container asks for now, by every record that there is.
pub(crate) struct Asked {
    pub wanted: Wanted,
    /// The records that could not be read.
    pub gaps: Vec<String>,
    pub records: Stamps,
    pub sureness: Sureness,
}

/// The part of a bundle's `options.json` that says which runtime keeps its state where.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct RuntimeOptions {
    binary_name: String,
    root: String,
    pub systemd_cgroup: bool,
}

impl RuntimeOptions {
    pub fn of_bundle(files: &dyn Files, bundle: &Path) -> io::Result<Self> {
        Ok(read_json(files, &bundle.join("options.json"))?.unwrap_or_default())
    }

    fn binary(&self) -> &str {
        self.binary_name.rsplit('/').next().unwrap_or_default()
    }

    /// Where runc would keep the container's state.
    pub fn state_of(&self, container: &RunningContainer) -> PathBuf {
        let root = if self.root.is_empty() { DEFAULT_RUNTIME_ROOT } else { &self.root };
        Path::new(root).join(&container.namespace).join(&container.id).join("state.json")
    }

    pub fn is_crun(&self) -> bool {
        self.binary() == "crun"
    }

    /// `runtime` is the container's type, such as `io.containerd.runc.v2`.
    pub fn sandboxed_runtime<'a>(&'a self, runtime: &'a str) -> Option<&'a str> {
        [runtime, self.binary()].into_iter().find(|name| is_sandboxed(name))
    }
}

/// Takes the name of a runtime's type, or of its program.
pub fn is_sandboxed(runtime: &str) -> bool {
    SANDBOXED_RUNTIMES.iter().any(|part| runtime.contains(part))
}

impl Observer<'_> {
    /// `None` if the container has ended.
    pub async fn container(
        &self,
        container: &RunningContainer,
    ) -> io::Result<Option<ObservedContainer>> {
        let observed = self.running_container(container).await;
        if self.host.has_exited(container.pid) { Ok(None) } else { observed.map(Some) }
    }

    /// The cgroup whose limits apply to the container: its own, or else the one that its process is
    /// in. This is no proof of ownership. `None` if it runs inside its runtime's sandbox.
    pub fn cgroup_in_effect(&self, container: &RunningContainer) -> io::Result<Option<Cgroup>> {
        if self.options(container)?.sandboxed_runtime(&container.runtime).is_some() {
            return Ok(None);
        }
        match self.place(container, &[])?.0 {
            Some(owned) => Ok(Some(owned.cgroup)),
            None => cgroup_of(self.host, container.pid).map(Some),
        }
    }

    fn options(&self, container: &RunningContainer) -> io::Result<RuntimeOptions> {
        let options = container.bundle.as_ref().map(|it| RuntimeOptions::of_bundle(self.host, it));
        Ok(options.transpose()?.unwrap_or_default())
    }

    async fn running_container(
        &self,
        container: &RunningContainer,
    ) -> io::Result<ObservedContainer> {
        let options = self.options(container)?;
        if let Some(runtime) = options.sandboxed_runtime(&container.runtime) {
            let membership = Membership::Sandboxed(runtime.to_owned());
            return Ok(ObservedContainer { membership, ..Default::default() });
        }
        let Asked { wanted, gaps, records, sureness } = self.asked_under(container, &options)?;
        let (owned, membership) = self.place(container, &wanted.limits)?;
        let Some(owned) = owned else {
            return Ok(ObservedContainer { membership, ..Default::default() });
        };
        let mut observation = Observation { records, ..self.observe(&owned, wanted).await };
        observation.gaps.extend(gaps);
        Ok(ObservedContainer { limits: Some(observation), membership, sureness })
    }

    pub(crate) fn place(
        &self,
        container: &RunningContainer,
        limits: &[Limit],
    ) -> io::Result<(Option<OwnedCgroup>, Membership)> {
        let found =
            cgroup_of(self.host, container.pid).map_err(|error| named("its cgroup", error))?;
        let asked = &container.spec.cgroups_path;
        let mut membership = Membership::AsAsked;
        for location in possible_locations(asked, &container.id, self.node.rootless) {
            let unit = location.unit.filter(|_| self.node.systemd != Systemd::Absent);
            let location = Location { unit, ..location };
            match OwnedCgroup::of_process(container.pid, &found, &location, limits) {
                Ok(owned) => return Ok((Some(owned), membership)),
                Err(found) if membership == Membership::AsAsked && !asked.is_empty() => {
                    membership = Membership::Outside { expected: location.path, found };
                }
                Err(_) => {}
            }
        }
        if membership == Membership::AsAsked {
            membership =
                Membership::Unproven { found: crate::ownership::main_path(&found).to_owned() };
        }
        Ok((None, membership))
    }

    pub(crate) fn asked(&self, container: &RunningContainer) -> io::Result<Asked> {
        self.asked_under(container, &self.options(container)?)
    }

    /// Where runc would keep the container's state.
    pub(crate) fn runtime_state(&self, container: &RunningContainer) -> io::Result<PathBuf> {
        Ok(self.options(container)?.state_of(container))
    }

    fn asked_under(
        &self,
        container: &RunningContainer,
        options: &RuntimeOptions,
    ) -> io::Result<Asked> {
        let (state, mut unread) = (options.state_of(container), Vec::new());
        let of_shim = container.bundle.as_ref().map(|bundle| bundle.join(bundle_state::FILE));
        let records = Stamps::take(self.host, of_shim.into_iter().chain([state.clone()]));
        let gaps = &mut unread;
        let shim = container.bundle.as_ref().map(|bundle| BundleState::load(self.host, bundle));
        let shim = or_gap(gaps, "its shim's plan", shim.transpose()).flatten().flatten();
        let is_shims = shim.is_some();
        let shim = shim
            .or_else(|| or_gap(gaps, "the plugin's plan", self.plugin_state(container)).flatten());
        let runc: Option<RuncState> =
            or_gap(gaps, "its runtime's state", read_json(self.host, &state)).flatten();

        let spec = shim.as_ref().map_or(&container.spec, |shim| &shim.spec);
        let unreadable = |error: serde_json::Error| named("its resources", error.into());
        let declared = spec.resources.typed().map_err(unreadable)?;
        let recorded = recorded_resources(&spec.resources, runc.as_ref()).map_err(unreadable)?;
        let ancestry = ancestry::observe(self.host, None, &declared, &self.node);
        let limits = |resources| limit::limits(resources, &self.node, &ancestry);
        let planned = shim.as_ref().map(|shim| &shim.cgroup_files);
        let (declared, mut recorded) = (limits(&declared), limits(&recorded));
        // The plugin gives the runtime a CPU pair of its own, which hides a resize of that pair.
        let has_other_pair =
            shim.is_some() && limit::bandwidth(&recorded) != limit::bandwidth(&declared);
        let kept = shim.as_ref().and_then(|shim| shim.kept_memory.as_ref());
        if let Some(kept) = kept.filter(|kept| Some(kept.record) == self.host.last_change(&state)) {
            recorded.retain(|limit| !limit.is_memory_or_swap());
            recorded.extend(
                kept.asked.iter().filter_map(|(file, it)| Limit::parse(file, it, &self.node)),
            );
        }
        let mut wanted = Wanted::of_container(declared, recorded, planned);
        // The plugin rolls nothing back.
        wanted.alternatives.retain(|_| is_shims);
        let has_full_record = runc.is_some() && wanted.unconfirmed.is_empty() && !has_other_pair;
        let sureness =
            Sureness { rests_on_spec: !is_shims && !has_full_record, is_guarded: shim.is_some() };
        wanted.properties.clone_from(&spec.annotated_properties);
        wanted.written_back = shim.map(|shim| shim.written_back).unwrap_or_default();
        wanted.written_back.retain(|_| {
            let config = self.config.get_or_init(|| config::in_effect(self.host).config);
            config.action(Rule::Durability).enforces()
        });
        Ok(Asked { wanted, gaps: unread, records, sureness })
    }

    fn plugin_state(&self, container: &RunningContainer) -> io::Result<Option<BundleState>> {
        let Some(mut state) =
            BundleState::load(self.host, &Path::new(CONTAINERS).join(&container.id))?
        else {
            return Ok(None);
        };
        state.written_back.retain(|_| container.plugin_runs);
        // A plugin misses the updates that are made while it is away. containerd's copy differs from
        // what was asked only in a CPU pair that the plugin has repaired.
        let pair = |spec: &Spec| {
            limit::bandwidth(&limit::limits(
                &spec.resources.typed().ok()?,
                &self.node,
                &Default::default(),
            ))
        };
        let is_repaired = pair(&container.spec)
            .zip(pair(&state.spec))
            .is_none_or(|(stored, asked)| stored.is_rounding_of(asked));
        let stored = container.spec.resources.clone();
        let resources = if is_repaired && state.spec.resources.names_bandwidth() {
            stored.with_bandwidth_of(&state.spec.resources)
        } else {
            stored
        };
        state.spec = Spec { resources, ..container.spec.clone() };
        Ok(Some(state))
    }
}

/// `None` if the file does not exist.
fn read_json<T: DeserializeOwned>(files: &dyn Files, path: &Path) -> io::Result<Option<T>> {
    let parsed = match files.read(path, MAX_SPEC_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    parsed.map_err(|error| named(&path.to_string_lossy(), error))
}

fn named(what: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {what}: {error}"))
}
