//! `cgward doctor`'s checks: pure functions from a [`crate::Node`] to findings.

mod checks;
mod containerd_files;
pub mod controllers;
pub mod driver;
mod enforcement;
mod facts;
mod files;
pub mod findings;
mod handlers;
mod kernel;
mod kubelet_cgroups;
mod kubelet_eviction;
mod kubelet_files;
mod kubelet_gates;
mod kubelet_managers;
mod kubelet_options;
mod leftovers;
pub mod manual_steps;
pub mod mount_options;
mod period;
mod plugin;
pub mod required_plugin;
mod service_limits;
mod shutdown;
mod versions;

pub use checks::{CHECKS, Check, examine};
pub use facts::Facts;
