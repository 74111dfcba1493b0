//! The feature gates that concern resources, on which the kubelet exits.

use cgward_policy::finding::{Finding, Status};

use super::findings::*;
use crate::kubelet::{Kubelet, Settings};
use crate::spelling::meant;
use crate::{Sourced, Version};

const NEVER: u32 = u32::MAX;
/// The minor version from which they cannot be closed, one that is known not to have them any more,
/// and their names. As of Kubernetes 1.37.
const GATES: [(u32, u32, &str); 19] = [
    (14, 17, "HugePages"),
    (20, 24, "SupportNodePidsLimit SupportPodPidsLimit"),
    (22, 25, "HugePageStorageMediumSize RuntimeClass"),
    (24, 26, "PodOverhead"),
    (NEVER, 26, "DynamicKubeletConfig"),
    (25, 27, "EphemeralContainers LocalStorageCapacityIsolation"),
    (26, 28, "DevicePlugins DisableAcceleratorUsageMetrics"),
    (27, 29, "DownwardAPIHugePages TopologyManager"),
    (28, 30, "KubeletPodResources KubeletPodResourcesGetAllocatable"),
    (26, 33, "CPUManager"),
    (32, 35, "SizeMemoryBackedVolumes"),
    (32, 37, "MemoryManager"),
    (33, 37, "SidecarContainers"),
    (NEVER, 37, "InPlacePodVerticalScalingAllocatedStatus"),
    (33, NEVER, "CPUManagerPolicyOptions"),
    (34, NEVER, "KubeletCgroupDriverFromCRI NodeSwap"),
    (35, NEVER, "DynamicResourceAllocation InPlacePodVerticalScaling"),
    (
        37,
        NEVER,
        "DisableCPUQuotaWithExclusiveCPUs InPlacePodVerticalScalingInitContainers KubeletPSI \
         KubeletPodResourcesDynamicResources KubeletPodResourcesGet TopologyManagerPolicyOptions",
    ),
    (
        NEVER,
        NEVER,
        "CPUManagerPolicyAlphaOptions CPUManagerPolicyBetaOptions CustomCPUCFSQuotaPeriod \
         GracefulNodeShutdown InPlacePodLevelResourcesVerticalScaling MemoryQoS PodLevelResources \
         QOSReserved TopologyManagerPolicyAlphaOptions TopologyManagerPolicyBetaOptions",
    ),
];

fn all() -> impl Iterator<Item = (u32, u32, &'static str)> {
    GATES.into_iter().flat_map(|(locked, gone, names)| {
        names.split_whitespace().map(move |it| (locked, gone, it))
    })
}

pub fn refused(kubelet: &Kubelet, settings: &Settings) -> Vec<Finding> {
    let of_gate = |(name, Sourced { value, source }): (&String, &Sourced<bool>)| {
        let known = meant(name, all().map(|(.., name)| name))?;
        let (locked, gone, _) = all().find(|(.., name)| *name == known)?;
        let applies = |minor: u32| {
            minor != NEVER && kubelet.version.is_none_or(|it| it >= Version(1, minor, 0))
        };
        let (trouble, remedy) = if known != name {
            (
                "the kubelet exits, because it has no such gate".to_owned(),
                format!("spell it {known}"),
            )
        } else if applies(gone) {
            (
                format!("a kubelet from 1.{gone} exits, because it no longer has that gate"),
                "remove the gate".to_owned(),
            )
        } else if applies(locked) && !value {
            (
                format!("a kubelet from 1.{locked} exits, because that gate cannot be closed"),
                "remove the gate".to_owned(),
            )
        } else {
            return None;
        };
        let status =
            if kubelet.version.is_some() || known != name { Status::Fail } else { Status::Warn };
        let message = format!("the feature gate {name} is {value} ({source}): {trouble}");
        Some(finding(status, message).at(source.origin()).with_remedy(remedy))
    };
    settings.fields.gates.iter().filter_map(of_gate).collect()
}
