//! Every resource that the rules know. A new resource is a new row.

use crate::CgroupVersion;
use crate::asked::{self, Reader};
use crate::value::{Format, MAX};

pub struct Resource {
    /// The field of `linux.resources`. On v2, a `unified` key sets the file too, and wins.
    pub oci: Option<(&'static str, Reader)>,
    pub v1: Option<File>,
    pub v2: Option<File>,
    pub kind: Kind,
}

/// How much depends on a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An upper bound, which an ancestor's tighter one overrides.
    HardLimit,
    /// A share of what siblings leave over.
    Weight,
    /// Kernels lack it and runtimes pass over it, so a container starts without it.
    Optional,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File {
    /// A `*` stands for a huge page size.
    pub name: &'static str,
    pub format: Format,
    pub reload: Reload,
}

/// What systemd does to a file each time that it realizes the unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reload {
    Untouched,
    /// From version `since`, writes it from a property, or `default` where that is unset.
    Property {
        name: &'static str,
        since: u32,
        default: u64,
    },
    /// From version `since`, writes `to`: no property can safely say otherwise.
    Reset {
        to: u64,
        since: u32,
    },
}

impl Resource {
    pub fn file(&self, version: CgroupVersion) -> Option<&File> {
        match version {
            CgroupVersion::V1 => self.v1.as_ref(),
            CgroupVersion::V2 => self.v2.as_ref(),
        }
    }
}

impl File {
    pub fn is_named(&self, name: &str) -> bool {
        match self.name.split_once('*') {
            Some(_) => self.wildcard(name).is_some(),
            None => self.name == name,
        }
    }

    /// The part of `name` that the `*` stands for.
    pub fn wildcard<'a>(&self, name: &'a str) -> Option<&'a str> {
        let (before, after) = self.name.split_once('*')?;
        name.strip_prefix(before)?.strip_suffix(after).filter(|size| !size.contains(['.', '/']))
    }
}

/// Each file of a cgroup version, with its resource's kind.
pub fn files(version: CgroupVersion) -> impl Iterator<Item = (&'static File, Kind)> {
    RESOURCES.iter().filter_map(move |resource| Some((resource.file(version)?, resource.kind)))
}

const fn plain(name: &'static str, format: Format) -> Option<File> {
    Some(File { name, format, reload: Reload::Untouched })
}

const fn unit(
    name: &'static str,
    format: Format,
    property: &'static str,
    since: u32,
    default: u64,
) -> Option<File> {
    Some(File { name, format, reload: Reload::Property { name: property, since, default } })
}

const fn reset(name: &'static str, to: u64, since: u32) -> Option<File> {
    Some(File { name, format: Format::Number, reload: Reload::Reset { to, since } })
}

const fn oci(
    field: &'static str,
    read: Reader,
    kind: Kind,
    v1: Option<File>,
    v2: Option<File>,
) -> Resource {
    Resource { oci: Some((field, read)), v1, v2, kind }
}

const fn unified(kind: Kind, v2: Option<File>) -> Resource {
    Resource { oci: None, v1: None, v2, kind }
}

pub const V1_QUOTA: &str = "cpu.cfs_quota_us";
pub const V1_PERIOD: &str = "cpu.cfs_period_us";

#[rustfmt::skip]
pub static RESOURCES: &[Resource] = {
    use Format::{Bandwidth, Bytes, CpuList, Nested, Number, Throttles, Weights};
    use Kind::{HardLimit, Optional, Weight};
    &[
        oci("cpu.quota, cpu.period", asked::bandwidth, HardLimit,
            unit(V1_QUOTA, Bandwidth, "CPUQuotaPerSecUSec", 213, MAX),
            unit("cpu.max", Bandwidth, "CPUQuotaPerSecUSec", 232, MAX)),
        oci("cpu.burst", asked::burst, Optional,
            plain("cpu.cfs_burst_us", Number), plain("cpu.max.burst", Number)),
        oci("cpu.idle", asked::idle, Optional,
            plain("cpu.idle", Number), unit("cpu.idle", Number, "CPUWeight", 252, 100)),
        oci("cpu.shares", asked::shares, Weight,
            unit("cpu.shares", Number, "CPUShares", 213, 1024),
            unit("cpu.weight", Number, "CPUWeight", 232, 100)),
        oci("cpu.realtimePeriod", asked::realtime_period, Optional, plain("cpu.rt_period_us", Number), None),
        oci("cpu.realtimeRuntime", asked::realtime_runtime, Optional, plain("cpu.rt_runtime_us", Number), None),
        oci("cpu.cpus", asked::cpus, HardLimit,
            plain("cpuset.cpus", CpuList), unit("cpuset.cpus", CpuList, "AllowedCPUs", 244, 0)),
        oci("cpu.mems", asked::mems, HardLimit,
            plain("cpuset.mems", CpuList), unit("cpuset.mems", CpuList, "AllowedMemoryNodes", 244, 0)),
        oci("memory.limit", asked::memory, HardLimit,
            unit("memory.limit_in_bytes", Bytes, "MemoryLimit", 213, MAX),
            unit("memory.max", Bytes, "MemoryMax", 231, MAX)),
        oci("memory.swap", asked::swap, Optional,
            plain("memory.memsw.limit_in_bytes", Bytes),
            unit("memory.swap.max", Bytes, "MemorySwapMax", 232, MAX)),
        oci("memory.reservation", asked::reservation, Weight,
            plain("memory.soft_limit_in_bytes", Bytes), unit("memory.low", Bytes, "MemoryLow", 231, 0)),
        oci("memory.swappiness", asked::swappiness, Optional, plain("memory.swappiness", Number), None),
        unified(Weight, unit("memory.min", Bytes, "MemoryMin", 240, 0)),
        unified(HardLimit, unit("memory.high", Bytes, "MemoryHigh", 231, MAX)),
        unified(Optional, unit("memory.zswap.max", Bytes, "MemoryZSwapMax", 253, MAX)),
        unified(Optional, reset("memory.zswap.writeback", 1, 256)),
        unified(Optional, reset("memory.oom.group", 0, 243)),
        oci("pids.limit", asked::pids, HardLimit,
            unit("pids.max", Number, "TasksMax", 227, MAX), unit("pids.max", Number, "TasksMax", 227, MAX)),
        oci("blockIO.weight", asked::io_weight, Optional,
            unit("blkio.weight", Weights, "BlockIOWeight", 213, 500),
            unit("io.weight", Weights, "IOWeight", 230, 100)),
        oci("blockIO.weight, blockIO.weightDevice", asked::bfq_weights, Optional,
            unit("blkio.bfq.weight", Weights, "BlockIOWeight", 250, 500),
            unit("io.bfq.weight", Weights, "IOWeight", 250, 100)),
        oci("blockIO.throttleReadBpsDevice", asked::read_bps, Optional,
            plain("blkio.throttle.read_bps_device", Throttles), plain("io.max", Nested)),
        oci("blockIO.throttleWriteBpsDevice", asked::write_bps, Optional,
            plain("blkio.throttle.write_bps_device", Throttles), plain("io.max", Nested)),
        oci("blockIO.throttleReadIOPSDevice", asked::read_iops, Optional,
            plain("blkio.throttle.read_iops_device", Throttles), plain("io.max", Nested)),
        oci("blockIO.throttleWriteIOPSDevice", asked::write_iops, Optional,
            plain("blkio.throttle.write_iops_device", Throttles), plain("io.max", Nested)),
        oci("hugepageLimits", asked::huge_pages, Optional,
            plain("hugetlb.*.limit_in_bytes", Bytes), plain("hugetlb.*.max", Bytes)),
        oci("network.classID", asked::class_id, Optional, plain("net_cls.classid", Number), None),
        oci("rdma", asked::rdma, Optional, plain("rdma.max", Nested), plain("rdma.max", Nested)),
    ]
};
