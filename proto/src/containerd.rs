//! A client for containerd's own API.

use protobuf::Message;

pub use crate::generated::containerd::{Any, Container, Runtime, Task, TaskStatus, Version};
use crate::generated::containerd::{
    ContainerId, Empty, Envelope, NamespaceList, OneContainer, OneTask, Subscription, TaskList,
};
use crate::grpc::{Channel, Code, Error, Stream};

/// The namespace that holds every CRI container.
pub const CRI_NAMESPACE: &str = "k8s.io";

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
        let topics = ["/tasks/start", "/tasks/delete", "/containers/delete"];
        let filters = topics.map(|topic| format!("topic==\"{topic}\"")).into();
        let request = Subscription { filters, ..Subscription::new() };
        Ok(TaskEvents(self.0.subscribe(EVENTS, "Subscribe", &request).await?))
    }
}

pub struct TaskEvents(Stream);

impl TaskEvents {
    /// The id of the next event's container. It waits for as long as containerd runs.
    pub async fn next(&mut self) -> Result<String, Error> {
        let envelope: Envelope = self.0.next().await?;
        Ok(ContainerId::parse_from_bytes(&envelope.event.value).unwrap_or_default().id)
    }
}
