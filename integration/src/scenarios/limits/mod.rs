//! Limits that hold: through reloads, updates and OOM kills.

pub mod devices;
pub mod drift;
pub mod durability;
mod every_resource;
pub mod memory_shrink;
pub mod mount_options;
pub mod oom;
pub mod protection;
pub mod random;
pub mod runtimes;
pub mod snapshot;
