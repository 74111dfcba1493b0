//! The kubelet's settings that affect cgroups and shutdown. Drop-ins override its file, and flags
//! override both.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cgward_policy::Driver;
use serde_json::Value;

use super::document;
use super::duration::go_duration;
use super::node_allocatable::NodeAllocatable;
use crate::launch::Launch;
use crate::root::{Root, file_name};
use crate::source::{FileProblem, Origin, Source, Sourced};

pub const DEFAULT_CPU_PERIOD: Duration = Duration::from_millis(100);
pub const DRIVER_KEY: &str = "cgroupDriver";

const GRACE_KEY: &str = "shutdownGracePeriod";
const CRITICAL_KEY: &str = "shutdownGracePeriodCriticalPods";
const BY_PRIORITY_KEY: &str = "shutdownGracePeriodByPodPriority";
const MAX_DROP_IN_DEPTH: usize = 8;
const VALUE_FLAGS: [(&str, &str); 5] = [
    (DRIVER_KEY, "cgroup-driver"),
    ("cgroupRoot", "cgroup-root"),
    ("cpuCFSQuotaPeriod", "cpu-cfs-quota-period"),
    ("cpuManagerPolicy", "cpu-manager-policy"),
    ("containerRuntimeEndpoint", "container-runtime-endpoint"),
];
const SWITCH_FLAGS: [(&str, &str); 2] =
    [("cpuCFSQuota", "cpu-cfs-quota"), ("failCgroupV1", "fail-cgroupv1")];

#[derive(Clone, Debug)]
pub struct Settings {
    /// The file that `--config` names.
    pub main_file: Option<PathBuf>,
    pub files: Vec<PathBuf>,
    /// The driver that the operator chose, if any.
    pub driver: Option<Sourced<Driver>>,
    pub cgroup_root: String,
    pub enforces_cpu_limits: bool,
    pub cpu_period: Sourced<Duration>,
    pub has_static_cpus: bool,
    pub fails_on_cgroup_v1: Option<bool>,
    pub endpoint: Option<String>,
    /// How long it wants to delay a shutdown; `None` if not at all.
    pub shutdown_grace: Option<Sourced<Duration>>,
    pub gates: BTreeMap<String, bool>,
    /// `None` if one of its values is not understood.
    pub node_allocatable: Option<NodeAllocatable>,
    /// Lines that the kubelet ignores.
    pub ignored_lines: Vec<FileProblem>,
}

impl Settings {
    pub fn read(root: &Root, launch: &Launch) -> Result<Self, FileProblem> {
        let main_file = launch.path(&["config"]);
        let mut files: Vec<PathBuf> = main_file.iter().cloned().collect();
        if let Some(directory) = launch.path(&["config-dir"]) {
            if !root.is_dir(&directory) {
                return Err(root.missing(&directory, "--config-dir"));
            }
            add_drop_ins(root, &directory, MAX_DROP_IN_DEPTH, &mut files)?;
        }
        let mut layers = Layers::default();
        for path in &files {
            layers.add_file(path, document::read(root, path, "--config")?);
        }
        layers.add_flags(root, launch);
        layers.settings(launch, main_file, files)
    }
}

fn add_drop_ins(
    root: &Root,
    directory: &Path,
    depth: usize,
    files: &mut Vec<PathBuf>,
) -> Result<(), FileProblem> {
    for path in root.list(directory)? {
        let is_link = root.resolve(&path).ok() != root.resolve_parent(&path).ok();
        if root.is_dir(&path) && !is_link && depth > 0 {
            add_drop_ins(root, &path, depth - 1, files)?;
        } else if file_name(&path).ends_with(".conf") {
            files.push(path);
        }
    }
    Ok(())
}

#[derive(Default)]
struct Layers {
    fields: BTreeMap<String, Sourced<Value>>,
    gates: BTreeMap<String, bool>,
}

impl Layers {
    fn add_file(&mut self, path: &Path, fields: document::Fields) {
        for (key, (mut value, line)) in fields {
            // A drop-in's map is merged with the earlier one, key by key.
            if let Some(Value::Object(earlier)) = self.fields.get(&key).map(|field| &field.value)
                && let Value::Object(later) = &mut value
            {
                *later = earlier.clone().into_iter().chain(std::mem::take(later)).collect();
            }
            if let ("featureGates", Some(gates)) = (key.as_str(), value.as_object()) {
                let gates =
                    gates.iter().filter_map(|(name, on)| Some((name.clone(), on.as_bool()?)));
                self.gates.extend(gates);
            }
            self.fields
                .insert(key, Sourced { value, source: Source::File(Origin::line(path, line)) });
        }
    }

    fn add_flags(&mut self, root: &Root, launch: &Launch) {
        let values =
            VALUE_FLAGS.map(|(key, flag)| (key, flag, launch.flag(&[flag]).map(Value::from)));
        let switches = SWITCH_FLAGS
            .map(|(key, flag)| (key, flag, launch.switch(flag).map(|on| is_true(on).into())));
        for (key, flag, value) in values.into_iter().chain(switches) {
            if let Some(value) = value {
                let source = Source::Flag(flag, launch.origin_of(root, flag));
                self.fields.insert(key.to_owned(), Sourced { value, source });
            }
        }
        let gates = launch.values(&["feature-gates"]).flat_map(|list| list.split(','));
        let gates = gates.filter_map(|gate| gate.split_once('='));
        self.gates.extend(gates.map(|(name, on)| (name.trim().to_owned(), is_true(on.trim()))));
    }

    fn settings(
        self,
        launch: &Launch,
        main_file: Option<PathBuf>,
        files: Vec<PathBuf>,
    ) -> Result<Settings, FileProblem> {
        let text = |key| self.plain(key, "a string", |value| value.as_str().map(str::to_owned));
        let switch = |key| self.plain(key, "true or false", Value::as_bool);
        let driver = |value: &Value| serde_json::from_value(value.clone()).ok();
        let field =
            |key: &str| Some(self.fields.get(key)?.value.clone()).filter(|it| !it.is_null());
        Ok(Settings {
            node_allocatable: NodeAllocatable::read(&field, launch),
            driver: self.get(DRIVER_KEY, "systemd or cgroupfs", driver)?,
            cgroup_root: text("cgroupRoot")?.unwrap_or_default(),
            enforces_cpu_limits: switch("cpuCFSQuota")?.unwrap_or(true),
            cpu_period: self
                .duration("cpuCFSQuotaPeriod")?
                .unwrap_or(Sourced::by_default(DEFAULT_CPU_PERIOD)),
            has_static_cpus: text("cpuManagerPolicy")?.is_some_and(|policy| policy != "none"),
            fails_on_cgroup_v1: switch("failCgroupV1")?,
            endpoint: text("containerRuntimeEndpoint")?,
            shutdown_grace: self.shutdown_grace()?,
            ignored_lines: self.miscased(),
            gates: self.gates,
            main_file,
            files,
        })
    }

    fn shutdown_grace(&self) -> Result<Option<Sourced<Duration>>, FileProblem> {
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
        let by_priority = self.get(BY_PRIORITY_KEY, expected, sum)?.filter(positive);
        let whole = self.duration(GRACE_KEY)?.filter(positive);
        let critical = self.duration(CRITICAL_KEY)?.filter(positive);
        let refuse = |period: &Sourced<Duration>, fault: String, remedy| {
            let origin = period.source.origin().cloned().unwrap_or_default();
            Err(FileProblem::invalid(origin, format!("the kubelet refuses {fault}"), remedy))
        };
        let is_off = self.gates.get("GracefulNodeShutdown") == Some(&false);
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

    /// The kubelet ignores a key in the wrong letter case, and only logs that it did.
    fn miscased(&self) -> Vec<FileProblem> {
        let flags = VALUE_FLAGS.iter().chain(&SWITCH_FLAGS).map(|(key, _)| *key);
        let known = flags.chain([GRACE_KEY, CRITICAL_KEY, BY_PRIORITY_KEY, "featureGates"]);
        let miscased = self.fields.iter().filter_map(|(key, field)| {
            let meant = known.clone().find(|it| it != key && it.eq_ignore_ascii_case(key))?;
            let (origin, message) = (field.source.origin()?, format!("the kubelet ignores {key}"));
            Some(FileProblem::invalid(origin.clone(), message, format!("spell it {meant}")))
        });
        miscased.collect()
    }

    fn duration(&self, key: &str) -> Result<Option<Sourced<Duration>>, FileProblem> {
        self.get(key, "a duration with its unit, such as 60s", |value| go_duration(value.as_str()?))
    }

    fn plain<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>, FileProblem> {
        Ok(self.get(key, expected, convert)?.map(|field| field.value))
    }

    /// A null or an empty string leaves the default in force.
    fn get<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Sourced<T>>, FileProblem> {
        let field =
            self.fields.get(key).filter(|field| !field.value.is_null() && field.value != "");
        let Some(Sourced { value, source }) = field else { return Ok(None) };
        let refusal = || {
            let origin =
                source.origin().cloned().unwrap_or_else(|| Origin::file(source.to_string()));
            FileProblem::invalid(origin, format!("{key} is {value}"), format!("make it {expected}"))
        };
        Ok(Some(Sourced { value: convert(value).ok_or_else(refusal)?, source: source.clone() }))
    }
}

fn is_true(text: &str) -> bool {
    matches!(text, "1" | "t" | "T" | "true" | "True" | "TRUE")
}
