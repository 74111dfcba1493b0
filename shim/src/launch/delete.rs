//! `delete`: removes what a shim left of a container. containerd runs it whenever a shim's
//! connection closes, so most often there is nothing left.

use std::time::{Duration, SystemTime};

use containerd_shim::Flags;
use containerd_shim_protos::api::DeleteResponse;
use protobuf::Message;
use tokio::task::JoinSet;

use super::{block_on, reply, socket};
use crate::bundle::{Bundle, SavedExit, read_pid};
use crate::deadline::Deadline;
use crate::error::{Context, Error, Result};
use crate::reaper::KILLED;
use crate::runtime::Runtime;
use crate::{logging, rootfs};

/// containerd kills this command after five seconds, unless it is configured to wait longer.
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(60);

pub fn run(flags: &Flags) -> Result<()> {
    logging::init(flags.debug);
    let path = if flags.bundle.is_empty() { "." } else { &flags.bundle };
    let bundle = Bundle::at(std::path::absolute(path).context("find the bundle")?);

    block_on(async {
        let mut bundles = vec![(flags.id.clone(), bundle.clone())];
        match orphans_of(&bundle, &flags.id) {
            Ok(orphans) => bundles.extend(orphans),
            Err(error) => log::warn!("delete {}: {error}", flags.id),
        }
        // All at once, because containerd soon kills this command. The runtimes outlive that.
        let mut removals = JoinSet::new();
        for (id, bundle) in bundles {
            removals.spawn(remove_container(flags.namespace.clone(), id, bundle));
        }
        removals.join_all().await;
        Ok(())
    })?;

    let exit = exit_of(&bundle, &flags.id);
    let response = DeleteResponse {
        pid: exit.pid,
        exit_status: exit.status,
        exited_at: Some(SystemTime::from(exit.timestamp).into()).into(),
        ..DeleteResponse::default()
    };
    reply(&response.write_to_bytes().context("encode the reply")?)
}

/// A container that ended before its shim keeps its own exit. Any other has just been killed.
fn exit_of(bundle: &Bundle, id: &str) -> SavedExit {
    let saved = bundle.load_exit().map_err(|error| log::warn!("delete {id}: {error}"));
    saved.ok().flatten().unwrap_or_else(|| SavedExit {
        timestamp: SystemTime::now().into(),
        pid: read_pid(&bundle.init_pid_file()).map_or(0, i32::cast_unsigned),
        status: KILLED,
    })
}

/// If the shim was killed, removes its socket, and returns those of its containers for which
/// containerd will not run `delete`.
fn orphans_of(bundle: &Bundle, id: &str) -> Result<Vec<(String, Bundle)>> {
    let Ok(address) = bundle.load_address() else { return Ok(Vec::new()) };
    match socket::remove_if_dead(&socket::path_of(&address)).context("remove the socket")? {
        true => bundle.joined_to(id).context("list the pod's other containers"),
        false => Ok(Vec::new()),
    }
}

/// Each step runs even if an earlier one failed.
async fn remove_container(namespace: String, id: String, bundle: Bundle) {
    let warn = |error: Error| log::warn!("delete {id}: {error}");
    let options = bundle.load_options().map_err(warn).ok().flatten();
    let runtime = Runtime::new(&options.unwrap_or_default(), &namespace, &id, &bundle);
    if !runtime.is_known_to_be_deleted() {
        runtime.force_delete(Deadline::after(RUNTIME_TIMEOUT)).await.unwrap_or_else(warn);
    }
    rootfs::unmount_now(bundle.path()).unwrap_or_else(warn);
}
