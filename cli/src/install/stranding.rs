//! What a removal would leave unable to start a container: a pod whose handler goes, or a node whose
//! containerd requires the NRI plugin.

use std::fmt::Display;

use cgward_node::Node;
use cgward_node::live::Api;
use cgward_policy::finding::{Finding, Status};

use cgward_node::doctor::findings::{count, first_few};
use cgward_node::doctor::required_plugin;

const PODS: &str = "pods-stranded";
const PLUGIN: &str = "nri-required";

/// A failure for each handler that goes although pods name it. A pod that names none is safe,
/// because containerd gives each of its new containers the default of that moment.
pub fn of_pods(api: &Api, goes: impl Fn(&str) -> bool) -> Vec<Finding> {
    let stranded = api.pods_naming.iter().filter(|(name, _)| goes(name));
    stranded.map(|(name, pods)| of_handler(name, pods)).collect()
}

pub fn of_handler(name: &str, pods: &[impl Display]) -> Finding {
    let (number, names) = (count(pods.len(), "pod"), first_few(pods));
    let message = format!("without handler {name:?}, {number} can start no new container: {names}");
    Finding::new(PODS, Status::Fail, message).with_remedy("recreate them without the RuntimeClass")
}

/// The same before a removal, when containerd may not answer.
pub fn of_node(node: &Node, goes: impl Fn(&str) -> bool, removes_any: bool) -> Vec<Finding> {
    match &node.api {
        Some(Ok(api)) => of_pods(api, goes),
        Some(Err(error)) if removes_any && node.our_bundles > 0 => {
            let containers = count(node.our_bundles, "container");
            let message = format!("{containers} of the shim may need the handler: {error}");
            vec![Finding::new(PODS, Status::Fail, message).with_remedy("start containerd")]
        }
        _ => Vec::new(),
    }
}

pub fn of_plugin(node: &Node) -> Option<Finding> {
    let consequence = "so without the agent ordinary pods can start no container";
    let failure = required_plugin::failure(node, &node.plugin_requirement()?, consequence, "");
    Some(Finding { id: PLUGIN.to_owned(), ..failure })
}
