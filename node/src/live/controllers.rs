//! Which controllers the kernel offers to the kubelet, and which of them systemd will keep.

use std::collections::BTreeMap;
use std::path::Path;

use cgward_host::bus::{Bus, BusError};
use cgward_host::cgroup::Mounts;
use cgward_host::manager;
use cgward_policy::CgroupVersion;
use procfs_core::FromRead;
use procfs_core::process::Stat;

use crate::cgroups::{KubepodsTree, MOUNT, ROOT_SLICE};
use crate::kernel::{Arguments, Feature, Kernel, build_option, offers};
use crate::process::{pids, systemd_cgroup};
use crate::root::Root;

pub const NEEDED_V2: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
const NEEDED_V1: [&str; 6] = ["cpu", "cpuacct", "cpuset", "devices", "memory", "pids"];
/// `SCHED_FIFO` and `SCHED_RR`.
const REALTIME_POLICIES: [u32; 2] = [1, 2];

/// Why the kubelet cannot have a controller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MissingCause {
    KernelArgument(String),
    NotInKernel,
    NotMounted,
    BoundToV1,
    OuterNamespace,
    /// The kubelet runs under this `user@` service, to which the controller is not delegated.
    UserService(String),
    /// This cgroup has it, but does not pass it down.
    Ancestor(String),
}

pub fn needed(version: CgroupVersion) -> &'static [&'static str] {
    if version == CgroupVersion::V2 { &NEEDED_V2 } else { &NEEDED_V1 }
}

/// The needed controllers that pods cannot have, each with its cause. `kubelet_cgroup` is the
/// cgroup that the kubelet itself runs in.
pub fn missing_controllers(
    root: &Root,
    mounts: &Mounts,
    tree: &KubepodsTree,
    kubelet_cgroup: &str,
) -> Vec<(&'static str, MissingCause)> {
    let cause = |controller| match mounts.version() {
        CgroupVersion::V2 => missing_cause_v2(root, controller, tree, kubelet_cgroup),
        CgroupVersion::V1 => mounts.cgroup("/").dir(controller).is_none().then(|| {
            let listed = hierarchy_of(root, controller).map(|_| MissingCause::NotMounted);
            disabling_argument(root, controller, &["cgroup_disable", "cgroup_no_v1"])
                .or(listed)
                .unwrap_or(MissingCause::NotInKernel)
        }),
    };
    needed(mounts.version()).iter().filter_map(|&name| Some((name, cause(name)?))).collect()
}

fn missing_cause_v2(
    root: &Root,
    controller: &str,
    tree: &KubepodsTree,
    kubelet: &str,
) -> Option<MissingCause> {
    let lacks = |cgroup: &str| has(root, cgroup, "cgroup.controllers", controller) == Some(false);
    if lacks("") {
        // Only the real root cgroup has no `cgroup.type`, so this tells a cgroup namespace apart.
        let is_nested = is_nested(root);
        return disabling_argument(root, controller, &["cgroup_disable"]).or(Some(
            match hierarchy_of(root, controller) {
                Some(1..) => MissingCause::BoundToV1,
                _ if is_nested => MissingCause::OuterNamespace,
                _ => MissingCause::NotInKernel,
            },
        ));
    }
    let above_kubelet = Path::new(kubelet).ancestors().filter_map(Path::to_str);
    let is_user_service =
        |path: &&str| path.rsplit('/').next().is_some_and(|n| n.starts_with("user@"));
    // The outermost one is systemd's. The user can give any name to the cgroups below it.
    if let Some(service) = above_kubelet.filter(is_user_service).last() {
        let name = service.rsplit('/').next().unwrap_or_default();
        return lacks(service).then(|| MissingCause::UserService(name.to_owned()));
    }
    // The kubelet enables the controllers when it creates a pod, so a tree without pods may lack
    // them.
    let paths = (0..=tree.names.len()).map(|depth| {
        tree.names.iter().take(depth).map(|name| format!("/{name}")).collect::<String>()
    });
    let paths: Vec<String> = paths.collect();
    let (parent, _) = paths.iter().zip(paths.iter().skip(1)).find(|(_, child)| lacks(child))?;
    (tree.running_pods > 0).then(|| MissingCause::Ancestor(format!("{MOUNT}{parent}")))
}

/// Whether a list of controllers in a cgroup v2 directory holds one; `None` without the directory.
pub fn has(root: &Root, cgroup: &str, file: &str, controller: &str) -> Option<bool> {
    let list = root.read_lossy(format!("{MOUNT}{cgroup}/{file}")).ok()??;
    Some(list.split_whitespace().any(|name| name == controller))
}

fn disabling_argument(root: &Root, controller: &str, names: &[&str]) -> Option<MissingCause> {
    let arguments = Arguments::read(root);
    names
        .iter()
        .find_map(|name| arguments.disabling(controller, name))
        .cloned()
        .map(MissingCause::KernelArgument)
}

/// The needed controllers that a node's copied files show to be missing.
pub fn missing_in_files(root: &Root, kernel: &Kernel) -> Vec<(&'static str, MissingCause)> {
    // Raspberry Pi OS turns the memory controller off with an argument that is in no file.
    let is_pi_os = root.exists("/etc/rpi-issue")
        && !root.exists("/proc/cmdline")
        && kernel.pi_arguments.is_some();
    let cause = |controller| match offers(root, controller) {
        Feature::Present => None,
        offered => {
            let is_off_unseen =
                is_pi_os && controller == "memory" && !kernel.arguments.enables(controller);
            let is_absent = offered != Feature::Unknown || is_off_unseen;
            disabling_argument(root, controller, &["cgroup_disable"])
                .or(is_absent.then_some(MissingCause::NotInKernel))
        }
    };
    NEEDED_V2.into_iter().filter_map(|name| Some((name, cause(name)?))).collect()
}

/// The id of the v1 hierarchy that holds the controller, or zero if none does.
fn hierarchy_of(root: &Root, controller: &str) -> Option<u64> {
    let table = root.read_lossy("/proc/cgroups").ok()??;
    cgward_host::cgroup::counter(&table.replace('\t', " "), controller)
}

/// A controller's state above the pods. It is pinned if some unit asks systemd for it, because
/// systemd then keeps it enabled.
#[derive(Clone, Debug, Default)]
pub struct ControllerPin {
    pub is_enabled: bool,
    pub unit: Option<String>,
}

/// Asks systemd about one unit after another, the likeliest first, until each controller is pinned.
/// Scopes do not count: they end with their processes, and none exists when the node boots.
pub async fn pins(
    bus: &Bus,
    root: &Root,
    tree: &KubepodsTree,
    likely: &[&str],
) -> Result<BTreeMap<&'static str, ControllerPin>, BusError> {
    let parent = tree.parent_slice();
    let above: String =
        tree.names.iter().take_while(|_| parent != ROOT_SLICE).map(|n| format!("/{n}")).collect();
    let cgroup = above.rsplit_once('/').map_or("", |(parent, _)| parent);
    let mut pins: BTreeMap<&str, ControllerPin> = NEEDED_V2
        .into_iter()
        .filter(|name| has(root, "", "cgroup.controllers", name) == Some(true))
        .map(|name| {
            let is_enabled = has(root, cgroup, "cgroup.subtree_control", name) == Some(true);
            (name, ControllerPin { is_enabled, unit: None })
        })
        .collect();
    let top = tree.names.last().map_or("", String::as_str);
    let mut units = manager::loaded_units(bus).await?;
    units.retain(|unit| !unit.ends_with(".scope") && (unit == top || !unit.contains("kubepods")));
    units.sort_by_key(|unit| (!likely.contains(&unit.as_str()), unit != top));
    let below_parent = format!("{}-", parent.trim_end_matches(".slice"));
    for unit in units {
        if pins.values().all(|pin| pin.unit.is_some()) {
            break;
        }
        let request = manager::request_of(bus, &unit).await?;
        let is_inside = parent == ROOT_SLICE && !request.slice.is_empty()
            || request.slice == parent
            || request.slice.starts_with(&below_parent);
        for controller in request.controllers.into_iter().filter(|_| is_inside) {
            pins.entry(controller)
                .and_modify(|pin| pin.unit = pin.unit.take().or(Some(unit.clone())));
        }
    }
    Ok(pins)
}

/// Realtime threads outside the root cgroup, where they keep the cpu controller from being enabled.
#[derive(Clone, Debug, Default)]
pub struct Realtime {
    /// Whether the kernel schedules realtime threads by group; `None` if it does not say.
    pub is_grouped: Option<bool>,
    /// Each process that has such a thread: its name, pid and cgroup.
    pub blockers: Vec<(String, i32, String)>,
}

pub fn realtime(root: &Root) -> Realtime {
    let read = |path: &str| root.read_lossy(path).ok().flatten();
    let is_set = |name| build_option(root, name).map(|(is_set, _)| is_set);
    let is_grouped = match Arguments::read(root).value("rt_group_sched") {
        Some(switch) => Some(switch != "0"),
        None => is_set("CONFIG_RT_GROUP_SCHED").map(|is_built| {
            is_built && is_set("CONFIG_RT_GROUP_SCHED_DEFAULT_DISABLED") != Some(true)
        }),
    };
    if is_grouped == Some(false) || has(root, "", "cgroup.subtree_control", "cpu") == Some(true) {
        return Realtime { is_grouped, blockers: Vec::new() };
    }
    let blocker = |pid: i32| {
        let cgroup = systemd_cgroup(&read(&format!("/proc/{pid}/cgroup"))?).to_owned();
        let threads = pids(Path::new(&format!("/proc/{pid}/task"))).filter(|_| cgroup != "/");
        let thread = threads
            .filter_map(|tid| Stat::from_file(format!("/proc/{pid}/task/{tid}/stat")).ok())
            .find(|stat| stat.policy.is_some_and(|policy| REALTIME_POLICIES.contains(&policy)))?;
        Some((thread.comm, pid, cgroup))
    };
    Realtime { is_grouped, blockers: pids(Path::new("/proc")).filter_map(blocker).collect() }
}

/// Only the machine's root cgroup has no type.
pub fn is_nested(root: &Root) -> bool {
    root.exists(Path::new(MOUNT).join("cgroup.type"))
}

#[cfg(test)]
mod tests {
    use cgward_policy::Driver;

    use super::*;

    /// These use staged files, because a real kernel cannot be made to lose a controller in each
    /// way.
    #[test]
    fn each_way_to_lose_a_controller_is_told_apart() {
        let tree = KubepodsTree {
            driver: Driver::Cgroupfs,
            names: vec!["kubepods".into()],
            exists: true,
            running_pods: 1,
        };
        let without = ("/sys/fs/cgroup/cgroup.controllers", "cpu memory pids");
        let with = (without.0, "cpu cpuset memory pids");
        let service = "/user.slice/user-7.slice/user@7.service";
        let delegated = format!("{MOUNT}{service}/cgroup.controllers");
        let argument = "cgroup_disable=hugetlb,cpuset";
        for (files, kubelet, cause) in [
            (
                [without, ("/proc/cmdline", argument)],
                "/",
                MissingCause::KernelArgument(argument.into()),
            ),
            ([without, ("/proc/cgroups", "cpuset\t3\t1\t1")], "/", MissingCause::BoundToV1),
            (
                [without, ("/sys/fs/cgroup/cgroup.type", "domain")],
                "/",
                MissingCause::OuterNamespace,
            ),
            ([without, ("/proc/cmdline", "cgroup_disable=cpu")], "/", MissingCause::NotInKernel),
            (
                [with, (&delegated, without.1)],
                &format!("{service}/app.slice/k.service"),
                MissingCause::UserService("user@7.service".into()),
            ),
            (
                [with, ("/sys/fs/cgroup/kubepods/cgroup.controllers", without.1)],
                "/",
                MissingCause::Ancestor(MOUNT.into()),
            ),
        ] {
            let found = missing_controllers(
                &Root::holding(&files),
                &Mounts::unified(MOUNT),
                &tree,
                kubelet,
            );
            assert_eq!(found, [("cpuset", cause)]);
        }
    }
}
