//! Scopes and shims that outlived their containers.

use std::path::Path;

use cgward_host::bus::Bus;
use cgward_host::manager;
use cgward_proto::containerd::{CRI_NAMESPACE, Containerd};
use cgward_proto::grpc::{Channel, Code};

use crate::launch::Launch;
use crate::process::ProcessTable;

/// The `cri-containerd-ID.scope` units whose container containerd does not know. It is not asked
/// about one that has a bundle.
pub async fn scopes(bus: &Bus, bundles: &Path, channel: &Channel) -> anyhow::Result<Vec<String>> {
    let mut leaked = Vec::new();
    for unit in manager::loaded_units(bus).await? {
        let id = unit.strip_prefix("cri-containerd-").and_then(|rest| rest.strip_suffix(".scope"));
        if let Some(id) = id
            && !bundles.join(id).exists()
            && is_forgotten(channel, CRI_NAMESPACE, id).await?
        {
            leaked.push(unit);
        }
    }
    if !leaked.is_empty() {
        // A container may have been removed in the ordinary way meanwhile.
        let still_loaded = manager::loaded_units(bus).await?;
        leaked.retain(|unit| still_loaded.contains(unit));
    }
    Ok(leaked)
}

/// The pids of this containerd's shims that have no child, and whose container it does not know.
pub async fn shims(table: &ProcessTable, channel: &Channel) -> anyhow::Result<Vec<i32>> {
    let socket = channel.socket().canonicalize().ok();
    let mut leaked = Vec::new();
    for shim in table.childless_shims() {
        let launch = Launch { arguments: shim.arguments.clone(), ..Launch::default() };
        if let (Some(namespace), Some(id)) = (launch.flag(&["namespace"]), launch.flag(&["id"]))
            && launch.path(&["address"]).and_then(|path| path.canonicalize().ok()) == socket
            && is_forgotten(channel, namespace, id).await?
            && Path::new(&format!("/proc/{}", shim.pid)).exists()
        {
            leaked.push(shim.pid);
        }
    }
    Ok(leaked)
}

async fn is_forgotten(channel: &Channel, namespace: &str, id: &str) -> anyhow::Result<bool> {
    match Containerd(channel.clone()).container(namespace, id).await {
        Ok(_) => Ok(false),
        Err(error) if error.code() == Some(Code::NotFound) => Ok(true),
        Err(error) => Err(error.into()),
    }
}
