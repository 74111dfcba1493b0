//! Connects to the containerd that the command line names.

use cgward_node::socket;
use cgward_proto::grpc::Channel;

use crate::options::Global;

/// Connects to `--address`, else to this node's containerd.
pub async fn connect(global: &Global) -> anyhow::Result<Channel> {
    socket::connect(&global.address.clone().unwrap_or_else(socket::find)).await
}
