//! Counts the running shims by version. After an upgrade, each still runs its old binary.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use cgward_inventory::Inventory;
use cgward_node::containerd::{OUR_SHIM, OUR_TYPE};
use cgward_node::version::Version;

fn programs(inventory: &Inventory) -> impl Iterator<Item = PathBuf> {
    let ours = inventory.tasks.iter().filter(|task| task.container.runtime == OUR_TYPE);
    let shims: BTreeSet<i32> =
        ours.filter_map(|task| inventory.sources.shim_of(task.container.pid)).collect();
    shims.into_iter().map(|pid| format!("/proc/{pid}/exe").into())
}

pub async fn by_version(inventory: &Inventory) -> BTreeMap<String, u64> {
    // Each distinct binary is asked for its version only once.
    let mut versions = BTreeMap::new();
    let mut counts = BTreeMap::new();
    for program in programs(inventory) {
        let Ok(file) = program.metadata().map(|file| (file.dev(), file.ino())) else { continue };
        let version = match versions.get(&file) {
            Some(&known) => known,
            None => Version::ask(&program, OUR_SHIM).await,
        };
        // If the binary gave no version and is gone, its pod has just ended and it is not counted.
        if version.is_some() || program.exists() {
            versions.insert(file, version);
            let version = version.map_or("unknown".to_owned(), |version| version.to_string());
            *counts.entry(version).or_default() += 1;
        }
    }
    counts
}
