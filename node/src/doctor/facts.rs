//! The summary of the node at the top of the report, with the source of each fact.

use std::collections::BTreeMap;
use std::fmt;

use crate::{Launch, Node};
use cgward_policy::finding::one_line;
use cgward_policy::{CgroupVersion, Driver};
use serde::Serialize;

use super::findings::{count, format_duration, require_running};

#[derive(Debug, Serialize)]
pub struct Facts {
    layout: &'static str,
    init: String,
    cgroup: Option<CgroupVersion>,
    kubelet: Option<KubeletFacts>,
    containerd: ContainerdFacts,
    handlers: Vec<HandlerFacts>,
    /// The number of pods in each tree that has any.
    trees: BTreeMap<String, usize>,
    logind: Option<LogindFacts>,
}

#[derive(Debug, Serialize)]
struct KubeletFacts {
    version: Option<String>,
    running: Option<bool>,
    driver: Option<Driver>,
    evidence: Option<String>,
}

#[derive(Debug, Serialize)]
struct ContainerdFacts {
    version: String,
    version_assumed: bool,
    running: Option<bool>,
    config: String,
    tells_kubelet: Option<Driver>,
    #[serde(skip)]
    is_absent: bool,
}

#[derive(Debug, Serialize)]
struct HandlerFacts {
    name: String,
    default: bool,
    runtime_type: String,
    driver: Option<Driver>,
    evidence: Option<String>,
    pods: Option<usize>,
}

#[derive(Debug, Serialize)]
struct LogindFacts {
    delay_usec: u64,
    evidence: String,
    loaded_delay_usec: Option<u64>,
}

impl Facts {
    pub fn of(node: &Node) -> Self {
        let live = node.live.as_ref();
        let setup = require_running(node).ok();
        let is_running = |launch: &Launch| live.map(|_| launch.process.is_some());
        let driver = setup.as_ref().and_then(|setup| setup.kubelet.as_ref());
        let handlers = setup.iter().flat_map(|setup| {
            setup.handlers.all.iter().map(|handler| HandlerFacts {
                name: handler.name.clone(),
                default: handler.name == setup.handlers.default,
                runtime_type: handler.runtime_type.clone(),
                driver: handler.has_driver().then_some(handler.driver),
                evidence: node
                    .as_written(handler)
                    .and_then(|h| Some(h.driver_place()?.to_string())),
                pods: node.api().map(|api| api.pods.get(&handler.name).copied().unwrap_or(0)),
            })
        });
        let micros = |delay: &std::time::Duration| delay.as_micros().try_into().unwrap_or(u64::MAX);
        let logind = node.logind.as_ref().ok().filter(|_| node.init.is_systemd());
        let trees = node.kubepods_trees.iter().filter(|tree| tree.running_pods > 0);
        Self {
            layout: node.layout.name,
            init: node.init.to_string(),
            cgroup: node.cgroup_version(),
            kubelet: node.kubelet.as_ref().map(|kubelet| KubeletFacts {
                version: kubelet.version.map(|version| version.to_string()),
                running: is_running(&kubelet.launch),
                driver: driver.map(|found| found.driver),
                evidence: driver.map(|found| found.evidence.to_string()),
            }),
            containerd: ContainerdFacts {
                version: node.containerd.version.to_string(),
                version_assumed: node.containerd.is_version_assumed,
                running: is_running(&node.containerd.launch),
                config: node.containerd.config_path.display().to_string(),
                tells_kubelet: setup.as_ref().and_then(|setup| setup.reported_driver),
                is_absent: node.lacks_containerd(),
            },
            handlers: handlers.collect(),
            trees: trees.map(|tree| (tree.path(), tree.running_pods)).collect(),
            logind: logind.map(|logind| LogindFacts {
                delay_usec: micros(&logind.delay.value),
                evidence: logind.delay.source.to_string(),
                loaded_delay_usec: live
                    .and_then(|live| live.logind_delay.as_ref().ok())
                    .map(micros),
            }),
        }
    }
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |label: &str, parts: &[Option<String>]| {
            let parts: Vec<&str> = parts.iter().flatten().map(String::as_str).collect();
            writeln!(f, "{label:11} {}", one_line(&parts.join(", ")))
        };
        let state = |running: Option<bool>| {
            running.map(|is| if is { "running" } else { "not running" }.into())
        };
        let because = |what: String, evidence: &Option<String>| match evidence {
            Some(evidence) => format!("{what} ({evidence})"),
            None => what,
        };
        let cgroup = self.cgroup.map(|version| format!("cgroup {version}"));
        row("node", &[Some(format!("{} layout", self.layout)), Some(self.init.clone()), cgroup])?;
        match &self.kubelet {
            None => row("kubelet", &[Some("none".into())])?,
            Some(KubeletFacts { version, running, driver, evidence }) => {
                let driver = driver.map_or("driver unknown".into(), |d| format!("{d} driver"));
                row(
                    "kubelet",
                    &[version.clone(), state(*running), Some(because(driver, evidence))],
                )?;
            }
        }
        let ContainerdFacts { version, version_assumed, running, config, tells_kubelet, is_absent } =
            &self.containerd;
        let version = because(version.clone(), &version_assumed.then(|| "assumed".into()));
        let tells = tells_kubelet.map(|driver| format!("tells the kubelet {driver}"));
        if *is_absent {
            row("containerd", &[Some("none".into())])?;
        } else {
            row("containerd", &[Some(version), state(*running), Some(config.clone()), tells])?;
        }
        for handler in &self.handlers {
            let name = because(handler.name.clone(), &handler.default.then(|| "default".into()));
            let kind =
                handler.driver.map_or(handler.runtime_type.clone(), |d| format!("{d} driver"));
            let pods = handler.pods.filter(|&pods| pods > 0).map(|pods| count(pods, "pod"));
            row("handler", &[Some(name), Some(because(kind, &handler.evidence)), pods])?;
        }
        for (path, pods) in &self.trees {
            row("pods", &[Some(format!("{pods} under {path}"))])?;
        }
        let Some(LogindFacts { delay_usec, evidence, loaded_delay_usec }) = &self.logind else {
            return Ok(());
        };
        let time = |micros: &u64| format_duration(std::time::Duration::from_micros(*micros));
        let loaded = loaded_delay_usec.as_ref().map(|delay| format!("{} loaded", time(delay)));
        row("logind", &[Some(format!("delay {} ({evidence})", time(delay_usec))), loaded])
    }
}
