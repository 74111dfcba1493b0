//! The history: the incidents of the last seven days, in one file for each pod.
//!
//! The agent's [`Writer`] replaces a pod's file in one step, so `why` reads it without a lock, and a
//! write that fails leaves what was there.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod directory;
mod pod;
mod writer;

use std::time::Duration;

pub use directory::{History, Reach};
pub use pod::{Added, Incident, PodHistory};
pub use writer::Writer;

pub const DEFAULT_DIRECTORY: &str = "/var/lib/cgward/history";
pub const MAX_BYTES: u64 = 16 << 20;
pub const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 3600);
const VERSION: u32 = 1;
