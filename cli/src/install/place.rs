//! Where a handler can be written on this node, and how each kind of file takes it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cgward_node::Node;
use cgward_node::containerd::{CRI_PLUGINS, Config, default_handler_keys, handler_keys};
use cgward_node::layout::ConfigSource;
use cgward_node::root::Root;
use cgward_node::version::Version;

use super::handler::DEFAULT_NAME;
use super::outcome::refusal;
use crate::edit::toml;

/// The files in here take effect only when the node boots.
pub const EKS_DIRECTORY: &str = "/etc/eks";
const BASE_TEMPLATE: &str = "{{ template \"base\" . }}\n";
const NODE_CONFIG: &str =
    "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  containerd:\n    config: |\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Toml,
    /// A Go template that renders TOML.
    Template,
    /// nodeadm's YAML, with TOML inside.
    NodeConfig,
}

#[derive(Clone, Debug)]
pub struct Place {
    pub path: PathBuf,
    pub form: Form,
    /// What a new file must hold before any handler.
    pub seed: String,
    /// The file that the distribution makes from it, if containerd does not read it directly.
    pub rendered: Option<PathBuf>,
}

/// What to write: the handler's tables, unless it has them, and whether it becomes the default.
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

/// The places worth trying, best first.
pub fn candidates(node: &Node, root: &Root, config: &Config, name: &str) -> Result<Vec<Place>> {
    let main = &node.containerd.config_path;
    let says = toml::meaning(&root.read_text(main)?.unwrap_or_default()).unwrap_or_default();
    let format = says["version"].as_u64();
    let seed = format.map(|format| format!("version = {format}\n")).unwrap_or_default();
    let stem = if name == DEFAULT_NAME { name.to_owned() } else { format!("cgward-{name}") };
    let direct = |path: PathBuf, seed: &str| Place {
        path,
        form: Form::Toml,
        seed: seed.to_owned(),
        rendered: None,
    };

    let mut places = Vec::new();
    // Before 2.0, a drop-in would replace all of the operator's CRI settings.
    if node.containerd.version >= Version(2, 0, 0) {
        let imports = says["imports"].as_array().into_iter().flatten().filter_map(|i| i.as_str());
        let patterns = imports.map(|import| main.with_file_name("").join(import));
        let paths =
            patterns.filter(|pattern| pattern.ends_with("*.toml") || pattern.ends_with("*"));
        let paths = paths.map(|pattern| pattern.with_file_name(format!("{stem}.toml")));
        let paths = paths.filter(|path| !path.to_string_lossy().contains(['*', '?', '[']));
        places.extend(paths.map(|path| direct(path, &seed)));
    }
    let holder = config.cri_origin.as_ref().map_or(main, |origin| &origin.path);
    // Every containerd reads version 2.
    places.extend([main, holder].map(|path| direct(path.clone(), "version = 2\n")));
    places.retain(|place| !is_generated(node, root, &place.path));
    if !is_generated(node, root, main) {
        return Ok(places);
    }

    let distribution = node.layout.name;
    if !root.exists(main) {
        let message = format!("{} does not exist until {distribution} has started", main.display());
        return Err(refusal(message, "install on the started node"));
    }
    let generator_input = |path, form, seed: &str| Place {
        path,
        form,
        seed: seed.to_owned(),
        rendered: Some(holder.clone()),
    };
    places.extend(match node.layout.containerd_config_source {
        ConfigSource::Operator => None,
        ConfigSource::RancherTemplate => {
            let name = if format >= Some(3) { "config-v3.toml.tmpl" } else { "config.toml.tmpl" };
            Some(generator_input(main.with_file_name(name), Form::Template, BASE_TEMPLATE))
        }
        ConfigSource::K0sDropIns => {
            let path = format!("/etc/k0s/containerd.d/{stem}.toml");
            Some(generator_input(path.into(), Form::Toml, &seed))
        }
        ConfigSource::MicroK8sTemplate => {
            let path = main.with_file_name("containerd-template.toml");
            root.exists(&path).then(|| generator_input(path, Form::Toml, ""))
        }
        ConfigSource::Nodeadm => {
            // Older EKS images are set up by a script, which reads no NodeConfig.
            let is_older = root.exists("/etc/eks/bootstrap.sh") && !root.exists("/usr/bin/nodeadm");
            let path = format!("{EKS_DIRECTORY}/nodeadm.d/{stem}.yaml");
            (!is_older).then(|| generator_input(path.into(), Form::NodeConfig, ""))
        }
    });
    if places.is_empty() {
        let message =
            format!("{distribution} overwrites {} from an unknown source", main.display());
        return Err(refusal(message, "add the handler to that source by hand"));
    }
    Ok(places)
}

impl Place {
    /// The file's text with the addition. `None` if the file cannot take it.
    pub fn with(&self, text: &str, addition: &Addition<'_>) -> Option<String> {
        match self.form {
            Form::Toml => addition.merged_into(text),
            Form::Template => {
                let lines = addition.merged_into("").filter(|lines| !lines.contains("{{"))?;
                Some(toml::append(text, &lines))
            }
            Form::NodeConfig => {
                let lines = addition.merged_into("").filter(|_| text.is_empty())?;
                let indent = |line: &str| format!("      {line}").trim_end().to_owned() + "\n";
                Some(NODE_CONFIG.to_owned() + &lines.lines().map(indent).collect::<String>())
            }
        }
    }

    /// What the distribution will render, given what it rendered last.
    pub fn foresee(&self, rendered: &str, addition: &Addition<'_>) -> Option<String> {
        match self.form {
            Form::Template => self.with(rendered, addition),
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
