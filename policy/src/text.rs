//! The little that the shim needs to read text as editors save it.
//!
//! The shim links no decoder: its files are UTF-8, and the TOML parser skips a mark by itself.

/// A file's bytes without the UTF-8 byte order mark that Windows editors put first.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
