//! Has containerd itself read the staged files, before any of them is written.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use cgward_node::containerd::{CRI_PLUGINS, dump, handler_keys};
use cgward_node::{Node, Root};

use super::outcome::refusal;
use cgward_node::edit::toml;

/// Fails unless containerd loads the files of `next`, and finds in them the handler named.
pub async fn with_containerd(next: &Node, staged: &Root, handler: Option<&str>) -> Result<()> {
    let containerd = &next.containerd;
    let config = containerd.require_config()?;
    let program = containerd.program().ok_or_else(|| {
        refusal("containerd neither runs nor is installed", "install it first, or use --sysroot")
    })?;
    if config.files.is_empty() {
        return Ok(());
    }

    // The copies import one another in the order in which containerd reads the originals.
    // Their directory is private, because the files may hold a registry's credentials.
    let private = Permissions::from_mode(0o700);
    let directory = tempfile::Builder::new().prefix("cgward-").permissions(private).tempdir();
    let directory = directory.context("cannot make a temporary directory")?;
    let copy = |index: usize| directory.path().join(format!("{index}.toml"));
    for (index, path) in config.files.iter().enumerate() {
        let mut text = staged.read_text(path)?.unwrap_or_default();
        if toml::spelling(&text, &["imports"]).is_some() {
            let others = (1..config.files.len()).filter(|_| index == 0).map(copy);
            let imports = serde_json::to_string(&others.collect::<Vec<_>>())?;
            text = toml::set(&text, &["imports"], &imports).context("cannot copy the imports")?;
        }
        fs::write(copy(index), text).context("cannot write a temporary file")?;
    }
    let remedy = "nothing was changed; check the present files with `containerd config dump`";
    let dump = dump(&program, &copy(0)).await?.map_err(|mut said| {
        for (index, path) in config.files.iter().enumerate() {
            said = said.replace(&*copy(index).to_string_lossy(), &path.to_string_lossy());
        }
        // containerd may give a line without its file.
        let files: Vec<_> = config.files.iter().map(|path| path.to_string_lossy()).collect();
        refusal(
            format!("containerd rejects the configuration in {}: {said}", files.join(", ")),
            remedy,
        )
    })?;
    let Some(handler) = handler.and_then(|name| config.handlers.get(name)) else { return Ok(()) };
    let dump = toml::meaning(&dump).unwrap_or_default();
    let mut tables =
        CRI_PLUGINS.iter().filter_map(|p| toml::at(&dump, &handler_keys(p, &handler.name)));
    let agrees = |table: &serde_json::Value| {
        let same = |key| handler.settings.get(key).is_none_or(|ours| table.get(key) == Some(ours));
        same("runtime_type") && same("runtime_path")
    };
    tables.any(agrees).then_some(()).ok_or_else(|| {
        refusal(format!("containerd would not load handler {:?}", handler.name), remedy)
    })
}
