//! The service manager: whether it runs, its version, and its objects on the bus.

use std::collections::HashMap;
use std::fmt::Write;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use zbus::zvariant::OwnedValue;

use crate::bus::{Bus, BusError, Object, PROPERTIES};

pub const MANAGER: Object<'static> = Object {
    service: "org.freedesktop.systemd1",
    path: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
};

/// The test that `sd_booted` and runc make.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The running manager's major version.
pub async fn version() -> Result<Option<u32>, BusError> {
    if let Some(version) = version_of_pid_1() {
        return Ok(Some(version));
    }
    let text: String = Bus::to_systemd().await?.property(MANAGER, "Version").await?;
    Ok(first_number(&text))
}

/// Remembered for as long as PID 1 runs the same file, which an upgrade of systemd ends.
fn version_of_pid_1() -> Option<u32> {
    static KNOWN: Mutex<Option<((u64, i64), u32)>> = Mutex::new(None);
    let program = fs::metadata("/proc/1/exe").ok().map(|file| (file.ino(), file.ctime()));
    let known = *KNOWN.lock().ok()?;
    if let Some((_, version)) = known.filter(|(earlier, _)| Some(*earlier) == program) {
        return Some(version);
    }
    let version = version_of_mapped_library();
    *KNOWN.lock().ok()? = program.zip(version);
    version
}

/// PID 1 maps a library named after its version, which saves a round trip on every container.
fn version_of_mapped_library() -> Option<u32> {
    let maps = BufReader::with_capacity(4096, File::open("/proc/1/maps").ok()?);
    maps.lines()
        .map_while(Result::ok)
        .find_map(|line| first_number(line.split_once("/libsystemd-shared-")?.1))
}

fn first_number(text: &str) -> Option<u32> {
    text.split(|character: char| !character.is_ascii_digit())
        .find(|digits| !digits.is_empty())?
        .parse()
        .ok()
}

/// Makes systemd forget a unit if it has failed; any other is left as it is.
pub async fn reset_failed(unit: &str) -> Result<(), BusError> {
    Bus::to_systemd().await?.call(MANAGER, "ResetFailedUnit", &unit).await
}

/// The properties of a scope, slice or service as such, which include its resources.
pub(crate) async fn cgroup_properties(
    bus: &Bus,
    unit: &str,
) -> Result<HashMap<String, OwnedValue>, BusError> {
    let interface = match unit.rsplit('.').next() {
        Some("scope") => "org.freedesktop.systemd1.Scope",
        Some("slice") => "org.freedesktop.systemd1.Slice",
        _ => "org.freedesktop.systemd1.Service",
    };
    let object = Object { path: &unit_path(unit), interface: PROPERTIES, ..MANAGER };
    bus.call(object, "GetAll", &interface).await
}

/// The object path of a unit. Reading it loads the unit if need be.
pub fn unit_path(unit: &str) -> String {
    let mut path = format!("{}/unit/", MANAGER.path);
    for (index, byte) in unit.bytes().enumerate() {
        if byte.is_ascii_alphabetic() || (index > 0 && byte.is_ascii_digit()) {
            path.push(char::from(byte));
        } else {
            let _ = write!(path, "_{byte:02x}");
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_in_every_spelling() {
        for (text, version) in [
            ("systemd 219", 219),
            ("v245.4-1.fc32", 245),
            ("257.8-1~deb13u2", 257),
            ("252.so", 252),
        ] {
            assert_eq!(first_number(text), Some(version), "{text}");
        }
        assert_eq!(first_number("unknown"), None);
    }

    #[test]
    fn unit_names_are_escaped_for_the_bus() {
        assert_eq!(unit_path("1a-b2.scope"), "/org/freedesktop/systemd1/unit/_31a_2db2_2escope");
    }
}
