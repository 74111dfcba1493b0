//! Puts what was observed above the containers into words, and says what of it may be repaired.

use super::findings::of_row;
use super::{Drift, DriftId, Wording, compare};
use crate::expected::{Expected, Mismatch};
use crate::finding::{Finding, Status};
use crate::level::Level;
use crate::snapshot::CgroupSnapshot;
use crate::table::Role;
use crate::wanted::Wanted;

pub const CONTROLLERS: &str = "cgroup.controllers";
/// The kubelet takes a pod's cgroup for absent if it lacks one of these that the root has.
const KUBELETS_CONTROLLERS: [&str; 5] = ["cpu", "cpuset", "memory", "hugetlb", "pids"];

/// Takes out of `wanted` what no repair may write.
pub fn findings(
    wanted: &mut Wanted,
    snapshot: &CgroupSnapshot,
    expected: &Expected,
    level: Level,
    wording: Wording,
) -> Vec<Drift> {
    let mismatches = expected.mismatches(snapshot);
    let (mut findings, mut left_alone) = (Vec::new(), Vec::new());
    for row in compare(wanted, snapshot) {
        let is_rounding = row.problem.is_some() && row.asked.is_some() && row.is_harmless;
        // The kubelet rewrites a QoS class every minute, and a repair would race with that.
        let remedy = match level {
            _ if is_rounding => Some("none is needed: it stays within rounding of what was asked"),
            Level::Qos => Some("the kubelet restores it within a minute; find what else writes it"),
            _ => None,
        };
        left_alone.extend(remedy.map(|_| row.file.clone()));
        let is_mismatch = mismatches.iter().any(|it| it.held.name == row.file.name);
        for mut drift in of_row(&row, level, wording)
            .into_iter()
            .filter(|_| row.problem.is_some() || !is_mismatch)
        {
            if let Some(remedy) = remedy.filter(|_| drift.is_repairable) {
                (drift.finding.remedy, drift.is_repairable) = (Some(remedy.to_owned()), false);
            }
            if drift.is_repairable && level != Level::Pod {
                drift.finding.remedy = Some("run `cgward fix --all`".to_owned());
            }
            findings.push(Drift { is_rounding, ..drift });
        }
    }
    findings.extend(mismatches.into_iter().map(|mismatch| of_mismatch(mismatch, level)));
    wanted.limits.retain(|asked| left_alone.iter().all(|file| file.name != asked.name));
    findings
}

fn of_mismatch(Mismatch { held, configured }: Mismatch, level: Level) -> Drift {
    let message = match configured {
        Some(_) => {
            "the kubelet's settings give another value; it was changed, or the node has changed since the kubelet set it"
        }
        None => "the kubelet gave it a limit, and neither the file nor the unit has one now",
    };
    let is_surely_lost =
        held.is_unlimited() && (configured.is_none() || held.role == Role::MemoryLimit);
    let status = if is_surely_lost { Status::Fail } else { Status::Warn };
    let remedy = match level {
        Level::Pod => "recreate the pod; cgward is not sure enough of the value to write it",
        _ => "restart the kubelet, which sets it anew",
    };
    let kernel = held.contents(&held.value).into_iter().next().map(|(_, content)| content);
    Drift {
        asked: configured.map(|value| value.to_string()),
        after_reload: kernel.clone(),
        kernel,
        ..Drift::on(
            &held.name,
            Finding::new(DriftId::LimitLost.name(), status, message).with_remedy(remedy),
        )
    }
}

/// Compares the [`CONTROLLERS`] files of a pod and of the root.
pub fn lacking_controllers(of_root: &str, of_pod: &str) -> Option<Drift> {
    let has = |list: &str, name: &str| list.split_whitespace().any(|it| it == name);
    let needed: Vec<_> =
        KUBELETS_CONTROLLERS.into_iter().filter(|name| has(of_root, name)).collect();
    let lacking: Vec<_> = needed.iter().copied().filter(|name| !has(of_pod, name)).collect();
    let message = format!(
        "the pod's cgroup lacks {}, so the kubelet kills the pod at its next sync",
        lacking.join(" and ")
    );
    let finding = Finding::new(DriftId::ControllerDisabled.name(), Status::Fail, message)
        .with_remedy("`cgward doctor` names what withholds a controller");
    let held = Some(of_pod.trim().to_owned());
    let drift = Drift {
        asked: Some(needed.join(" ")),
        after_reload: held.clone(),
        kernel: held,
        ..Drift::on(CONTROLLERS, finding)
    };
    (!lacking.is_empty()).then_some(drift)
}
