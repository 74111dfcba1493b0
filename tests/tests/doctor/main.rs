//! `cgward doctor` and `cgward fix`, on fixtures under `--sysroot`.

mod checks;
mod cri_plugin;
mod files;
mod fix;
mod kernel;
mod kubelet_settings;
mod layouts;
mod no_effect;
mod our_handler;
mod report;
mod runtime;
mod scale;
mod sysroot;
mod terminal;
