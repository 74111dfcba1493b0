//! Versions that are known not to work together.

use crate::containerd::ignores_runtime_path;
use crate::{Node, Version};
use cgward_policy::finding::Status;
use cgward_policy::{CgroupVersion, Driver};

use super::findings::*;

/// The versions on the node, as far as they are known. A combination with an unknown part is not
/// reported.
#[derive(Debug, Default)]
struct Versions {
    kubelet: Option<Version>,
    fails_on_v1: Option<bool>,
    containerd: Option<Version>,
    has_runtime_path: bool,
    cgroup: Option<CgroupVersion>,
    /// This and `runc` are set only if a handler uses the systemd driver.
    systemd_manages_cpuset: Option<bool>,
    runc: Vec<Version>,
}

struct Combination {
    applies: fn(&Versions) -> bool,
    status: Status,
    trouble: &'static str,
    remedy: &'static str,
}

const COMBINATIONS: [Combination; 7] = [
    Combination {
        applies: |s| s.kubelet >= Some(Version(1, 26, 0)) && before(s.containerd, Version(1, 6, 0)),
        status: Status::Fail,
        trouble: "a kubelet from 1.26 needs CRI v1, which containerd before 1.6 lacks",
        remedy: "upgrade containerd",
    },
    Combination {
        applies: |s| s.kubelet >= Some(Version(1, 36, 0)) && before(s.containerd, Version(2, 0, 0)),
        status: Status::Warn,
        trouble: "Kubernetes from 1.36 does not support containerd 1",
        remedy: "upgrade to containerd 2",
    },
    Combination {
        applies: |s| {
            let fails = s.fails_on_v1.unwrap_or(s.kubelet >= Some(Version(1, 35, 0)));
            fails && s.cgroup == Some(CgroupVersion::V1)
        },
        status: Status::Fail,
        trouble: "the kubelet refuses cgroup v1: failCgroupV1 is true, as it is by default from 1.35",
        remedy: "boot with systemd.unified_cgroup_hierarchy=1, or set failCgroupV1: false",
    },
    Combination {
        applies: |s| s.cgroup == Some(CgroupVersion::V2) && s.systemd_manages_cpuset == Some(false),
        status: Status::Warn,
        trouble: "systemd before 244 does not manage cpuset on cgroup v2",
        remedy: "upgrade systemd",
    },
    Combination {
        applies: |s| s.runc.iter().any(|v| (Version(1, 1, 3)..Version(1, 1, 7)).contains(v)),
        status: Status::Warn,
        trouble: "runc 1.1.3 to 1.1.6 does not tell systemd of devices that have no link under \
                  /dev/char, such as GPUs, so a reload revokes them",
        remedy: "upgrade runc",
    },
    Combination {
        applies: |s| {
            let rounds_up = s.runc.iter().any(|&version| version >= Version(1, 3, 2));
            rounds_up && s.cgroup == Some(CgroupVersion::V1) && before(s.kubelet, Version(1, 35, 0))
        },
        status: Status::Warn,
        trouble: "runc from 1.3.2 rounds a CPU limit up above its pod's, which cgroup v1 refuses",
        remedy: "keep CPU limits to multiples of 10m, or use cgward's shim",
    },
    Combination {
        applies: |s| s.has_runtime_path && s.containerd.is_some_and(ignores_runtime_path),
        status: Status::Warn,
        trouble: "containerd before 1.6.21, and 1.7.0, ignores runtime_path: a handler that sets \
                  it gets the shim of its runtime_type",
        remedy: "upgrade containerd, or name the shim in runtime_type",
    },
];

fn before<T: PartialOrd>(known: Option<T>, bound: T) -> bool {
    known.is_some_and(|known| known < bound)
}

pub fn combinations(node: &Node) -> CheckResult {
    let live = node.live.as_ref();
    let uses_containerd = require_containerd(node).is_ok();
    let handlers = require_running(node).map_or(&[][..], |setup| &setup.handlers.all);
    let systemd_handlers = || handlers.iter().filter(|handler| handler.driver == Driver::Systemd);
    let runc = systemd_handlers().filter(|handler| !handler.runs_our_shim());
    let versions = Versions {
        kubelet: node.kubelet.as_ref().and_then(|kubelet| kubelet.version),
        fails_on_v1: node.settings().and_then(|settings| settings.fields.switch("failCgroupV1")),
        containerd: Some(node.containerd.version)
            .filter(|_| uses_containerd && !node.containerd.is_version_assumed),
        has_runtime_path: handlers.iter().any(|handler| handler.runtime_path.is_some()),
        cgroup: node.cgroup_version(),
        systemd_manages_cpuset: systemd_handlers().next().and(node.systemd_manages_cpuset()),
        runc: runc.filter_map(|handler| live?.runc.get(handler.runtime()?).copied()).collect(),
    };
    let found = COMBINATIONS.iter().filter(|combination| (combination.applies)(&versions));
    let findings: Vec<_> =
        found.map(|bad| finding(bad.status, bad.trouble).with_remedy(bad.remedy)).collect();
    let unseen = [
        ("the kubelet's version", node.kubelet.is_some() && versions.kubelet.is_none()),
        ("containerd's version", uses_containerd && versions.containerd.is_none()),
        ("the cgroup version", versions.cgroup.is_none()),
        ("runc's version", live.is_none()),
    ];
    let unseen: Vec<&str> =
        unseen.into_iter().filter(|(_, is_unseen)| *is_unseen).map(|(what, _)| what).collect();
    if findings.is_empty() && !unseen.is_empty() {
        let unsure = if live.is_some() { unknown } else { skip };
        return Err(unsure(format!(
            "no known combination so far; not seen: {}",
            unseen.join(", ")
        )));
    }
    or_pass(findings, "none of the known combinations")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_combination_applies_alone_and_ends_at_its_bound() {
        let kubelet = |minor| Some(Version(1, minor, 0));
        let (v1, v2) = (Some(CgroupVersion::V1), Some(CgroupVersion::V2));
        let none = Versions::default;
        let with_containerd = |minor, old| Versions {
            kubelet: kubelet(minor),
            containerd: Some(Version(1, old, 9)),
            ..none()
        };
        let on_v1 = |minor, runc| Versions {
            kubelet: kubelet(minor),
            cgroup: v1,
            runc: vec![runc],
            ..none()
        };
        let with_systemd =
            |manages| Versions { cgroup: v2, systemd_manages_cpuset: Some(manages), ..none() };
        let with_path =
            |version| Versions { containerd: Some(version), has_runtime_path: true, ..none() };
        let pairs = [
            (with_containerd(26, 5), with_containerd(26, 6)),
            (with_containerd(36, 7), with_containerd(35, 7)),
            (
                on_v1(35, Version(1, 2, 0)),
                Versions { fails_on_v1: Some(false), ..on_v1(35, Version(1, 2, 0)) },
            ),
            (with_systemd(false), with_systemd(true)),
            (on_v1(30, Version(1, 1, 6)), on_v1(30, Version(1, 1, 7))),
            (on_v1(34, Version(1, 3, 2)), on_v1(34, Version(1, 3, 1))),
            (with_path(Version(1, 6, 20)), with_path(Version(1, 6, 21))),
        ];
        let applying = |versions: &Versions| -> Vec<usize> {
            (0..COMBINATIONS.len()).filter(|&i| (COMBINATIONS[i].applies)(versions)).collect()
        };
        for (index, (bad, good)) in pairs.iter().enumerate() {
            assert_eq!(applying(bad), [index], "{bad:?}");
            assert!(applying(good).is_empty(), "{good:?}");
        }
    }
}
