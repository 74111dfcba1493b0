//! TOML in which every value remembers where it was written, so that merged files can be traced.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use toml_edit::{Document, Item};

use crate::source::{FileProblem, Origin};

#[derive(Clone, Debug, Default)]
pub struct TracedToml {
    /// `None` for a table.
    pub value: Option<Value>,
    pub children: BTreeMap<String, TracedToml>,
    /// `None` for what containerd has built in.
    pub origin: Option<Origin>,
}

impl TracedToml {
    pub fn parse(path: &Path, text: &str) -> Result<Self, FileProblem> {
        let document = Document::parse(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let message = format!("is not valid TOML: {}", error.message().trim());
            let origin = Origin::offset(path, text.as_bytes(), offset);
            FileProblem::syntax(origin, text, message)
        })?;
        let breaks: Vec<usize> = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let locate = |offset| Origin::line(path, 1 + breaks.partition_point(|&at| at < offset));
        Ok(Self::from_item(document.as_item(), Origin::file(path), &locate))
    }

    fn from_item(item: &Item, origin: Origin, locate: &impl Fn(usize) -> Origin) -> Self {
        let Some(table) = item.as_table_like() else {
            let value = item.as_value().map_or(Value::Null, json);
            return Self { value: Some(value), children: BTreeMap::new(), origin: Some(origin) };
        };
        let child = |(name, item): (&str, &Item)| {
            let span = table.key(name).and_then(|key| key.span()).or_else(|| item.span());
            let origin = span.map_or_else(|| origin.clone(), |span| locate(span.start));
            (name.to_owned(), Self::from_item(item, origin, locate))
        };
        Self { value: None, children: table.iter().map(child).collect(), origin: Some(origin) }
    }

    pub fn from_json(value: &Value) -> Self {
        match value.as_object() {
            Some(fields) => {
                let children =
                    fields.iter().map(|(key, value)| (key.clone(), Self::from_json(value)));
                Self { children: children.collect(), ..Self::default() }
            }
            None => Self { value: Some(value.clone()), ..Self::default() },
        }
    }

    pub fn to_json(&self) -> Value {
        let children = self.children.iter().map(|(key, child)| (key.clone(), child.to_json()));
        self.value.clone().unwrap_or_else(|| children.collect())
    }

    pub fn at(&self, keys: &[&str]) -> Option<&Self> {
        keys.iter().try_fold(self, |tree, key| tree.children.get(*key))
    }

    /// The table at `keys`, which is created if it is missing.
    pub fn table(&mut self, keys: &[&str]) -> &mut Self {
        keys.iter().fold(self, |tree, key| tree.children.entry((*key).to_owned()).or_default())
    }

    /// A string that is set and not empty.
    pub fn text(&self, keys: &[&str]) -> Option<&str> {
        self.at(keys)?.value.as_ref()?.as_str().filter(|text| !text.is_empty())
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.at(&[key])?.value.as_ref()?.as_u64()
    }

    pub fn is_true(&self) -> bool {
        self.value == Some(Value::Bool(true))
    }

    /// Whether it holds nothing but the values that Go gives to what is not set.
    pub fn is_zero(&self) -> bool {
        match &self.value {
            Some(value) => {
                *value == false || *value == "" || *value == 0 || *value == Value::Array(vec![])
            }
            None => self.children.values().all(Self::is_zero),
        }
    }

    /// Every value below this table, with its key.
    pub fn descendants(&self) -> Vec<(&str, &Self)> {
        let (mut found, mut pending) = (Vec::new(), vec![self]);
        while let Some(table) = pending.pop() {
            found.extend(table.children.iter().map(|(key, child)| (key.as_str(), child)));
            pending.extend(table.children.values());
        }
        found
    }

    pub fn texts(&self, key: &str) -> impl Iterator<Item = &str> {
        let list = self.at(&[key]).and_then(|tree| tree.value.as_ref()?.as_array());
        list.into_iter().flatten().filter_map(Value::as_str)
    }

    /// Merges `other` into this value. Tables merge key by key down to `depth` levels; below that,
    /// `other` replaces them.
    pub fn overlay(&mut self, other: Self, depth: usize) {
        if depth == 0 || self.value.is_some() || other.value.is_some() {
            *self = other;
            return;
        }
        self.origin = other.origin.or(self.origin.take());
        for (key, child) in other.children {
            self.children.entry(key).or_default().overlay(child, depth - 1);
        }
    }

    /// Reports a fault where this value is written, or in `fallback` if the value is built in.
    pub fn problem(&self, fallback: &Path, message: String, remedy: &str) -> FileProblem {
        let origin = self.origin.clone().unwrap_or_else(|| Origin::file(fallback));
        FileProblem::invalid(origin, message, remedy)
    }
}

fn json(value: &toml_edit::Value) -> Value {
    use toml_edit::Value as Toml;
    match value {
        Toml::String(text) => text.value().as_str().into(),
        Toml::Integer(number) => (*number.value()).into(),
        Toml::Boolean(on) => (*on.value()).into(),
        Toml::Array(items) => items.iter().map(json).collect(),
        Toml::Float(_) | Toml::Datetime(_) | Toml::InlineTable(_) => Value::Null,
    }
}
