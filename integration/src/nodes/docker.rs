//! A node on which Docker Engine is containerd's client.

use super::{CONTAINERD, IMAGE, Node, SYSTEM, V2};
use crate::cache;

pub const DOCKER: Node = Node {
    name: "docker",
    about: "as v2, with Docker Engine 26",
    suite: cache::TRIXIE.of("docker.io,docker-cli"),
    programs: &[],
    configure: &[SYSTEM, CONTAINERD, include_str!("../../guest/setup/docker.sh")],
    prepare: &[
        IMAGE,
        "tar -C /lab/busybox -c . | docker import --change 'ENV PATH=/bin' - lab.test/busybox:1",
    ],
    ..V2
};
