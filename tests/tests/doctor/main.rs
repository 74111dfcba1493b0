//! `cgward doctor` and `cgward fix`, on fixtures under `--sysroot`.

mod checks;
mod files;
mod fix;
mod layouts;
mod our_handler;
mod scale;
mod sudo;
mod sysroot;
