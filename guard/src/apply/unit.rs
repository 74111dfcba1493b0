//! The part of a repair that leaves things wrong for a moment, and so declares its intent first:
//! a call to systemd, or a change of period on cgroup v1.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::time::Duration;

use cgward_host::cgroup::Cgroup;
use cgward_host::{Host, UnitManager};
use cgward_policy::CgroupVersion::V1;
use cgward_policy::devices;
use cgward_policy::limit::{self, Limit};
use cgward_policy::reconcile::Action;
use cgward_policy::side_effects::Preserved;
use cgward_policy::table::Role;
use cgward_policy::unit::{Defaults, Property, Rewrite, Unit};

use super::files::write_text;
use super::in_time::Checks;
use super::intent::{FREEZER_STATE, Intent, IntentFile};
use super::neighbours::{self, PreservedCgroup};
use super::realized::SafeNeighbours;
use super::{Failures, Gate, UnitError, Withheld, ensure_no_kill, limits_to_write};
use crate::cgroup_files::{is_gone, read, read_text};
use crate::observe::{Observation, unlisted_devices};
use crate::ownership::cgroup_of;

const FREEZE_POLL: Duration = Duration::from_millis(5);
const FREEZE_POLLS: usize = 200;

pub(super) struct Transaction<'a> {
    gate: &'a Gate<'a>,
    target: &'a Observation,
    file: IntentFile,
    intent: Intent,
    /// The states that the unit has had, once systemd may have got the call.
    called: Option<Vec<Unit>>,
    /// False while systemd may still act on the call.
    is_finished: bool,
}

impl<'a> Transaction<'a> {
    /// Carries out the actions, within a transaction if they need one.
    pub async fn run(gate: &'a Gate<'a>, target: &'a Observation, actions: &[Action]) -> Failures {
        let (mut writes, mut failures) = (limits_to_write(actions), Failures::default());
        // A v1 quota is lifted while its period changes, which a kill must not leave so.
        let lifted = writes.iter().copied().find(|limit| {
            let held = limit::find(&target.snapshot.kernel, &limit.name).map(|held| &held.value);
            limit.value.bandwidth().is_some() && limit.writes(held).len() > 1
        });
        let calls = actions.iter().any(Action::calls_systemd);
        if calls || lifted.is_some() {
            match Self::begin(gate, target, lifted).await {
                Ok(transaction) => return transaction.complete(actions, lifted).await,
                Err(error) => {
                    writes.retain(|&limit| Some(limit) != lifted);
                    let failed =
                        |it: &Limit| (it.name.clone(), io::Error::other(error.to_string()));
                    failures.writes.extend(lifted.map(failed));
                    failures.unit = calls.then_some(UnitError::Failed(error));
                }
            }
        }
        failures.writes.extend(gate.write_files(target, &writes, None));
        failures
    }

    async fn begin(
        gate: &'a Gate<'a>,
        target: &'a Observation,
        lifted: Option<&Limit>,
    ) -> io::Result<Self> {
        let (host, Observation { cgroup: owned, snapshot, .. }) = (gate.host, target);
        let mut intent = Intent::new(owned.path());
        if let Some(limit) = lifted {
            let units = Vec::from_iter(snapshot.managing_unit().cloned());
            let files = vec![Preserved::new(limit, &units, &snapshot.node)];
            let unit = owned.unit.as_deref().filter(|_| !units.is_empty());
            intent.preserved.push(PreservedCgroup::new(host, &owned.cgroup, unit, files)?);
        }
        let file = IntentFile::claim(host, owned.path()).await?;
        file.declare(&intent)?;
        Ok(Self { gate, target, file, intent, called: None, is_finished: true })
    }

    async fn complete(mut self, actions: &[Action], lifted: Option<&Limit>) -> Failures {
        let mut failures = Failures::default();
        if actions.iter().any(Action::calls_systemd) {
            failures.unit = self.set_unit_properties(actions).await.err();
        }
        let Self { gate, target, file, mut intent, called, is_finished } = self;
        let (mut writes, called) = (limits_to_write(actions), called.as_deref());
        let unwritten = gate.write_files(target, &writes, called);
        let error_of =
            |limit: &Limit| unwritten.iter().find(|it| it.0 == limit.name).map(|it| &it.1);
        // Cleaning up passes no last look, so it must not make a write that was withheld.
        if called.is_none() && lifted.and_then(error_of).is_none_or(|it| Withheld::of(it).is_some())
        {
            intent.preserved.clear();
        }
        failures.clean_up =
            file.conclude(gate.host, &target.snapshot.node, intent, is_finished).await;
        // On v1, a restored neighbour may have made room for a write that the kernel refused.
        writes.retain(|limit| error_of(limit).is_some());
        failures.writes = gate.write_files(target, &writes, called);
        failures
    }

    async fn set_unit_properties(&mut self, actions: &[Action]) -> Result<(), UnitError> {
        let (host, target) = (self.gate.host, self.target);
        let Observation { cgroup: owned, snapshot, .. } = target;
        let (Some(name), Some(saved)) = (&owned.unit, &snapshot.saved) else { return Ok(()) };
        if let Some(path) = snapshot.kernel.iter().find_map(|file| snapshot.disabled_by(file)) {
            return Err(UnitError::WouldDisable(path.clone()));
        }
        // The call also rewrites the device list, so whatever that lacks goes into the same call.
        let unlisted = unlisted_devices(host, &owned.cgroup, saved)?;
        let entries = devices::unit_entries(&unlisted.all, &snapshot.node)
            .ok_or_else(|| UnitError::WouldRevoke(devices::list(&unlisted.all)))?;
        let manager = host.connect_to_systemd().await.map_err(UnitError::Failed)?;
        let defaults = manager.defaults().await.map_err(UnitError::Failed)?;
        let (saved, properties) =
            (saved.clone().with_defaults(name, defaults), properties(actions));
        let in_memory = snapshot.loaded.as_ref().unwrap_or(&saved).with(&properties);
        let mut units = vec![saved.clone(), saved.with(&properties), in_memory.clone()];
        // A container's scope has every controller already, so its call changes nobody's.
        let realized = self.gate.realized.filter(|_| owned.pid.is_some());
        let mut safe = realized.map_or_else(|| SafeNeighbours::none(host), |it| it.take(host));
        let skips_some = !safe.paths.is_empty();
        let preserved = self.at_risk(&*manager, defaults, &units, actions, &mut safe.paths).await?;
        let memory_limits = self.memory_limits_written(&in_memory, &preserved)?;
        let gate = self.gate;
        let checks = Checks {
            grounds: &|| {
                gate.check_grounds(target)
                    .and_then(|()| ensure_files_unchanged(host, target, actions))
            },
            last_look: &|| match skips_some && !safe.is_current(host) {
                true => Err(Withheld::Changed.into()),
                false => last_look(host, target, &memory_limits),
            },
        };
        // On v1, systemd denies every device and then allows each again. A frozen container cannot
        // notice that.
        let freezes = unlisted.is_restricted
            && needs_freezing(host, &owned.cgroup).map_err(UnitError::NotFrozen)?;

        let mut intent = self.intent.clone();
        if freezes {
            intent.frozen = Some(PreservedCgroup::new(host, &owned.cgroup, None, Vec::new())?);
        }
        let mut calling = Intent { calls_systemd: true, ..intent.clone() };
        calling.preserved.extend(preserved);
        self.file.declare(&calling).map_err(UnitError::Failed)?;
        self.intent = intent;
        if freezes {
            let asked = checks.write(host, &owned.cgroup.file(FREEZER_STATE)?, "FROZEN");
            if let Err(error) = asked {
                self.intent.frozen = None;
                return Err(error
                    .downcast()
                    .map_or_else(UnitError::NotFrozen, UnitError::Withheld));
            }
            wait_until_frozen(host, &owned.cgroup).await.map_err(UnitError::NotFrozen)?;
        }
        let called = checks.call(host, &*manager, name, &properties, &entries).await;
        let finished = match &called {
            Err(error) if Withheld::of(error).is_some() => {
                return called.map_err(UnitError::of_call);
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(ErrorKind::TimedOut.into()),
            _ => manager.finish_queued_work().await,
        };
        if called.is_ok() {
            // systemd no longer has the old properties, so whoever writes one of those is a resize.
            units.remove(0);
            if let Some(own) = calling.preserved.get_mut(self.intent.preserved.len()) {
                own.forget_all_but(&units, &snapshot.node);
            }
        }
        (self.intent, self.called, self.is_finished) = (calling, Some(units), finished.is_ok());
        called.and(finished).map_err(UnitError::Failed)?;
        if let Some(realized) = realized {
            realized.keep(safe);
        }
        Ok(())
    }

    /// What the call would change besides its purpose: in the unit's own cgroup, and in others.
    async fn at_risk(
        &self,
        manager: &dyn UnitManager,
        defaults: Defaults,
        units: &[Unit],
        actions: &[Action],
        safe: &mut BTreeSet<String>,
    ) -> Result<Vec<PreservedCgroup>, UnitError> {
        let (host, Observation { cgroup: owned, snapshot, .. }) = (self.gate.host, self.target);
        let (cgroup, node, properties) = (owned.unit_cgroup(), &snapshot.node, properties(actions));
        let mut files = neighbours::held_files(host, node, &cgroup)?;
        // A file that is written from a property that is being set is meant to change.
        let is_set = |property| properties.iter().any(|(name, _)| *name == property);
        files.retain(|file| !file.file.property_name().is_some_and(is_set));
        let asked = actions.iter().filter_map(Action::target).filter(|_| !owned.nested).cloned();
        limit::overlay(&mut files, asked);
        let files = neighbours::files_at_risk(node, &files, units);
        let own = PreservedCgroup::new(host, &cgroup, owned.unit.as_deref(), files)?;
        let others = neighbours::at_risk(host, manager, node, &cgroup, defaults, safe).await?;
        Ok([own].into_iter().chain(others).collect())
    }

    /// The memory limit that the call makes systemd write to the unit's own cgroup, and each that it
    /// would lower in another.
    fn memory_limits_written(
        &self,
        unit: &Unit,
        preserved: &[PreservedCgroup],
    ) -> io::Result<Vec<(Cgroup, Limit)>> {
        let (host, node) = (self.gate.host, &self.target.snapshot.node);
        let mut files = limit::affected_by_systemd(node).into_iter();
        let Some(file) = files.find(|file| file.role == Role::MemoryLimit) else {
            return Ok(Vec::new());
        };
        let mut written = Vec::new();
        if let Rewrite::To(value) = unit.rewrite(&file, node) {
            written.push((self.target.cgroup.unit_cgroup(), file.with(value)));
        }
        for neighbour in preserved.iter().skip(1) {
            let memory = neighbour.files.iter().find(|it| it.file == file.name);
            let lower =
                memory.and_then(|it| it.unit_values.last().filter(|v| v.is_below(&it.value)));
            if let Some(value) = lower {
                written.extend(neighbour.cgroup(host)?.map(|it| (it, file.with(value.clone()))));
            }
        }
        written.retain(|(_, limit)| !limit.is_unlimited());
        Ok(written)
    }
}

fn properties(actions: &[Action]) -> Vec<Property> {
    let properties = actions.iter().filter_map(|action| match action {
        Action::SetProperty { property, .. } => Some(property.clone()),
        _ => None,
    });
    properties.collect()
}

/// The call makes systemd write every file, whichever property it sets.
fn ensure_files_unchanged(
    host: &dyn Host,
    target: &Observation,
    actions: &[Action],
) -> io::Result<()> {
    let is_asked =
        |seen: &&Limit| actions.iter().filter_map(Action::target).any(|it| it.name == seen.name);
    for seen in target.snapshot.kernel.iter().filter(is_asked) {
        if read(host, &target.cgroup.cgroup, seen)? != *seen {
            return Err(Withheld::Changed.into());
        }
    }
    Ok(())
}

/// A resize changes the unit before any file.
fn last_look(
    host: &dyn Host,
    target: &Observation,
    memory_limits: &[(Cgroup, Limit)],
) -> io::Result<()> {
    for (cgroup, limit) in memory_limits {
        match ensure_no_kill(host, cgroup, limit) {
            // It has ended, or has no memory controller.
            Err(error) if is_gone(&error) => {}
            checked => checked?,
        }
    }
    if target.unit_files.are_current(host) { Ok(()) } else { Err(Withheld::Changed.into()) }
}

/// False on v2, and for a container that is paused already and must stay so.
fn needs_freezing(host: &dyn Host, cgroup: &Cgroup) -> io::Result<bool> {
    if cgroup.version() != V1 {
        return Ok(false);
    }
    let path =
        cgroup.path("freezer").ok_or(io::Error::other("it has no freezer cgroup of its own"))?;
    let ours = cgroup_of(host, "self")?;
    if ours.path("freezer").is_some_and(|ours| std::path::Path::new(ours).starts_with(path)) {
        return Err(io::Error::other("cgward itself runs in it; run cgward outside it"));
    }
    Ok(read_text(host, cgroup, FREEZER_STATE)?.trim() == "THAWED")
}

/// The kernel tries a task that is slow to freeze again only when it is asked again.
async fn wait_until_frozen(host: &dyn Host, cgroup: &Cgroup) -> io::Result<()> {
    for _ in 0..FREEZE_POLLS {
        if read_text(host, cgroup, FREEZER_STATE)?.trim() == "FROZEN" {
            return Ok(());
        }
        host.sleep_until(host.now() + FREEZE_POLL).await;
        write_text(host, cgroup, FREEZER_STATE, "FROZEN")?;
    }
    Err(ErrorKind::TimedOut.into())
}
