//! systemd's units as a whole: which are loaded, which controllers they ask for, and their jobs.

use std::io;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use zbus::zvariant::{OwnedObjectPath, Value};

use crate::bus::{Bus, BusError, Object};
use crate::systemd::{MANAGER, cgroup_properties, unit_path};

/// Longer than systemd's own default limit on a start.
const JOB_DEADLINE: Duration = Duration::from_secs(120);
const JOB_POLL: Duration = Duration::from_millis(100);

/// The controllers that pods need, and the numeric properties by which a unit asks for each.
const LIMITS: [(&str, &[&str]); 4] = [
    ("cpuset", &[]),
    ("cpu", &["CPUWeight", "StartupCPUWeight", "CPUShares", "CPUQuotaPerSecUSec"]),
    ("memory", &["MemoryMax", "MemoryHigh", "MemorySwapMax"]),
    ("pids", &["TasksMax"]),
];

type ListedUnit =
    (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);

/// The loaded units that have a cgroup when they run. Each holds its controllers, running or not.
pub async fn loaded_units(bus: &Bus) -> Result<Vec<String>, BusError> {
    let patterns = ["*.service", "*.scope", "*.slice"].as_slice();
    let units: Vec<ListedUnit> =
        bus.call(MANAGER, "ListUnitsByPatterns", &(["loaded"].as_slice(), patterns)).await?;
    Ok(units.into_iter().map(|unit| unit.0).collect())
}

/// What a unit makes systemd keep enabled in the slices above it.
#[derive(Clone, Debug)]
pub struct Request {
    pub slice: String,
    pub controllers: Vec<&'static str>,
}

pub async fn request_of(bus: &Bus, unit: &str) -> Result<Request, BusError> {
    let properties = cgroup_properties(bus, unit).await?;
    let get = |name: &str| properties.get(name).map(|value| &**value);
    let list = |name: &str| match get(name) {
        Some(Value::Array(items)) => items.inner(),
        _ => &[],
    };
    let is_on = |name: &str| get(name) == Some(&Value::Bool(true));
    let is_limit = |name: &&str| matches!(get(name), Some(Value::U64(n)) if *n != u64::MAX);
    let asks = |controller: &str, limits: &[&str]| {
        (is_on("Delegate") && list("DelegateControllers").contains(&Value::from(controller)))
            || limits.iter().any(is_limit)
            || match controller {
                "cpuset" => {
                    !list("AllowedCPUs").is_empty() || !list("AllowedMemoryNodes").is_empty()
                }
                "memory" => is_on("MemoryAccounting"),
                "pids" => is_on("TasksAccounting"),
                _ => false,
            }
    };
    let slice = get("Slice").and_then(|value| <&str>::try_from(value).ok()).unwrap_or_default();
    let asked = LIMITS.iter().filter(|(controller, limits)| asks(controller, limits));
    Ok(Request {
        slice: slice.to_owned(),
        controllers: asked.map(|(controller, _)| *controller).collect(),
    })
}

pub async fn reload(bus: &Bus) -> Result<(), BusError> {
    bus.call(MANAGER, "Reload", &()).await
}

/// Starts a unit, or restarts it if it runs. Fails unless it is then active.
pub async fn restart(unit: &str) -> io::Result<()> {
    let bus = Bus::to_systemd().await?;
    let _job: OwnedObjectPath = bus.call(MANAGER, "RestartUnit", &(unit, "replace")).await?;
    let object =
        Object { path: &unit_path(unit), interface: "org.freedesktop.systemd1.Unit", ..MANAGER };
    let give_up = Instant::now() + JOB_DEADLINE;
    while bus.property::<(u32, OwnedObjectPath)>(object, "Job").await?.0 != 0 {
        if Instant::now() > give_up {
            let what = format!("restarting {unit}");
            return Err(BusError::Timeout { what, deadline: JOB_DEADLINE }.into());
        }
        sleep(JOB_POLL).await;
    }
    match bus.property::<String>(object, "ActiveState").await?.as_str() {
        "active" => Ok(()),
        _ => Err(io::Error::other(format!("{unit} did not come up; see `journalctl -u {unit}`"))),
    }
}
