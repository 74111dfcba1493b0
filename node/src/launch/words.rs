//! Splits command lines and environment files into words, as systemd does.

use std::collections::BTreeMap;
use std::ops::Range;

use cgward_policy::systemd_syntax::lines;

pub type Environment = BTreeMap<String, String>;

/// Splits at white space, honouring quotes and backslashes.
pub fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\\', _) => word.get_or_insert_default().extend(characters.next()),
            ('"' | '\'', None) => {
                word.get_or_insert_default();
                quote = Some(character);
            }
            _ if quote == Some(character) => quote = None,
            (_, None) if character.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}

/// Parses an environment file as systemd does. A quoted value may span lines. systemd ignores a
/// line whose name has a byte order mark or `export` before it.
pub fn parse_environment(bytes: &[u8]) -> Vec<(String, String)> {
    let valid = variables(bytes).into_iter().filter(|it| is_variable_name(&it.name));
    valid.map(|Variable { name, value, .. }| (name, value)).collect()
}

pub fn is_variable_name(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[derive(Clone, Debug)]
pub struct Variable {
    pub name: String,
    pub value: String,
    /// Counting from 0.
    pub lines: Range<usize>,
}

/// Each assignment in an environment file, even those that systemd ignores.
pub fn variables(bytes: &[u8]) -> Vec<Variable> {
    let text = String::from_utf8_lossy(bytes);
    let mut found = Vec::new();
    let mut lines = lines(&text).map(|line| line.trim_end_matches(['\r', '\n'])).enumerate();
    while let Some((first, line)) = lines.next() {
        let is_comment = line.trim_start().starts_with(['#', ';']);
        let Some((name, value)) = line.split_once('=').filter(|_| !is_comment) else { continue };
        let mut value = value.trim().to_owned();
        let quote = value.chars().next().filter(|first| matches!(first, '"' | '\''));
        let quotes = |text: &str| quote.map_or(0, |q| text.replace("\\\"", "").matches(q).count());
        let (mut seen, mut last) = (quotes(&value), first);
        while (seen == 1 || value.ends_with('\\'))
            && let Some((index, next)) = lines.next()
        {
            if value.ends_with('\\') {
                value.pop();
            } else {
                value.push('\n');
            }
            value.push_str(next);
            seen += quotes(next);
            last = index;
        }
        let value = if quote.is_some() { words(&value).join(" ") } else { value };
        found.push(Variable { name: name.trim().to_owned(), value, lines: first..last + 1 });
    }
    found
}

/// `$NAME` alone becomes the value's words; `${NAME}` is replaced within a word.
pub fn expand(word: &str, environment: &Environment) -> Vec<String> {
    let value = |name: &str| environment.get(name).map_or("", String::as_str);
    if let Some(name) = word.strip_prefix('$').filter(|name| !name.starts_with(['{', '$'])) {
        return words(value(name));
    }
    let mut expanded = String::new();
    let mut rest = word;
    while let Some((before, tail)) = rest.split_once("${")
        && let Some((name, after)) = tail.split_once('}')
    {
        expanded.extend([before, value(name)]);
        rest = after;
    }
    vec![expanded + &rest.replace("$$", "$")]
}
