//! Reads and sets the resource properties of a running unit.

use std::io;
use std::time::Duration;

use cgward_policy::cpu_list::CpuList;
use cgward_policy::devices::{self as grants, Grant};
use cgward_policy::node::Node;
use cgward_policy::unit::{Property, Setting, Unit};
use cgward_policy::{CgroupVersion, unit_file};
use zbus::zvariant::Value;

use crate::bus::{Bus, BusError};
use crate::cgroup::Cgroup;
use crate::devices;
use crate::group::Group;
use crate::systemd::{MANAGER, cgroup_properties};

/// The first systemd that takes a device's numbers without a node of that name.
const NUMBERED_DEVICES_SINCE: u32 = 240;

/// What systemd has in memory, which may not be what its files say.
pub async fn loaded(bus: &Bus, name: &str) -> Result<Unit, BusError> {
    let mut all = cgroup_properties(bus, name).await?;
    let setting = |value: Value<'_>| match value {
        Value::U64(number) => Some(Setting::Number(number)),
        Value::Bool(flag) => Some(Setting::Number(flag.into())),
        Value::Str(policy) => Some(Setting::Number((policy == "kill").into())),
        mask => Some(Setting::Cpus(CpuList::from_mask(mask.try_into().ok()?))),
    };
    let settings =
        unit_file::properties().filter_map(|name| Some((name, setting(all.remove(name)?.into())?)));
    let settings = settings.collect();
    let disabled = all.remove("DisableControllers").and_then(|list| Vec::try_from(list).ok());
    let disabled = disabled.into_iter().flatten().map(|name| (name, String::new())).collect();
    Ok(Unit { settings, disabled, ..Unit::default() })
}

#[derive(Debug, thiserror::Error)]
pub enum TellError {
    #[error("telling systemd would revoke the devices {0}, which its list cannot name")]
    WouldRevoke(String),
    #[error("telling systemd might revoke devices, whose access cannot be read: {0}")]
    DevicesUnknown(io::Error),
    #[error("the container cannot be held still while systemd rewrites its devices: {0}")]
    NotFrozen(io::Error),
    #[error(transparent)]
    Bus(#[from] BusError),
}

/// Sets properties on the group's unit, whose files now say `unit`. That makes systemd rewrite
/// every file and the device list, so devices that the list lacks go into the same call, and are
/// returned. The caller then writes back whatever else was reset.
pub async fn tell(
    group: &Group,
    unit: &Unit,
    properties: &[Property],
    node: &Node,
) -> Result<Vec<Grant>, TellError> {
    let Some(name) = &group.unit else { return Ok(Vec::new()) };
    let restricts = !devices::at_risk(&Grant::everything(), unit).is_empty();
    let usable = if restricts {
        devices::usable(&group.cgroup).map_err(TellError::DevicesUnknown)?
    } else {
        Vec::new()
    };
    let missing = devices::at_risk(&usable, unit);
    let entry = |grant: &Grant| {
        grant.unit_entry().filter(|_| node.systemd.at_least(NUMBERED_DEVICES_SINCE))
    };
    let entries: Option<Vec<_>> = missing.iter().map(entry).collect();
    let entries = entries.ok_or_else(|| TellError::WouldRevoke(grants::list(&missing)))?;

    let value = |setting: &Setting| match setting {
        Setting::Number(number) => Some(Value::from(*number)),
        Setting::Cpus(list) => Some(Value::from(list.mask().to_vec())),
        Setting::Relative => None,
    };
    let mut values: Vec<_> =
        properties.iter().filter_map(|(name, setting)| Some((*name, value(setting)?))).collect();
    // An empty list would clear the unit's; any other adds to it.
    values.extend((!entries.is_empty()).then(|| ("DeviceAllow", Value::from(entries))));
    if values.is_empty() {
        return Ok(missing);
    }
    let bus = Bus::to_systemd().await?;
    let _frozen = if restricts {
        Frozen::new(&group.cgroup).await.map_err(TellError::NotFrozen)?
    } else {
        None
    };
    let until_reboot = true;
    bus.call::<_, ()>(MANAGER, "SetUnitProperties", &(name, until_reboot, values)).await?;
    Ok(missing)
}

/// On v1, systemd denies every device and then allows each again. A frozen container cannot notice.
struct Frozen<'a>(&'a Cgroup);

impl<'a> Frozen<'a> {
    const STATE: &'static str = "freezer.state";

    async fn new(cgroup: &'a Cgroup) -> io::Result<Option<Self>> {
        if cgroup.version() == CgroupVersion::V2 || cgroup.read(Self::STATE)?.trim() != "THAWED" {
            return Ok(None);
        }
        // A runtime that left the process outside a freezer cgroup of its own must not freeze others.
        if cgroup.path("freezer") != cgroup.path("devices") {
            return Err(io::Error::other("it has no freezer cgroup of its own"));
        }
        let frozen = Self(cgroup);
        for _ in 0..200 {
            cgroup.write(Self::STATE, "FROZEN")?;
            if cgroup.read(Self::STATE)?.trim() == "FROZEN" {
                return Ok(Some(frozen));
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.write(Self::STATE, "THAWED") {
            log::warn!("thaw the container: {error}");
        }
    }
}
