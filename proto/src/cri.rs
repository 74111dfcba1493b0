//! A client for the Container Runtime Interface.

use protobuf::Message;

pub use crate::generated::cri::*;
use crate::grpc::{Channel, Code, Error};

#[derive(Clone, Debug)]
pub struct Cri(pub Channel);

impl Cri {
    pub async fn version(&self) -> Result<VersionResponse, Error> {
        self.call("Version", &Empty::new()).await
    }

    /// The verbose status: `info["config"]` is the loaded CRI configuration, as JSON.
    pub async fn status(&self) -> Result<StatusResponse, Error> {
        self.call("Status", &StatusRequest { verbose: true, ..Default::default() }).await
    }

    /// The cgroup driver that the runtime reports to the kubelet. containerd 1.x reports none.
    pub async fn cgroup_driver(&self) -> Result<Option<CgroupDriver>, Error> {
        match self.call::<RuntimeConfigResponse>("RuntimeConfig", &Empty::new()).await {
            Ok(config) => Ok(config.linux.as_ref().and_then(|l| l.cgroup_driver.enum_value().ok())),
            Err(error) if error.code() == Some(Code::Unimplemented) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn list_pods(&self) -> Result<Vec<PodSandbox>, Error> {
        Ok(self.call::<ListPodSandboxResponse>("ListPodSandbox", &Empty::new()).await?.items)
    }

    /// Returns the new pod's id. An empty `handler` means the default one.
    pub async fn run_pod(&self, config: &PodSandboxConfig, handler: &str) -> Result<String, Error> {
        let request = RunPodSandboxRequest {
            config: Some(config.clone()).into(),
            runtime_handler: handler.to_owned(),
            ..Default::default()
        };
        Ok(self.call::<Id>("RunPodSandbox", &request).await?.id)
    }

    pub async fn stop_pod(&self, id: &str) -> Result<(), Error> {
        self.command("StopPodSandbox", &by_id(id)).await
    }

    pub async fn remove_pod(&self, id: &str) -> Result<(), Error> {
        self.command("RemovePodSandbox", &by_id(id)).await
    }

    /// Where very many have exited, the list is too large for one answer, and is asked pod by pod.
    pub async fn list_containers(&self) -> Result<Vec<Container>, Error> {
        match self.containers_of("").await {
            Err(Error::TooLarge | Error::Status { code: Code::ResourceExhausted, .. }) => {}
            all => return all,
        }
        let mut all = Vec::new();
        for pod in self.list_pods().await? {
            all.extend(self.containers_of(&pod.id).await?);
        }
        Ok(all)
    }

    /// An empty id means every pod.
    async fn containers_of(&self, pod_id: &str) -> Result<Vec<Container>, Error> {
        let filter = ContainerFilter { pod_sandbox_id: pod_id.to_owned(), ..Default::default() };
        let request = ListContainersRequest { filter: Some(filter).into(), ..Default::default() };
        Ok(self.call::<ListContainersResponse>("ListContainers", &request).await?.containers)
    }

    pub async fn container_status(&self, id: &str) -> Result<ContainerStatus, Error> {
        let response: ContainerStatusResponse = self.call("ContainerStatus", &by_id(id)).await?;
        Ok(response.status.unwrap_or_default())
    }

    /// Returns the new container's id.
    pub async fn create_container(
        &self,
        pod_id: &str,
        config: &ContainerConfig,
        pod_config: &PodSandboxConfig,
    ) -> Result<String, Error> {
        let request = CreateContainerRequest {
            pod_sandbox_id: pod_id.to_owned(),
            config: Some(config.clone()).into(),
            sandbox_config: Some(pod_config.clone()).into(),
            ..Default::default()
        };
        Ok(self.call::<Id>("CreateContainer", &request).await?.id)
    }

    pub async fn start_container(&self, id: &str) -> Result<(), Error> {
        self.command("StartContainer", &by_id(id)).await
    }

    /// Without a grace period.
    pub async fn stop_container(&self, id: &str) -> Result<(), Error> {
        self.command("StopContainer", &by_id(id)).await
    }

    pub async fn remove_container(&self, id: &str) -> Result<(), Error> {
        self.command("RemoveContainer", &by_id(id)).await
    }

    pub async fn update_container(
        &self,
        id: &str,
        resources: &LinuxContainerResources,
    ) -> Result<(), Error> {
        let request = UpdateContainerResourcesRequest {
            container_id: id.to_owned(),
            linux: Some(resources.clone()).into(),
            ..Default::default()
        };
        self.command("UpdateContainerResources", &request).await
    }

    /// With a timeout of zero, only the channel's deadline applies.
    pub async fn exec_sync(
        &self,
        id: &str,
        command: &[&str],
        timeout_seconds: i64,
    ) -> Result<ExecSyncResponse, Error> {
        let request = ExecSyncRequest {
            container_id: id.to_owned(),
            cmd: command.iter().map(|&word| word.to_owned()).collect(),
            timeout: timeout_seconds,
            ..Default::default()
        };
        self.call("ExecSync", &request).await
    }

    pub async fn container_stats(&self, id: &str) -> Result<ContainerStats, Error> {
        let response: ContainerStatsResponse = self.call("ContainerStats", &by_id(id)).await?;
        Ok(response.stats.unwrap_or_default())
    }

    async fn command(&self, method: &str, request: &impl Message) -> Result<(), Error> {
        self.call::<Empty>(method, request).await.map(drop)
    }

    async fn call<M: Message>(&self, method: &str, request: &impl Message) -> Result<M, Error> {
        self.0.call("runtime.v1.RuntimeService", method, None, request).await
    }
}

fn by_id(id: &str) -> Id {
    Id { id: id.to_owned(), ..Default::default() }
}
