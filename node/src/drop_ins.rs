//! Which of systemd's files apply, and in what order.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cgward_policy::systemd_syntax::{assignments, lines};

use crate::root::{Root, file_name};
use crate::source::{Origin, Problem};

/// Strongest first.
const UNIT_DIRECTORIES: [&str; 8] = [
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/transient",
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

#[derive(Clone, Debug)]
pub struct Setting {
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

/// One section's settings, from a series of files.
#[derive(Clone, Debug, Default)]
pub struct Section {
    pub files: Vec<PathBuf>,
    pub settings: Vec<Setting>,
    /// Those that stand in another section, or in none.
    pub strays: Vec<Setting>,
    /// A malformed section header, at which systemd stops reading the series.
    pub broken: Option<Problem>,
}

impl Section {
    pub fn read(root: &Root, files: Vec<PathBuf>, name: &str) -> Result<Self, Problem> {
        let mut section = Self::default();
        for path in &files {
            let text = root.read_lossy(path)?.unwrap_or_default();
            let stop = broken_header(&text);
            for each in assignments(&text).into_iter().filter(|a| stop.is_none_or(|s| a.line < s)) {
                let list =
                    if each.section == name { &mut section.settings } else { &mut section.strays };
                let origin = Origin::line(path, each.line);
                list.push(Setting { origin, key: each.key, value: each.value });
            }
            if let Some(line) = stop {
                let message = "is not a section header, so systemd reads no further";
                let remedy = "end the line with the closing bracket";
                section.broken = Some(Problem::invalid(Origin::line(path, line), message, remedy));
                break;
            }
        }
        Ok(Self { files, ..section })
    }

    /// A section of a unit, from its file and its drop-ins.
    pub fn of_unit(root: &Root, unit: &str, name: &str) -> Result<Self, Problem> {
        let mut files = UNIT_DIRECTORIES.iter().map(|directory| Path::new(directory).join(unit));
        let fragment = files.find(|path| root.exists(path));
        let names = drop_in_names(unit);
        let directories = UNIT_DIRECTORIES
            .iter()
            .flat_map(|directory| names.iter().map(move |name| format!("{directory}/{name}.d")));
        let kind = unit.rsplit('.').next().unwrap_or_default();
        let of_kind = UNIT_DIRECTORIES.iter().map(|directory| format!("{directory}/{kind}.d"));
        let drop_ins = in_order(root, directories.chain(of_kind))?;
        Self::read(root, fragment.into_iter().chain(drop_ins).collect(), name)
    }

    /// The assignments that add up to a list: those after the last empty one.
    pub fn list(&self, key: &str) -> Vec<&Setting> {
        let mut list = Vec::new();
        for setting in self.settings.iter().filter(|setting| setting.key == key) {
            if setting.value.is_empty() { list.clear() } else { list.push(setting) }
        }
        list
    }
}

/// The `*.conf` files of several directories, sorted together by name. Of two with one name, the
/// one in the earlier directory hides the other.
pub fn in_order(
    root: &Root,
    directories: impl IntoIterator<Item = String>,
) -> Result<Vec<PathBuf>, Problem> {
    let mut by_name = BTreeMap::new();
    for directory in directories {
        for path in root.list(directory)? {
            let name = file_name(&path).into_owned();
            if name.ends_with(".conf") && !name.starts_with('.') && !root.is_dir(&path) {
                by_name.entry(name).or_insert(path);
            }
        }
    }
    Ok(by_name.into_values().collect())
}

/// `a-b@c.service` also takes the drop-ins of `a-b@.service` and `a-.service`.
fn drop_in_names(unit: &str) -> Vec<String> {
    let (stem, kind) = unit.rsplit_once('.').unwrap_or((unit, ""));
    let cuts = stem.rmatch_indices(['-', '@']).filter_map(|(index, _)| stem.get(..=index));
    std::iter::once(stem).chain(cuts).map(|stem| format!("{stem}.{kind}")).collect()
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
