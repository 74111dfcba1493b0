//! Builds a [`Node`] from its files and, on this machine, from its running daemons.

mod live;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cgward_host::config::CONFIG_PATH;
use cgward_policy::Driver;
use cgward_policy::config::{Config, ConfigError};

use crate::cgroups::{self, KubepodsTree};
use crate::containerd::Containerd;
use crate::init::Init;
use crate::kubelet::Kubelet;
use crate::layout::Layout;
use crate::live::{Api, ApiError};
use crate::logind::Logind;
use crate::node::Node;
use crate::process::Process;
use crate::root::Root;
use crate::socket::{self, find_containerd};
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
        let packaged = |names| Version::of_package(root, names);
        let layout = Layout::detect(root, None);
        let bundled = layout.bundles_daemons();
        let of =
            |given: Option<Version>, names| given.or_else(|| packaged(names).filter(|_| !bundled));
        let version = of(hints.kubelet_version, &["kubelet"][..]);
        let kubelet =
            Kubelet::read(root, layout, None).map(|kubelet| Kubelet { version, ..kubelet });
        let version = of(hints.containerd_version, &["containerd", "containerd.io"][..]);
        let containerd = Containerd::read(root, layout, None, version);
        Self::assemble(root, layout, init, kubelet, containerd, None)
    }

    async fn observe_live(root: &Root, init: Init, hints: &Hints) -> Self {
        let daemons = Process::daemons();
        let (layout, unversioned) = find_containerd(root, &daemons);
        let kubelet = Kubelet::read(root, layout, Kubelet::process(&daemons));
        let address = hints.address.clone().unwrap_or_else(|| unversioned.socket(layout));
        let channel = socket::connect(&address).await.map_err(|error| error.to_string());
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
        let containerd =
            Containerd::read(root, layout, unversioned.launch.process.as_ref(), version);
        let api = match &channel {
            Ok(channel) => Api::ask(channel, containerd.version).await,
            Err(reason) => Err(ApiError::Unreachable(reason.clone())),
        };
        let channel = match &api {
            Err(ApiError::Unreachable(_)) => Err("containerd could not be asked".to_owned()),
            _ => channel.as_ref().map_err(String::clone),
        };
        let mut node = Self::assemble(root, layout, init, kubelet, containerd, Some(api));
        node.live = Some(live::observe(&node, &daemons, channel).await);
        node
    }

    /// The same node with its files read again from `root`. Its daemons are not asked again.
    pub fn reread(&self, root: &Root) -> Self {
        let kubelet = self.kubelet.as_ref().and_then(|old| {
            let new = Kubelet::read(root, self.layout, old.launch.process.as_ref())?;
            Some(Kubelet { version: old.version, ..new })
        });
        let old = &self.containerd;
        let version = (!old.is_version_assumed).then_some(old.version);
        let containerd = Containerd::read(root, self.layout, old.launch.process.as_ref(), version);
        let node =
            Self::assemble(root, self.layout, self.init, kubelet, containerd, self.api.clone());
        Self { live: self.live.clone(), ..node }
    }

    fn assemble(
        root: &Root,
        layout: &'static Layout,
        init: Init,
        kubelet: Option<Kubelet>,
        containerd: Containerd,
        api: Option<Result<Api, ApiError>>,
    ) -> Self {
        let settings = kubelet.as_ref().and_then(|kubelet| kubelet.settings.as_ref().ok());
        let cgroup_root = settings.map_or("", |settings| &settings.cgroup_root);
        let grace = settings.and_then(|settings| settings.shutdown_grace.as_ref());
        let grace = grace.map_or(Duration::ZERO, |grace| grace.value);
        let mut node = Self {
            own_config: read_own_config(root),
            logind: Logind::read(root, init.systemd_version()),
            logind_after_kubelet: Logind::after_kubelet(root, init.systemd_version(), grace),
            kubepods_trees: [Driver::Cgroupfs, Driver::Systemd]
                .map(|d| KubepodsTree::read(root, d, cgroup_root)),
            has_bundles: root.list(containerd.bundles(layout)).map_or(true, |all| !all.is_empty()),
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
    Config::parse(&root.read(CONFIG_PATH)?.unwrap_or_default()).map_err(|error| {
        let (origin, message) = match error {
            ConfigError::Invalid { line, message } => (Origin::line(CONFIG_PATH, line), message),
            other => (Origin::file(CONFIG_PATH), other.to_string()),
        };
        FileProblem::invalid(origin, message, "correct the file; until then the shim only audits")
    })
}
