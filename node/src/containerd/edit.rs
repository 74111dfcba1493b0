//! Sets a handler's driver in one of containerd's files, keeping all else.

use cgward_policy::Driver;
use toml_edit::{Document, Item, Table, value};

use super::config::CRI_PLUGINS;
use super::handler::{DRIVER_OPTION, Handler};
use super::read_handler::spells;
use crate::root::BOM;

/// `plugin` is where the setting goes if the file does not yet mention the handler. `None` if the
/// file holds something other than tables on the way there.
pub fn with_driver(text: &str, plugin: &str, handler: &Handler, driver: Driver) -> Option<String> {
    let body = text.trim_start_matches(BOM);
    let bom = text.strip_suffix(body)?;
    let document = Document::parse(body).ok()?;
    let keys = |plugin| ["plugins", plugin, "containerd", "runtimes", handler.name.as_str()];
    let table_under = |plugin| keys(plugin).iter().try_fold(document.as_item(), |at, k| at.get(k));
    let mut plugins = [plugin].into_iter().chain(CRI_PLUGINS.into_iter().rev());
    let plugin = plugins.find(|plugin| table_under(plugin).is_some()).unwrap_or(plugin);
    let is_systemd = driver == Driver::Systemd;

    let options = table_under(plugin).and_then(|table| table.get("options")?.as_table_like());
    let set =
        options.and_then(|all| all.iter().find(|(key, _)| key.eq_ignore_ascii_case(DRIVER_OPTION)));
    if let Some(span) = set.filter(|_| handler.driver_origin.is_some()).and_then(|(_, v)| v.span())
    {
        return Some(format!(
            "{bom}{}{is_systemd}{}",
            body.get(..span.start)?,
            body.get(span.end..)?
        ));
    }

    let mut document = Document::parse(body).ok()?.into_mut();
    if body.is_empty() {
        document.insert("version", value(2));
    }
    let table = keys(plugin).iter().try_fold(document.as_item_mut(), |at, key| child(at, key))?;
    if handler.origin.is_none() {
        table.as_table_like_mut()?.insert("runtime_type", value(&handler.runtime_type));
    }
    child(table, "options")?.as_table_like_mut()?.insert(DRIVER_OPTION, value(is_systemd));
    let mut edited = document.to_string();
    if body.contains("\r\n") {
        edited = edited.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    Some(format!("{bom}{edited}"))
}

fn child<'a>(parent: &'a mut Item, key: &str) -> Option<&'a mut Item> {
    let mut table = Table::new();
    table.set_implicit(true);
    let parent = parent.as_table_like_mut()?;
    if !parent.contains_key(key) {
        parent.insert(key, Item::Table(table));
    }
    parent.get_mut(key)
}

/// The text of a `ConfigPath` file with this driver, and all else as it was.
pub fn options_with_driver(text: &str, driver: Driver) -> Option<String> {
    let body = text.trim_start_matches(BOM);
    let bom = text.strip_suffix(body)?;
    let is_systemd = driver == Driver::Systemd;
    let document = Document::parse(body).ok()?;
    Some(match document.iter().find(|(key, _)| spells(key, DRIVER_OPTION)) {
        Some((_, value)) => {
            let span = value.span()?;
            format!("{bom}{}{is_systemd}{}", body.get(..span.start)?, body.get(span.end..)?)
        }
        None => {
            let newline = if body.contains("\r\n") { "\r\n" } else { "\n" };
            format!("{bom}{DRIVER_OPTION} = {is_systemd}{newline}{body}")
        }
    })
}
