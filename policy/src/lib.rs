//! Decides what a cgroup must hold. No I/O and no async: facts go in, plain data comes out.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod asked;
pub mod backoff;
pub mod bandwidth;
pub mod causes;
pub mod config;
pub mod cpu_list;
pub mod device_filter;
pub mod devices;
pub mod drift;
pub mod event;
pub mod expected;
pub mod finding;
pub mod level;
pub mod limit;
pub mod mount_options;
pub mod node;
pub mod oom;
pub mod path;
pub mod plan;
pub mod pod_events;
pub mod pod_limits;
pub mod pods;
pub mod protection;
pub mod quantity;
pub mod question;
pub mod reconcile;
pub mod rules;
pub mod side_effects;
pub mod snapshot;
pub mod spec;
pub mod systemd_syntax;
pub mod table;
pub mod text;
pub mod unit;
pub mod unit_file;
pub mod usage;
pub mod value;
pub mod verdict;
pub mod wanted;
pub mod workload;

pub use node::{CgroupVersion, Driver};
