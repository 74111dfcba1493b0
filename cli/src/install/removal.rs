//! Finds the handlers that `install` added, and stages their removal.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cgward_node::Node;
use cgward_node::containerd::{CRI_PLUGINS, default_handler_keys, handler_keys};
use cgward_node::root::{Entry, Root, file_name};

use super::destination::{self, is_generated};
use super::handler::marked_in;
use super::outcome::refusal;
use cgward_node::edit::{Change, UndoEntry, toml};

/// The files that may hold a handler of ours, and that are not generated.
fn sources(node: &Node, root: &Root, name: &str) -> BTreeSet<PathBuf> {
    let mut paths = BTreeSet::from([node.containerd.config_path.clone()]);
    if let Ok(config) = &node.containerd.config {
        let places = destination::candidates(node, root, config, name).unwrap_or_default();
        paths.extend(config.files.iter().cloned().chain(places.into_iter().map(|p| p.file.path)));
    }
    paths.retain(|path| !is_generated(node, path));
    paths
}

/// The handlers that the journal or a file's comments say we added.
pub fn installed(node: &Node, root: &Root, records: &[UndoEntry]) -> BTreeSet<String> {
    let files = node.containerd.files().iter().cloned();
    let paths = sources(node, root, super::handler::DEFAULT_NAME).into_iter().chain(files);
    let texts: Vec<String> = paths.filter_map(|path| root.read_lossy(path).ok()?).collect();
    let marked = texts.iter().flat_map(|text| marked_in(text));
    records.iter().filter_map(UndoEntry::handler).chain(marked).map(str::to_owned).collect()
}

/// Stages the files without these handlers.
pub fn remove(node: &Node, root: &mut Root, records: &[UndoEntry], names: &[&str]) -> Result<()> {
    let is_wanted =
        |record: &&UndoEntry| record.handler().is_some_and(|name| names.contains(&name));
    records.iter().rev().filter(is_wanted).try_for_each(|record| record.stage_undo(root))?;
    // The journal knows nothing of a file that was copied here, or into a snap's next revision.
    for name in names {
        for path in sources(node, root, name) {
            let text = root.read_lossy(&path)?.unwrap_or_default();
            if marked_in(&text).any(|marked| marked == *name) {
                remove_unrecorded(root, &path, name)?;
            }
        }
    }
    Ok(())
}

fn remove_unrecorded(root: &mut Root, path: &Path, name: &str) -> Result<()> {
    let text = root.read_text(path)?.unwrap_or_default();
    let text = without_handler(&text, name).ok_or_else(|| {
        let message = format!("{} holds handler {name:?}, with no record of it", path.display());
        refusal(message, "remove its lines by hand, then run this again")
    })?;
    let is_ours = file_name(path).starts_with("cgward");
    let text = if is_ours { without_default(&text, name).unwrap_or(text) } else { text };
    match is_ours && text.lines().all(|line| line.is_empty() || line.starts_with("version")) {
        true => Ok(root.stage(path, Entry::Absent)?),
        false => Ok(root.stage_text(path, text)?),
    }
}

pub fn without_handler(text: &str, name: &str) -> Option<String> {
    CRI_PLUGINS
        .iter()
        .try_fold(text.to_owned(), |text, p| toml::remove(&text, &handler_keys(p, name)))
}

pub fn without_default(text: &str, name: &str) -> Option<String> {
    let Some((plugin, _)) = default_in(text).filter(|(_, default)| default == name) else {
        return Some(text.to_owned());
    };
    toml::remove(text, &default_handler_keys(plugin))
}

fn default_in(text: &str) -> Option<(&'static str, String)> {
    let values = toml::meaning(text)?;
    let under =
        |plugin| Some((plugin, toml::at(&values, &default_handler_keys(plugin))?.as_str()?.into()));
    CRI_PLUGINS.into_iter().rev().find_map(under)
}

/// Restores the earlier default handler wherever a file still names one that is gone, as it does if
/// the operator made ours the default by hand. Returns whether any file did.
pub fn restore_default(
    node: &Node,
    root: &mut Root,
    records: &[UndoEntry],
    gone: &[&str],
) -> Result<bool> {
    let handlers = node.containerd.config.as_ref().map(|config| &config.handlers);
    let stays = |name: &str| {
        !gone.contains(&name) && handlers.is_ok_and(|handlers| handlers.get(name).is_some())
    };
    let earlier_texts = records.iter().filter(|record| record.handler().is_some());
    let mut earlier_texts =
        earlier_texts.flat_map(|record| &record.changes).filter_map(text_before);
    let spelling_if_it_stays = |text| {
        let (plugin, _) = default_in(text).filter(|(_, name)| stays(name))?;
        toml::spelling(text, &default_handler_keys(plugin))
    };
    let earlier = earlier_texts.find_map(spelling_if_it_stays);

    let mut has_restored = false;
    for path in sources(node, root, super::handler::DEFAULT_NAME) {
        let text = root.read_text(&path)?.unwrap_or_default();
        let Some((plugin, name)) = default_in(&text) else { continue };
        if gone.contains(&name.as_str())
            || (handlers.is_ok() && !stays(&name) && was_ours(records, &name))
        {
            let edited = match earlier {
                Some(earlier) => toml::set(&text, &default_handler_keys(plugin), earlier),
                None => toml::remove(&text, &default_handler_keys(plugin)),
            };
            root.stage_text(&path, edited.unwrap_or(text))?;
            has_restored = true;
        }
    }
    Ok(has_restored)
}

/// Whether a handler was one of ours when some record was made.
fn was_ours(records: &[UndoEntry], name: &str) -> bool {
    let texts = records.iter().flat_map(|record| &record.changes).filter_map(text_before);
    texts.flat_map(marked_in).any(|marked| marked == name)
}

fn text_before(change: &Change) -> Option<&str> {
    let Entry::File(bytes) = &change.before else { return None };
    str::from_utf8(bytes).ok()
}
