//! The facts about this node that a plan depends on.

use std::fs;
use std::io;

use cgward_policy::node::{Node, Systemd};
use nix::unistd::{SysconfVar, geteuid, sysconf};

use crate::cgroup::Mounts;
use crate::systemd;

/// Asks systemd for its version only if `with_version`: only its own cgroups depend on that.
pub(crate) async fn observe(with_version: bool) -> io::Result<Node> {
    let systemd = match systemd::is_running() {
        false => Systemd::Absent,
        true if with_version => {
            systemd::version().await.ok().flatten().map_or(Systemd::Unversioned, Systemd::Version)
        }
        true => Systemd::Unversioned,
    };
    let node = Node::new(Mounts::live()?.version(), systemd);
    let page_size = sysconf(SysconfVar::PAGE_SIZE)?.and_then(|size| u64::try_from(size).ok());
    Ok(Node { page_size: page_size.unwrap_or(node.page_size), rootless: is_rootless(), ..node })
}

fn is_rootless() -> bool {
    let is_partial = |map: String| !map.split_whitespace().eq(["0", "0", "4294967295"]);
    !geteuid().is_root() || fs::read_to_string("/proc/self/uid_map").is_ok_and(is_partial)
}
