//! Ancestors that do not pass on a controller that the container needs.

use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("delegation/bare-parents", bare_parents)
        .on(&["containerd-2"])
        .long_on(&["v2", "v2-252"])
        .with_plugin_on(PLUGIN_NODES_V2),
    Scenario::fault("delegation/disabled-controller", disabled_controller)
        .on(&["containerd-2"])
        .long_on(&["v2", "v2-252"])
        .with_plugin_on(PLUGIN_NODES_V2),
    Scenario::fault("delegation/busy-ancestor", busy_ancestor).long_on(&[
        "containerd-2",
        "v2",
        "v2-252",
    ]),
];

fn bare_parents(t: &Trial) -> Result<()> {
    t.sh("mkdir -p /sys/fs/cgroup/bare/qos/pod")?;
    t.set_wrapper(
        r#"#!/bin/sh
        case " $* " in *" create "*)
            cd /sys/fs/cgroup
            for level in . bare bare/qos bare/qos/pod; do
                echo "$level: $(cat $level/cgroup.subtree_control)"
            done >/run/at-create
            cd "$OLDPWD"
        esac
        exec runc "$@""#,
    )?;
    let pod =
        t.pod().driver(Driver::Cgroupfs).runtime(Runtime::Wrapper).parent("/bare/qos/pod").run()?;
    // runc enabled all that it could for the sandbox.
    for level in ["/bare/qos/pod", "/bare/qos", "/bare"] {
        Cgroup::at(t, level).write("cgroup.subtree_control", "-cpu -cpuset")?;
    }
    let app = pod.container().cpu(50_000, 100_000).resources(json!({"cpuset_cpus": "1"})).run()?;
    let recorded = t.read("/run/at-create")?;
    ensure_eq("the levels recorded", recorded.lines().count(), 4)?;
    for level in recorded.lines() {
        let has = |controller| level.split(' ').any(|enabled| enabled == controller);
        ensure_that(has("cpu") && has("cpuset"), format!("runc was run with only {level}"))
            .is_the_fault()?;
    }
    pod.shake()?;
    let cgroup = app.cgroup()?;
    ensure_eq("the quota after the shake", cgroup.cpu()?, (50_000, 100_000))?;
    ensure_eq("the CPUs after the shake", cgroup.read("cpuset.cpus.effective")?.as_str(), "1")
}

fn disabled_controller(t: &Trial) -> Result<()> {
    let ancestor = "kubepods-burstable.slice";
    t.write(
        &format!("/etc/systemd/system/{ancestor}.d/site.conf"),
        "[Slice]\nDisableControllers=cpu\n",
    )?;
    let mut pod = t.pod().prepare()?;
    // The sandbox asks for a CPU weight, so it may be the one that is refused.
    let outcome = pod.start().and_then(|()| pod.container().cpu(50_000, 100_000).run());
    if let Ok(app) = &outcome {
        pod.shake()?;
        t.note(format!("after the shake it has {:?}", app.cgroup()?.read_all(&["cpu.max"])?));
    }
    ensure_refused(outcome, "delegation", &[ancestor, "DisableControllers", "cpu"])
        .is_the_fault_if(ACCEPTED)?;
    ensure_removable(&pod)
}

fn busy_ancestor(t: &Trial) -> Result<()> {
    t.sh("mkdir -p /sys/fs/cgroup/busy/pod
        sleep 1000 >/dev/null 2>&1 &
        echo $! >/sys/fs/cgroup/busy/cgroup.procs")?;
    let mut pod = t.pod().driver(Driver::Cgroupfs).parent("/busy/pod").prepare()?;
    let outcome = pod.start().and_then(|()| pod.container().memory(32 * MIB).run());
    ensure_refused(outcome, "delegation", &["/busy", "process"])
        .is_the_fault_if("cannot enter cgroupv2")?;
    ensure_removable(&pod)
}

fn ensure_removable(pod: &Pod) -> Result<()> {
    if !pod.id.is_empty() {
        pod.remove()?;
    }
    pod.trial.ensure_nothing_left()
}
