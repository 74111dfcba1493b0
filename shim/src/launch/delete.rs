//! `delete`: removes what a shim left of one container. containerd runs it whenever a shim's
//! connection closes, so most often there is nothing left.

use std::time::{Duration, SystemTime};

use containerd_shim::Flags;
use containerd_shim_protos::api::DeleteResponse;
use protobuf::Message;

use super::{block_on, reply, socket};
use crate::bundle::{Bundle, read_pid};
use crate::deadline::Deadline;
use crate::error::{Context, Result};
use crate::runtime::Runtime;
use crate::{logging, rootfs};

/// containerd kills this command after five seconds, unless it is configured to wait longer.
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(60);
const KILLED: u32 = 128 + libc::SIGKILL as u32;

pub fn run(flags: &Flags) -> Result<()> {
    logging::init(flags.debug);
    let path = if flags.bundle.is_empty() { "." } else { &flags.bundle };
    let bundle = Bundle::at(std::path::absolute(path).context("find the bundle")?);

    // Each step runs even if an earlier one failed.
    let steps = [
        bundle.load_address().map_or(Ok(()), |address| {
            socket::remove_if_dead(&socket::path_of(&address)).context("remove the socket")
        }),
        remove_container(&bundle, flags),
        rootfs::unmount_now(bundle.path()),
    ];
    for error in steps.into_iter().filter_map(Result::err) {
        log::warn!("delete {}: {error}", flags.id);
    }

    let response = DeleteResponse {
        pid: read_pid(&bundle.init_pid_file()).map_or(0, i32::cast_unsigned),
        exit_status: KILLED,
        exited_at: Some(SystemTime::now().into()).into(),
        ..DeleteResponse::default()
    };
    reply(&response.write_to_bytes().context("encode the reply")?)
}

fn remove_container(bundle: &Bundle, flags: &Flags) -> Result<()> {
    let options = bundle.load_options().unwrap_or_else(|error| {
        log::warn!("delete {}: {error}; trying the default runtime", flags.id);
        None
    });
    let runtime = Runtime::new(&options.unwrap_or_default(), &flags.namespace, &flags.id, bundle);
    if runtime.is_known_to_be_deleted() {
        return Ok(());
    }
    block_on(async { runtime.force_delete(Deadline::after(RUNTIME_TIMEOUT)).await })
}
