//! Reads the kubelet's files and flags, and works out the settings that several checks share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cgward_policy::Driver;
use serde_json::Value;

use super::document;
use super::duration::go_duration;
use super::fields::Fields;
use super::node_allocatable::NodeAllocatable;
use crate::launch::Launch;
use crate::root::{Root, file_name};
use crate::source::{FileProblem, Origin, Sourced};

pub const DEFAULT_CPU_PERIOD: Duration = Duration::from_millis(100);
pub const DRIVER_KEY: &str = "cgroupDriver";

const GRACE_KEY: &str = "shutdownGracePeriod";
const CRITICAL_KEY: &str = "shutdownGracePeriodCriticalPods";
const BY_PRIORITY_KEY: &str = "shutdownGracePeriodByPodPriority";
const MAX_DROP_IN_DEPTH: usize = 8;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The file that `--config` names.
    pub main_file: Option<PathBuf>,
    pub files: Vec<PathBuf>,
    pub fields: Fields,
    /// The driver that the operator chose, if any.
    pub driver: Option<Sourced<Driver>>,
    pub cpu_period: Sourced<Duration>,
    /// The runtime's socket.
    pub endpoint: Option<Sourced<PathBuf>>,
    /// How long it wants to delay a shutdown; `None` if not at all.
    pub shutdown_grace: Option<Sourced<Duration>>,
    /// `None` if one of its values is not understood.
    pub node_allocatable: Option<NodeAllocatable>,
}

/// How far a feature has come. `AllAlpha` and `AllBeta` switch every gate of their stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Alpha,
    Beta,
}

impl Settings {
    pub fn read(root: &Root, launch: &Launch) -> Result<Self, FileProblem> {
        let main_file = launch.path(&["config"]);
        let mut files: Vec<PathBuf> = main_file.iter().cloned().collect();
        let mut fields = Fields::default();
        if let Some(directory) = launch.path(&["config-dir"]) {
            if !root.is_dir(&directory) {
                return Err(root.missing(&directory, "--config-dir"));
            }
            for path in files_below(root, &directory, MAX_DROP_IN_DEPTH)? {
                let name = file_name(&path);
                if name.ends_with(".conf") {
                    files.push(path);
                } else if [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)) {
                    let message =
                        "has no effect: the kubelet reads only drop-ins that end in .conf";
                    fields.ignored_lines.push(FileProblem::warning(
                        Origin::file(&path),
                        message,
                        "rename it",
                    ));
                }
            }
        }
        for path in &files {
            fields.add_file(path, document::read(root, path, "--config")?)?;
        }
        fields.add_flags(root, launch)?;
        let driver = |value: &Value| serde_json::from_value(value.clone()).ok();
        let socket = |value: &Value| Some(value.as_str()?.trim_start_matches("unix://").into());
        Ok(Self {
            driver: fields.get(DRIVER_KEY, "systemd or cgroupfs", driver)?,
            cpu_period: duration(&fields, "cpuCFSQuotaPeriod")?
                .unwrap_or(Sourced::by_default(DEFAULT_CPU_PERIOD)),
            endpoint: fields.get("containerRuntimeEndpoint", "a string", socket)?,
            shutdown_grace: shutdown_grace(&fields)?,
            node_allocatable: NodeAllocatable::read(&fields),
            main_file,
            files,
            fields,
        })
    }

    pub fn cgroup_root(&self) -> &str {
        self.fields.text("cgroupRoot").unwrap_or_default()
    }

    pub fn enforces_cpu_limits(&self) -> bool {
        self.fields.switch("cpuCFSQuota").unwrap_or(true)
    }

    /// The kubelet evicts below this much available memory, as in `100Mi` or `5%`. `None` if it never does.
    pub fn eviction_threshold(&self) -> Option<&str> {
        let merges = self.fields.switch("mergeDefaultEvictionSettings") == Some(true);
        let has_default = merges || self.fields.value("evictionHard").is_none();
        let set = self.fields.map("evictionHard").get("memory.available").copied();
        set.or(has_default.then_some("100Mi"))
    }

    pub fn has_static_cpus(&self) -> bool {
        self.fields.text("cpuManagerPolicy").is_some_and(|policy| policy != "none")
    }

    /// Whether a feature gate is open. `None` if it is left at its default.
    pub fn gate(&self, name: &str, stage: Stage) -> Option<bool> {
        gate(&self.fields, name, stage)
    }
}

fn gate(fields: &Fields, name: &str, stage: Stage) -> Option<bool> {
    let all = if stage == Stage::Alpha { "AllAlpha" } else { "AllBeta" };
    fields.gates.get(name).or(fields.gates.get(all)).map(|gate| gate.value)
}

fn files_below(root: &Root, directory: &Path, depth: usize) -> Result<Vec<PathBuf>, FileProblem> {
    let mut files = Vec::new();
    for path in root.list(directory)? {
        let is_link = root.resolve(&path).ok() != root.resolve_parent(&path).ok();
        if root.is_dir(&path) && !is_link && depth > 0 {
            files.extend(files_below(root, &path, depth - 1)?);
        } else {
            files.push(path);
        }
    }
    Ok(files)
}

fn duration(fields: &Fields, key: &str) -> Result<Option<Sourced<Duration>>, FileProblem> {
    fields.get(key, "a duration with its unit, such as 60s", |value| go_duration(value.as_str()?))
}

fn shutdown_grace(fields: &Fields) -> Result<Option<Sourced<Duration>>, FileProblem> {
    let sum = |value: &Value| {
        let seconds = value.as_array()?.iter().map(|band| {
            let seconds = &band["shutdownGracePeriodSeconds"];
            seconds.as_u64().or(seconds.is_null().then_some(0))
        });
        let seconds: Vec<u64> = seconds.collect::<Option<_>>()?;
        Some(Duration::from_secs(seconds.into_iter().fold(0, u64::saturating_add)))
    };
    let positive = |period: &Sourced<Duration>| !period.value.is_zero();
    let expected = "a list of priorities, each with whole seconds";
    let by_priority = fields.get(BY_PRIORITY_KEY, expected, sum)?.filter(positive);
    let whole = duration(fields, GRACE_KEY)?.filter(positive);
    let critical = duration(fields, CRITICAL_KEY)?.filter(positive);
    let refuse = |period: &Sourced<Duration>, fault: String, remedy| {
        let origin = period.source.origin().cloned().unwrap_or_default();
        Err(FileProblem::invalid(origin, format!("the kubelet refuses {fault}"), remedy))
    };
    let is_off = gate(fields, "GracefulNodeShutdown", Stage::Beta) == Some(false);
    let is_short = |period: &&Sourced<Duration>| period.value.as_secs() == 0;
    match (&whole, &critical, &by_priority) {
        (Some(period), _, Some(_)) | (_, Some(period), Some(_)) => {
            refuse(period, format!("this beside {BY_PRIORITY_KEY}"), "keep one of the two")
        }
        (_, Some(part), _) if whole.as_ref().is_none_or(|all| all.value < part.value) => {
            let fault = format!("a {CRITICAL_KEY} above {GRACE_KEY}, of which it is a part");
            refuse(part, fault, "raise the total, or lower the part for critical pods")
        }
        (Some(period), ..) if is_off => {
            let fault = format!("{GRACE_KEY} with the GracefulNodeShutdown gate off");
            refuse(period, fault, "enable the gate, or remove the period")
        }
        _ => match whole.iter().chain(&critical).find(is_short) {
            Some(period) => refuse(period, "a grace period under 1s".into(), "lengthen it"),
            None => Ok(by_priority.or(whole).filter(|_| !is_off)),
        },
    }
}
