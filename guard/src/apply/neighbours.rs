//! The cgroups that a call to systemd can disturb: what they hold before it, and putting that back.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;

use cgward_host::cgroup::Cgroup;
use cgward_host::unit_files::UnitFiles;
use cgward_host::{Host, UnitManager};
use cgward_policy::devices::{self, Grant};
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Node;
use cgward_policy::path::slice_of;
use cgward_policy::side_effects::Preserved;
use cgward_policy::unit::{Defaults, Unit};
use serde::{Deserialize, Serialize};

use super::files::{FileWrite, write_all};
use super::in_time::{Checks, NO_CHECK};
use super::{UnitError, Withheld};
use crate::cgroup_files::{is_gone, read_if_present, usable_devices};
use crate::observe::unlisted_devices;
use crate::ownership::main_path;
use crate::stamps::Stamps;

/// A cgroup that another program changes while it is being restored is looked at again.
const PASSES: usize = 3;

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
    /// A neighbour's, from before the call. Whoever sets a property of its unit makes systemd
    /// rewrite its files anyway, and may be asking for the very values that the unit had.
    #[serde(skip)]
    unit_files: Stamps,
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
            unit_files: Stamps::default(),
        })
    }

    /// Keeps only what is at risk from these states of its unit.
    pub fn forget_all_but(&mut self, units: &[Unit], node: &Node) {
        let limits =
            self.files.iter().filter_map(|it| Limit::new(&it.file, it.value.clone(), node));
        self.files = files_at_risk(node, &Vec::from_iter(limits), units);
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
///
/// It leaves out those in `safe`, and adds to that each slice that has nothing to lose.
pub async fn at_risk(
    host: &dyn Host,
    manager: &dyn UnitManager,
    node: &Node,
    own: &Cgroup,
    defaults: Defaults,
    safe: &mut BTreeSet<String>,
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
        if !safe.contains(&path) {
            match look(&path)? {
                Some(neighbour) => first_look.push(neighbour),
                // A scope may be a container that its runtime is still setting up.
                None => safe.extend(path.ends_with(".slice").then_some(path)),
            }
        }
    }
    // systemd saves a unit before it writes the unit's cgroup. A neighbour that is being started or
    // resized therefore seems at risk for a moment, and restoring it would undo its new limits.
    manager.finish_queued_work().await.map_err(UnitError::Failed)?;
    let mut preserved = Vec::new();
    for earlier in first_look {
        let unit_files = Stamps::of_unit(host, earlier.unit.as_deref());
        if let Some(mut neighbour) = look(&earlier.path)? {
            // Putting devices back sets a property too.
            if neighbour.devices.is_empty() {
                neighbour.unit_files = unit_files;
            }
            neighbour.files.retain(|file| earlier.files.contains(file));
            preserved.push(neighbour);
        }
    }
    Ok(preserved)
}

/// The paths of the units that systemd realizes together with `own`, the deepest first.
fn family_of(host: &dyn Host, own: &Cgroup) -> io::Result<Vec<String>> {
    let mut family = Vec::new();
    for ancestor in own.ancestors() {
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
    let mut files = files_at_risk(node, &held, &[unit]);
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
pub fn files_at_risk(node: &Node, limits: &[Limit], units: &[Unit]) -> Vec<Preserved> {
    let preserved = limits.iter().map(|limit| Preserved::new(limit, units, node));
    preserved.filter(Preserved::is_at_risk).collect()
}

/// Puts back what the repair has disturbed, and returns what could not be put back.
pub async fn restore(host: &dyn Host, node: &Node, preserved: &[PreservedCgroup]) -> Vec<String> {
    let mut failures = Vec::new();
    let failure = |each: &PreservedCgroup, error| format!("cannot restore {}: {error}", each.path);
    // Devices come first: restoring them makes systemd rewrite that cgroup's files once more.
    for each in preserved.iter().filter(|each| !each.devices.is_empty()) {
        failures.extend(restore_devices(host, node, each).await.err().map(|it| failure(each, it)));
    }
    let mut restored = Vec::new();
    for pass in 1..=PASSES {
        let (mut writes, mut unrestored) = (Vec::new(), Vec::new());
        for each in preserved {
            match disturbed_files(host, node, each, &restored) {
                Ok(found) => writes.extend(found),
                Err(error) => unrestored.push(failure(each, error)),
            }
        }
        let unwritten = write_all(host, node, &writes, NO_CHECK);
        let is_changed = |error| Withheld::of(error) == Some(&Withheld::Changed);
        let is_settled = !unwritten.iter().any(|(_, error)| is_changed(error))
            && writes.iter().all(|write| write.unit_files.are_current(host));
        if is_settled || pass == PASSES {
            // The workload may have grown into a raised memory limit since a repair was killed.
            let matters = |error| {
                !is_gone(error) && !matches!(Withheld::of(error), Some(Withheld::WouldKill(..)))
            };
            let unwritten = unwritten.iter().filter(|(_, error)| matters(error));
            failures.extend(
                unwritten.map(|(it, error)| format!("cannot restore {}: {error}", it.limit.name)),
            );
            failures.append(&mut unrestored);
            break;
        }
        let is_written =
            |write: &&FileWrite| unwritten.iter().all(|it| !std::ptr::eq(it.0, *write));
        let written = writes.iter().filter(is_written);
        restored
            .extend(written.map(|it| (main_path(&it.cgroup).to_owned(), it.limit.name.clone())));
    }
    failures
}

/// A device filter cannot be written back like a file. Only listing the devices restores them.
async fn restore_devices(host: &dyn Host, node: &Node, each: &PreservedCgroup) -> io::Result<()> {
    let (Some(cgroup), Some(unit)) = (each.cgroup(host)?, &each.unit) else { return Ok(()) };
    let revoked = devices::revoked(&each.devices, &usable_devices(host, &cgroup)?);
    match devices::unit_entries(&revoked, node) {
        Some(entries) if !entries.is_empty() => {
            let manager = host.connect_to_systemd().await?;
            Checks { grounds: NO_CHECK, last_look: NO_CHECK }
                .call(host, &*manager, unit, &[], &entries)
                .await
        }
        _ => Ok(()),
    }
}

/// `restored` names the cgroups and files that have just been put back. If a resize of one landed
/// between the last look and that write, its unit has the value to write now.
fn disturbed_files(
    host: &dyn Host,
    node: &Node,
    each: &PreservedCgroup,
    restored: &[(String, String)],
) -> io::Result<Vec<FileWrite>> {
    let Some(cgroup) = each.cgroup(host)? else { return Ok(Vec::new()) };
    let (unit, mut writes) = (each.unit.as_deref(), Vec::new());
    let unit_files = Stamps::of_unit(host, unit);
    let is_ours_to_restore = each.unit_files.are_current(host);
    for preserved in &each.files {
        let Some(limit) = Limit::new(&preserved.file, preserved.value.clone(), node) else {
            continue;
        };
        let Some(held) = read_if_present(host, &cgroup, &limit)? else { continue };
        let limit = if is_ours_to_restore && was_disturbed(host, node, unit, &held, preserved)? {
            Some(limit)
        } else if held == limit && restored.contains(&(each.path.clone(), limit.name.clone())) {
            let resized = load(host, unit)?.and_then(|it| preserved.resized_to(&held, &it, node));
            resized.map(|value| limit.with(value))
        } else {
            None
        };
        writes.extend(limit.map(|limit| FileWrite {
            cgroup: cgroup.clone(),
            limit,
            seen: Preserved::new(&held, &[], node),
            unit_files: unit_files.clone(),
        }));
    }
    Ok(writes)
}

/// Whether systemd, and nobody else, has changed a file that has just been read as `held`.
pub fn was_disturbed(
    host: &dyn Host,
    node: &Node,
    unit: Option<&str>,
    held: &Limit,
    preserved: &Preserved,
) -> io::Result<bool> {
    if held.value.includes(&preserved.value) {
        return Ok(false);
    }
    // Read after the file: a runtime changes the unit first, so a resize cannot slip between the two.
    match load(host, unit) {
        Err(error) if is_gone(&error) => Ok(false),
        unit => Ok(preserved.was_disturbed(held, unit?.as_ref(), node)),
    }
}

fn load(host: &dyn Host, unit: Option<&str>) -> io::Result<Option<Unit>> {
    unit.map(|name| UnitFiles::under(host, Path::new("/")).load(name)).transpose()
}
