//! Where the cgroup hierarchies are mounted.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use cgward_policy::CgroupVersion;
use cgward_policy::mount_options::MountOptions;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use procfs_core::process::MountInfo;

const ROOT: &str = "/sys/fs/cgroup";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Mount {
    /// Empty for the unified hierarchy, which serves them all.
    pub controllers: Vec<String>,
    pub point: PathBuf,
    /// The cgroup at the mount point: not `/` in a nested node without a cgroup namespace.
    pub root: String,
}

impl Mount {
    pub fn serves(&self, controller: &str) -> bool {
        self.controllers.is_empty() || self.controllers.iter().any(|name| name == controller)
    }
}

/// The hierarchies that hold a node's controllers.
#[derive(Clone, Debug)]
pub struct Mounts {
    pub(super) version: CgroupVersion,
    pub(super) all: Vec<Arc<Mount>>,
}

impl Mounts {
    /// This node's, looked up once.
    pub fn live() -> io::Result<&'static Self> {
        static LIVE: OnceLock<Mounts> = OnceLock::new();
        if let Some(mounts) = LIVE.get() {
            return Ok(mounts);
        }
        let mounts = if statfs(ROOT)?.filesystem_type() == CGROUP2_SUPER_MAGIC {
            Self::unified(ROOT)
        } else {
            Self::legacy(
                &fs::read_to_string("/proc/self/cgroup")?,
                BufReader::new(File::open("/proc/self/mountinfo")?),
            )
        };
        Ok(LIVE.get_or_init(|| mounts))
    }

    /// A cgroup v2 tree at this directory.
    pub fn unified(point: impl Into<PathBuf>) -> Self {
        let mount = Mount { controllers: Vec::new(), point: point.into(), root: "/".to_owned() };
        Self { version: CgroupVersion::V2, all: vec![Arc::new(mount)] }
    }

    /// The first mount of each v1 hierarchy. Stops there: a busy node has thousands of later mounts.
    pub fn legacy(membership: &str, mountinfo: impl BufRead) -> Self {
        let mut wanted: Vec<&str> = super::memberships(membership)
            .map(|(controllers, _)| controllers)
            .filter(|controllers| !controllers.is_empty() && !controllers.starts_with("name="))
            .collect();
        let mut all = Vec::new();
        let mut lines = mountinfo.split(b'\n').map_while(Result::ok);
        while !wanted.is_empty()
            && let Some(line) = lines.next()
        {
            let line = String::from_utf8_lossy(&line);
            let Some(Ok(info)) = line.contains(" - cgroup ").then(|| MountInfo::from_line(&line))
            else {
                continue;
            };
            let mounted = |controllers: &&str| {
                controllers.split(',').all(|name| info.super_options.contains_key(name))
            };
            if let Some(index) = wanted.iter().position(mounted) {
                let controllers = wanted.swap_remove(index).split(',').map(str::to_owned).collect();
                all.push(Arc::new(Mount { controllers, point: info.mount_point, root: info.root }));
            }
        }
        Self { version: CgroupVersion::V1, all }
    }

    pub fn version(&self) -> CgroupVersion {
        self.version
    }
}

/// Every mount of cgroup2 shows the same options, so the first will do.
pub fn mount_options() -> io::Result<MountOptions> {
    for line in BufReader::new(File::open("/proc/self/mounts")?).split(b'\n') {
        let line = line?;
        if let [_, _, "cgroup2", options, ..] =
            String::from_utf8_lossy(&line).split(' ').collect::<Vec<_>>()[..]
        {
            let features = fs::read_to_string("/sys/kernel/cgroup/features")?;
            return Ok(MountOptions::new(options, &features));
        }
    }
    Ok(MountOptions::default())
}
