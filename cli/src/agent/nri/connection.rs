//! Connects to containerd whenever that is safe, and says why while it is not connected.

use std::fs;
use std::future::pending;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cgward_node::daemons::Daemons;
use cgward_node::{Hints, Node, Root};
use cgward_proto::cri::Cri;
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::clearance::{self, Clearance};
use super::link::Link;
use super::responder::{Progress, Responder};
use super::waiting::{Reason, Waiting};

const SOCKET_POLL: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// After a connection that has lasted this long, the pauses begin anew.
const LASTING: Duration = Duration::from_secs(300);
const SLOW_TO_SYNCHRONIZE: Duration = Duration::from_secs(2);
const LEFT_OUT_POLL: Duration = Duration::from_secs(10);
/// A create that containerd had begun before it synchronized the plugin has ended by then.
const CREATE_TIME: Duration = Duration::from_secs(5);

impl Link {
    /// `address` is that of containerd's own API, if the user has given it.
    pub async fn keep(self, address: Option<PathBuf>) {
        let (path, mut backoff) = (&self.args.nri_socket, Backoff::default());
        self.report(Some(Waiting::starting()));
        loop {
            let made = match made(path) {
                Ok(made) => made,
                Err(error) => {
                    self.report(Some(Waiting::no_socket(path, error)));
                    sleep(SOCKET_POLL).await;
                    continue;
                }
            };
            let pause = backoff.next(made);
            let cleared = async {
                sleep(pause).await;
                self.clearance(address.clone()).await
            };
            let clearance = tokio::select! {
                clearance = cleared => clearance,
                () = replaced(path, made) => continue,
            };
            let began = Instant::now();
            self.report(Some(self.connect(clearance).await));
            if began.elapsed() >= LASTING {
                backoff = Backoff::default();
            }
        }
    }

    /// A containerd that requires the plugin creates no container without it, so that waiting for
    /// its stops would hold up the node for longer than connecting does.
    async fn clearance(&self, address: Option<PathBuf>) -> Clearance {
        let (api, held_back) =
            (address.clone().unwrap_or_else(|| Daemons::find(None).socket), Notify::new());
        let report = |waiting: Waiting| {
            if matches!(waiting.reason, Reason::StopUnderWay | Reason::NoLog) {
                held_back.notify_one();
            }
            self.report(Some(waiting));
        };
        let is_required = async {
            held_back.notified().await;
            let node = Node::observe(&Root::live(), &Hints { address, ..Hints::default() }).await;
            node.plugin_requirement().is_some()
        };
        tokio::select! {
            clearance = clearance::wait(&api, !self.args.nri_no_wait, &report) => clearance,
            true = Box::pin(is_required) => clearance::wait(&api, false, &report).await,
        }
    }

    /// Returns when the connection has ended.
    async fn connect(&self, Clearance { cri, log }: Clearance) -> Waiting {
        let path = &self.args.nri_socket;
        let stream = match UnixStream::connect(path).await {
            Ok(stream) => stream,
            Err(error) => return Waiting::no_socket(path, error),
        };
        let progress = Progress::default();
        let mut responder = Responder::new(self, &progress, log);
        tokio::select! {
            Err(error) = cgward_nri::serve(stream, &mut responder) => Waiting::disconnected(error),
            () = self.left_out(&progress, &cri) => {
                Waiting::disconnected("containerd creates containers without consulting the plugin")
            }
        }
    }

    /// Up to 1.7.25, containerd leaves out a plugin that answers `Synchronize` late, but keeps its
    /// socket open. Returns only if that has happened.
    async fn left_out(&self, progress: &Progress, cri: &Cri) {
        sleep(SLOW_TO_SYNCHRONIZE).await;
        if progress.synchronized.get().is_none() {
            self.report(Some(Waiting::unsynchronized()));
        }
        while !progress.is_called.get() {
            sleep(LEFT_OUT_POLL).await;
            let Some(synchronized) = progress.synchronized.get() else { continue };
            let Ok(containers) = cri.list_containers().await else { continue };
            let created = containers.iter().filter_map(|it| u64::try_from(it.created_at).ok());
            let newest = SystemTime::UNIX_EPOCH + Duration::from_nanos(created.max().unwrap_or(0));
            // One from the future only shows that the clock has been set back.
            let was_missed = (synchronized + CREATE_TIME..SystemTime::now()).contains(&newest);
            if was_missed && !progress.is_called.get() {
                return;
            }
        }
        pending().await
    }
}

/// containerd makes the socket anew each time that it starts.
fn made(socket: &Path) -> io::Result<SystemTime> {
    fs::metadata(socket)?.modified()
}

async fn replaced(socket: &Path, before: SystemTime) {
    while made(socket).is_ok_and(|now| now == before) {
        sleep(SOCKET_POLL).await;
    }
}

/// Each connection makes containerd list all its containers, under a lock that every pod needs.
#[derive(Default)]
struct Backoff {
    socket_made: Option<SystemTime>,
    pause: Duration,
}

impl Backoff {
    /// The pause before the next connection. There is none before the first to each containerd.
    fn next(&mut self, socket_made: SystemTime) -> Duration {
        let is_same = self.socket_made.replace(socket_made) == Some(socket_made);
        self.pause = if is_same {
            (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE)
        } else {
            Duration::ZERO
        };
        self.pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_until_containerd_is_restarted() {
        let (mut backoff, made) = (Backoff::default(), SystemTime::UNIX_EPOCH);
        let pauses = [made; 11].map(|made| backoff.next(made).as_secs_f32());
        assert_eq!(pauses, [0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 120.0, 120.0]);
        assert_eq!(backoff.next(made + SOCKET_POLL), Duration::ZERO);
    }
}
