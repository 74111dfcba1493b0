//! The node's init system.

use std::fmt;
use std::path::Path;

use cgward_host::systemd;

use crate::root::{Root, file_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Init {
    /// systemd, with its version if that is known.
    Systemd(Option<u32>),
    Other,
    /// The files under a sysroot do not say.
    Unknown,
}

impl Init {
    pub async fn observe(root: &Root) -> Self {
        if !root.is_live() {
            Self::installed(root)
        } else if systemd::is_running() {
            Self::Systemd(systemd::version().await.ok().flatten().or_else(|| library_version(root)))
        } else {
            Self::Other
        }
    }

    /// Nodes with another init system often have systemd's directories too, so those are checked
    /// last.
    fn installed(root: &Root) -> Self {
        let any = |paths: &[&str]| paths.iter().any(|path| root.exists(path));
        let init = root.resolve(Path::new("/sbin/init")).unwrap_or_default();
        if file_name(&init) == "systemd" || any(&["/run/systemd/system"]) {
            Self::Systemd(library_version(root))
        } else if any(&["/sbin/init", "/sbin/openrc", "/etc/runlevels"]) {
            Self::Other
        } else if any(&["/etc/systemd", "/usr/lib/systemd", "/lib/systemd"]) {
            Self::Systemd(library_version(root))
        } else {
            Self::Unknown
        }
    }

    pub fn is_systemd(self) -> bool {
        matches!(self, Self::Systemd(_))
    }

    pub fn systemd_version(self) -> Option<u32> {
        if let Self::Systemd(version) = self { version } else { None }
    }
}

fn library_version(root: &Root) -> Option<u32> {
    ["/usr/lib*/systemd", "/usr/lib/*-linux-*/systemd", "/lib/systemd"].iter().find_map(|place| {
        let found = root.glob(&Path::new(place).join("libsystemd-shared-*")).ok()?;
        let name = file_name(found.last()?);
        name.split(['-', '.']).find_map(|part| part.parse().ok())
    })
}

impl fmt::Display for Init {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Systemd(Some(version)) => write!(f, "systemd {version}"),
            Self::Systemd(None) => f.write_str("systemd"),
            Self::Other => f.write_str("no systemd"),
            Self::Unknown => f.write_str("unknown init system"),
        }
    }
}
