//! Containers of a pod.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::connection::resources_message;
use super::{Cgroup, IMAGE, Pod, merge};
use crate::checks::ensure_refused;
use crate::trial::{Trial, wait_until};

pub struct ContainerBuilder<'p> {
    pod: &'p Pod<'p>,
    config: Value,
}

impl<'p> ContainerBuilder<'p> {
    pub(super) fn new(pod: &'p Pod<'p>) -> Self {
        static CONTAINERS: AtomicU32 = AtomicU32::new(0);
        let namespaces = &pod.config["linux"]["security_context"]["namespace_options"];
        let config = json!({
            "image": {"image": IMAGE},
            "labels": pod.config["labels"],
            "linux": {"resources": {}, "security_context": {"namespace_options": namespaces}},
        });
        Self { pod, config }.name(&format!("app-{}", CONTAINERS.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn name(self, name: &str) -> Self {
        self.with(json!({
            "metadata": {"name": name},
            "labels": {"io.kubernetes.container.name": name},
            "log_path": format!("{name}.log"),
        }))
    }

    pub fn sh(self, script: &str) -> Self {
        self.with(json!({"command": ["sh", "-c", script]}))
    }

    /// A memory limit with no swap, as the kubelet sets it.
    pub fn memory(self, bytes: i64) -> Self {
        self.resources(json!({"memory_limit_in_bytes": bytes, "memory_swap_limit_in_bytes": bytes}))
    }

    pub fn cpu(self, quota: i64, period: i64) -> Self {
        self.resources(json!({"cpu_quota": quota, "cpu_period": period}))
    }

    /// Merges fields of CRI's `LinuxContainerResources`.
    pub fn resources(self, resources: Value) -> Self {
        self.with(json!({"linux": {"resources": resources}}))
    }

    /// Merges `patch` into the `ContainerConfig`.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.config, patch);
        self
    }

    /// The shim first hears of a container when it is started, so that is where refusals show.
    pub fn create(self) -> Result<Container<'p>> {
        let Self { pod, config } = self;
        let cri = &pod.trial.cri;
        let (_file, container_config) = cri.file_of(&config)?;
        let (_file, pod_config) = cri.file_of(&pod.config)?;
        let id = cri.crictl(&["create", "--no-pull", &pod.id, &container_config, &pod_config])?;
        let name = config["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        Ok(Container { trial: pod.trial, pod, id, name, config })
    }

    pub fn run(self) -> Result<Container<'p>> {
        let container = self.create()?;
        container.start()?;
        Ok(container)
    }

    /// `rule` refuses the container, and nothing of it is left. The shim does so when the container
    /// is started, and the plugin may when it is created.
    pub fn ensure_refused(self, rule: &str, details: &[&str]) -> Result<()> {
        let trial = self.pod.trial;
        let created = self.create();
        if created.is_err() && trial.has_plugin {
            return ensure_refused(created, rule, details);
        }
        let container = created?;
        ensure_refused(container.start(), rule, details)?;
        trial.ensure_nothing_left_of(&container.id)
    }
}

pub struct Container<'p> {
    trial: &'p Trial,
    pub pod: &'p Pod<'p>,
    pub id: String,
    pub name: String,
    pub config: Value,
}

impl fmt::Debug for Container<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "container {} ({:.12})", self.name, self.id)
    }
}

#[derive(Debug, PartialEq)]
pub struct Exit {
    pub code: i64,
    /// `Completed`, `Error`, `OOMKilled` or `StartError`.
    pub reason: String,
}

impl<'p> Container<'p> {
    /// One that is known only by its id.
    pub fn of(pod: &'p Pod<'p>, id: &str) -> Self {
        Self { trial: pod.trial, pod, id: id.to_owned(), name: id.to_owned(), config: Value::Null }
    }

    pub fn start(&self) -> Result<()> {
        self.crictl(&["start"])
    }

    /// SIGTERM, then SIGKILL after `grace_seconds`; with 0, only SIGKILL.
    pub fn stop(&self, grace_seconds: u32) -> Result<()> {
        self.crictl(&["stop", "--timeout", &grace_seconds.to_string()])
    }

    pub fn remove(&self) -> Result<()> {
        self.crictl(&["rm", "--force"])
    }

    /// Sends fields of CRI's `LinuxContainerResources`: through crictl if it has flags for them.
    pub fn update(&self, resources: Value) -> Result<()> {
        let mut args = vec!["update".to_owned()];
        for (field, value) in resources.as_object().context("resources are an object")? {
            let flag = match field.as_str() {
                "memory_limit_in_bytes" => "memory".to_owned(),
                "cpu_shares" => "cpu-share".to_owned(),
                "cpu_quota" | "cpu_period" | "cpuset_cpus" | "cpuset_mems" => {
                    field.replace('_', "-")
                }
                _ => {
                    let message = resources_message(&resources)?;
                    let connection = self.trial.cri.connect()?;
                    return connection
                        .call(async |cri| cri.update_container(&self.id, &message).await);
                }
            };
            args.push(format!("--{flag}={}", value.to_string().trim_matches('"')));
        }
        self.crictl(&args.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Runs a script in the container, as a probe does, and returns what it printed.
    pub fn exec(&self, script: &str) -> Result<String> {
        self.trial.cri.crictl(&["exec", "--sync", &self.id, "sh", "-c", script])
    }

    /// The lines logged so far, of both streams.
    pub fn logs(&self) -> Result<String> {
        let text = |value: &'_ Value| value.as_str().unwrap_or_default().to_owned();
        let (directory, file) = (&self.pod.config["log_directory"], &self.config["log_path"]);
        let log = self.trial.read_optional(format!("{}/{}", text(directory), text(file)))?;
        let mut output = String::new();
        for line in log.unwrap_or_default().lines() {
            // TIME STREAM TAG TEXT, where the tag P marks a part of a long line.
            let mut fields = line.splitn(4, ' ').skip(2);
            let end = if fields.next() == Some("P") { "" } else { "\n" };
            output.extend([fields.next().unwrap_or_default(), end]);
        }
        Ok(output)
    }

    pub fn wait_for_log(&self, text: &str) -> Result<()> {
        wait_until(&format!("{self:?} logs {text:?}"), || Ok(self.logs()?.contains(text)))
    }

    pub fn inspect(&self) -> Result<Value> {
        self.trial.cri.crictl_json(&["inspect", &self.id])
    }

    pub fn is_running(&self) -> Result<bool> {
        Ok(self.inspect()?["status"]["state"] == "CONTAINER_RUNNING")
    }

    pub fn wait(&self) -> Result<Exit> {
        let mut status = Value::Null;
        wait_until(&format!("{self:?} exits"), || {
            status = self.inspect()?["status"].take();
            Ok(status["state"] == "CONTAINER_EXITED")
        })?;
        let reason = status["reason"].as_str().unwrap_or_default().to_owned();
        Ok(Exit { code: status["exitCode"].as_i64().context("no exit code")?, reason })
    }

    pub fn pid(&self) -> Result<u32> {
        let pid = self.inspect()?["info"]["pid"].as_u64().unwrap_or(0);
        ensure!(pid != 0, "{self:?} has no process");
        Ok(pid.try_into()?)
    }

    /// The cgroup that the container's first process is in now.
    pub fn cgroup(&self) -> Result<Cgroup<'p>> {
        Cgroup::of_process(self.trial, self.pid()?)
    }

    /// The container's unit under the systemd driver.
    pub fn scope(&self) -> String {
        format!("cri-containerd-{}.scope", self.id)
    }

    pub fn unit_property(&self, name: &str) -> Result<String> {
        self.trial.sh(format!("exec systemctl show --value --property {name} {}", self.scope()))
    }

    /// What `cgward events` has on this container.
    pub fn events(&self) -> Result<Vec<Value>> {
        Ok(self.trial.cgward(&format!("events --container {}", self.id))?.findings().to_vec())
    }

    pub fn ensure_event(&self, rule: &str, action: &str) -> Result<()> {
        let events = self.events()?;
        let recorded = events.iter().any(|event| event["id"] == rule && event["action"] == action);
        ensure!(recorded, "no {rule} event that says {action} among {}", json!(events));
        Ok(())
    }

    fn crictl(&self, args: &[&str]) -> Result<()> {
        self.trial.cri.crictl(&[args, &[&self.id]].concat()).map(drop)
    }
}
