//! The YAML and JSON files of the kubelet, k3s and RKE2.

use std::iter::repeat;
use std::path::Path;

use cgward_node::Text;
use cgward_node::kubelet::{document, key_of_flag, wrong_type};
use cgward_node::layout::rancher_option;
use serde_json::{Map, Value};

use super::command::{Commands, Kind};
use super::lines::{Lines, undecodable};
use crate::bug_report::stand_ins::{HIDDEN, StandIns};

pub fn kubelet(bytes: &[u8], stand_ins: &mut StandIns) -> Vec<u8> {
    let text = match Text::decode(Path::new(""), bytes) {
        Ok(text) => text,
        Err(problem) => return undecodable(&problem),
    };
    let lines = match document::parse_as_kubelet(Path::new(""), &text) {
        Ok(fields) => {
            let fields = written(fields, |key, value| kubelet_field(key, value, stand_ins));
            if document::is_json(&text) { json(fields) } else { yaml(fields, &text.body) }
        }
        Err(problem) => Lines::unparsable(&text.body, problem.origin.line),
    };
    lines.text().into()
}

fn kubelet_field(key: &str, value: &Value, stand_ins: &mut StandIns) -> Option<(String, Value)> {
    let kind = match key {
        "kind" | "apiVersion" | "swapBehavior" => Some(Kind::Name),
        _ if is_setting(key) => Some(Kind::of_kubelet_key(key)),
        _ => None,
    };
    if let Some(kind) = kind {
        return Some((key.to_owned(), allowed(value, kind, stand_ins)));
    }
    if wrong_type(key, value).is_some() {
        // No setting of the kubelet is a list of lists, so this keeps the fault and none of the value.
        return Some((key.to_owned(), serde_json::json!([[HIDDEN]])));
    }
    let name = key.split([':', '=']).next().unwrap_or(key);
    let below = misplaced(value, stand_ins);
    if key_of_flag(name).is_some() {
        let rest = if name == key { String::new() } else { format!("={HIDDEN}") };
        return Some((stand_ins.spelling(name) + &rest, below.unwrap_or(HIDDEN.into())));
    }
    below.map(|below| (stand_ins.word(key), below))
}

fn is_setting(key: &str) -> bool {
    key_of_flag(key).is_some_and(|(known, _)| known == key)
}

/// A value keeps its type, since the wrong type is a fault.
fn allowed(value: &Value, kind: Kind, stand_ins: &mut StandIns) -> Value {
    match value {
        Value::String(text) if kind == Kind::Setting => stand_ins.setting(text).into(),
        Value::String(text) => stand_ins.name(text).into(),
        Value::Number(number) if kind == Kind::Setting => {
            stand_ins.show(&number.to_string());
            value.clone()
        }
        Value::Number(_) => 0.into(),
        Value::Array(items) => items.iter().map(|item| allowed(item, kind, stand_ins)).collect(),
        Value::Object(fields) => {
            let field = |(key, value): (&String, _)| {
                let value = allowed(value, kind, stand_ins);
                (
                    if kind == Kind::Setting {
                        stand_ins.setting(key)
                    } else {
                        stand_ins.name(key)
                    },
                    value,
                )
            };
            fields.iter().map(field).collect()
        }
        Value::Bool(_) | Value::Null => value.clone(),
    }
}

/// The keys that lead to settings which are indented by mistake, without any value.
fn misplaced(value: &Value, stand_ins: &mut StandIns) -> Option<Value> {
    let field = |(key, value): (&String, _)| {
        let below =
            misplaced(value, stand_ins).or_else(|| is_setting(key).then(|| HIDDEN.into()))?;
        Some((stand_ins.word(key), below))
    };
    let fields: Map<_, _> = value.as_object()?.iter().filter_map(field).collect();
    (!fields.is_empty()).then(|| fields.into())
}

pub fn rancher(bytes: &[u8], commands: &mut Commands<'_>) -> Vec<u8> {
    let text = match Text::decode_utf8(Path::new(""), bytes) {
        Ok(text) => text.body,
        Err(problem) => return undecodable(&problem),
    };
    let lines = match document::parse(Path::new(""), &text) {
        Ok(fields) => {
            yaml(written(fields, |key, value| rancher_field(key, value, commands)), &text)
        }
        Err(problem) => Lines::unparsable(&text, problem.origin.line),
    };
    lines.text().into()
}

fn rancher_field(key: &str, value: &Value, commands: &mut Commands<'_>) -> Option<(String, Value)> {
    if key == "docker" {
        return Some((key.to_owned(), (value == true || value == "true").into()));
    }
    let name = key.trim_end_matches('+');
    let kind = if rancher_option(name)? == name { Kind::of_flag(name) } else { Kind::Hidden };
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let items = items.iter().filter_map(Value::as_str).map(|item| commands.value(item, kind));
    let items: Vec<String> = items.collect();
    let value = match &items[..] {
        [only] if !value.is_array() => only.as_str().into(),
        _ => items.into(),
    };
    Some((commands.stand_ins.spelling(name) + if name == key { "" } else { "+" }, value))
}

/// Each field's line, key and value, in the order of the lines.
type Written = Vec<(usize, String, Value)>;

fn written(
    fields: document::Fields,
    mut write: impl FnMut(&str, &Value) -> Option<(String, Value)>,
) -> Written {
    let field = |(key, (value, line)): (String, (Value, usize))| {
        write(&key, &value).map(|(key, value)| (line, key, value))
    };
    let mut written: Written = fields.into_iter().filter_map(field).collect();
    written.sort_by_key(|(line, ..)| *line);
    written
}

fn yaml(fields: Written, source: &str) -> Lines {
    let mut lines = Lines::default();
    let numbered = (1..).zip(source.lines());
    let dashes: Vec<usize> = numbered
        .filter(|(_, it)| it.trim_start().starts_with("- "))
        .map(|(line, _)| line)
        .collect();
    for (line, key, value) in fields {
        let is_plain = key.chars().all(|c| c.is_ascii_alphabetic() || c == '-');
        let key = if is_plain { key } else { Value::from(key).to_string() };
        match (value.as_array().filter(|items| !items.is_empty()), dashes.binary_search(&line)) {
            // A finding names the line of a flag in a list.
            (Some(items), Ok(first)) => {
                lines.put(line - 1, &format!("{key}:"));
                for (item, &line) in items.iter().zip(dashes[first..].iter().chain(repeat(&0))) {
                    lines.put(line, &format!("- {item}"));
                }
            }
            _ => lines.put(line, &format!("{key}: {value}")),
        }
    }
    lines
}

fn json(fields: Written) -> Lines {
    let (mut lines, mut last) = (Lines::default(), None);
    lines.append(1, "{");
    for (line, key, value) in fields {
        if let Some(last) = last.replace(line) {
            lines.append(last, ",");
        }
        lines.append(line, &format!("{}: {value}", Value::from(key)));
    }
    lines.append(last.unwrap_or(1), "}");
    lines
}
