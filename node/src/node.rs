//! Everything that is known about one node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use cgward_policy::config::Config;

use crate::cgroups::{DisabledController, KubepodsTree};
use crate::containerd::Containerd;
use crate::init::Init;
use crate::kubelet::{Kubelet, Settings};
use crate::layout::Layout;
use crate::live::{Api, ApiError, Live};
use crate::logind::Logind;
use crate::source::{FileProblem, Sourced};

#[derive(Clone, Debug)]
pub struct Node {
    pub layout: &'static Layout,
    pub init: Init,
    pub kubelet: Option<Kubelet>,
    pub containerd: Containerd,
    pub own_config: Result<Config, FileProblem>,
    /// logind's files as they are now.
    pub logind: Result<Logind, FileProblem>,
    /// logind's files as they will be once the kubelet has written its drop-in.
    pub logind_after_kubelet: Result<Logind, FileProblem>,
    /// Where each driver puts pods: cgroupfs first.
    pub kubepods_trees: [KubepodsTree; 2],
    pub disabled_controllers: Result<Vec<DisabledController>, FileProblem>,
    /// Whether containerd has bundles of Kubernetes tasks. Also true if its directory cannot be
    /// read.
    pub has_bundles: bool,
    /// Where each shim and runtime that a handler names is installed.
    pub programs: BTreeMap<PathBuf, Option<PathBuf>>,
    /// What containerd reports. This and `live` are `None` under a sysroot.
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

    /// cgward's configuration in effect. With a broken file, the shim audits and no finding is
    /// ignored.
    pub fn config(&self) -> Config {
        self.own_config.clone().unwrap_or_else(|_| Config::audit())
    }
}
