//! The calls that only read: `State`, `Pids` and `Stats`.

use std::path::Path;
use std::time::Instant;
use std::{fs, io, mem};

use containerd_shim_protos::api::{
    PidsResponse, ProcessInfo, StateResponse, StatsResponse, Status,
};
use containerd_shim_protos::shim::oci::ProcessDetails;

use super::Container;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::events::pack;
use crate::metrics;
use crate::sync::lock;

impl Container {
    pub fn state(&self, exec_id: &str) -> Result<StateResponse> {
        let process = self.process(exec_id)?;
        let state = process.state();
        let status = match self.init.state().status {
            frozen @ (Status::PAUSED | Status::PAUSING) if state.exit.is_none() => frozen,
            _ => state.status,
        };
        Ok(StateResponse {
            id: if exec_id.is_empty() { self.id.clone() } else { exec_id.into() },
            bundle: self.bundle.path().display().to_string(),
            pid: state.pid.cast_unsigned(),
            status: status.into(),
            stdin: process.stdio.stdin.clone(),
            stdout: process.stdio.stdout.clone(),
            stderr: process.stdio.stderr.clone(),
            terminal: process.stdio.terminal,
            exit_status: state.exit_status(),
            exited_at: state.exited_at(),
            ..StateResponse::default()
        })
    }

    /// Init stays in the list after its exit, until the container is deleted. A restarting
    /// containerd would discard a task with an empty list, and lose its exit code.
    pub async fn pids(&self, deadline: Deadline) -> Result<PidsResponse> {
        let mut pids = match self.cgroup_members().filter(|_| self.runtime.is_runc_or_crun()) {
            Some(pids) => pids,
            None => match self.runtime.pids(deadline).await {
                Err(_) if self.init.state().is_reaped => Vec::new(),
                listed => listed?,
            },
        };
        if pids.is_empty() && self.pid() != 0 {
            pids.push(self.pid());
        }
        let execs = lock(&self.execs);
        let describe = |pid: u32| {
            let exec = execs.iter().find(|(_, exec)| {
                let state = exec.process.state();
                state.pid.cast_unsigned() == pid && !state.is_reaped
            });
            let info = exec.map(|(exec_id, _)| {
                let details = ProcessDetails { exec_id: exec_id.clone(), ..Default::default() };
                pack("containerd.runc.v1", &details)
            });
            ProcessInfo { pid, info: info.into(), ..ProcessInfo::default() }
        };
        Ok(PidsResponse {
            processes: pids.into_iter().map(describe).collect(),
            ..Default::default()
        })
    }

    pub fn stats(&self) -> Result<StatsResponse> {
        let kills = self.kills_for_stats();
        let mut statistics = mem::take(&mut *lock(&self.statistics));
        let stats = self.cgroup.get().and_then(|it| metrics::collect(it, &mut statistics, kills));
        if self.init.state().exit.is_none() {
            statistics.end_round(Instant::now());
            *lock(&self.statistics) = statistics;
        }
        let stats = stats
            .ok_or_else(|| Error::not_found(format_args!("container {} has no cgroup", self.id)))?;
        Ok(StatsResponse { stats: Some(stats).into(), ..StatsResponse::default() })
    }

    /// Whether no process is left in a container whose init has exited.
    pub(super) fn is_known_to_be_empty(&self) -> bool {
        self.has_own_pid_namespace || self.cgroup_members().is_some_and(|pids| pids.is_empty())
    }

    /// `None` if the cgroup cannot tell, as when a rootless container has none of its own.
    fn cgroup_members(&self) -> Option<Vec<u32>> {
        let mut pids = Vec::new();
        // This uses the memory hierarchy, because on v1 systemd may have moved a slice's first
        // container out of its `devices` cgroup.
        list_members(&self.cgroup.get()?.dir("memory")?, &mut pids).ok()?;
        Some(pids).filter(|pids| !pids.contains(&std::process::id()))
    }
}

/// Adds the processes of a cgroup and of its descendants. A removed cgroup counts as empty.
fn list_members(cgroup: &Path, pids: &mut Vec<u32>) -> io::Result<()> {
    let mut pending = vec![cgroup.to_owned()];
    while let Some(directory) = pending.pop() {
        let procs = match fs::read_to_string(directory.join("cgroup.procs")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            procs => procs?,
        };
        pids.extend(procs.lines().filter_map(|line| line.parse::<u32>().ok()));
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        pending.extend(children.map(|entry| entry.path()));
    }
    Ok(())
}
