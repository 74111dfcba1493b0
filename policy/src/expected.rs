//! What the kubelet is known to want of a cgroup above the containers, and the wanted values that
//! follow. Where nothing is known the unit stands in, since the kubelet gives it what it writes.

use std::collections::BTreeMap;

use crate::limit::{self, Limit};
use crate::node::Node;
use crate::snapshot::CgroupSnapshot;
use crate::table::Role;
use crate::unit::{Rewrite, Unit};
use crate::value::Value;
use crate::wanted::Wanted;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Expectation {
    #[default]
    Unknown,
    Unlimited,
    /// There is a limit, but its value is not sure.
    SomeLimit,
    /// The kubelet's settings give this value. The node may have changed since the kubelet applied
    /// them, so a cgroup that has another is reported and never changed.
    Configured(Value),
    /// Some kubelets set this value. A file that holds it is theirs, and any other says nothing.
    Possibly(Value),
    Exactly(Value),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Expected {
    pub cpu: Expectation,
    pub memory: Expectation,
    pub memory_high: Expectation,
    pub memory_min: Expectation,
    pub pids: Expectation,
    /// The bytes of each size, such as `2MB`, that the limit must at least allow.
    pub huge_pages: BTreeMap<String, u64>,
}

/// A limit that is not as expected in the file or the unit, and whose right value is not sure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mismatch {
    pub held: Limit,
    pub configured: Option<Value>,
}

impl Expected {
    /// What stays sure under a kubelet whose rules may have changed: that a limit exists, and that
    /// a pod needs its containers' huge pages. Any value then comes from the unit.
    #[must_use]
    pub fn for_newer_kubelet(mut self) -> Self {
        for expectation in [&mut self.cpu, &mut self.memory, &mut self.memory_high, &mut self.pids]
        {
            *expectation = match expectation {
                Expectation::Exactly(_) | Expectation::Configured(_) | Expectation::SomeLimit => {
                    Expectation::SomeLimit
                }
                _ => Expectation::Unknown,
            };
        }
        self
    }

    /// What to observe a cgroup against, so that the snapshot has all that a repair may need: the
    /// huge page files, and the memory in use, which is read only if the limit may be lowered.
    pub fn placeholders(&self, node: &Node) -> Vec<Limit> {
        let files = limit::affected_by_systemd(node).into_iter();
        files
            .filter(|file| file.role == Role::MemoryLimit)
            .chain(self.huge_page_limits(node))
            .collect()
    }

    pub fn wanted(&self, snapshot: &CgroupSnapshot) -> Wanted {
        let mut wanted = Wanted::default();
        for held in &snapshot.kernel {
            let Some(property) = held.file.property_name() else { continue };
            match (self.of(held), self.value_for(held, snapshot)) {
                (_, Some(limit)) => wanted.limits.push(limit),
                (Expectation::Unlimited, None) => {}
                // The kubelet may have asked for whatever the file holds.
                (_, None) => wanted.properties.push(property.to_owned()),
            }
        }
        let is_too_low = |needed: &Limit| {
            limit::find(&snapshot.kernel, &needed.name)
                .is_some_and(|held| held.value.is_below(&needed.value))
        };
        wanted.limits.extend(self.huge_page_limits(&snapshot.node).filter(is_too_low));
        wanted
    }

    pub fn mismatches(&self, snapshot: &CgroupSnapshot) -> Vec<Mismatch> {
        let mismatch = |held: &Limit| {
            let stands = self.value_for(held, snapshot).unwrap_or_else(|| held.clone());
            let configured = match self.of(held) {
                Expectation::SomeLimit if stands.is_unlimited() => None,
                Expectation::Configured(value) if stands != held.with(value.clone()) => {
                    Some(held.as_stored(value.clone()))
                }
                _ => return None,
            };
            Some(Mismatch { held: held.clone(), configured })
        };
        snapshot.kernel.iter().filter_map(mismatch).collect()
    }

    fn of(&self, file: &Limit) -> &Expectation {
        match file.role {
            Role::CpuQuota => &self.cpu,
            Role::MemoryLimit => &self.memory,
            Role::MemoryHigh => &self.memory_high,
            Role::MemoryMin => &self.memory_min,
            Role::PidsLimit => &self.pids,
            _ => &Expectation::Unknown,
        }
    }

    fn value_for(&self, held: &Limit, snapshot: &CgroupSnapshot) -> Option<Limit> {
        match self.of(held) {
            Expectation::Unlimited => None,
            Expectation::Exactly(value) => Some(held.with(value.clone())),
            Expectation::Configured(value) | Expectation::Possibly(value)
                if held.with(value.clone()) == *held =>
            {
                Some(held.clone())
            }
            _ => from_unit(held, snapshot),
        }
    }

    fn huge_page_limits(&self, node: &Node) -> impl Iterator<Item = Limit> {
        self.huge_pages.iter().filter_map(|(size, &bytes)| Limit::of_huge_pages(size, bytes, node))
    }
}

/// The value that the unit was given for a file, unless an administrator's drop-in decides it or
/// the unit's file has been edited since systemd loaded it.
fn from_unit(held: &Limit, snapshot: &CgroupSnapshot) -> Option<Limit> {
    let unit = snapshot.saved.as_ref();
    let unit = unit.filter(|unit| unit.has_setting_for(held) && unit.drop_in(held).is_none())?;
    let Rewrite::To(value) = unit.rewrite(held, &snapshot.node) else { return None };
    let is_loaded =
        |loaded: &Unit| loaded.rewrite(held, &snapshot.node) == Rewrite::To(value.clone());
    if !snapshot.loaded.as_ref().is_none_or(is_loaded) {
        return None;
    }
    // Up to 1.34 the kubelet writes the exact quota, and gives the unit the next whole percent.
    let pairs = value.bandwidth().zip(held.value.bandwidth());
    let is_rounded = pairs.is_some_and(|(of_unit, of_file)| of_unit.is_rounding_of(of_file));
    let limit = if is_rounded { held.clone() } else { held.with(value) };
    Some(limit).filter(|limit| !limit.is_unlimited() && limit.role != Role::CpuIdle)
}
