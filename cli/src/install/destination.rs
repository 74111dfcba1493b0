//! The files in which a handler can be written on this node, and how to add it to each kind of
//! file.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cgward_node::containerd::{CRI_PLUGINS, Config, default_handler_keys, handler_keys};
use cgward_node::layout::ConfigSource;
use cgward_node::{Node, Root, Version};

use super::handler::DEFAULT_NAME;
use super::outcome::refusal;
use crate::edit::toml;

/// The files in here take effect only when the node boots.
pub const EKS_DIRECTORY: &str = "/etc/eks";
const BASE_TEMPLATE: &str = "{{ template \"base\" . }}\n";
const NODE_CONFIG: &str =
    "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  containerd:\n    config: |\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    Toml,
    /// A Go template that renders TOML.
    Template,
    /// nodeadm's YAML, with TOML inside.
    NodeConfig,
}

#[derive(Clone, Debug)]
pub struct Destination {
    pub path: PathBuf,
    pub file_format: FileFormat,
    /// What a new file must hold before any handler.
    pub initial_text: String,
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

/// Whether the distribution overwrites this file. k0s lets the operator take its root file over.
pub fn is_generated(node: &Node, root: &Root, path: &Path) -> bool {
    let is_taken_over = node.layout.containerd_config_source == ConfigSource::K0sDropIns
        && path == node.containerd.config_path
        && root.read_lossy(path).ok().flatten().is_some_and(|t| !t.contains("k0s_managed=true"));
    node.layout.generator_of(path).is_some() && !is_taken_over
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
        path,
        file_format: FileFormat::Toml,
        initial_text: initial_text.to_owned(),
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
    destinations.retain(|destination| !is_generated(node, root, &destination.path));
    if !is_generated(node, root, main) {
        return Ok(destinations);
    }

    let distribution = node.layout.name;
    if !root.exists(main) {
        let message = format!("{} does not exist until {distribution} has started", main.display());
        return Err(refusal(message, "install on the started node"));
    }
    let generator_input = |path, file_format, initial_text: &str| Destination {
        path,
        file_format,
        initial_text: initial_text.to_owned(),
        rendered: Some(cri_file.clone()),
    };
    destinations.extend(match node.layout.containerd_config_source {
        ConfigSource::Operator => None,
        ConfigSource::RancherTemplate => {
            let name = if format >= Some(3) { "config-v3.toml.tmpl" } else { "config.toml.tmpl" };
            Some(generator_input(main.with_file_name(name), FileFormat::Template, BASE_TEMPLATE))
        }
        ConfigSource::K0sDropIns => {
            let path = format!("/etc/k0s/containerd.d/{stem}.toml");
            Some(generator_input(path.into(), FileFormat::Toml, &initial_text))
        }
        ConfigSource::MicroK8sTemplate => {
            let path = main.with_file_name("containerd-template.toml");
            root.exists(&path).then(|| generator_input(path, FileFormat::Toml, ""))
        }
        ConfigSource::Nodeadm => {
            // Older EKS images are set up by a script, which reads no NodeConfig.
            let is_older = root.exists("/etc/eks/bootstrap.sh") && !root.exists("/usr/bin/nodeadm");
            let path = format!("{EKS_DIRECTORY}/nodeadm.d/{stem}.yaml");
            (!is_older).then(|| generator_input(path.into(), FileFormat::NodeConfig, ""))
        }
    });
    if destinations.is_empty() {
        let message =
            format!("{distribution} overwrites {} from an unknown source", main.display());
        return Err(refusal(message, "add the handler to that source by hand"));
    }
    Ok(destinations)
}

impl Destination {
    /// The file's text with the addition. `None` if the file cannot take it.
    pub fn with(&self, text: &str, addition: &Addition<'_>) -> Option<String> {
        match self.file_format {
            FileFormat::Toml => addition.merged_into(text),
            FileFormat::Template => {
                let lines = addition.merged_into("").filter(|lines| !lines.contains("{{"))?;
                Some(toml::append(text, &lines))
            }
            FileFormat::NodeConfig => {
                let lines = addition.merged_into("").filter(|_| text.is_empty())?;
                let indent = |line: &str| format!("      {line}").trim_end().to_owned() + "\n";
                Some(NODE_CONFIG.to_owned() + &lines.lines().map(indent).collect::<String>())
            }
        }
    }

    /// Predicts the file that the distribution will generate, from the one that it generated last.
    pub fn predict_rendered(&self, rendered: &str, addition: &Addition<'_>) -> Option<String> {
        match self.file_format {
            FileFormat::Template => self.with(rendered, addition),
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
