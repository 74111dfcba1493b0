//! Remembers which slices and scopes a directory of units has files for.
//!
//! Each start looks for some hundred such files, of which a node has next to none. A name cannot
//! appear in a directory without changing its ctime, so one `stat` stands in for all those lookups.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::files::{Entry, Files, LiveFiles};

/// A ctime is as coarse as a second on some file systems, so two changes can share one.
const SETTLED: Duration = Duration::from_secs(2);

pub type Names = Arc<BTreeSet<String>>;
/// A directory's device, inode and ctime.
type Version = (u64, u64, Duration);

/// Whether a listing would have this name. The others would only take memory in every shim.
pub(crate) fn is_listed(name: &str) -> bool {
    let unit = name.strip_suffix(".d").unwrap_or(name);
    unit.ends_with("slice") || unit.ends_with("scope")
}

pub(crate) fn among(entries: Vec<Entry>) -> Names {
    Names::new(entries.into_iter().map(|entry| entry.name).filter(|name| is_listed(name)).collect())
}

/// `None` if the directory cannot be read.
pub(crate) fn in_directory(directory: &Path, now: SystemTime) -> Option<Names> {
    static KNOWN: Mutex<BTreeMap<PathBuf, (Version, Names)>> = Mutex::new(BTreeMap::new());
    let found = fs::metadata(directory).ok()?;
    let changed =
        Duration::new(found.ctime().try_into().ok()?, found.ctime_nsec().try_into().ok()?);
    let version = (found.dev(), found.ino(), changed);
    // Under any path, since `/lib` is a link to `/usr/lib` on most nodes.
    if let Some((_, names)) = KNOWN.lock().ok()?.values().find(|it| it.0 == version) {
        return Some(names.clone());
    }
    let names = among(LiveFiles.list(directory).ok()?);
    if now.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|now| now >= changed + SETTLED) {
        KNOWN.lock().ok()?.insert(directory.into(), (version, names.clone()));
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_is_kept_only_while_its_directory_stays_as_it_is() {
        let directory = tempfile::tempdir().unwrap();
        let (path, began) = (directory.path(), SystemTime::now());
        for name in ["a.slice", "a-.scope.d", "scope.d", "a.service", "slice.target"] {
            fs::create_dir(path.join(name)).unwrap();
        }
        let [fresh, names, again] =
            [began, SystemTime::now() + SETTLED, began].map(|now| in_directory(path, now).unwrap());
        assert_eq!(Vec::from_iter(&*names), ["a-.scope.d", "a.slice", "scope.d"]);
        assert!(!Arc::ptr_eq(&names, &fresh) && Arc::ptr_eq(&names, &again));
        let links = tempfile::tempdir().unwrap();
        let link = links.path().join("link");
        std::os::unix::fs::symlink(path, &link).unwrap();
        assert!(Arc::ptr_eq(&names, &in_directory(&link, began).unwrap()));

        // The kernel's clock for files advances only with its tick.
        std::thread::sleep(Duration::from_millis(20));
        fs::create_dir(path.join("slice.d")).unwrap();
        assert!(in_directory(path, began).unwrap().contains("slice.d"));
    }
}
