//! Keeps a container that shares the node's cgroup namespace, as a privileged one does, from
//! replacing the options of the node's cgroup2 mount with those of its own.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::CgroupVersion::V2;
use crate::config::Rule;
use crate::mount_options::MountOptions;
use crate::node::Node;
use crate::text::without_bom;
use crate::verdict::{Fault, Judge};

const NODES_MOUNT: &str = "/sys/fs/cgroup";

/// As a spec has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mount {
    pub destination: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub source: String,
    pub options: Option<Vec<String>>,
}

impl Mount {
    pub(crate) fn is_new_cgroup_mount(&self) -> bool {
        ["cgroup", "cgroup2"].contains(&self.kind.as_str())
            && !self.options.iter().flatten().any(|it| it == "bind" || it == "rbind")
    }
}

/// The mounts of cgroup2 that a container makes in the node's own cgroup namespace.
#[derive(Clone, Debug, Default)]
pub struct SharedMounts(Vec<Mount>);

impl SharedMounts {
    /// `namespaces` are the types of those that it does not share with the runtime.
    pub fn new<'a>(
        mounts: impl IntoIterator<Item = Mount>,
        mut namespaces: impl Iterator<Item = &'a str>,
    ) -> Self {
        // In a user namespace the kernel refuses the mount, and the runtime binds the node's.
        if namespaces.any(|kind| kind == "cgroup" || kind == "user") {
            return Self::default();
        }
        Self(mounts.into_iter().filter(Mount::is_new_cgroup_mount).collect())
    }

    /// None in a spec that cannot be read, which the runtime will refuse.
    pub fn in_spec(bytes: &[u8]) -> Self {
        #[derive(Default, Deserialize)]
        struct Document<'a> {
            /// Parsed only for the few containers that share the namespace.
            #[serde(borrow)]
            mounts: Option<Vec<&'a RawValue>>,
            linux: Option<Linux>,
        }
        #[derive(Deserialize)]
        struct Linux {
            namespaces: Option<Vec<Namespace>>,
        }
        #[derive(Deserialize)]
        struct Namespace {
            #[serde(rename = "type")]
            kind: String,
        }
        let Document { mounts, linux } =
            serde_json::from_slice(without_bom(bytes)).unwrap_or_default();
        let namespaces = linux.and_then(|linux| linux.namespaces).unwrap_or_default();
        let mounts =
            mounts.into_iter().flatten().filter_map(|it| serde_json::from_str(it.get()).ok());
        Self::new(mounts, namespaces.iter().map(|it| it.kind.as_str()))
    }

    /// The mounts to give the runtime instead. Few containers have any, so the node's options are
    /// read only for those.
    pub fn repaired(
        self,
        node: &Node,
        runtime_is_crun: bool,
        read_options: impl FnOnce() -> io::Result<MountOptions>,
        judge: &mut Judge,
    ) -> Vec<Mount> {
        if self.0.is_empty() || node.cgroup != V2 || node.rootless {
            return Vec::new();
        }
        let of_node = read_options().unwrap_or_else(|error| {
            judge.unknown(Rule::MountOptions, &format!("cannot read the node's mount: {error}"));
            MountOptions::default()
        });
        let repair = |mut mount: Mount| {
            let options = mount.options.get_or_insert_default();
            // crun passes none of a mount's options on to cgroup2.
            let is_dropped = |it: &&String| runtime_is_crun || !options.contains(it);
            let dropped = Vec::from_iter(of_node.in_effect.iter().filter(is_dropped).cloned());
            if dropped.is_empty() {
                return None;
            }
            let fault = Fault::new(
                Rule::MountOptions,
                "the container mounts cgroup2 in the node's cgroup namespace",
                format!("that takes {} from the whole node", dropped.join(" and ")),
                "",
            );
            let repair = if runtime_is_crun {
                options.retain(|it| !of_node.offered.contains(it));
                options.extend(["bind", "private"].map(str::to_owned));
                (mount.kind, mount.source) = ("bind".into(), NODES_MOUNT.into());
                "bind the node's mount instead"
            } else {
                options.extend(dropped);
                "mount it with the node's options"
            };
            judge.repair_always(fault, repair).then_some(mount)
        };
        self.0.into_iter().filter_map(repair).collect()
    }
}
