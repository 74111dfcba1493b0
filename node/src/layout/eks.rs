//! Amazon EKS. nodeadm generates the daemons' files from the node's NodeConfig.

use std::path::{Path, PathBuf};

use super::kubeadm::PLAIN;
use super::{Distribution, Extension, Layout, Obstacle, Request, Syntax};
use crate::containerd::{CRI_V2, CRI_V3};
use crate::drop_ins::{Section, units_matching};
use crate::root::{Root, file_name};

pub(super) static EKS: Distribution = Distribution {
    name: "EKS",
    markers: &["/etc/eks", "/etc/kubernetes/kubelet/config.json"],
    adapt,
    ..PLAIN
};

const DROP_INS: &str = "/etc/eks/nodeadm.d";
/// The NodeConfig that nodeadm merged at boot, the user data included.
const MERGED: &str = "/run/eks/nodeadm/config.json";
const CONTAINERD_SOURCE: &str = "spec.containerd.config in the node's NodeConfig";
const NODE_CONFIG: Syntax = Syntax::InYaml {
    head: "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  containerd:\n    config: |\n",
    indent: "      ",
};

fn adapt(_: &Root, layout: &mut Layout) {
    let directory = Path::new("/etc/kubernetes/kubelet");
    layout.kubelet.configs =
        vec![directory.join("config.json"), directory.join("kubelet-config.json")];
    layout.kubelet.config_dir = Some(directory.join("config.json.d"));
    layout.kubelet.flag_files = &["/etc/eks/kubelet/environment"];
    layout.generated = vec![
        ("/etc/containerd/config.toml", CONTAINERD_SOURCE),
        ("/etc/kubernetes/kubelet/*", "spec.kubelet.config in the node's NodeConfig"),
        ("/etc/eks/kubelet/environment", "spec.kubelet.flags in the node's NodeConfig"),
    ];
    layout.extension = extension;
}

fn extension(root: &Root, request: &Request<'_>) -> Result<Extension, Obstacle> {
    if !reads_drop_ins(root) {
        let file = request.node.containerd.config_path.display();
        return Err(Obstacle::new(
            format!("EKS overwrites {file}, and nothing shows that this node reads {DROP_INS}"),
            format!(
                "in the user data, add a copy of the runc handler to {CONTAINERD_SOURCE}, with \
                 runtime_path set to the shim; or use an AMI of v20251023 or later"
            ),
        ));
    }
    let path = PathBuf::from(format!("{DROP_INS}/{}.yaml", request.stem));
    Ok(Extension {
        plugin: Some(operators_plugin(root)),
        is_read_at_boot: true,
        ..Extension::new(path, NODE_CONFIG, "")
    })
}

/// Older images and Hybrid Nodes have no such directory, or have no service that names it.
fn reads_drop_ins(root: &Root) -> bool {
    let names_it = |unit: &String| {
        let service = Section::of_unit(root, unit, "Service").unwrap_or_default();
        service.list("ExecStart").iter().any(|start| start.value.contains(DROP_INS))
    };
    let units = units_matching(root, "nodeadm*.service");
    let is_set_up_by_script =
        root.exists("/etc/eks/bootstrap.sh") && !root.exists("/usr/bin/nodeadm");
    !is_set_up_by_script
        && if units.is_empty() { root.is_dir(DROP_INS) } else { units.iter().any(names_it) }
}

/// nodeadm migrates version 2 settings only while no NodeConfig has version 3's plugin name. So we
/// use that name only where the operator does, and else the one that can displace nothing.
fn operators_plugin(root: &Root) -> &'static str {
    let mut files = root.list(DROP_INS).unwrap_or_default();
    files.retain(|path| !file_name(path).starts_with("cgward"));
    let texts: Vec<String> =
        files.iter().filter_map(|path| root.hint(path)).chain(root.hint(MERGED)).collect();
    // The merged file also holds what an earlier install wrote.
    let has_own_table = |text: &String| {
        let mut tables = text.split(CRI_V3).skip(1).filter_map(|rest| rest.split(']').next());
        tables.any(|table| !table.contains("cgward"))
    };
    if texts.iter().any(has_own_table) { CRI_V3 } else { CRI_V2 }
}
