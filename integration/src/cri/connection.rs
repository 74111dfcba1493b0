//! A CRI connection that stays open, for timing and for the fields that crictl cannot send.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cgward_proto::cri::{Cri, HugepageLimit, LinuxContainerResources};
use cgward_proto::grpc::{self, Channel};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

pub struct Connection {
    client: Cri,
    runtime: Runtime,
}

impl Connection {
    pub(super) fn open(socket: &Path) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let channel = runtime.block_on(Channel::connect(socket))?;
        Ok(Self { client: Cri(channel.with_deadline(Duration::from_secs(120))), runtime })
    }

    /// Blocks on `calls`, such as `async |cri| cri.exec_sync(id, &["true"], 0).await`.
    pub fn call<T>(&self, calls: impl AsyncFnOnce(&Cri) -> Result<T, grpc::Error>) -> Result<T> {
        Ok(self.runtime.block_on(calls(&self.client))?)
    }
}

/// The message for resources that are described as crictl reads them.
pub(super) fn resources_message(description: &Value) -> Result<LinuxContainerResources> {
    let number = |value: &Value| value.as_i64().with_context(|| format!("{value} is no number"));
    let text = |value: &Value| {
        value.as_str().map(str::to_owned).with_context(|| format!("{value} is no string"))
    };
    let mut message = LinuxContainerResources::default();
    for (field, value) in description.as_object().context("resources are an object")? {
        match (field.as_str(), value) {
            ("cpu_period", _) => message.cpu_period = number(value)?,
            ("cpu_quota", _) => message.cpu_quota = number(value)?,
            ("cpu_shares", _) => message.cpu_shares = number(value)?,
            ("memory_limit_in_bytes", _) => message.memory_limit_in_bytes = number(value)?,
            ("memory_swap_limit_in_bytes", _) => {
                message.memory_swap_limit_in_bytes = number(value)?
            }
            ("oom_score_adj", _) => message.oom_score_adj = number(value)?,
            ("cpuset_cpus", _) => message.cpuset_cpus = text(value)?,
            ("cpuset_mems", _) => message.cpuset_mems = text(value)?,
            ("unified", Value::Object(files)) => {
                for (file, content) in files {
                    message.unified.insert(file.clone(), text(content)?);
                }
            }
            ("hugepage_limits", Value::Array(limits)) => {
                for limit in limits {
                    message.hugepage_limits.push(HugepageLimit {
                        page_size: text(&limit["page_size"])?,
                        limit: number(&limit["limit"])?.try_into()?,
                        ..Default::default()
                    });
                }
            }
            _ => bail!("CRI has no resource {field} like {value}"),
        }
    }
    Ok(message)
}
