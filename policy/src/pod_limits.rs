//! The limits that the kubelet gives a pod's cgroup, from what a node knows without credentials.
//!
//! A pod has a limit only if each of its containers has it, init containers too, or if it has one at
//! the pod level. No one source shows all that, so a value counts as sure only where three agree: the
//! kubelet's allocation, the containers' specs, and the sum that the sandbox was created with.

use std::collections::BTreeMap;

use crate::bandwidth::{Bandwidth, DEFAULT_PERIOD, MIN_QUOTA};
use crate::expected::{Expectation, Expected};
use crate::level::QosClass;
use crate::quantity::millicores;
use crate::spec::Spec;
use crate::value::Value;

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    pub memory: Option<u64>,
    pub cpu: Option<Bandwidth>,
}

impl Amounts {
    /// From numbers as CRI and specs have them, where zero or less is no limit.
    pub fn new(memory: i64, quota: i64, period: u64) -> Self {
        let positive = |amount: i64| u64::try_from(amount).ok().filter(|&amount| amount > 0);
        let cpu = positive(quota).map(|quota| Bandwidth::new(quota, period));
        Self { memory: positive(memory), cpu }
    }

    /// `None` if the spec's resources cannot be read.
    pub fn in_spec(spec: &Spec) -> Option<Self> {
        let resources = spec.resources.typed().ok()?;
        let memory = resources.memory().unwrap_or_default().limit().unwrap_or(0);
        let cpu = resources.cpu().clone().unwrap_or_default();
        Some(Self::new(memory, cpu.quota().unwrap_or(0), cpu.period().unwrap_or(0)))
    }

    pub fn are_as_allocated(&self, allocation: &Allocation) -> bool {
        self.memory == allocation.memory && self.cpu.map(millicores) == allocation.millicores
    }
}

/// The limits that the kubelet has granted a container or a pod. They change as soon as a resize begins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocation {
    pub memory: Option<u64>,
    pub millicores: Option<u64>,
    /// The bytes of each size, such as `2MB`.
    pub huge_pages: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default)]
pub struct ContainerLimits {
    /// `None` for an ephemeral container and, before Kubernetes 1.36, for an init container that is
    /// no sidecar.
    pub allocation: Option<Allocation>,
    /// Of its latest run. `None` if it has not been created, or has been removed.
    pub spec: Option<Amounts>,
    pub is_running: bool,
}

#[derive(Clone, Debug, Default)]
pub struct PodLimits {
    /// The sum of the limits that existed when the sandbox was created, without the overhead.
    pub created: Amounts,
    pub overhead: Amounts,
    /// The limits in the pod's own `resources`. The kubelet records them wherever it can resize them.
    pub pod_level: Allocation,
    /// Every container that it has or had. Empty if the kubelet's allocation is unknown.
    pub containers: Vec<ContainerLimits>,
}

/// One container's limit on one resource. The outer `None` is as in [`ContainerLimits`].
struct Share {
    allocated: Option<Option<u64>>,
    in_spec: Option<Option<u64>>,
    is_running: bool,
}

impl PodLimits {
    pub fn expected(&self, class: QosClass) -> Expected {
        let (memory, cpu) = match (class, self.memory()) {
            (QosClass::BestEffort, _) => (Expectation::Unlimited, Expectation::Unlimited),
            (QosClass::Guaranteed, Expectation::Unknown) if self.created.memory.is_some() => {
                (Expectation::SomeLimit, self.cpu())
            }
            (_, memory) => (memory, self.cpu()),
        };
        Expected { cpu, memory, huge_pages: self.huge_pages(), ..Expected::default() }
    }

    /// The least that the pod has of each size.
    fn huge_pages(&self) -> BTreeMap<String, u64> {
        let allocations = || {
            self.containers.iter().filter_map(|it| Some((it.allocation.as_ref()?, it.is_running)))
        };
        let of_size = |size: &String| {
            let bytes = allocations()
                .filter_map(|(it, is_running)| Some((*it.huge_pages.get(size)?, is_running)));
            (size.clone(), least_total(bytes))
        };
        allocations().flat_map(|(it, _)| it.huge_pages.keys()).map(of_size).collect()
    }

    fn memory(&self) -> Expectation {
        let shares = self.shares(|allocation| allocation.memory, |spec| spec.memory);
        let overhead = self.overhead.memory.unwrap_or(0);
        if self.pod_level.memory.is_some() {
            return of_pod_level(&shares);
        }
        decide(&shares, self.created.memory, |total| Some(total.checked_add(overhead)?.into()))
    }

    fn cpu(&self) -> Expectation {
        let period = self.created.cpu.map_or(DEFAULT_PERIOD, |pair| pair.period);
        let quota = |pair: Option<Bandwidth>| pair.map(|pair| pair.over(period).quota);
        let allocated = |it: &Allocation| quota(it.millicores.map(|it| Bandwidth::new(it, 1000)));
        let shares = self.shares(allocated, |spec| quota(spec.cpu));
        if self.pod_level.millicores.is_some() {
            return of_pod_level(&shares);
        }
        decide(&shares, quota(self.created.cpu), |total| match quota(self.overhead.cpu) {
            // The kubelet raises a smaller quota to this one, so the real overhead is unknown.
            Some(MIN_QUOTA) => None,
            overhead => {
                let quota = total.checked_add(overhead.unwrap_or(0))?;
                Some(Value::Bandwidth(Bandwidth::new(quota, period)))
            }
        })
    }

    fn shares(
        &self,
        allocated: impl Fn(&Allocation) -> Option<u64>,
        in_spec: impl Fn(&Amounts) -> Option<u64>,
    ) -> Vec<Share> {
        let share = |container: &ContainerLimits| Share {
            allocated: container.allocation.as_ref().map(&allocated),
            in_spec: container.spec.as_ref().map(&in_spec),
            is_running: container.is_running,
        };
        self.containers.iter().map(share).collect()
    }
}

/// A pod-level limit can be resized with no trace in any container, so its value is never sure.
/// Each container inherits it, unless the kubelet does not apply it, as with exclusive CPUs.
fn of_pod_level(shares: &[Share]) -> Expectation {
    match !shares.is_empty() && shares.iter().all(|share| share.in_spec.flatten().is_some()) {
        true => Expectation::SomeLimit,
        false => Expectation::Unknown,
    }
}

/// `with_overhead` makes the pod's value of its containers' total.
fn decide(
    shares: &[Share],
    created: Option<u64>,
    with_overhead: impl Fn(u64) -> Option<Value>,
) -> Expectation {
    // A container inherits a pod-level limit, so one whose spec has none rules that out too.
    if shares.iter().any(|share| share.allocated == Some(None) && share.in_spec == Some(None)) {
        return Expectation::Unlimited;
    }
    let is_limited =
        |share: &Share| share.in_spec.flatten().is_some() && share.allocated != Some(None);
    if shares.is_empty() || !shares.iter().all(is_limited) {
        return Expectation::Unknown;
    }
    let is_being_resized =
        shares.iter().any(|it| it.allocated.is_some() && it.allocated != it.in_spec);
    // A resize could give the old total by chance, so the total must not rest on a guess of which
    // containers are init containers or sidecars.
    let total = least_total(shares.iter().filter_map(|it| Some((it.in_spec??, it.is_running))));
    let is_sure = !is_being_resized && total == greatest_total(shares) && created == Some(total);
    let sure = is_sure.then_some(total);
    sure.and_then(with_overhead).map_or(Expectation::SomeLimit, Expectation::Exactly)
}

/// A pod gets the most that its containers can need at once. That is at least the sum of those that
/// run now, and at least any other, which may be an init container that ran alone.
fn least_total(amounts: impl Iterator<Item = (u64, bool)>) -> u64 {
    let (mut together, mut largest) = (0, 0);
    for (amount, is_running) in amounts {
        largest = amount.max(largest);
        if is_running {
            together = amount.saturating_add(together);
        }
    }
    together.max(largest)
}

/// Those with an allocation may all run together. One without is an init container, and runs beside
/// the sidecars, which may be all of the others but one.
fn greatest_total(shares: &[Share]) -> u64 {
    let amounts = |has_allocation: bool| {
        let shares = shares.iter().filter(move |it| it.allocated.is_some() == has_allocation);
        shares.filter_map(|it| it.in_spec?)
    };
    let together = amounts(true).fold(0, u64::saturating_add);
    let sidecars = together - amounts(true).min().unwrap_or(0);
    amounts(false).map(|init| init.saturating_add(sidecars)).fold(together, u64::max)
}

#[cfg(test)]
mod tests {
    use super::Expectation::*;
    use super::*;

    fn amounts(memory: Option<u64>) -> Amounts {
        Amounts { memory, cpu: None }
    }

    fn app(allocated: Option<u64>, in_spec: Option<u64>) -> ContainerLimits {
        let allocation = Some(Allocation { memory: allocated, ..Allocation::default() });
        ContainerLimits { allocation, spec: Some(amounts(in_spec)), is_running: true }
    }

    fn stopped(container: ContainerLimits) -> ContainerLimits {
        ContainerLimits { is_running: false, ..container }
    }

    #[test]
    fn a_memory_limit_is_sure_only_where_every_source_agrees() {
        let limited = |amount| app(Some(amount), Some(amount));
        let init = |in_spec| ContainerLimits { allocation: None, ..stopped(app(None, in_spec)) };
        let exactly = |amount: u64| Exactly(amount.into());
        for (what, created, containers, expected) in [
            ("plain", 30, vec![limited(10), limited(20)], exactly(31)),
            ("a larger init container", 50, vec![limited(10), init(Some(50))], exactly(51)),
            ("an unlimited container", 10, vec![limited(10), app(None, None)], Unlimited),
            (
                "an unlimited init or ephemeral container",
                10,
                vec![limited(10), init(None)],
                Unknown,
            ),
            (
                "a removed init container",
                10,
                vec![limited(10), ContainerLimits::default()],
                Unknown,
            ),
            (
                "not yet created",
                20,
                vec![limited(10), ContainerLimits { spec: None, ..limited(10) }],
                Unknown,
            ),
            ("a pod-level limit, inherited", 40, vec![app(None, Some(40))], Unknown),
            ("a pod-level limit above the sum", 40, vec![limited(10)], SomeLimit),
            ("resized", 10, vec![limited(20)], SomeLimit),
            ("being resized", 10, vec![app(Some(20), Some(10))], SomeLimit),
            (
                "a smaller init container",
                30,
                vec![limited(10), limited(20), init(Some(5))],
                exactly(31),
            ),
            (
                "resized from 40, after an init container of 1.36",
                40,
                vec![stopped(limited(10)), limited(30)],
                SomeLimit,
            ),
            (
                "resized from 10, beside one that has crashed",
                30,
                vec![limited(30), stopped(limited(20))],
                SomeLimit,
            ),
            (
                "a sidecar resized from 10",
                30,
                vec![limited(25), init(Some(20)), limited(5)],
                SomeLimit,
            ),
            ("an old kubelet", 10, vec![], Unknown),
        ] {
            let pod = PodLimits {
                created: amounts(Some(created)),
                overhead: amounts(Some(1)),
                containers,
                ..PodLimits::default()
            };
            assert_eq!(pod.expected(QosClass::Burstable).memory, expected, "{what}");
        }
    }

    #[test]
    fn a_quota_is_summed_over_the_pods_period_unless_a_container_has_exclusive_cpus() {
        let pair = |quota| Some(Bandwidth::new(quota, 50_000));
        let container = |millicores, cpu| ContainerLimits {
            allocation: Some(Allocation { millicores: Some(millicores), ..Allocation::default() }),
            spec: Some(Amounts { memory: None, cpu }),
            is_running: true,
        };
        let cpu = |containers| {
            let created = Amounts { memory: None, cpu: pair(55_850) };
            PodLimits { created, containers, ..PodLimits::default() }
                .expected(QosClass::Guaranteed)
                .cpu
        };
        let expected = Exactly(Value::Bandwidth(Bandwidth::new(55_850, 50_000)));
        assert_eq!(cpu(vec![container(117, pair(5850)), container(1000, pair(50_000))]), expected);
        assert_eq!(cpu(vec![container(117, pair(5850)), container(1000, None)]), Unknown);
    }

    #[test]
    fn a_pod_level_limit_is_never_sure_even_if_it_began_as_the_sum() {
        let both = Amounts { memory: Some(30), cpu: Some(Bandwidth::new(10_000, 100_000)) };
        let allocation =
            Allocation { memory: Some(30), millicores: Some(100), ..Allocation::default() };
        let expected = |pod_level, allocation, spec| {
            let containers = vec![ContainerLimits {
                allocation: Some(allocation),
                spec: Some(spec),
                is_running: true,
            }];
            let pod = PodLimits { created: both, pod_level, containers, ..PodLimits::default() };
            let Expected { memory, cpu, .. } = pod.expected(QosClass::Burstable);
            (memory, cpu)
        };
        let memory = Allocation { memory: Some(90), ..Allocation::default() };
        let cpu = Allocation { millicores: Some(900), ..Allocation::default() };
        let quota = Exactly(Value::Bandwidth(both.cpu.unwrap()));
        assert_eq!(expected(memory.clone(), allocation.clone(), both), (SomeLimit, quota));
        assert_eq!(expected(cpu, allocation, both), (Exactly(30.into()), SomeLimit));
        assert_eq!(expected(memory.clone(), Allocation::default(), both), (SomeLimit, Unknown));
        assert_eq!(
            expected(memory, Allocation::default(), Amounts::default()),
            (Unknown, Unlimited)
        );
    }

    #[test]
    fn huge_pages_are_summed_only_over_the_containers_that_run() {
        let running = |bytes| {
            let huge_pages = [("2MB".to_owned(), bytes)].into();
            ContainerLimits {
                allocation: Some(Allocation { huge_pages, ..Allocation::default() }),
                ..app(None, None)
            }
        };
        for (containers, expected) in [
            (vec![running(4), running(2)], 6),
            (vec![stopped(running(4)), running(4)], 4),
            (vec![stopped(running(8)), running(4), running(2)], 8),
        ] {
            let pod = PodLimits { containers, ..PodLimits::default() };
            assert_eq!(pod.expected(QosClass::Burstable).huge_pages["2MB"], expected);
        }
    }
}
