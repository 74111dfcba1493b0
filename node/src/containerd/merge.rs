//! How each version of containerd merges and migrates its files.

use std::path::Path;

use super::traced_toml::TracedToml;
use crate::source::FileProblem;
use crate::version::Version;

/// The CRI runtime plugin's name in files of version 1, 2, and 3 or later.
pub const CRI_PLUGINS: [&str; 3] = [CRI_V1, CRI_V2, CRI_V3];
const CRI_V1: &str = "cri";
const CRI_V2: &str = "io.containerd.grpc.v1.cri";
const CRI_V3: &str = "io.containerd.cri.v1.runtime";

pub(super) const V2_0: Version = Version(2, 0, 0);
const V2_3: Version = Version(2, 3, 0);

/// A file's `version`; zero if it has none.
pub(super) fn format_of(tree: &TracedToml) -> u64 {
    tree.at(&["version"]).and_then(|version| version.value.as_ref()?.as_u64()).unwrap_or(0)
}

/// The CRI plugin's merged table, and the name under which it is written.
pub(super) fn merge(
    trees: Vec<TracedToml>,
    path: &Path,
    containerd: Version,
) -> Result<(&'static str, TracedToml), FileProblem> {
    let first_format = trees.iter().map(format_of).find(|&format| format > 0);
    let last_format = trees.iter().rev().map(format_of).find(|&format| format > 0);
    let (newest, whose) = match containerd {
        version if reads_any_format(version) => (u64::MAX, ""),
        version if version < V2_0 => (2, "this containerd reads"),
        version if version < V2_3 => (3, "this containerd reads"),
        _ => (first_format.unwrap_or(0).min(4), "the root file has or this containerd reads"),
    };
    // A new file is written in version 2, because every containerd reads that.
    let format = if trees.is_empty() { Some(2) } else { last_format };
    let mut merged = TracedToml::default();
    for mut tree in trees {
        // containerd 1 validates only the merged result, which has the last file's `version`.
        let own_format = format_of(&tree);
        let format = if containerd < V2_0 { last_format.unwrap_or(0) } else { own_format };
        if let Some(version) = tree.at(&["version"]).filter(|_| own_format.min(format) > newest) {
            let message = format!("version {format} is newer than the {newest} that {whose}");
            return Err(version.problem(path, message, &format!("write it in version {newest}")));
        }
        let mut plugins = tree.children.remove("plugins").unwrap_or_default();
        if let Some(short) = plugins.at(&[CRI_V1]).filter(|_| format >= 2) {
            let message = format!("version {format} has no plugin named {CRI_V1:?}");
            return Err(short.problem(path, message, &format!("name it {CRI_V2:?}")));
        }
        if containerd >= V2_0
            && let Some(short) = plugins.children.remove(CRI_V1)
        {
            plugins.children.insert(CRI_V2.to_owned(), short);
        }
        // Every file older than the newest format is migrated, including one of version 3.
        if containerd >= V2_3 && format < 4 {
            migrate(&mut plugins);
        }
        // Before 2.0, a later file replaces a plugin's whole table.
        merged.overlay(plugins, if containerd < V2_0 { 1 } else { usize::MAX });
    }
    if (V2_0..V2_3).contains(&containerd) && last_format < Some(3) {
        migrate(&mut merged);
    }
    let written = match format {
        None | Some(0 | 1) if containerd < V2_0 => CRI_V1,
        Some(3..) if containerd >= V2_0 => CRI_V3,
        _ => CRI_V2,
    };
    let read = if containerd < V2_0 { written } else { CRI_V3 };
    Ok((written, merged.children.remove(read).unwrap_or_default()))
}

/// These releases read a `version` above 2 as if it were 2. Later ones refuse it.
fn reads_any_format(containerd: Version) -> bool {
    containerd < Version(1, 6, 32) || (Version(1, 7, 0)..Version(1, 7, 17)).contains(&containerd)
}

/// Moves the CRI settings to version 3's plugin name. Those that are already there win.
fn migrate(plugins: &mut TracedToml) {
    let Some(mut old) = plugins.children.remove(CRI_V2) else { return };
    old.overlay(plugins.children.remove(CRI_V3).unwrap_or_default(), 2);
    plugins.children.insert(CRI_V3.to_owned(), old);
}
