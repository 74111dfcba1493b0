//! The versions of the running shims, each of which keeps the program that it started with.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use cgward_node::process::Process;
use cgward_node::version::Version;

pub const NAME: &str = "containerd-shim-cgward-v2";

pub fn running() -> impl Iterator<Item = Process> {
    Process::daemons().into_iter().filter(|process| process.name() == NAME)
}

pub async fn by_version() -> BTreeMap<String, u64> {
    // Each distinct program is asked once.
    let mut versions = BTreeMap::new();
    let mut counts = BTreeMap::new();
    for program in running().filter_map(|shim| shim.program()) {
        let Ok(file) = program.metadata().map(|file| (file.dev(), file.ino())) else { continue };
        let version = match versions.get(&file) {
            Some(&known) => known,
            None => Version::ask(&program, NAME).await,
        };
        // Otherwise its pod ended meanwhile.
        if version.is_some() || program.exists() {
            versions.insert(file, version);
            let version = version.map_or("unknown".to_owned(), |version| version.to_string());
            *counts.entry(version).or_default() += 1;
        }
    }
    counts
}
