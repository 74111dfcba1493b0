//! Nodes that add other releases of containerd, runc and systemd.

use super::{CONTAINERD, CONTAINERD_2, Node, SYSTEM, V1};
use crate::cache::{self, Recipe};

const CONTAINERD_TESTS: Recipe = Recipe::new("containerd-tests", &["recipes/containerd-tests.sh"]);
/// What containerd's own tests and critest's AppArmor specs need.
const TRIXIE_FOR_TESTS: Recipe = cache::TRIXIE.of("apparmor,docker-registry,lsof,openssl");
const RUST_SHIM: Recipe = Recipe::new("rust-shim", &["recipes/rust-shim.sh"]).of("0.2.0");
const IDLE_SERVICES: &str = include_str!("../../guest/setup/idle-services.sh");

pub const CONTAINERD_2_0: Node = Node {
    name: "containerd-2.0",
    about: "cgroup v2, systemd 257, containerd 2.0, runc 1.4 (Debian 13)",
    suite: TRIXIE_FOR_TESTS,
    programs: &[cache::CONTAINERD_2_0, CONTAINERD_TESTS.of(cache::CONTAINERD_2_0.variant)],
    configure: &[
        SYSTEM,
        CONTAINERD,
        IDLE_SERVICES,
        "ln -f /lab/containerd-2.0/* /usr/bin/; ln -f /lab/runc/runc /usr/sbin/runc",
    ],
    ..CONTAINERD_2
};

pub const CONTAINERD_2_0_ON_V1: Node = Node {
    name: "v1-2.0",
    about: "cgroup v1, systemd 252, containerd 2.0 (Debian 12)",
    programs: &[cache::CONTAINERD_2_0],
    configure: &["ln -f /lab/containerd-2.0/* /usr/bin/", SYSTEM, CONTAINERD],
    after_install: CONTAINERD_2.after_install,
    ..V1
};

pub const CONTAINERD_2_4: Node = Node {
    name: "containerd-2.4",
    about: "cgroup v2, systemd 257, containerd 2.4, runc 1.5, AppArmor (Debian 13)",
    suite: TRIXIE_FOR_TESTS,
    kernel_arguments: "apparmor=1",
    programs: &[
        cache::CONTAINERD_2_4,
        CONTAINERD_TESTS.of(cache::CONTAINERD_2_4.variant),
        cache::RUNC_1_5,
    ],
    configure: &[
        SYSTEM,
        CONTAINERD,
        IDLE_SERVICES,
        "ln -f /lab/containerd-2.4/* /usr/bin/; ln -f /lab/runc-1.5/runc /usr/sbin/runc",
    ],
    ..CONTAINERD_2
};

/// Debian 11's own containerd, runc and crun are older than any that cgward supports.
pub const SYSTEMD_247: Node = Node {
    name: "v2-247",
    about: "cgroup v2, systemd 247, containerd 2.2, runc 1.4 (Debian 11)",
    suite: Recipe { name: "bullseye", ..cache::TRIXIE },
    programs: &[cache::CONTAINERD_2_2],
    configure: &[
        "ln -f /lab/containerd-2.2/* /usr/bin/; ln -f /lab/runc/runc /usr/sbin/runc",
        SYSTEM,
        CONTAINERD,
        // Its CNI plugins know no later version.
        "sed -i s/1.0.0/0.4.0/ /etc/cni/net.d/10-lab.conflist",
    ],
    ..CONTAINERD_2
};

/// Debian's testing suite is not pinned: the node has what the suite had when the cache was filled.
pub const FORKY: Node = Node {
    name: "forky",
    about: "cgroup v2, the systemd and containerd of Debian testing, runc 1.6",
    suite: Recipe { name: "forky", ..cache::TRIXIE }.of("bsdutils"),
    programs: &[cache::RUNC_1_6],
    configure: &[SYSTEM, CONTAINERD, "ln -f /lab/runc-1.6/runc /usr/sbin/runc"],
    ..CONTAINERD_2
};

pub const BENCH: Node = Node {
    name: "bench",
    one_host_thread: true,
    about: "cgroup v2, systemd 257, containerd 2.4 with its Rust shim, runc 1.5 (Debian 13)",
    programs: &[cache::CONTAINERD_2_4, cache::RUNC_1_5, RUST_SHIM],
    configure: &[SYSTEM, CONTAINERD, include_str!("../../guest/setup/bench.sh")],
    ..CONTAINERD_2
};
