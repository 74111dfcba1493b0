//! Finds and reads the files that systemd will load a unit from at its next reload.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use cgward_policy::text::without_bom;
use cgward_policy::unit::Unit;
use cgward_policy::unit_file::drop_in_directories;

use crate::files::{Entry, Files, LiveFiles};

const MAX_UNIT_FILE_BYTES: usize = 1 << 20;
pub(crate) const TRANSIENT: &str = "run/systemd/transient";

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
    "lib/systemd/system",
    "usr/lib/systemd/system",
    "run/systemd/generator.late",
];

/// For one create, update or scan: it remembers which directories are not there.
pub struct UnitFiles<'a> {
    files: &'a dyn Files,
    directories: Vec<PathBuf>,
    /// Of the drop-in directories that many units share, such as `slice.d`.
    absent: Mutex<BTreeSet<OsString>>,
}

impl<'a> UnitFiles<'a> {
    pub fn live() -> Self {
        Self::under(&LiveFiles, Path::new("/"))
    }

    pub fn under(files: &'a dyn Files, root: &Path) -> Self {
        // Most systems link /lib to /usr/lib.
        let mut seen = BTreeSet::new();
        let is_another = |path: &PathBuf| files.inode(path).is_ok_and(|inode| seen.insert(inode));
        Self {
            files,
            directories: SEARCH_PATH
                .iter()
                .map(|path| root.join(path))
                .filter(is_another)
                .collect(),
            absent: Mutex::default(),
        }
    }

    /// A slice needs no file of its own; a scope without one is not this manager's.
    pub fn load(&self, name: &str) -> io::Result<Unit> {
        let fragment = self
            .directories
            .iter()
            .map(|directory| directory.join(name))
            .find(|path| self.files.inode(path).is_ok());
        if fragment.is_none() && !name.ends_with(".slice") {
            return Err(io::Error::new(
                ErrorKind::NotFound,
                format!("systemd has no file for {name}"),
            ));
        }
        let mut unit = Unit::default();
        let files =
            fragment.map(|path| (path, false)).into_iter().chain(self.drop_ins(name).into_values());
        for (path, foreign) in files {
            match self.files.read(&path, MAX_UNIT_FILE_BYTES) {
                Ok(bytes) => unit.read(
                    &path.to_string_lossy(),
                    &String::from_utf8_lossy(without_bom(&bytes)),
                    foreign,
                ),
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::IsADirectory) => {}
                Err(error) => {
                    return Err(io::Error::new(
                        error.kind(),
                        format!("{}: {error}", path.display()),
                    ));
                }
            }
        }
        Ok(unit)
    }

    /// By file name, which is the order they apply in; with whether an administrator wrote each.
    fn drop_ins(&self, unit: &str) -> BTreeMap<String, (PathBuf, bool)> {
        let named = drop_in_directories(unit);
        let of_type = format!("{}.d", unit.rsplit('.').next().unwrap_or_default());
        let specific = self
            .directories
            .iter()
            .flat_map(|directory| named.iter().map(move |name| (directory, name)));
        let mut found = BTreeMap::new();
        for (directory, name) in
            specific.chain(self.directories.iter().map(|directory| (directory, &of_type)))
        {
            let is_shared = named.first() != Some(name);
            let drop_ins = directory.join(name);
            for Entry { name: file, .. } in self.list(&drop_ins, is_shared) {
                let own =
                    !is_shared && SEARCH_PATH.iter().take(3).any(|path| directory.ends_with(path));
                if file.ends_with(".conf") && !file.starts_with('.') {
                    let foreign = !(own && file.starts_with("50-"));
                    let path = drop_ins.join(&file);
                    found.entry(file).or_insert((path, foreign));
                }
            }
        }
        found
    }

    fn list(&self, directory: &Path, is_shared: bool) -> Vec<Entry> {
        let absent = || self.absent.lock().unwrap_or_else(PoisonError::into_inner);
        if absent().contains(directory.as_os_str()) {
            return Vec::new();
        }
        let entries = self.files.list(directory);
        if entries.is_err() && is_shared {
            absent().insert(directory.into());
        }
        entries.unwrap_or_default()
    }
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
        UnitFiles::under(&LiveFiles, root.path()).load("a-b-c.scope").unwrap()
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
