//! The moment by which a call must have ended.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::error::{Code, Error, Result};

/// For work that nobody waits on, such as undoing a failed create.
const CLEANUP: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Deadline(Instant);

impl Deadline {
    pub fn after(duration: Duration) -> Self {
        Self(Instant::now() + duration)
    }

    pub fn for_cleanup() -> Self {
        Self::after(CLEANUP)
    }

    /// Awaits `future`, or fails saying that `what` took too long.
    pub async fn timeout<T>(self, what: &str, future: impl Future<Output = T>) -> Result<T> {
        timeout_at(self.0, future).await.map_err(|_| {
            Error::new(Code::DEADLINE_EXCEEDED, format_args!("{what} did not finish in time"))
        })
    }
}
