//! Every resource that cgward knows: its OCI field, its cgroup files and its systemd property.
//!
//! This is the only place that names a resource. Everything else asks the table, so a new resource
//! is a new row.

use crate::CgroupVersion::{self, V1, V2};
use crate::asked::{self, Reader};
use crate::value::{Format, MAX};

#[derive(Clone, Copy)]
pub struct Resource {
    /// `None` where only a `unified` key can ask for it. On v2, such a key wins over the field.
    pub oci: Option<OciFields>,
    pub v1: Option<File>,
    pub v2: Option<File>,
    pub kind: Kind,
    pub role: Role,
}

/// How a spec asks for a resource.
#[derive(Clone, Copy)]
pub struct OciFields {
    /// Below `linux.resources`, such as `memory.limit`.
    pub names: &'static [&'static str],
    pub read: Reader,
    /// The key in runc's `state.json` for each name. Empty if an update cannot change the resource.
    pub runc_state_keys: &'static [&'static str],
}

/// How much depends on a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An upper limit. An ancestor's tighter one overrides it.
    HardLimit,
    /// A share of what siblings leave over.
    Weight,
    /// Some kernels lack it and runtimes then skip it, so a container starts without it.
    Optional,
}

/// Marks the few resources that are tied to another, or that a rule or a command singles out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Independent,
    CpuQuota,
    /// May not exceed the CPU quota, and is rescaled with it.
    CpuBurst,
    /// While it is 1, the kernel refuses a CPU weight. systemd says so with a weight of zero.
    CpuIdle,
    CpuWeight,
    /// Lowering it below what is in use kills the container.
    MemoryLimit,
    /// Above it, the kernel slows the processes down and kills none.
    MemoryHigh,
    /// Memory that the kernel never reclaims.
    MemoryMin,
    PidsLimit,
    /// An upper limit too, though optional. On v1 it includes the memory limit.
    SwapLimit,
    /// Takes `blockIO.weight` where the kernel has the BFQ scheduler.
    BfqWeight,
    /// Its setting, `OOMPolicy=kill`, also stops the unit for an OOM kill in a child cgroup.
    OomGroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File {
    /// A `*` stands for a huge page size.
    pub name: &'static str,
    pub format: Format,
    /// What to write for "no limit".
    pub unlimited: &'static str,
    pub reload: Reload,
    /// A second file to which some runtimes write the same value.
    pub twin: Option<&'static str>,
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
        sent: Sent,
    },
    /// From version `since`, writes `to`, unless the unit has the yes-or-no setting `unless`. Some
    /// runtimes and administrators set that one; cgward only reads it.
    Reset {
        to: u64,
        since: u32,
        unless: &'static str,
    },
}

/// Whether runtimes pass a value on to the unit, besides writing the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    ByEveryRuntime,
    ByRunc,
    ByRuncUnlessZero,
    Never,
}

pub const V1_QUOTA: &str = "cpu.cfs_quota_us";
pub const V1_PERIOD: &str = "cpu.cfs_period_us";
pub const QUOTA_PROPERTY: &str = "CPUQuotaPerSecUSec";
/// Its default is the manager's own setting, `DefaultTasksMax`.
pub const TASKS_PROPERTY: &str = "TasksMax";
pub const OOM_POLICY: &str = "OOMPolicy";
pub const ZSWAP_WRITEBACK: &str = "MemoryZSwapWriteback";

#[rustfmt::skip]
pub static RESOURCES: &[Resource] = {
    use Format::{Bandwidth, Bytes, CpuList, Nested, Number, Throttles, Weights};
    use Kind::{HardLimit, Optional, Weight};
    use asked::{cpu_list, nonzero, signed};
    &[
        field(HardLimit, &["cpu.quota", "cpu.period"], &["cpu_quota", "cpu_period"], asked::bandwidth)
            .role(Role::CpuQuota)
            .v1(signed_file(V1_QUOTA, Bandwidth).property(QUOTA_PROPERTY, 213, MAX).sent(Sent::ByEveryRuntime))
            .v2(file("cpu.max", Bandwidth).property(QUOTA_PROPERTY, 232, MAX).sent(Sent::ByEveryRuntime)),
        field(Optional, &["cpu.burst"], &["cpu_burst"], |spec| spec.cpu()?.burst().map(Into::into))
            .role(Role::CpuBurst)
            .v1(signed_file("cpu.cfs_burst_us", Number))
            .v2(file("cpu.max.burst", Number)),
        field(Optional, &["cpu.idle"], &["cpu_idle"], |spec| u64::try_from(spec.cpu()?.idle()?).ok().map(Into::into))
            .role(Role::CpuIdle)
            .v1(file("cpu.idle", Number))
            .v2(file("cpu.idle", Number).property("CPUWeight", 252, 100)),
        field(Weight, &["cpu.shares"], &["cpu_shares"], asked::cpu_weight)
            .role(Role::CpuWeight)
            .v1(file("cpu.shares", Number).property("CPUShares", 213, 1024).sent(Sent::ByEveryRuntime))
            .v2(file("cpu.weight", Number).property("CPUWeight", 232, 100).sent(Sent::ByEveryRuntime)),
        field(Optional, &["cpu.realtimePeriod"], &["cpu_rt_period"], |spec| nonzero(spec.cpu()?.realtime_period()?))
            .v1(signed_file("cpu.rt_period_us", Number)),
        field(Optional, &["cpu.realtimeRuntime"], &["cpu_rt_quota"], |spec| signed(spec.cpu()?.realtime_runtime()?))
            .v1(signed_file("cpu.rt_runtime_us", Number)),
        field(HardLimit, &["cpu.cpus"], &["cpuset_cpus"], |spec| cpu_list(spec.cpu()?.cpus()))
            .v1(file("cpuset.cpus", CpuList))
            .v2(file("cpuset.cpus", CpuList).property("AllowedCPUs", 244, 0)),
        field(HardLimit, &["cpu.mems"], &["cpuset_mems"], |spec| cpu_list(spec.cpu()?.mems()))
            .v1(file("cpuset.mems", CpuList))
            .v2(file("cpuset.mems", CpuList).property("AllowedMemoryNodes", 244, 0)),
        field(HardLimit, &["memory.limit"], &["memory"], |spec| signed(spec.memory()?.limit()?))
            .role(Role::MemoryLimit)
            .v1(signed_file("memory.limit_in_bytes", Bytes).property("MemoryLimit", 213, MAX).sent(Sent::ByEveryRuntime))
            .v2(file("memory.max", Bytes).property("MemoryMax", 231, MAX).sent(Sent::ByEveryRuntime)),
        field(Optional, &["memory.swap"], &["memory_swap"], asked::swap)
            .role(Role::SwapLimit)
            .v1(signed_file("memory.memsw.limit_in_bytes", Bytes))
            .v2(file("memory.swap.max", Bytes).property("MemorySwapMax", 232, MAX).sent(Sent::ByRuncUnlessZero)),
        field(Weight, &["memory.reservation"], &["memory_reservation"], |spec| signed(spec.memory()?.reservation()?))
            .v1(signed_file("memory.soft_limit_in_bytes", Bytes))
            .v2(file("memory.low", Bytes).property("MemoryLow", 231, 0)),
        field(Optional, &["memory.swappiness"], &[], |spec| spec.memory()?.swappiness().filter(|&n| n <= 200).map(Into::into))
            .v1(file("memory.swappiness", Number)),
        unified(Weight, file("memory.min", Bytes).property("MemoryMin", 240, 0)).role(Role::MemoryMin),
        unified(HardLimit, file("memory.high", Bytes).property("MemoryHigh", 231, MAX)).role(Role::MemoryHigh),
        unified(Optional, file("memory.zswap.max", Bytes).property("MemoryZSwapMax", 253, MAX).sent(Sent::Never)),
        unified(Optional, file("memory.zswap.writeback", Number).reset_to(1, 256, ZSWAP_WRITEBACK)),
        unified(Optional, file("memory.oom.group", Number).reset_to(0, 243, OOM_POLICY)).role(Role::OomGroup),
        // Runtimes disagree on what a limit of zero means, so that is left to them.
        field(HardLimit, &["pids.limit"], &["pids_limit"], |spec| signed(spec.resources.pids().as_ref()?.limit()))
            .role(Role::PidsLimit)
            .v1(file("pids.max", Number).property(TASKS_PROPERTY, 227, MAX))
            .v2(file("pids.max", Number).property(TASKS_PROPERTY, 227, MAX)),
        field(Optional, &["blockIO.weight"], &["blkio_weight"], asked::io_weight)
            .v1(file("blkio.weight", Weights).property("BlockIOWeight", 213, 500))
            .v2(file("io.weight", Weights).property("IOWeight", 230, 100).sent(Sent::Never)),
        field(Optional, &["blockIO.weight", "blockIO.weightDevice"], &["blkio_weight"], asked::bfq_weights)
            .role(Role::BfqWeight)
            .v1(file("blkio.bfq.weight", Weights).property("BlockIOWeight", 250, 500))
            .v2(file("io.bfq.weight", Weights).property("IOWeight", 243, 100).sent(Sent::Never)),
        field(Optional, &["blockIO.throttleReadBpsDevice"], &[], |spec| spec.throttles("rbps", spec.io()?.throttle_read_bps_device()))
            .v1(file("blkio.throttle.read_bps_device", Throttles))
            .v2(file("io.max", Nested)),
        field(Optional, &["blockIO.throttleWriteBpsDevice"], &[], |spec| spec.throttles("wbps", spec.io()?.throttle_write_bps_device()))
            .v1(file("blkio.throttle.write_bps_device", Throttles))
            .v2(file("io.max", Nested)),
        field(Optional, &["blockIO.throttleReadIOPSDevice"], &[], |spec| spec.throttles("riops", spec.io()?.throttle_read_iops_device()))
            .v1(file("blkio.throttle.read_iops_device", Throttles))
            .v2(file("io.max", Nested)),
        field(Optional, &["blockIO.throttleWriteIOPSDevice"], &[], |spec| spec.throttles("wiops", spec.io()?.throttle_write_iops_device()))
            .v1(file("blkio.throttle.write_iops_device", Throttles))
            .v2(file("io.max", Nested)),
        field(Optional, &["hugepageLimits"], &[], asked::huge_pages)
            .v1(signed_file("hugetlb.*.limit_in_bytes", Bytes).twin("hugetlb.*.rsvd.limit_in_bytes"))
            .v2(file("hugetlb.*.max", Bytes).twin("hugetlb.*.rsvd.max")),
        field(Optional, &["network.classID"], &[], |spec| nonzero(spec.resources.network().as_ref()?.class_id()?.into()))
            .v1(file("net_cls.classid", Number)),
        field(Optional, &["rdma"], &[], asked::rdma)
            .v1(file("rdma.max", Nested))
            .v2(file("rdma.max", Nested)),
    ]
};

/// Each file of a cgroup version, with its resource.
pub fn files(version: CgroupVersion) -> impl Iterator<Item = (&'static File, &'static Resource)> {
    RESOURCES.iter().filter_map(move |resource| Some((resource.file(version)?, resource)))
}

/// Each property that a file is written from, with that file's format.
pub fn properties() -> impl Iterator<Item = (&'static str, Format)> {
    files(V1).chain(files(V2)).filter_map(|(file, _)| Some((file.property_name()?, file.format)))
}

/// The file whose presence shows which scheduler takes `blockIO.weight`: BFQ on v2, the other on v1.
pub fn io_scheduler_file(version: CgroupVersion) -> &'static str {
    let is_wanted = |(file, resource): &(&File, &Resource)| {
        file.format == Format::Weights && (resource.role == Role::BfqWeight) == (version == V2)
    };
    files(version).find(is_wanted).map_or("", |(file, _)| file.name)
}

const fn field(
    kind: Kind,
    names: &'static [&'static str],
    runc_state_keys: &'static [&'static str],
    read: Reader,
) -> Resource {
    let oci = Some(OciFields { names, read, runc_state_keys });
    Resource { oci, v1: None, v2: None, kind, role: Role::Independent }
}

const fn unified(kind: Kind, file: File) -> Resource {
    Resource { oci: None, v1: None, v2: Some(file), kind, role: Role::Independent }
}

impl Resource {
    const fn v1(self, file: File) -> Self {
        Self { v1: Some(file), ..self }
    }

    const fn v2(self, file: File) -> Self {
        Self { v2: Some(file), ..self }
    }

    const fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn file(&self, version: CgroupVersion) -> Option<&File> {
        match version {
            V1 => self.v1.as_ref(),
            V2 => self.v2.as_ref(),
        }
    }
}

const fn file(name: &'static str, format: Format) -> File {
    File { name, format, unlimited: "max", reload: Reload::Untouched, twin: None }
}

/// A v1 file that takes -1 for "no limit".
const fn signed_file(name: &'static str, format: Format) -> File {
    File { unlimited: "-1", ..file(name, format) }
}

impl File {
    const fn property(self, name: &'static str, since: u32, default: u64) -> Self {
        Self { reload: Reload::Property { name, since, default, sent: Sent::ByRunc }, ..self }
    }

    const fn sent(mut self, when: Sent) -> Self {
        if let Reload::Property { sent, .. } = &mut self.reload {
            *sent = when;
        }
        self
    }

    const fn twin(self, name: &'static str) -> Self {
        Self { twin: Some(name), ..self }
    }

    const fn reset_to(self, to: u64, since: u32, unless: &'static str) -> Self {
        Self { reload: Reload::Reset { to, since, unless }, ..self }
    }

    pub fn property_name(&self) -> Option<&'static str> {
        if let Reload::Property { name, .. } = self.reload { Some(name) } else { None }
    }

    pub fn is_named(&self, name: &str) -> bool {
        if self.name.contains('*') { self.wildcard(name).is_some() } else { self.name == name }
    }

    /// The part of `name` that the `*` stands for.
    pub fn wildcard<'a>(&self, name: &'a str) -> Option<&'a str> {
        let (before, after) = self.name.split_once('*')?;
        name.strip_prefix(before)?.strip_suffix(after).filter(|size| !size.contains(['.', '/']))
    }
}
