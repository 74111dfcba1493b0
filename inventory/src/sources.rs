//! Where the inventory's facts come from: the node's files, and containerd while it answers.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use cgward_guard::container::RunningContainer;
use cgward_host::cgroup::counter;
use cgward_host::{Host, LiveHost};
use cgward_node::daemons::{self, Daemons};
use cgward_policy::drift::Swap;
use cgward_policy::spec::Spec;
use cgward_proto::containerd::Containerd;
use cgward_proto::grpc::{Channel, Error};

pub struct Sources {
    pub host: &'static dyn Host,
    pub daemons: Daemons,
    /// After one call has got no answer, the others fail at once for the same reason.
    channel: RefCell<Result<Channel, String>>,
}

impl Sources {
    /// This machine, with the containerd at `address`, or else the node's own.
    pub async fn of_this_node(address: Option<&Path>) -> Self {
        Self::new(&LiveHost::TOOL, Daemons::find(address)).await
    }

    pub async fn new(host: &'static dyn Host, daemons: Daemons) -> Self {
        let channel = connect(&daemons).await;
        Self { host, daemons, channel: RefCell::new(channel) }
    }

    /// Why containerd is not asked any more.
    pub fn containerd_failure(&self) -> Option<String> {
        self.channel.borrow().as_ref().err().cloned()
    }

    /// Finds out anew whether containerd answers.
    pub async fn check_containerd(&self) {
        if self.containerd_failure().is_some() {
            let channel = connect(&self.daemons).await;
            self.channel.replace(channel).ok();
        }
        let _ = self.ask(async |channel| Containerd(channel).version().await).await;
    }

    pub async fn ask<T>(&self, call: impl AsyncFnOnce(Channel) -> Result<T, Error>) -> Result<T> {
        let channel = self.channel.borrow().clone().map_err(|failure| anyhow!(failure))?;
        let answer = call(channel).await;
        if let Err(error @ (Error::Connect { .. } | Error::Deadline { .. })) = &answer {
            self.channel.replace(Err(format!("containerd does not answer: {error}"))).ok();
        }
        Ok(answer?)
    }

    /// containerd's copy, which follows CRI's resizes and outlives the container's process.
    pub async fn spec(&self, namespace: &str, id: &str) -> Result<Spec> {
        let stored = self.ask(async |it| Containerd(it).container(namespace, id).await).await?;
        Spec::parse(&stored.spec.value).context("cannot read its spec")
    }

    /// The container with containerd's copy of its resources, in place of the bundle's.
    pub async fn confirmed(&self, container: &RunningContainer) -> Result<RunningContainer> {
        let resources = self.spec(&container.namespace, &container.id).await?.resources;
        let spec = Spec { resources, ..container.spec.clone() };
        Ok(RunningContainer { spec, ..container.clone() })
    }

    /// Where a task's bundle is, if it has one.
    pub fn bundle(&self, namespace: &str, id: &str) -> Option<PathBuf> {
        Some(self.daemons.bundles.as_ref()?.join(namespace).join(id))
    }

    pub fn exists(&self, path: &Path) -> bool {
        self.host.inode(path).is_ok()
    }

    pub(crate) fn kernel_file(&self, path: impl AsRef<Path>) -> Option<String> {
        self.host.read_kernel_file(path.as_ref()).ok()
    }

    pub(crate) fn swap(&self) -> Swap {
        match self.kernel_file("/proc/meminfo").and_then(|it| counter(&it, "SwapTotal:")) {
            Some(0) => Swap::Off,
            Some(_) => Swap::On,
            None => Swap::Unknown,
        }
    }

    /// The shim of a container, which is the parent of its first process.
    pub fn shim_of(&self, pid: i32) -> Option<i32> {
        let stat = self.kernel_file(format!("/proc/{pid}/stat"))?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
    }
}

async fn connect(daemons: &Daemons) -> Result<Channel, String> {
    daemons::connect(&daemons.socket).await.map_err(|error| error.to_string())
}
