//! Which driver the kubelet ends up with, and on what evidence. Nothing here does I/O.

use std::fmt;

use cgward_policy::Driver;

use crate::cgroups::KubepodsTree;
use crate::containerd::{Handler, Handlers};
use crate::init::Init;
use crate::node::Node;
use crate::source::{Origin, Source};

/// The drivers of containerd and the kubelet: as they run now, or as their files would start them.
#[derive(Clone, Debug)]
pub struct DriverSetup<'a> {
    pub handlers: &'a Handlers,
    /// The driver that containerd reports to a kubelet that asks.
    pub reported_driver: Option<Driver>,
    /// `None` if there is no kubelet, or if its settings could not be read.
    pub kubelet: Option<KubeletDriver>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeletDriver {
    pub driver: Driver,
    pub evidence: Evidence,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// containerd reported it. This holds the name of the handler that decides, and where it is
    /// set.
    Runtime(Option<(String, Option<Origin>)>),
    /// k3s and RKE2 choose the driver for both daemons. Before 1.32, they write the kubelet's to no
    /// file.
    Distribution,
    Setting(Source),
    /// The path of the only `kubepods` tree, which the kubelet made before its settings or
    /// containerd's answer changed.
    ExistingTree(String),
}

impl Evidence {
    pub fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Runtime(handler) => handler.as_ref()?.1.as_ref(),
            Self::Distribution | Self::ExistingTree(_) => None,
            Self::Setting(source) => source.origin(),
        }
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Runtime(None) => f.write_str("containerd's answer, from the init system"),
            Self::Runtime(Some((handler, origin))) => {
                write!(f, "containerd's answer, from handler {handler:?}")?;
                origin.as_ref().map_or(Ok(()), |origin| write!(f, " at {origin}"))
            }
            Self::Distribution => f.write_str("the distribution's choice for both sides"),
            Self::Setting(source) => source.fmt(f),
            Self::ExistingTree(path) => write!(f, "it made {path} before its settings changed"),
        }
    }
}

impl Node {
    /// The drivers that the daemons will have after their next start, according to their files.
    pub fn configured(&self) -> Option<DriverSetup<'_>> {
        let handlers = &self.containerd.config.as_ref().ok()?.handlers;
        let reported_driver = self.driver_reported_for(handlers);
        Some(self.setup(handlers, self.containerd.reports_a_driver().then_some(reported_driver)))
    }

    /// The driver that containerd 2 would report to the kubelet if it had these handlers.
    pub fn driver_reported_for(&self, handlers: &Handlers) -> Driver {
        let by_init = Driver::from_systemd_cgroup(self.init != Init::Other);
        handlers.deciding_driver().map_or(by_init, |handler| handler.driver)
    }

    /// The drivers in use now if containerd could be asked, or else those in the files.
    pub fn running(&self) -> Option<DriverSetup<'_>> {
        let Some(api) = self.api() else { return self.configured() };
        let mut setup = self.setup(&api.handlers, api.reported_driver);
        if let Some(KubeletDriver { driver, evidence }) = &mut setup.kubelet
            && let Some(tree) = self.tree_made_earlier(evidence).filter(|t| t.driver != *driver)
        {
            (*driver, *evidence) = (tree.driver, Evidence::ExistingTree(tree.path()));
        }
        Some(setup)
    }

    /// The kubelet chooses its driver when it starts. If the evidence has changed since then, the
    /// tree that the kubelet made shows what it really chose.
    fn tree_made_earlier(&self, evidence: &Evidence) -> Option<&KubepodsTree> {
        let kubelet = self.kubelet.as_ref()?.launch.process.as_ref()?;
        let is_older = match evidence {
            Evidence::Runtime(_) => {
                kubelet.started < self.containerd.launch.process.as_ref()?.started
            }
            _ => {
                let files = &self.settings()?.files;
                self.live.as_ref()?.edited.iter().any(|file| files.contains(&file.path))
            }
        };
        let mut existing = self.kubepods_trees.iter().filter(|tree| tree.exists);
        existing.next().filter(|_| is_older && existing.next().is_none())
    }

    /// The tree in which the kubelet puts pods. Without a kubelet, the one that suits the init
    /// system.
    pub fn kubepods_tree(&self) -> &KubepodsTree {
        let [cgroupfs, systemd] = &self.kubepods_trees;
        let driver = self.running().and_then(|setup| setup.kubelet).map(|kubelet| kubelet.driver);
        let is_systemd = driver.map_or(self.init.is_systemd(), |driver| driver == Driver::Systemd);
        if is_systemd { systemd } else { cgroupfs }
    }

    /// A tree that has running pods, but belongs to another driver than this one.
    pub fn pods_outside(&self, driver: Driver) -> Option<&KubepodsTree> {
        self.kubepods_trees.iter().find(|tree| tree.running_pods > 0 && tree.driver != driver)
    }

    /// A loaded handler as the files define it, unless they now give it another driver.
    pub fn as_written(&self, handler: &Handler) -> Option<&Handler> {
        let written = self.containerd.config.as_ref().ok()?.handlers.get(&handler.name)?;
        (written.driver == handler.driver).then_some(written)
    }

    fn setup<'a>(
        &self,
        handlers: &'a Handlers,
        reported_driver: Option<Driver>,
    ) -> DriverSetup<'a> {
        DriverSetup {
            handlers,
            reported_driver,
            kubelet: self.kubelet_driver(handlers, reported_driver),
        }
    }

    fn kubelet_driver(
        &self,
        handlers: &Handlers,
        reported_driver: Option<Driver>,
    ) -> Option<KubeletDriver> {
        let (kubelet, settings) = (self.kubelet.as_ref()?, self.settings()?);
        let is_chosen_by_distribution = self.layout.kubelet.follows_containerd
            && kubelet.launch.process.as_ref().is_none_or(|process| process.name() != "kubelet");
        let (driver, evidence) = if let Some(reported_driver) =
            reported_driver.filter(|_| kubelet.asks_runtime(settings))
        {
            let deciding = handlers.deciding_driver().map(|handler| {
                (
                    handler.name.clone(),
                    self.as_written(handler).and_then(Handler::driver_place).cloned(),
                )
            });
            (reported_driver, Evidence::Runtime(deciding))
        } else if let Some(chosen) = &settings.driver {
            (chosen.value, Evidence::Setting(chosen.source.clone()))
        } else if is_chosen_by_distribution {
            // Beside another containerd than its own, nothing shows what the distribution chose.
            let own = handlers.get("runc").filter(|_| self.containerd.home.is_bundled)?;
            (own.driver, Evidence::Distribution)
        } else if !self.layout.kubelet.configs.is_empty()
            && self.layout.bundles_daemons()
            && settings.files.is_empty()
        {
            // The distribution writes the kubelet's file only when it starts.
            return None;
        } else {
            (Driver::Cgroupfs, Evidence::Setting(Source::Default))
        };
        Some(KubeletDriver { driver, evidence })
    }

    /// Whether a fault in this handler stops or harms a pod now, or the next that names no handler.
    pub fn depends_on_handler(&self, name: &str) -> bool {
        let is_default = |setup: DriverSetup<'_>| setup.handlers.default == name;
        [self.running(), self.configured()].into_iter().flatten().any(is_default)
            || self.api().is_some_and(|api| api.pods.contains_key(name))
    }

    /// Whether pods run, or cannot be ruled out. Given a handler's name, only its pods count.
    pub fn may_run_pods(&self, handler: Option<&str>) -> bool {
        let in_trees = self.kubepods_trees.iter().any(|tree| tree.running_pods > 0);
        match (self.api(), handler) {
            (Some(api), Some(handler)) => api.pods.contains_key(handler),
            (Some(api), None) => !api.pods.is_empty() || in_trees,
            (None, _) => self.has_bundles || in_trees,
        }
    }

    /// The reason to refuse a change from this node's files to `next`'s, if it would switch a
    /// driver under running pods.
    pub fn switch_under_pods(&self, next: &Self) -> Option<String> {
        let before = self.switches_to(&self.configured()?);
        self.switches_to(&next.configured()?).into_iter().find(|switch| !before.contains(switch))
    }

    /// The reason to refuse a restart, if the present files would switch a driver under running
    /// pods.
    pub fn restart_under_pods(&self) -> Option<String> {
        self.switches_to(&self.configured()?).into_iter().next()
    }

    fn switches_to(&self, next: &DriverSetup<'_>) -> Vec<String> {
        let Some(now) = self.running() else { return Vec::new() };
        let driver = |setup: &DriverSetup<'_>| setup.kubelet.as_ref().map(|kubelet| kubelet.driver);
        let populated = self.kubepods_trees.iter().find(|tree| tree.running_pods > 0);
        let in_use = populated.map(|tree| tree.driver).or(driver(&now));
        let is_switched = driver(next).is_some_and(|next| Some(next) != in_use);
        let kubelet = (is_switched && self.may_run_pods(None)).then(|| "the kubelet".to_owned());
        let handlers = next.handlers.all.iter().filter(|handler| {
            now.handlers.get(&handler.name).is_some_and(|old| old.driver != handler.driver)
                && self.may_run_pods(Some(&handler.name))
        });
        let whose = kubelet.into_iter().chain(handlers.map(|h| format!("handler {:?}", h.name)));
        whose
            .map(|whose| format!("it would switch the driver of {whose} under running pods"))
            .collect()
    }
}
