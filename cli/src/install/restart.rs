//! Makes containerd load its files, and reads back what it serves.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use cgward_host::bus::{Bus, Object};
use cgward_host::systemd::{MANAGER, reset_failed, unit_path};
use cgward_node::containerd::Handlers;
use cgward_node::live::{Api, ApiError};
use cgward_node::{Node, Version, daemons};
use cgward_policy::finding::{Finding, Status, Subject};
use tokio::time::{Instant, sleep};

use super::destination::is_generated;
use super::outcome::{Outcome, refusal};
use crate::options::Global;
use cgward_host::manager;

const LOST: &str = "container-lost";
/// containerd reconnects to every shim before its CRI answers.
const SERVE_DEADLINE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(250);

pub struct ContainerdService {
    pub unit: String,
    socket: PathBuf,
    version: Version,
    /// Whether the distribution watches the files, and restarts containerd itself.
    restarts_itself: bool,
    /// The containers that ran before, by id.
    containers: BTreeMap<String, Subject>,
}

impl ContainerdService {
    pub fn of(node: &Node, global: &Global) -> Self {
        let containerd = &node.containerd;
        Self {
            unit: containerd.launch.unit.clone(),
            socket: global.address.clone().unwrap_or_else(|| containerd.socket()),
            version: containerd.version,
            containers: node.api().map(|api| api.containers.clone()).unwrap_or_default(),
            restarts_itself: node.layout.restarts_containerd
                && is_generated(node, &containerd.config_path),
        }
    }

    /// The advice for an operator who did not give `--restart`.
    pub fn remedy(&self) -> String {
        match self.restarts_itself {
            true => "none: the distribution restarts containerd by itself".to_owned(),
            false => format!("repeat this with --restart, or `systemctl restart {}`", self.unit),
        }
    }

    /// Fails if we cannot restart containerd with the files of `next`, or if that would harm a pod.
    pub async fn check(&self, next: &Node) -> Result<()> {
        let unit = &self.unit;
        if let Some(reason) = next.restart_under_pods() {
            return Err(refusal(
                format!("{unit} must not restart: {reason}"),
                "drain the node first",
            ));
        }
        if self.restarts_itself {
            return Ok(());
        }
        let process = next.containerd.launch.process.as_ref();
        if !next.init.is_systemd() || process.is_some_and(|process| process.unit() != Some(unit)) {
            let remedy = "leave out --restart, and restart containerd in your own way";
            return Err(refusal("containerd is not run by a systemd service of its own", remedy));
        }
        let interface = "org.freedesktop.systemd1.Service";
        let service = Object { path: &unit_path(unit), interface, ..MANAGER };
        let mode: String = Bus::to_systemd().await?.property(service, "KillMode").await?;
        if !["process", "none"].contains(&mode.as_str()) && next.may_run_pods(None) {
            let message = format!("{unit} has KillMode={mode}, so a restart would kill every shim");
            return Err(refusal(message, "set KillMode=process in the unit, or drain the node"));
        }
        Ok(())
    }

    /// Restarts containerd, waits until it serves the wanted handlers, and names each container that
    /// no longer runs.
    pub async fn restart(
        &self,
        is_wanted: impl Fn(&Handlers) -> bool,
        outcome: &mut Outcome,
    ) -> Result<Api> {
        let api = self.restart_and_wait(is_wanted).await?;
        outcome.findings.retain(|finding| finding.id != LOST);
        for (id, subject) in
            self.containers.iter().filter(|(id, _)| !api.containers.contains_key(*id))
        {
            let message = format!("ran before {} restarted, and no longer does", self.unit);
            let lost = Finding::new(LOST, Status::Warn, message).with_subject(subject.clone());
            outcome.findings.push(
                lost.with_remedy(format!("unless it was due to end, see `crictl inspect {id}`")),
            );
        }
        Ok(api)
    }

    async fn restart_and_wait(&self, is_wanted: impl Fn(&Handlers) -> bool) -> Result<Api> {
        if !self.restarts_itself {
            // After a few failed starts systemd refuses the next, which may be the rollback.
            let _ = reset_failed(&self.unit).await;
            manager::restart(&self.unit).await?;
        }
        let give_up = Instant::now() + SERVE_DEADLINE;
        loop {
            let (error, is_final) = match self.ask().await {
                Ok(api) if is_wanted(&api.handlers) => return Ok(api),
                Ok(_) => (anyhow!("containerd serves other handlers than its files hold"), true),
                Err(error @ ApiError::NoCri) => (error.into(), true),
                Err(error) => (error.into(), false),
            };
            if (is_final && !self.restarts_itself) || Instant::now() > give_up {
                bail!("{error}; see `journalctl -u {}`", self.unit);
            }
            sleep(POLL).await;
        }
    }

    async fn ask(&self) -> Result<Api, ApiError> {
        let channel = daemons::connect(&self.socket).await;
        Api::ask(&channel.map_err(|e| ApiError::Unreachable(e.to_string()))?, self.version).await
    }

    /// Restarts containerd after its files were rolled back. Returns the error that reports both
    /// events.
    pub async fn recover(&self, failure: &anyhow::Error, outcome: &mut Outcome) -> anyhow::Error {
        let message = format!("{failure:#}. The files were rolled back");
        match self.restart(|_| true, outcome).await {
            Ok(_) => refusal(
                message + ", and containerd is up again",
                "fix the cause, and run this again",
            ),
            Err(error) => refusal(
                format!("{message}, but containerd is still DOWN: {error:#}"),
                "the cause is not this change; fix it, and start containerd",
            ),
        }
    }
}

/// Whether the running containerd and the files agree on this handler, and on whether it is the
/// default.
pub fn agree(served: &Handlers, written: &Handlers, name: &str) -> bool {
    let [ours, theirs] = [served, written].map(|all| all.get(name).map(|one| one.behaviour()));
    ours == theirs && (served.default == name) == (written.default == name)
}
