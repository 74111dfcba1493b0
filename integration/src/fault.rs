//! How a `fault` scenario marks the check that the stock shim must fail.

use std::fmt;

use anyhow::Result;

use crate::scenario::Skip;

/// The error of a marked check. Only [`FaultCheck`] can make one.
#[derive(Debug)]
pub struct FaultShown(anyhow::Error);

impl fmt::Display for FaultShown {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#}", self.0)
    }
}

impl std::error::Error for FaultShown {}

#[expect(clippy::wrong_self_convention, reason = "the names state a claim, and ask no question")]
pub trait FaultCheck<T>: Sized {
    /// Marks a call that could also fail for other reasons. Its error is the fault only if the
    /// message contains `symptom`.
    fn is_the_fault_if(self, symptom: &str) -> Result<T>;

    /// Marks a comparison of values that have already been read, which can fail in only one way.
    fn is_the_fault(self) -> Result<T> {
        self.is_the_fault_if("")
    }
}

impl<T, E: Into<anyhow::Error>> FaultCheck<T> for Result<T, E> {
    fn is_the_fault_if(self, symptom: &str) -> Result<T> {
        self.map_err(Into::into).map_err(|error| {
            let is_the_fault = !error.is::<Skip>() && format!("{error:#}").contains(symptom);
            if is_the_fault { FaultShown(error).into() } else { error }
        })
    }
}
