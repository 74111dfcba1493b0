//! How each version of containerd merges and migrates its files, and which tables it never reads.

use super::files::File;
use super::traced_toml::TracedToml;
use crate::source::FileProblem;
use crate::version::Version;

/// The CRI runtime plugin's name in files of version 1, 2, and 3 or later.
pub const CRI_PLUGINS: [&str; 3] = [CRI_V1, CRI_V2, CRI_V3];
pub const CRI_V1: &str = "cri";
pub const CRI_V2: &str = "io.containerd.grpc.v1.cri";
pub const CRI_V3: &str = "io.containerd.cri.v1.runtime";

pub(super) const V2_0: Version = Version(2, 0, 0);
const V2_3: Version = Version(2, 3, 0);

/// Why a table of CRI settings has no effect.
#[derive(Clone, Debug)]
pub struct Cause {
    pub reason: String,
    pub remedy: String,
    /// Whether it is a file's `version` that keeps containerd from reading all of its CRI settings.
    pub is_version: bool,
}

pub(super) struct Merge<'a> {
    files: &'a [File],
    containerd: Version,
    /// The last file that has a `version` which counts for the merged result.
    deciding: Option<&'a File>,
}

impl<'a> Merge<'a> {
    /// Fails if containerd refuses these files together.
    pub fn new(files: &'a [File], containerd: Version) -> Result<Self, FileProblem> {
        let least = if containerd < V2_0 { 1 } else { 2 };
        let deciding = files.iter().rev().find(|file| file.format() >= least);
        let merge = Self { files, containerd, deciding };
        let first = files.iter().map(File::format).find(|&format| format > 0).unwrap_or(0);
        for (index, file) in files.iter().enumerate() {
            merge.check_version(file, first, files.get(index + 1))?;
            merge.check_names(file)?;
        }
        Ok(merge)
    }

    /// The version of the merged result. containerd 2.0 to 2.2 take a file without one for their own.
    fn format(&self) -> u64 {
        self.deciding.map_or(if self.containerd < V2_0 { 1 } else { 3 }, File::format)
    }

    /// `first` is the first version that any file has.
    fn check_version(
        &self,
        file: &File,
        first: u64,
        next: Option<&File>,
    ) -> Result<(), FileProblem> {
        let (newest, whose) = match self.containerd {
            version if reads_any_format(version) => return Ok(()),
            version if version < V2_0 => (2, "this containerd reads"),
            version if version < V2_3 => (3, "this containerd reads"),
            version if version < Version(2, 3, 5) && first < 4 => (first, "the root file has"),
            _ => (4, "this containerd reads"),
        };
        // Before 2.3 a later file's version takes this one's place, but containerd 2 crashes on
        // migrating a file without one to a version that it does not know.
        let crashes = self.containerd >= V2_0 && next.is_some_and(|next| next.format() < 2);
        let is_final = self.containerd >= V2_3 || crashes;
        let format = if is_final { file.format() } else { file.format().min(self.format()) };
        match file.tree.at(&["version"]).filter(|_| format > newest) {
            Some(version) => Err(version.problem(
                &file.path,
                format!("version {format} is newer than the version {newest} that {whose}"),
                &format!("write it in version {newest}"),
            )),
            None => Ok(()),
        }
    }

    /// From version 2 on, a plugin is named by its whole id.
    fn check_names(&self, file: &File) -> Result<(), FileProblem> {
        let is_first_series = self.containerd < V2_0;
        let format = if is_first_series { self.format() } else { file.format() };
        let is_short = |name: &str| match is_first_series {
            true => name.split('.').count() < 4,
            false => !name.contains('.'),
        };
        let lists = ["disabled_plugins", "required_plugins"].into_iter().flat_map(|key| {
            file.tree.texts(key).filter_map(move |name| Some((name, file.tree.at(&[key])?)))
        });
        let mut named = lists.chain(file.plugins().filter(|_| is_first_series));
        let Some((name, place)) = named.find(|(name, _)| format >= 2 && is_short(name)) else {
            return Ok(());
        };
        let remedy = match name {
            CRI_V1 => format!("name it {CRI_V2:?}"),
            "io" => "put the plugin's whole id in quotes".to_owned(),
            _ => "name it by its whole id, TYPE.ID as `ctr plugins ls` shows them".to_owned(),
        };
        Err(place.problem(
            &file.path,
            format!("version {format} has no plugin named {name:?}"),
            &remedy,
        ))
    }

    /// The name under which new CRI settings belong. A new or empty root file is given version 2,
    /// because every containerd reads that.
    pub fn plugin_to_write(&self) -> &'static str {
        let is_blank = self.files.iter().all(|file| file.tree.children.is_empty());
        match self.format() {
            _ if is_blank || (self.containerd >= V2_3 && self.deciding.is_none()) => CRI_V2,
            1 => CRI_V1,
            3.. if self.containerd >= V2_0 => CRI_V3,
            _ => CRI_V2,
        }
    }

    /// Whether containerd takes this file's table of this name for the CRI plugin's.
    pub fn reads(&self, file: &File, plugin: &str) -> bool {
        if self.containerd < V2_0 {
            return plugin == if self.format() == 1 { CRI_V1 } else { CRI_V2 };
        }
        // From 2.3 on each file is migrated by itself; before, only the merged result.
        let is_migrated =
            if self.containerd >= V2_3 { file.format() < 4 } else { self.format() < 3 };
        plugin == CRI_V3
            || (is_migrated && (plugin == CRI_V2 || (plugin == CRI_V1 && file.format() < 2)))
    }

    /// Whether this name in a file's `disabled_plugins` turns the CRI plugin off.
    pub fn disables_cri(&self, file: &File, name: &str) -> bool {
        if self.containerd < V2_0 { self.reads(file, name) } else { CRI_PLUGINS.contains(&name) }
    }

    /// The CRI plugin's merged table.
    pub fn cri(&self) -> TracedToml {
        self.merged(CRI_V3)
    }

    /// Where its settings for images are, which containerd 2 has given a plugin of their own.
    pub fn images(&self) -> TracedToml {
        self.merged("io.containerd.cri.v1.images")
    }

    /// The old CRI plugin's table, with that of its `successor`.
    fn merged(&self, successor: &str) -> TracedToml {
        let (mut old, mut new) = (TracedToml::default(), TracedToml::default());
        for file in self.files {
            let table = |plugin| {
                file.tree.at(&["plugins", plugin]).filter(|_| self.reads(file, plugin)).cloned()
            };
            let (own_old, own_new) =
                (table(CRI_V1).or(table(CRI_V2)), file.tree.at(&["plugins", successor]).cloned());
            if self.containerd < V2_0 {
                // A later file replaces a plugin's whole table.
                old = own_old.unwrap_or(old);
            } else if self.containerd < V2_3 {
                old.overlay(own_old.unwrap_or_default(), usize::MAX);
                new.overlay(own_new.unwrap_or_default(), usize::MAX);
            } else {
                new.overlay(
                    migrated(own_old.unwrap_or_default(), own_new.unwrap_or_default()),
                    usize::MAX,
                );
            }
        }
        migrated(old, new)
    }

    /// Why settings in this file's table of this name do not reach the CRI plugin.
    pub fn cause(&self, file: &File, plugin: &str) -> Cause {
        let (containerd, path) = (self.containerd, file.path.display());
        let of_version = |reason, remedy| Cause { reason, remedy, is_version: true };
        let is_old_name = plugin == CRI_V2 || (plugin == CRI_V1 && containerd >= V2_0);
        let is_unread = is_old_name && !self.reads(file, plugin);
        match self.deciding {
            None if is_unread => of_version(
                format!(
                    "{path} has no `version`, so containerd {containerd} does not read [plugins.{plugin:?}]"
                ),
                match plugin {
                    CRI_V1 => {
                        format!("begin the file with `version = 2`, and name the plugin {CRI_V2:?}")
                    }
                    _ => "begin the file with `version = 2`".to_owned(),
                },
            ),
            Some(newer)
                if is_unread && plugin == CRI_V2 && file.format() < 3 && containerd >= V2_0 =>
            {
                of_version(
                    format!(
                        "{} has version 3, so containerd {containerd} does not migrate version 2 settings",
                        newer.path.display()
                    ),
                    format!(
                        "give all files one version: write {} in version 2, or {path} in version 3",
                        newer.path.display()
                    ),
                )
            }
            _ => self.cause_of_place(file, plugin),
        }
    }

    fn cause_of_place(&self, file: &File, plugin: &str) -> Cause {
        let wanted = self.plugin_to_write();
        let last = self.files.iter().rev().find(|it| it.tree.at(&["plugins", wanted]).is_some());
        let reason = match last {
            _ if !self.reads(file, plugin) => {
                format!(
                    "containerd {} does not read it under [plugins.{plugin:?}]",
                    self.containerd
                )
            }
            Some(last) if last.path != file.path && self.containerd < V2_0 => {
                "containerd 1 keeps only the last file's table of each plugin".to_owned()
            }
            _ => "containerd does not read it in this table".to_owned(),
        };
        let path = last.unwrap_or(file).path.display();
        Cause {
            reason,
            remedy: format!("move it to its place under [plugins.{wanted:?}] in {path}"),
            is_version: false,
        }
    }
}

/// These releases read a `version` above 2 as if it were 2. Later ones refuse it.
fn reads_any_format(containerd: Version) -> bool {
    containerd < Version(1, 6, 32) || (Version(1, 7, 0)..Version(1, 7, 17)).contains(&containerd)
}

/// The settings under version 3's plugin name, with those of version 2 where it has none.
fn migrated(mut old: TracedToml, new: TracedToml) -> TracedToml {
    old.overlay(new, 2);
    old
}
