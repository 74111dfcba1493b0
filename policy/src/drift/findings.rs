//! Puts what was observed of a container, or of one file of any cgroup, into words.

use crate::CgroupVersion::V2;
use crate::devices::list;
use crate::drift::{DriftId, Problem, Row, compare};
use crate::finding::{Finding, Status};
use crate::level::Level;
use crate::limit::{self, Limit};
use crate::reconcile::DEVICES;
use crate::snapshot::{AfterReload, CgroupSnapshot};
use crate::table::{self, File, Resource, Role, TASKS_PROPERTY};
use crate::value::Value;
use serde::Serialize;

use super::node_wide::{self, Swap};
use crate::wanted::Wanted;

const FIX: &str = "run `cgward fix --container POD|ID`, or `cgward fix --all`";

/// Whether a container's process is in the cgroup that its spec names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Membership {
    #[default]
    AsAsked,
    /// Its process is not in the cgroup that its spec names.
    Outside { expected: String, found: String },
    /// Its spec names no cgroup, and its process is in one that may be shared.
    Unproven { found: String },
    /// It runs inside the sandbox of this runtime.
    Sandboxed(String),
}

/// An ancestor that allows less than an asked limit, or grants less than an asked protection.
#[derive(Clone, Debug)]
pub struct TighterAncestor {
    pub asked: Limit,
    pub path: String,
    pub allows: Value,
}

impl TighterAncestor {
    /// Of the cgroup at `path`.
    pub fn finding(&self, path: &str, snapshot: &CgroupSnapshot) -> Drift {
        let Self { asked, path: above, allows } = self;
        let (message, remedy) = match asked.is_upper_limit() {
            true => (
                format!("the ancestor {above} allows only {allows}"),
                "raise that ancestor's limit, or lower the container's",
            ),
            false => (
                format!(
                    "the ancestor {above} protects only {allows}, so this is void beyond that when the node is short of memory"
                ),
                "protect as much in every ancestor; for pods, the kubelet's memoryReservationPolicy: TieredReservation does",
            ),
        };
        let finding = Finding::new(DriftId::AncestorTighter.name(), Status::Warn, message);
        let (level, bound_by) = (Some(Level::of(above, path)), Some(above.clone()));
        let own = limit::find(&snapshot.kernel, &asked.name).map(|held| held.value.to_string());
        Drift {
            asked: Some(asked.value.to_string()),
            kernel: own.clone(),
            after_reload: own,
            ..Drift::on(&asked.name, Finding { level, bound_by, ..finding.with_remedy(remedy) })
        }
    }
}

/// What decides which rows become findings, and how grave those are.
#[derive(Clone, Copy, Debug)]
pub struct Wording {
    pub swap: Swap,
    /// Whether a file that holds what it should gets a finding too.
    pub shows_held: bool,
}

/// A value is null where there is none: not asked, no unit, or no such file.
#[derive(Clone, Debug, Serialize)]
pub struct Drift {
    #[serde(flatten)]
    pub finding: Finding,
    /// Empty for a cgroup above the containers.
    pub container_id: String,
    pub resource: Option<String>,
    pub asked: Option<String>,
    pub unit: Option<String>,
    pub kernel: Option<String>,
    pub after_reload: Option<String>,
    /// It is true of the node's containers in general, and is no fault of this one.
    #[serde(rename = "node_wide")]
    pub is_node_wide: bool,
    /// Whether `cgward fix` can repair it.
    #[serde(skip)]
    pub is_repairable: bool,
    /// A pod's quota differs from its unit's only as the kubelet rounds it.
    #[serde(skip)]
    pub is_rounding: bool,
    /// It is only that systemd resets, or has reset, a file for which runtimes set no property.
    #[serde(skip)]
    pub is_reset: bool,
}

impl Drift {
    fn new(finding: Finding) -> Self {
        Self {
            finding,
            container_id: String::new(),
            resource: None,
            asked: None,
            unit: None,
            kernel: None,
            after_reload: None,
            is_node_wide: false,
            is_repairable: false,
            is_rounding: false,
            is_reset: false,
        }
    }

    pub fn unknown(message: String) -> Self {
        Self::new(Finding::new(DriftId::Unknown.name(), Status::Unknown, message))
    }

    pub fn on(resource: &str, finding: Finding) -> Self {
        Self { resource: Some(resource.to_owned()), ..Self::new(finding) }
    }

    /// A container's id, or else the cgroup's path.
    pub fn target(&self) -> &str {
        match (self.container_id.as_str(), &self.finding.cgroup) {
            ("", Some(path)) => path,
            (id, _) => id,
        }
    }

    /// Any finding but the warnings that healthy nodes have many of.
    pub fn is_alarm(&self) -> bool {
        let predictions = [DriftId::ReloadChanges, DriftId::UnitCannotHold];
        match self.finding.status {
            Status::Warn => {
                !self.is_node_wide && predictions.iter().all(|id| id.name() != self.finding.id)
            }
            status => status > Status::Warn,
        }
    }

    /// Whether a workload runs without a limit that it asked for, at this moment. `memory.oom.group`
    /// limits nothing, and every container of the stock shim loses it to a reload.
    pub fn is_unenforced(&self) -> bool {
        let is_oom_group = |(file, resource): (&File, &Resource)| {
            resource.role == Role::OomGroup && self.resource.as_deref() == Some(file.name)
        };
        self.is_lost()
            && self.finding.status == Status::Fail
            && !self.is_rounding
            && !table::files(V2).any(is_oom_group)
    }

    /// Whether a limit is not, or may not be, in effect.
    pub fn is_lost(&self) -> bool {
        [DriftId::LimitLost, DriftId::OutsidePod].iter().any(|id| id.name() == self.finding.id)
    }

    pub fn is_unknown(&self) -> bool {
        self.finding.id == DriftId::Unknown.name()
    }

    pub fn needs_repair(&self) -> bool {
        self.is_repairable && self.finding.status > Status::Pass
    }

    pub fn of_membership(membership: &Membership) -> Option<Self> {
        Some(match membership {
            Membership::AsAsked => return None,
            Membership::Outside { expected, found } => {
                let message = "it runs outside the cgroup that its spec names, so its pod's limits may not apply";
                let remedy = "give the handler the kubelet's cgroup driver, or use the cgward handler, \
                or stop whatever moves the process; then recreate the pod";
                let finding = Finding::new(DriftId::OutsidePod.name(), Status::Fail, message);
                Drift {
                    asked: Some(expected.clone()),
                    kernel: Some(found.clone()),
                    after_reload: Some(found.clone()),
                    ..Drift::on("cgroup", finding.with_remedy(remedy))
                }
            }
            Membership::Unproven { found } => Drift::unknown(format!(
                "its spec names no cgroup of its own, and others may share {found}, so its limits are not checked"
            )),
            Membership::Sandboxed(runtime) => {
                let message = format!(
                    "it runs in a sandbox of {runtime}, and has no cgroup of its own to check"
                );
                Drift::on(
                    "cgroup",
                    Finding::new(DriftId::SandboxedRuntime.name(), Status::Skip, message),
                )
            }
        })
    }

    /// The findings on the files and devices of the container whose cgroup is at `path`.
    pub fn of_container(
        path: &str,
        wanted: &Wanted,
        snapshot: &CgroupSnapshot,
        tighter_ancestors: &[TighterAncestor],
        wording: Wording,
    ) -> Vec<Self> {
        let tighter = tighter_ancestors.iter().map(|tighter| tighter.finding(path, snapshot));
        let devices = (!snapshot.devices_at_risk.is_empty()).then(|| {
            let message = "the next reload revokes these devices, which the unit does not list";
            let finding = Finding::new(DriftId::DeviceRevoked.name(), Status::Fail, message);
            Drift {
                kernel: Some(list(&snapshot.devices_at_risk)),
                is_repairable: true,
                ..Drift::on(DEVICES, finding.with_remedy(FIX))
            }
        });
        // Without systemd's default, nothing is known of a limit on tasks that nobody has asked for.
        let is_known = |row: &&Row<'_>| {
            row.file.file.property_name() != Some(TASKS_PROPERTY)
                || row.asked.is_some()
                || row.after_reload != AfterReload::Unknown
                || snapshot.default_tasks_max.is_some()
        };
        let rows = compare(wanted, snapshot);
        let rows =
            rows.iter().filter(is_known).flat_map(|row| of_row(row, Level::Container, wording));
        rows.chain(tighter).chain(devices).collect()
    }
}

/// One finding for each file: a CPU pair on v1 is two, and only one of them may be at fault.
pub(super) fn of_row(row: &Row<'_>, level: Level, wording: Wording) -> Vec<Drift> {
    let Wording { swap, shows_held } = wording;
    if row.problem.is_none() && !shows_held {
        return Vec::new();
    }
    let node_wide = node_wide::finding(row, swap).filter(|_| level == Level::Container);
    let is_node_wide = node_wide.is_some();
    let finding = node_wide.unwrap_or_else(|| finding(row, level, swap));
    let after = if let AfterReload::Holds(value) = &row.after_reload { Some(value) } else { None };
    let names = row.file.contents(&row.file.value);
    let drifts = names.iter().enumerate().map(|(part, (name, _))| {
        let text = |value: Option<&Value>| Some(row.file.contents(value?).into_iter().nth(part)?.1);
        Drift {
            asked: text(row.asked.map(|asked| &asked.value)),
            unit: text(row.unit.as_ref()),
            kernel: text(row.kernel),
            after_reload: if row.after_reload == AfterReload::Unknown {
                Some("unknown".to_owned())
            } else {
                text(after)
            },
            is_repairable: is_repairable(row),
            is_node_wide,
            is_reset: is_reset(row),
            ..Drift::on(name, finding.clone())
        }
    });
    let agrees = |drift: &Drift| {
        let lost = row.problem.as_ref().is_some_and(|problem| problem.id() == DriftId::LimitLost);
        drift.kernel == drift.after_reload
            && (drift.unit.is_none() || drift.unit == drift.kernel)
            && (!lost || drift.asked == drift.kernel)
    };
    let mut drifts: Vec<Drift> = drifts.collect();
    if !drifts.iter().all(agrees) {
        drifts
            .iter_mut()
            .filter(|drift| agrees(drift))
            .for_each(|drift| (drift.finding, drift.is_repairable) = (held(), false));
    }
    drifts.retain(|drift| shows_held || drift.finding.status != Status::Pass);
    drifts
}

fn held() -> Finding {
    Finding::new(DriftId::LimitHeld.name(), Status::Pass, "it holds, and will after a reload")
}

fn is_reset(row: &Row<'_>) -> bool {
    row.asked.is_some_and(Limit::is_unsent)
        && match row.problem {
            Some(Problem::Lost) => row.kernel.is_some() && row.kernel == row.unit.as_ref(),
            Some(Problem::ReloadChanges) => true,
            _ => false,
        }
}

fn is_repairable(row: &Row<'_>) -> bool {
    row.kernel.is_some()
        && matches!(row.problem, Some(Problem::Lost | Problem::ReloadChanges | Problem::UnitStale))
}

fn finding(row: &Row<'_>, level: Level, swap: Swap) -> Finding {
    let Some(problem) = &row.problem else { return held() };
    let status = match (problem, &row.after_reload) {
        _ if swap.leaves_idle(row) => Status::Warn,
        (Problem::Lost, _) => Status::Fail,
        (Problem::LostOrResized, _) | (_, AfterReload::Unknown) => Status::Unknown,
        _ if row.is_harmless => Status::Warn,
        _ => Status::Fail,
    };
    let (message, remedy) = match problem {
        Problem::Lost if row.kernel.is_none() => (
            "the file is missing, so nothing enforces this",
            "`cgward doctor` names what withholds a controller",
        ),
        Problem::Lost => ("the kernel does not hold what was asked", FIX),
        Problem::LostOrResized => (
            "the kernel does not hold what was asked, or the task was updated and its runtime keeps no record of that",
            "if nobody resized it, update the container to the value that it should have",
        ),
        Problem::Unasked if level != Level::Container => (
            "the kubelet is not known to ask for this; another agent may own it, so cgward leaves it alone",
            "find out what sets it, or add `limit-unasked` to `ignore`",
        ),
        Problem::Unasked => (
            "the container did not ask for this; another agent may own it, so cgward leaves it alone",
            "find out what sets it, or add `limit-unasked` to `ignore`",
        ),
        Problem::Disabled(_) => (
            "a slice above has DisableControllers, so the next reload removes the file",
            "remove that setting",
        ),
        Problem::DropIn(_) => {
            ("a drop-in decides this at each reload", "remove that setting from the drop-in")
        }
        Problem::UnitCannotHold => (
            "the next reload resets this, and no unit property can hold it",
            "use the cgward handler or the NRI plugin, which write it back",
        ),
        Problem::ReloadChanges => ("the next reload changes this: the unit has another value", FIX),
        Problem::UnitStale => {
            ("systemd has another value in memory, and writes it at the next update", FIX)
        }
    };
    let finding = Finding::new(problem.id().name(), status, message).with_remedy(remedy);
    match problem {
        Problem::Disabled(file) | Problem::DropIn(file) => finding.with_file(file),
        _ => finding,
    }
}

#[cfg(test)]
mod tests {
    use crate::CgroupVersion::V1;
    use crate::node::{Node, Systemd};

    use super::*;

    #[test]
    fn a_swap_limit_fails_only_where_there_may_be_swap() {
        let judged = |version, name, problem, swap| {
            let files = limit::affected_by_systemd(&Node::new(version, Systemd::Version(257)));
            let file = limit::find(&files, name).unwrap();
            let row = Row {
                file,
                asked: Some(file),
                unit: None,
                kernel: Some(&file.value),
                after_reload: AfterReload::Holds(7.into()),
                problem: Some(problem),
                is_harmless: false,
            };
            let drift =
                of_row(&row, Level::Container, Wording { swap, shows_held: true }).remove(0);
            (drift.finding.status, drift.is_node_wide, drift.is_repairable)
        };
        let (idle, failed) = ((Status::Warn, true, true), (Status::Fail, false, true));
        for problem in [Problem::Lost, Problem::ReloadChanges, Problem::UnitStale] {
            for (version, name, swap, expected) in [
                (V2, "memory.swap.max", Swap::Off, idle),
                (V2, "memory.swap.max", Swap::On, failed),
                (V2, "memory.swap.max", Swap::Unknown, failed),
                (V2, "memory.max", Swap::Off, failed),
                (V2, "memory.oom.group", Swap::Off, failed),
                (V1, "memory.limit_in_bytes", Swap::Off, failed),
            ] {
                let found = judged(version, name, problem.clone(), swap);
                assert_eq!(found, expected, "{name} {problem:?} {swap:?}");
            }
        }
        let oom_group = judged(V2, "memory.oom.group", Problem::UnitCannotHold, Swap::On);
        assert_eq!(oom_group, (Status::Warn, true, false));
    }

    #[test]
    fn the_manual_lists_each_id_and_no_other() {
        let (_, rest) = include_str!("../../../docs/containers.md").split_once("| Id |").unwrap();
        let table = rest.split("\n\n").next().unwrap();
        let rows = table.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        assert_eq!(rows.collect::<Vec<_>>(), DriftId::ALL.map(DriftId::name));
    }
}
