//! The one gate for every write to a cgroup file or a unit property.
//!
//! It alone checks the mode, `ignore`, ownership and the memory in use. A decision can be old by the
//! time that it is written, so the gate checks them just before each write, and takes a last look at
//! the limit. The host lets the write through only within milliseconds of that look.

// clippy.toml forbids the host's writing methods everywhere else.
#![allow(clippy::disallowed_methods)]

mod failures;
mod files;
mod in_time;
pub mod intent;
mod neighbours;
mod preparation;
mod realized;
mod unit;

use std::collections::BTreeSet;
use std::io;

use cgward_host::cgroup::Cgroup;
use cgward_host::{Host, config};
use cgward_policy::config::{Config, Mode, Rule};
use cgward_policy::drift::DriftId;
use cgward_policy::finding::Subject;
use cgward_policy::limit::{self, Limit};
use cgward_policy::reconcile::{Action, Restrictions, reconcile};
use cgward_policy::rules::memory_shrink;
use cgward_policy::side_effects::Preserved;
use cgward_policy::table::Role;
use cgward_policy::unit::Unit;
use cgward_policy::verdict::Fault;

pub use self::failures::{Failures, UnitError, Withheld};
use self::files::{FileWrite, write_all};
pub use self::in_time::GROUNDS_WINDOW;
pub(crate) use self::neighbours::was_disturbed;
pub(crate) use self::preparation::UpdateLimits;
pub use self::realized::Realized;
use self::unit::Transaction;
use crate::memory;
use crate::observe::Observation;
use crate::ownership::main_path;

/// Why something is to be written. That decides which of the operator's settings can stop it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A command that an operator has typed, which audit does not stop.
    Fix,
    /// A repair that nobody has typed.
    Repair,
    /// The `durability` rule's. What a reload has reset is not lost to another writer, so
    /// `limit-lost` in `ignore` does not cover it.
    WriteBack { follows_reload: bool },
    /// A part of a create or an update that the runtime leaves to us. Half of one would leave the
    /// container without what it asked for, so only the mode in which it began counts.
    Request,
}

/// What the caller leaves out of a repair. The default leaves out nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope<'a> {
    /// Files to leave as they are, in the cgroup and in the unit.
    pub excluded: &'a [String],
    /// Only restore lost values, and do nothing about reloads.
    pub files_only: bool,
}

/// What the gate decided on, and what came of it. Each write has been read back.
#[derive(Debug, Default)]
pub struct Applied {
    pub actions: Vec<Action>,
    pub failures: Failures,
}

impl Applied {
    /// The fault, if a memory limit was left as it was because a lower one would kill.
    pub(crate) fn memory_fault(&self) -> Option<Fault> {
        let postponed = self.actions.iter().find_map(|action| match action {
            Action::PostponeMemory(fault) => fault.clone(),
            _ => None,
        });
        let withheld = self.failures.withheld().find_map(|why| match why {
            Withheld::WouldKill(_, fault) => Some(Fault::clone(fault)),
            _ => None,
        });
        postponed.or(withheld)
    }

    /// Why the target does not hold all that was wanted.
    pub(crate) fn problems(&self) -> Vec<String> {
        let postponed = self.actions.iter().filter_map(|action| match action {
            Action::PostponeMemory(Some(fault)) => {
                Some(format!("{}; {}", fault.asked, fault.wrong))
            }
            Action::PostponeMemory(None) => Some("the memory in use cannot be read".to_owned()),
            _ => None,
        });
        postponed.chain(self.failures.messages()).collect()
    }
}

/// For one piece of work on one target.
pub struct Gate<'a> {
    pub(crate) host: &'a dyn Host,
    purpose: Purpose,
    subject: &'a Subject,
    /// As it was when the work began.
    config: Config,
    realized: Option<&'a Realized>,
}

impl<'a> Gate<'a> {
    pub fn new(host: &'a dyn Host, purpose: Purpose, subject: &'a Subject, config: Config) -> Self {
        Self { host, purpose, subject, config, realized: None }
    }

    /// For one of many repairs in a row.
    #[must_use]
    pub fn among(self, realized: &'a Realized) -> Self {
        Self { realized: Some(realized), ..self }
    }

    /// The gate for putting right what this one's own write has overwritten, which no setting stops.
    pub(crate) fn for_putting_right(&self) -> Self {
        Self::new(self.host, Purpose::Request, self.subject, Config::default())
    }

    /// What the target needs, less what the operator has accepted.
    pub fn actions(&self, target: &Observation, scope: Scope<'_>) -> Vec<Action> {
        let Scope { excluded, files_only } = scope;
        let ignore = &self.ignored(&self.config, target);
        reconcile(&target.wanted, &target.snapshot, Restrictions { ignore, excluded, files_only })
    }

    /// The files that a repair would change, in the cgroup or in the unit.
    pub fn files_to_repair(&self, target: &Observation, scope: Scope<'_>) -> BTreeSet<String> {
        let actions = self.actions(target, scope);
        actions.iter().filter_map(Action::changed_file).map(str::to_owned).collect()
    }

    /// Whether it was already sure, when the work began, that nothing would be written.
    pub fn only_audits(&self) -> bool {
        self.audits(&self.config)
    }

    /// Makes the target's files and its unit hold what is wanted, and leaves all else as it was.
    pub async fn apply(&self, target: &Observation, scope: Scope<'_>) -> Applied {
        let actions = self.actions(target, scope);
        let _deferred = self.host.defer_signals();
        let failures = Transaction::run(self, target, &actions).await;
        Applied { actions, failures }
    }

    /// The same for a target that was observed without its unit, which takes no call.
    pub(crate) fn apply_to_files(&self, target: &Observation) -> Applied {
        let actions = self.actions(target, Scope::default());
        let writes = self.write_files(target, &limits_to_write(&actions), None);
        Applied { actions, failures: Failures { writes, ..Failures::default() } }
    }

    /// `called` has the states that our own call may have given the unit, if there was one.
    /// Returns the writes that failed, by file name.
    fn write_files(
        &self,
        target: &Observation,
        limits: &[&Limit],
        called: Option<&[Unit]>,
    ) -> Vec<(String, io::Error)> {
        let snapshot = &target.snapshot;
        let units = called.unwrap_or(snapshot.saved.as_slice());
        let write = |limit: &&Limit| {
            let seen = limit::find(&snapshot.kernel, &limit.name)?;
            Some(FileWrite {
                cgroup: target.cgroup.cgroup.clone(),
                limit: (*limit).clone(),
                seen: Preserved::new(seen, units, &snapshot.node),
                unit_files: if called.is_some() {
                    Default::default()
                } else {
                    target.unit_files.clone()
                },
            })
        };
        let writes: Vec<FileWrite> = limits.iter().filter_map(write).collect();
        let failed = write_all(self.host, &snapshot.node, &writes, &|| self.check_grounds(target));
        failed.into_iter().map(|(write, error)| (write.limit.name.clone(), error)).collect()
    }

    /// Fails unless the target may still be written, and what is wanted of it is still the same.
    fn check_grounds(&self, target: &Observation) -> io::Result<()> {
        let latest = match self.purpose {
            Purpose::Request => &self.config,
            _ => &config::in_effect(self.host).config,
        };
        let withheld = if self.only_audits() || self.audits(latest) {
            Withheld::Audit
        } else if self.ignored(latest, target) != self.ignored(&self.config, target) {
            Withheld::Reconfigured
        } else if !target.cgroup.is_still_owned(self.host)? {
            Withheld::NotOwned
        } else if !target.records.are_current(self.host) {
            Withheld::Changed
        } else {
            return Ok(());
        };
        Err(withheld.into())
    }

    fn audits(&self, config: &Config) -> bool {
        match self.purpose {
            Purpose::Fix => false,
            Purpose::Repair | Purpose::Request => config.mode == Mode::Audit,
            Purpose::WriteBack { .. } => !config.action(Rule::Durability).enforces(),
        }
    }

    fn ignored(&self, config: &Config, target: &Observation) -> Vec<String> {
        if matches!(self.purpose, Purpose::Request | Purpose::WriteBack { follows_reload: true }) {
            return Vec::new();
        }
        let mut ignored = config.ignored_for(self.subject, target.cgroup.path());
        // That finding says that nothing writes a file back, so accepting it must not stop that.
        ignored.retain(|id| id != DriftId::UnitCannotHold.name());
        ignored
    }
}

fn limits_to_write(actions: &[Action]) -> Vec<&Limit> {
    let writes = actions.iter().filter_map(|action| match action {
        Action::Write(limit) => Some(limit),
        _ => None,
    });
    writes.collect()
}

/// Fails if this is a memory limit below what the cgroup holds. A kill cannot be put right.
fn ensure_no_kill(host: &dyn Host, cgroup: &Cgroup, limit: &Limit) -> io::Result<()> {
    let Some(bytes) = limit.value.number().filter(|_| limit.role == Role::MemoryLimit) else {
        return Ok(());
    };
    // One short file nearly always settles it.
    if memory::charged(host, cgroup)? <= bytes {
        return Ok(());
    }
    let usage = memory::usage(host, cgroup)?;
    match memory_shrink::check(std::slice::from_ref(limit), &usage, cgroup.version()) {
        Some(fault) => {
            Err(Withheld::WouldKill(main_path(cgroup).to_owned(), Box::new(fault)).into())
        }
        None => Ok(()),
    }
}
