//! The node as a value: cgroup files, `/proc`, unit files, and systemd over D-Bus.

#![deny(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(unsafe_code)]
mod bpf;
pub mod bundle_state;
#[allow(unsafe_code)]
pub mod bus;
pub mod cgroup;
pub mod config;
mod devices;
pub mod files;
mod host;
pub mod kernel_log;
mod live;
pub mod logind;
pub mod manager;
mod node;
pub mod plugin_status;
mod private_socket;
pub mod record;
pub mod systemd;
mod unit;
pub mod unit_files;
mod unit_names;
#[allow(unsafe_code)]
mod watcher;
#[allow(unsafe_code)]
pub mod write_window;

pub use host::{BackgroundWork, Claim, Host, LastLook, UnitManager, Watcher};
pub use live::LiveHost;
