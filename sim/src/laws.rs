//! The seven laws of a repair and the product's promise, as checks on the model's own state.

use std::collections::BTreeSet;
use std::fmt;

use cgward_guard::repair::{Repair, RepairOutcome};
use cgward_policy::reconcile::Action;
use cgward_policy::unit::Setting;
use cgward_policy::verdict::Outcome;

use crate::faults::Operation;
use crate::kernel::{Knob, MAX, Values, exceeds, pair};
use crate::runtime::{Request, Runtime};
use crate::sequence::{FaultKind, Step};
use crate::systemd::{PERIOD, QUOTA, property_of};
use crate::world::World;

#[derive(Debug)]
pub struct Violation(String);

impl Violation {
    pub fn at(self, step: &Step) -> Self {
        Self(format!("{}, at {step:?}", self.0))
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Violation {}

type Check = Result<(), Violation>;

macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(Violation(format!($($message)+)));
        }
    };
}

fn values(world: &World, index: usize) -> &Values {
    &world.kernel.cgroups[&world.cgroup_of(&world.containers[index])].values
}

/// Whether a container has what it asked for of one number.
fn has_asked(world: &World, index: usize, knob: Knob) -> bool {
    meets(world, index, knob, values(world, index))
}

fn meets(world: &World, index: usize, knob: Knob, held: &Values) -> bool {
    let container = &world.containers[index];
    let asked = |is_curved| container.asked.file_values(world.kernel.is_v2, is_curved);
    if !container.asked.0.contains_key(&knob) {
        return false;
    }
    if !matches!(knob, Knob::Quota | Knob::Period) {
        return [false, true].into_iter().any(|is_curved| asked(is_curved)[&knob] == held[&knob]);
    }
    // Never less than was asked while the ancestors allow that much, and at most a percent more.
    let (asked, held) = (pair(&container.asked.0), pair(held));
    let ceiling = world.kernel.ceiling(&world.cgroup_of(container));
    let least = if !world.kernel.is_v2 && exceeds(asked, ceiling) { ceiling } else { asked };
    !exceeds(least, held) && !exceeds(held, (asked.0 + asked.1 / 100, asked.1))
}

/// The promise: a container has the limits that it asked for, and keeps them.
pub fn keeps_promise(world: &World, index: usize, knob: Knob) -> Check {
    let (asked, held) = (&world.containers[index].asked, values(world, index));
    require!(
        has_asked(world, index, knob),
        "the promise: {knob:?} of {asked:?} is not in {held:?}"
    );
    Ok(())
}

/// What a repair without faults promises: all that the runtime's record vouches for, except what
/// the repair has said that it cannot give.
pub fn promised_by(world: &World, index: usize, repair: &Repair) -> impl Iterator<Item = Knob> {
    let container = &world.containers[index];
    let is_postponed =
        repair.actions.iter().any(|action| matches!(action, Action::PostponeMemory(_)));
    let is_vouched = container.state.runtime != Runtime::Crun
        && repair.outcome == RepairOutcome::Done
        && world.rivals.is_empty();
    let recorded = container.state.remembered.0.iter().filter(move |&(knob, value)| {
        is_vouched
            && container.asked.get(*knob) == Some(*value)
            && *knob != Knob::OomGroup
            && !(is_postponed && matches!(knob, Knob::Memory | Knob::Swap))
            && (*knob != Knob::Period || container.state.remembered.get(Knob::Quota) != Some(MAX))
    });
    recorded.map(|(knob, _)| *knob)
}

/// A failed update leaves every limit that was right as it was.
pub fn rolled_back(
    before: &World,
    after: &World,
    index: usize,
    promised: &BTreeSet<(usize, Knob)>,
) -> Check {
    let (old, new) = (values(before, index), values(after, index));
    for (knob, value) in old {
        let is_default = !before.containers[index].asked.0.contains_key(knob)
            && *value == knob.default_value(before.kernel.is_v2);
        let matters = promised.contains(&(index, *knob))
            || (is_default && promised.iter().any(|p| p.0 == index));
        let is_same = new[knob] == *value || has_asked(after, index, *knob);
        require!(!matters || is_same, "a rollback left {knob:?} of {old:?} as in {new:?}");
    }
    Ok(())
}

/// Law 1.
pub fn writes_only_to_its_own(world: &World, index: usize) -> Check {
    let container = &world.containers[index];
    let is_provable = container.moved_to.is_none() && !container.is_sandboxed;
    require!(is_provable || world.changes.is_empty(), "law 1: cgward made {:?}", world.changes);
    Ok(())
}

/// Laws 2 to 5, on the state before a repair and after it, or after the run that cleans up for it.
pub fn does_no_harm(before: &World, after: &World, index: usize, ignore: &[&str]) -> Check {
    let container = &before.containers[index];
    let (own, scope) = (before.cgroup_of(container), &container.state.path);
    for (path, old) in &before.kernel.cgroups {
        let new = &after.kernel.cgroups[path];
        require!(new.is_frozen == old.is_frozen, "law 5: {path} is frozen: {}", new.is_frozen);
        require!(new.oom_kills == old.oom_kills, "law 3: a process in {path} was killed");
        require!(new.has_gpu || !old.has_gpu, "law 3: {path} has lost its device");
        require!(
            *path == own || path == scope || new.values == old.values,
            "law 3: {path} had {old:?}, and has {new:?}"
        );
    }
    for (path, old) in before.systemd.units.iter().filter(|(path, _)| *path != scope) {
        require!(
            after.systemd.units[path].saved == old.saved,
            "law 3: the unit of {path} has changed"
        );
    }
    let (old, new) = (values(before, index), values(after, index));
    for knob in old.keys().copied().filter(|knob| new[knob] != old[knob]) {
        require!(
            container.asked.0.contains_key(&knob),
            "law 2: {knob:?} of {old:?} is as in {new:?}"
        );
        let is_accepted = ignore.contains(&"limit-lost") && !has_asked(before, index, knob);
        require!(!is_accepted, "law 4: the ignored {knob:?} of {old:?} is as in {new:?}");
        require!(
            has_asked(after, index, knob),
            "law 4: {:?} was asked, and {old:?} became {new:?}",
            container.asked
        );
    }
    makes_only_asked_values_permanent(before, after, index)
}

/// Law 2, for the container's unit.
fn makes_only_asked_values_permanent(before: &World, after: &World, index: usize) -> Check {
    let container = &before.containers[index];
    let (scope, is_v2) = (&container.state.path, before.kernel.is_v2);
    let Some(old) = before.systemd.units.get(scope) else { return Ok(()) };
    let new = &after.systemd.units[scope];
    let setting = |knob| after.systemd.setting(scope, knob, is_v2);
    let mut of_unit: Values = Knob::ALL.into_iter().map(|knob| (knob, setting(knob))).collect();
    if setting(Knob::Quota) != MAX {
        of_unit.insert(Knob::Quota, setting(Knob::Quota) * setting(Knob::Period) / 1_000_000);
    }
    let memory = before.kernel.cgroups[&before.cgroup_of(container)].memory_used;
    let is_too_full = container.asked.get(Knob::Memory).is_some_and(|limit| {
        limit < values(before, index)[&Knob::Memory]
            && (memory > limit || !after.injection.failed.is_empty())
    });
    for knob in Knob::ALL {
        let Some(name) = property_of(knob, is_v2) else { continue };
        let is_changed = |name| new.saved.get(name) != old.saved.get(name);
        let is_changed = is_changed(name) || (name == QUOTA && is_changed(PERIOD));
        // The unit must not lower a memory limit that the repair could not lower.
        let is_postponed = is_too_full && matches!(knob, Knob::Memory | Knob::Swap);
        let is_asked = meets(after, index, knob, &of_unit);
        require!(
            !is_changed || is_asked || is_postponed,
            "law 2: {old:?} became {new:?}, for {:?}",
            container.asked
        );
    }
    Ok(())
}

/// Law 4, for a resize that came in the middle of a repair.
pub fn keeps_resize(world: &World, index: usize, request: &Request) -> Check {
    for &knob in request.0.keys() {
        let is_contested = world.rivals.keys().any(|(_, contested)| *contested == knob);
        let held = values(world, index);
        require!(
            is_contested || has_asked(world, index, knob),
            "law 4: {request:?} was undone to {held:?}"
        );
    }
    Ok(())
}

/// Law 6, for one step.
pub fn gives_up(world: &World) -> Check {
    require!(
        !world.injection.is_runaway(),
        "law 6: cgward made {} changes, and went on",
        world.changes.len()
    );
    Ok(())
}

/// Law 6, given how many scans of one agent tried to repair each container.
pub fn agent_gives_up(attempts: &[usize]) -> Check {
    // Three for one value, and one for a value that shows only once another has been repaired.
    require!(attempts.iter().all(|&count| count <= 4), "law 6: the agent tried {attempts:?} times");
    Ok(())
}

/// Law 7.
pub fn reports_the_truth(world: &World, index: usize, repair: &Repair) -> Check {
    if repair.outcome != RepairOutcome::Done {
        return Ok(());
    }
    let container = &world.containers[index];
    let own = world.cgroup_of(container);
    match world.injection.planned.as_ref().map(|planned| &planned.0) {
        Some(FaultKind::ReadsFail) => {
            require!(
                !world.injection.unread_cgroups.contains(&own),
                "law 7: done, though unreadable"
            );
        }
        Some(FaultKind::BusOutage | FaultKind::BusTimeout) if container.state.has_unit => {
            require!(!has_lost_bus(world), "law 7: done, though systemd could not be asked");
        }
        Some(FaultKind::Resize(_)) => return Ok(()),
        _ => {}
    }
    for action in &repair.actions {
        match action {
            Action::Write(limit) => {
                let files = limit.contents(&limit.value).into_iter();
                for (file, text) in files {
                    let held = world.kernel.read_text(&own, &file);
                    require!(
                        held == Some(text),
                        "law 7: done, but {file} holds {held:?} after {action:?}"
                    );
                }
            }
            Action::SetProperty { property: (name, Setting::Number(value)), .. } => {
                let held = world.systemd.units[&container.state.path].saved.get(name);
                require!(
                    held == Some(value),
                    "law 7: done, but the unit has {held:?} after {action:?}"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

/// Law 7, for a create or an update that failed.
pub fn records_no_repair(before: &World, after: &World) -> Check {
    let new = after.events[before.events.len()..].iter().map(|event| &event.note);
    // The write-back for another container may well have succeeded meanwhile.
    let mut own = new.filter(|note| note.finding.id != cgward_policy::verdict::WRITTEN_BACK);
    let repaired = own.find(|note| note.action == Outcome::Repaired);
    require!(repaired.is_none(), "law 7: a failed request recorded {repaired:?}");
    Ok(())
}

pub fn has_lost_bus(world: &World) -> bool {
    world
        .injection
        .failed
        .iter()
        .any(|failed| matches!(failed, Operation::Connect | Operation::Call))
}
