//! A node's files: this machine's or those under `--sysroot`, seen with any staged changes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use cgward_host::files::read_limited;
use cgward_policy::finding::Status;
use cgward_policy::text::without_bom;
use serde::{Deserialize, Serialize};

use crate::source::{FileProblem, Origin};
use crate::text::Text;

/// A larger configuration file is refused unread.
pub const MAX_FILE_BYTES: usize = 1 << 20;
pub const NULL_DEVICE: &str = "/dev/null";
const MAX_LINKS: usize = 40;

/// What is at a path. A link at the end of the path is not followed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Entry {
    Absent,
    File(Vec<u8>),
    Link(PathBuf),
}

/// A node's file system. Every path that it takes or returns is a path as the node sees it, and no
/// link leads out of a sysroot.
#[derive(Clone, Debug, Default)]
pub struct Root {
    sysroot: Option<PathBuf>,
    staged: BTreeMap<PathBuf, Entry>,
    accesses: Option<Arc<Mutex<Accesses>>>,
}

/// Each resolved path that was looked at.
pub type Accesses = BTreeMap<PathBuf, Access>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    pub is_read: bool,
    pub is_listed: bool,
    pub format: Option<Format>,
}

/// What a file is parsed as, where its path does not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// containerd's, or that of one of its shims.
    Toml,
    OwnConfig,
    Kubelet,
    SavedState,
    /// The configuration of k3s or RKE2.
    Rancher,
    /// A unit, or the configuration of systemd or logind.
    Unit,
    Environment,
    /// Nothing but a daemon's flags.
    Flags,
}

impl Root {
    pub fn live() -> Self {
        Self::default()
    }

    pub fn under(sysroot: impl Into<PathBuf>) -> Self {
        Self { sysroot: Some(sysroot.into()), ..Self::default() }
    }

    pub fn is_live(&self) -> bool {
        self.sysroot.is_none()
    }

    /// The same files, with a record of [`Self::accesses`].
    pub fn recording(&self) -> Self {
        Self { accesses: Some(Arc::default()), ..self.clone() }
    }

    pub fn accesses(&self) -> Accesses {
        self.accesses.as_ref().and_then(|it| Some(it.lock().ok()?.clone())).unwrap_or_default()
    }

    fn record(&self, resolved: &Path, note: impl FnOnce(&mut Access)) {
        if let Some(mut accesses) = self.accesses.as_ref().and_then(|it| it.lock().ok()) {
            note(accesses.entry(resolved.to_owned()).or_default());
        }
    }

    /// Records what a file is parsed as, so that `cgward report` can write it anew. The first
    /// reader decides.
    pub fn note_format(&self, path: impl AsRef<Path>, format: Format) {
        if let Some(accesses) = &self.accesses
            && let Ok(resolved) = self.resolve(path.as_ref())
            && let Ok(mut accesses) = accesses.lock()
        {
            accesses.entry(resolved).or_default().format.get_or_insert(format);
        }
    }

    /// Where a resolved path is on this machine.
    pub fn on_host(&self, resolved: &Path) -> PathBuf {
        self.record(resolved, |_| {});
        match &self.sysroot {
            Some(sysroot) => sysroot.join(resolved.strip_prefix("/").unwrap_or(resolved)),
            None => resolved.to_owned(),
        }
    }

    /// Follows every link as the node would. The path need not exist.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf, FileProblem> {
        let mut resolved = PathBuf::from("/");
        self.walk(&mut resolved, path, &mut 0)
            .map_err(|error| FileProblem::unreadable(path, &error))?;
        Ok(resolved)
    }

    /// As [`Self::resolve`], but a link at the end is not followed.
    pub fn resolve_parent(&self, path: &Path) -> Result<PathBuf, FileProblem> {
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => Ok(self.resolve(parent)?.join(name)),
            _ => self.resolve(path),
        }
    }

    fn walk(&self, resolved: &mut PathBuf, path: &Path, links: &mut usize) -> io::Result<()> {
        for component in path.components() {
            match component {
                Component::RootDir => *resolved = "/".into(),
                Component::ParentDir => drop(resolved.pop()),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    resolved.push(name);
                    if let Some(target) = self.link_at(resolved) {
                        *links += 1;
                        if *links > MAX_LINKS {
                            return Err(nix::errno::Errno::ELOOP.into());
                        }
                        resolved.pop();
                        self.walk(resolved, &target, links)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn link_at(&self, resolved: &Path) -> Option<PathBuf> {
        match self.staged.get(resolved) {
            Some(Entry::Link(target)) => Some(target.clone()),
            Some(_) => None,
            None => fs::read_link(self.on_host(resolved)).ok(),
        }
    }

    /// What is at a path whose parent is already resolved, with staged changes applied.
    pub fn entry(&self, path: &Path) -> Result<Entry, FileProblem> {
        match self.staged.get(path) {
            Some(entry) => Ok(entry.clone()),
            None => self.entry_on_disk(path).map_err(|error| FileProblem::unreadable(path, &error)),
        }
    }

    pub fn entry_on_disk(&self, path: &Path) -> io::Result<Entry> {
        self.record(path, |access| access.is_read = true);
        let on_host = self.on_host(path);
        match fs::symlink_metadata(&on_host) {
            Ok(kind) if kind.is_symlink() => fs::read_link(on_host).map(Entry::Link),
            Ok(kind) if kind.is_file() => read_limited(&on_host, MAX_FILE_BYTES).map(Entry::File),
            Ok(_) => Err(io::Error::other("not a regular file")),
            Err(error) if is_absent(&error) => Ok(Entry::Absent),
            Err(error) => Err(error),
        }
    }

    /// A file's bytes, or `None` where there is no file.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>, FileProblem> {
        let path = path.as_ref();
        let entry = self.resolve(path).and_then(|resolved| {
            let is_null = resolved == Path::new(NULL_DEVICE);
            if is_null { Ok(Entry::File(Vec::new())) } else { self.entry(&resolved) }
        });
        match entry.map_err(|problem| FileProblem { origin: Origin::file(path), ..problem })? {
            Entry::File(bytes) => Ok(Some(bytes)),
            _ => Ok(None),
        }
    }

    /// The problem that a file is named but does not exist. That is not the node's fault if the
    /// sysroot lacks the whole top directory, as a copy of `/etc` lacks `/var`.
    pub fn missing(&self, path: &Path, wanted_by: impl std::fmt::Display) -> FileProblem {
        let problem = FileProblem::missing(path, wanted_by);
        if path.to_string_lossy().contains('%') {
            let remedy =
                "run on the started node, where systemd has filled in the specifier".into();
            return FileProblem { remedy, status: Status::Unknown, ..problem };
        }
        let top: PathBuf = path.components().take(2).collect();
        if self.is_live() || top == path || self.exists(&top) {
            return problem;
        }
        let remedy = format!("copy it too: the sysroot has no {}", top.display());
        FileProblem { remedy, status: Status::Unknown, ..problem }
    }

    /// Reads a file whose format allows only UTF-8.
    pub fn read_utf8(&self, path: &Path) -> Result<Option<Text>, FileProblem> {
        self.read(path)?.map(|bytes| Text::decode_utf8(path, &bytes)).transpose()
    }

    /// As [`Self::read_utf8`], for a caller that needs only the text.
    pub fn read_text(&self, path: &Path) -> Result<Option<String>, FileProblem> {
        Ok(self.read_utf8(path)?.map(|text| text.body))
    }

    /// Reads a file whose daemon tolerates bytes that are not UTF-8.
    pub fn read_lossy(&self, path: impl AsRef<Path>) -> Result<Option<String>, FileProblem> {
        Ok(self.read(path)?.map(|bytes| String::from_utf8_lossy(without_bom(&bytes)).into_owned()))
    }

    /// The text of a file that only hints at something, so that it is no error not to have it.
    pub fn hint(&self, path: impl AsRef<Path>) -> Option<String> {
        self.read_lossy(path).ok().flatten()
    }

    /// A directory's entries in byte order; none where there is no directory.
    pub fn list(&self, directory: impl AsRef<Path>) -> Result<Vec<PathBuf>, FileProblem> {
        let directory = directory.as_ref();
        let resolved = self.resolve(directory)?;
        self.record(&resolved, |access| access.is_listed = true);
        let mut names: BTreeSet<_> = match fs::read_dir(self.on_host(&resolved)) {
            Ok(entries) => entries.flatten().map(|entry| entry.file_name()).collect(),
            Err(error) if is_absent(&error) => BTreeSet::new(),
            Err(error) => return Err(FileProblem::unreadable(directory, &error)),
        };
        for (path, entry) in &self.staged {
            if let Some(name) = path.file_name().filter(|_| path.parent() == Some(&resolved)) {
                match entry {
                    Entry::Absent => names.remove(name),
                    _ => names.insert(name.to_owned()),
                };
            }
        }
        Ok(names.into_iter().map(|name| directory.join(name)).collect())
    }

    /// The paths that match an absolute shell pattern, in order.
    pub fn glob(&self, pattern: &Path) -> Result<Vec<PathBuf>, FileProblem> {
        let mut found = vec![PathBuf::new()];
        for component in pattern {
            // Go's matcher, which containerd uses, treats `**` like `*`.
            let text = component.to_string_lossy().replace("**", "*");
            let matcher = glob::Pattern::new(&text).ok().filter(|_| text.contains(['*', '?', '[']));
            let Some(matcher) = matcher else {
                found.iter_mut().for_each(|path| path.push(component));
                continue;
            };
            let listed: Result<Vec<_>, _> = found.iter().map(|path| self.list(path)).collect();
            found = listed?.concat();
            found.retain(|path| matcher.matches(&file_name(path)));
        }
        found.retain(|path| self.exists(path));
        Ok(found)
    }

    /// The metadata on disk, links followed.
    pub fn metadata(&self, path: impl AsRef<Path>) -> Option<fs::Metadata> {
        fs::metadata(self.on_host(&self.resolve(path.as_ref()).ok()?)).ok()
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        let resolved = self.resolve(path.as_ref()).ok();
        match resolved.and_then(|resolved| self.staged.get(&resolved)) {
            Some(entry) => *entry != Entry::Absent,
            None => self.metadata(path).is_some(),
        }
    }

    pub fn is_dir(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path).is_some_and(|metadata| metadata.is_dir())
    }

    pub fn is_executable(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path).is_some_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
    }

    /// Stages new text for the file that `path` leads to, keeping its byte order mark. Nothing is
    /// written to disk.
    pub fn stage_text(&mut self, path: &Path, body: impl AsRef<str>) -> Result<(), FileProblem> {
        let old = self.read_utf8(path).ok().flatten().unwrap_or_default();
        self.stage(&self.resolve(path)?, Entry::File(old.encode_edited(body.as_ref())))
    }

    /// Stages an entry at `path` itself, replacing a link if one is there.
    pub fn stage(&mut self, path: &Path, entry: Entry) -> Result<(), FileProblem> {
        self.staged.insert(self.resolve_parent(path)?, entry);
        Ok(())
    }

    pub fn staged(&self) -> &BTreeMap<PathBuf, Entry> {
        &self.staged
    }
}

pub fn file_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

#[cfg(test)]
impl Root {
    /// A node that holds only these files.
    pub fn holding(files: &[(&str, &str)]) -> Self {
        let mut root = Self::under("/nonexistent");
        for (path, text) in files {
            root.stage_text(Path::new(path), *text).unwrap();
        }
        root
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_leads_out_of_a_sysroot() {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("etc")).unwrap();
        fs::write(directory.path().join("etc/passwd"), "inside").unwrap();
        for (name, target) in [("a", "/etc/passwd"), ("b", "../../../etc/passwd"), ("c", "c")] {
            symlink(target, directory.path().join(name)).unwrap();
        }
        let root = Root::under(directory.path());
        for path in ["/a", "/b", "/../../etc/passwd"] {
            assert_eq!(root.read(path).unwrap().unwrap(), b"inside");
        }
        assert!(root.read("/c").unwrap_err().message.contains("symbolic links"));
    }

    #[test]
    fn staged_files_are_listed_and_matched() {
        let root = Root::holding(&[("/d/b.toml", ""), ("/d/a.toml", ""), ("/d/a.bak", "")]);
        let found = root.glob(Path::new("/d/*.toml")).unwrap();
        assert_eq!(found, [Path::new("/d/a.toml"), Path::new("/d/b.toml")]);
    }
}
