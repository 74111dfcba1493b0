//! Reads the parts of `config.json` that the rules need, and edits them leaving all else as it is.

use std::collections::BTreeMap;

pub use oci_spec::runtime::LinuxResources;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::bandwidth::Bandwidth;
use crate::finding::Subject;
use crate::pod_limits::Amounts;
use crate::rules::mount_options::Mount;
use crate::text::without_bom;
use crate::value::Value;

/// A larger spec is refused unread. It is also the most that containerd's API carries.
pub const MAX_SPEC_BYTES: usize = 16 << 20;
/// Runtimes give the annotation's value to the unit as this property.
pub const PROPERTY_ANNOTATION: &str = "org.systemd.property.";

/// The cgroup side of a container's spec. It never holds arguments or environment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub cgroups_path: String,
    pub resources: Resources,
    /// The unit properties that the spec's own annotations set.
    pub annotated_properties: Vec<String>,
    pub subject: Subject,
}

/// What CRI says of the pod in a spec's annotations, besides its name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodAnnotations {
    pub sandbox_id: Option<String>,
    pub uid: Option<String>,
    /// Only in a sandbox's spec: the sum of the limits that it was created with.
    pub created: Amounts,
}

/// `linux.resources` as it was sent, so that fields unknown to us reach the runtime.
///
/// It is kept as JSON text, because a parsed tree can take a hundred times the memory. A *group*
/// is one of its members, such as `cpu`, and a *field* is a member of a group, such as `quota`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub struct Resources(Box<RawValue>);

/// A JSON object whose values are left unparsed.
type Object<'a> = BTreeMap<String, &'a RawValue>;
type OwnedObject = BTreeMap<String, Box<RawValue>>;

impl Spec {
    pub fn parse(bytes: &[u8]) -> serde_json::Result<Self> {
        Self::parse_with_pod(bytes).map(|(spec, _)| spec)
    }

    pub fn parse_with_pod(bytes: &[u8]) -> serde_json::Result<(Self, PodAnnotations)> {
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Linux {
            cgroups_path: Option<String>,
            resources: Option<Resources>,
        }
        let document: Object<'_> = serde_json::from_slice(without_bom(bytes))?;
        let linux: Linux = member(&document, "linux")?;
        let annotations: Object<'_> = member(&document, "annotations")?;
        let cri = |name: &str| -> Option<String> {
            serde_json::from_str(annotations.get(&format!("io.kubernetes.cri.{name}"))?.get()).ok()
        };
        let properties = annotations.keys().filter_map(|key| key.strip_prefix(PROPERTY_ANNOTATION));
        let number = |name| cri(name).and_then(|text| text.parse().ok()).unwrap_or(0);
        let period = u64::try_from(number("sandbox-cpu-period")).unwrap_or(0);
        let pod = PodAnnotations {
            sandbox_id: cri("sandbox-id"),
            uid: cri("sandbox-uid"),
            created: Amounts::new(number("sandbox-memory"), number("sandbox-cpu-quota"), period),
        };
        let spec = Self {
            cgroups_path: linux.cgroups_path.unwrap_or_default(),
            resources: linux.resources.unwrap_or_default().without_devices(),
            annotated_properties: properties.map(str::to_owned).collect(),
            subject: Subject {
                namespace: cri("sandbox-namespace"),
                pod: cri("sandbox-name"),
                container: cri("container-name").or_else(|| cri("container-type")),
                handler: None,
            },
        };
        Ok((spec, pod))
    }

    /// Whether this is a spec at all. [`Self::parse`] accepts any JSON object, and finds no limits.
    pub fn looks_like_one(bytes: &[u8]) -> bool {
        let document = serde_json::from_slice::<Object<'_>>(without_bom(bytes));
        document.is_ok_and(|document| {
            document.contains_key("ociVersion") || document.contains_key("linux")
        })
    }

    /// Names the container. Outside Kubernetes it has only containerd's namespace and its id.
    pub fn subject_in(&self, namespace: &str, id: &str) -> Subject {
        let Subject { namespace: pod_namespace, container, .. } = self.subject.clone();
        Subject {
            namespace: pod_namespace.or_else(|| Some(namespace.to_owned())),
            container: container.or_else(|| Some(id.to_owned())),
            ..self.subject.clone()
        }
    }
}

/// The changes that a plan makes to a spec or an update before the runtime reads it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Edits {
    pub cgroups_path: Option<String>,
    pub bandwidth: Option<Bandwidth>,
    /// There is no CPU limit, and quota and period are removed instead of being set to "unlimited".
    pub omits_bandwidth: bool,
    pub burst: Option<u64>,
    /// Only in a create.
    pub shares: Option<u64>,
    /// Only in an update.
    pub memory: Option<MemoryLimits>,
    /// The `unified` keys that the runtime is not given, because the shim writes their files itself.
    pub withheld: Vec<String>,
    /// Unit properties, passed as annotations so that they apply before any hook has run.
    pub properties: Vec<(&'static str, u64)>,
    /// Each replaces the cgroup mount with the same destination.
    pub mounts: Vec<Mount>,
}

/// In bytes, as a spec counts them. `u64::MAX` is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimits {
    pub limit: u64,
    pub with_swap: Option<u64>,
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn annotations(&self) -> impl Iterator<Item = (String, String)> {
        let annotation = |(name, number): &_| {
            (format!("{PROPERTY_ANNOTATION}{name}"), format!("uint64 {number}"))
        };
        self.properties.iter().map(annotation)
    }

    pub fn apply_to_spec(&self, bytes: &[u8]) -> serde_json::Result<Vec<u8>> {
        let original: Object<'_> = serde_json::from_slice(without_bom(bytes))?;
        let mut linux: Object<'_> = member(&original, "linux")?;
        let path = self.cgroups_path.as_ref().map(to_raw_value).transpose()?;
        let resources = to_raw_value(&self.apply_to_resources(member(&linux, "resources")?))?;
        linux.extend(path.as_deref().map(|path| ("cgroupsPath".to_owned(), path)));
        if self.bandwidth.is_some()
            || self.burst.or(self.shares).is_some()
            || !self.withheld.is_empty()
        {
            linux.insert("resources".to_owned(), &resources);
        }
        let mut annotations: OwnedObject = member(&original, "annotations")?;
        annotations.extend(self.annotations().map(|(key, value)| (key, raw(&value))));
        let (linux, annotations) = (to_raw_value(&linux)?, to_raw_value(&annotations)?);
        let mounts;
        let mut document = original.clone();
        if !self.mounts.is_empty() {
            mounts = to_raw_value(&self.apply_to_mounts(member(&original, "mounts")?))?;
            document.insert("mounts".to_owned(), &mounts);
        }
        document.insert("linux".to_owned(), &linux);
        if !self.properties.is_empty() {
            document.insert("annotations".to_owned(), &annotations);
        }
        serde_json::to_vec(&document)
    }

    fn apply_to_mounts(&self, mounts: Vec<&RawValue>) -> Vec<Box<RawValue>> {
        let replacement = |text: &RawValue| {
            let old = serde_json::from_str::<Mount>(text.get())
                .ok()
                .filter(Mount::is_new_cgroup_mount)?;
            self.mounts.iter().find(|new| new.destination == old.destination).map(raw)
        };
        mounts.into_iter().map(|text| replacement(text).unwrap_or(text.to_owned())).collect()
    }

    /// A value is changed wherever it was asked: as a field, as a `unified` key, or both.
    pub fn apply_to_resources(&self, mut resources: Resources) -> Resources {
        if let Some(pair) = self.bandwidth {
            if self.omits_bandwidth {
                resources.remove("cpu", "quota");
                resources.remove("cpu", "period");
            } else {
                resources.set("cpu", "quota", &i64::try_from(pair.quota).unwrap_or(-1));
                resources.set("cpu", "period", &pair.period);
            }
            resources.replace("unified", "cpu.max", &Value::Bandwidth(pair).to_string());
        }
        if let Some(burst) = self.burst {
            resources.replace("cpu", "burst", &burst);
            resources.replace("unified", "cpu.max.burst", &burst.to_string());
        }
        if let Some(shares) = self.shares {
            resources.set("cpu", "shares", &shares);
        }
        if let Some(MemoryLimits { limit, with_swap }) = self.memory {
            let signed = |bytes| i64::try_from(bytes).unwrap_or(-1);
            resources.set("memory", "limit", &signed(limit));
            with_swap.inspect(|&total| resources.set("memory", "swap", &signed(total)));
            resources.replace("unified", "memory.max", &Value::Number(limit).to_string());
        }
        self.withheld.iter().for_each(|key| resources.remove("unified", key));
        resources
    }
}

impl TryFrom<Box<RawValue>> for Resources {
    type Error = serde_json::Error;

    /// Sorts the groups and their fields. Of a repeated key the last one counts, as in runc.
    fn try_from(text: Box<RawValue>) -> serde_json::Result<Self> {
        let mut groups: OwnedObject = serde_json::from_str(text.get())?;
        for group in groups.values_mut() {
            if let Some(fields) = as_object(group) {
                *group = raw(&fields);
            }
        }
        Ok(Self(raw(&groups)))
    }
}

impl Default for Resources {
    fn default() -> Self {
        Self(raw(&Object::new()))
    }
}

impl PartialEq for Resources {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get()
    }
}

impl Eq for Resources {}

impl Resources {
    pub fn parse(bytes: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(bytes)
    }

    /// An error starts with the field that is wrong, such as `cpu.quota`.
    pub fn typed(&self) -> serde_json::Result<LinuxResources> {
        let Self(text) = self.without_devices();
        serde_path_to_error::deserialize(&*text).map_err(|error| {
            // The line and column count from the start of our copy, so they would mislead.
            let message = error.to_string();
            let without_position = message.rsplit_once(" at line ").map(|(start, _)| start);
            serde::de::Error::custom(without_position.unwrap_or(&message))
        })
    }

    /// An update that sets only one of quota and period, or only one of the memory and swap
    /// limits, keeps the earlier value of the other, as runtimes do.
    #[must_use]
    pub fn completed_from(self, earlier: &Self) -> Self {
        let mut completed = self.without_devices();
        for (group, pair) in [("cpu", ["quota", "period"]), ("memory", ["limit", "swap"])] {
            let missing = match pair.map(|field| completed.get(group, field).is_some()) {
                [false, true] => pair[0],
                [true, false] => pair[1],
                _ => continue,
            };
            if let Some(value) = earlier.get(group, missing) {
                completed.set(group, missing, value);
            }
        }
        completed
    }

    /// Merges these resources over `earlier`: a field that is unset here keeps its earlier value.
    #[must_use]
    pub fn over(&self, earlier: &Self) -> Self {
        let mut merged: OwnedObject = serde_json::from_str(earlier.0.get()).unwrap_or_default();
        for (name, group) in self.groups().into_iter().filter(|(_, group)| group.get() != "null") {
            let Some(fields) = as_object(group) else {
                merged.insert(name, group.to_owned());
                continue;
            };
            let mut kept = merged.get(&name).and_then(|group| as_object(group)).unwrap_or_default();
            for (field, value) in fields {
                let is_set = |value| is_set(&name, &field, value);
                if is_set(value) || !kept.get(&field).is_some_and(|old| is_set(old)) {
                    kept.insert(field, value);
                }
            }
            if !kept.is_empty() {
                merged.insert(name, raw(&kept));
            }
        }
        Self(raw(&merged))
    }

    /// These resources with the CPU quota and period of `other`, wherever that has them.
    #[must_use]
    pub fn with_bandwidth_of(mut self, other: &Self) -> Self {
        for (group, field) in [("cpu", "quota"), ("cpu", "period"), ("unified", "cpu.max")] {
            match other.get(group, field) {
                Some(value) => self.set(group, field, value),
                None if group == "cpu" => self.remove(group, field),
                None => {}
            }
        }
        self
    }

    /// How much swap the `memory` group allows beyond the memory limit; -1 for any amount.
    pub fn swap_allowance(&self) -> Option<i64> {
        let number = |field| self.get("memory", field)?.get().parse::<i64>().ok();
        let (limit, swap) = (number("limit").filter(|&limit| limit > 0)?, number("swap")?);
        Some(if swap < 0 { -1 } else { swap.saturating_sub(limit).max(0) })
    }

    /// An update that sets a memory limit, and whose swap limit we are not shown, is taken to allow
    /// as much swap as `earlier`.
    #[must_use]
    pub fn allowing_swap_as(mut self, earlier: &Self) -> Self {
        if let Some(limit) = self.memory_limit().filter(|_| self.get("memory", "swap").is_none())
            && let Some(allowance) = earlier.swap_allowance()
        {
            self.set(
                "memory",
                "swap",
                &if allowance < 0 || limit < 0 { -1 } else { limit.saturating_add(allowance) },
            );
        }
        self
    }

    pub fn memory_limit(&self) -> Option<i64> {
        self.get("memory", "limit")?.get().parse().ok()
    }

    pub fn names_bandwidth(&self) -> bool {
        self.get("cpu", "quota").or(self.get("cpu", "period")).is_some()
    }

    pub fn has_unified(&self, key: &str) -> bool {
        self.get("unified", key).is_some()
    }

    /// Device rules are checked against the kernel, never against the spec.
    fn without_devices(&self) -> Self {
        let mut groups = self.groups();
        groups.remove("devices");
        Self(raw(&groups))
    }

    fn groups(&self) -> Object<'_> {
        as_object(&self.0).unwrap_or_default()
    }

    /// `None` if the group is missing or is not an object.
    fn fields(&self, group: &str) -> Option<Object<'_>> {
        as_object(self.groups().get(group)?)
    }

    fn with_group(&self, group: &str, fields: &Object<'_>) -> Self {
        let (mut groups, fields) = (self.groups(), raw(fields));
        groups.insert(group.to_owned(), &fields);
        Self(raw(&groups))
    }

    fn get(&self, group: &str, field: &str) -> Option<&RawValue> {
        self.fields(group)?.remove(field).filter(|value| is_set(group, field, value))
    }

    fn set(&mut self, group: &str, field: &str, value: &(impl Serialize + ?Sized)) {
        let (mut fields, value) = (self.fields(group).unwrap_or_default(), raw(value));
        fields.insert(field.to_owned(), &value);
        *self = self.with_group(group, &fields);
    }

    fn remove(&mut self, group: &str, field: &str) {
        if let Some(mut fields) = self.fields(group) {
            fields.remove(field);
            *self = self.with_group(group, &fields);
        }
    }

    /// Changes a field only if it is already set.
    fn replace(&mut self, group: &str, field: &str, value: &impl Serialize) {
        if self.get(group, field).is_some() {
            self.set(group, field, value);
        }
    }
}

/// Null means unset. So does zero, except in the fields where some runtime gives it a meaning.
fn is_set(group: &str, field: &str, value: &RawValue) -> bool {
    let zero_counts = group == "pids" || matches!(field, "burst" | "idle" | "swappiness");
    value.get() != "null" && (zero_counts || value.get() != "0")
}

fn as_object(value: &RawValue) -> Option<Object<'_>> {
    serde_json::from_str(value.get()).ok()
}

/// Encoding cannot fail here: the values are numbers, strings, and maps whose keys are strings.
fn raw(value: &(impl Serialize + ?Sized)) -> Box<RawValue> {
    to_raw_value(value).unwrap_or_default()
}

/// A member of an object; one that is missing or null is empty.
fn member<'a, T: Default + Deserialize<'a>>(
    object: &Object<'a>,
    name: &str,
) -> serde_json::Result<T> {
    let parsed =
        object.get(name).map(|raw| serde_json::from_str::<Option<T>>(raw.get())).transpose()?;
    Ok(parsed.flatten().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resources(json: &str) -> Resources {
        Resources::parse(json.as_bytes()).unwrap()
    }

    #[test]
    fn an_edit_passes_on_what_it_does_not_know() {
        let unknown = format!("{}1e999{}", "[".repeat(200), "]".repeat(200));
        let spec = |burst: u64| {
            let resources =
                format!(r#"{{"cpu":{{"burst":{burst},"new":{unknown}}},"devices":[7]}}"#);
            format!(r#"{{"linux":{{"resources":{resources}}}}}"#).into_bytes()
        };
        let edits = Edits { burst: Some(2), ..Edits::default() };
        assert_eq!(edits.apply_to_spec(&spec(9)).unwrap(), spec(2));
        let typed = Spec::parse(&spec(9)).unwrap().resources.typed().unwrap();
        assert_eq!(typed.cpu().as_ref().unwrap().burst(), Some(9));
    }

    #[test]
    fn order_spacing_and_overridden_keys_make_no_difference() {
        let untidy = r#"{"pids": 1, "cpu": {"quota": 1, "period": 5, "quota": 2}, "pids": null}"#;
        assert_eq!(resources(untidy), resources(r#"{"cpu":{"period":5,"quota":2},"pids":null}"#));
        assert!(resources(untidy).typed().is_ok());
    }

    #[test]
    fn a_merge_replaces_lists_and_skips_what_is_unset() {
        let earlier =
            resources(r#"{"cpu":{"burst":5,"shares":2},"hugepageLimits":[1],"pids":{"limit":3}}"#);
        let update = resources(
            r#"{"cpu":{"burst":0,"shares":0},"hugepageLimits":[],"memory":{},"pids":null}"#,
        );
        let merged = r#"{"cpu":{"burst":0,"shares":2},"hugepageLimits":[],"pids":{"limit":3}}"#;
        assert_eq!(update.over(&earlier), resources(merged));
    }

    #[test]
    fn an_error_names_the_field_and_no_position() {
        let wrong = resources(r#"{"hugepageLimits":[{"pageSize":"2MB","limit":"1"}]}"#);
        let expected = r#"hugepageLimits[0].limit: invalid type: string "1", expected i64"#;
        assert_eq!(wrong.typed().unwrap_err().to_string(), expected);
    }
}
