//! Which driver the kubelet ends up with, and on what evidence. Nothing here does I/O.

use std::fmt;

use cgward_policy::Driver;

use crate::cgroups::Tree;
use crate::containerd::{Handler, Handlers};
use crate::init::Init;
use crate::layout::FlagFiles;
use crate::node::Node;
use crate::source::{Origin, Source};

/// The two sides as they run now, or as their files would start them.
#[derive(Clone, Debug)]
pub struct Setup<'a> {
    pub handlers: &'a Handlers,
    /// What containerd tells a kubelet that asks.
    pub told: Option<Driver>,
    /// `None` without a kubelet whose settings could be read.
    pub kubelet: Option<KubeletDriver>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeletDriver {
    pub driver: Driver,
    pub evidence: Evidence,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// containerd's answer, with the handler that decides it and where.
    Runtime(Option<(String, Option<Origin>)>),
    /// k3s and RKE2 choose for both sides, and before 1.32 write the kubelet's down nowhere.
    Distribution,
    Setting(Source),
    /// The only pod tree there is, made before a file or containerd's answer changed.
    Tree(String),
}

impl Evidence {
    pub fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Runtime(handler) => handler.as_ref()?.1.as_ref(),
            Self::Distribution | Self::Tree(_) => None,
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
            Self::Tree(path) => write!(f, "it made {path} before its settings changed"),
        }
    }
}

impl Node {
    /// What the files say: the node after its daemons' next start.
    pub fn configured(&self) -> Option<Setup<'_>> {
        let handlers = &self.containerd.config.as_ref().ok()?.handlers;
        let told = self.driver_reported_for(handlers);
        Some(self.setup(handlers, self.containerd.names_a_driver().then_some(told)))
    }

    /// The driver that containerd 2 would report to the kubelet if it had these handlers.
    pub fn driver_reported_for(&self, handlers: &Handlers) -> Driver {
        let by_init = Driver::from_systemd_cgroup(self.init != Init::Other);
        handlers.deciding().map_or(by_init, |handler| handler.driver)
    }

    /// What containerd has loaded, where it could be asked; else what the files say.
    pub fn running(&self) -> Option<Setup<'_>> {
        let Some(api) = self.api() else { return self.configured() };
        let mut setup = self.setup(&api.handlers, api.told);
        if let Some(KubeletDriver { driver, evidence }) = &mut setup.kubelet
            && let Some(tree) = self.tree_made_earlier(evidence).filter(|t| t.driver != *driver)
        {
            (*driver, *evidence) = (tree.driver, Evidence::Tree(tree.path()));
        }
        Some(setup)
    }

    /// The kubelet chooses once, so one that is older than its evidence may have chosen otherwise.
    fn tree_made_earlier(&self, evidence: &Evidence) -> Option<&Tree> {
        let kubelet = self.kubelet.as_ref()?.launch.process.as_ref()?;
        let is_older = match evidence {
            Evidence::Runtime(_) => {
                kubelet.started < self.containerd.launch.process.as_ref()?.started
            }
            _ => {
                let files = &self.settings()?.files;
                self.live.as_ref()?.edited.iter().any(|(_, _, path)| files.contains(path))
            }
        };
        let mut existing = self.trees.iter().filter(|tree| tree.exists);
        existing.next().filter(|_| is_older && existing.next().is_none())
    }

    /// The tree that the kubelet's driver fills. Without a kubelet, the one that the node's would.
    pub fn tree(&self) -> &Tree {
        let [cgroupfs, systemd] = &self.trees;
        let driver = self.running().and_then(|setup| setup.kubelet).map(|kubelet| kubelet.driver);
        let is_systemd = driver.map_or(self.init.is_systemd(), |driver| driver == Driver::Systemd);
        if is_systemd { systemd } else { cgroupfs }
    }

    /// The files' version of a handler, if it has the same driver.
    pub fn as_written(&self, handler: &Handler) -> Option<&Handler> {
        let written = self.containerd.config.as_ref().ok()?.handlers.get(&handler.name)?;
        (written.driver == handler.driver).then_some(written)
    }

    fn setup<'a>(&self, handlers: &'a Handlers, told: Option<Driver>) -> Setup<'a> {
        Setup { handlers, told, kubelet: self.kubelet_driver(handlers, told) }
    }

    fn kubelet_driver(&self, handlers: &Handlers, told: Option<Driver>) -> Option<KubeletDriver> {
        let (kubelet, settings) = (self.kubelet.as_ref()?, self.settings()?);
        let is_paired = matches!(self.layout.kubelet_flags, FlagFiles::Rancher(_))
            && kubelet.launch.process.as_ref().is_none_or(|process| process.name() != "kubelet");
        let (driver, evidence) = if let Some(told) = told.filter(|_| kubelet.asks_runtime(settings))
        {
            let deciding = handlers.deciding().map(|handler| {
                (handler.name.clone(), self.as_written(handler).and_then(Handler::place).cloned())
            });
            (told, Evidence::Runtime(deciding))
        } else if let Some(chosen) = &settings.driver {
            (chosen.value, Evidence::Setting(chosen.source.clone()))
        } else if let Some(handler) = handlers.get("runc").filter(|_| is_paired) {
            (handler.driver, Evidence::Distribution)
        } else {
            (Driver::Cgroupfs, Evidence::Setting(Source::Default))
        };
        Some(KubeletDriver { driver, evidence })
    }

    /// Whether pods run, or may run for all that we can see; with a name, those of one handler.
    pub fn may_run_pods(&self, handler: Option<&str>) -> bool {
        let in_trees = self.trees.iter().any(|tree| tree.running_pods > 0);
        match (self.api(), handler) {
            (Some(api), Some(handler)) => api.pods.contains_key(handler),
            (Some(api), None) => !api.pods.is_empty() || in_trees,
            (None, _) => self.has_bundles || in_trees,
        }
    }

    /// Why changing the files from this node's to `next`'s would switch a driver under running pods.
    pub fn switch_under_pods(&self, next: &Self) -> Option<String> {
        let before = self.switches_to(&self.configured()?);
        self.switches_to(&next.configured()?).into_iter().find(|switch| !before.contains(switch))
    }

    /// Why restarting the daemons on their present files would.
    pub fn restart_under_pods(&self) -> Option<String> {
        self.switches_to(&self.configured()?).into_iter().next()
    }

    fn switches_to(&self, next: &Setup<'_>) -> Vec<String> {
        let Some(now) = self.running() else { return Vec::new() };
        let driver = |setup: &Setup<'_>| setup.kubelet.as_ref().map(|kubelet| kubelet.driver);
        let populated = self.trees.iter().find(|tree| tree.running_pods > 0);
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
