//! Finds and connects to containerd's socket.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use cgward_proto::grpc::{Channel, Error};

use crate::containerd::Containerd;
use crate::kubelet::Kubelet;
use crate::layout::Layout;
use crate::process::Process;
use crate::root::Root;

/// The socket of this machine's containerd.
pub fn find() -> PathBuf {
    let (layout, containerd) = find_containerd(&Root::live(), &Process::daemons());
    containerd.socket(layout)
}

pub(crate) fn find_containerd(root: &Root, daemons: &[Process]) -> (&'static Layout, Containerd) {
    let layout = Layout::detect(root, Kubelet::process(daemons));
    (layout, Containerd::read(root, layout, Containerd::process(daemons, layout), None))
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
