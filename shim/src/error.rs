//! The shim's errors: a message for people, and the status code that containerd acts on.

use std::fmt::{self, Display};

pub use ttrpc::Code;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// The runtime itself reported this failure, and so neither crashed nor was killed.
    pub is_logged_by_runtime: bool,
}

impl Error {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string(), is_logged_by_runtime: false }
    }

    /// A failure that containerd has no special handling for.
    pub fn failed(message: impl Display) -> Self {
        Self::new(Code::UNKNOWN, message)
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Code::INVALID_ARGUMENT, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(Code::NOT_FOUND, message)
    }

    /// CRI takes `NotFound` from `Kill` to mean that there is nothing left to stop.
    pub fn already_finished() -> Self {
        Self::not_found("process already finished")
    }

    pub fn precondition(message: impl Display) -> Self {
        Self::new(Code::FAILED_PRECONDITION, message)
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Says what was being done when a lower-level call failed.
pub(crate) trait Context<T> {
    fn context(self, doing: &str) -> Result<T>;
    fn with_context(self, doing: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, doing: &str) -> Result<T> {
        self.map_err(|cause| wrap(doing, &cause))
    }

    fn with_context(self, doing: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| wrap(&doing(), &cause))
    }
}

#[cold]
fn wrap(doing: &str, cause: &dyn Display) -> Error {
    Error::failed(format_args!("{doing}: {cause}"))
}
