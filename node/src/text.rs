//! Turns the bytes of a configuration file into text, and edited text back into bytes.

use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::source::{FileProblem, Origin};

#[derive(Clone, Debug, Default)]
pub struct Text {
    /// The text, without its byte order mark.
    pub body: String,
    pub has_bom: bool,
}

impl Text {
    /// Decodes UTF-8, or UTF-16 where a byte order mark says so.
    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Self, FileProblem> {
        let (body, _, is_malformed) = UTF_8.decode(bytes);
        if is_malformed {
            let offset = body.find(char::REPLACEMENT_CHARACTER).unwrap_or_default();
            return Err(not_utf8(Origin::offset(path, body.as_bytes(), offset)));
        }
        Ok(Self { body: body.into_owned(), has_bom: Encoding::for_bom(bytes).is_some() })
    }

    /// Decodes a file whose format allows only UTF-8.
    pub fn decode_utf8(path: &Path, bytes: &[u8]) -> Result<Self, FileProblem> {
        if is_utf16(bytes) {
            Err(not_utf8(Origin::line(path, 1)))
        } else {
            Self::decode(path, bytes)
        }
    }

    /// Encodes an edited body as UTF-8, with a byte order mark if this text had one.
    pub fn encode_edited(&self, body: &str) -> Vec<u8> {
        [if self.has_bom { "\u{feff}" } else { "" }, body].concat().into_bytes()
    }
}

pub fn is_utf16(bytes: &[u8]) -> bool {
    Encoding::for_bom(bytes).is_some_and(|(encoding, _)| encoding != UTF_8)
}

fn not_utf8(origin: Origin) -> FileProblem {
    FileProblem::invalid(origin, "is not UTF-8 text", "save the file as UTF-8")
}
