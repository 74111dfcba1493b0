//! The limits that the kubelet gives a pod's cgroup, from what a node knows without credentials.
//!
//! A pod has a limit only if each of its containers has it, init containers too, or if it has one at
//! the pod level. No one source shows all that, so a value counts as sure only where three agree: the
//! kubelet's allocation, the containers' specs, and the sum that the sandbox was created with.

use std::collections::BTreeMap;

use crate::bandwidth::{Bandwidth, DEFAULT_PERIOD, MIN_QUOTA};
use crate::expected::{Expectation, Expected};
use crate::level::QosClass;
use crate::value::Value;

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    pub memory: Option<u64>,
    pub cpu: Option<Bandwidth>,
}

/// The limits that the kubelet has granted a container. They change as soon as a resize begins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocation {
    pub memory: Option<u64>,
    pub millicores: Option<u64>,
    /// The bytes of each size, such as `2MB`.
    pub huge_pages: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default)]
pub struct ContainerLimits {
    /// `None` for an init container that is no sidecar, and for an ephemeral one.
    pub allocation: Option<Allocation>,
    /// Of its latest run. `None` if it has not been created, or has been removed.
    pub spec: Option<Amounts>,
}

#[derive(Clone, Debug, Default)]
pub struct PodLimits {
    /// The sum of the limits that existed when the sandbox was created, without the overhead.
    pub created: Amounts,
    pub overhead: Amounts,
    /// Every container that it has or had. Empty if the kubelet's allocation is unknown.
    pub containers: Vec<ContainerLimits>,
}

/// One container's limit on one resource. The outer `None` is as in [`ContainerLimits`].
struct Share {
    allocated: Option<Option<u64>>,
    in_spec: Option<Option<u64>>,
}

impl PodLimits {
    pub fn expected(&self, class: QosClass) -> Expected {
        let mut huge_pages = BTreeMap::<String, u64>::new();
        let allocations = self.containers.iter().filter_map(|it| it.allocation.as_ref());
        for (size, bytes) in allocations.flat_map(|allocation| &allocation.huge_pages) {
            let total = huge_pages.entry(size.clone()).or_default();
            *total = total.saturating_add(*bytes);
        }
        let (memory, cpu) = match (class, self.memory()) {
            (QosClass::BestEffort, _) => (Expectation::Unlimited, Expectation::Unlimited),
            (QosClass::Guaranteed, Expectation::Unknown) if self.created.memory.is_some() => {
                (Expectation::SomeLimit, self.cpu())
            }
            (_, memory) => (memory, self.cpu()),
        };
        Expected { cpu, memory, huge_pages, ..Expected::default() }
    }

    fn memory(&self) -> Expectation {
        let shares = self.shares(|allocation| allocation.memory, |spec| spec.memory);
        let overhead = self.overhead.memory.unwrap_or(0);
        decide(&shares, self.created.memory, |total| Some(total.checked_add(overhead)?.into()))
    }

    fn cpu(&self) -> Expectation {
        let period = self.created.cpu.map_or(DEFAULT_PERIOD, |pair| pair.period);
        let quota = |pair: Option<Bandwidth>| pair.map(|pair| pair.over(period).quota);
        let allocated = |it: &Allocation| quota(it.millicores.map(|it| Bandwidth::new(it, 1000)));
        let shares = self.shares(allocated, |spec| quota(spec.cpu));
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
        };
        self.containers.iter().map(share).collect()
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
    let (running, init): (Vec<&Share>, Vec<&Share>) =
        shares.iter().partition(|it| it.allocated.is_some());
    let is_being_resized = running.iter().any(|share| share.allocated != share.in_spec);
    let together = running.iter().filter_map(|it| it.in_spec?).fold(0, u64::saturating_add);
    let total = init.iter().filter_map(|it| it.in_spec?).fold(together, u64::max);
    let sure = Some(total).filter(|_| !is_being_resized && created == Some(total));
    sure.and_then(with_overhead).map_or(Expectation::SomeLimit, Expectation::Exactly)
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
        ContainerLimits { allocation, spec: Some(amounts(in_spec)) }
    }

    #[test]
    fn a_memory_limit_is_sure_only_where_every_source_agrees() {
        let limited = |amount| app(Some(amount), Some(amount));
        let init = |in_spec| ContainerLimits { allocation: None, spec: Some(amounts(in_spec)) };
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
            ("an old kubelet", 10, vec![], Unknown),
        ] {
            let pod = PodLimits {
                created: amounts(Some(created)),
                overhead: amounts(Some(1)),
                containers,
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
        };
        let cpu = |containers| {
            let (created, overhead) =
                (Amounts { memory: None, cpu: pair(55_850) }, Amounts::default());
            PodLimits { created, overhead, containers }.expected(QosClass::Guaranteed).cpu
        };
        let expected = Exactly(Value::Bandwidth(Bandwidth::new(55_850, 50_000)));
        assert_eq!(cpu(vec![container(117, pair(5850)), container(1000, pair(50_000))]), expected);
        assert_eq!(cpu(vec![container(117, pair(5850)), container(1000, None)]), Unknown);
    }
}
