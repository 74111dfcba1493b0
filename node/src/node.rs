//! Everything that is known about one node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use cgward_policy::config::Config;

use crate::cgroups::{Tree, Veto};
use crate::containerd::Containerd;
use crate::init::Init;
use crate::kubelet::{Kubelet, Settings};
use crate::layout::Layout;
use crate::live::{Api, ApiError, Live};
use crate::logind::Logind;
use crate::source::{Problem, Sourced};

#[derive(Clone, Debug)]
pub struct Node {
    pub layout: &'static Layout,
    pub init: Init,
    pub kubelet: Option<Kubelet>,
    pub containerd: Containerd,
    pub own_config: Result<Config, Problem>,
    /// logind's files now, and once the kubelet has added its own.
    pub logind: Result<Logind, Problem>,
    pub logind_after_kubelet: Result<Logind, Problem>,
    /// Where each driver puts pods: cgroupfs first.
    pub trees: [Tree; 2],
    pub vetoes: Result<Vec<Veto>, Problem>,
    /// Whether containerd holds tasks of Kubernetes, or might for all that we may read.
    pub has_bundles: bool,
    /// Where each shim and runtime that a handler names is installed.
    pub programs: BTreeMap<PathBuf, Option<PathBuf>>,
    /// These two are `None` under a sysroot.
    pub api: Option<Result<Api, ApiError>>,
    pub live: Option<Live>,
}

impl Node {
    pub fn settings(&self) -> Option<&Settings> {
        self.kubelet.as_ref()?.settings.as_ref().ok()
    }

    pub fn api(&self) -> Option<&Api> {
        self.api.as_ref()?.as_ref().ok()
    }

    pub fn shutdown_grace(&self) -> Option<&Sourced<Duration>> {
        self.settings()?.shutdown_grace.as_ref()
    }

    /// The configuration in force. A broken file ignores nothing, and makes the shim audit.
    pub fn config(&self) -> Config {
        self.own_config.clone().unwrap_or_else(|_| Config::audit())
    }
}
