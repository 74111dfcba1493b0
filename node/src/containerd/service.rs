//! The limits of containerd's service. Every shim runs in that service, and counts against them.

use std::path::PathBuf;

use cgward_policy::systemd_syntax::percentage;

use crate::drop_ins::{self, Section, Setting};
use crate::root::Root;
use crate::source::FileProblem;

const LIMITS: [&str; 5] = ["TasksMax", "MemoryMax", "MemoryLimit", "MemoryHigh", "CPUQuota"];
const PREFIXES: [&str; 4] = ["/etc", "/run", "/usr/local/lib", "/usr/lib"];

#[derive(Clone, Debug, Default)]
pub struct Service {
    pub slice: String,
    /// Each limit that the files set, with the unit that it is on: the service, or its slice.
    pub limits: Vec<(String, Setting)>,
}

impl Service {
    /// `None` if the unit has no file.
    pub fn read(root: &Root, unit: &str) -> Result<Option<Self>, FileProblem> {
        let service = Section::of_unit(root, unit, "Service")?;
        if service.files.is_empty() {
            return Ok(None);
        }
        let slice = service.last("Slice").map_or("system.slice", |it| &it.value).to_owned();
        let mut limits = Vec::new();
        for (name, section) in
            [(unit, &service), (&slice, &Section::of_unit(root, &slice, "Slice")?)]
        {
            let set = LIMITS.iter().filter_map(|key| section.last(key));
            limits.extend(set.map(|setting| (name.to_owned(), setting.clone())));
        }
        if service.last("TasksMax").is_none() {
            limits.extend(
                manager(root)?.last("DefaultTasksMax").map(|it| (unit.to_owned(), it.clone())),
            );
        }
        let is_whole =
            |it: &Setting| it.key != "CPUQuota" && percentage(&it.value) == percentage("100%");
        limits.retain(|(_, setting)| setting.value != "infinity" && !is_whole(setting));
        Ok(Some(Self { slice, limits }))
    }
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
