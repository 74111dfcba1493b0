//! Finds and reads the files that systemd will load a unit from at its next reload.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cgward_policy::text::without_bom;
use cgward_policy::unit::Unit;
use cgward_policy::unit_file::{drop_in_directories, names_for};

use crate::files::{Files, LiveFiles};
use crate::unit_names::is_listed;

const MAX_UNIT_FILE_BYTES: usize = 1 << 20;
pub const TRANSIENT: &str = "run/systemd/transient";

/// The system manager's search path, strongest first. It writes the first three itself.
const SEARCH_PATH: [&str; 13] = [
    "etc/systemd/system.control",
    "run/systemd/system.control",
    TRANSIENT,
    "run/systemd/generator.early",
    "etc/systemd/system",
    "etc/systemd/system.attached",
    "run/systemd/system",
    "run/systemd/system.attached",
    "run/systemd/generator",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
    "run/systemd/generator.late",
];

/// Use one for a single create, update or scan, because it remembers which of the search path's
/// directories exist.
pub struct UnitFiles<'a> {
    files: &'a dyn Files,
    directories: Vec<PathBuf>,
    /// Every path directly below the directories, if they have been listed.
    listed: Option<HashSet<OsString>>,
}

impl<'a> UnitFiles<'a> {
    pub fn live() -> Self {
        Self::under(&LiveFiles, Path::new("/"))
    }

    pub fn under(files: &'a dyn Files, root: &Path) -> Self {
        // Most systems link /lib to /usr/lib.
        let mut seen = BTreeSet::new();
        let is_another = |path: &PathBuf| files.inode(path).is_ok_and(|inode| seen.insert(inode));
        let directories = search_path(root).into_iter().filter(is_another).collect();
        Self { files, directories, listed: None }
    }

    /// Lists the search path now, in place of probing it for each unit. That is quicker for many
    /// units, but misses a unit or a drop-in directory that is made later.
    #[must_use]
    pub fn listed_once(self) -> Self {
        let below = |directory: &PathBuf| {
            let entries = self.files.list(directory).ok()?.into_iter();
            Some(entries.map(|entry| directory.join(entry.name).into()).collect::<Vec<_>>())
        };
        let listed = self.directories.iter().map(below).collect::<Option<Vec<_>>>();
        Self { listed: listed.map(|paths| paths.into_iter().flatten().collect()), ..self }
    }

    fn may_exist(&self, path: &Path) -> bool {
        self.listed.as_ref().is_none_or(|listed| listed.contains(path.as_os_str()))
    }

    /// The search path, without the directories that are known to have nothing for this unit.
    fn search_path_of(&self, unit: &str) -> Vec<PathBuf> {
        if self.listed.is_some() || !is_listed(unit) {
            return self.directories.clone();
        }
        let own = Vec::from_iter(names_for(unit));
        let may_have = |directory: &&PathBuf| {
            // systemd's own directories are large, and change with every container.
            SEARCH_PATH.iter().take(3).any(|top| directory.ends_with(top))
                || self
                    .files
                    .unit_names(directory)
                    .is_none_or(|names| own.iter().any(|it| names.contains(it)))
        };
        self.directories.iter().filter(may_have).cloned().collect()
    }

    /// Reads a unit's settings. A slice needs no file of its own; a scope without one belongs to
    /// another manager.
    pub fn load(&self, name: &str) -> io::Result<Unit> {
        let search_path = self.search_path_of(name);
        let fragment = find_fragment(&search_path, name, |path| {
            self.may_exist(path) && self.files.inode(path).is_ok()
        });
        if fragment.is_none() && !name.ends_with(".slice") {
            let message = format!("systemd has no file for {name}");
            return Err(io::Error::new(ErrorKind::NotFound, message));
        }
        let own_directory = format!("{name}.d");
        let directories = drop_in_search_path(&search_path, name);
        let Ok(drop_ins) =
            find_drop_ins(directories, |directory| Ok::<_, Infallible>(self.list(directory)));
        let drop_ins = drop_ins.iter().map(|path| (path, !is_systemds_own(path, &own_directory)));
        let mut unit = Unit::default();
        for (path, foreign) in fragment.iter().map(|path| (path, false)).chain(drop_ins) {
            let bytes = match self.files.read(path, MAX_UNIT_FILE_BYTES) {
                Ok(bytes) => bytes,
                Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::IsADirectory) => {
                    continue;
                }
                Err(e) => return Err(io::Error::new(e.kind(), format!("{}: {e}", path.display()))),
            };
            unit.read(
                &path.to_string_lossy(),
                &String::from_utf8_lossy(without_bom(&bytes)),
                foreign,
            );
        }
        Ok(unit)
    }

    fn list(&self, directory: &Path) -> Vec<PathBuf> {
        if !self.may_exist(directory) {
            return Vec::new();
        }
        let files = self.files.list(directory).into_iter().flatten().filter(|it| !it.is_directory);
        files.map(|entry| directory.join(entry.name)).collect()
    }
}

/// The directories in which the system manager of the node at `root` looks, strongest first.
pub fn search_path(root: &Path) -> Vec<PathBuf> {
    SEARCH_PATH.iter().map(|directory| root.join(directory)).collect()
}

/// The directories of the search path that neither systemd nor its generators write.
pub fn administrators_directories() -> impl Iterator<Item = PathBuf> {
    let directories = SEARCH_PATH.iter().skip(3).filter(|it| !it.contains("generator"));
    // Most systems link /lib to /usr/lib, and a directory can be watched under only one name.
    let directories =
        directories.filter(|it| !it.starts_with("lib/") || !Path::new("/lib").is_symlink());
    directories.map(|directory| Path::new("/").join(directory))
}

/// Where systemd saves each property that is set over the bus, as a resize does.
pub fn property_directories(unit: &str) -> impl Iterator<Item = PathBuf> {
    SEARCH_PATH.iter().take(3).map(move |top| format!("/{top}/{unit}.d").into())
}

/// A unit's main file, which systemd calls its fragment.
pub fn find_fragment(
    search_path: &[PathBuf],
    unit: &str,
    exists: impl Fn(&Path) -> bool,
) -> Option<PathBuf> {
    search_path.iter().map(|directory| directory.join(unit)).find(|path| exists(path))
}

/// The directories that may hold drop-ins for a unit, strongest first.
pub fn drop_in_search_path(search_path: &[PathBuf], unit: &str) -> Vec<PathBuf> {
    let names = drop_in_directories(unit);
    let of_type = format!("{}.d", unit.rsplit('.').next().unwrap_or_default());
    let by_name = search_path.iter().flat_map(|path| names.iter().map(|name| path.join(name)));
    by_name.chain(search_path.iter().map(|path| path.join(&of_type))).collect()
}

/// The `*.conf` files of these directories in the order in which they apply, which is by name. A
/// file hides any of the same name in a later directory.
pub fn find_drop_ins<E>(
    directories: impl IntoIterator<Item = PathBuf>,
    list_files: impl Fn(&Path) -> Result<Vec<PathBuf>, E>,
) -> Result<Vec<PathBuf>, E> {
    let mut by_name = BTreeMap::new();
    for directory in directories {
        for path in list_files(&directory)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if name.ends_with(".conf") && !name.starts_with('.') {
                by_name.entry(name).or_insert(path);
            }
        }
    }
    Ok(by_name.into_values().collect())
}

/// Whether systemd wrote this drop-in itself, for a property that was set over the bus.
fn is_systemds_own(drop_in: &Path, own_directory: &str) -> bool {
    let is_in =
        |top: &&str| drop_in.with_file_name("").ends_with(Path::new(top).join(own_directory));
    drop_in.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"50-"))
        && SEARCH_PATH.iter().take(3).any(is_in)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use cgward_policy::unit::Setting;

    use super::*;

    fn load(files: &[(&str, &str)]) -> Unit {
        let root = tempfile::tempdir().unwrap();
        let own = [
            ("run/systemd/transient/a-b-c.scope", ""),
            ("run/systemd/transient/a-b-c.scope.d/50-MemoryMax.conf", "1K"),
        ];
        for (path, max) in own.iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(
                path,
                if *max == "masked" {
                    String::new()
                } else {
                    format!("\u{feff}[Scope]\r\nMemoryMax={max}\r\n")
                },
            )
            .unwrap();
        }
        let files = || UnitFiles::under(&LiveFiles, root.path());
        let unit = files().load("a-b-c.scope").unwrap();
        assert_eq!(files().listed_once().load("a-b-c.scope").unwrap(), unit);
        unit
    }

    #[test]
    fn the_last_name_wins_wherever_it_is() {
        let unit = load(&[("etc/systemd/system/a-b-.scope.d/10-x.conf", "2K")]);
        assert_eq!((&unit.settings["MemoryMax"], unit.drop_ins.len()), (&Setting::Number(1024), 0));
        for directory in ["a-b-.scope.d", "a-.scope.d", "scope.d"] {
            let path = format!("usr/lib/systemd/system/{directory}/99-x.conf");
            let unit = load(&[(&path, "2K"), ("etc/systemd/system/b-.scope.d/99-y.conf", "3K")]);
            assert_eq!(unit.settings["MemoryMax"], Setting::Number(2048));
            assert!(unit.drop_ins["MemoryMax"].ends_with(&path));
        }
    }

    #[test]
    fn a_second_load_sees_what_systemd_has_since_written_for_the_unit() {
        let root = tempfile::tempdir().unwrap();
        let transient = root.path().join(TRANSIENT);
        fs::create_dir_all(&transient).unwrap();
        fs::write(transient.join("a-b.scope"), "").unwrap();
        let files = UnitFiles::under(&LiveFiles, root.path());
        assert!(files.load("a-b.scope").unwrap().settings.is_empty());

        fs::create_dir(transient.join("a-b.scope.d")).unwrap();
        fs::write(transient.join("a-b.scope.d/50-x.conf"), "[Scope]\nMemoryMax=1K").unwrap();
        assert_eq!(files.load("a-b.scope").unwrap().settings["MemoryMax"], Setting::Number(1024));
    }

    #[test]
    fn a_file_masks_its_namesake_in_a_weaker_directory() {
        let files = [
            ("usr/lib/systemd/system/scope.d/99-x.conf", "2K"),
            ("etc/systemd/system/scope.d/99-x.conf", "masked"),
        ];
        assert_eq!(load(&files).settings["MemoryMax"], Setting::Number(1024));
    }
}
