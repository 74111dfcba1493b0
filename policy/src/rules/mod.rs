//! The rules. Each takes facts, and hands what it finds wrong to the judge.

pub mod cpu;
pub mod delegation;
pub mod durability;
pub mod memory_shrink;
pub mod mount_options;
pub mod placement;
pub mod startable;
pub mod verify;
