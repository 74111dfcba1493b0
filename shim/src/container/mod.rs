//! A container and the calls on it, one file for each part of its life.

mod checkpoint;
mod control;
mod create;
mod exec;
mod exit;
mod inspect;
mod kills;
mod process;
mod restore;
mod spawn;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cgward_guard::lifecycle::{ContainerGuard, PodGuard};
use cgward_host::cgroup::{Cgroup, Statistics};
use containerd_shim_protos::api::Status;
use tokio::sync::{MutexGuard, watch};

use self::process::Process;
use crate::bundle::Bundle;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::oom;
use crate::runtime::{Checkpoint, Runtime};
use crate::sync::lock;

/// What all containers of a shim have in common.
pub struct Shared {
    pub namespace: String,
    pub socket: PathBuf,
    pub binary: Option<PathBuf>,
    pub events: Events,
    pub guard: PodGuard,
    pub oom: oom::Watcher,
}

pub struct Container {
    id: String,
    bundle: Bundle,
    shared: Arc<Shared>,
    runtime: Runtime,
    guard: ContainerGuard,
    has_own_pid_namespace: bool,
    has_mounts: bool,
    is_from_cri: bool,
    /// If this is set, `Start` restores the container from the checkpoint.
    restore_from: Option<Checkpoint>,

    init: Arc<Process>,
    execs: Mutex<BTreeMap<String, exec::Exec>>,
    /// The number of execs that are starting or running. Init's exit is published once it is zero.
    live_execs: watch::Sender<usize>,
    cgroup: OnceLock<Cgroup>,
    statistics: Mutex<Statistics>,
    oom: OnceLock<oom::Watch>,
    /// The latest signal that a client has had init sent, or zero.
    sent_signal: AtomicU32,
    has_ended_by_oom: AtomicBool,

    /// Makes the calls that change the container run one at a time. Reads, signals and execs do not
    /// wait for it.
    changes: tokio::sync::Mutex<()>,
    is_deleted: AtomicBool,
}

impl Container {
    pub fn pid(&self) -> u32 {
        self.init.state().pid.cast_unsigned()
    }

    /// Its state in a few words, for the log.
    pub fn describe(&self) -> String {
        let (init, execs) = (self.init.state(), lock(&self.execs).len());
        format!("{}, with process {} and {execs} execs", init.name(), init.pid)
    }

    /// Whether containerd has yet to start it or to delete it.
    pub fn awaits_containerd(&self) -> bool {
        let state = self.init.state();
        state.is_reaped || state.status == Status::CREATED
    }

    /// Whether containerd has forgotten it instead. That is never assumed of one that runs.
    pub fn is_forgotten(&self) -> bool {
        self.awaits_containerd() && self.bundle.is_gone()
    }

    /// An empty `exec_id` names init.
    fn process(&self, exec_id: &str) -> Result<Arc<Process>> {
        if exec_id.is_empty() {
            return Ok(self.init.clone());
        }
        let process = lock(&self.execs).get(exec_id).map(|exec| exec.process.clone());
        process.ok_or_else(|| self.no_such_exec(exec_id))
    }

    fn no_such_exec(&self, exec_id: &str) -> Error {
        Error::not_found(format_args!("container {} has no process {exec_id}", self.id))
    }

    /// Waits until the earlier calls that change the container have ended.
    async fn lock_for_change(&self, deadline: Deadline) -> Result<MutexGuard<'_, ()>> {
        let held =
            deadline.timeout("an earlier call on this container", self.changes.lock()).await?;
        if self.is_deleted.load(Ordering::Relaxed) {
            return Err(Error::not_found(format_args!("container {} was deleted", self.id)));
        }
        Ok(held)
    }
}

/// The stock shim returns these errors with the code `Unknown`, and clients expect that.
fn wrong_state(verb: &str, state: process::State) -> Error {
    Error::failed(format_args!("cannot {verb} a {} process", state.name()))
}
