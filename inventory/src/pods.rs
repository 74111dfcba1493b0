//! The node's pods: as CRI lists them or, without CRI's answer, as the running tasks name them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use cgward_host::files::Entry;
use cgward_policy::finding::Subject;
use cgward_policy::pods::{Member, Pod, State};
use cgward_proto::cri::{Container, ContainerState, Cri, PodSandbox, PodSandboxState};
use cgward_proto::grpc::Code;

use crate::{Sources, Task};

/// Oldest first. Empty without CRI, as under Docker. It takes two calls, and none to a shim.
pub async fn list(sources: &Sources) -> Result<Vec<Pod>> {
    let list = async |channel| {
        let cri = Cri(channel);
        match tokio::try_join!(cri.list_pods(), cri.list_containers()) {
            Err(error) if error.code() == Some(Code::Unimplemented) => Ok(Vec::new()),
            listed => listed.map(|(sandboxes, containers)| group(sandboxes, containers)),
        }
    };
    sources.ask(list).await
}

fn group(mut sandboxes: Vec<PodSandbox>, mut containers: Vec<Container>) -> Vec<Pod> {
    sandboxes.sort_by_key(|sandbox| sandbox.created_at);
    containers.sort_by_key(|container| container.created_at);
    let (mut pods, mut by_name, mut by_sandbox) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for sandbox in &sandboxes {
        let names = &sandbox.metadata;
        let index =
            *by_name.entry((&names.uid, &names.namespace, &names.name)).or_insert_with(|| {
                let created = time_of(sandbox.created_at).filter(|_| names.attempt == 0);
                pods.push(Pod { uid: names.uid.clone(), created, ..Pod::default() });
                pods.len() - 1
            });
        by_sandbox.insert(&sandbox.id, index);
        let handler = Some(sandbox.runtime_handler.as_str()).filter(|name| !name.is_empty());
        pods[index].subject = Subject {
            namespace: Some(names.namespace.clone()),
            pod: Some(names.name.clone()),
            container: None,
            handler: Some(handler.unwrap_or("(default)").to_owned()),
        };
        let is_ready = sandbox.state == PodSandboxState::SANDBOX_READY.into();
        // CRI says no more of a sandbox that is not ready than that.
        let state = if is_ready { State::Running } else { State::Unsure };
        pods[index].sandboxes.push(Member {
            id: sandbox.id.clone(),
            name: "sandbox".to_owned(),
            state,
            created: time_of(sandbox.created_at),
        });
    }
    for container in containers {
        let state = match container.state.enum_value() {
            Ok(ContainerState::CONTAINER_RUNNING) => State::Running,
            Ok(ContainerState::CONTAINER_EXITED) => State::Exited,
            _ => State::Unsure,
        };
        if let Some(&index) = by_sandbox.get(&container.pod_sandbox_id) {
            let name = container.metadata.name.clone();
            let created = time_of(container.created_at);
            pods[index].containers.push(Member { id: container.id, name, state, created });
        }
    }
    pods
}

/// They lack their handlers and their exited containers.
pub(crate) fn of_tasks(tasks: &[Task]) -> Vec<Pod> {
    let mut pods = BTreeMap::<_, Pod>::new();
    for task in tasks {
        let Some(sandbox) = &task.pod.sandbox_id else { continue };
        let (pod, subject) = (pods.entry(sandbox).or_default(), &task.container.spec.subject);
        pod.subject = Subject { container: None, handler: None, ..subject.clone() };
        if let Some(uid) = &task.pod.uid {
            pod.uid.clone_from(uid);
        }
        let name = subject.container.clone().unwrap_or_default();
        let members = if task.is_sandbox() { &mut pod.sandboxes } else { &mut pod.containers };
        members.push(Member {
            id: task.id().to_owned(),
            name,
            state: State::Running,
            created: None,
        });
    }
    pods.into_values().collect()
}

/// The pods that the kubelet has and CRI does not list: one whose sandbox cannot start, or whose
/// containers have been removed. The kubelet names each in a directory for its logs.
pub(crate) fn unlisted(sources: &Sources, listed: &[Pod]) -> Vec<Pod> {
    let settings = sources.daemons.kubelet.as_ref().and_then(|it| it.settings.as_ref());
    let directory = settings.and_then(|it| it.fields.text("podLogsDir")).unwrap_or("/var/log/pods");
    let listed: BTreeSet<&str> = listed.iter().map(|pod| pod.uid.as_str()).collect();
    let pod = |entry: Entry| {
        let [namespace, pod, uid] = entry.name.split('_').collect::<Vec<_>>()[..] else {
            return None;
        };
        let subject = Subject {
            namespace: Some(namespace.into()),
            pod: Some(pod.into()),
            ..Subject::default()
        };
        (!listed.contains(uid)).then(|| Pod { uid: uid.to_owned(), subject, ..Pod::default() })
    };
    sources.host.list(directory.as_ref()).unwrap_or_default().into_iter().filter_map(pod).collect()
}

/// A running container of no pod, such as Docker's, stands as a pod of its own.
pub(crate) fn of_lone(id: &str, subject: &Subject) -> Pod {
    let name = subject.container.clone().unwrap_or_default();
    let member = Member { id: id.to_owned(), name, state: State::Running, created: None };
    Pod { uid: id.to_owned(), subject: subject.clone(), containers: vec![member], ..Pod::default() }
}

/// A pod that is known only from a cgroup in the kernel's log.
pub(crate) fn nameless(uid: &str) -> Pod {
    let subject = Subject { pod: Some(uid.to_owned()), ..Subject::default() };
    Pod { uid: uid.to_owned(), subject, ..Pod::default() }
}

/// CRI's nanoseconds since the epoch.
pub(crate) fn time_of(nanoseconds: i64) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_nanos(nanoseconds.try_into().ok()?))
}
