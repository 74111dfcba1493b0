//! The inventory from bundles alone. This test's own process stands in for each container's.

use std::fs;
use std::path::Path;

use cgward_host::LiveHost;
use cgward_inventory::{Inventory, Sources};
use cgward_node::daemons::Daemons;
use serde_json::json;
use tempfile::TempDir;

/// Above the highest process id that Linux allows.
const ENDED: u32 = 1 << 23;

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, path: impl AsRef<Path>, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// A container of the pod `shop/web`, or with the id `pod` its sandbox.
    fn bundle(&self, id: &str, pid: Option<u32>) {
        let own = cgward_host::cgroup::Cgroup::of_pid(std::process::id().cast_signed()).unwrap();
        let name = if id == "pod" { "container-type" } else { "container-name" };
        let annotations = [
            ("sandbox-namespace", "shop"),
            ("sandbox-name", "web"),
            ("sandbox-id", "pod"),
            ("sandbox-uid", "1-a"),
            (name, if id == "pod" { "sandbox" } else { id }),
        ];
        let annotations =
            annotations.map(|(key, value)| (format!("io.kubernetes.cri.{key}"), json!(value)));
        let spec = json!({
            "annotations": serde_json::Map::from_iter(annotations),
            "linux": {"cgroupsPath": cgward_guard::ownership::main_path(&own)},
        });
        let file = |name: &str| format!("bundles/k8s.io/{id}/{name}");
        self.write(file("config.json"), &spec.to_string());
        self.write(file("options.json"), &json!({"root": self.0.path().join("state")}).to_string());
        pid.inspect(|pid| self.write(file("init.pid"), &pid.to_string()));
    }

    async fn sources(&self, change: impl FnOnce(&mut Daemons)) -> Sources {
        let mut daemons = Daemons {
            socket: self.0.path().join("no.sock"),
            bundles: Some(self.0.path().join("bundles")),
            are_bundles_sure: true,
            ..Daemons::default()
        };
        change(&mut daemons);
        Sources::new(&LiveHost::SHIM, daemons).await
    }

    async fn list(&self, name: Option<&str>) -> anyhow::Result<Inventory> {
        Inventory::list(self.sources(|_| {}).await, name).await
    }
}

fn pod() -> Node {
    let node = Node::new();
    ["pod", "app", "log"].into_iter().for_each(|id| node.bundle(id, Some(std::process::id())));
    node
}

fn names(inventory: &Inventory) -> Vec<String> {
    let seen = inventory.tasks.iter().map(|task| &task.container.spec.subject);
    let mut names: Vec<_> = seen
        .chain(inventory.unseen.iter().map(|it| &it.subject))
        .map(ToString::to_string)
        .collect();
    names.sort();
    names
}

#[tokio::test]
async fn what_has_ended_or_is_yet_to_start_is_left_out() {
    let node = pod();
    node.bundle("ended", Some(ENDED));
    node.bundle("creating", None);
    node.bundle("created", Some(std::process::id()));
    node.write("state/k8s.io/created/exec.fifo", "");
    node.bundle(".removed", Some(std::process::id()));
    node.write("bundles/k8s.io/half-written/config.json", "{");
    let inventory = node.list(None).await.unwrap();
    assert_eq!(names(&inventory), ["shop/web/app", "shop/web/log", "shop/web/sandbox"]);
    assert!(inventory.pods_unknown.unwrap().contains("start containerd"));
}

#[tokio::test]
async fn a_container_that_cannot_be_read_is_named() {
    let node = pod();
    node.write("bundles/k8s.io/app/config.json", "{");
    let inventory = node.list(None).await.unwrap();
    let unseen = inventory.unseen.iter().find(|it| it.id == "app").unwrap();
    assert!(unseen.why.contains("config.json"), "{unseen:?}");
}

#[tokio::test]
async fn from_another_pid_namespace_each_container_is_unknown() {
    let node = pod();
    node.bundle("other", Some(ENDED));
    let sources = node.sources(|daemons| daemons.are_out_of_sight = true).await;
    let inventory = Inventory::list(sources, None).await.unwrap();
    assert_eq!((inventory.tasks.len(), inventory.unseen.len()), (0, 4));
    assert!(inventory.unseen.iter().all(|it| it.why.contains("hostPID")));
    assert!(names(&inventory).contains(&"shop/web/other".to_owned()));
}

#[tokio::test]
async fn a_container_has_its_sandboxs_shim() {
    let node = pod();
    node.write("bundles/k8s.io/pod/shim-binary-path", "/usr/bin/containerd-shim-runsc-v1");
    let sources = node.sources(|_| {}).await;
    let (container, _) = sources.created("k8s.io", "app").unwrap().unwrap();
    assert_eq!(container.runtime, "io.containerd.runsc.v1");
}

#[tokio::test]
async fn no_bundle_and_no_containerd_is_no_empty_node() {
    let error = Node::new().list(None).await.err().unwrap();
    assert!(error.to_string().contains("start containerd"), "{error}");
    let node = pod();
    let named = node.sources(|daemons| daemons.is_socket_named = true).await;
    assert!(Inventory::list(named, None).await.is_err());
}
