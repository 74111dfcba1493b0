//! Nodes where the system's systemd does not own the containers' cgroups.

use super::{CONTAINERD, CONTAINERD_2, Node, SYSTEM, V2};
use crate::cache;

pub const NO_SYSTEMD: Node = Node {
    name: "no-systemd",
    about: "cgroup v2, busybox as init, containerd 1.7 (Debian 13)",
    has_systemd: false,
    configure: &[SYSTEM, CONTAINERD, include_str!("../../guest/setup/no-systemd.sh")],
    ..V2
};

pub const NESTED: Node = Node {
    name: "nested",
    about: "v2 inside a cgroup namespace that has only cpu, memory and pids, as under kind",
    configure: &[SYSTEM, CONTAINERD, include_str!("../../guest/setup/nested.sh")],
    ..V2
};

pub const ROOTLESS: Node = Node {
    name: "rootless",
    about: "as containerd-2, with what a user needs to run a containerd of their own",
    suite: cache::TRIXIE.of("dbus-user-session,rootlesskit,uidmap"),
    ..CONTAINERD_2
};
