//! Puts what was seen of a container into words.

use cgward_policy::devices::list;
use cgward_policy::drift::{After, Problem, Row};
use cgward_policy::finding::{Finding, Status, Subject};
use cgward_policy::value::Value;
use serde::Serialize;

use super::observe::Seen;
use crate::report::Reported;

pub const FINDING_IDS: [&str; 11] = [
    "outside-pod",
    "limit-lost",
    "reload-changes",
    "unit-stale",
    "device-revoked",
    "unit-cannot-hold",
    "drop-in-override",
    "controller-disabled",
    "ancestor-tighter",
    "drift-unknown",
    "limit-held",
];

const FIX: &str = "run `cgward fix --container ID`, or `cgward fix --all`";

/// A value is null where there is none: not asked, no unit, or no such file.
#[derive(Clone, Debug, Serialize)]
pub struct Drift {
    #[serde(flatten)]
    pub finding: Finding,
    pub container_id: String,
    pub resource: Option<String>,
    pub asked: Option<String>,
    pub unit: Option<String>,
    pub kernel: Option<String>,
    pub after_reload: Option<String>,
}

impl Reported for Drift {
    fn finding(&self) -> &Finding {
        &self.finding
    }

    fn finding_mut(&mut self) -> &mut Finding {
        &mut self.finding
    }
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
        }
    }

    pub fn unknown(message: String) -> Self {
        Self::new(Finding::new("drift-unknown", Status::Unknown, message))
    }

    fn on(resource: &str, finding: Finding) -> Self {
        Self { resource: Some(resource.to_owned()), ..Self::new(finding) }
    }

    /// Whether `cgward fix` can mend it.
    pub fn is_repairable(&self) -> bool {
        self.finding.remedy.as_deref() == Some(FIX)
    }

    #[must_use]
    pub fn of(self, id: &str, subject: &Subject) -> Self {
        Self {
            finding: self.finding.with_subject(subject.clone()),
            container_id: id.to_owned(),
            ..self
        }
    }
}

/// Every file's row, those that agree too, and whatever else is wrong.
pub fn findings(seen: &Seen) -> Vec<Drift> {
    let outside = seen.outside.iter().map(|(expected, found)| {
        let finding = Finding::new("outside-pod", Status::Fail, "it runs outside its pod's cgroup, so the pod's limits do not bind it")
            .with_remedy("give the handler the kubelet's cgroup driver, or use the cgward handler; then recreate the pod");
        let found = Some(found.clone());
        Drift { asked: Some(expected.clone()), kernel: found.clone(), after_reload: found, ..Drift::on("cgroup", finding) }
    });
    let tighter = seen.tighter.iter().map(|(asked, path, value)| {
        let finding = Finding::new(
            "ancestor-tighter",
            Status::Warn,
            format!("the ancestor {path} allows only {value}"),
        )
        .with_remedy("raise that ancestor's limit, or lower the container's");
        let own = cgward_policy::limit::find(&seen.sighting.kernel, &asked.name)
            .map(|held| held.value.to_string());
        Drift {
            asked: Some(asked.value.to_string()),
            kernel: own.clone(),
            after_reload: own,
            ..Drift::on(&asked.name, finding)
        }
    });
    let devices = (!seen.devices_at_risk.is_empty()).then(|| {
        let message = "the next reload revokes these devices, which the unit does not list";
        let finding = Finding::new("device-revoked", Status::Fail, message).with_remedy(FIX);
        Drift { kernel: Some(list(&seen.devices_at_risk)), ..Drift::on("devices", finding) }
    });
    let rows = seen.sighting.rows();
    let gaps = seen.gaps.iter().cloned().map(Drift::unknown);
    outside.chain(rows.iter().flat_map(of_row)).chain(tighter).chain(devices).chain(gaps).collect()
}

/// One finding for each file: a CPU pair on v1 is two, and only one of them may be at fault.
fn of_row(row: &Row<'_>) -> Vec<Drift> {
    let after = if let After::Holds(value) = &row.after { Some(value) } else { None };
    let names = row.limit.contents(&row.limit.value);
    let drifts = names.iter().enumerate().map(|(part, (name, _))| {
        let text =
            |value: Option<&Value>| Some(row.limit.contents(value?).into_iter().nth(part)?.1);
        Drift {
            asked: text(row.asked.map(|asked| &asked.value)),
            unit: text(row.unit.as_ref()),
            kernel: text(row.kernel),
            after_reload: if row.after == After::Unknown {
                Some("unknown".to_owned())
            } else {
                text(after)
            },
            ..Drift::on(name, finding(row))
        }
    });
    let agrees = |drift: &Drift| {
        let lost = row.problem == Some(Problem::Lost);
        drift.kernel == drift.after_reload
            && (drift.unit.is_none() || drift.unit == drift.kernel)
            && (!lost || drift.asked == drift.kernel)
    };
    let mut drifts: Vec<Drift> = drifts.collect();
    if !drifts.iter().all(agrees) {
        drifts.iter_mut().filter(|drift| agrees(drift)).for_each(|drift| drift.finding = held());
    }
    drifts
}

fn held() -> Finding {
    Finding::new("limit-held", Status::Pass, "it holds, and will after a reload")
}

fn finding(row: &Row<'_>) -> Finding {
    let status = match row.after {
        After::Unknown if row.problem != Some(Problem::Lost) => Status::Unknown,
        _ if row.is_harmless() => Status::Warn,
        _ => Status::Fail,
    };
    let finding =
        |id, message: &str, remedy: &str| Finding::new(id, status, message).with_remedy(remedy);
    match &row.problem {
        None => held(),
        Some(Problem::Lost) if row.kernel.is_none() => finding(
            "limit-lost",
            "the file is missing, so nothing enforces this",
            "`cgward doctor` names what withholds a controller",
        ),
        Some(Problem::Lost) => {
            finding("limit-lost", "the kernel does not hold what was asked", FIX)
        }
        Some(Problem::Disabled(file)) => {
            let message =
                "a slice above has DisableControllers, so the next reload removes the file";
            finding("controller-disabled", message, "remove that setting").with_file(file)
        }
        Some(Problem::DropIn(file)) => finding(
            "drop-in-override",
            "a drop-in decides this at each reload",
            "remove that setting from the drop-in",
        )
        .with_file(file),
        Some(Problem::Unholdable) => {
            let remedy = "run the pod with the cgward handler, which writes it back";
            finding(
                "unit-cannot-hold",
                "the next reload resets this, and no unit property can hold it",
                remedy,
            )
        }
        Some(Problem::Untold) => finding(
            "reload-changes",
            "the next reload changes this: the unit has another value",
            FIX,
        ),
        Some(Problem::Stale) => finding(
            "unit-stale",
            "systemd has another value in memory, and writes it at the next update",
            FIX,
        ),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_each_id_and_no_other() {
        let (_, table) = include_str!("../../../docs/containers.md").split_once("| Id |").unwrap();
        let rows = table.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        assert_eq!(rows.collect::<Vec<_>>(), super::FINDING_IDS);
    }
}
