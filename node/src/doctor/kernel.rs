//! Whether CPU, swap and huge page limits can reach the kernel, and whether it enforces them.

use crate::kernel::Feature;
use crate::source::Source;
use crate::{Node, Origin};
use cgward_policy::finding::{Finding, Status};

use super::findings::*;

pub fn features(node: &Node) -> CheckResult {
    let kernel = &node.kernel;
    let lacks = |status, origin: &Origin, feature: &str, effect: &str, remedy: &str| {
        finding(status, format!("the kernel lacks {feature} ({origin}), so {effect}"))
            .at([origin])
            .with_remedy(remedy)
    };
    let mut findings = Vec::new();
    if let Feature::Absent(origin) = &kernel.cfs_bandwidth
        && node.settings().is_none_or(|settings| settings.enforces_cpu_limits())
    {
        let status = if node.kubelet.is_some() { Status::Fail } else { Status::Warn };
        let remedy = "use a kernel built with CONFIG_CFS_BANDWIDTH, or set cpuCFSQuota: false";
        findings.push(lacks(
            status,
            origin,
            "CFS bandwidth control",
            "no container with a CPU limit starts",
            remedy,
        ));
    }
    if let Feature::Absent(origin) = &kernel.swap_accounting
        && kernel.has_swap.unwrap_or(kernel.swap_at_boot.is_some())
    {
        let effect = "a container can exceed its memory limit by swapping";
        findings.push(lacks(
            Status::Warn,
            origin,
            "swap accounting",
            effect,
            "boot with swapaccount=1, or turn swap off",
        ));
    }
    match (&kernel.huge_pages, &kernel.hugetlb) {
        (None, _) => {}
        (Some(_), Feature::Absent(origin)) => {
            let remedy =
                "use a kernel built with CONFIG_CGROUP_HUGETLB, and do not disable it at boot";
            findings.push(lacks(
                Status::Warn,
                origin,
                "the hugetlb controller",
                "any pod can take every huge page",
                remedy,
            ));
        }
        (Some(pages), _) => findings.extend(dropped_by_containerd(node, pages)),
    }
    if findings.is_empty() && kernel.cfs_bandwidth == Feature::Unknown {
        let unsure = if node.live.is_some() { unknown } else { skip };
        return Err(unsure("no cgroup and no file under /boot shows what the kernel has"));
    }
    or_pass(findings, "it can enforce the limits that this node uses")
}

fn dropped_by_containerd(node: &Node, pages: &Origin) -> Option<Finding> {
    require_containerd(node).ok()?;
    let config = node.containerd.config.as_ref().ok().filter(|_| node.kubelet.is_some())?;
    let source: &Source =
        Some(&config.drops_huge_pages).filter(|drops| drops.value).map(|it| &it.source)?;
    let message = format!(
        "huge pages are set aside ({pages}), but disable_hugetlb_controller is true ({source}): \
         containerd drops each container's huge page limits, and only its pod's apply"
    );
    let remedy = format!(
        "set disable_hugetlb_controller = false under [plugins.{:?}], and restart containerd",
        config.cri_plugin
    );
    Some(finding(Status::Warn, message).at(source.origin()).with_remedy(remedy))
}
