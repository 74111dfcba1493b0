//! Observes and applies: cgroup files, `/proc`, and systemd over D-Bus.

#![deny(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod ancestry;
#[allow(unsafe_code)]
mod bpf;
pub mod bundle_state;
pub mod bus;
pub mod cgroup;
pub mod config;
pub mod devices;
pub mod files;
pub mod group;
pub mod logind;
pub mod manager;
pub mod node;
pub mod record;
pub mod systemd;
pub mod unit;
pub mod unit_files;
