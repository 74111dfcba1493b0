//! Whether a limit on containerd's service holds back the shims, which all run in it.

use crate::Node;
use crate::drop_ins::Setting;
use cgward_policy::finding::Status;

use super::findings::*;

/// A stock shim has about a dozen threads and runc needs more for each call, so a node with the
/// usual 110 pods comes near this.
const FEW_TASKS: u64 = 4096;

pub fn check(node: &Node) -> CheckResult {
    require_containerd(node)?;
    let unit = &node.containerd.launch.unit;
    let service = node.containerd_service.as_ref().map_err(of_problem)?;
    let service = service.as_ref().ok_or_else(|| skip(format!("{unit} has no file here")))?;
    // The kubelet itself puts a reservation on the slice; kubelet-cgroups reports that.
    let is_reservation =
        |name: &str| node.named_cgroups.iter().any(|cgroup| cgroup.path.ends_with(name));
    let findings = service.limits.iter().filter(|(name, _)| !is_reservation(name)).filter_map(
        |(name, setting)| {
            let Setting { key, value, origin } = setting;
            let (effect, unlimited) = match key.trim_start_matches("Default") {
                "TasksMax" if value.parse().is_ok_and(|tasks: u64| tasks < FEW_TASKS) => {
                    ("once it is reached, no pod starts or stops", "TasksMax=infinity".to_owned())
                }
                "TasksMax" => return None,
                "CPUQuota" => {
                    ("starts, probes and logs of all pods wait for it", "CPUQuota=".to_owned())
                }
                _ => ("once it is reached, shims stall or are killed", format!("{key}=infinity")),
            };
            let message =
                format!("every shim counts against {key}={value} on {name} ({origin}): {effect}");
            Some(
                finding(Status::Warn, message)
                    .at([origin])
                    .with_remedy(format!("`systemctl set-property {name} {unlimited}`")),
            )
        },
    );
    let ignored = service.ignored.iter().map(|Setting { key, value, origin }| {
        finding(
            Status::Warn,
            format!("{origin}: {key}={value} has no effect: systemd cannot parse it"),
        )
        .at([origin])
        .with_remedy("write a plain amount, with no quotes and no comment after it")
    });
    let killing = service.kills_shims.iter().map(|Setting { value, origin, .. }| {
        let message = format!("{origin}: with KillMode={value}, each stop or restart of {unit} kills every shim, and so ends all pods");
        finding(Status::Warn, message).at([origin]).with_remedy("set KillMode=process, unless that is what you want")
    });
    or_pass(findings.chain(ignored).chain(killing).collect(), format!("no tight limit on {unit}"))
}
