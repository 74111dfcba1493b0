//! The files in which a handler can be written on this node, and how to add it to each kind of
//! file.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cgward_node::containerd::{CRI_PLUGINS, Config, default_handler_keys, handler_keys};
use cgward_node::layout::{Extension, Obstacle, Request, Syntax, is_in_image};
use cgward_node::{Node, Root, Version};

use super::handler::DEFAULT_NAME;
use super::outcome::refusal;
use cgward_node::doctor::manual_steps::steps_to_leave_image;
use cgward_node::edit::toml;

#[derive(Clone, Debug)]
pub struct Destination {
    pub file: Extension,
    /// The file that the distribution makes from it, if containerd does not read it directly.
    pub rendered: Option<PathBuf>,
}

/// What to add to a file: the handler's tables, unless the operator wrote them, and the default.
pub struct Addition<'a> {
    pub plugin: &'a str,
    pub name: &'a str,
    pub tables: Option<String>,
    pub as_default: bool,
}

/// Whether the distribution overwrites this file.
pub fn is_generated(node: &Node, path: &Path) -> bool {
    node.layout.generator_of(path).is_some()
}

/// Whether a file of ours is where the distribution looks only when the node boots.
pub fn is_read_at_boot(node: &Node, root: &Root, path: &Path) -> bool {
    let extension =
        (node.layout.extension)(root, &Request { node, format: None, stem: DEFAULT_NAME });
    extension.is_ok_and(|file| file.is_read_at_boot && file.path.parent() == path.parent())
}

/// The files worth trying, best first.
pub fn candidates(
    node: &Node,
    root: &Root,
    config: &Config,
    name: &str,
) -> Result<Vec<Destination>> {
    let main = &node.containerd.config_path;
    let values = toml::meaning(&root.read_text(main)?.unwrap_or_default()).unwrap_or_default();
    let format = values["version"].as_u64();
    let initial_text = format.map(|format| format!("version = {format}\n")).unwrap_or_default();
    let stem = if name == DEFAULT_NAME { name.to_owned() } else { format!("cgward-{name}") };
    let direct = |path: PathBuf, initial_text: &str| Destination {
        file: Extension::new(path, Syntax::Toml, initial_text),
        rendered: None,
    };

    let mut destinations = Vec::new();
    // Before 2.0, a drop-in would replace all of the operator's CRI settings.
    if node.containerd.version >= Version(2, 0, 0) {
        let imports = values["imports"].as_array().into_iter().flatten().filter_map(|i| i.as_str());
        let patterns = imports.map(|import| main.with_file_name("").join(import));
        let paths =
            patterns.filter(|pattern| pattern.ends_with("*.toml") || pattern.ends_with("*"));
        let paths = paths.map(|pattern| pattern.with_file_name(format!("{stem}.toml")));
        let paths = paths.filter(|path| !path.to_string_lossy().contains(['*', '?', '[']));
        destinations.extend(paths.map(|path| direct(path, &initial_text)));
    }
    let cri_file = config.cri_origin.as_ref().map_or(main, |origin| &origin.path);
    // Every containerd reads version 2.
    destinations.extend([main, cri_file].map(|path| direct(path.clone(), "version = 2\n")));
    let is_read_only = |path: &Path| root.resolve(path).is_ok_and(|path| is_in_image(&path));
    destinations.retain(|it| !is_generated(node, &it.file.path) && !is_read_only(&it.file.path));
    if !is_generated(node, main) {
        if destinations.is_empty() {
            let message = format!(
                "{} is part of the system's image, which is read-only or is replaced by an upgrade",
                main.display()
            );
            return Err(refusal(
                message,
                format!("{}; then install again", steps_to_leave_image(node, main)),
            ));
        }
        return Ok(destinations);
    }
    match (node.layout.extension)(root, &Request { node, format, stem: &stem }) {
        Ok(file) => destinations.push(Destination { file, rendered: Some(cri_file.clone()) }),
        Err(Obstacle { message, remedy }) if destinations.is_empty() => {
            return Err(refusal(message, remedy));
        }
        Err(_) => {}
    }
    Ok(destinations)
}

impl Destination {
    /// The file's text with the addition. `None` if the file cannot take it.
    pub fn with(&self, text: &str, addition: &Addition<'_>) -> Option<String> {
        match self.file.syntax {
            Syntax::Toml => addition.merged_into(text),
            Syntax::Template => {
                let lines = addition.merged_into("").filter(|lines| !lines.contains("{{"))?;
                Some(toml::append(text, &lines))
            }
            Syntax::InYaml { head, indent } => {
                let lines = addition.merged_into("").filter(|_| text.is_empty())?;
                let indented = |line: &str| format!("{indent}{line}").trim_end().to_owned() + "\n";
                Some(head.to_owned() + &lines.lines().map(indented).collect::<String>())
            }
        }
    }

    /// Predicts the file that the distribution will generate, from the one that it generated last.
    pub fn predict_rendered(&self, rendered: &str, addition: &Addition<'_>) -> Option<String> {
        match self.file.syntax {
            Syntax::Template => self.with(rendered, addition),
            _ => addition.merged_into(rendered),
        }
    }
}

impl Addition<'_> {
    pub fn merged_into(&self, text: &str) -> Option<String> {
        let text = match &self.tables {
            Some(tables) => toml::add_table(text, &handler_keys(self.plugin, self.name), tables)?,
            None => text.to_owned(),
        };
        match self.as_default {
            true => {
                toml::set(&text, &default_handler_keys(self.plugin), &format!("\"{}\"", self.name))
            }
            false => Some(text),
        }
    }
}

/// The names under which a file may hold the CRI plugin's settings, likeliest first.
pub fn plugins(config: &Config) -> impl Iterator<Item = &'static str> {
    let others = CRI_PLUGINS.into_iter().filter(|plugin| *plugin != config.cri_plugin);
    [config.cri_plugin].into_iter().chain(others)
}
