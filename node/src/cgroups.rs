//! The kubelet's `kubepods` cgroup trees, and the controllers that systemd disables above them.

use std::path::{Path, PathBuf};

use cgward_policy::Driver;

use crate::drop_ins::Section;
use crate::root::{Root, file_name};
use crate::source::{FileProblem, Origin};

pub const MOUNT: &str = "/sys/fs/cgroup";
pub const ROOT_SLICE: &str = "-.slice";

/// The `kubepods` cgroup of one driver, with the pods below it.
#[derive(Clone, Debug)]
pub struct KubepodsTree {
    pub driver: Driver,
    /// The cgroups from the top down to `kubepods`, as directory names.
    pub names: Vec<String>,
    pub exists: bool,
    pub running_pods: usize,
}

impl KubepodsTree {
    pub fn read(root: &Root, driver: Driver, cgroup_root: &str) -> Self {
        let names = names(driver, cgroup_root);
        let mut tree = Self { driver, names, exists: false, running_pods: 0 };
        let is_v2 = root.exists(Path::new(MOUNT).join("cgroup.controllers"));
        let top =
            PathBuf::from(format!("{MOUNT}{}{}", if is_v2 { "" } else { "/pids" }, tree.path()));
        let is_class = |path: &PathBuf| {
            let name = file_name(path);
            ["burstable", "besteffort"].iter().any(|c| name.trim_end_matches(".slice").ends_with(c))
        };
        let (classes, guaranteed): (Vec<_>, Vec<_>) = children(root, &top).partition(is_class);
        let pods = classes.iter().flat_map(|class| children(root, class)).chain(guaranteed);
        tree.exists = root.is_dir(&top);
        tree.running_pods = pods.filter(|pod| is_populated(root, pod)).count();
        tree
    }

    pub fn path(&self) -> String {
        format!("/{}", self.names.join("/"))
    }

    /// The slice that contains the tree. A cgroupfs tree is directly below the root slice.
    pub fn parent_slice(&self) -> &str {
        let parent = self.names.iter().rev().nth(1).filter(|_| self.driver == Driver::Systemd);
        parent.map_or(ROOT_SLICE, String::as_str)
    }

    /// Every slice that is above some pod.
    fn slices(&self) -> Vec<String> {
        let mut slices = vec![ROOT_SLICE.to_owned()];
        if let (Driver::Systemd, Some(top)) = (self.driver, self.names.last()) {
            slices.extend(self.names.iter().cloned());
            let stem = top.trim_end_matches(".slice");
            slices.extend(["burstable", "besteffort"].map(|class| format!("{stem}-{class}.slice")));
        }
        slices
    }
}

fn names(driver: Driver, cgroup_root: &str) -> Vec<String> {
    let parts = cgroup_root.split('/').filter(|part| !part.is_empty()).chain(["kubepods"]);
    if driver == Driver::Cgroupfs {
        return parts.map(str::to_owned).collect();
    }
    let mut stem = String::new();
    let slice = |part: &str| {
        stem = format!("{stem}-{}", part.replace('-', "_")).trim_start_matches('-').to_owned();
        format!("{stem}.slice")
    };
    parts.map(slice).collect()
}

fn children(root: &Root, cgroup: &Path) -> impl Iterator<Item = PathBuf> {
    // Control files have a dot in their names, so most entries need no `stat`.
    let could_be_cgroup = |path: &PathBuf| {
        path.extension().is_none_or(|extension| extension == "slice" || extension == "scope")
    };
    let entries = root.list(cgroup).unwrap_or_default().into_iter();
    entries.filter(could_be_cgroup).filter(|path| root.is_dir(path)).collect::<Vec<_>>().into_iter()
}

fn is_populated(root: &Root, pod: &Path) -> bool {
    let read = |path: PathBuf| root.read_lossy(path).ok().flatten();
    match read(pod.join("cgroup.events")) {
        Some(events) => events.contains("populated 1"),
        None => read(pod.join("pids.current")).is_some_and(|count| count.trim() != "0"),
    }
}

/// One controller in a slice's `DisableControllers`.
#[derive(Clone, Debug)]
pub struct DisabledController {
    pub slice: String,
    pub controller: String,
    pub origin: Origin,
}

pub fn disabled_controllers(
    root: &Root,
    tree: &KubepodsTree,
) -> Result<Vec<DisabledController>, FileProblem> {
    let mut disabled_controllers = Vec::new();
    for slice in tree.slices() {
        for setting in Section::of_unit(root, &slice, "Slice")?.list("DisableControllers") {
            // systemd does not unquote this setting, so a quoted name matches no controller.
            disabled_controllers.extend(setting.value.split_whitespace().map(str::to_owned).map(
                |controller| DisabledController {
                    slice: slice.clone(),
                    controller,
                    origin: setting.origin.clone(),
                },
            ));
        }
    }
    Ok(disabled_controllers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_root_nests_as_the_kubelet_nests_it() {
        assert_eq!(names(Driver::Cgroupfs, "/a-b/"), ["a-b", "kubepods"]);
        assert_eq!(names(Driver::Systemd, "/a-b"), ["a_b.slice", "a_b-kubepods.slice"]);
        assert_eq!(names(Driver::Systemd, ""), ["kubepods.slice"]);
    }
}
