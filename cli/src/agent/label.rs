//! The node label, which Node Feature Discovery reads from a file. It expires unless it is renewed.

use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use cgward_host::files::{Persistence, write_atomic};
use cgward_node::Node;
use cgward_node::containerd::{Handlers, OUR_SHIM};
use cgward_node::live::ApiError;
use cgward_node::version::Version;
use cgward_policy::finding::{Finding, Status};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

pub const FEATURES_DIRECTORY: &str = "/etc/kubernetes/node-feature-discovery/features.d";
const FILE: &str = "cgward";
const LABEL: &str = "feature.node.kubernetes.io/cgward";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Handler {
    Works,
    /// It is absent, or would not run a pod, now or after containerd's next start.
    DoesNotWork,
    #[default]
    Unknown,
}

/// Decides whether the handler can run pods. `findings` must be `doctor`'s before `ignore` is
/// applied, because ignoring a fault does not make pods run.
pub async fn judge(node: &Node, findings: &[Finding], name: &str) -> Handler {
    let loaded = match &node.api {
        Some(Ok(api)) => &api.handlers,
        Some(Err(ApiError::NoCri)) => return Handler::DoesNotWork,
        _ => return Handler::Unknown,
    };
    let Some(loaded) = ours(loaded, name) else { return Handler::DoesNotWork };
    let Ok(config) = &node.containerd.config else { return Handler::Unknown };
    let is_fault = |finding: &Finding| {
        let handler = finding.subject.as_ref().and_then(|subject| subject.handler.as_deref());
        finding.id == "handler-served" && finding.status == Status::Fail && handler == Some(name)
    };
    if ours(&config.handlers, name).is_none() || findings.iter().any(is_fault) {
        return Handler::DoesNotWork;
    }
    // A truncated file, or one for another architecture, is still marked executable, so run it.
    match node.programs.get(&loaded.shim()) {
        Some(Some(shim)) if Version::ask(shim, OUR_SHIM).await.is_some() => Handler::Works,
        _ => Handler::DoesNotWork,
    }
}

fn ours<'a>(handlers: &'a Handlers, name: &str) -> Option<&'a cgward_node::containerd::Handler> {
    handlers.get(name).filter(|handler| handler.is_ours())
}

/// In the unknown state the file is left as it is, so that the label does not flap while containerd
/// restarts.
pub fn update(directory: &Path, handler: Handler, expiry: SystemTime) -> Result<()> {
    let path = directory.join(FILE);
    let done = match handler {
        Handler::Unknown => Ok(()),
        Handler::DoesNotWork => std::fs::remove_file(&path),
        Handler::Works => {
            let expiry = OffsetDateTime::from(expiry).replace_nanosecond(0)?.format(&Rfc3339)?;
            let text = format!("# +expiry-time={expiry}\n{LABEL}=true\n");
            write_atomic(&path, text.as_bytes(), 0o644, Persistence::Volatile)
        }
    };
    match done {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        done => done.with_context(|| format!("cannot update {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_working_handler_renews_the_label() {
        let directory = tempfile::tempdir().unwrap();
        let after = |handler, seconds| {
            let expiry = SystemTime::UNIX_EPOCH + Duration::from_secs_f64(seconds);
            update(directory.path(), handler, expiry).unwrap();
            std::fs::read_to_string(directory.path().join(FILE)).ok()
        };
        let label = "# +expiry-time=1970-01-01T00:01:01Z\nfeature.node.kubernetes.io/cgward=true\n";
        assert_eq!(after(Handler::Unknown, 1.0), None);
        assert_eq!(after(Handler::Works, 61.5).unwrap(), label);
        assert_eq!(after(Handler::Unknown, 500.0).unwrap(), label);
        assert_eq!(after(Handler::DoesNotWork, 600.0), None);
        assert_eq!(after(Handler::DoesNotWork, 700.0), None);
    }

    #[test]
    fn a_node_without_feature_discovery_gets_no_directory() {
        let directory = tempfile::tempdir().unwrap();
        let absent = directory.path().join("features.d");
        update(&absent, Handler::Works, SystemTime::now()).unwrap();
        assert!(!absent.exists());
    }
}
