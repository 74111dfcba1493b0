//! Compares a cgroup's files with what is wanted: now, and after systemd's next reload.

mod findings;
pub mod levels;
mod node_wide;

pub use self::findings::{Drift, Membership, TighterAncestor, Wording};
pub use self::node_wide::Swap;
use crate::bandwidth::Bandwidth;
use crate::limit::{self, Limit};
use crate::rules::durability::unit_changes;
use crate::snapshot::{AfterReload, CgroupSnapshot};
use crate::table::{Reload, Role, Sent, TASKS_PROPERTY};
use crate::unit::{Rewrite, Unit};
use crate::value::{MAX, Value};
use crate::wanted::Wanted;

/// The findings of `cgward drift`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriftId {
    OutsidePod,
    SandboxedRuntime,
    LimitLost,
    LimitUnasked,
    ReloadChanges,
    UnitStale,
    DeviceRevoked,
    UnitCannotHold,
    DropInOverride,
    ControllerDisabled,
    AncestorTighter,
    CgroupLeaked,
    CgroupsDying,
    Unknown,
    LimitHeld,
}

impl DriftId {
    pub const ALL: [Self; 15] = [
        Self::OutsidePod,
        Self::SandboxedRuntime,
        Self::LimitLost,
        Self::LimitUnasked,
        Self::ReloadChanges,
        Self::UnitStale,
        Self::DeviceRevoked,
        Self::UnitCannotHold,
        Self::DropInOverride,
        Self::ControllerDisabled,
        Self::AncestorTighter,
        Self::CgroupLeaked,
        Self::CgroupsDying,
        Self::Unknown,
        Self::LimitHeld,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::OutsidePod => "outside-pod",
            Self::SandboxedRuntime => "sandboxed-runtime",
            Self::LimitLost => "limit-lost",
            Self::LimitUnasked => "limit-unasked",
            Self::ReloadChanges => "reload-changes",
            Self::UnitStale => "unit-stale",
            Self::DeviceRevoked => "device-revoked",
            Self::UnitCannotHold => "unit-cannot-hold",
            Self::DropInOverride => "drop-in-override",
            Self::ControllerDisabled => "controller-disabled",
            Self::AncestorTighter => "ancestor-tighter",
            Self::CgroupLeaked => "cgroup-leaked",
            Self::CgroupsDying => "cgroups-dying",
            Self::Unknown => "drift-unknown",
            Self::LimitHeld => "limit-held",
        }
    }

    pub fn is_in(self, ignore: &[String]) -> bool {
        ignore.iter().any(|id| id == self.name())
    }
}

/// What is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    /// It does not hold what was asked.
    Lost,
    /// It does not hold what was last known to be asked, but an unrecorded update could explain that.
    LostOrResized,
    /// It, or the unit, has a value that nobody asked for.
    Unasked,
    /// A slice's `DisableControllers=`, in this unit file, will remove it.
    Disabled(String),
    /// This drop-in decides it at the next reload.
    DropIn(String),
    /// The next reload resets it, and no property can prevent that.
    UnitCannotHold,
    /// The next reload changes it, since the unit's files have another value.
    ReloadChanges,
    /// The unit in memory has another value, which the next change to any of its limits writes.
    UnitStale,
}

impl Problem {
    pub fn id(&self) -> DriftId {
        match self {
            Self::Lost | Self::LostOrResized => DriftId::LimitLost,
            Self::Unasked => DriftId::LimitUnasked,
            Self::Disabled(_) => DriftId::ControllerDisabled,
            Self::DropIn(_) => DriftId::DropInOverride,
            Self::UnitCannotHold => DriftId::UnitCannotHold,
            Self::ReloadChanges => DriftId::ReloadChanges,
            Self::UnitStale => DriftId::UnitStale,
        }
    }
}

/// One file, as asked, as systemd has it, as it is and as it will be.
#[derive(Clone, Debug)]
pub struct Row<'a> {
    /// Names the file.
    pub file: &'a Limit,
    pub asked: Option<&'a Limit>,
    pub unit: Option<Value>,
    /// `None` if the file does not exist.
    pub kernel: Option<&'a Value>,
    pub after_reload: AfterReload,
    pub problem: Option<Problem>,
    /// The cgroup has, and will have, what it asked for, give or take rounding.
    pub is_harmless: bool,
}

/// A row for each file that exists or was asked for.
pub fn compare<'a>(wanted: &'a Wanted, snapshot: &'a CgroupSnapshot) -> Vec<Row<'a>> {
    let comparison = Comparison { wanted, snapshot };
    let is_missing = |asked: &&Limit| {
        limit::find(&snapshot.kernel, &asked.name).is_none()
            && snapshot.unreadable.iter().all(|(name, _)| *name != asked.name)
            && !asked.asks_nothing()
    };
    let missing = wanted.limits.iter().filter(is_missing).map(|asked| Row {
        file: asked,
        asked: Some(asked),
        unit: None,
        kernel: None,
        after_reload: AfterReload::Gone,
        problem: Some(Problem::Lost),
        is_harmless: false,
    });
    snapshot.kernel.iter().map(|held| comparison.row(held)).chain(missing).collect()
}

/// The limit as the kernel can hold it. If the container runs at all, the shim has rescaled a CPU
/// pair that is out of range, and has lowered one that is just above a v1 ancestor's.
pub(crate) fn achievable(asked: &Limit, snapshot: &CgroupSnapshot) -> Limit {
    let Some(pair) = asked.value.bandwidth().and_then(Bandwidth::legalized) else {
        return asked.clone();
    };
    let ceiling =
        snapshot.ceiling.filter(|&ceiling| pair.exceeds(ceiling) && pair.is_near(ceiling));
    asked.with(Value::Bandwidth(ceiling.map_or(pair, |ceiling| pair.capped(ceiling))))
}

struct Comparison<'a> {
    wanted: &'a Wanted,
    snapshot: &'a CgroupSnapshot,
}

impl<'a> Comparison<'a> {
    fn row(&self, held: &'a Limit) -> Row<'a> {
        let Self { wanted, snapshot } = self;
        let alternative = limit::find(&wanted.alternatives, &held.name)
            .filter(|alternative| self.satisfies(alternative, &held.value));
        let asked = alternative.or_else(|| limit::find(&wanted.limits, &held.name));
        let unit = match snapshot.loaded.as_ref().map(|unit| unit.rewrite(held, &snapshot.node)) {
            Some(Rewrite::To(value)) => Some(held.value.overwritten(value)),
            _ => None,
        };
        let unchanged = AfterReload::Holds(held.value.clone());
        let reloaded = snapshot.after_reload(held);
        let is_written_back =
            wanted.written_back.contains(&held.name) && reloaded != AfterReload::Gone;
        let is_stale = unit.as_ref().is_some_and(|unit| {
            *unit != held.value && snapshot.kernel_accepts(held, unit) && !snapshot.nested
        });
        let problem = match asked {
            None => self.problem_of_unasked(held, reloaded != unchanged, is_stale),
            Some(asked) if !self.satisfies(asked, &held.value) => {
                Some(if self.may_be_resized(asked, held) {
                    Problem::LostOrResized
                } else {
                    Problem::Lost
                })
            }
            Some(_) if reloaded != unchanged => Some(self.why_reload_changes(held))
                .filter(|cause| !is_written_back || matches!(cause, Problem::DropIn(_))),
            Some(_) => (is_stale && !is_written_back).then_some(Problem::UnitStale),
        };
        let after_reload = if is_written_back { unchanged } else { reloaded };
        let is_harmless = asked.is_none_or(|asked| match &after_reload {
            AfterReload::Holds(after) => {
                self.satisfies(asked, &held.value) && self.satisfies(asked, after)
            }
            _ => asked.asks_nothing() && self.satisfies(asked, &held.value),
        });
        let kernel = Some(&held.value);
        Row { file: held, asked, unit, kernel, after_reload, problem, is_harmless }
    }

    fn satisfies(&self, asked: &Limit, found: &Value) -> bool {
        // Without a unit, nothing has cause to round what the shim has planned.
        if self.wanted.is_planned && self.snapshot.saved.is_none() {
            return asked.is_met_exactly_by(found);
        }
        // A burst follows its quota when the shim rescales or rounds that.
        let follows_quota = asked.role == Role::CpuBurst
            && !self.wanted.is_planned
            && *found != Value::Number(0)
            && limit::bandwidth(&self.wanted.limits) != limit::bandwidth(&self.snapshot.kernel);
        asked.is_met_by(found) || achievable(asked, self.snapshot).is_met_by(found) || follows_quota
    }

    /// Where no record rules out a resize, the unit can, if every update would have changed it.
    fn may_be_resized(&self, asked: &Limit, held: &Limit) -> bool {
        if !self.wanted.unconfirmed.contains(&held.name) {
            return false;
        }
        let Some(unit) = &self.snapshot.saved else { return true };
        let Rewrite::To(value) = unit.rewrite(held, &self.snapshot.node) else { return true };
        let is_always_sent =
            matches!(held.file.reload, Reload::Property { sent: Sent::ByEveryRuntime, .. });
        let unit_is_unchanged = is_always_sent && self.satisfies(asked, &value);
        let was_reset = !self.snapshot.nested
            && asked.is_unsent()
            && !unit.has_setting_for(held)
            && held.value.includes(&value);
        !unit_is_unchanged && !was_reset
    }

    fn why_reload_changes(&self, held: &Limit) -> Problem {
        let Self { wanted, snapshot } = self;
        if let Some(file) = snapshot.disabled_by(held) {
            return Problem::Disabled(file.clone());
        }
        let Some(unit) = snapshot.managing_unit() else { return Problem::ReloadChanges };
        if let Some(path) = unit.overriding_drop_in(held) {
            return Problem::DropIn(path.to_owned());
        }
        // Files that share a property compete for it, so all of the asked ones count.
        let asked = snapshot.kernel.iter().filter_map(|file| {
            let asked = limit::find(&wanted.limits, &file.name)?;
            Some(if file.name == held.name { snapshot.stable(held) } else { asked.clone() })
        });
        let changes = unit_changes(unit, &asked.collect::<Vec<_>>(), &snapshot.node, false);
        let can_improve = changes.to_set.iter().any(|(file, _)| *file == held.name);
        if limit::find(&changes.cannot_keep, &held.name).is_some() && !can_improve {
            Problem::UnitCannotHold
        } else {
            Problem::ReloadChanges
        }
    }

    fn problem_of_unasked(&self, held: &Limit, changes: bool, is_stale: bool) -> Option<Problem> {
        let Self { wanted, snapshot } = self;
        if let Some(file) = snapshot.disabled_by(held) {
            return Some(Problem::Disabled(file.clone()));
        }
        // An administrator's drop-in for something that was not asked is theirs to write.
        if let Some(path) = snapshot.saved.as_ref().and_then(|unit| unit.drop_in(held)) {
            return changes.then(|| Problem::DropIn(path.to_owned()));
        }
        let property = held.file.property_name();
        let asked_siblings = || {
            let asked = wanted.limits.iter();
            asked.filter(|asked| property.is_some() && asked.file.property_name() == property)
        };
        if changes {
            // If an asked file with the same property is reset too, its repair settles both.
            let is_reset = asked_siblings()
                .filter_map(|asked| limit::find(&snapshot.kernel, &asked.name))
                .any(|file| snapshot.after_reload(file) != AfterReload::Holds(file.value.clone()));
            return Some(if is_reset { Problem::ReloadChanges } else { Problem::Unasked });
        }
        let follows_what_was_asked = asked_siblings().next().is_some()
            || wanted.properties.iter().any(|name| Some(name.as_str()) == property);
        let unit_value = |unit: &Unit| match unit.rewrite(held, &snapshot.node) {
            Rewrite::To(value) => Some(value),
            _ => None,
        };
        let in_units = snapshot.saved.iter().chain(&snapshot.loaded).filter_map(unit_value);
        let is_limited = held.is_upper_limit()
            && property.is_some()
            && in_units.chain([held.value.clone()]).any(|value| !self.is_default(held, &value));
        ((is_limited || is_stale) && !follows_what_was_asked).then_some(Problem::Unasked)
    }

    /// Whether an upper limit has the value that it gets when nobody sets one.
    fn is_default(&self, file: &Limit, value: &Value) -> bool {
        let is_tasks = file.file.property_name() == Some(TASKS_PROPERTY);
        match value {
            Value::Number(MAX) => true,
            Value::Number(tasks) if is_tasks && self.snapshot.saved.is_some() => {
                self.snapshot.default_tasks_max.is_none_or(|default| default == *tasks)
            }
            Value::Bandwidth(pair) => !pair.is_limited(),
            Value::Cpus(list) => list.is_empty(),
            _ => false,
        }
    }
}
