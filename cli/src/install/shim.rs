//! The shim's file: where containerd will find it, and the copy that we make if need be.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cgward_host::files::{Persistence, write_atomic};
use cgward_node::containerd::OUR_SHIM;
use cgward_node::root::{Root, file_name};
use cgward_node::{Node, Version};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::handler::honours_runtime_path;
use super::outcome::refusal;
use crate::exit::Misuse;
use cgward_node::edit::{Change, remove_temporaries_beside};

pub const USUAL_PATH: &str = "/usr/local/bin/containerd-shim-cgward-v2";
/// This file exists while the shim at the usual path is our copy. The shim itself is too large for
/// the journal.
const COPY_MARKER: &str = "/var/lib/cgward/shim-copied";
/// Directories for installed programs. A home or build directory may be gone tomorrow.
const INSTALL_DIRECTORIES: [&str; 5] =
    ["/usr", "/opt", "/var/lib", "/nix/store", "/home/kubernetes/bin"];

pub struct Shim {
    pub path: PathBuf,
    /// The file to copy there first.
    pub copy_of: Option<PathBuf>,
}

impl Shim {
    /// Chooses the shim: the one named, else the one beside this program, else the one that
    /// containerd finds.
    pub fn find(node: &Node, root: &Root, named: Option<&Path>) -> Result<Self> {
        let at = |path: &Path| Self { path: path.to_owned(), copy_of: None };
        let found = node.containerd.locate(root, Path::new(OUR_SHIM));
        let is_found = |path: &Path| {
            found.as_ref().is_some_and(|found| root.resolve(found).ok() == root.resolve(path).ok())
        };
        if let Some(path) = named {
            let fault = if !path.is_absolute() || file_name(path) != OUR_SHIM {
                format!("must be an absolute path that ends in /{OUR_SHIM}")
            } else if !honours_runtime_path(node) && !is_found(path) {
                format!("must be first on the PATH of containerd {}", node.containerd.version)
            } else {
                return Ok(at(path));
            };
            return Err(Misuse(format!("--shim {}: {fault}", path.display())).into());
        }
        let usual = Path::new(USUAL_PATH);
        let beside = std::env::current_exe().map(|program| program.with_file_name(OUR_SHIM));
        let Some(beside) = beside.ok().filter(|path| root.is_live() && root.is_executable(path))
        else {
            return Ok(at(found.as_deref().unwrap_or(usual)));
        };
        let is_installed = INSTALL_DIRECTORIES.iter().any(|place| beside.starts_with(place));
        if is_found(&beside)
            || (honours_runtime_path(node) && is_installed && only_root_can_replace(&beside))
        {
            return Ok(at(&beside));
        }
        let content = fs::read(&beside).with_context(|| format!("cannot read {OUR_SHIM}"))?;
        if fs::read(usual).is_ok_and(|installed| installed == content) {
            return Ok(at(usual));
        }
        if root.exists(usual) && !is_copy(root) {
            let message = format!("{USUAL_PATH} differs from {}", beside.display());
            return Err(refusal(
                message,
                format!("replace it, or keep it with --shim {USUAL_PATH}"),
            ));
        }
        let directory = usual.ancestors().find(|path| path.is_dir()).unwrap_or(usual);
        if access(directory, AccessFlags::W_OK) == Err(Errno::EROFS) {
            let remedy = "put both programs where only root can write, such as /opt/bin, and run that cgward";
            return Err(refusal(format!("{} is read-only", directory.display()), remedy));
        }
        Ok(Self { path: usual.to_owned(), copy_of: Some(beside) })
    }

    /// Fails unless the program starts on this machine.
    pub async fn ensure_runs(&self) -> Result<()> {
        let path = self.copy_of.as_ref().unwrap_or(&self.path);
        Version::ask(path, OUR_SHIM).await.map(drop).ok_or_else(|| {
            let message = format!("{} is missing, or does not run here", path.display());
            refusal(message, format!("put {OUR_SHIM} beside cgward, or name it with --shim"))
        })
    }

    /// The change that records the copy. It is made first, so a killed run leaves no unknown copy.
    pub fn mark_as_copy(&self, root: &Root) -> Result<Vec<Change>> {
        let mut staged = root.clone();
        if self.copy_of.is_some() {
            staged.stage_text(Path::new(COPY_MARKER), format!("{USUAL_PATH}\n"))?;
        }
        Change::between(root, &staged)
    }

    pub fn copy(&self, root: &Root) -> Result<()> {
        let Some(source) = &self.copy_of else { return Ok(()) };
        remove_temporaries_beside(root, &self.path);
        let copied = fs::create_dir_all(self.path.with_file_name(""))
            .and_then(|()| fs::read(source))
            .and_then(|bytes| write_atomic(&self.path, &bytes, 0o755, Persistence::Synced));
        copied.map_err(|error| {
            let message = format!("cannot write {USUAL_PATH}: {error}");
            refusal(message, "put the shim where only root can write, and name it with --shim")
        })
    }
}

pub fn is_copy(root: &Root) -> bool {
    root.exists(COPY_MARKER)
}

pub fn remove_copy(root: &Root) -> Result<()> {
    let path = root.resolve_parent(Path::new(USUAL_PATH))?;
    remove_temporaries_beside(root, &path);
    if is_copy(root) && root.exists(&path) {
        fs::remove_file(root.on_host(&path))
            .with_context(|| format!("cannot remove {USUAL_PATH}"))?;
    }
    Ok(())
}

/// containerd runs the shim as root, so no one else may be able to replace it.
fn only_root_can_replace(path: &Path) -> bool {
    path.ancestors().all(|p| fs::metadata(p).is_ok_and(|m| m.uid() == 0 && m.mode() & 0o022 == 0))
}
