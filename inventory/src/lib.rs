//! What runs on this node, under which name, what it was asked, and what it holds.
//!
//! It reads files first: bundles, the runtime's state, unit files and cgroups. containerd and
//! systemd are asked only about what looks wrong there, and about what files cannot tell.
//!
//! - [`Inventory`] lists the containers and pods, from its [`Sources`].
//! - [`survey`] compares their cgroups with what was asked, and [`usage`] reads what they use.
//! - [`changes`] says when something has changed, and [`monitor`] then looks at only that.
//! - [`recorder`] notes incidents for the history, and [`inquiry`] answers `why` from both.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bundle;
pub mod changes;
mod evidence;
mod hierarchy;
mod in_flight;
pub mod inquiry;
mod levels;
mod listing;
pub mod monitor;
pub mod pods;
pub mod recorder;
mod sources;
pub mod survey;
mod updates;
pub mod usage;

pub use bundle::Task;
pub use listing::Inventory;
pub use sources::Sources;
