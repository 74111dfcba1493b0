//! What the kubelet's settings make of `kubepods`, the QoS classes and the reserved cgroups.

use cgward_host::cgroup::counter;
use cgward_node::kubelet::{NodeAllocatable, Reservation, RunningKubelet, Stage};
use cgward_node::named_cgroups::reserved_path;
use cgward_policy::Driver;
use cgward_policy::expected::{Expectation, Expected};
use cgward_policy::finding::Subject;
use cgward_policy::level::Level;
use cgward_policy::value::Value;

use super::{Basis, LevelTarget};
use crate::Sources;

/// `kubepods` at this path, its QoS classes, and the reserved cgroups.
pub fn targets(
    sources: &Sources,
    kubepods: &str,
    kubelet: Option<&RunningKubelet>,
) -> Vec<LevelTarget<'static>> {
    let settings = kubelet.and_then(RunningKubelet::node_allocatable);
    let target = |path: String, level, expected| LevelTarget {
        path,
        level,
        subject: Subject::default(),
        basis: Basis::Settings(expected),
    };
    let common = Expected {
        cpu: Expectation::Unlimited,
        memory_high: memory_high(kubelet),
        ..Expected::default()
    };
    let of_node = Expected {
        memory: allocatable(settings, memory_capacity(sources), |it| it.memory).unwrap_or(
            if kubelet.is_some() { Expectation::SomeLimit } else { Expectation::Unknown },
        ),
        pids: allocatable(settings, pids_capacity(sources), |it| it.pids).unwrap_or_default(),
        ..common.clone()
    };
    let of_class = Expected {
        memory: unlimited_unless(settings.is_none_or(|settings| settings.reserves_for_qos)),
        pids: Expectation::Unlimited,
        ..common
    };
    let mut targets = vec![target(kubepods.to_owned(), Level::Node, of_node)];
    let classes =
        sources.children_of(kubepods).into_iter().filter(|path| Level::above(path) == Level::Qos);
    targets.extend(classes.map(|path| target(path, Level::Qos, of_class.clone())));
    let driver = Driver::from_systemd_cgroup(kubepods.ends_with(".slice"));
    for reservation in settings.iter().flat_map(|settings| &settings.reservations) {
        let path = reservation.enforced_in.as_ref().and_then(|name| reserved_path(name, driver));
        let path = path
            .filter(|path| sources.has_cgroup(path) && targets.iter().all(|it| it.path != *path));
        targets.extend(path.map(|path| target(path, Level::Reserved, of_reserved(reservation))));
    }
    targets
}

/// Above a container, only the kubelet's memory throttling could set `memory.high`.
pub fn memory_high(kubelet: Option<&RunningKubelet>) -> Expectation {
    let may_throttle = |kubelet: &RunningKubelet| {
        let gate = kubelet.settings.as_ref().and_then(|it| it.gate("MemoryQoS", Stage::Alpha));
        gate == Some(true) || kubelet.node_allocatable().is_none_or(|it| it.throttles_memory)
    };
    unlimited_unless(kubelet.is_some_and(may_throttle))
}

fn unlimited_unless(may_be_limited: bool) -> Expectation {
    if may_be_limited { Expectation::Unknown } else { Expectation::Unlimited }
}

fn allocatable(
    settings: Option<&NodeAllocatable>,
    capacity: Option<u64>,
    reserved: fn(&Reservation) -> Option<u64>,
) -> Option<Expectation> {
    let settings = settings?;
    let reservations = settings.reservations.iter().filter(|_| settings.is_enforced_on_pods);
    let left = reservations.filter_map(reserved).try_fold(capacity?, u64::checked_sub)?;
    Some(Expectation::Configured(left.into()))
}

fn of_reserved(reservation: &Reservation) -> Expected {
    let expect = |amount: Option<u64>, expectation: fn(Value) -> Expectation| {
        let amount = amount.filter(|&amount| amount > 0 && !reservation.is_compressible_only);
        amount.map_or(Expectation::Unknown, |amount| expectation(amount.into()))
    };
    Expected {
        memory: expect(reservation.memory, Expectation::Configured),
        // With the MemoryQoS gate, which is open from 1.37, the kubelet also protects that memory.
        memory_min: expect(reservation.memory, Expectation::Possibly),
        pids: expect(reservation.pids, Expectation::Configured),
        ..Expected::default()
    }
}

fn memory_capacity(sources: &Sources) -> Option<u64> {
    counter(&sources.kernel_file("/proc/meminfo")?, "MemTotal:")?.checked_mul(1024)
}

fn pids_capacity(sources: &Sources) -> Option<u64> {
    let read =
        |name| sources.kernel_file(format!("/proc/sys/kernel/{name}"))?.trim().parse::<u64>().ok();
    Some(read("pid_max")?.min(read("threads-max")?))
}
