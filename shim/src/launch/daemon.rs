//! The long-lived process: serves one pod until its last container is deleted.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cgward_guard::lifecycle::PodGuard;
use cgward_host::LiveHost;
use containerd_shim::StartOpts;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use tokio::signal::unix::{SignalKind, signal};
use ttrpc::asynchronous::Server;

use crate::bundle::Bundle;
use crate::container::Shared;
use crate::error::{Context, Result};
use crate::events::Events;
use crate::service::Service;
use crate::{connection, logging, reaper, rpc};

/// How long the shim waits for its answer to `Shutdown` to be sent before it exits.
const SHUTDOWN_REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns the process's exit code.
pub fn run(listener: UnixListener, socket: &Path, start: StartOpts, bundle: Bundle) -> i32 {
    logging::init(start.debug);
    let outcome = detach()
        .context("detach from containerd")
        .and_then(|()| super::block_on(serve(listener, socket, start, bundle)));
    outcome.inspect_err(|error| log::error!("{error}")).map_or(1, |()| 0)
}

/// containerd reads the output of `start` to its end, so the daemon must not keep it open.
fn detach() -> io::Result<()> {
    setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    dup2_stderr(logging::open_fifo().as_ref().unwrap_or(&null))?;
    Ok(())
}

async fn serve(
    listener: UnixListener,
    socket: &Path,
    start: StartOpts,
    bundle: Bundle,
) -> Result<()> {
    if let Err(error) = reaper::raise_file_limit() {
        log::warn!("raise the limit on open files: {error}");
    }
    let shared = Shared {
        events: Events::start(start.ttrpc_address, start.namespace.clone()),
        namespace: start.namespace,
        socket: socket.into(),
        // This is read at startup, because after an upgrade `/proc/self/exe` names a deleted file.
        binary: std::env::current_exe().ok(),
        guard: PodGuard::new(Arc::new(LiveHost::SHIM)),
        oom: Default::default(),
    };
    let service = Arc::new(Service::new(shared, bundle));
    tokio::spawn(service.clone().clean_up_when_forgotten());
    let mut server = Server::new()
        .add_listener(connection::accept_all(listener).context("listen")?)
        .register_service(rpc::services(&service));
    let mut state_requests = signal(SignalKind::user_defined1()).context("handle SIGUSR1")?;
    server.start().await.context("serve")?;
    loop {
        tokio::select! {
            biased;
            () = service.finished() => break,
            _ = state_requests.recv() => service.log_state(),
        }
    }
    let _ = tokio::time::timeout(SHUTDOWN_REPLY_TIMEOUT, server.shutdown()).await;
    Ok(())
}
