//! Whether the cgroup2 mount still has the options that it got at boot.

use cgward_policy::CgroupVersion;
use cgward_policy::causes::listed;
use cgward_policy::finding::{Finding, Status};
use cgward_policy::mount_options::{
    HUGE_PAGE_ACCOUNTING, MountOptions, NSDELEGATE, RECURSIVE_PROTECTION,
};

use super::findings::*;
use crate::Node;

pub fn check(node: &Node) -> CheckResult {
    let (restorable, others) = lost(node)?;
    let by_hand = others.iter().map(|option| {
        stripped(&[option]).with_remedy(
            "reboot the node when it is drained: with the option back, the huge pages of running \
             pods would count against their memory limits",
        )
    });
    let findings = (!restorable.is_empty()).then(|| stripped(&restorable)).into_iter();
    or_pass(findings.chain(by_hand).collect(), "cgroup2 has the options that it got at boot")
}

/// The options that are gone: those that can be put back under running pods, and the others.
pub fn lost(node: &Node) -> Result<(Vec<&str>, Vec<&str>), Box<Finding>> {
    let live = node.live.as_ref().ok_or_else(|| skip("only a running node shows its mounts"))?;
    if node.cgroup_version() != Some(CgroupVersion::V2) {
        return Err(skip("only cgroup v2 has such options"));
    }
    if live.is_nested {
        return Err(skip("this node is a container, and the options belong to its machine"));
    }
    let options = live.mount_options.as_ref().map_err(unknown)?;
    let lost = match (&node.kernel.cgroup2_in_fstab, node.init.systemd_version()) {
        (Some(listed), _) => options.lacking(listed.split(',')),
        (None, Some(version)) => options.lacking(MountOptions::of_systemd(version)),
        (None, None) => return Err(skip("neither systemd nor /etc/fstab says what they were")),
    };
    let is_safe =
        |option: &&str| *option != HUGE_PAGE_ACCOUNTING || node.kernel.huge_pages.is_none();
    Ok(lost.into_iter().partition(is_safe))
}

pub fn stripped(options: &[&str]) -> Finding {
    let effects = options.iter().filter_map(|&option| match option {
        NSDELEGATE => Some("a container with a writable cgroup can raise its own limits"),
        RECURSIVE_PROTECTION => Some("memory protection does not reach the cgroups below"),
        HUGE_PAGE_ACCOUNTING => Some("huge pages do not count as memory"),
        _ => None,
    });
    let message = format!(
        "cgroup2 has lost {}, as happens when a privileged pod mounts it again{}",
        listed(options.iter().copied().map(str::to_owned)),
        effects.map(|effect| format!("; {effect}")).collect::<String>()
    );
    finding(Status::Warn, message).with_remedy(
        "run `cgward fix cgroup-mount-options`, and give privileged pods the cgward handler or \
         the NRI plugin, which keep the options",
    )
}
