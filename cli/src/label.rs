//! The node label, which Node Feature Discovery reads from a file.
//!
//! A restarted kubelet fails each running pod whose RuntimeClass selects a label that the node has
//! lost. So the label never expires, and is removed only once no pod names the handler.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use cgward_host::files::{Persistence, write_atomic};
use cgward_node::Node;
use cgward_node::containerd::{Handlers, OUR_SHIM};
use cgward_node::live::ApiError;
use cgward_node::version::Version;
use cgward_policy::finding::{Finding, Status};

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

/// Whether it is known that no pod here names the handler.
pub fn is_unused(node: &Node, name: &str) -> bool {
    node.api().is_some_and(|api| !api.pods_naming.contains_key(name))
}

pub fn update(directory: &Path, name: &str, handler: Handler, is_unused: bool) -> Result<()> {
    let (path, text) = (directory.join(FILE), text(name));
    let present = std::fs::read(&path).ok();
    let done = if handler == Handler::DoesNotWork && is_unused {
        std::fs::remove_file(&path)
    } else if present.map_or(handler == Handler::Works, |present| present != text.as_bytes()) {
        // This also replaces a file that has an expiry time.
        write_atomic(&path, text.as_bytes(), 0o644, Persistence::Synced)
    } else {
        Ok(())
    };
    match done {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        done => done.with_context(|| format!("cannot update {}", path.display())),
    }
}

/// Removes the label if it stands for one of these handlers, since no agent may be left to do so.
pub fn withdraw(names: &[&str]) -> Result<()> {
    let directory = Path::new(FEATURES_DIRECTORY);
    let present = std::fs::read_to_string(directory.join(FILE)).unwrap_or_default();
    let labelled = names.iter().find(|name| present == text(name));
    labelled.map_or(Ok(()), |name| update(directory, name, Handler::DoesNotWork, true))
}

fn text(name: &str) -> String {
    format!("# For handler {name:?}.\n{LABEL}=true\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const LABELLED: &str = "# For handler \"a\".\nfeature.node.kubernetes.io/cgward=true\n";

    fn after(directory: &Path, handler: Handler, is_unused: bool) -> Option<String> {
        update(directory, "a", handler, is_unused).unwrap();
        std::fs::read_to_string(directory.join(FILE)).ok()
    }

    #[test]
    fn the_label_comes_with_a_working_handler_and_goes_only_with_its_last_pod() {
        let directory = tempfile::tempdir().unwrap();
        for (handler, is_unused, expected) in [
            (Handler::Unknown, true, None),
            (Handler::DoesNotWork, false, None),
            (Handler::Works, true, Some(LABELLED)),
            (Handler::Unknown, true, Some(LABELLED)),
            (Handler::DoesNotWork, false, Some(LABELLED)),
            (Handler::DoesNotWork, true, None),
            (Handler::DoesNotWork, true, None),
        ] {
            assert_eq!(after(directory.path(), handler, is_unused).as_deref(), expected);
        }
    }

    #[test]
    fn a_node_without_feature_discovery_gets_no_directory() {
        let directory = tempfile::tempdir().unwrap();
        let absent = directory.path().join("features.d");
        assert_eq!(after(&absent, Handler::Works, true), None);
        assert!(!absent.exists());
    }
}
