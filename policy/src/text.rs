//! The little that the shim needs to read text as editors save it, and to show it safely.
//!
//! The shim links no decoder: its files are UTF-8, and the TOML parser skips a mark by itself.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// A file's bytes without the UTF-8 byte order mark that Windows editors put first.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Whether a terminal acts on this character, or hides it: Unicode's controls, format characters,
/// and line and paragraph separators. Those that change the direction of text are format characters.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(
            u32::from(character),
            0xad | 0x600..=0x605
                | 0x61c
                | 0x6dd
                | 0x70f
                | 0x890..=0x891
                | 0x8e2
                | 0x180e
                | 0x200b..=0x200f
                | 0x2028..=0x202e
                | 0x2060..=0x206f
                | 0xfeff
                | 0xfff9..=0xfffb
                | 0x110bd
                | 0x110cd
                | 0x13430..=0x1343f
                | 0x1bca0..=0x1bca3
                | 0x1d173..=0x1d17a
                | 0xe0000..=0xe007f
        )
}

/// Escapes each unprintable character but the line feed.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character != '\n' && is_unprintable(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// To the second, in UTC.
pub fn timestamp(time: SystemTime) -> String {
    let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let time = OffsetDateTime::from_unix_timestamp(seconds.cast_signed()).ok();
    time.and_then(|time| time.format(&Rfc3339).ok()).unwrap_or_default()
}

/// A time that is written as [`timestamp`] does it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Timestamp(pub SystemTime);

impl From<Timestamp> for String {
    fn from(time: Timestamp) -> Self {
        timestamp(time.0)
    }
}

impl TryFrom<String> for Timestamp {
    type Error = time::error::Parse;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        OffsetDateTime::parse(&text, &Rfc3339).map(|time| Self(time.into()))
    }
}

/// Such as `8 s`, `5 min` or `3 h`.
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_steers_a_terminal_is_escaped_and_every_script_stays() {
        assert_eq!(
            printable("\r\x1b\x7f\u{9b}\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}\u{e0041}\n"),
            "\\r\\u{1b}\\u{7f}\\u{9b}\\u{61c}\\u{200f}\\u{2028}\\u{202e}\\u{2066}\\u{e0041}\n"
        );
        let text = "é e\u{301} 日本語 עברית عربي हिन्दी 🦀";
        assert_eq!(printable(text), text);
    }
}
