//! Our handler: a copy of one of the node's, with our shim in place of the stock one.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cgward_node::containerd::{
    Config, DRIVER_OPTION, Handler, Handlers, OUR_TYPE, RUNC_TYPE, handler_keys,
};
use cgward_node::{Node, Origin};
use cgward_policy::Driver;
use serde_json::{Map, Value, json};

use super::outcome::refusal;
use crate::exit::Misuse;
use cgward_node::edit::toml::{self, MARK};

pub const DEFAULT_NAME: &str = "cgward";

/// Accepts a name that is valid in a RuntimeClass. Such a name is also safe as a TOML key and in a
/// file name.
pub fn parse_name(name: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label = (1..=63).contains(&name.len())
        && name.chars().all(is_allowed)
        && name.trim_matches('-') == name;
    let rule = "write 1 to 63 lower-case letters, digits or inner hyphens, as a RuntimeClass needs";
    is_label.then(|| name.to_owned()).ok_or(rule)
}

/// The handlers that `install` added to a file, according to the comments that it left there.
pub fn marked_in(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| {
        let rest = line.trim_start().strip_prefix(MARK)?.strip_prefix(": handler ")?;
        Some(rest.split_once(',')?.0)
    })
}

/// Older versions accept `runtime_path`, but silently start the stock shim anyway.
pub fn honours_runtime_path(node: &Node) -> bool {
    !cgward_node::containerd::ignores_runtime_path(node.containerd.version)
}

/// Fails if no handler of ours could work under this name.
pub fn ensure_can_add(node: &Node, config: &Config, name: &str) -> Result<()> {
    if let Some(origin) = &config.cri_disabled {
        let message = format!("{origin} turns off the CRI plugin, and with it every handler");
        return Err(refusal(message, "take \"cri\" out of disabled_plugins"));
    }
    if node.handlers_depend_on_version {
        let place = config.ineffective.first().and_then(|(handler, _)| handler.origin.clone());
        let place = place.unwrap_or_else(|| Origin::file(&node.containerd.config_path));
        let message = format!("whether containerd reads {place} depends on its version");
        return Err(refusal(message, "give --containerd-version"));
    }
    // Ours would be a copy of a handler without the settings that the operator wrote for it, and
    // would displace them once containerd reads them.
    if let Some((_, cause)) =
        config.ineffective.iter().find(|(it, cause)| cause.is_version && !it.is_ours())
    {
        return Err(refusal(&cause.reason, &cause.remedy));
    }
    if let Some(taken) = config.handlers.get(name).filter(|handler| !handler.is_ours()) {
        let message = format!("handler {name:?} exists, and runs {}", taken.shim().display());
        return Err(refusal(message, "choose another name with --handler"));
    }
    Ok(())
}

/// The handler to copy: the one named, else the default, else `runc`.
pub fn source<'a>(handlers: &'a Handlers, named: Option<&str>) -> Result<&'a Handler> {
    let fits = |handler: &&Handler| handler.is_runc() && !handler.is_ours();
    let fitting: Vec<_> = handlers.all.iter().filter(fits).map(|h| h.name.as_str()).collect();
    let choices = match fitting.is_empty() {
        true => format!("define a handler of type {RUNC_TYPE} first"),
        false => format!("give --from-handler one of: {}", fitting.join(", ")),
    };
    let Some(name) = named else {
        let usual = [handlers.default.as_str(), "runc"].map(|name| handlers.get(name));
        let message = format!("the default handler {:?} is not a runc one", handlers.default);
        return usual.into_iter().flatten().find(fits).ok_or_else(|| refusal(message, choices));
    };
    let fault = match handlers.get(name) {
        Some(handler) if fits(&handler) => return Ok(handler),
        Some(handler) => format!("handler {name:?} runs {}", handler.shim().display()),
        None => format!("containerd has no handler {name:?}"),
    };
    Err(Misuse(format!("--from-handler: {fault}; {choices}")).into())
}

/// The drivers to try for our handler: the node's, then the other. The second is needed where
/// containerd 2 would report our handler's driver to the kubelet, because that answer must not
/// change.
pub fn drivers(node: &Node, source: &Handler) -> [Driver; 2] {
    let in_use = node.configured().and_then(|setup| {
        let default = setup.handlers.get(&setup.handlers.default).filter(|h| h.is_runc());
        setup.kubelet.map(|kubelet| kubelet.driver).or(default.map(|handler| handler.driver))
    });
    let is_systemd = in_use.unwrap_or(source.driver) == Driver::Systemd;
    [is_systemd, !is_systemd].map(Driver::from_systemd_cgroup)
}

pub struct NewHandler {
    name: String,
    source: String,
    settings: Map<String, Value>,
    /// If this containerd cannot pass options to the shim: the path and text of the file that holds
    /// them.
    pub options_file: Option<(PathBuf, String)>,
}

impl NewHandler {
    pub fn new(node: &Node, name: &str, source: &Handler, shim: &Path, driver: Driver) -> Self {
        let mut settings = source.settings.as_object().cloned().unwrap_or_default();
        let written = settings.remove("options");
        let mut options = written.as_ref().and_then(Value::as_object).cloned().unwrap_or_default();
        options.retain(|key, _| !key.eq_ignore_ascii_case(DRIVER_OPTION));
        options.insert(DRIVER_OPTION.into(), json!(driver == Driver::Systemd));
        let mut options_file = None;
        if honours_runtime_path(node) {
            settings.insert("runtime_type".into(), json!(RUNC_TYPE));
            settings.insert("runtime_path".into(), json!(shim.to_string_lossy()));
            // containerd ignores a handler without options when it reports a driver, so none are
            // added needlessly.
            if source.has_options || driver == Driver::Systemd {
                settings.insert("options".into(), options.into());
            }
        } else {
            let path = PathBuf::from(format!("/etc/cgward/handlers/{name}.toml"));
            settings.insert("runtime_type".into(), json!(OUR_TYPE));
            settings.remove("runtime_path");
            settings.insert("options".into(), json!({"ConfigPath": path}));
            let table = toml::table_text(&[], &options);
            let lines = table.lines().skip(1).map(|line| format!("{}\n", line.trim_start()));
            options_file = Some((path, lines.collect()));
        }
        Self { name: name.to_owned(), source: source.name.clone(), settings, options_file }
    }

    pub fn text(&self, plugin: &str) -> String {
        let Self { name, source, settings, .. } = self;
        format!("{MARK}: handler {name}, a copy of {source:?}. Each install writes it anew.\n")
            + &toml::table_text(&handler_keys(plugin, name), settings)
    }

    pub fn matches(&self, handler: &Handler) -> bool {
        let values = |settings| toml::meaning(&toml::table_text(&["handler"], settings));
        handler.settings.as_object().is_some_and(|found| values(found) == values(&self.settings))
    }
}
