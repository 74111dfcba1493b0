//! The limits that the kubelet has granted, from its private file `allocated_pods_state`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use cgward_policy::pod_limits::Allocation;
use cgward_policy::quantity;
use cgward_proto::kubernetes::{self, PodList};
use cgward_proto::protobuf::Message;
use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocations {
    /// By uid. A pod with a limit that is not understood is left out.
    pub pods: BTreeMap<String, PodAllocation>,
    /// The format is that of a kubelet after 1.37, whose rules for a pod's cgroup may be new too.
    pub is_of_newer_kubelet: bool,
    /// Why the file could not be read.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodAllocation {
    pub pod_level: Allocation,
    /// By name. Ephemeral containers have none.
    pub containers: BTreeMap<String, Allocation>,
}

/// The file is JSON whose `data` is JSON again.
#[derive(Deserialize)]
struct Checkpoint {
    #[serde(default)]
    version: String,
    data: String,
}

impl Allocations {
    pub fn parse(bytes: &[u8]) -> Self {
        let read = || {
            let Checkpoint { version, data } = serde_json::from_slice(bytes)?;
            let pods = match version.as_str() {
                "" => of_entries(&data)?,
                "v2" => of_pod_list(&data)?,
                _ => bail!("its version is unknown"),
            };
            Ok(Self { pods, is_of_newer_kubelet: !version.is_empty(), problem: None })
        };
        // A parser's message could quote the file, which from 1.38 has the pods' environments.
        read().unwrap_or_else(|_| Self::unread("its format is not one that cgward knows".into()))
    }

    pub(super) fn unread(problem: String) -> Self {
        Self { pods: BTreeMap::new(), is_of_newer_kubelet: true, problem: Some(problem) }
    }
}

/// Kubernetes 1.33 to 1.37.
fn of_entries(data: &str) -> Result<BTreeMap<String, PodAllocation>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct State {
        #[serde(default)]
        entries: BTreeMap<String, PodState>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct PodState {
        container_resources: BTreeMap<String, Resources>,
        pod_level_resources: Option<Resources>,
    }
    #[derive(Default, Deserialize)]
    struct Resources {
        #[serde(default)]
        limits: BTreeMap<String, String>,
    }
    let of_pod = |(uid, pod): (String, PodState)| {
        let containers = pod.container_resources.into_iter().map(|(name, it)| (name, it.limits));
        Some((uid, pod_allocation(pod.pod_level_resources.unwrap_or_default().limits, containers)?))
    };
    Ok(serde_json::from_str::<State>(data)?.entries.into_iter().filter_map(of_pod).collect())
}

/// From Kubernetes 1.38. Its `entries` are kept only for a rollback, and list ephemeral containers
/// as if they counted towards the pod.
fn of_pod_list(data: &str) -> Result<BTreeMap<String, PodAllocation>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct State {
        #[serde(default)]
        pod_list: String,
    }
    let list = BASE64_STANDARD.decode(serde_json::from_str::<State>(data)?.pod_list)?;
    let limits = |resources: &kubernetes::Resources| {
        resources.limits.iter().map(|(name, it)| (name.clone(), it.text.clone())).collect()
    };
    let of_pod = |kubernetes::Pod { metadata, spec, .. }: &kubernetes::Pod| {
        let containers = spec.init_containers.iter().chain(&spec.containers);
        let containers = containers.map(|it| (it.name.clone(), limits(&it.resources)));
        Some((metadata.uid.clone(), pod_allocation(limits(&spec.resources), containers)?))
    };
    Ok(PodList::parse_from_bytes(&list)?.items.iter().filter_map(of_pod).collect())
}

/// By the name of the resource, as a Pod spells them.
type Limits = BTreeMap<String, String>;

fn pod_allocation(
    own: Limits,
    containers: impl Iterator<Item = (String, Limits)>,
) -> Option<PodAllocation> {
    let containers = containers.map(|(name, limits)| Some((name, allocation(&limits)?)));
    Some(PodAllocation {
        pod_level: allocation(&own)?,
        containers: containers.collect::<Option<_>>()?,
    })
}

fn allocation(limits: &Limits) -> Option<Allocation> {
    let mut allocation = Allocation::default();
    // A limit of zero is none.
    let nonzero = |amount: u64| Some(amount).filter(|&amount| amount > 0);
    for (name, text) in limits {
        match (name.as_str(), name.strip_prefix("hugepages-")) {
            ("cpu", _) => allocation.millicores = nonzero(quantity::parse_milli(text)?),
            ("memory", _) => allocation.memory = nonzero(quantity::parse(text)?),
            (_, Some(size)) => {
                let size = quantity::huge_page_size(quantity::parse(size)?);
                allocation.huge_pages.insert(size, quantity::parse(text)?);
            }
            _ => {}
        }
    }
    Some(allocation)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(version: Option<&str>, data: &Value) -> Allocations {
        let mut file = json!({"data": data.to_string(), "checksum": 1});
        version.inspect(|version| file["version"] = json!(version));
        Allocations::parse(file.to_string().as_bytes())
    }

    fn app() -> Allocation {
        let huge_pages = [("2MB".to_owned(), 8 << 20)].into();
        Allocation { memory: Some(64 << 20), millicores: Some(117), huge_pages }
    }

    fn one_gibibyte() -> Allocation {
        Allocation { memory: Some(1 << 30), ..Allocation::default() }
    }

    #[test]
    fn a_pod_with_a_limit_that_is_not_understood_is_left_out() {
        let pod = |limits| json!({"ContainerResources": {"app": {"limits": limits}, "bare": {}}});
        let good =
            pod(json!({"cpu": "117m", "memory": "64Mi", "hugepages-2Mi": "8Mi", "a.b/gpu": "1"}));
        let data = json!({"entries": {"good": good, "odd": pod(json!({"cpu": "fast"}))}});
        let containers = [("app".to_owned(), app()), ("bare".to_owned(), Allocation::default())];
        let good = PodAllocation { containers: containers.into(), ..PodAllocation::default() };
        let expected = Allocations { pods: [("good".into(), good)].into(), ..Default::default() };
        assert_eq!(parse(None, &data), expected);
    }

    #[test]
    fn pod_level_limits_are_read_where_there_are_any() {
        let pod = |own| json!({"ContainerResources": {"app": {}}, "PodLevelResources": own});
        let limited = pod(json!({"limits": {"memory": "1Gi"}, "requests": {"cpu": "1"}}));
        let data = json!({"entries": {"limited": limited, "plain": pod(json!(null))}});
        let pods = parse(None, &data).pods;
        assert_eq!(pods["limited"].pod_level, one_gibibyte());
        assert_eq!(pods["plain"].pod_level, Allocation::default());
    }

    /// Kubernetes' own types encoded this list, of one pod with a pod-level limit and the containers
    /// `init`, `app` and the ephemeral `debugger`.
    const POD_LIST: &str = "\
        CgYKABIAGgAS/AEKFgoDd2ViEgAaACIAKgN1LTEyADgAQgASzAESVAoDYXBwEgAqAEI5Cg0KA2NwdRIGCgQxMTdtCh\
        YKDWh1Z2VwYWdlcy0yTWkSBQoDOE1pChAKBm1lbW9yeRIGCgQ2NE1pagByAIABAIgBAJABAKIBABoAMgBCAEoAUgBY\
        AGAAaACCAQCKAQCaAQCiARwKBGluaXQSACoAQgBqAHIAgAEAiAEAkAEAogEAwgEAkgIkCiAKCGRlYnVnZ2VyEgAqAE\
        IAagByAIABAIgBAJABAKIBABIAwgIRCg8KBm1lbW9yeRIFCgMxR2kaEwoAGgAiACoAMgBKAFoAcgCIAQA=";

    #[test]
    fn a_list_of_pods_gives_no_allocation_to_an_ephemeral_container() {
        let entries = json!({"u-1": {"ContainerResources": {"debugger": {}}}});
        let found = parse(Some("v2"), &json!({"podList": POD_LIST, "entries": entries}));
        let containers = [("app".to_owned(), app()), ("init".to_owned(), Allocation::default())];
        let pod = PodAllocation { pod_level: one_gibibyte(), containers: containers.into() };
        assert_eq!(found.pods, [("u-1".to_owned(), pod)].into());
        assert!(found.is_of_newer_kubelet && found.problem.is_none());
    }

    #[test]
    fn only_a_format_that_is_unknown_is_a_problem() {
        assert_eq!(parse(None, &json!({})), Allocations::default());
        for (version, data) in [
            (None, json!({"pods": []})),
            (Some("v3"), json!({})),
            (Some("v2"), json!({"podList": "TOKEN=secret"})),
        ] {
            let found = parse(version, &data);
            assert!(found.is_of_newer_kubelet, "{version:?}");
            assert_eq!(found.problem.unwrap(), "its format is not one that cgward knows");
        }
    }
}
