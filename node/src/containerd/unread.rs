//! Files that are written for containerd, and that it does not read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::files::File;
use super::{Containerd, ContainerdLayout, Handler, config, schema};
use crate::drop_ins::units_matching;
use crate::root::Root;
use crate::version::Version;

/// The directories that distributions and installers use for drop-ins, beside the root file.
const DROP_INS: &str = "conf*.d/*";
/// Any other ending marks a backup, or a file that was put aside on purpose.
const ENDINGS: [&str; 4] = ["toml", "conf", "tml", "cfg"];

#[derive(Clone, Debug)]
pub struct UnreadFile {
    pub path: PathBuf,
    pub handlers: Vec<Handler>,
    /// Whether it is at the usual path of the root file, while containerd is given another.
    pub is_usual_root: bool,
}

impl Containerd {
    pub fn unread_files(&self, root: &Root) -> Vec<UnreadFile> {
        if self.config.is_err() {
            return Vec::new();
        }
        let usual = ContainerdLayout::usual().config;
        // Beside a bundled containerd, the usual path may be that of Docker's.
        let has_neighbour =
            self.home.is_bundled && !units_matching(root, "containerd.service").is_empty();
        let mut paths = root.glob(&self.config_path.with_file_name(DROP_INS)).unwrap_or_default();
        paths.retain(|path| {
            path.extension()
                .is_none_or(|ending| ENDINGS.iter().any(|it| ending.eq_ignore_ascii_case(it)))
        });
        paths.extend((!has_neighbour).then(|| usual.clone()));
        let resolved = |path: &Path| root.resolve(path).ok();
        let read: BTreeSet<_> = self.files().iter().map(|path| resolved(path)).collect();
        let unread = |path: PathBuf| {
            // The oldest library is the most lenient one.
            let file = File::parse(root, &path, Version::series(1, 7)).ok()??;
            let is_meant = match path == usual {
                true => file.plugins().any(|(_, table)| schema::has_cri_settings(table)),
                false => file.plugins().next().is_some(),
            };
            let handlers = config::declared(&file.tree, self.version);
            is_meant.then(|| UnreadFile { is_usual_root: path == usual, path, handlers })
        };
        paths
            .into_iter()
            .filter(|path| !read.contains(&resolved(path)))
            .filter_map(unread)
            .collect()
    }
}
