//! A client for containerd's own API.

use std::time::{Duration, SystemTime};

use protobuf::Message;

pub use crate::generated::containerd::{Any, Container, Runtime, Task, TaskStatus, Version};
use crate::generated::containerd::{
    ContainerId, Empty, Envelope, NamespaceList, OneContainer, OneTask, Subscription, TaskDelete,
    TaskList,
};
use crate::grpc::{Channel, Code, Error, Stream};

/// The namespace that holds every CRI container.
pub const CRI_NAMESPACE: &str = "k8s.io";

const TASK_DELETED: &str = "/tasks/delete";
const CONTAINERS: &str = "containerd.services.containers.v1.Containers";
const EVENTS: &str = "containerd.services.events.v1.Events";
const NAMESPACES: &str = "containerd.services.namespaces.v1.Namespaces";
const TASKS: &str = "containerd.services.tasks.v1.Tasks";
const VERSION: &str = "containerd.services.version.v1.Version";

#[derive(Clone, Debug)]
pub struct Containerd(pub Channel);

impl Containerd {
    pub async fn version(&self) -> Result<Version, Error> {
        self.0.call(VERSION, "Version", None, &Empty::new()).await
    }

    pub async fn namespaces(&self) -> Result<Vec<String>, Error> {
        let list: NamespaceList = self.0.call(NAMESPACES, "List", None, &Empty::new()).await?;
        Ok(list.namespaces.into_iter().map(|namespace| namespace.name).collect())
    }

    /// Fetches one container, because on a crowded node a list of all specs exceeds the message
    /// limit.
    pub async fn container(&self, namespace: &str, id: &str) -> Result<Container, Error> {
        let request = ContainerId { id: id.to_owned(), ..ContainerId::new() };
        let found: OneContainer = self.0.call(CONTAINERS, "Get", Some(namespace), &request).await?;
        Ok(found.container.unwrap_or_default())
    }

    /// `None` if there is no such container, or it has no task.
    pub async fn task(&self, namespace: &str, id: &str) -> Result<Option<Task>, Error> {
        let request = ContainerId { id: id.to_owned(), ..ContainerId::new() };
        match self.0.call::<OneTask>(TASKS, "Get", Some(namespace), &request).await {
            Err(error) if error.code() == Some(Code::NotFound) => Ok(None),
            found => Ok(found?.task.into_option()),
        }
    }

    /// containerd asks each task's shim in turn, and leaves out a task whose shim is slow.
    pub async fn tasks(&self, namespace: &str) -> Result<Vec<Task>, Error> {
        Ok(self.0.call::<TaskList>(TASKS, "List", Some(namespace), &Empty::new()).await?.tasks)
    }

    /// From now on, each task that starts or is deleted, and each container that is removed.
    pub async fn task_events(&self) -> Result<TaskEvents, Error> {
        let topics = ["/tasks/start", TASK_DELETED, "/containers/delete"];
        let filters = topics.map(|topic| format!("topic==\"{topic}\"")).into();
        let request = Subscription { filters, ..Subscription::new() };
        Ok(TaskEvents(self.0.subscribe(EVENTS, "Subscribe", &request).await?))
    }
}

pub struct TaskEvents(Stream);

pub struct TaskEvent {
    pub container_id: String,
    /// Of a task that was deleted: its exit code, and when it ended.
    pub exit: Option<(i32, SystemTime)>,
}

impl TaskEvents {
    /// It waits for as long as containerd runs.
    pub async fn next(&mut self) -> Result<TaskEvent, Error> {
        let Envelope { topic, event, .. } = self.0.next().await?;
        let exit = || {
            let deleted = TaskDelete::parse_from_bytes(&event.value).ok()?;
            let at = deleted.exited_at.as_ref()?;
            let since = Duration::from_secs(u32::try_from(at.seconds).ok()?.into())
                + Duration::from_nanos(at.nanos.try_into().ok()?);
            Some((deleted.exit_status.cast_signed(), SystemTime::UNIX_EPOCH + since))
        };
        let container_id = ContainerId::parse_from_bytes(&event.value).unwrap_or_default().id;
        Ok(TaskEvent { container_id, exit: (topic == TASK_DELETED).then(exit).flatten() })
    }
}
