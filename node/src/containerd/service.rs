//! The limits of containerd's service. Every shim runs in that service, and counts against them.

use std::path::PathBuf;

use cgward_policy::systemd_syntax::{percentage, size};

use crate::drop_ins::{self, Section, Setting};
use crate::root::Root;
use crate::source::FileProblem;

pub const SERVICE_LIMITS: [&str; 5] =
    ["TasksMax", "MemoryMax", "MemoryLimit", "MemoryHigh", "CPUQuota"];
const PREFIXES: [&str; 4] = ["/etc", "/run", "/usr/local/lib", "/usr/lib"];

#[derive(Clone, Debug, Default)]
pub struct Service {
    pub slice: String,
    /// Each limit that the files set, with the unit that it is on: the service, or its slice.
    pub limits: Vec<(String, Setting)>,
    /// The assignments to those limits that systemd cannot parse, and so skips.
    pub ignored: Vec<Setting>,
    /// A `KillMode` under which a stop of the service ends all of its processes.
    pub kills_shims: Option<Setting>,
}

impl Service {
    /// `None` if the unit has no file.
    pub fn read(root: &Root, unit: &str) -> Result<Option<Self>, FileProblem> {
        let service = Section::of_unit(root, unit, "Service")?;
        if service.files.is_empty() {
            return Ok(None);
        }
        let slice = service.last("Slice").map_or("system.slice", |it| &it.value).to_owned();
        let (mut limits, mut ignored) = (Vec::new(), Vec::new());
        let mut in_effect = |section: &Section, key| {
            let (valid, invalid): (Vec<_>, _) =
                section.list(key).into_iter().cloned().partition(is_valid);
            ignored.extend(invalid);
            valid.into_iter().next_back()
        };
        for (name, section) in
            [(unit, &service), (&slice, &Section::of_unit(root, &slice, "Slice")?)]
        {
            let set = SERVICE_LIMITS.iter().filter_map(|key| in_effect(section, *key));
            limits.extend(set.map(|setting| (name.to_owned(), setting)));
        }
        if !service.list("TasksMax").into_iter().any(is_valid) {
            limits.extend(
                in_effect(&manager(root)?, "DefaultTasksMax").map(|it| (unit.to_owned(), it)),
            );
        }
        let is_whole =
            |it: &Setting| it.key != "CPUQuota" && percentage(&it.value) == percentage("100%");
        limits.retain(|(_, setting)| setting.value != "infinity" && !is_whole(setting));
        let kills_shims = service
            .last("KillMode")
            .filter(|it| ["control-group", "mixed"].contains(&it.value.as_str()));
        Ok(Some(Self { slice, limits, ignored, kills_shims: kills_shims.cloned() }))
    }
}

fn is_valid(Setting { key, value, .. }: &Setting) -> bool {
    let is_absolute = || match key.starts_with("Memory") {
        true => size(value).is_some(),
        false => value.parse::<u64>().is_ok(),
    };
    percentage(value).is_some() || (key != "CPUQuota" && (value == "infinity" || is_absolute()))
}

/// systemd's own settings.
fn manager(root: &Root) -> Result<Section, FileProblem> {
    let mut mains =
        PREFIXES.iter().map(|prefix| PathBuf::from(format!("{prefix}/systemd/system.conf")));
    let directories = PREFIXES.map(|prefix| format!("{prefix}/systemd/system.conf.d").into());
    let files = mains.find(|path| root.exists(path)).into_iter();
    Section::of_daemon(
        root,
        files.chain(drop_ins::in_order(root, directories.into())?).collect(),
        "Manager",
    )
}
