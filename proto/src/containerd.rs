//! A client for containerd's own API.

use std::time::Duration;

use protobuf::Message;

pub use crate::generated::containerd::{Any, Container, Runtime, Task, TaskStatus, Version};
use crate::generated::containerd::{
    ContainerId, Empty, NamespaceList, OneContainer, OneTask, TaskList,
};
use crate::grpc::{Channel, Code, Error};

/// The namespace that holds every CRI container.
pub const CRI_NAMESPACE: &str = "k8s.io";

const CONTAINERS: &str = "containerd.services.containers.v1.Containers";
const NAMESPACES: &str = "containerd.services.namespaces.v1.Namespaces";
const TASKS: &str = "containerd.services.tasks.v1.Tasks";
const VERSION: &str = "containerd.services.version.v1.Version";

/// containerd asks each task's shim in turn, so the time grows with the node, and with each shim
/// that does not answer.
const TASKS_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Containerd(pub Channel);

impl Containerd {
    pub async fn version(&self) -> Result<Version, Error> {
        self.0.call(VERSION, "Version", None, &Empty::new()).await
    }

    pub async fn namespaces(&self) -> Result<Vec<String>, Error> {
        let list: NamespaceList = self.list(NAMESPACES, None).await?;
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

    pub async fn tasks(&self, namespace: &str) -> Result<Vec<Task>, Error> {
        let patient = Self(self.0.with_deadline(TASKS_DEADLINE));
        Ok(patient.list::<TaskList>(TASKS, Some(namespace)).await?.tasks)
    }

    async fn list<M: Message>(&self, service: &str, namespace: Option<&str>) -> Result<M, Error> {
        self.0.call(service, "List", namespace, &Empty::new()).await
    }
}
