//! Edits of a TOML file that leave every other byte alone.
//!
//! Each edit is first made on the text, at positions that the parser gives, and is kept only if the
//! result parses to what was meant. Where that fails, as it does for inline tables, `toml_edit`
//! rewrites the document. That is the second choice, since it may quote keys differently and drops
//! the comments above what it removes.

use std::ops::Range;

use serde_json::{Map, Value as Json};
use toml_edit::{Document, DocumentMut, Item, Key, Table, Value};

/// The start of the comment above each table that `install` adds. It is removed with the table.
pub const MARK: &str = "# Added by cgward install";

/// The file's values, however they are spelled. Empty tables are left out.
pub fn meaning(text: &str) -> Option<Json> {
    Some(json(Document::parse(text).ok()?.as_item()))
}

pub fn at<'a>(meaning: &'a Json, keys: &[&str]) -> Option<&'a Json> {
    keys.iter().try_fold(meaning, |table, key| table.get(key))
}

/// A value as the file spells it.
pub fn spelling<'a>(text: &'a str, keys: &[&str]) -> Option<&'a str> {
    let document = Document::parse(text).ok()?;
    text.get(find(document.as_item(), keys)?.as_value()?.span()?)
}

/// Formats a table and its subtables as TOML.
pub fn table_text(keys: &[&str], table: &Map<String, Json>) -> String {
    let mut text = format!("[{}]\n", dotted(keys));
    for (key, value) in table.iter().filter_map(|(key, value)| Some((key, scalar(value)?))) {
        text += &format!("  {} = {value}\n", dotted(&[key]));
    }
    for (key, child) in table.iter().filter_map(|(key, value)| Some((key, value.as_object()?))) {
        text += &table_text(&[keys, &[key]].concat(), child);
    }
    text
}

/// Adds lines at the end, after a blank one, with the file's own line ending.
pub fn append(text: &str, lines: &str) -> String {
    let gap = match text {
        "" => "",
        _ if text.ends_with('\n') => "\n",
        _ => "\n\n",
    };
    text.to_owned() + &with_endings_of(text, &format!("{gap}{lines}"))
}

/// Adds the table at `keys`, which the file must not have yet. `lines` is that table as TOML.
pub fn add_table(text: &str, keys: &[&str], lines: &str) -> Option<String> {
    let added = lines.parse::<DocumentMut>().ok()?;
    let table = find(added.as_item(), keys)?.clone();
    let rewritten = rewrite(text, |document| put(document, keys, table));
    Some(append(text, lines)).filter(|appended| meaning(appended).is_some()).or(rewritten)
}

/// The keys that lead to a value, and the value as TOML.
pub type Setting<'a> = (Vec<&'a str>, &'a str);

/// Sets one value. If its table is new, the table is appended under [`MARK`].
pub fn set(text: &str, keys: &[&str], value: &str) -> Option<String> {
    let (last, parents) = keys.split_last()?;
    let settings = [(keys.to_vec(), value)];
    let in_place = set_in_place(text, &settings).unwrap_or_else(|| {
        append(text, &format!("{MARK}.\n[{}]\n  {} = {value}\n", dotted(parents), dotted(&[last])))
    });
    Some(prefer(Some(in_place), set_by_rewriting(text, &settings)?))
}

/// Sets any number of values, in time that grows only with the size of the file.
pub fn set_all(text: &str, settings: &[Setting<'_>]) -> Option<String> {
    Some(prefer(set_in_place(text, settings), set_by_rewriting(text, settings)?))
}

/// Removes a value or a whole table, if it is there.
pub fn remove(text: &str, keys: &[&str]) -> Option<String> {
    let (last, parents) = keys.split_last()?;
    if find(Document::parse(text).ok()?.as_item(), keys).is_none() {
        return Some(text.to_owned());
    }
    let rewritten = rewrite(text, |document| {
        let parent = parents.iter().try_fold(document, |at, key| at.get_mut(key))?;
        parent.as_table_like_mut()?.remove(last).map(drop)
    })?;
    Some(prefer(remove_in_place(text, keys), rewritten))
}

fn prefer(in_place: Option<String>, rewritten: String) -> String {
    in_place.filter(|text| meaning(text) == meaning(&rewritten)).unwrap_or(rewritten)
}

fn set_by_rewriting(text: &str, settings: &[Setting<'_>]) -> Option<String> {
    rewrite(text, |document| {
        let mut settings = settings.iter();
        settings.try_for_each(|(keys, value)| put(document, keys, Item::Value(value.parse().ok()?)))
    })
}

/// Returns `None` if a new key belongs in a table that has no `[header]` line.
fn set_in_place(text: &str, settings: &[Setting<'_>]) -> Option<String> {
    let document = Document::parse(text).ok()?;
    let newline = with_endings_of(text, "\n");
    let replacement = |(keys, value): &Setting<'_>| {
        if let Some(old) = find(document.as_item(), keys) {
            return Some((old.span()?, (*value).to_owned()));
        }
        let (last, parents) = keys.split_last()?;
        let line = format!("{} = {value}{newline}", dotted(&[last]));
        if parents.is_empty() {
            return Some((0..0, line));
        }
        let header = header_of(find(document.as_item(), parents)?)?;
        let header = whole_lines(text, header..header);
        let indent = text.get(header.clone())?.split('[').next()?;
        Some((header.end..header.end, format!("{indent}  {line}")))
    };
    splice(text, settings.iter().map(replacement).collect::<Option<_>>()?)
}

/// Replaces each range of the text. Ranges may overlap.
fn splice(text: &str, mut replacements: Vec<(Range<usize>, String)>) -> Option<String> {
    replacements.sort_by_key(|(range, _)| range.start);
    let (mut result, mut from) = (String::new(), 0);
    for (range, new) in replacements {
        result.extend([text.get(from..range.start).unwrap_or_default(), &new]);
        from = from.max(range.end);
    }
    Some(result + text.get(from..)?)
}

fn remove_in_place(text: &str, keys: &[&str]) -> Option<String> {
    let document = Document::parse(text).ok()?;
    let mut spans = Vec::new();
    collect_spans(find(document.as_item(), keys)?, &mut spans);
    let is_marked = |start| text[line_above(text, start)].trim_start().starts_with(MARK);
    // A header that we added is removed along with its last value.
    let parent = find(document.as_item(), keys.split_last()?.1)?;
    if let Some(header) = header_of(parent).filter(|&header| is_marked(header))
        && find(document.as_item(), keys)?.is_value()
        && parent.as_table()?.get_values().len() == 1
    {
        spans.push(header..header);
    }
    let mut lines: Vec<_> = spans.into_iter().map(|span| whole_lines(text, span)).collect();
    for line in lines.iter_mut().filter(|line| is_marked(line.start)) {
        line.start = line_above(text, line.start).start;
        let above = line_above(text, line.start);
        if text[above.clone()].trim().is_empty() {
            line.start = above.start;
        }
    }
    splice(text, lines.into_iter().map(|line| (line, String::new())).collect())
}

fn collect_spans(item: &Item, spans: &mut Vec<Range<usize>>) {
    let Some(table) = item.as_table() else { return spans.extend(item.span()) };
    spans.extend(header_of(item).map(|header| header..header));
    table.iter().for_each(|(_, child)| collect_spans(child, spans));
}

/// Where the `[header]` of a table starts, if it has one.
fn header_of(item: &Item) -> Option<usize> {
    let table = item.as_table().filter(|table| !table.is_implicit() && !table.is_dotted())?;
    Some(table.span()?.start)
}

fn whole_lines(text: &str, span: Range<usize>) -> Range<usize> {
    let start = text[..span.start].rfind('\n').map_or(0, |at| at + 1);
    start..text[span.end..].find('\n').map_or(text.len(), |at| span.end + at + 1)
}

/// The line above the one that holds `offset`. The range is empty if there is none.
fn line_above(text: &str, offset: usize) -> Range<usize> {
    let end = whole_lines(text, offset..offset).start.checked_sub(1);
    end.map_or(0..0, |end| whole_lines(text, end..end))
}

fn rewrite(text: &str, edit: impl FnOnce(&mut Item) -> Option<()>) -> Option<String> {
    let mut document = text.parse::<DocumentMut>().ok()?;
    edit(document.as_item_mut())?;
    Some(with_endings_of(text, &document.to_string()))
}

fn put(document: &mut Item, keys: &[&str], item: Item) -> Option<()> {
    let (last, parents) = keys.split_last()?;
    let parent = parents.iter().try_fold(document, |parent, key| {
        let parent = parent.as_table_like_mut()?;
        if !parent.contains_key(key) {
            let mut table = Table::new();
            table.set_implicit(true);
            parent.insert(key, Item::Table(table));
        }
        parent.get_mut(key)
    })?;
    let parent = parent.as_table_like_mut()?;
    match (parent.get_mut(last).and_then(Item::as_value_mut), item) {
        // Replacing only the value keeps the comments above and beside it.
        (Some(old), Item::Value(mut new)) => {
            *new.decor_mut() = old.decor().clone();
            *old = new;
        }
        (_, item) => drop(parent.insert(last, item)),
    }
    Some(())
}

fn find<'a>(document: &'a Item, keys: &[&str]) -> Option<&'a Item> {
    keys.iter().try_fold(document, |at, key| at.get(key))
}

fn with_endings_of(file: &str, lines: &str) -> String {
    match file.contains("\r\n") {
        true => lines.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => lines.to_owned(),
    }
}

fn dotted(keys: &[&str]) -> String {
    keys.iter().map(|key| Key::new(*key).to_string()).collect::<Vec<_>>().join(".")
}

/// A value that is not a table, as TOML on one line.
fn scalar(value: &Json) -> Option<String> {
    match value {
        Json::Null | Json::Object(_) => None,
        // Every JSON escape is valid in TOML, but TOML also requires DEL to be escaped.
        other => Some(other.to_string().replace('\x7f', "\\u007f")),
    }
}

fn json(item: &Item) -> Json {
    match item {
        Item::None => Json::Null,
        Item::Value(Value::String(text)) => text.value().as_str().into(),
        Item::Value(Value::Integer(number)) => (*number.value()).into(),
        Item::Value(Value::Float(number)) => (*number.value()).into(),
        Item::Value(Value::Boolean(on)) => (*on.value()).into(),
        Item::Value(Value::Datetime(time)) => time.value().to_string().into(),
        Item::Value(Value::Array(items)) => items.iter().map(|v| json(&v.clone().into())).collect(),
        Item::ArrayOfTables(tables) => tables.iter().map(|t| json(&t.clone().into())).collect(),
        Item::Table(_) | Item::Value(Value::InlineTable(_)) => {
            let children = item.as_table_like().into_iter().flat_map(|table| table.iter());
            let children = children.map(|(key, child)| (key.to_owned(), json(child)));
            children.filter(|(_, child)| !child.as_object().is_some_and(Map::is_empty)).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_above_a_removed_table_stay_unlike_in_a_rewrite() {
        let text = "[theirs]\nx = 1\n# y = 2\n[ours]\nz = 3\n";
        assert_eq!(remove(text, &["ours"]).unwrap(), "[theirs]\nx = 1\n# y = 2\n");
        let rewritten = rewrite(text, |all| all.as_table_mut()?.remove("ours").map(drop));
        assert_eq!(rewritten.unwrap(), "[theirs]\nx = 1\n");
    }
}
