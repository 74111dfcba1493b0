//! The cgroups that a call to systemd can disturb: what they hold before it, and putting that back.

use std::io::{self, ErrorKind};
use std::path::Path;

use cgward_host::cgroup::Cgroup;
use cgward_host::unit_files::UnitFiles;
use cgward_host::{Host, UnitManager};
use cgward_policy::devices::{self, Grant};
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Node;
use cgward_policy::path::slice_of;
use cgward_policy::rules::memory_shrink;
use cgward_policy::side_effects::Preserved;
use cgward_policy::table::Role;
use cgward_policy::unit::{Defaults, Unit};
use serde::{Deserialize, Serialize};

use crate::apply::UnitError;
use crate::cgroup_files::{is_gone, memory_usage, read_if_present, usable_devices, write_all};
use crate::observe::unlisted_devices;
use crate::ownership::main_path;

/// What one cgroup must still have after a repair.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PreservedCgroup {
    pub path: String,
    /// Tells it from a later cgroup of the same name.
    pub inode: u64,
    pub unit: Option<String>,
    pub files: Vec<Preserved>,
    /// The devices that it can use and that its unit does not list.
    pub devices: Vec<Grant>,
}

impl PreservedCgroup {
    pub fn new(
        host: &dyn Host,
        cgroup: &Cgroup,
        unit: Option<&str>,
        files: Vec<Preserved>,
    ) -> io::Result<Self> {
        Ok(Self {
            path: main_path(cgroup).to_owned(),
            inode: inode_of(host, cgroup)?,
            unit: unit.map(str::to_owned),
            files,
            devices: Vec::new(),
        })
    }

    /// `None` if the cgroup has been removed since.
    pub fn cgroup(&self, host: &dyn Host) -> io::Result<Option<Cgroup>> {
        let cgroup = host.mounts()?.cgroup(&self.path);
        match inode_of(host, &cgroup) {
            Err(error) if is_gone(&error) => Ok(None),
            inode => Ok((inode? == self.inode).then_some(cgroup)),
        }
    }
}

/// On v1, systemd gives a unit a cgroup only in the hierarchies that it needs.
fn inode_of(host: &dyn Host, cgroup: &Cgroup) -> io::Result<u64> {
    let mut inode = Err(ErrorKind::NotFound.into());
    for directory in ["pids", "memory", "cpu"].into_iter().filter_map(|name| cgroup.dir(name)) {
        inode = host.inode(&directory).map(|(_, inode)| inode);
        if !inode.as_ref().is_err_and(is_gone) {
            break;
        }
    }
    inode
}

/// Everything that systemd would change in the slices above `own` and in their other children.
pub async fn at_risk(
    host: &dyn Host,
    manager: &dyn UnitManager,
    node: &Node,
    own: &Cgroup,
    defaults: Defaults,
) -> Result<Vec<PreservedCgroup>, UnitError> {
    let units = UnitFiles::under(host, Path::new("/"));
    let look = |path: &str| {
        let (name, cgroup) = (slice_of(path), host.mounts()?.cgroup(path));
        let unit = units.load(name).map(|unit| unit.with_defaults(name, defaults));
        match unit
            .map_err(UnitError::from)
            .and_then(|unit| of_unit(host, node, &cgroup, name, unit))
        {
            // It is not one of this manager's units, or it has just ended.
            Err(UnitError::NeighboursUnknown(error)) if is_gone(&error) => Ok(None),
            neighbour => neighbour,
        }
    };
    let mut first_look = Vec::new();
    for path in family_of(host, own)? {
        first_look.extend(look(&path)?);
    }
    // systemd saves a unit before it writes the unit's cgroup. A neighbour that is being started or
    // resized therefore seems at risk for a moment, and restoring it would undo its new limits.
    manager.finish_queued_work().await.map_err(UnitError::Failed)?;
    let mut preserved = Vec::new();
    for earlier in first_look {
        if let Some(mut neighbour) = look(&earlier.path)? {
            neighbour.files.retain(|file| earlier.files.contains(file));
            preserved.push(neighbour);
        }
    }
    Ok(preserved)
}

/// The paths of the units that systemd realizes together with `own`, the deepest first.
fn family_of(host: &dyn Host, own: &Cgroup) -> io::Result<Vec<String>> {
    let mut family = Vec::new();
    for ancestor in std::iter::successors(own.parent(), Cgroup::parent) {
        let Some(directory) = ancestor.dir("pids").or(ancestor.dir("memory")) else { continue };
        let units = host.list(&directory)?.into_iter().filter(|entry| {
            entry.is_directory
                && [".slice", ".scope", ".service"].iter().any(|kind| entry.name.ends_with(kind))
        });
        let parent = main_path(&ancestor).trim_end_matches('/');
        family.extend(units.map(|entry| format!("{parent}/{}", entry.name)));
    }
    family.retain(|path| path != main_path(own));
    Ok(family)
}

fn of_unit(
    host: &dyn Host,
    node: &Node,
    cgroup: &Cgroup,
    name: &str,
    unit: Unit,
) -> Result<Option<PreservedCgroup>, UnitError> {
    let unlisted = match unlisted_devices(host, cgroup, &unit) {
        Err(error) if is_gone(&error) => Default::default(),
        unlisted => unlisted?,
    };
    if devices::unit_entries(&unlisted.given, node).is_none() {
        return Err(UnitError::WouldRevoke(devices::list(&unlisted.given) + " of " + name));
    }
    let mut devices = unlisted.all;
    devices.retain(|&grant| devices::unit_entries(&[grant], node).is_some());
    let held = held_files(host, node, cgroup)?;
    let mut files = files_at_risk(host, node, cgroup, &held, &[unit])?;
    files.retain(|file| !file.is_refused_to_systemd(&held, node));
    if files.is_empty() && devices.is_empty() {
        return Ok(None);
    }
    Ok(Some(PreservedCgroup { devices, ..PreservedCgroup::new(host, cgroup, Some(name), files)? }))
}

/// What each file that systemd writes holds now.
pub fn held_files(host: &dyn Host, node: &Node, cgroup: &Cgroup) -> io::Result<Vec<Limit>> {
    let files = limit::affected_by_systemd(node);
    files.iter().filter_map(|file| read_if_present(host, cgroup, file).transpose()).collect()
}

/// Those of `limits` that systemd would overwrite from any of these states of the cgroup's unit.
/// Fails if it would lower the memory limit so far that the kernel kills: that cannot be put back.
pub fn files_at_risk(
    host: &dyn Host,
    node: &Node,
    cgroup: &Cgroup,
    limits: &[Limit],
    units: &[Unit],
) -> Result<Vec<Preserved>, UnitError> {
    let mut at_risk = Vec::new();
    for limit in limits {
        let preserved = Preserved::new(limit, units, node);
        if limit.role == Role::MemoryLimit
            && let Some(written) = preserved.unit_values.last().filter(|v| v.is_below(&limit.value))
            && would_kill(host, cgroup, &limit.with(written.clone()))?
        {
            return Err(UnitError::WouldKill(main_path(cgroup).to_owned()));
        }
        at_risk.extend(preserved.is_at_risk().then_some(preserved));
    }
    Ok(at_risk)
}

fn would_kill(host: &dyn Host, cgroup: &Cgroup, memory_limit: &Limit) -> io::Result<bool> {
    let usage = memory_usage(host, cgroup)?;
    Ok(memory_shrink::check(std::slice::from_ref(memory_limit), &usage, cgroup.version()).is_some())
}

/// Puts back what the repair has disturbed, and returns what could not be put back.
pub async fn restore(host: &dyn Host, node: &Node, preserved: &[PreservedCgroup]) -> Vec<String> {
    let mut failures = Vec::new();
    let mut failed = |each: &PreservedCgroup, error: io::Error| {
        failures.push(format!("cannot restore {}: {error}", each.path));
    };
    // Devices come first: restoring them makes systemd rewrite that cgroup's files once more.
    for each in preserved.iter().filter(|each| !each.devices.is_empty()) {
        restore_devices(host, node, each).await.unwrap_or_else(|error| failed(each, error));
    }
    let mut writes = Vec::new();
    for each in preserved {
        writes.extend(
            disturbed_files(host, node, each)
                .map_err(|error| failed(each, error))
                .into_iter()
                .flatten(),
        );
    }
    let unwritten = write_all(host, writes.iter().map(|(cgroup, limit)| (cgroup, limit)));
    let unwritten = unwritten.into_iter().filter(|(_, error)| !is_gone(error));
    failures
        .extend(unwritten.map(|(limit, error)| format!("cannot restore {}: {error}", limit.name)));
    failures
}

/// A device filter cannot be written back like a file. Only listing the devices restores them.
async fn restore_devices(host: &dyn Host, node: &Node, each: &PreservedCgroup) -> io::Result<()> {
    let (Some(cgroup), Some(unit)) = (each.cgroup(host)?, &each.unit) else { return Ok(()) };
    let revoked = devices::revoked(&each.devices, &usable_devices(host, &cgroup)?);
    match devices::unit_entries(&revoked, node) {
        Some(entries) if !entries.is_empty() => {
            host.connect_to_systemd().await?.set_unit_properties(unit, &[], &entries).await
        }
        _ => Ok(()),
    }
}

fn disturbed_files(
    host: &dyn Host,
    node: &Node,
    each: &PreservedCgroup,
) -> io::Result<Vec<(Cgroup, Limit)>> {
    let Some(cgroup) = each.cgroup(host)? else { return Ok(Vec::new()) };
    let mut disturbed = Vec::new();
    for preserved in &each.files {
        let Some(limit) = Limit::new(&preserved.file, preserved.value.clone(), node) else {
            continue;
        };
        // The workload may have grown into a raised memory limit since a repair was killed.
        if was_disturbed(host, node, &cgroup, each.unit.as_deref(), &limit, preserved)?
            && !(limit.role == Role::MemoryLimit && would_kill(host, &cgroup, &limit)?)
        {
            disturbed.push((cgroup.clone(), limit));
        }
    }
    Ok(disturbed)
}

/// Whether systemd, and nobody else, has changed the file of `limit`.
pub fn was_disturbed(
    host: &dyn Host,
    node: &Node,
    cgroup: &Cgroup,
    unit: Option<&str>,
    limit: &Limit,
    preserved: &Preserved,
) -> io::Result<bool> {
    let held = read_if_present(host, cgroup, limit)?;
    let Some(held) = held.filter(|held| !held.value.includes(&limit.value)) else {
        return Ok(false);
    };
    // Read after the file: a runtime changes the unit first, so a resize cannot slip between the two.
    match unit.map(|name| UnitFiles::under(host, Path::new("/")).load(name)).transpose() {
        Err(error) if is_gone(&error) => Ok(false),
        unit => Ok(preserved.was_disturbed(&held, unit?.as_ref(), node)),
    }
}
