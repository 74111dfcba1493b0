//! A pod on the node's network, driven without crictl.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use cgward_proto::cri::{
    ContainerConfig, LinuxContainerResources, NamespaceMode, NamespaceOption, PodSandboxConfig,
};

use crate::cri::{Connection, IMAGE};
use crate::trial::MIB;

pub struct KeptPod<'c> {
    connection: &'c Connection,
    pub id: String,
    config: PodSandboxConfig,
}

fn unique_name() -> String {
    static NAMES: AtomicU32 = AtomicU32::new(0);
    format!("kept-{}", NAMES.fetch_add(1, Ordering::Relaxed))
}

fn namespaces() -> NamespaceOption {
    let (network, pid) = (NamespaceMode::NODE.into(), NamespaceMode::CONTAINER.into());
    NamespaceOption { network, pid, ..Default::default() }
}

impl<'c> KeptPod<'c> {
    pub fn run(connection: &'c Connection, handler: &str, parent: &str) -> Result<Self> {
        Self::run_as(connection, handler, parent, &unique_name())
    }

    /// With the uid that `parent` is named for, cgward takes that cgroup for the pod's own.
    pub fn run_as(
        connection: &'c Connection,
        handler: &str,
        parent: &str,
        uid: &str,
    ) -> Result<Self> {
        let mut config = PodSandboxConfig::default();
        let metadata = config.metadata.mut_or_insert_default();
        (metadata.name, metadata.uid, metadata.namespace) =
            (unique_name(), uid.into(), "lab".into());
        let linux = config.linux.mut_or_insert_default();
        linux.cgroup_parent = parent.into();
        linux.security_context.mut_or_insert_default().namespace_options =
            Some(namespaces()).into();
        let id = connection.call(async |cri| cri.run_pod(&config, handler).await)?;
        Ok(Self { connection, id, config })
    }

    /// With the limits that a kubelet gives an ordinary container.
    pub fn run_container(&self) -> Result<String> {
        let mut config = ContainerConfig::default();
        config.metadata.mut_or_insert_default().name = unique_name();
        config.image.mut_or_insert_default().image = IMAGE.into();
        let linux = config.linux.mut_or_insert_default();
        linux.security_context.mut_or_insert_default().namespace_options =
            Some(namespaces()).into();
        linux.resources = Some(LinuxContainerResources {
            cpu_quota: 150_000,
            cpu_period: 100_000,
            cpu_shares: 256,
            memory_limit_in_bytes: 64 * MIB,
            memory_swap_limit_in_bytes: 64 * MIB,
            unified: [("memory.oom.group".into(), "1".into())].into(),
            ..Default::default()
        })
        .into();
        self.connection.call(async |cri| {
            let id = cri.create_container(&self.id, &config, &self.config).await?;
            cri.start_container(&id).await.map(|()| id)
        })
    }

    pub fn remove(&self) -> Result<()> {
        self.connection.call(async |cri| {
            cri.stop_pod(&self.id).await?;
            cri.remove_pod(&self.id).await
        })
    }
}
