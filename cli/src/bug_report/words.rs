//! Splits a configuration file of any format into its structure and the words that could be secret.

use std::ops::Range;

/// A value that follows a name with one of these is never shown.
const SECRET_NAMES: [&str; 7] = ["pass", "token", "secret", "auth", "credential", "key", "header"];
const SEPARATORS: &[u8] = b"\"'=:,[]{}#;";
const BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    pub place: Range<usize>,
    pub is_secret: bool,
}

/// Every word but the names of keys, flags and tables, and `true` and `false`.
pub fn values(text: &[u8]) -> Vec<Word> {
    let mut words = Vec::new();
    let mut start = if text.starts_with(BOM) { BOM.len() } else { 0 };
    for line in text[start..].split_inclusive(|&byte| byte == b'\n') {
        if !is_table_header(line.trim_ascii()) {
            let shift = |word: Word| Word {
                place: start + word.place.start..start + word.place.end,
                ..word
            };
            words.extend(values_of_line(line).into_iter().map(shift));
        }
        start += line.len();
    }
    words
}

fn is_table_header(line: &[u8]) -> bool {
    let name = line.strip_prefix(b"[").and_then(|rest| rest.strip_suffix(b"]")).unwrap_or_default();
    name.first().is_some_and(u8::is_ascii_alphabetic)
        && !name.iter().any(|byte| b"@,= ".contains(byte))
}

fn values_of_line(line: &[u8]) -> Vec<Word> {
    let (mut words, mut is_secret, mut is_first) = (Vec::new(), false, true);
    for place in places(line) {
        let (word, rest) = (&line[place.clone()], &line[place.end..]);
        let is_flag =
            word.starts_with(b"--") && (!is_secret || line[..place.start].ends_with(b" "));
        let is_key = rest.starts_with(b"\":") || (is_first && begins_value(rest));
        let is_name = (is_flag || is_key)
            && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte));
        if is_name {
            let name = String::from_utf8_lossy(word).to_lowercase();
            is_secret = SECRET_NAMES.iter().any(|part| name.contains(part));
        } else if ![&b"true"[..], b"false", b"-"].contains(&word) {
            words.push(Word { place, is_secret });
        }
        is_first &= word == b"-";
    }
    words
}

/// Base64 ends with `=` too, but nothing follows that.
fn begins_value(rest: &[u8]) -> bool {
    match rest.trim_ascii() {
        [b':'] | [b':', b' ', ..] => true,
        [b'=', value @ ..] => value.first().is_some_and(|&byte| byte != b'='),
        _ => false,
    }
}

/// An escaped separator belongs to its word. A backslash that continues the line does not.
fn places(line: &[u8]) -> Vec<Range<usize>> {
    let line = line.trim_ascii_end();
    let line = line.strip_suffix(b"\\").unwrap_or(line);
    let (mut places, mut is_escaped): (Vec<Range<usize>>, _) = (Vec::new(), false);
    for (index, byte) in line.iter().enumerate() {
        if is_escaped || !(byte.is_ascii_whitespace() || SEPARATORS.contains(byte)) {
            match places.last_mut().filter(|last| last.end == index) {
                Some(last) => last.end += 1,
                None => places.push(index..index + 1),
            }
        }
        is_escaped = !is_escaped && *byte == b'\\';
    }
    places
}

/// Keeps each line and column where it is, since findings name them.
pub fn mask<'w>(text: &mut [u8], words: impl IntoIterator<Item = &'w Word>) {
    words.into_iter().for_each(|word| text[word.place.clone()].fill(b'x'));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(text: &str, only_secrets: bool) -> String {
        let mut bytes = text.as_bytes().to_vec();
        mask(
            &mut bytes,
            values(text.as_bytes()).iter().filter(|word| word.is_secret || !only_secrets),
        );
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn only_the_structure_is_left() {
        for (text, expected) in [
            (
                "[a.\"b\"]\n k = \"v\\\"é\" # c\r\nl = true",
                "[a.\"b\"]\n k = \"xxxxx\" # x\r\nl = true",
            ),
            (
                "a:\n- b: c\n- d=e\nYWJj==\nYWI=\nK10::s:p",
                "a:\n- b: x\n- d=x\nxxxx==\nxxx=\nxxx::x:x",
            ),
            ("{\"a\": 1, \"b\":[\"c\"]}", "{\"a\": x, \"b\":[\"x\"]}"),
            ("E=/k3s --a b \\\n -t c", "E=xxxx --a x \\\n xx x"),
            ("[a.\"u:p@host\"]", "[xx\"x:xxxxxx\"]"),
        ] {
            assert_eq!(masked(text, false), expected);
        }
    }

    #[test]
    fn a_value_is_secret_by_its_name() {
        assert_eq!(masked("E=k3s --token=--a:b --dir d", true), "E=k3s --token=xxx:x --dir d");
        assert_eq!(masked("Password = 12 ab\nport = 12", true), "Password = xx xx\nport = 12");
    }
}
