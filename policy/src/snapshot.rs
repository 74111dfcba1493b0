//! What was observed of one cgroup and its unit, and what systemd will make of that.

use crate::CgroupVersion::{V1, V2};
use crate::bandwidth::Bandwidth;
use crate::devices::Grant;
use crate::limit::{self, Limit};
use crate::node::Node;
use crate::rules::memory_shrink::MemoryInUse;
use crate::table::Role;
use crate::unit::{Rewrite, Unit};
use crate::value::Value;

/// The v1 hierarchies with limits in which systemd creates and removes cgroups.
const V1_MANAGED: [&str; 4] = ["cpu", "memory", "pids", "blkio"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupSnapshot {
    pub node: Node,
    /// What each file holds. One that is neither here nor in `unreadable` does not exist.
    pub kernel: Vec<Limit>,
    /// Each file that could not be read, with the error.
    pub unreadable: Vec<(String, String)>,
    /// The unit as its files describe it, which is what the next reload loads.
    pub saved: Option<Unit>,
    /// The unit as systemd has it in memory.
    pub loaded: Option<Unit>,
    /// The limits are in a sub-cgroup of the unit's, which systemd leaves alone.
    pub nested: bool,
    /// The manager's `DefaultTasksMax`.
    pub default_tasks_max: Option<u64>,
    /// Each controller that a slice above will take away, with the file that says so.
    pub disabled: Vec<(String, String)>,
    /// On v1, the tightest CPU quota among the ancestors: now, and after the next reload.
    pub ceiling: Option<Bandwidth>,
    pub ceiling_after_reload: Option<Bandwidth>,
    /// The devices that the cgroup was given and that its unit does not list.
    pub devices_at_risk: Vec<Grant>,
    /// Read only if the memory limit is above what is wanted.
    pub memory: Option<MemoryInUse>,
}

/// A file after systemd's next reload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AfterReload {
    Holds(Value),
    /// The file goes, with its controller.
    Gone,
    Unknown,
}

impl CgroupSnapshot {
    /// A cgroup with these files, and nothing else known.
    pub fn of_files(node: Node, kernel: Vec<Limit>) -> Self {
        Self {
            node,
            kernel,
            unreadable: Vec::new(),
            saved: None,
            loaded: None,
            nested: false,
            default_tasks_max: None,
            disabled: Vec::new(),
            ceiling: None,
            ceiling_after_reload: None,
            devices_at_risk: Vec::new(),
            memory: None,
        }
    }

    /// The unit that systemd writes this cgroup's files from.
    pub fn managing_unit(&self) -> Option<&Unit> {
        self.saved.as_ref().filter(|_| !self.nested)
    }

    /// The unit file whose `DisableControllers=` will remove this cgroup file.
    pub fn disabled_by(&self, file: &Limit) -> Option<&String> {
        let can_be_removed = match self.node.cgroup {
            V1 => self.saved.is_some() && V1_MANAGED.contains(&file.controller()),
            // The kernel keeps a controller that the scope passes on to a sub-cgroup.
            V2 => self.managing_unit().is_some(),
        };
        let mut disabled = self.disabled.iter().filter(|_| can_be_removed);
        disabled.find(|(controller, _)| controller == file.controller()).map(|(_, path)| path)
    }

    pub fn after_reload(&self, held: &Limit) -> AfterReload {
        if self.disabled_by(held).is_some() {
            return AfterReload::Gone;
        }
        match self.managing_unit().map(|unit| unit.rewrite(held, &self.node)) {
            Some(Rewrite::To(value)) if self.kernel_accepts(held, &value) => {
                AfterReload::Holds(held.value.overwritten(value))
            }
            Some(Rewrite::Unknown) => AfterReload::Unknown,
            _ => AfterReload::Holds(held.value.clone()),
        }
    }

    /// Whether the kernel accepts systemd's write of `value`. systemd only logs a refused write.
    pub fn kernel_accepts(&self, file: &Limit, value: &Value) -> bool {
        let other = |role| limit::number(&self.kernel, role);
        match value {
            Value::Cpus(list) => !list.is_empty(),
            Value::Bandwidth(pair) if pair.is_limited() => {
                !pair.is_above(self.ceiling_after_reload)
                    && other(Role::CpuBurst).is_none_or(|burst| burst <= pair.quota)
            }
            Value::Number(memory) if file.role == Role::MemoryLimit && self.node.cgroup == V1 => {
                other(Role::SwapLimit).is_none_or(|with_swap| *memory <= with_swap)
            }
            _ => true,
        }
    }

    /// The limit, with a CPU pair rounded up to one that the unit can keep, if the ancestors allow.
    pub fn stable(&self, limit: &Limit) -> Limit {
        let ceilings = self.ceiling.into_iter().chain(self.ceiling_after_reload);
        let ceiling = ceilings.min_by(|a, b| a.compare(*b));
        let stable = limit
            .value
            .bandwidth()
            .filter(|_| self.managing_unit().is_some())
            .and_then(|pair| pair.stable(self.node.systemd, ceiling));
        stable.map_or_else(|| limit.clone(), |pair| limit.with(Value::Bandwidth(pair)))
    }
}
