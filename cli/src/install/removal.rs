//! What each of our records in the undo journal is for, and how to stage taking them back.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cgward_node::Node;
use cgward_node::containerd::{CRI_PLUGINS, default_handler_keys, handler_keys};
use cgward_node::root::{Entry, Root, file_name};

use super::handler::marked_in;
use super::outcome::refusal;
use super::place::{self, is_generated};
use crate::edit::{Change, Record, toml};

/// What a file needed before it could take a handler. Others may come to rely on it.
pub const GROUNDWORK: &str = "install/groundwork";
/// Files that the shim reads, which stay for as long as it is in use.
pub const SUPPORT: &str = "install/support";
const HANDLER: &str = "install/handler/";

pub fn handler_purpose(name: &str) -> String {
    format!("{HANDLER}{name}")
}

pub fn audit_purpose(name: &str) -> String {
    format!("{SUPPORT}/audit/{name}")
}

pub fn handler_of(record: &Record) -> Option<&str> {
    record.purpose.strip_prefix(HANDLER)
}

/// Stages the files as they would be without a record.
pub fn revert(root: &mut Root, record: &Record) -> Result<()> {
    let owns = |keys: &[&str]| match keys {
        ["plugins", _, "containerd", "runtimes", name] => {
            record.purpose == GROUNDWORK || handler_of(record) == Some(name)
        }
        _ => false,
    };
    for change in &record.changes {
        let path = root.resolve(&change.path)?;
        let reverted = change.revert(&root.entry(&path)?, &owns).ok_or_else(|| {
            let message = format!("what install wrote in {} has been edited", path.display());
            refusal(message, "remove those lines by hand, then run this again")
        })?;
        root.stage(&path, reverted)?;
    }
    Ok(())
}

/// The files that may hold a handler of ours, and that are not generated.
fn sources(node: &Node, root: &Root, name: &str) -> BTreeSet<PathBuf> {
    let mut paths = BTreeSet::from([node.containerd.config_path.clone()]);
    if let Ok(config) = &node.containerd.config {
        let places = place::candidates(node, root, config, name).unwrap_or_default();
        paths.extend(config.files.iter().cloned().chain(places.into_iter().map(|p| p.path)));
    }
    paths.retain(|path| !is_generated(node, root, path));
    paths
}

/// The handlers that the journal or a file's comments say we added.
pub fn installed(node: &Node, root: &Root, records: &[Record]) -> BTreeSet<String> {
    let files = node.containerd.config.iter().flat_map(|config| config.files.iter().cloned());
    let paths = sources(node, root, super::handler::DEFAULT_NAME).into_iter().chain(files);
    let texts: Vec<String> = paths.filter_map(|path| root.read_lossy(path).ok()?).collect();
    let marked = texts.iter().flat_map(|text| marked_in(text));
    records.iter().filter_map(handler_of).chain(marked).map(str::to_owned).collect()
}

/// Stages the files without these handlers.
pub fn strip(node: &Node, root: &mut Root, records: &[Record], names: &[&str]) -> Result<()> {
    let is_wanted = |record: &&Record| handler_of(record).is_some_and(|name| names.contains(&name));
    records.iter().rev().filter(is_wanted).try_for_each(|record| revert(root, record))?;
    // The journal does not follow a file that was copied here, or into a snap's next revision.
    for name in names {
        for path in sources(node, root, name) {
            let text = root.read_lossy(&path)?.unwrap_or_default();
            if marked_in(&text).any(|marked| marked == *name) {
                strip_unrecorded(root, &path, name)?;
            }
        }
    }
    Ok(())
}

fn strip_unrecorded(root: &mut Root, path: &Path, name: &str) -> Result<()> {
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
    let says = toml::meaning(text)?;
    let under =
        |plugin| Some((plugin, toml::at(&says, &default_handler_keys(plugin))?.as_str()?.into()));
    CRI_PLUGINS.into_iter().rev().find_map(under)
}

/// Gives the default back where a file still names a handler that is gone, as after the operator
/// made ours the default by hand. Says whether any did.
pub fn restore_default(
    node: &Node,
    root: &mut Root,
    records: &[Record],
    gone: &[&str],
) -> Result<bool> {
    let handlers = node.containerd.config.as_ref().map(|config| &config.handlers);
    let stays = |name: &str| {
        !gone.contains(&name) && handlers.is_ok_and(|handlers| handlers.get(name).is_some())
    };
    let earlier_texts = records.iter().filter(|record| handler_of(record).is_some());
    let earlier_texts = earlier_texts.flat_map(|record| &record.changes).filter_map(text_before);
    let mut earlier = earlier_texts.filter_map(default_in).map(|(_, name)| name);
    let earlier = earlier.find(|name| stays(name)).and_then(|name| toml::scalar(&name.into()));

    let mut has_restored = false;
    for path in sources(node, root, super::handler::DEFAULT_NAME) {
        let text = root.read_text(&path)?.unwrap_or_default();
        let Some((plugin, name)) = default_in(&text) else { continue };
        if gone.contains(&name.as_str())
            || (handlers.is_ok() && !stays(&name) && was_ours(records, &name))
        {
            let edited = match &earlier {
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
fn was_ours(records: &[Record], name: &str) -> bool {
    let texts = records.iter().flat_map(|record| &record.changes).filter_map(text_before);
    texts.flat_map(marked_in).any(|marked| marked == name)
}

fn text_before(change: &Change) -> Option<&str> {
    let Entry::File(bytes) = &change.before else { return None };
    str::from_utf8(bytes).ok()
}

/// What `next` has staged beyond `root`, apart from files that would only be rearranged.
pub fn real_changes(root: &Root, next: &Root) -> Result<Vec<Change>> {
    let says = |entry: &Entry| match entry {
        Entry::File(bytes) => {
            let text = str::from_utf8(bytes).ok()?;
            // A template is not TOML, but its lines tell.
            let mut lines: Vec<&str> = text.lines().collect();
            lines.sort_unstable();
            Some(toml::meaning(text).unwrap_or_else(|| lines.into()))
        }
        _ => None,
    };
    let mut changes = Change::between(root, next)?;
    changes.retain(|c| says(&c.before).is_none_or(|before| Some(before) != says(&c.after)));
    Ok(changes)
}
