//! Builds a [`Node`] from its files and, on this machine, from its running daemons.

mod live;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cgward_host::config::CONFIG_PATH;
use cgward_policy::Driver;
use cgward_policy::config::{Config, ConfigError};

use crate::cgroups::{self, KubepodsTree};
use crate::containerd::{Containerd, Service};
use crate::daemons;
use crate::init::Init;
use crate::kernel::Kernel;
use crate::kubelet::{Kubelet, Settings};
use crate::layout::Layout;
use crate::live::controllers::missing_in_files;
use crate::live::{Api, ApiError};
use crate::logind::Logind;
use crate::named_cgroups;
use crate::node::Node;
use crate::os_release::OsRelease;
use crate::process::ProcessTable;
use crate::root::{Format, Root};
use crate::runtime::{self, Runtime};
use crate::source::{FileProblem, Origin};
use crate::version::Version;

/// What the operator has said about the node, in place of what would be detected.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    /// containerd's socket, on a running node.
    pub address: Option<PathBuf>,
    /// The versions of the daemons that will read the files under a sysroot.
    pub containerd_version: Option<Version>,
    pub kubelet_version: Option<Version>,
}

impl Node {
    pub async fn observe(root: &Root, hints: &Hints) -> Self {
        let init = Init::observe(root).await;
        if root.is_live() {
            return Self::observe_live(root, init, hints).await;
        }
        let layout = Layout::detect(root, None);
        // dpkg knows nothing of the daemons that a distribution bundles.
        let recorded = |daemon, packages: &[&str]| {
            let packaged =
                || Version::of_package(root, packages).filter(|_| !layout.bundles_daemons());
            Version::of_report(root, daemon).or_else(packaged)
        };
        let version = hints.kubelet_version.or_else(|| recorded("kubelet", &["kubelet"]));
        let kubelet =
            Kubelet::read(root, &layout, None).map(|kubelet| Kubelet { version, ..kubelet });
        let version = hints
            .containerd_version
            .or_else(|| recorded("containerd", &["containerd", "containerd.io"]));
        let (runtime, containerd) = runtime::find(root, &layout, kubelet.as_ref(), &[], version);
        Self::assemble(root, layout, init, kubelet, runtime, containerd, None)
    }

    async fn observe_live(root: &Root, init: Init, hints: &Hints) -> Self {
        let table = ProcessTable::read();
        let processes = table.daemons();
        let layout = Layout::detect(root, Kubelet::process(&processes));
        let kubelet = Kubelet::read(root, &layout, Kubelet::process(&processes));
        let (runtime, unversioned) =
            runtime::find(root, &layout, kubelet.as_ref(), &processes, None);
        let address = hints.address.clone().unwrap_or_else(|| runtime.socket(&unversioned));
        let channel = daemons::connect(&address).await.map_err(|error| error.to_string());
        let containerd_version = async {
            let client = channel.clone().map(cgward_proto::containerd::Containerd);
            match async { client.ok()?.version().await.ok() }.await {
                Some(answer) => Version::find(&answer.version),
                None => unversioned.ask_version().await,
            }
        };
        let (version, kubelet_version) =
            tokio::join!(containerd_version, async { kubelet.as_ref()?.ask_version().await });
        let kubelet = kubelet.map(|kubelet| Kubelet { version: kubelet_version, ..kubelet });
        let containerd = unversioned.reread(root, &layout, version);
        let api = match &channel {
            Ok(channel) => Api::ask(channel, containerd.version).await,
            Err(reason) => Err(ApiError::Unreachable(reason.clone())),
        };
        let channel = match &api {
            Err(ApiError::Unreachable(_)) => Err("containerd could not be asked".to_owned()),
            _ => channel.as_ref().map_err(String::clone),
        };
        let mut node = Self::assemble(root, layout, init, kubelet, runtime, containerd, Some(api));
        let live = live::observe(&node, &table, channel).await;
        node.missing_controllers.clone_from(&live.missing_controllers);
        node.live = Some(live);
        node
    }

    /// The same node with its files read again from `root`. Its daemons are not asked again.
    pub fn reread(&self, root: &Root) -> Self {
        let layout = self.layout.reread(root);
        let kubelet = self.kubelet.as_ref().and_then(|old| {
            let new = Kubelet::read(root, &layout, old.launch.process.as_ref())?;
            Some(Kubelet { version: old.version, ..new })
        });
        let old = &self.containerd;
        let containerd =
            old.reread(root, &layout, (!old.is_version_assumed).then_some(old.version));
        let (runtime, api) = (self.runtime.clone(), self.api.clone());
        let node = Self::assemble(root, layout, self.init, kubelet, runtime, containerd, api);
        Self {
            live: self.live.clone(),
            missing_controllers: self.missing_controllers.clone(),
            ..node
        }
    }

    fn assemble(
        root: &Root,
        layout: Layout,
        init: Init,
        kubelet: Option<Kubelet>,
        runtime: Runtime,
        containerd: Containerd,
        api: Option<Result<Api, ApiError>>,
    ) -> Self {
        let containerd = runtime.restrict(containerd);
        let kernel = Kernel::read(root);
        let bundles = root.list(containerd.bundles());
        let settings = kubelet.as_ref().and_then(|kubelet| kubelet.settings.as_ref().ok());
        let cgroup_root = settings.map_or("", Settings::cgroup_root);
        let grace = settings.and_then(|settings| settings.shutdown_grace.as_ref());
        let grace = grace.map_or(Duration::ZERO, |grace| grace.value);
        let mut node = Self {
            own_config: read_own_config(root),
            logind: Logind::read(root, init.systemd_version()),
            logind_after_kubelet: Logind::after_kubelet(root, init.systemd_version(), grace),
            kubepods_trees: [Driver::Cgroupfs, Driver::Systemd]
                .map(|d| KubepodsTree::read(root, d, cgroup_root)),
            has_bundles: !bundles.as_ref().is_ok_and(Vec::is_empty),
            our_bundles: bundles
                .iter()
                .flatten()
                .filter(|it| root.exists(it.join("cgward.json")))
                .count(),
            os: OsRelease::read(root),
            kubelet_next_start: kubelet.as_ref().map(|kubelet| kubelet.next_start(root, &layout)),
            handlers_depend_on_version: containerd.depends_on_version(root),
            containerd_service: Service::read(root, &containerd.launch.unit),
            unread_containerd_files: containerd.unread_files(root),
            missing_controllers: if root.is_live() {
                Vec::new()
            } else {
                missing_in_files(root, &kernel)
            },
            named_cgroups: Vec::new(),
            source_problems: Vec::new(),
            kernel,
            runtime,
            disabled_controllers: Ok(Vec::new()),
            programs: BTreeMap::new(),
            live: None,
            layout,
            init,
            kubelet,
            containerd,
            api,
        };
        if init != Init::Other {
            node.disabled_controllers = cgroups::disabled_controllers(root, node.kubepods_tree());
        }
        node.named_cgroups = named_cgroups::read(root, &node);
        node.source_problems = (node.layout.source_problems)(root, &node);
        let setups = [node.running(), node.configured()];
        let handlers = setups.iter().flatten().flat_map(|setup| &setup.handlers.all);
        let named =
            handlers.flat_map(|h| [Some(h.shim()), h.runtime().map(Path::to_owned)]).flatten();
        let named: BTreeSet<PathBuf> = named.collect();
        let programs = named
            .into_iter()
            .map(|name| (name.clone(), node.containerd.locate(root, &name)))
            .collect();
        Self { programs, ..node }
    }
}

fn read_own_config(root: &Root) -> Result<Config, FileProblem> {
    root.note_format(CONFIG_PATH, Format::OwnConfig);
    Config::parse(&root.read(CONFIG_PATH)?.unwrap_or_default()).map_err(|error| {
        let (origin, message) = match error {
            ConfigError::Invalid { line, message } => (Origin::line(CONFIG_PATH, line), message),
            other => (Origin::file(CONFIG_PATH), other.to_string()),
        };
        FileProblem::invalid(origin, message, "correct the file; no restart is needed")
    })
}
