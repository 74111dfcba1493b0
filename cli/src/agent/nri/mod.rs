//! `cgward agent --nri`: the shim's rules for containers of the stock shim, as an NRI plugin.
//!
//! It has two threads of its own. One only talks to containerd, so that it can always answer in
//! time. The other reads and writes the node. The agent's scans run on neither.

mod announcer;
mod clearance;
mod connection;
mod container;
mod containerd_log;
pub mod convert;
mod link;
mod responder;
mod shared;
mod stops;
mod waiting;
mod wind_up;
mod worker;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cgward_host::plugin_status::{PluginLock, PluginStatus};
use clap::value_parser;
use nix::sys::signal::SigSet;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::options::Global;
use crate::report::note;
use announcer::Announcer;
use link::{Job, Link};
pub use waiting::Reason;

/// How long the first scan waits to learn whether the plugin can connect.
const START_DEADLINE: Duration = Duration::from_secs(10);
/// Only a worker that is stuck in a system call takes this long.
const STOP_DEADLINE: Duration = wind_up::DEADLINE.saturating_add(Duration::from_secs(5));

#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Also be an NRI plugin, which checks each container of the stock shim before it starts
    #[arg(long, conflicts_with_all = ["sysroot", "once"])]
    nri: bool,
    /// Have the plugin repair and refuse as /etc/cgward/config.toml says, and not only audit
    #[arg(long, requires = "nri")]
    nri_enforce: bool,
    /// containerd's NRI socket
    #[arg(long, value_name = "PATH", requires = "nri", default_value = cgward_nri::DEFAULT_SOCKET)]
    nri_socket: PathBuf,
    /// containerd's plugin_request_timeout, which 1.7 does not tell a plugin
    #[arg(long, value_name = "SECONDS", requires = "nri", default_value_t = 2, value_parser = value_parser!(u64).range(1..=600))]
    nri_timeout: u64,
    /// Connect even during a container's stop, though no pod on the node starts until that has ended
    #[arg(long, requires = "nri")]
    nri_no_wait: bool,
}

/// What the agent publishes about the plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    /// `None` while it is connected.
    pub waiting: Option<Reason>,
    /// The calls that were answered with the checks' verdict.
    pub in_time: u64,
    /// Those that could not wait for it.
    pub late: u64,
    /// Those whose checks ended without one.
    pub failed: u64,
}

impl Default for Health {
    fn default() -> Self {
        Self { waiting: Some(Reason::Starting), in_time: 0, late: 0, failed: 0 }
    }
}

pub struct RunningPlugin {
    pub health: watch::Receiver<Health>,
    jobs: mpsc::UnboundedSender<Job>,
    _lock: PluginLock,
}

impl RunningPlugin {
    /// `None` without `--nri`.
    pub async fn start(args: &Args, global: &Global) -> Result<Option<Self>> {
        if !args.nri {
            return Ok(None);
        }
        let _lock = take_lock().await?;
        let _ = log::set_logger(&Log).map(|()| log::set_max_level(log::LevelFilter::Info));
        let (jobs, queue) = mpsc::unbounded_channel();
        let (reporter, health) = watch::channel(Health::default());
        let announcer = Announcer::new(args.clone(), reporter.clone());
        let address = global.address.clone();
        spawn("nri-worker", move || worker::run(queue, announcer, address))?;
        let (link, address) =
            (Link::new(args.clone(), jobs.clone(), reporter), global.address.clone());
        spawn("nri", move || link.keep(address))?;
        Ok(Some(Self { health, jobs, _lock }))
    }

    /// Returns once the plugin has connected or knows why it cannot, unless that takes long.
    pub async fn settle(&mut self) {
        let known = self.health.wait_for(|health| health.waiting != Some(Reason::Starting));
        let _ = timeout(START_DEADLINE, known).await;
    }

    /// Returns when it has connected, or waits for another reason, since it was as `known`.
    pub async fn connection_changed(plugin: &mut Option<Self>, known: &mut Option<Health>) {
        if let (Some(Self { health, .. }), Some(known)) = (plugin, known)
            && let Ok(now) = health.wait_for(|now| now.waiting != known.waiting).await
        {
            *known = *now;
            return;
        }
        std::future::pending().await
    }

    /// Without its worker it would stay connected, and check nothing.
    pub fn ensure_alive(&self) -> Result<()> {
        ensure!(!self.jobs.is_closed(), "the NRI plugin's worker has died; start the agent again");
        Ok(())
    }

    pub async fn stop(self) {
        let (done, finished) = oneshot::channel();
        let _ = self.jobs.send(Job::Finish(done));
        let _ = timeout(STOP_DEADLINE, finished).await;
        PluginStatus::withdraw();
    }
}

/// Two plugins would set the same fields, and containerd would then fail each create.
async fn take_lock() -> Result<PluginLock> {
    // `doctor` and `drift` hold the lock for a moment, to see whether anyone else does.
    for _ in 0..20 {
        if let Some(lock) =
            PluginLock::take().context("cannot write under /run/cgward; run as root")?
        {
            return Ok(lock);
        }
        sleep(Duration::from_millis(50)).await;
    }
    bail!("another agent on this node runs with --nri; stop one of the two")
}

fn spawn<F: Future<Output = ()>>(
    name: &str,
    work: impl FnOnce() -> F + Send + 'static,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let run = move || {
        // Signals are for the main thread, which defers them during a repair.
        let _ = SigSet::all().thread_block();
        tokio::task::LocalSet::new().block_on(&runtime, work());
    };
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(run)
        .context("cannot start a thread")
        .map(drop)
}

/// Puts what the rules do into the agent's own log, as the shim puts it into containerd's.
struct Log;

impl log::Log for Log {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("cgward") && metadata.target() != cgward_guard::ROUTINE_LOG
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            note(record.args().to_string().trim_start_matches("cgward: "));
        }
    }

    fn flush(&self) {}
}
