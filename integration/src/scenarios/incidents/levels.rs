//! `cgward drift` and `cgward fix` on the cgroups above the containers.

use super::names;
use super::workload::{Site, Wish, Workload, brief, set_property};
use crate::prelude::*;
use crate::scenarios::limits::snapshot::{AllCgroups, predicted_changes};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("levels/changed-files", changed_files).on(&["v2"]).long_on(&[
        "v1",
        "cluster",
        "cluster-1.34",
    ]),
    Scenario::regression("levels/changed-units", changed_units).long_on(&["cluster"]),
    Scenario::regression("levels/prediction", prediction)
        .long_on(&["v2", "v1", "cluster", "forky"]),
    Scenario::single("levels/leftovers", leftovers).long_on(&["kubelet"]),
    Scenario::single("levels/cgroupfs-and-reserved", cgroupfs_and_reserved)
        .long_on(&["kubelet", "kubelet-1.37"]),
];

fn limited(name: &str) -> Wish<'_> {
    Wish { name, mebibytes: Some(64), millicores: Some(500), ..Wish::default() }
}

/// What `drift` finds above the containers.
fn found(t: &Trial) -> Result<Vec<String>> {
    let mut report = t.cgward("drift")?;
    let findings = report.json["findings"].as_array_mut().context("findings")?;
    findings.retain(|finding| finding["container_id"] == "");
    let fields = ["status", "id", "level", "cgroup", "resource", "asked", "kernel"];
    Ok(brief(&report, &["warn", "fail", "unknown"], &fields))
}

fn sorted<const N: usize>(mut lines: [String; N]) -> Vec<String> {
    lines.sort();
    lines.into()
}

/// What `drift` prints for half a CPU, and for no quota.
fn quotas(t: &Trial) -> (&'static str, &'static str) {
    if t.node.cgroup_v2 { ("50000 100000", "max 100000") } else { ("50000", "-1") }
}

fn changed_files(t: &Trial) -> Result<()> {
    let site = Site::of(t)?;
    let [lost, other] = site.start([limited("lost"), limited("other")])?;
    ensure_eq("on the fresh node", (found(t)?, t.cgward("drift")?.code), (vec![], 0))?;
    if site.cluster.is_none() {
        set_property(t, &lost.kubepods, &format!("{}=2G", names(t).memory_property))?;
    }
    site.hold_still()?;
    let (names, (half, none), of_node) = (names(t), quotas(t), lost.kubepods.memory()?);
    other.pod.write("pids.max", "2")?;
    let untouched = AllCgroups::take(t)?;
    lost.pod.write(names.memory, names.unlimited)?;
    lost.pod.write(names.cpu, names.unlimited)?;
    lost.kubepods.write(names.memory, &(300 * MIB).to_string())?;

    let (pod, memory, cpu) = (&lost.pod.path, names.memory, names.cpu);
    let stray = format!("warn limit-unasked pod {} pids.max - 2", other.pod.path);
    let expected = sorted([
        format!("fail limit-lost pod {pod} {memory} {} max", 64 * MIB),
        format!("fail limit-lost pod {pod} {cpu} {half} {none}"),
        format!("fail limit-lost node {} {memory} {of_node} {}", lost.kubepods.path, 300 * MIB),
        stray.clone(),
    ]);
    ensure_eq("the findings", found(t)?, expected)?;
    t.note(t.try_sh("cgward drift")?.stdout);
    ensure_eq("fix's exit code for one pod", t.cgward("fix --container default/lost")?.code, 0)?;
    ensure_eq(
        "the pod and the node",
        (lost.pod.memory()?, lost.kubepods.memory()?),
        (64 * MIB, 300 * MIB),
    )?;
    let metrics = t.try_sh("cgward agent --once --repair")?.stdout;
    let series = r#"cgward_drifted_cgroups{level="pod"} 1"#;
    ensure!(metrics.contains(series), "no {series} in:\n{metrics}");
    ensure_eq("after the repairs", found(t)?, vec![stray])?;
    untouched.ensure_unchanged(t, "after the repairs")
}

/// File and unit agree here, so only the kubelet's state and settings show what was asked.
fn changed_units(t: &Trial) -> Result<()> {
    let site = Site::of(t)?;
    let unlimited = Wish { name: "unlimited", ..Wish::default() };
    let [lifted, tightened, free] =
        site.start([limited("lifted"), limited("tightened"), unlimited])?;
    site.hold_still()?;
    let (of_node, pids) = (free.kubepods.memory()?, free.kubepods.read("pids.max")?);
    let best_effort = Cgroup::at(t, "/kubepods.slice/kubepods-besteffort.slice");
    set_property(t, &lifted.pod, "MemoryMax=infinity CPUQuota=")?;
    set_property(t, &tightened.pod, "MemoryMax=20M MemoryHigh=8M TasksMax=2")?;
    set_property(t, &free.pod, "MemoryMax=16M")?;
    set_property(t, &best_effort, "CPUQuota=1%")?;
    set_property(t, &free.kubepods, "MemoryMax=infinity TasksMax=27")?;

    let line = |status_and_id, level, cgroup: &Cgroup, rest: &str| {
        format!("{status_and_id} {level} {} {rest}", cgroup.path)
    };
    let unasked = |level, cgroup, rest| line("warn limit-unasked", level, cgroup, rest);
    let left_alone = [
        unasked("pod", &tightened.pod, "memory.high - 8388608"),
        unasked("pod", &tightened.pod, "pids.max - 2"),
        unasked("pod", &free.pod, "memory.max - 16777216"),
        unasked("qos", &best_effort, "cpu.max - 1000 100000"),
        line("fail limit-lost", "node", &free.kubepods, &format!("memory.max {of_node} max")),
        line("warn limit-lost", "node", &free.kubepods, &format!("pids.max {pids} 27")),
    ];
    let repairable = [
        line("fail limit-lost", "pod", &lifted.pod, "memory.max 67108864 max"),
        line("fail limit-lost", "pod", &lifted.pod, "cpu.max 50000 100000 max 100000"),
        line("fail limit-lost", "pod", &tightened.pod, "memory.max 67108864 20971520"),
    ];
    let mut expected = [&left_alone[..], &repairable].concat();
    expected.sort();
    ensure_eq("the findings", found(t)?, expected)?;
    t.cgward("fix --all")?;
    t.shake(&["kubepods-burstable.slice"])?;
    ensure_eq("after fix and the shake", found(t)?, sorted(left_alone))
}

fn prediction(t: &Trial) -> Result<()> {
    let site = Site::of(t)?;
    let [rounded, overridden] =
        site.start([Wish { millicores: Some(417), ..limited("rounded") }, limited("overridden")])?;
    site.hold_still()?;
    let slice = |app: &Workload| app.pod.path.rsplit('/').next().unwrap_or_default().to_owned();
    let drop_in = format!("[Slice]\n{}=1G\n", names(t).memory_property);
    t.write(&format!("/etc/systemd/system/{}.d/99-site.conf", slice(&overridden)), drop_in)?;
    // systemd may have rounded the pod's quota already, when a container's scope started. On v1 the
    // container's may have followed, and the pod's cannot then go below it.
    let quota = if t.node.cgroup_v2 { 41_700 } else { 51_700 };
    if !t.node.cgroup_v2 {
        set_property(t, &rounded.pod, "CPUQuota=52%")?;
    }
    rounded.pod.set_quota(quota)?;
    rounded.kubepods.write("pids.max", "5000")?;
    rounded.class.write(names(t).memory, &(900 * MIB).to_string())?;

    let (predicted, before) = (predicted_changes(&t.cgward("drift")?)?, AllCgroups::take(t)?);
    for cgroup in [&rounded.pod, &overridden.pod, &rounded.class, &rounded.kubepods] {
        ensure!(
            predicted.contains_key(&cgroup.path),
            "nothing is predicted of {}: {predicted:?}",
            cgroup.path
        );
    }
    t.shake(&[&slice(&rounded), &slice(&overridden)])?;
    t.note(format!(
        "{} changes in {} cgroups",
        predicted.values().flatten().count(),
        predicted.len()
    ));
    ensure_eq("what the shake changed", before.changes_below(t, &rounded.kubepods.path)?, predicted)
}

fn leftovers(t: &Trial) -> Result<()> {
    t.sh("pkill -STOP -x kubelet")?;
    ensure_eq("at first", found(t)?, vec![])?;
    let class = "/kubepods.slice/kubepods-besteffort.slice";
    let pod = t.sh(format!("cd /sys/fs/cgroup{class}; echo kubepods-besteffort-pod*"))?;
    let [old, young] =
        ["old", "young"].map(|uid| format!("{class}/kubepods-besteffort-pod{uid}.slice"));
    t.sh(format!(
        "cd /sys/fs/cgroup; mkdir .{old} .{young}
         echo -hugetlb >.{class}/{pod}/cgroup.subtree_control; echo -hugetlb >.{class}/cgroup.subtree_control
         touch -d '1 hour ago' .{old} .{class}/{pod}"
    ))?;
    let lacking = format!(
        "fail controller-disabled pod {class}/{pod} cgroup.controllers cpu cpuset memory hugetlb pids cpuset cpu io memory pids"
    );
    let found = found(t)?;
    ensure!(
        matches!(&found[..], [first, _] if first.starts_with(&lacking)),
        "no {lacking} in {found:?}"
    );
    ensure_eq("the leaked cgroup", &found[1], &format!("warn cgroup-leaked pod {old} cgroup - -"))?;

    // The finding claims this of the kubelet, which syncs each pod at least every 90 seconds.
    let sandbox = t.cri.crictl(&["pods", "--quiet", "--state", "ready"])?;
    t.sh("pkill -CONT -x kubelet")?;
    crate::trial::wait_for(std::time::Duration::from_secs(200), "the kubelet kills the pod", || {
        Ok(t.cri.crictl(&["pods", "--quiet", "--state", "ready"])? != sandbox)
    })
}

/// With no unit below `kubepods`, and a reserved cgroup whose unit has none of its limits.
fn cgroupfs_and_reserved(t: &Trial) -> Result<()> {
    t.sh(include_str!("../../../guest/tools/kubelet-on-cgroupfs.sh"))?;
    wait_until("the pod runs", || Ok(!t.cri.crictl(&["ps", "--quiet"])?.is_empty()))?;
    let id = t.cri.crictl(&["ps", "--quiet"])?;
    let pod = t.sh(format!("cd /sys/fs/cgroup; dirname custom/kubepods/burstable/*/{id}"))?;
    let (pod, reserved) = (Cgroup::at(t, &format!("/{pod}")), Cgroup::at(t, "/kube.slice"));
    let files: &[&str] =
        if t.node.name == "kubelet" { &["memory.max"] } else { &["memory.max", "memory.min"] };
    let finding =
        |file| format!("fail reload-changes reserved /kube.slice {file} {0} {0}", 200 * MIB);
    let mut expected: Vec<_> = files.iter().map(finding).collect();
    ensure_eq("as the kubelet left it", &found(t)?, &expected)?;
    let as_left = reserved.read_all(files)?;

    pod.write("memory.max", "max")?;
    expected.insert(0, format!("fail limit-lost pod {} memory.max {} max", pod.path, 64 * MIB));
    ensure_eq("with the pod's limit removed", found(t)?, expected)?;
    ensure!(t.sh("cgward tree")?.contains("default/limited-lab"), "the tree lacks the pod");
    t.cgward("fix --all")?;
    t.shake(&["kube.slice"])?;
    ensure_eq(
        "after fix and the shake",
        (pod.memory()?, reserved.read_all(files)?, found(t)?),
        (64 * MIB, as_left, vec![]),
    )
}
