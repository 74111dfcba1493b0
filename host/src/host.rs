//! Everything that observing and repairing a cgroup needs from the outside world.

use std::any::Any;
use std::io;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use cgward_policy::devices::{DeviceNames, Grant};
use cgward_policy::event::Event;
use cgward_policy::mount_options::MountOptions;
use cgward_policy::node::Node;
use cgward_policy::unit::{Defaults, Property, Unit};

use crate::cgroup::Mounts;
use crate::files::Files;

pub type BackgroundWork = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Checks that a write is still right. The write is made only if this passes, and only within
/// [`crate::write_window::WRITE_WINDOW`] of its start. A later one fails with `Interrupted`.
pub type LastLook<'a> = &'a (dyn Fn() -> io::Result<()> + Sync);

/// A node: [`crate::LiveHost`] is this machine, and tests pass a simulated one.
#[async_trait]
pub trait Host: Files + DeviceNames + Send + Sync {
    fn mounts(&self) -> io::Result<&Mounts>;

    /// Of cgroup2, at this moment. A node that has not mounted it has none.
    fn mount_options(&self) -> io::Result<MountOptions>;

    /// Asks systemd for its version only if `with_version`: only its own cgroups depend on that.
    async fn describe(&self, with_version: bool) -> io::Result<Node>;

    /// Reads a file of cgroupfs or `/proc`.
    fn read_kernel_file(&self, path: &Path) -> io::Result<String>;

    /// For a write that no delay can make wrong, such as a thaw.
    fn write_cgroup_file(&self, path: &Path, text: &str) -> io::Result<()>;

    fn write_cgroup_file_after(
        &self,
        path: &Path,
        text: &str,
        last_look: LastLook<'_>,
    ) -> io::Result<()>;

    fn create_cgroup(&self, directory: &Path) -> io::Result<()>;

    /// The devices that the eBPF filters of a v2 cgroup allow.
    fn filtered_devices(&self, directory: &Path) -> io::Result<Vec<Grant>>;

    /// True as soon as the process has exited, even before it is reaped.
    fn has_exited(&self, pid: i32) -> bool;

    async fn connect_to_systemd(&self) -> io::Result<Box<dyn UnitManager>>;

    /// A number that changes when the file is replaced or written, or an entry of the directory is
    /// replaced. `None` if it does not exist.
    fn last_change(&self, path: &Path) -> Option<u64>;

    /// A number that changes with each systemd reload. It costs no connection.
    fn last_reload(&self) -> u64;

    /// Makes a directory for cgward's own files, unless it exists.
    fn create_directory(&self, directory: &Path) -> io::Result<()>;

    /// Replaces one of cgward's own files in one step.
    fn replace_file(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;

    /// Opens or creates a file that only one process can have. Never waits: fails with
    /// `WouldBlock` while another process has it.
    fn claim(&self, path: &Path) -> io::Result<Box<dyn Claim>>;

    /// Appends to the record that `cgward events` reads.
    fn record(&self, events: &[Event]) -> io::Result<()>;

    fn watcher(&self) -> io::Result<Arc<dyn Watcher>>;

    /// No signal but SIGKILL ends the process until the result is dropped.
    fn defer_signals(&self) -> Box<dyn Any + Send + Sync>;

    fn spawn(&self, task: BackgroundWork);

    fn now(&self) -> Instant;

    async fn sleep_until(&self, deadline: Instant);
}

/// A connection to systemd. Every call has a deadline, after which it fails with `TimedOut`.
#[async_trait]
pub trait UnitManager: Send + Sync {
    /// What systemd has in memory, which may not be what the unit's files say.
    async fn loaded_unit(&self, name: &str) -> io::Result<Unit>;

    async fn defaults(&self) -> io::Result<Defaults>;

    /// Sets properties, and adds `DeviceAllow=` entries. systemd then rewrites all of the unit's
    /// cgroup files, and queues the same for other units that it has not realized since a reload.
    async fn set_unit_properties(
        &self,
        name: &str,
        properties: &[Property],
        devices: &[(String, String)],
        last_look: LastLook<'_>,
    ) -> io::Result<()>;

    /// Returns once systemd has done the work that earlier calls queued.
    async fn finish_queued_work(&self) -> io::Result<()>;

    /// Makes systemd forget a unit if it has failed; any other is left as it is.
    async fn reset_failed(&self, name: &str) -> io::Result<()>;
}

/// A file that this process has to itself, until it drops this or dies.
pub trait Claim: Send + Sync {
    fn append(&self, bytes: &[u8]) -> io::Result<()>;

    fn remove(&self) -> io::Result<()>;
}

/// Reports changes of files, and of the entries of directories, as inotify does.
#[async_trait]
pub trait Watcher: Send + Sync {
    fn watch(&self, path: &Path) -> io::Result<()>;

    fn unwatch(&self, path: &Path);

    /// Waits for files that have changed since the last call, and returns them. If the kernel has
    /// dropped any change, it returns every watched path. Only one task may wait at a time.
    async fn changed(&self) -> io::Result<Vec<PathBuf>>;
}
