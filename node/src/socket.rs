//! Finds and connects to containerd's socket.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use cgward_proto::grpc::{Channel, Error};

use crate::kubelet::Kubelet;
use crate::layout::Layout;
use crate::process::Process;
use crate::root::Root;
use crate::runtime;

/// The socket of the kubelet's containerd, or else of this machine's.
pub fn find() -> PathBuf {
    let (root, daemons) = (Root::live(), Process::daemons());
    let process = Kubelet::process(&daemons);
    let layout = Layout::detect(&root, process);
    let kubelet = Kubelet::read(&root, &layout, process);
    let (runtime, containerd) = runtime::find(&root, &layout, kubelet.as_ref(), &daemons, None);
    runtime.socket(&containerd)
}

/// Connects to a socket, named by its path or as `unix://PATH`.
pub async fn connect(address: &Path) -> anyhow::Result<Channel> {
    let bare = address.to_str().and_then(|text| text.strip_prefix("unix://"));
    Channel::connect(bare.map_or(address, Path::new)).await.map_err(|error| match &error {
        Error::Connect { cause, .. } if cause.kind() == ErrorKind::PermissionDenied => {
            anyhow!("{error}; run as root")
        }
        _ => anyhow!("{error}; start containerd, or name its socket with --address"),
    })
}
