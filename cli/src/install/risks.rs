//! What will go wrong with an installed handler later: at a reboot, or at an upgrade.

use std::path::Path;

use cgward_node::containerd::CRI_V1;
use cgward_node::layout::Obstacle;
use cgward_node::{Node, Root};

use super::plan::InstallPlan;

pub fn of(node: &Node, root: &Root, plan: &InstallPlan, shim: &Path) -> Vec<Obstacle> {
    let mut risks = (node.layout.install_risks)(root, node, shim);
    let file = &plan.destination.file.path;
    if risks.is_empty() && is_lost_at_boot(root, file) {
        risks.push(Obstacle::new(
            format!(
                "{} is kept only in memory, so the handler is lost at the next boot",
                file.display()
            ),
            "install with the Helm chart, which adds it again after a reboot",
        ));
    }
    if plan.next.containerd.config.as_ref().is_ok_and(|config| config.cri_plugin == CRI_V1) {
        risks.push(Obstacle::new(
            format!("{} is in version 1, whose CRI settings containerd 2.0 to 2.2 ignore", file.display()),
            "before that upgrade, run `cgward uninstall`, rewrite the file in version 2, and install again",
        ));
    }
    risks
}

/// Whether a file is on a tmpfs, or on an overlay that writes to one.
fn is_lost_at_boot(root: &Root, file: &Path) -> bool {
    let table = root.hint("/proc/mounts").or_else(|| root.hint("/etc/fstab")).unwrap_or_default();
    let rows = table
        .lines()
        .filter(|row| !row.starts_with('#'))
        .map(|row| row.split_whitespace().collect());
    let rows: Vec<Vec<&str>> = rows.filter(|row: &Vec<_>| row.len() >= 4).collect();
    let mount_of = |path: &Path| {
        rows.iter().filter(|row| path.starts_with(row[1])).max_by_key(|row| row[1].len())
    };
    let is_in_memory = |path: &Path| mount_of(path).is_some_and(|row| row[2] == "tmpfs");
    let path = root.resolve(file).unwrap_or_else(|_| file.to_owned());
    let upper = mount_of(&path)
        .and_then(|row| row[3].split(',').find_map(|it| it.strip_prefix("upperdir=")));
    is_in_memory(upper.map_or(&path, Path::new))
}
