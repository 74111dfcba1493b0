//! Reads a cgroup's OOM kill counter, and waits for the kernel's notification that it may have
//! risen.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use cgward_host::cgroup::{Cgroup, counter};
use cgward_policy::CgroupVersion;
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::io::Interest;

use crate::stdio::pipe::{End, register};

fn file(cgroup: &Cgroup) -> &'static str {
    match cgroup.version() {
        CgroupVersion::V1 => "memory.oom_control",
        CgroupVersion::V2 => "memory.events",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// `None` before Linux 4.13. On v2 it includes descendant cgroups; on v1 it does not.
    pub kills: Option<u64>,
    /// Whether the limit of this cgroup or of a descendant has been hit. Always false on v1.
    pub own_limit_was_hit: bool,
}

/// `None` once the cgroup is gone.
pub fn read(cgroup: &Cgroup) -> Option<Counts> {
    let text = cgroup.read(file(cgroup)).ok()?;
    Some(Counts {
        kills: counter(&text, "oom_kill"),
        own_limit_was_hit: counter(&text, "oom").is_some_and(|hits| hits > 0),
    })
}

/// The kernel's OOM notifications for one cgroup. This avoids inotify, because all of root's
/// processes share a small number of inotify instances.
pub enum Notifier {
    /// An eventfd. It fires before an OOM kill, even one caused by an ancestor's limit, and fires
    /// once more when the cgroup is removed.
    V1(End),
    /// `memory.events`, which raises `POLLPRI` when any of its counters changes.
    V2(End),
}

impl Notifier {
    pub fn new(cgroup: &Cgroup) -> io::Result<Self> {
        let path = cgroup.file(file(cgroup))?;
        let events = File::open(&path)?;
        if cgroup.version() == CgroupVersion::V2 {
            return register(events.into(), Interest::PRIORITY).map(Self::V2);
        }
        let eventfd =
            OwnedFd::from(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
        std::fs::write(
            path.with_file_name("cgroup.event_control"),
            format!("{} {}", eventfd.as_raw_fd(), events.as_raw_fd()),
        )?;
        register(eventfd, Interest::READABLE).map(Self::V1)
    }

    pub async fn notified(&self) -> io::Result<()> {
        match self {
            Self::V1(eventfd) => eventfd.readable().await?.clear_ready(),
            Self::V2(events) => events.ready(Interest::PRIORITY).await?.clear_ready(),
        }
        Ok(())
    }

    /// How many times the v1 eventfd has fired since the last call. Always zero on v2.
    pub fn take_count(&self) -> u64 {
        let Self::V1(eventfd) = self else { return 0 };
        let mut count = [0; 8];
        nix::unistd::read(eventfd.get_ref(), &mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }
}
