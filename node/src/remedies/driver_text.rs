//! Sets `SystemdCgroup` in the text of a file, and leaves the rest of it alone.

use crate::containerd::{
    CRI_PLUGINS, CRI_V2, DRIVER_OPTION, Handler, handler_keys, is_same_option,
};
use cgward_policy::Driver;
use serde_json::Value;

use crate::edit::toml;

/// Edits one of containerd's files. A handler that the file does not mention yet goes under
/// `plugin`. Returns `None` if the file has something other than a table where one is needed.
pub fn in_config(
    text: &str,
    plugin: &str,
    handlers: &[&Handler],
    driver: Driver,
) -> Option<String> {
    let file = toml::meaning(text)?;
    let types: Vec<_> =
        handlers.iter().map(|h| Value::from(&*h.runtime_type).to_string()).collect();
    let mut settings = Vec::new();
    if file.as_object().is_none_or(|all| all.is_empty()) && plugin == CRI_V2 {
        settings.push((vec!["version"], "2"));
    }
    for (handler, runtime_type) in handlers.iter().zip(&types) {
        let plugins = [plugin].into_iter().chain(CRI_PLUGINS.into_iter().rev());
        let mut tables = plugins.map(|plugin| handler_keys(plugin, &handler.name));
        let table = tables.find(|keys| toml::at(&file, keys).is_some());
        let table = table.unwrap_or(handler_keys(plugin, &handler.name));
        if handler.origin.is_none() {
            settings.push(([&table[..], &["runtime_type"]].concat(), runtime_type));
        }
        let options = [&table[..], &["options"]].concat();
        let is_read =
            |key: &str| handler.driver_origin.is_some() && key.eq_ignore_ascii_case(DRIVER_OPTION);
        let key = driver_key(toml::at(&file, &options), is_read);
        settings.push(([&options[..], &[key]].concat(), driver_value(driver)));
    }
    toml::set_all(text, &settings)
}

/// Edits the file that a handler's `ConfigPath` names.
pub fn in_options_file(text: &str, driver: Driver) -> Option<String> {
    let file = toml::meaning(text)?;
    let key = driver_key(Some(&file), |key| is_same_option(key, DRIVER_OPTION));
    toml::set(text, &[key], driver_value(driver))
}

/// The option as this table spells it, or else its usual spelling.
fn driver_key(options: Option<&Value>, is_read: impl Fn(&str) -> bool) -> &str {
    let options = options.and_then(Value::as_object).filter(|all| !all.contains_key(DRIVER_OPTION));
    let mut keys = options.into_iter().flat_map(|all| all.keys()).map(String::as_str);
    keys.find(|key| is_read(key)).unwrap_or(DRIVER_OPTION)
}

fn driver_value(driver: Driver) -> &'static str {
    if driver == Driver::Systemd { "true" } else { "false" }
}
