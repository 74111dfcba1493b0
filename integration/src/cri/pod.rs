//! Pods, and the cgroups that a kubelet would make for them.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Cgroup, ContainerBuilder, merge};
use crate::trial::{Setup, Trial};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Shim {
    Stock,
    Cgward,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Systemd,
    Cgroupfs,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Runtime {
    /// Debian's runc 1.1.
    Runc,
    Runc14,
    Crun,
    /// The script of [`Trial::set_wrapper`].
    Wrapper,
}

/// Each is displayed as its part of a handler's name.
macro_rules! display_in_lowercase {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )*};
}
display_in_lowercase!(Setup, Shim, Driver, Runtime);

/// CRI's `NamespaceMode`.
const POD: u8 = 0;
const CONTAINER: u8 = 1;
const NODE: u8 = 2;

#[derive(Clone)]
pub struct PodBuilder<'t> {
    trial: &'t Trial,
    shim: Shim,
    kubelet_driver: Driver,
    handler_driver: Driver,
    runtime: Runtime,
    handler: Option<String>,
    parent: Option<String>,
    memory: Option<i64>,
    cpu: Option<(i64, i64)>,
    pids: Option<i64>,
    patch: Value,
}

impl<'t> PodBuilder<'t> {
    pub(crate) fn new(trial: &'t Trial) -> Self {
        let driver = if trial.node.has_systemd { Driver::Systemd } else { Driver::Cgroupfs };
        Self {
            trial,
            shim: trial.shim,
            kubelet_driver: driver,
            handler_driver: driver,
            runtime: Runtime::Runc,
            handler: None,
            parent: None,
            memory: None,
            cpu: None,
            pids: None,
            patch: json!({}),
        }
    }

    pub fn shim(self, shim: Shim) -> Self {
        Self { shim, ..self }
    }

    pub fn driver(self, driver: Driver) -> Self {
        self.drivers(driver, driver)
    }

    /// The kubelet's driver decides the parent's form; the handler's is its `SystemdCgroup`.
    pub fn drivers(self, kubelet_driver: Driver, handler_driver: Driver) -> Self {
        Self { kubelet_driver, handler_driver, ..self }
    }

    pub fn runtime(self, runtime: Runtime) -> Self {
        Self { runtime, ..self }
    }

    /// A handler that the scenario configured itself.
    pub fn handler(self, name: &str) -> Self {
        Self { handler: Some(name.to_owned()), ..self }
    }

    /// Passes `cgroup_parent` as it is, and makes no cgroup.
    pub fn parent(self, parent: &str) -> Self {
        Self { parent: Some(parent.to_owned()), ..self }
    }

    pub fn memory(self, bytes: i64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    pub fn cpu(self, quota: i64, period: i64) -> Self {
        Self { cpu: Some((quota, period)), ..self }
    }

    pub fn pids(self, limit: i64) -> Self {
        Self { pids: Some(limit), ..self }
    }

    /// A network of its own, through CNI. Pods otherwise use the node's, which is quicker.
    pub fn own_network(self) -> Self {
        self.with(json!({"linux": {"security_context": {"namespace_options": {"network": POD}}}}))
    }

    /// Merges `patch` into the `PodSandboxConfig`.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.patch, patch);
        self
    }

    /// Makes the pod's cgroup and runs its sandbox.
    pub fn run(self) -> Result<Pod<'t>> {
        let mut pod = self.prepare()?;
        pod.start()?;
        Ok(pod)
    }

    /// Makes only the pod's cgroup; [`Pod::start`] does the rest.
    pub fn prepare(self) -> Result<Pod<'t>> {
        static PODS: AtomicU32 = AtomicU32::new(0);
        let uid = format!("{}x{}", std::process::id(), PODS.fetch_add(1, Ordering::Relaxed));
        let parent = self.parent.clone().unwrap_or_else(|| match self.kubelet_driver {
            Driver::Systemd => format!(
                "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice"
            ),
            Driver::Cgroupfs => format!("/kubepods/burstable/pod{uid}"),
        });
        if self.parent.is_none() {
            let (quota, period) = self.cpu.unzip();
            let [memory, quota, period, pids] = [self.memory, quota, period, self.pids]
                .map(|limit| limit.map(|limit| limit.to_string()).unwrap_or_default());
            let script = include_str!("../../guest/tools/pod-cgroup.sh");
            self.trial.sh_with(script, &[&parent, &memory, &quota, &period, &pids])?;
        }
        let mut config = json!({
            "metadata": {"name": format!("pod-{uid}"), "namespace": "lab", "uid": uid},
            "log_directory": format!("/var/log/pods/{uid}"),
            "linux": {
                "cgroup_parent": parent,
                "security_context": {"namespace_options": {"network": NODE, "pid": CONTAINER}},
            },
        });
        merge(&mut config, self.patch);
        let name = config["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        config["labels"]["io.kubernetes.pod.name"] = json!(name);
        config["labels"]["io.kubernetes.pod.namespace"] = config["metadata"]["namespace"].clone();
        config["labels"]["io.kubernetes.pod.uid"] = json!(uid);
        let standard = || format!("{}-{}-{}", self.shim, self.handler_driver, self.runtime);
        let handler = self.handler.unwrap_or_else(standard);
        Ok(Pod { trial: self.trial, id: String::new(), name, handler, parent, config })
    }
}

pub struct Pod<'t> {
    pub trial: &'t Trial,
    /// Empty until the pod is started.
    pub id: String,
    pub name: String,
    pub handler: String,
    /// Its `cgroup_parent`: the path of its cgroup below the root.
    pub parent: String,
    pub config: Value,
}

impl fmt::Debug for Pod<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "pod {} ({})", self.name, self.handler)
    }
}

impl<'t> Pod<'t> {
    pub fn start(&mut self) -> Result<()> {
        let (_file, config) = self.trial.cri.file_of(&self.config)?;
        self.id = self.trial.cri.crictl(&["runp", "--runtime", &self.handler, &config])?;
        Ok(())
    }

    /// A container that sleeps, with no limits.
    pub fn container(&self) -> ContainerBuilder<'_> {
        ContainerBuilder::new(self)
    }

    /// The name of the pod's unit, if its parent is a slice.
    pub fn slice(&self) -> Option<&str> {
        self.parent.rsplit('/').next().filter(|name| name.ends_with(".slice"))
    }

    pub fn cgroup(&self) -> Cgroup<'t> {
        Cgroup::at(self.trial, &self.parent)
    }

    /// See [`Trial::shake`].
    pub fn shake(&self) -> Result<()> {
        self.trial.shake(&[self.slice().unwrap_or("system.slice")])
    }

    pub fn inspect(&self) -> Result<Value> {
        self.trial.cri.crictl_json(&["inspectp", &self.id])
    }

    /// The record has this action of this rule, for the pod or one of its containers.
    pub fn ensure_event(&self, rule: &str, action: &str) -> Result<()> {
        let events = self.trial.cgward("events")?;
        let matches = |event: &Value| {
            let subject = &event["subject"];
            (event["id"] == rule && event["action"] == action)
                && (subject["namespace"] == "lab" && subject["pod"] == self.name)
        };
        ensure!(
            events.findings().iter().any(matches),
            "{self:?} has no {action} in {}",
            events.json
        );
        Ok(())
    }

    pub fn shim_pid(&self) -> Result<u32> {
        self.trial.shim_of(&self.id)
    }

    /// Stops and removes the pod and its containers. Its cgroup stays: that is the kubelet's.
    pub fn remove(&self) -> Result<()> {
        self.trial.cri.crictl(&["stopp", &self.id])?;
        self.trial.cri.crictl(&["rmp", &self.id]).map(drop)
    }
}
