//! Finds the pods and handlers that still need the shim's file. containerd runs that file again to
//! delete each container, from the path that is in the container's bundle.

use std::collections::BTreeSet;
use std::path::Path;

use cgward_host::files::read_limited;
use cgward_node::Node;
use cgward_node::containerd::{Handler, Handlers, OUR_SHIM};
use cgward_node::root::{Root, file_name};
use cgward_policy::finding::{Finding, Status, Subject};
use cgward_policy::spec::{MAX_SPEC_BYTES, Spec};

use super::destination::is_generated;

const ID: &str = "shim-in-use";

/// A warning for each pod and handler that needs the shim. `served` is what containerd has loaded.
pub fn of_shim(node: &Node, root: &Root, served: Option<&Handlers>) -> Vec<Finding> {
    let warning = |message: String| Finding::new(ID, Status::Warn, message);
    let mut findings = Vec::new();
    let bundles = node.containerd.bundles().with_file_name("*").join("*");
    match root.glob(&bundles) {
        Err(problem) => findings.push(warning(problem.to_string()).with_remedy(problem.remedy)),
        Ok(bundles) => {
            let ours = bundles.iter().filter(|bundle| is_ours(root, bundle));
            let pods: BTreeSet<Subject> = ours.map(|bundle| subject(root, bundle)).collect();
            findings.extend(pods.into_iter().map(|pod| {
                let remedy = "delete or recreate it, then run `cgward uninstall` again";
                warning("still runs under the shim".into()).with_subject(pod).with_remedy(remedy)
            }));
        }
    }

    let written = node.containerd.written_handlers().iter();
    let is_source = |h: &&Handler| h.origin.iter().any(|o| !is_generated(node, &o.path));
    let written: Vec<&Handler> = written.filter(|h| h.is_ours()).filter(is_source).collect();
    for handler in &written {
        let place = handler.origin.as_ref().map(ToString::to_string).unwrap_or_default();
        let remedy =
            "`cgward uninstall --restart`; remove by hand a handler that was added by hand";
        let message = format!("handler {:?} ({place}) names the shim", handler.name);
        findings.push(warning(message).with_remedy(remedy));
    }
    let loaded = served.into_iter().flat_map(|served| &served.all).filter(|h| h.is_ours());
    for handler in loaded.filter(|loaded| written.iter().all(|h| h.name != loaded.name)) {
        let message = format!("containerd serves handler {:?} until it restarts", handler.name);
        findings.push(warning(message).with_remedy("`cgward uninstall --restart`"));
    }
    findings
}

/// Whether a bundle is run by our shim. One that cannot be read is assumed to be.
fn is_ours(root: &Root, bundle: &Path) -> bool {
    let names_shim = |path: String| file_name(Path::new(path.trim())) == OUR_SHIM;
    root.exists(bundle.join("cgward.json"))
        || root
            .read_lossy(bundle.join("shim-binary-path"))
            .map_or(true, |p| p.is_some_and(names_shim))
}

/// The pod, or outside Kubernetes the container.
fn subject(root: &Root, bundle: &Path) -> Subject {
    let path = root.resolve(&bundle.join("config.json")).ok();
    let bytes = path.and_then(|path| read_limited(&root.on_host(&path), MAX_SPEC_BYTES).ok());
    match bytes.and_then(|bytes| Spec::parse(&bytes).ok()).map(|spec| spec.subject) {
        Some(subject) if subject.pod.is_some() => Subject { container: None, ..subject },
        _ => Subject {
            namespace: bundle.parent().map(|namespace| file_name(namespace).into_owned()),
            container: Some(file_name(bundle).into_owned()),
            ..Subject::default()
        },
    }
}
