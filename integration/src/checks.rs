//! Assertions that return an error, so that a scenario can mark one as its fault.

use std::fmt::{Debug, Display};

use anyhow::{Result, bail, ensure};

/// What [`ensure_refused`] says of a call that succeeded.
pub const ACCEPTED: &str = "it was accepted";

/// As `ensure!`, but returns the error to its caller.
pub fn ensure_that(holds: bool, otherwise: impl Display) -> Result<()> {
    ensure!(holds, "{otherwise}");
    Ok(())
}

pub fn ensure_eq<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<()> {
    ensure!(found == expected, "{what}: found {found:?}, expected {expected:?}");
    Ok(())
}

/// `outcome` is a refusal by `rule`, whose message mentions each of `details`.
pub fn ensure_refused<T>(outcome: Result<T>, rule: &str, details: &[&str]) -> Result<()> {
    let Err(error) = outcome else { bail!(ACCEPTED) };
    let error = format!("{error:#}");
    let Some((_, message)) = error.split_once(&format!("cgward: {rule}: ")) else {
        bail!("no refusal by {rule}, but: {error}")
    };
    for detail in details {
        ensure!(message.contains(detail), "the refusal does not mention {detail:?}: {message}");
    }
    Ok(())
}
