//! Which of systemd's files apply, and in what order.

use std::path::{Path, PathBuf};

use cgward_host::unit_files::{drop_in_search_path, find_drop_ins, find_fragment, search_path};
use cgward_policy::systemd_syntax::{assignments, lines};

use crate::root::Root;
use crate::source::{FileProblem, Origin};

#[derive(Clone, Debug)]
pub struct Setting {
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

/// One section's settings, gathered from a file and its drop-ins.
#[derive(Clone, Debug, Default)]
pub struct Section {
    pub files: Vec<PathBuf>,
    pub settings: Vec<Setting>,
    /// The settings that are in another section, or in none.
    pub misplaced: Vec<Setting>,
    /// A malformed section header. systemd reads neither the rest of that file nor the later files.
    pub broken: Option<FileProblem>,
}

impl Section {
    pub fn read(root: &Root, files: Vec<PathBuf>, name: &str) -> Result<Self, FileProblem> {
        let mut section = Self::default();
        for path in &files {
            let text = root.read_lossy(path)?.unwrap_or_default();
            let stop = broken_header(&text);
            for each in assignments(&text).into_iter().filter(|a| stop.is_none_or(|s| a.line < s)) {
                let list = if each.section == name {
                    &mut section.settings
                } else {
                    &mut section.misplaced
                };
                let origin = Origin::line(path, each.line);
                list.push(Setting { origin, key: each.key, value: each.value });
            }
            if let Some(line) = stop {
                let message = "is not a section header, so systemd reads no further";
                let remedy = "end the line with the closing bracket";
                section.broken =
                    Some(FileProblem::invalid(Origin::line(path, line), message, remedy));
                break;
            }
        }
        Ok(Self { files, ..section })
    }

    /// A section of a unit, from its file and its drop-ins.
    pub fn of_unit(root: &Root, unit: &str, name: &str) -> Result<Self, FileProblem> {
        let search_path = search_path(Path::new("/"));
        let fragment = find_fragment(&search_path, unit, |path| root.exists(path));
        let drop_ins = in_order(root, drop_in_search_path(&search_path, unit))?;
        Self::read(root, fragment.into_iter().chain(drop_ins).collect(), name)
    }

    /// The assignments in effect for a list setting. An empty assignment clears the earlier ones.
    pub fn list(&self, key: &str) -> Vec<&Setting> {
        let mut list = Vec::new();
        for setting in self.settings.iter().filter(|setting| setting.key == key) {
            if setting.value.is_empty() { list.clear() } else { list.push(setting) }
        }
        list
    }
}

/// The drop-ins of these directories, in the order in which systemd applies them.
pub fn in_order(root: &Root, directories: Vec<PathBuf>) -> Result<Vec<PathBuf>, FileProblem> {
    find_drop_ins(directories, |directory| {
        Ok(root.list(directory)?.into_iter().filter(|path| !root.is_dir(path)).collect())
    })
}

fn broken_header(text: &str) -> Option<usize> {
    let mut is_continued = false;
    let index = lines(text).map(str::trim).position(|line| {
        let is_broken = !is_continued && line.starts_with('[') && !line.ends_with(']');
        if !line.starts_with(['#', ';']) {
            is_continued = line.ends_with('\\');
        }
        is_broken
    })?;
    Some(index + 1)
}
