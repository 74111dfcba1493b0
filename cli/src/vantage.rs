//! Makes sure that a command which answers for the node sees the node. In a container it would read
//! the container's files, and find no events, no pods and no containerd.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use cgward_node::process::{Process, ProcessTable, is_own_pid_namespace};
use nix::sched::{CloneFlags, setns};

use crate::exit::Misuse;

/// Set in cgward's own image. Only there does a command enter the node unasked: in any other
/// container or chroot, the user may not mean the node at all.
const IN_OUR_IMAGE: &str = "CGWARD_IMAGE";
const PRIVILEGES: &str = "the pod needs hostPID, SYS_PTRACE, SYS_ADMIN and SYS_CHROOT";
const NAMESPACES: [(&str, CloneFlags); 2] =
    [("cgroup", CloneFlags::CLONE_NEWCGROUP), ("mnt", CloneFlags::CLONE_NEWNS)];

/// What a command must see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    /// Only what its arguments name.
    Nothing,
    /// It works anywhere, but takes its defaults from the node.
    NodeIfInReach,
    Node,
    /// The node of a containerd that the user has named, which vouches that there is one.
    NamedNode,
}

/// Enters the node from cgward's own image, or fails if this is any other container. The process
/// must still have one thread.
pub fn secure(needs: Needs) -> Result<()> {
    if needs == Needs::Nothing {
        return Ok(());
    }
    let is_our_image = std::env::var_os(IN_OUR_IMAGE).is_some();
    let difference = match Own::observe(Path::new("/proc")).difference(has_containerd) {
        None => return Ok(()),
        Some(Difference::Processes) if needs == Needs::NamedNode && !is_our_image => return Ok(()),
        Some(difference) => difference,
    };
    match needs {
        Needs::NodeIfInReach if is_our_image && difference != Difference::Processes => {
            // The command says which node it has assumed.
            let _ = enter_node();
            Ok(())
        }
        Needs::NodeIfInReach => Ok(()),
        _ if is_our_image => enter_node().map_err(|error| anyhow::anyhow!("{error:#}")),
        _ => bail!(
            "this is a container or a chroot, which {}; run cgward on the node, or through \
             `kubectl cgward`, or from a privileged pod with hostPID as `nsenter -t 1 -m -C cgward`; \
             for these files alone, give --sysroot /",
            difference.describe()
        ),
    }
}

/// Enters the namespaces of the node's first process. The kernel allows that only while this process
/// has one thread.
pub fn enter_node() -> Result<()> {
    let open = |name| {
        File::open(format!("/proc/1/ns/{name}"))
            .with_context(|| format!("cannot see the node; {PRIVILEGES}"))
    };
    if open("mnt")?.metadata()?.ino() == fs::metadata("/proc/self/ns/mnt")?.ino() {
        let message = format!("process 1 has the same mounts as this one; {PRIVILEGES}");
        return Err(Misuse(message).into());
    }
    for (name, kind) in NAMESPACES {
        setns(open(name)?, kind)
            .with_context(|| format!("cannot enter the node's {name} namespace; {PRIVILEGES}"))?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Difference {
    Files,
    Cgroups,
    Processes,
}

impl Difference {
    fn describe(self) -> &'static str {
        match self {
            Self::Files => "does not have the node's files",
            Self::Cgroups => "does not see the node's cgroups",
            Self::Processes => "sees no node's processes",
        }
    }
}

/// What this process does not share with the machine's first. What cannot be read counts as shared.
#[derive(Clone, Copy, Debug)]
struct Own {
    root: bool,
    cgroups: bool,
    /// A nested node, as under kind, has its own processes too, but also its own systemd.
    processes_without_systemd: bool,
}

impl Own {
    fn observe(proc: &Path) -> Self {
        let read = |path: &str| fs::read_to_string(proc.join(path)).unwrap_or_default();
        Self {
            root: shares_root(proc, 1) == Some(false),
            cgroups: read("1/cgroup").contains(":/.."),
            processes_without_systemd: is_own_pid_namespace(proc) && read("1/comm") != "systemd\n",
        }
    }

    fn difference(self, has_containerd: impl FnOnce(Self) -> bool) -> Option<Difference> {
        let found = [
            (self.root, Difference::Files),
            (self.cgroups, Difference::Cgroups),
            (self.processes_without_systemd, Difference::Processes),
        ];
        let (_, difference) = found.into_iter().find(|(is_own, _)| *is_own)?;
        (difference == Difference::Cgroups || !has_containerd(self)).then_some(difference)
    }
}

/// A containerd that belongs here makes this a node, whatever started it.
fn has_containerd(own: Own) -> bool {
    let runs_here = |daemon: &Process| shares_root(Path::new("/proc"), daemon.pid) != Some(false);
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let is_installed = std::env::split_paths(&search_path).any(|it| it.join("containerd").exists());
    (is_installed && !own.root) || ProcessTable::read().daemons().iter().any(runs_here)
}

/// Compares mount tables, which any user may read, unlike `/proc/PID/root`. A service with private
/// mounts has another mount namespace, but the same root.
fn shares_root(proc: &Path, pid: i32) -> Option<bool> {
    let root_of = |process: &str| {
        let table = fs::read(proc.join(process).join("mountinfo")).ok()?;
        let device_and_directory = |line: &str| {
            let fields: Vec<&str> = line.split(' ').collect();
            let [_, _, device, directory, "/", ..] = fields[..] else { return None };
            Some((device.to_owned(), directory.to_owned()))
        };
        Some(String::from_utf8_lossy(&table).lines().rev().find_map(device_and_directory))
    };
    Some(root_of("self")? == root_of(&pid.to_string())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISK: &str =
        "25 1 254:0 / / rw - ext4 /dev/vda rw\n26 25 0:22 / /run rw - tmpfs run rw\n";
    const PRIVATE: &str =
        "90 80 254:0 / / ro - ext4 /dev/vda rw\n91 90 0:40 / /tmp rw - tmpfs t rw\n";
    const IMAGE: &str =
        "70 60 0:55 / / ro - overlay overlay rw\n71 70 254:0 / /host rw - ext4 d rw\n";
    const CHROOT: &str = "40 25 0:21 / /proc rw - proc proc rw\n";

    /// A `/proc` in a PID namespace that is not the machine's first.
    fn difference(mounts: [&str; 2], init: &str, cgroup: &str, has: bool) -> Option<Difference> {
        let proc = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("self/mountinfo", mounts[0]),
            ("self/ns/pid", ""),
            ("1/mountinfo", mounts[1]),
            ("1/comm", &format!("{init}\n")),
            ("1/cgroup", &format!("0::{cgroup}\n")),
        ] {
            let path = proc.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Own::observe(proc.path()).difference(|_| has)
    }

    #[test]
    fn a_nested_node_and_a_service_with_private_mounts_are_the_node() {
        assert_eq!(difference([IMAGE, IMAGE], "systemd", "/init.scope", false), None);
        assert_eq!(difference([IMAGE, IMAGE], "k3s", "/init", true), None);
        assert_eq!(difference([PRIVATE, DISK], "systemd", "/init.scope", false), None);
        assert_eq!(difference([IMAGE, DISK], "init", "/", true), None);
    }

    #[test]
    fn a_container_or_a_chroot_is_not() {
        for (mounts, init, cgroup, has_containerd, expected) in [
            ([IMAGE, DISK], "systemd", "/../../init.scope", false, Difference::Files),
            ([CHROOT, DISK], "systemd", "/init.scope", false, Difference::Files),
            ([PRIVATE, DISK], "systemd", "/../../init.scope", true, Difference::Cgroups),
            ([IMAGE, IMAGE], "sleep", "/", false, Difference::Processes),
        ] {
            assert_eq!(difference(mounts, init, cgroup, has_containerd), Some(expected));
        }
    }
}
