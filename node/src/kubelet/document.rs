//! One of the kubelet's YAML or JSON files.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

use crate::root::{Format, Root};
use crate::source::{FileProblem, Origin};
use crate::text::Text;

const KIND: &str = "KubeletConfiguration";
/// The group has other versions, but only for other kinds.
const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";

/// The top-level fields, each with its line.
pub type Fields = BTreeMap<String, (Value, usize)>;

/// Reads a YAML mapping as Go programs do: the first document, and the last of two equal keys.
pub fn parse(path: &Path, text: &str) -> Result<Fields, FileProblem> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
    };
    let parsed: Option<BTreeMap<String, Spanned<Value>>> =
        serde_saphyr::from_str_with_options(first_document(text), options).map_err(|error| {
            let line = error.location().map(|location| location.line() as usize);
            let message = format!("is not a YAML or JSON mapping: {error}");
            FileProblem::syntax(Origin { path: path.to_owned(), line }, text, message)
        })?;
    let fields = parsed.unwrap_or_default().into_iter();
    Ok(fields.map(|(key, field)| (key, (field.value, field.referenced.line() as usize))).collect())
}

fn first_document(text: &str) -> &str {
    let (mut length, mut has_begun) = (0, false);
    for line in text.split_inclusive('\n') {
        let is_marker = line.starts_with("---") && line.split_whitespace().next() == Some("---");
        if is_marker && has_begun {
            break;
        }
        has_begun |= !line.trim().is_empty() && !line.trim_start().starts_with(['#', '%']);
        length += line.len();
    }
    text.get(..length).unwrap_or(text)
}

/// Reads a file that must be a kubelet configuration. `flag` is the flag that names the file.
pub fn read(root: &Root, path: &Path, flag: &str) -> Result<Fields, FileProblem> {
    root.note_format(path, Format::Kubelet);
    let bytes = root.read(path)?.ok_or_else(|| root.missing(path, flag))?;
    let fields = parse_as_kubelet(path, &Text::decode(path, &bytes)?)?;
    let text = |key| fields.get(key).and_then(|(value, _)| value.as_str()).unwrap_or_default();
    if let (KIND, Some((version, line))) = (text("kind"), fields.get("apiVersion")) {
        if version == API_VERSION {
            return Ok(fields);
        }
        let message = format!("apiVersion is {version}, in which the kubelet knows no {KIND}");
        return Err(FileProblem::invalid(
            Origin::line(path, *line),
            message,
            format!("make it {API_VERSION}"),
        ));
    }
    Err(FileProblem::invalid(
        Origin::line(path, fields.get("kind").map_or(1, |(_, line)| *line)),
        "does not say that it is a kubelet configuration",
        format!("begin it with `apiVersion: {API_VERSION}` and `kind: {KIND}`"),
    ))
}

/// The kubelet parses a file as strict JSON if its first visible byte is a brace.
pub fn is_json(text: &Text) -> bool {
    !text.has_bom && text.body.trim_start().starts_with('{')
}

pub fn parse_as_kubelet(path: &Path, text: &Text) -> Result<Fields, FileProblem> {
    if is_json(text)
        && let Err(error) = serde_json::from_str::<IgnoredAny>(&text.body)
    {
        let message = format!("begins with a brace, but is not JSON: {error}");
        let remedy = "correct the syntax; JSON has no comments and no comma after a last item";
        return Err(FileProblem::invalid(Origin::line(path, error.line()), message, remedy));
    }
    let mut fields = parse(path, &text.body)?;
    if !is_json(text) {
        fields.values_mut().for_each(|(value, _)| drop_zero_fractions(value));
    }
    Ok(fields)
}

/// The kubelet turns YAML into JSON first, and `40.0` into `40` on the way.
fn drop_zero_fractions(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_zero_fractions),
        Value::Object(fields) => fields.values_mut().for_each(drop_zero_fractions),
        _ => {
            let whole = value.as_f64().and_then(|number| number.to_string().parse::<u64>().ok());
            *value = whole.map_or_else(|| value.take(), Value::from);
        }
    }
}

/// Adds one top-level string field in the file's own style, and changes nothing else.
pub fn with_field(path: &Path, text: &str, key: &str, value: &str) -> Option<String> {
    let (_, kind_line) = *parse(path, text).ok()?.get("kind")?;
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let kind = lines.get(kind_line.checked_sub(1)?)?;
    let (indent, content) = kind.split_at(kind.len() - kind.trim_start().len());
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let field = if content.starts_with('"') {
        format!("\"{key}\": \"{value}\"")
    } else {
        format!("{key}: {value}")
    };
    let (before, after) = lines.split_at(kind_line - 1);
    let (before, after) = (before.concat(), after.concat());
    // The file may be in block style, a flow mapping over several lines, or one on a single line.
    let candidates = [
        format!("{before}{indent}{field}{newline}{after}"),
        format!("{before}{indent}{field},{newline}{after}"),
        text.replacen('{', &format!("{{\"{key}\": \"{value}\", "), 1),
    ];
    let values = |text: &str| {
        let fields = parse(path, text).ok()?.into_iter();
        Some(fields.map(|(key, (value, _))| (key, value)).collect::<BTreeMap<_, _>>())
    };
    let mut wanted = values(text)?;
    wanted.insert(key.to_owned(), value.into());
    candidates.into_iter().find(|candidate| values(candidate).as_ref() == Some(&wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_added_in_the_style_of_the_file() {
        for (text, expected) in [
            ("# why\na: 1\nkind: K # x\n", "# why\na: 1\nk: v\nkind: K # x\n"),
            ("kind: K\r\n", "k: v\r\nkind: K\r\n"),
            ("{\n  \"kind\": \"K\"\n}", "{\n  \"k\": \"v\",\n  \"kind\": \"K\"\n}"),
            ("{\"kind\": \"K\"}", "{\"k\": \"v\", \"kind\": \"K\"}"),
        ] {
            assert_eq!(with_field(Path::new("f"), text, "k", "v").as_deref(), Some(expected));
        }
    }

    #[test]
    fn only_the_first_document_counts_and_the_last_key_wins() {
        let fields = parse(Path::new("f"), "# c\n---\na: 1\na: 2\n---\na: 3\n").unwrap();
        assert_eq!(fields["a"], (2.into(), 4));
    }
}
