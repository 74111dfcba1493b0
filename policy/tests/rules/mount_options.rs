//! A container that mounts cgroup2 in the node's cgroup namespace.

use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::config::Config;
use cgward_policy::mount_options::MountOptions;
use cgward_policy::rules::mount_options::SharedMounts;
use cgward_policy::spec::Edits;
use cgward_policy::verdict::Judge;
use serde_json::{Value, json};

use crate::Bench;

fn cgroup_mount(options: &[&str]) -> Value {
    json!({"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup", "options": options})
}

/// The mount as the runtime gets it on a node with `nsdelegate` and `favordynmods`, and the notes.
fn given(bench: &Bench, mount: &Value, namespace: &str) -> (Value, Vec<String>) {
    let other = json!({"destination": "/sys/fs/cgroup", "type": "tmpfs", "future": 1});
    let spec = json!({"mounts": [other, mount], "linux": {"namespaces": [{"type": namespace}]}});
    let spec = spec.to_string().into_bytes();
    let mut judge = Judge::new(Config::parse(bench.config.as_bytes()).unwrap());
    let of_node =
        || Ok(MountOptions::new("rw,nsdelegate,favordynmods", "nsdelegate\nfavordynmods\n"));
    let mounts =
        SharedMounts::in_spec(&spec).repaired(&bench.node, bench.crun, of_node, &mut judge);
    let edited = Edits { mounts, ..Edits::default() }.apply_to_spec(&spec).unwrap();
    let mut edited: Value = serde_json::from_slice(&edited).unwrap();
    assert_eq!(edited["mounts"][0], other);
    (edited["mounts"][1].take(), judge.notes.iter().map(|it| it.action.to_string()).collect())
}

#[test]
fn it_gets_each_of_the_nodes_options_that_it_lacks() {
    let (bench, asked) = (Bench::new(V2, 257), cgroup_mount(&["ro", "nsdelegate"]));
    let whole = cgroup_mount(&["ro", "nsdelegate", "favordynmods"]);
    assert_eq!(given(&bench, &asked, "pid"), (whole.clone(), vec!["repaired".into()]));
    assert_eq!(given(&bench, &whole, "pid"), (whole, vec![]));
    let auditing = Bench { config: "rules.mount-options = 'audit'", ..bench };
    assert_eq!(given(&auditing, &asked, "pid"), (asked, vec!["would-repair".into()]));
}

#[test]
fn under_crun_it_binds_the_nodes_mount() {
    let bench = Bench { crun: true, ..Bench::new(V2, 257) };
    let (mount, _) = given(&bench, &cgroup_mount(&["ro", "nsdelegate", "favordynmods"]), "pid");
    let path = "/sys/fs/cgroup";
    let options = ["ro", "bind", "private"];
    assert_eq!(
        mount,
        json!({"destination": path, "type": "bind", "source": path, "options": options})
    );
}

#[test]
fn a_mount_that_cannot_change_the_options_is_left_alone() {
    for (version, options, namespace) in
        [(V2, "ro", "cgroup"), (V2, "ro", "user"), (V2, "rbind", "pid"), (V1, "ro", "pid")]
    {
        let mount = cgroup_mount(&[options]);
        assert_eq!(given(&Bench::new(version, 257), &mount, namespace), (mount, vec![]));
    }
}
