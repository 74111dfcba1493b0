//! Reads the parts of `config.json` that the rules need, and edits them leaving all else as it is.

use std::collections::BTreeMap;

pub use oci_spec::runtime::LinuxResources;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value as Json, json};

use crate::bandwidth::Bandwidth;
use crate::finding::Subject;

/// A larger spec is refused unread. It is also the most that containerd's API carries.
pub const MAX_SPEC_BYTES: usize = 16 << 20;
/// Runtimes give the annotation's value to the unit as this property.
const PROPERTY_ANNOTATION: &str = "org.systemd.property.";

/// The cgroup side of a container's spec. It never holds arguments or environment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub cgroups_path: String,
    pub resources: Resources,
    /// The unit properties that the spec's own annotations set.
    pub annotated_properties: Vec<String>,
    pub subject: Subject,
}

/// `linux.resources` as it was sent, so that fields unknown to us reach the runtime.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Resources(Map<String, Json>);

type Object<'a> = BTreeMap<String, &'a RawValue>;

impl Spec {
    pub fn parse(bytes: &[u8]) -> serde_json::Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Linux {
            cgroups_path: Option<String>,
            resources: Option<Resources>,
        }
        let document: Object<'_> = serde_json::from_slice(without_bom(bytes))?;
        let linux: Linux = member(&document, "linux")?;
        let annotations: Object<'_> = member(&document, "annotations")?;
        let cri = |name: &str| {
            serde_json::from_str(annotations.get(&format!("io.kubernetes.cri.{name}"))?.get()).ok()
        };
        let properties = annotations.keys().filter_map(|key| key.strip_prefix(PROPERTY_ANNOTATION));
        Ok(Self {
            cgroups_path: linux.cgroups_path.unwrap_or_default(),
            resources: linux.resources.unwrap_or_default().without_devices(),
            annotated_properties: properties.map(str::to_owned).collect(),
            subject: Subject {
                namespace: cri("sandbox-namespace"),
                pod: cri("sandbox-name"),
                container: cri("container-name").or_else(|| cri("container-type")),
                handler: None,
            },
        })
    }

    /// Tells a spec from other JSON, in which [`Self::parse`] would just find nothing.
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

/// What a plan changes in what the runtime is given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Edits {
    pub cgroups_path: Option<String>,
    pub bandwidth: Option<Bandwidth>,
    /// The pair has no quota, and its fields are taken out rather than set to say so.
    pub omits_bandwidth: bool,
    pub burst: Option<u64>,
    /// Given to the unit as it is created, before any hook has run.
    pub properties: Vec<(&'static str, u64)>,
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn apply_to_spec(&self, bytes: &[u8]) -> serde_json::Result<Vec<u8>> {
        let original: Object<'_> = serde_json::from_slice(without_bom(bytes))?;
        let mut linux: Object<'_> = member(&original, "linux")?;
        let path = self.cgroups_path.as_ref().map(to_raw_value).transpose()?;
        let resources = to_raw_value(&self.apply_to_resources(member(&linux, "resources")?))?;
        linux.extend(path.as_deref().map(|path| ("cgroupsPath".to_owned(), path)));
        if self.bandwidth.is_some() || self.burst.is_some() {
            linux.insert("resources".to_owned(), &resources);
        }
        let mut annotations: Map<String, Json> = member(&original, "annotations")?;
        for (name, number) in &self.properties {
            annotations
                .insert(format!("{PROPERTY_ANNOTATION}{name}"), format!("uint64 {number}").into());
        }
        let (linux, annotations) = (to_raw_value(&linux)?, to_raw_value(&annotations)?);
        let mut document = original.clone();
        document.insert("linux".to_owned(), &linux);
        if !self.properties.is_empty() {
            document.insert("annotations".to_owned(), &annotations);
        }
        serde_json::to_vec(&document)
    }

    /// A value is changed wherever it was asked: as a field, as a `unified` key, or both.
    pub fn apply_to_resources(&self, mut resources: Resources) -> Resources {
        if let Some(pair) = self.bandwidth {
            if self.omits_bandwidth {
                resources.remove("cpu", "quota");
                resources.remove("cpu", "period");
            } else {
                resources.set("cpu", "quota", json!(i64::try_from(pair.quota).unwrap_or(-1)));
                resources.set("cpu", "period", json!(pair.period));
            }
            resources.replace(
                "unified",
                "cpu.max",
                crate::value::Value::Bandwidth(pair).to_string().into(),
            );
        }
        if let Some(burst) = self.burst {
            resources.replace("cpu", "burst", json!(burst));
            resources.replace("unified", "cpu.max.burst", burst.to_string().into());
        }
        resources
    }
}

impl Resources {
    pub fn parse(bytes: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(bytes)
    }

    pub fn typed(&self) -> serde_json::Result<LinuxResources> {
        serde_json::from_value(Json::Object(self.clone().without_devices().0)).map_err(|error| {
            match self.field_that_gives(&error.to_string()) {
                Some(field) => serde::de::Error::custom(format_args!("{field}: {error}")),
                None => error,
            }
        })
    }

    /// serde does not say where a value is wrong, so each is read alone.
    fn field_that_gives(&self, error: &str) -> Option<String> {
        let gives = |group: &str, value: Json| {
            serde_json::from_value::<LinuxResources>(json!({group: value}))
                .is_err_and(|alone| alone.to_string() == error)
        };
        let (group, fields) = self.0.iter().find(|&(group, all)| gives(group, all.clone()))?;
        let mut fields = fields.as_object().into_iter().flatten();
        Some(match fields.find(|&(name, value)| gives(group, json!({name: value}))) {
            Some((name, _)) => format!("{group}.{name}"),
            None => group.clone(),
        })
    }

    /// An update that names half of a pair keeps the other half, as runtimes do.
    #[must_use]
    pub fn completed_from(self, earlier: &Self) -> Self {
        let mut completed = self.without_devices();
        for (group, halves) in [("cpu", ["quota", "period"]), ("memory", ["limit", "swap"])] {
            if halves.iter().any(|half| completed.get(group, half).is_some()) {
                for half in halves {
                    if let (None, Some(kept)) =
                        (completed.get(group, half), earlier.get(group, half))
                    {
                        completed.set(group, half, kept.clone());
                    }
                }
            }
        }
        completed
    }

    /// These resources, and of `earlier` the fields that they leave unset.
    #[must_use]
    pub fn over(&self, earlier: &Self) -> Self {
        let mut merged = earlier.clone();
        for (group, fields) in &self.0 {
            match fields {
                Json::Null => {}
                Json::Object(fields) => fields
                    .iter()
                    .filter(|(field, _)| {
                        self.get(group, field).is_some() || earlier.get(group, field).is_none()
                    })
                    .for_each(|(field, value)| merged.set(group, field, value.clone())),
                list => drop(merged.0.insert(group.clone(), list.clone())),
            }
        }
        merged
    }

    /// Device rules are checked against the kernel, never against the spec.
    fn without_devices(mut self) -> Self {
        self.0.remove("devices");
        self
    }

    /// Null is unset; so is zero, except where it turns something off.
    fn get(&self, group: &str, field: &str) -> Option<&Json> {
        let zero_counts = matches!(field, "burst" | "idle" | "swappiness");
        self.0
            .get(group)?
            .get(field)
            .filter(|value| !value.is_null() && (zero_counts || **value != 0))
    }

    fn set(&mut self, group: &str, field: &str, value: Json) {
        match self.0.get_mut(group) {
            Some(Json::Object(fields)) => fields.insert(field.to_owned(), value),
            _ => self.0.insert(group.to_owned(), json!({ field: value })),
        };
    }

    fn remove(&mut self, group: &str, field: &str) {
        if let Some(Json::Object(fields)) = self.0.get_mut(group) {
            fields.remove(field);
        }
    }

    fn replace(&mut self, group: &str, field: &str, value: Json) {
        if self.get(group, field).is_some() {
            self.set(group, field, value);
        }
    }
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

fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
