//! Execs: the additional processes of a running container.

use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use containerd_shim_protos::api::{DeleteResponse, ExecProcessRequest, Status};
use containerd_shim_protos::events::task::{TaskExecAdded, TaskExecStarted};
use containerd_shim_protos::topics::{TASK_EXEC_ADDED_EVENT_TOPIC, TASK_EXEC_STARTED_EVENT_TOPIC};
use tokio::sync::watch;

use super::control::signal_child;
use super::process::Process;
use super::{Container, wrong_state};
use crate::deadline::Deadline;
use crate::error::{Code, Error, Result};
use crate::reaper::Child;
use crate::runtime::Launch;
use crate::stdio::{self, Streams};
use crate::sync::lock;

pub struct Exec {
    pub process: Arc<Process>,
    /// The process spec, until the process has started.
    spec: Vec<u8>,
}

/// Counts an exec as live until it is dropped.
pub struct LiveExec(watch::Sender<usize>);

impl LiveExec {
    fn new(live_execs: &watch::Sender<usize>) -> Self {
        live_execs.send_modify(|count| *count += 1);
        Self(live_execs.clone())
    }
}

impl Drop for LiveExec {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Container {
    pub fn add_exec(&self, request: ExecProcessRequest) -> Result<()> {
        let ExecProcessRequest { exec_id, terminal, .. } = request;
        if exec_id.is_empty() {
            return Err(Error::invalid("an exec needs an id"));
        }
        let mut execs = lock(&self.execs);
        let Entry::Vacant(entry) = execs.entry(exec_id.clone()) else {
            return Err(Error::new(Code::ALREADY_EXISTS, format_args!("process {exec_id} exists")));
        };
        let init = self.init.state();
        if !matches!(init.status, Status::CREATED | Status::RUNNING) {
            // Clients match these words.
            return Err(Error::failed(format_args!("cannot exec in a {} state", init.name())));
        }
        let stdio =
            stdio::Request::new(&request.stdin, &request.stdout, &request.stderr, terminal)?;
        let spec = crate::spec::process_with_terminal(&request.spec.value, terminal)?;
        entry.insert(Exec { process: Arc::new(Process::new(stdio)), spec });
        let event = TaskExecAdded { container_id: self.id.clone(), exec_id, ..Default::default() };
        self.shared.events.publish(TASK_EXEC_ADDED_EVENT_TOPIC, &event);
        Ok(())
    }

    pub(super) async fn start_exec(
        self: &Arc<Self>,
        exec_id: &str,
        deadline: Deadline,
    ) -> Result<u32> {
        let process = self.process(exec_id)?;
        let _starting = deadline.timeout("an earlier start", process.lock_start()).await?;
        if process.state().status != Status::CREATED {
            return Err(wrong_state("start", process.state()));
        }
        if self.init.state().is_reaped {
            return Err(Error::precondition(format_args!("container {} has exited", self.id)));
        }
        let live = LiveExec::new(&self.live_execs);
        process.set_failed_to_start(false);
        let spawned = self.spawn_exec(exec_id, &process, deadline).await;
        let (child, streams) = spawned.inspect_err(|_| process.set_failed_to_start(true))?;
        if let Some(exec) = lock(&self.execs).get_mut(exec_id) {
            exec.spec = Vec::new();
        }
        process.attach(child.pid, streams);
        process.set_status(Status::RUNNING);
        // If init exited during this start, its cleanup could not see this process and did not kill
        // it.
        if self.init.state().is_reaped {
            let _ = signal_child(child.pid, libc::SIGKILL as u32);
        }

        let pid = child.pid.cast_unsigned();
        let event = TaskExecStarted {
            container_id: self.id.clone(),
            exec_id: exec_id.into(),
            pid,
            ..TaskExecStarted::default()
        };
        self.shared.events.publish(TASK_EXEC_STARTED_EVENT_TOPIC, &event);
        tokio::spawn(self.clone().monitor_exec(exec_id.into(), process.clone(), child, live));
        Ok(pid)
    }

    async fn spawn_exec(
        &self,
        exec_id: &str,
        process: &Process,
        deadline: Deadline,
    ) -> Result<(Child, Streams)> {
        // The files are named by a number, because an exec's id may not be a valid file name.
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        let name = format!("exec-{number}.json");
        match lock(&self.execs).get(exec_id) {
            Some(exec) => self.bundle.write(&name, &exec.spec)?,
            None => return Err(self.no_such_exec(exec_id)),
        }
        let process_file = self.bundle.file(&name);
        let pid_file = process_file.with_extension("pid");
        let launch = Launch::Exec { process_file: &process_file };
        let spawned = self.spawn(exec_id, process, launch, &pid_file, deadline).await;
        for file in [process_file, pid_file] {
            let _ = std::fs::remove_file(file);
        }
        spawned
    }

    pub(super) async fn kill_exec(
        &self,
        exec_id: &str,
        signal: u32,
        deadline: Deadline,
    ) -> Result<()> {
        let process = self.process(exec_id)?;
        let _starting = deadline.timeout("the process's start", process.lock_start()).await?;
        match process.state() {
            state if state.is_reaped => Err(Error::already_finished()),
            state if state.pid == 0 => Err(Error::precondition("the process has not been started")),
            state => signal_child(state.pid, signal),
        }
    }

    pub async fn delete_exec(&self, exec_id: &str, deadline: Deadline) -> Result<DeleteResponse> {
        let process = self.process(exec_id)?;
        let _starting = deadline.timeout("the process's start", process.lock_start()).await?;
        if process.state().status == Status::RUNNING {
            return Err(wrong_state("delete", process.state()));
        }
        lock(&self.execs).remove(exec_id).ok_or_else(|| self.no_such_exec(exec_id))?;
        Ok(process.finish_deletion(deadline).await)
    }

    /// When the container is deleted, deletes the execs that the client never did.
    pub(super) async fn delete_remaining_execs(&self, deadline: Deadline) {
        let execs = std::mem::take(&mut *lock(&self.execs));
        for exec in execs.into_values() {
            exec.process.finish_deletion(deadline).await;
        }
    }
}
