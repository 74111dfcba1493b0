//! Pods and containers, driven through crictl.
//!
//! crictl runs on the host, against the guest's forwarded socket: emulating its start-up would cost
//! more than most of the calls that it makes. What streams (exec with a terminal, attach) needs the
//! guest's own crictl.

mod cgroup;
mod connection;
mod container;
mod kept_pod;
mod pod;

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub use self::cgroup::Cgroup;
pub use self::connection::Connection;
pub use self::container::{Container, ContainerBuilder, Exit};
pub use self::kept_pod::KeptPod;
pub use self::pod::{Driver, Pod, PodBuilder, Runtime, Shim};
use crate::cache;
use crate::guest::{Forward, Guest};

/// Busybox. Its default command sleeps.
pub const IMAGE: &str = "lab.test/busybox:1";

pub struct Cri {
    crictl: PathBuf,
    directory: TempDir,
    _forward: Forward,
}

impl Cri {
    pub(crate) fn new(guest: &Guest) -> Result<Self> {
        let directory = TempDir::with_prefix("cgward-lab")?;
        std::fs::write(directory.path().join("crictl.yaml"), "timeout: 120\n")?;
        let socket = directory.path().join("cri.sock");
        let forward = guest.forward("/run/containerd/containerd.sock", &socket)?;
        Ok(Self { crictl: cache::CRICTL.build()?.join("crictl"), directory, _forward: forward })
    }

    /// The guest's containerd socket, on the host.
    pub fn socket(&self) -> PathBuf {
        self.directory.path().join("cri.sock")
    }

    pub fn connect(&self) -> Result<Connection> {
        Connection::open(&self.socket())
    }

    /// Runs crictl and returns its output. Failure is an error with the runtime's message.
    pub fn crictl(&self, args: &[&str]) -> Result<String> {
        let endpoint = format!("unix://{}", self.socket().display());
        let output = Command::new(&self.crictl)
            .arg("--config")
            .arg(self.directory.path().join("crictl.yaml"))
            .args(["--runtime-endpoint", &endpoint, "--image-endpoint", &endpoint])
            .args(args)
            .stdin(Stdio::null())
            .output()
            .context("running crictl")?;
        if !output.status.success() {
            let verb = args.first().unwrap_or(&"");
            bail!("crictl {verb}: {}", fatal_message(&String::from_utf8_lossy(&output.stderr)));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').to_owned())
    }

    pub fn crictl_json(&self, args: &[&str]) -> Result<Value> {
        let output = self.crictl(args)?;
        serde_json::from_str(&output).with_context(|| format!("crictl {args:?} printed {output}"))
    }

    fn file_of(&self, description: &Value) -> Result<(NamedTempFile, String)> {
        let mut file = NamedTempFile::with_suffix_in(".json", &self.directory)?;
        file.write_all(description.to_string().as_bytes())?;
        let path = file.path().display().to_string();
        Ok((file, path))
    }
}

/// crictl logs a failure several times, the last of them as a quoted `msg`.
fn fatal_message(log: &str) -> String {
    let quoted = log.rsplit_once("level=fatal msg=").map(|(_, message)| message.trim());
    let message = quoted.and_then(|quoted| serde_json::from_str(quoted).ok());
    message.unwrap_or_else(|| log.trim().to_owned())
}

/// Merges objects key by key; anything else in `patch` replaces what was there.
pub(crate) fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                merge(target.entry(key).or_insert(Value::Null), value);
            }
        }
        (target, patch) => *target = patch,
    }
}
