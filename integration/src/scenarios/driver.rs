//! The kubelet and the handler disagree on the cgroup driver.

use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("driver/slice-parent", slice_parent)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1"]),
    Scenario::fault("driver/plain-parent", plain_parent).long_on(&["containerd-2", "v2", "v1"]),
    Scenario::fault("driver/refuse", refuse)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1"])
        .with_plugin_on(PLUGIN_NODES),
    Scenario::regression("driver/audit", audit).long_on(&["containerd-2", "v2", "v1"]),
];

fn slice_under_cgroupfs(t: &Trial) -> PodBuilder<'_> {
    t.pod().drivers(Driver::Systemd, Driver::Cgroupfs)
}

fn path_under_systemd(t: &Trial) -> PodBuilder<'_> {
    t.pod().drivers(Driver::Cgroupfs, Driver::Systemd)
}

fn slice_parent(t: &Trial) -> Result<()> {
    let pod = slice_under_cgroupfs(t).memory(64 * MIB).run()?;
    let hog = pod.container().sh("exec dd if=/dev/zero of=/dev/null bs=100M count=1").run()?;
    ensure_eq("the exit code of 100 MiB in a 64 MiB pod", hog.wait()?.code, 137).is_the_fault()?;

    let app = pod.container().run()?;
    let scope = format!("{}/{}", pod.parent, app.scope());
    ensure_eq("the cgroup", &app.cgroup()?.path, &scope)?;
    ensure_eq("the unit's cgroup", app.unit_property("ControlGroup")?, scope)?;
    app.update(json!({"cpu_quota": 50_000, "cpu_period": 100_000}))?;
    ensure_eq("the unit's quota", app.unit_property("CPUQuotaPerSecUSec")?.as_str(), "500ms")?;
    app.ensure_event("driver", "repaired")?;
    pod.remove()?;
    t.ensure_nothing_left()
}

fn plain_parent(t: &Trial) -> Result<()> {
    let pod = path_under_systemd(t).run().is_the_fault_if("slice:prefix:name")?;
    let app = pod.container().memory(32 * MIB).run()?;
    let cgroup = app.cgroup()?;
    ensure_eq("the cgroup", &cgroup.path, &format!("{}/{}", pod.parent, app.id))?;
    ensure_eq("the limit", cgroup.memory()?, 32 * MIB)?;
    app.ensure_event("driver", "repaired")?;
    pod.remove()?;
    t.ensure_nothing_left()
}

fn refuse(t: &Trial) -> Result<()> {
    t.configure("[rules]\ndriver = \"refuse\"\n")?;
    let mut mismatches = vec![
        (slice_under_cgroupfs(t), "SystemdCgroup = false"),
        (path_under_systemd(t), "SystemdCgroup = true"),
    ];
    if t.has_plugin {
        // runc fails the second before containerd consults a plugin.
        mismatches.pop();
    }
    for (pod, setting) in mismatches {
        let mut pod = pod.prepare()?;
        let mut outcome = pod.start();
        if t.has_plugin {
            // The plugin lets the sandbox go, and refuses its containers.
            outcome = pod.container().create().map(drop);
            pod.remove()?;
        }
        ensure_refused(outcome, "driver", &[pod.slice().unwrap_or(&pod.parent), setting])
            .is_the_fault_if(ACCEPTED)?;
        pod.ensure_event("driver", "refused")?;
    }
    t.ensure_nothing_left()
}

/// Passing on both shims is what shows that they behave alike.
fn audit(t: &Trial) -> Result<()> {
    t.configure("mode = \"audit\"\n")?;
    let escaping = slice_under_cgroupfs(t).run()?;
    let path = escaping.container().run()?.cgroup()?.path;
    ensure!(path.starts_with("/system.slice/"), "it runs in {path}");
    escaping.remove()?;

    let mut failing = path_under_systemd(t).prepare()?;
    let error = failing.start().err().context("a path ran under the systemd driver")?;
    ensure!(error.to_string().contains("slice:prefix:name"), "not runc's own error: {error}");

    if !t.is_stock() {
        escaping.ensure_event("driver", "would-repair")?;
        failing.ensure_event("driver", "would-repair")?;
    }
    t.ensure_nothing_left()
}
