//! Proves that a cgroup is a target's own. Nothing is written without such a proof.

use std::io;
use std::path::Path;

use cgward_host::Host;
use cgward_host::cgroup::Cgroup;
use cgward_policy::level::CRUN_SUBGROUP;
use cgward_policy::limit::Limit;
use cgward_policy::path::Location;

const ALWAYS_PROVEN: [&str; 3] = ["memory", "cpu", "pids"];

/// The cgroup that carries a target's limits.
#[derive(Clone, Debug)]
pub struct OwnedCgroup {
    /// On v1, only in those hierarchies where the proof holds.
    pub(crate) cgroup: Cgroup,
    /// The unit of this cgroup or, if `nested`, of its parent.
    pub(crate) unit: Option<String>,
    pub(crate) nested: bool,
    /// The process whose being there is the proof. `None` if the cgroup's name is.
    pub(crate) pid: Option<i32>,
}

impl OwnedCgroup {
    /// The cgroup at `location`, if process `pid`, whose cgroup is `found`, is in or below it.
    /// Otherwise, the path at which the process is instead.
    ///
    /// On v1 that must hold for memory, cpu and pids, and for each controller of `limits`.
    pub fn of_process(
        pid: i32,
        found: &Cgroup,
        location: &Location,
        limits: &[Limit],
    ) -> Result<Self, String> {
        let needed = limits.iter().map(Limit::controller);
        let controllers = ALWAYS_PROVEN.into_iter().chain(needed);
        let paths: Vec<&str> = controllers.filter_map(|name| found.path(name)).collect();
        if let Some(elsewhere) = paths.iter().find(|path| location.within(path).is_none()) {
            return Err((*elsewhere).to_owned());
        }
        let is_in_subgroup = |path: &str| {
            let below = location.within(path).and_then(|own| path.strip_prefix(own));
            let below = below.and_then(|below| below.strip_prefix(CRUN_SUBGROUP));
            below.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let nested = location.unit.is_some() && paths.first().is_some_and(|p| is_in_subgroup(p));
        let cgroup = found.map_paths(|path| {
            let extra = if nested && is_in_subgroup(path) { CRUN_SUBGROUP.len() } else { 0 };
            path.get(..location.within(path)?.len() + extra)
        });
        Ok(Self { cgroup, unit: location.unit.clone(), nested, pid: Some(pid) })
    }

    /// A cgroup that is its target's by its name alone, such as a pod's.
    pub fn named(host: &dyn Host, location: &Location) -> io::Result<Self> {
        let cgroup = host.mounts()?.cgroup(&location.path);
        Ok(Self { cgroup, unit: location.unit.clone(), nested: false, pid: None })
    }

    /// Whether the proof still holds.
    pub(crate) fn is_still_owned(&self, host: &dyn Host) -> io::Result<bool> {
        let Some(pid) = self.pid else { return Ok(true) };
        let found = match cgroup_of(host, pid) {
            Err(_) if host.has_exited(pid) => return Ok(false),
            found => found?,
        };
        let paths = ALWAYS_PROVEN.map(|name| found.path(name).zip(self.cgroup.path(name)));
        Ok(paths.into_iter().flatten().all(|(found, own)| Path::new(found).starts_with(own)))
    }

    pub fn path(&self) -> &str {
        main_path(&self.cgroup)
    }

    /// The cgroup whose files systemd writes.
    pub(crate) fn unit_cgroup(&self) -> Cgroup {
        self.cgroup.parent().filter(|_| self.nested).unwrap_or_else(|| self.cgroup.clone())
    }
}

/// The path by which a cgroup is known. On v1 it is the same in every hierarchy, unless relative.
pub fn main_path(cgroup: &Cgroup) -> &str {
    cgroup.path("cpu").or(cgroup.path("memory")).unwrap_or_default()
}

/// `process` is a process id, or `self`.
pub fn cgroup_of(host: &dyn Host, process: impl std::fmt::Display) -> io::Result<Cgroup> {
    let membership = host.read_kernel_file(Path::new(&format!("/proc/{process}/cgroup")))?;
    Ok(host.mounts()?.cgroup_of(&membership))
}
