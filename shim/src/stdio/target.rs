//! Where a process's output goes, as its `stdout` says.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;

use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// `stdout` and `stderr` each name a fifo, or are empty.
    Fifos,
    /// `file://`: both are appended to one file.
    File(PathBuf),
    /// `binary://` and `binary-v2://`: a program reads both.
    Logger(LoggerCommand),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoggerCommand {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// The logger must write to descriptor 5 when it is ready. Closing it is not enough.
    pub must_confirm: bool,
}

impl Target {
    pub fn parse(stdout: &str) -> Result<Self> {
        let Some((scheme, path, query)) = split_uri(stdout) else { return Ok(Self::Fifos) };
        let path = PathBuf::from(decode(path));
        let scheme = scheme.to_ascii_lowercase();
        // The query is left out of errors: it may hold a logger's credentials.
        let invalid = |fault| Error::invalid(format_args!("the log URI {scheme:.20}:… {fault}"));
        if !path.is_absolute() {
            return Err(invalid("needs an absolute path, as in file:///var/log/app.log"));
        }
        match scheme.as_str() {
            "fifo" => Ok(Self::Fifos),
            "file" => Ok(Self::File(path)),
            "binary" | "binary-v2" => {
                let pairs = query.split('&').filter(|pair| !pair.is_empty());
                let words = pairs
                    .flat_map(|pair| <[_; 2]>::from(pair.split_once('=').unwrap_or((pair, ""))));
                Ok(Self::Logger(LoggerCommand {
                    program: path,
                    arguments: words.map(|word| decode(&word.replace('+', " "))).collect(),
                    must_confirm: scheme == "binary-v2",
                }))
            }
            _ => Err(invalid("has an unknown scheme; use fifo, file, binary or binary-v2")),
        }
    }
}

/// The path of a fifo given as a plain path or as `fifo://`.
pub fn fifo_path(name: &str) -> PathBuf {
    split_uri(name).map_or_else(|| name.into(), |(_, path, _)| decode(path).into())
}

/// The scheme, path and query; `None` for a plain path.
fn split_uri(uri: &str) -> Option<(&str, &str, &str)> {
    let (scheme, rest) = uri.split_once(':').filter(|(scheme, _)| !scheme.contains('/'))?;
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    let path = match location.strip_prefix("//") {
        Some(with_host) => {
            with_host.find('/').and_then(|at| with_host.get(at..)).unwrap_or_default()
        }
        None => location,
    };
    Some((scheme, path, query))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_paths_are_fifos_whatever_they_hold() {
        for name in ["", "/run/a:b?c%20"] {
            assert_eq!(Target::parse(name), Ok(Target::Fifos));
            assert_eq!(fifo_path(name), PathBuf::from(name));
        }
        assert_eq!(fifo_path("fifo:///run/a%20b"), PathBuf::from("/run/a b"));
    }

    #[test]
    fn a_file_uri_is_decoded() {
        for uri in ["file:///log/a%20b+c", "FILE://localhost/log/a%20b+c", "file:/log/a b+c"] {
            assert_eq!(Target::parse(uri), Ok(Target::File("/log/a b+c".into())), "{uri}");
        }
    }

    #[test]
    fn a_loggers_query_becomes_its_arguments() {
        let expected = LoggerCommand {
            program: "/bin/log".into(),
            arguments: ["--to", "a b/&", "-v", ""].map(String::from).into(),
            must_confirm: true,
        };
        let parsed = Target::parse("binary-v2:///bin/log?--to=a+b%2F%26&-v");
        assert_eq!(parsed, Ok(Target::Logger(expected)));
    }

    #[test]
    fn a_bad_uri_is_refused_without_its_query() {
        for uri in ["syslog:///x?token=secret", "binary://log?token=secret"] {
            assert!(!Target::parse(uri).unwrap_err().message.contains("secret"));
        }
    }
}
