//! Looks at the cgroups above a container's place, and enables controllers in them.

use std::collections::BTreeSet;
use std::fs;
use std::io;

use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::limit::{controller_of, weight_file};
use cgward_policy::node::{Ancestor, Ancestry, Ceiling, Node};
use cgward_policy::path::Location;
use cgward_policy::rules::delegation::Enable;
use cgward_policy::rules::verify::is_file_name;
use cgward_policy::spec::LinuxResources;
use cgward_policy::table;

use crate::cgroup::{Cgroup, Mounts};
use crate::group::read_v1_bandwidth;
use crate::unit_files::UnitFiles;

/// How many of the root's children to try, for one that shows a controller's files.
const PROBES: usize = 32;

/// What cannot be read is left unknown, and no rule acts on that.
pub fn observe(
    mounts: &Mounts,
    location: Option<&Location>,
    resources: &LinuxResources,
    node: &Node,
) -> Ancestry {
    if node.rootless {
        return Ancestry::default();
    }
    let paths: Vec<&str> = location.into_iter().flat_map(Location::ancestors).collect();
    let root = mounts.cgroup("/");
    let mut ancestry = Ancestry::default();
    match node.cgroup {
        V1 => {
            let controllers = table::files(V1).map(|(file, _)| controller_of(file.name));
            ancestry.available = Some(
                controllers.filter(|name| root.path(name).is_some()).map(str::to_owned).collect(),
            );
            ancestry.cpu_ceiling = paths.iter().rev().find_map(|path| ceiling(mounts, path));
        }
        V2 => {
            ancestry.available = names(&root, "cgroup.controllers");
            let units =
                location.is_some_and(|location| location.unit.is_some()).then(UnitFiles::live);
            ancestry.ancestors =
                paths.iter().map(|path| ancestor(mounts, path, units.as_ref())).collect();
        }
    }
    let keys = resources.unified().iter().flatten().map(|(key, _)| key.as_str());
    let weight = resources.block_io().is_some().then(|| weight_file(node.cgroup));
    let asked = keys.filter(|key| node.cgroup == V2 && is_file_name(key)).chain(weight);
    ancestry.lacking =
        asked.filter(|name| lacks(mounts, &ancestry, &paths, name)).map(str::to_owned).collect();
    ancestry
}

fn names(cgroup: &Cgroup, file: &str) -> Option<BTreeSet<String>> {
    Some(cgroup.read(file).ok()?.split_whitespace().map(str::to_owned).collect())
}

fn ceiling(mounts: &Mounts, path: &str) -> Option<Ceiling> {
    let bandwidth = read_v1_bandwidth(&mounts.cgroup(path))
        .ok()?
        .bandwidth()
        .filter(|pair| pair.is_limited())?;
    Some(Ceiling { path: path.to_owned(), bandwidth })
}

fn ancestor(mounts: &Mounts, path: &str, units: Option<&UnitFiles>) -> Ancestor {
    let cgroup = mounts.cgroup(path);
    let enabled = names(&cgroup, "cgroup.subtree_control");
    // Only the host's root has no type, and a cgroup that passes memory on can hold no process.
    let occupied = enabled.as_ref().is_some_and(|enabled| !enabled.contains("memory"))
        && cgroup.read("cgroup.type").is_ok_and(|kind| {
            kind.trim() != "domain"
                || cgroup.read("cgroup.procs").is_ok_and(|pids| !pids.trim().is_empty())
        });
    let disabled =
        units.and_then(|units| units.load(slice_of(path)).ok()).map(|unit| unit.disabled);
    Ancestor { path: path.to_owned(), enabled, occupied, disabled: disabled.unwrap_or_default() }
}

/// The slice whose cgroup is at this path.
pub fn slice_of(path: &str) -> &str {
    path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("-.slice")
}

/// Whether a cgroup that would have the file, if this kernel had it, does not.
fn lacks(mounts: &Mounts, ancestry: &Ancestry, ancestors: &[&str], name: &str) -> bool {
    let controller = controller_of(name);
    let offered =
        ancestry.available.as_ref().is_none_or(|available| available.contains(controller));
    if !offered && table::files(mounts.version()).any(|(file, _)| file.is_named(name)) {
        // `delegation` says more about that.
        return false;
    }
    let children =
        mounts.cgroup("/").dir(controller).into_iter().flat_map(fs::read_dir).flatten().flatten();
    let children =
        children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).take(PROBES);
    let others = children.map(|entry| format!("/{}", entry.file_name().to_string_lossy()));
    let candidates = ancestors.iter().skip(1).map(|&path| path.to_owned()).chain(others);
    let shows = |cgroup: &Cgroup| match mounts.version() {
        V1 => cgroup.dir(controller).is_some_and(|dir| dir.is_dir()),
        V2 => names(cgroup, "cgroup.controllers")
            .is_some_and(|has| !offered || has.contains(controller)),
    };
    let probe = candidates.map(|path| mounts.cgroup(&path)).find(shows);
    probe
        .and_then(|cgroup| cgroup.file(name).ok())
        .is_some_and(|file| matches!(file.try_exists(), Ok(false)))
}

/// systemd cannot take a controller from a cgroup while a child passes it on, so going down to
/// the container's parent also holds it in the root.
pub fn enable(mounts: &Mounts, steps: &[Enable]) -> io::Result<()> {
    for Enable { path, controllers } in steps {
        let cgroup = mounts.cgroup(path);
        cgroup.dir("").map_or(Ok(()), fs::create_dir_all)?;
        let additions: Vec<String> = controllers.iter().map(|name| format!("+{name}")).collect();
        cgroup.write("cgroup.subtree_control", &additions.join(" "))?;
    }
    Ok(())
}
