//! The kubelet's settings that decide the limits of `kubepods`, the reserved cgroups and each pod.

use std::collections::BTreeMap;

use cgward_policy::quantity;
use serde_json::Value;

use crate::launch::Launch;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeAllocatable {
    /// Whether `kubepods` gets the node's capacity less the reservations, or all of it.
    pub is_enforced_on_pods: bool,
    /// For the system's daemons, and for Kubernetes' own.
    pub reservations: [Reservation; 2],
    pub pod_pids_limit: Option<u64>,
    /// Whether the QoS classes may have memory limits, and pods a `memory.high`.
    pub reserves_for_qos: bool,
    pub throttles_memory: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservation {
    pub memory: Option<u64>,
    pub pids: Option<u64>,
    /// The cgroup that the kubelet gives limits, if it is told to.
    pub enforced_in: Option<String>,
    /// That cgroup then gets only a CPU weight.
    pub is_compressible_only: bool,
}

struct Lookup<'a> {
    field: &'a dyn Fn(&str) -> Option<Value>,
    launch: &'a Launch,
}

impl NodeAllocatable {
    /// `field` looks a key up in the kubelet's files. `None` if a value is not understood.
    pub(super) fn read(field: &dyn Fn(&str) -> Option<Value>, launch: &Launch) -> Option<Self> {
        let lookup = Lookup { field, launch };
        let enforced = lookup.list("enforceNodeAllocatable", "enforce-node-allocatable")?;
        let enforced = enforced.unwrap_or_else(|| vec!["pods".to_owned()]);
        let pids: i64 =
            lookup.text("podPidsLimit", "pod-max-pids").map_or(Some(-1), |it| it.parse().ok())?;
        Some(Self {
            is_enforced_on_pods: enforced.iter().any(|it| it == "pods"),
            reservations: [
                lookup.reservation("system", &enforced)?,
                lookup.reservation("kube", &enforced)?,
            ],
            pod_pids_limit: u64::try_from(pids).ok().filter(|&limit| limit > 0),
            reserves_for_qos: !lookup.map("qosReserved", "qos-reserved")?.is_empty(),
            throttles_memory: field("memoryThrottlingFactor").is_some(),
        })
    }
}

impl Lookup<'_> {
    fn reservation(&self, whose: &str, enforced: &[String]) -> Option<Reservation> {
        let (key, flag) = (format!("{whose}Reserved"), format!("{whose}-reserved"));
        let amounts = self.map(&key, &flag)?;
        let amount =
            |name| amounts.get(name).map_or(Some(None), |text| quantity::parse(text).map(Some));
        let is_compressible_only = enforced.contains(&format!("{flag}-compressible"));
        let cgroup = self.text(&format!("{key}Cgroup"), &format!("{flag}-cgroup"));
        Some(Reservation {
            memory: amount("memory")?,
            pids: amount("pid")?,
            enforced_in: cgroup.filter(|_| is_compressible_only || enforced.contains(&flag)),
            is_compressible_only,
        })
    }

    fn text(&self, key: &str, flag: &str) -> Option<String> {
        let flag = self.launch.flag(&[flag]).map(str::to_owned);
        flag.or_else(|| (self.field)(key).map(|value| scalar(&value))).filter(|it| !it.is_empty())
    }

    /// The inner `None` is a list that is not set.
    fn list(&self, key: &str, flag: &str) -> Option<Option<Vec<String>>> {
        let given: Vec<&str> = self.launch.values(&[flag]).collect();
        if !given.is_empty() {
            let items = given.iter().flat_map(|list| list.split(',')).map(str::trim);
            return Some(Some(items.filter(|it| !it.is_empty()).map(str::to_owned).collect()));
        }
        (self.field)(key).map_or(Some(None), |value| serde_json::from_value(value).ok())
    }

    fn map(&self, key: &str, flag: &str) -> Option<BTreeMap<String, String>> {
        if self.launch.flag(&[flag]).is_some() {
            let pair = |item: String| {
                item.split_once('=')
                    .map(|(name, amount)| (name.trim().into(), amount.trim().into()))
            };
            return self.list(key, flag)??.into_iter().map(pair).collect();
        }
        let Some(value) = (self.field)(key) else { return Some(BTreeMap::new()) };
        let entries = value.as_object()?.iter().filter(|(_, amount)| !amount.is_null());
        Some(entries.map(|(name, amount)| (name.clone(), scalar(amount))).collect())
    }
}

fn scalar(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::Settings;
    use crate::root::Root;

    fn read(main: &str, drop_in: &str, flags: &str) -> Option<NodeAllocatable> {
        let file = |body| {
            format!("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n{body}")
        };
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir(directory.path().join("k.d")).unwrap();
        for (path, body) in [("k.yaml", main), ("k.d/a.conf", drop_in)] {
            std::fs::write(directory.path().join(path), file(body)).unwrap();
        }
        let root = Root::under(directory.path());
        let arguments = format!("kubelet --config=/k.yaml --config-dir=/k.d {flags}");
        let launch = Launch {
            arguments: arguments.split_whitespace().map(Into::into).collect(),
            ..Launch::default()
        };
        Settings::read(&root, &launch).unwrap().node_allocatable
    }

    #[test]
    fn by_default_only_pods_are_limited() {
        let expected = NodeAllocatable { is_enforced_on_pods: true, ..NodeAllocatable::default() };
        assert_eq!(read("podPidsLimit: -1\nkubeReserved:", "", ""), Some(expected));
        assert_eq!(read("kubeReserved: {memory: plenty}", "", ""), None);
    }

    #[test]
    fn a_drop_in_adds_to_a_map_and_a_flag_replaces_it() {
        let main = "kubeReserved: {memory: 1Ki}\nsystemReserved: {memory: 5}\nsystemReservedCgroup: /system.slice";
        let flags =
            "--system-reserved=pid=7 --enforce-node-allocatable=system-reserved --pod-max-pids 99";
        let found = read(main, "kubeReserved: {pid: '3'}", flags).unwrap();
        let system = Reservation {
            pids: Some(7),
            enforced_in: Some("/system.slice".into()),
            ..Reservation::default()
        };
        let kube = Reservation { memory: Some(1024), pids: Some(3), ..Reservation::default() };
        assert_eq!(found.reservations, [system, kube]);
        assert_eq!((found.is_enforced_on_pods, found.pod_pids_limit), (false, Some(99)));
    }
}
