//! Whether the kubelet will start with its cgroup settings, and what they would cap.

use std::collections::BTreeSet;

use crate::Node;
use crate::kubelet::{Fields, Kubelet, Reservation, Stage};
use crate::named_cgroups::NamedCgroup;
use cgward_policy::finding::Status;
use cgward_policy::path::slice_directory;
use cgward_policy::{CgroupVersion, Driver, quantity};

use super::findings::*;
use super::kubelet_eviction;
use super::kubelet_files::SettingFindings;

const ENFORCE: &str = "enforceNodeAllocatable";
/// Whose reservation each is, in the order of `NodeAllocatable::reservations`.
const RESERVATIONS: [&str; 2] = ["system", "kube"];
/// The kernel's `PID_MAX_LIMIT`. It refuses a larger `pids.max`.
const MOST_PIDS: i64 = 1 << 22;
/// The sandbox and the runtime's own threads count against a pod's limit too.
const FEW_PIDS: i64 = 32;
/// Below this, even a slice that holds only Kubernetes' daemons is short of memory on a full node.
const LITTLE_MEMORY: u64 = 512 << 20;

pub fn check(node: &Node) -> CheckResult {
    let (kubelet, settings) = require_kubelet(node)?;
    let mut found = SettingFindings::new(settings);
    let fields = &settings.fields;
    enforcement(kubelet, fields, &mut found);
    amounts(node, fields, &mut found);
    kubelet_eviction::check(fields, &mut found);
    memory_settings(node, fields, &mut found);
    for cgroup in &node.named_cgroups {
        presence(node, cgroup, &mut found);
    }
    let reservations = settings.node_allocatable.iter().flat_map(|it| &it.reservations);
    for (whose, reservation) in RESERVATIONS.into_iter().zip(reservations) {
        capped_daemons(node, whose, reservation, &mut found);
    }
    match fields.number("podPidsLimit") {
        Some(1..FEW_PIDS) => found.add(
            Status::Warn,
            "podPidsLimit",
            "it counts threads, the runtime's too, so few pods can run",
            "raise it, or use -1 for no limit",
        ),
        Some(limit) if limit > MOST_PIDS => found.add(
            Status::Fail,
            "podPidsLimit",
            &format!("the kernel refuses more than {MOST_PIDS}, so no pod starts"),
            "use -1 for no limit",
        ),
        _ => {}
    }
    swap(node, kubelet, fields, &mut found);
    let is_gate_closed =
        settings.gate("NodeSwap", Stage::Beta).map_or(!kubelet.is_at_least(30), |is_open| !is_open);
    if is_gate_closed
        && !kubelet.is_at_least(34)
        && fields.map("memorySwap").values().any(|it| !it.is_empty())
    {
        found.refuse(
            "memorySwap",
            "the NodeSwap gate is closed",
            "add `NodeSwap: true` to featureGates",
        );
    }
    or_pass(found.all, "its reservations, cgroups, eviction and swap settings fit together")
}

fn enforcement(kubelet: &Kubelet, fields: &Fields, found: &mut SettingFindings<'_>) {
    let enforced = fields.list(ENFORCE).unwrap_or_else(|| vec!["pods"]);
    if fields.switch("cgroupsPerQOS") == Some(false) {
        match enforced.is_empty() {
            true => found.add(
                Status::Warn,
                "cgroupsPerQOS",
                "pods get no cgroup, so nothing limits a pod or the node as a whole",
                "remove the setting",
            ),
            false => found.refuse(
                "cgroupsPerQOS",
                &format!("{ENFORCE} needs it"),
                &format!("remove the setting, or set {ENFORCE}: []"),
            ),
        }
    }
    if fields.text("systemCgroups").is_some() && fields.text("cgroupRoot").is_none() {
        found.refuse("systemCgroups", "cgroupRoot is not set", "set cgroupRoot: /");
    }
    let mut seen = BTreeSet::new();
    for &item in &enforced {
        let plain =
            item.strip_suffix("-compressible").filter(|_| kubelet.is_at_least(32)).unwrap_or(item);
        let whose = plain.strip_suffix("-reserved").filter(|whose| RESERVATIONS.contains(whose));
        match whose.map(|whose| format!("{whose}ReservedCgroup")) {
            _ if !seen.insert(plain) && kubelet.is_at_least(32) => {
                found.refuse(ENFORCE, &format!("it names {plain} twice"), "keep one")
            }
            Some(key) if fields.text(&key).is_none() => {
                found.refuse(
                    ENFORCE,
                    &format!("{item} needs {key}"),
                    &format!("set {key}, or take {item} out"),
                );
            }
            None if item == "none" && enforced.len() > 1 => {
                found.refuse(ENFORCE, "none must stand alone", "take none out")
            }
            None if !["pods", "none"].contains(&item) => {
                found.refuse(
                    ENFORCE,
                    &format!("it does not know {item:?}"),
                    "choose among pods, system-reserved and kube-reserved",
                );
            }
            _ => {}
        }
    }
}

fn amounts(node: &Node, fields: &Fields, found: &mut SettingFindings<'_>) {
    let mut memory = 0u64;
    for key in RESERVATIONS.map(|whose| format!("{whose}Reserved")) {
        for (name, text) in fields.map(&key) {
            match (name, quantity::parse(text)) {
                ("memory", Some(amount)) => memory = memory.saturating_add(amount),
                ("cpu" | "ephemeral-storage" | "pid", Some(_)) => {}
                ("cpu" | "memory" | "ephemeral-storage" | "pid", None) => {
                    found.refuse(
                        &key,
                        &format!("{text:?} is no amount"),
                        "write it as a pod would, such as 500m or 1Gi",
                    );
                }
                _ => found.refuse(
                    &key,
                    &format!("it cannot reserve {name:?}"),
                    "choose among cpu, memory, ephemeral-storage and pid",
                ),
            }
        }
        if let Some(capacity) = node.kernel.memory.filter(|&capacity| memory > capacity) {
            let because =
                format!("more memory is reserved than the node's {}", quantity::bytes(capacity));
            return found.refuse(&key, &because, "reserve less");
        }
    }
}

fn memory_settings(node: &Node, fields: &Fields, found: &mut SettingFindings<'_>) {
    let factor = fields.value("memoryThrottlingFactor").and_then(|it| it.value.as_f64());
    if factor.is_some_and(|factor| factor <= 0.0 || factor > 1.0) {
        found.refuse("memoryThrottlingFactor", "that is no share", "make it above 0 and at most 1");
    }
    for (name, text) in fields.map("qosReserved") {
        let percent = text.strip_suffix('%').and_then(|number| number.parse::<u8>().ok());
        if name != "memory" || percent.is_none_or(|percent| percent > 100) {
            found.refuse(
                "qosReserved",
                "it takes only a percentage of memory",
                "write it as {memory: 50%}",
            );
        }
    }
    if fields.switch("singleProcessOOMKill") == Some(false)
        && node.cgroup_version() == Some(CgroupVersion::V1)
    {
        found.refuse(
            "singleProcessOOMKill",
            "cgroup v1 cannot kill a whole container",
            "remove the setting",
        );
    }
}

fn presence(
    node: &Node,
    NamedCgroup { key, path, exists, is_provided }: &NamedCgroup,
    found: &mut SettingFindings<'_>,
) {
    let is_systemd = node.kubepods_tree().driver == Driver::Systemd;
    let remedy = match (*key, is_systemd) {
        ("cgroupRoot", true) => "name it without `.slice`, and start that slice before the kubelet",
        (_, true) => "put the daemons in a slice with Slice= in their units, and name that slice",
        (_, false) => "make that cgroup before the kubelet starts",
    };
    // No unit is called that, whatever the files say.
    let is_garbled = is_systemd
        && [".service.slice", ".slice.slice", ".slice-"].iter().any(|it| path.contains(it));
    if *exists != Some(true) && (is_garbled || (*exists == Some(false) && !is_provided)) {
        found.refuse(key, &format!("it looks for {path}, which does not exist"), remedy);
    } else if !is_provided {
        found.add(
            Status::Warn,
            key,
            &format!("the kubelet exits unless {path} exists, and no unit here makes it"),
            remedy,
        );
    }
}

/// An enforced reservation becomes the limit of its cgroup, and so of all that runs there.
fn capped_daemons(
    node: &Node,
    whose: &str,
    reservation: &Reservation,
    found: &mut SettingFindings<'_>,
) {
    let key = format!("{whose}ReservedCgroup");
    let Some(cgroup) =
        node.named_cgroups.iter().find(|it| it.key == key && !reservation.is_compressible_only)
    else {
        return;
    };
    let slice =
        node.containerd_service.iter().flatten().next().map_or("system.slice", |it| &it.slice);
    let running_in = node.containerd.launch.process.as_ref().map(|process| process.cgroup.clone());
    let own = running_in.or_else(|| slice_directory(slice).ok()).unwrap_or_default();
    let holds_containerd = std::path::Path::new(&own).starts_with(&cgroup.path);
    let is_shared = cgroup.path == "/system.slice";
    let memory =
        reservation.memory.filter(|&limit| limit > 0 && (is_shared || limit < LITTLE_MEMORY));
    let memory = memory.map(|limit| format!("{} of memory", quantity::bytes(limit)));
    let pids = reservation
        .pids
        .filter(|&limit| limit > 0 && is_shared)
        .map(|limit| format!("{limit} threads"));
    let caps: Vec<String> = memory.into_iter().chain(pids).collect();
    if !caps.is_empty() && (holds_containerd || is_shared) {
        let inside = if holds_containerd {
            "containerd and every shim among them"
        } else {
            "sshd and the journal among them"
        };
        let trouble =
            format!("all that runs in {} shares {}, {inside}", cgroup.path, caps.join(" and "));
        let remedy = format!(
            "take {whose}-reserved out of {ENFORCE}, which keeps the reservation; or use {whose}-reserved-compressible"
        );
        found.add(Status::Warn, &key, &trouble, &remedy);
    }
}

fn swap(node: &Node, kubelet: &Kubelet, fields: &Fields, found: &mut SettingFindings<'_>) {
    // A distribution that starts the kubelet itself allows swap, in no file that we see.
    let fails = fields.switch("failSwapOn").unwrap_or(!node.layout.bundles_daemons());
    let remedy = "turn swap off, also in /etc/fstab; or set failSwapOn: false";
    match (node.kernel.has_swap, &node.kernel.swap_at_boot) {
        _ if !fails => {}
        (Some(true), _) if !kubelet.is_running() => {
            found.refuse("failSwapOn", "swap is on", remedy)
        }
        (Some(true), _) => found.add(
            Status::Warn,
            "failSwapOn",
            "swap is on, so the kubelet will not start again",
            remedy,
        ),
        (_, Some(line)) => {
            found.add(
                Status::Warn,
                "failSwapOn",
                &format!("{line} turns swap on at boot, and the kubelet then exits"),
                remedy,
            );
        }
        _ => {}
    }
    match fields.map("memorySwap").get("swapBehavior").copied().unwrap_or_default() {
        "LimitedSwap" if node.cgroup_version() == Some(CgroupVersion::V1) => {
            found.add(
                Status::Warn,
                "memorySwap",
                "it has no effect on cgroup v1",
                "boot cgroup v2, or remove it",
            );
        }
        "" | "LimitedSwap" => {}
        "NoSwap" if kubelet.is_at_least(30) => {}
        "UnlimitedSwap" if !kubelet.is_at_least(30) => {}
        other => found.refuse(
            "memorySwap",
            &format!("it does not know {other:?}"),
            "choose LimitedSwap, or remove it",
        ),
    }
}
