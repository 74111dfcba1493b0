//! A containerd runtime shim: one process per pod that serves the Task API and executes runc.
//!
//! [`launch`] is the command line. The daemon that it forks answers calls in `rpc`, finds the
//! container in `service`, and acts on it in `container`. All of that runs on one thread; only
//! mounts and writes to a log file use others.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bundle;
mod connection;
mod container;
mod deadline;
pub mod error;
mod events;
pub mod launch;
mod logging;
pub mod metrics;
pub mod oom;
pub mod options;
mod reaper;
pub mod rootfs;
mod rpc;
pub mod runtime;
mod service;
pub mod spec;
pub mod stdio;
mod sync;
