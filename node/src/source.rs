//! Where a setting comes from, and what keeps a file from being read.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use cgward_policy::finding::Status;

use crate::spelling::lookalike;

/// A place in a file, by its path on the node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub path: PathBuf,
    pub line: Option<usize>,
}

impl Origin {
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), line: None }
    }

    pub fn line(path: impl Into<PathBuf>, line: usize) -> Self {
        Self { path: path.into(), line: Some(line) }
    }

    /// The line that holds the byte at `offset` of the file's `text`.
    pub fn offset(path: &Path, text: &[u8], offset: usize) -> Self {
        Self::line(path, 1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    Default,
    File(Origin),
    /// A flag, and the file that supplies it where one was found.
    Flag(&'static str, Option<Origin>),
}

impl Source {
    pub fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Default => None,
            Self::File(origin) => Some(origin),
            Self::Flag(_, origin) => origin.as_ref(),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("the default"),
            Self::File(origin) => origin.fmt(f),
            Self::Flag(flag, None) => write!(f, "--{flag}"),
            Self::Flag(flag, Some(origin)) => write!(f, "--{flag} in {origin}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sourced<T> {
    pub value: T,
    pub source: Source,
}

impl<T> Sourced<T> {
    pub fn by_default(value: T) -> Self {
        Self { value, source: Source::Default }
    }
}

/// A file that we could not read, or that its daemon refuses or does not act on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{origin}: {message}")]
pub struct FileProblem {
    pub origin: Origin,
    pub message: String,
    pub remedy: String,
    /// `Fail` if the file is wrong, `Unknown` if we cannot tell, and `Warn` if it only has no effect.
    pub status: Status,
}

impl FileProblem {
    pub fn invalid(origin: Origin, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { origin, message: message.into(), remedy: remedy.into(), status: Status::Fail }
    }

    pub fn unknown(origin: Origin, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Unknown, ..Self::invalid(origin, message, remedy) }
    }

    pub fn warning(origin: Origin, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Warn, ..Self::invalid(origin, message, remedy) }
    }

    pub fn missing(path: &Path, wanted_by: impl fmt::Display) -> Self {
        let message = format!("does not exist, but {wanted_by} names it");
        Self::invalid(Origin::file(path), message, "restore the file, or stop naming it")
    }

    pub fn unreadable(path: &Path, error: &io::Error) -> Self {
        let remedy = match error.kind() {
            io::ErrorKind::PermissionDenied => "run as root",
            io::ErrorKind::FileTooLarge => "shorten the file",
            _ => "make it a readable file",
        };
        Self::unknown(Origin::file(path), format!("cannot be read: {error}"), remedy)
    }

    /// A syntax error. If its line has a character that only looks like ASCII, that is named.
    pub fn syntax(origin: Origin, text: &str, message: String) -> Self {
        let line = origin.line.and_then(|line| text.lines().nth(line.saturating_sub(1)));
        match line.and_then(lookalike) {
            Some(name) => Self::invalid(
                origin,
                format!("{message}; the line has {name}"),
                "type the line again in plain ASCII",
            ),
            None => Self::invalid(origin, message, "correct the syntax"),
        }
    }
}
