//! The workloads of a node whose containerd cannot be asked, as its cgroups alone show them.

use cgward_policy::causes::runs::id_in;
use cgward_policy::finding::Subject;
use cgward_policy::level::{CRUN_SUBGROUP, KubeletCgroup, pod_uid_of};

use cgward_policy::pods::{SHORT_ID, abbreviates};
use cgward_policy::usage::Container;

use crate::Sources;

const ID_LENGTH: usize = 64;

/// Each container, service and session, named after its cgroup.
pub fn workloads(sources: &Sources) -> Vec<Container> {
    let has_processes =
        |path: &str| sources.cgroup_file(path, "cgroup.procs").is_some_and(|pids| !pids.is_empty());
    let (mut found, mut groups) = (Vec::new(), vec!["/".to_owned()]);
    while let Some(group) = groups.pop() {
        for path in sources.children_of(&group) {
            if is_workload(&path, has_processes) {
                let nested =
                    Some(format!("{path}{CRUN_SUBGROUP}")).filter(|it| sources.has_cgroup(it));
                found.push(Container {
                    cgroup: nested.or(Some(path.clone())),
                    ..named_after(&path)
                });
            } else {
                groups.push(path);
            }
        }
    }
    found
}

/// Whether a user who has seen it in `cgward tree` could mean it by `name`.
pub fn answers_to(workload: &Container, name: &str) -> bool {
    let is_unit = workload.id.len() != ID_LENGTH;
    abbreviates(name, &workload.id)
        || (is_unit && workload.id.starts_with(name))
        || workload.subject.pod.as_deref() == Some(name)
}

/// Any other cgroup only groups workloads.
fn is_workload(path: &str, has_processes: impl Fn(&str) -> bool) -> bool {
    let is_unit = path.ends_with(".scope") || path.ends_with(".service");
    is_unit || (KubeletCgroup::at(path).is_none() && has_processes(path))
}

pub fn named_after(path: &str) -> Container {
    let name = path.rsplit('/').next().unwrap_or_default();
    let id = id_in(name);
    let container = Some(id.and_then(|id| id.get(..SHORT_ID)).unwrap_or(name).to_owned());
    let subject = Subject { pod: pod_uid_of(path), container, ..Subject::default() };
    Container { id: id.unwrap_or(name).to_owned(), subject, ..Container::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_named_by_its_short_id_and_a_service_by_its_unit() {
        let id = "4f".repeat(32);
        for (path, name) in [
            (
                format!("/kubepods.slice/kubepods-pod1_a.slice/cri-containerd-{id}.scope"),
                "1-a/4f4f4f4f4f4f",
            ),
            (format!("/kubepods/pod1-a/{id}"), "1-a/4f4f4f4f4f4f"),
            (format!("/system.slice/docker-{id}.scope"), "4f4f4f4f4f4f"),
            ("/system.slice/ssh.service".to_owned(), "ssh.service"),
        ] {
            assert_eq!(named_after(&path).subject.to_string(), name);
        }
        assert!(answers_to(&named_after("/system.slice/ssh.service"), "ssh"));
        assert!(answers_to(&named_after(&format!("/kubepods/pod1-a/{id}")), "1-a"));
        let container = named_after(&format!("/docker/{id}"));
        assert_eq!([2, 6].map(|length| answers_to(&container, &id[..length])), [false, true]);
    }

    #[test]
    fn a_stray_process_does_not_hide_the_pods_below_it() {
        assert!(!is_workload("/kubepods/burstable", |_| true));
        assert!(!is_workload("/docker", |_| false));
        assert!(is_workload("/docker/a", |_| true));
    }
}
