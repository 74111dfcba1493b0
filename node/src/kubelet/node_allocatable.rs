//! The kubelet's settings that decide the limits of `kubepods`, the reserved cgroups and each pod.

use cgward_policy::quantity;

use super::fields::Fields;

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

impl NodeAllocatable {
    /// `None` if a value is not understood.
    pub(super) fn read(fields: &Fields) -> Option<Self> {
        let enforced = fields.list("enforceNodeAllocatable").unwrap_or_else(|| vec!["pods"]);
        let pids = fields.number("podPidsLimit").and_then(|limit| u64::try_from(limit).ok());
        Some(Self {
            is_enforced_on_pods: enforced.contains(&"pods"),
            reservations: [
                Reservation::read(fields, "system", &enforced)?,
                Reservation::read(fields, "kube", &enforced)?,
            ],
            pod_pids_limit: pids.filter(|&limit| limit > 0),
            reserves_for_qos: !fields.map("qosReserved").is_empty(),
            throttles_memory: fields.value("memoryThrottlingFactor").is_some(),
        })
    }
}

impl Reservation {
    fn read(fields: &Fields, whose: &str, enforced: &[&str]) -> Option<Self> {
        let key = format!("{whose}Reserved");
        let amounts = fields.map(&key);
        let amount =
            |name| amounts.get(name).map_or(Some(None), |text| quantity::parse(text).map(Some));
        let is_enforced = |ending| enforced.contains(&format!("{whose}-reserved{ending}").as_str());
        let is_compressible_only = is_enforced("-compressible");
        let cgroup = fields.text(&format!("{key}Cgroup")).map(str::to_owned);
        Some(Self {
            memory: amount("memory")?,
            pids: amount("pid")?,
            enforced_in: cgroup.filter(|_| is_compressible_only || is_enforced("")),
            is_compressible_only,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::Settings;
    use crate::launch::Launch;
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
        let main = "kubeReserved: {memory: 1Ki}\nsystemReserved: {memory: '5'}\nsystemReservedCgroup: /system.slice";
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
