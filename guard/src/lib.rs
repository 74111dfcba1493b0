//! Makes a running cgroup hold what is wanted: observe, decide, apply, verify.
//!
//! The deciding is `cgward_policy::reconcile`. Everything here reaches the node through a
//! [`cgward_host::Host`], so it runs unchanged on the simulated node of the tests.
//!
//! - The shim and the NRI plugin call [`lifecycle`] around each create and update.
//! - `drift`, `fix` and the agent call [`container`] to look, and [`repair`] to act.
//! - Whatever any of them writes passes the gate in [`apply`].

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod ancestry;
pub mod apply;
pub mod cgroup_files;
pub mod container;
pub mod lifecycle;
mod memo;
pub mod memory;
pub mod observe;
pub mod ownership;
pub mod repair;
pub mod repair_backoff;
pub mod stamps;
mod write_back;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing here panics while it holds a lock, and the data would still be whole if it did.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The log target of what nearly every container needs, so that the agent can leave that out.
pub const ROUTINE_LOG: &str = "cgward::routine";
