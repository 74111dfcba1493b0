//! Converts fields of `linux.resources` to file values, where the table needs more than a line.

use std::collections::BTreeMap;

use oci_spec::runtime::{LinuxBlockIo, LinuxCpu, LinuxMemory, LinuxResources, LinuxThrottleDevice};

use crate::CgroupVersion::{self, V1, V2};
use crate::bandwidth::Bandwidth;
use crate::cpu_list::CpuList;
use crate::value::{DEFAULT_ENTRY, MAX, Value};

pub struct Asked<'a> {
    pub resources: &'a LinuxResources,
    pub version: CgroupVersion,
    /// Whether `blockIO.weight` goes to the BFQ scheduler's file.
    pub bfq: bool,
}

pub type Reader = fn(&Asked<'_>) -> Option<Value>;

impl Asked<'_> {
    pub(crate) fn cpu(&self) -> Option<&LinuxCpu> {
        self.resources.cpu().as_ref()
    }

    pub(crate) fn memory(&self) -> Option<&LinuxMemory> {
        self.resources.memory().as_ref()
    }

    pub(crate) fn io(&self) -> Option<&LinuxBlockIo> {
        self.resources.block_io().as_ref()
    }

    /// `kind` names the limit within v2's one file, such as `rbps`.
    pub(crate) fn throttles(
        &self,
        kind: &str,
        list: &Option<Vec<LinuxThrottleDevice>>,
    ) -> Option<Value> {
        entries(list.iter().flatten().map(|throttle| {
            let device = format!("{}:{}", throttle.major(), throttle.minor());
            let key = if self.version == V1 { device } else { format!("{device} {kind}") };
            (key, if throttle.rate() == 0 { MAX } else { throttle.rate() })
        }))
    }
}

/// Zero is unset, and below zero is unlimited.
fn amount(number: i64) -> Option<u64> {
    (number != 0).then(|| u64::try_from(number).unwrap_or(MAX))
}

pub(crate) fn signed(number: i64) -> Option<Value> {
    amount(number).map(Value::Number)
}

pub(crate) fn nonzero(number: u64) -> Option<Value> {
    (number != 0).then_some(Value::Number(number))
}

pub(crate) fn cpu_list(text: &Option<String>) -> Option<Value> {
    CpuList::parse(text.as_deref()?).filter(|list| !list.is_empty()).map(Value::Cpus)
}

fn entries(entries: impl Iterator<Item = (String, u64)>) -> Option<Value> {
    Some(entries.collect::<BTreeMap<_, _>>())
        .filter(|entries| !entries.is_empty())
        .map(Value::Entries)
}

pub(crate) fn bandwidth(asked: &Asked<'_>) -> Option<Value> {
    let cpu = asked.cpu()?;
    let (quota, period) = (cpu.quota().and_then(amount), cpu.period().unwrap_or(0));
    (quota.is_some() || period != 0)
        .then(|| Value::Bandwidth(Bandwidth::new(quota.unwrap_or(MAX), period)))
}

pub(crate) fn raw_shares(resources: &LinuxResources) -> Option<u64> {
    resources
        .cpu()
        .as_ref()?
        .shares()
        .filter(|&shares| shares != 0)
        .map(|shares| shares.clamp(2, 262_144))
}

/// On v2, the linear weight of runc before 1.3.2 and of the kubelet.
pub(crate) fn cpu_weight(asked: &Asked<'_>) -> Option<Value> {
    let shares = raw_shares(asked.resources)?;
    Some(Value::Number(if asked.version == V1 {
        shares
    } else {
        1 + (shares - 2) * 9999 / 262_142
    }))
}

/// The weight of later runtimes: the parabola in log space through (2, 1), (1024, 100) and
/// (262144, 10000).
pub(crate) fn curved_weight(shares: u64) -> u64 {
    let log = (shares as f64).log2();
    (10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0).ceil() as u64).clamp(1, 10_000)
}

/// The spec counts memory and swap together, as v1 does; v2 counts swap alone.
pub(crate) fn swap(asked: &Asked<'_>) -> Option<Value> {
    let memory = asked.memory()?;
    let swap = match (memory.swap().and_then(amount), memory.limit().and_then(amount)) {
        (Some(MAX), _) | (None, Some(MAX)) => MAX,
        (Some(total), Some(limit)) if asked.version == V2 => total.checked_sub(limit)?,
        (Some(total), _) if asked.version == V1 => total,
        _ => return None,
    };
    Some(Value::Number(swap))
}

fn default_weight(io: &LinuxBlockIo) -> Option<(String, u64)> {
    io.weight()
        .filter(|&weight| weight != 0)
        .map(|weight| (DEFAULT_ENTRY.to_owned(), weight.into()))
}

pub(crate) fn io_weight(asked: &Asked<'_>) -> Option<Value> {
    let (key, weight) = default_weight(asked.io().filter(|_| !asked.bfq)?)?;
    let weight =
        if asked.version == V1 { weight } else { 1 + weight.checked_sub(10)? * 9999 / 990 };
    entries([(key, weight)].into_iter())
}

pub(crate) fn bfq_weights(asked: &Asked<'_>) -> Option<Value> {
    let io = asked.io().filter(|_| asked.bfq)?;
    // On v1, the weights of single devices are in another file, which systemd leaves alone.
    let devices =
        io.weight_device().iter().flatten().filter(|_| asked.version == V2).filter_map(|device| {
            let weight = device.weight().filter(|&weight| weight != 0)?;
            Some((format!("{}:{}", device.major(), device.minor()), weight.into()))
        });
    entries(default_weight(io).into_iter().chain(devices))
}

/// An entry for each page size, each of which is a file of its own. The last of a size wins.
pub(crate) fn huge_pages(asked: &Asked<'_>) -> Option<Value> {
    let limits = asked.resources.hugepage_limits().iter().flatten();
    entries(
        limits
            .map(|limit| (limit.page_size().clone(), u64::try_from(limit.limit()).unwrap_or(MAX))),
    )
}

pub(crate) fn rdma(asked: &Asked<'_>) -> Option<Value> {
    entries(asked.resources.rdma().iter().flatten().flat_map(|(device, limits)| {
        let kinds = [("hca_handle", limits.hca_handles()), ("hca_object", limits.hca_objects())];
        kinds
            .into_iter()
            .filter_map(move |(kind, amount)| Some((format!("{device} {kind}"), amount?.into())))
    }))
}
