//! Pods with nothing wrong with them.

use crate::cache::Recipe;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("ordinary/lifecycle", each_driver)
        .on(&["v2", "v1", "containerd-2"])
        .long_on(&["v2-252", "containerd-2.0", "containerd-2.4", "v2-247", "forky"]),
    Scenario::regression("ordinary/other-runtimes", other_runtimes).long_on(&["v2", "v1"]),
    Scenario::regression("ordinary/youki", youki).needs(&[YOUKI]).long_on(&["v2"]),
    Scenario::regression("ordinary/no-findings", no_findings).on(&["containerd-2"]).long_on(&[
        "v2",
        "v1",
        "v2-252",
        "containerd-2.4",
        "v2-247",
        "forky",
    ]),
];

const YOUKI: Recipe = Recipe::new("youki", &["recipes/youki.sh"]).of("0.7.0");
const DRIVERS: [Driver; 2] = [Driver::Systemd, Driver::Cgroupfs];

fn each_driver(t: &Trial) -> Result<()> {
    in_parallel(2, DRIVERS, |driver| {
        lifecycle(t.pod().driver(driver)).with_context(|| format!("with {driver}"))
    })?;
    t.ensure_nothing_left()
}

fn other_runtimes(t: &Trial) -> Result<()> {
    for runtime in [Runtime::Runc14, Runtime::Crun] {
        in_parallel(2, DRIVERS, |driver| {
            let pod = t.pod().driver(driver).runtime(runtime);
            lifecycle(pod).with_context(|| format!("with {driver} and {runtime}"))
        })?;
    }
    t.ensure_nothing_left()
}

fn youki(t: &Trial) -> Result<()> {
    t.set_wrapper("#!/bin/sh\nexec /lab/youki/youki \"$@\"\n")?;
    for driver in DRIVERS {
        let pod = t.pod().driver(driver).runtime(Runtime::Wrapper);
        lifecycle(pod).with_context(|| format!("with {driver}"))?;
    }
    t.ensure_nothing_left()
}

/// Takes a pod through all that a kubelet does with one.
pub fn lifecycle(pod: PodBuilder) -> Result<()> {
    let pod = pod.memory(256 * MIB).cpu(150_000, 100_000).run()?;
    let t = pod.trial;
    let shim = t.sh(format!("readlink /proc/{}/exe", pod.shim_pid()?))?;
    ensure!(shim.contains("cgward") != t.is_stock(), "{pod:?} runs under {shim}");
    let script = "trap 'exit 7' TERM; echo to-stdout; echo to-stderr >&2; sleep 1000 & wait";
    let app = pod.container().memory(64 * MIB).cpu(90_000, 100_000).sh(script).run()?;
    app.wait_for_log("to-stdout")?;
    app.wait_for_log("to-stderr")?;

    let cgroup = app.cgroup()?;
    ensure!(cgroup.is_inside(&pod.parent), "it runs in {}", cgroup.path);
    ensure_eq("the limits", (cgroup.memory()?, cgroup.cpu()?), (64 * MIB, (90_000, 100_000)))?;

    ensure_eq("an exec's output", app.exec("echo $((6 * 7))")?.as_str(), "42")?;
    let failed = t
        .cri
        .connect()?
        .call(async |cri| cri.exec_sync(&app.id, &["sh", "-c", "exit 5"], 0).await)?;
    ensure_eq("an exec's exit code", failed.exit_code, 5)?;
    // crictl wants a terminal of its own, whose input must stay open.
    let terminal = t.sh(format!(
        "mkfifo /tmp/{0}; script -qec 'crictl exec -it {0} tty' /dev/null <>/tmp/{0}",
        app.id
    ))?;
    ensure!(terminal.contains("/dev/pts/"), "an exec with a terminal printed {terminal:?}");

    let stats = t.cri.crictl_json(&["stats", "--output", "json", "--id", &app.id])?;
    for metric in ["/stats/0/cpu/usageCoreNanoSeconds/value", "/stats/0/memory/usageBytes/value"] {
        let value = stats.pointer(metric).and_then(Value::as_str);
        ensure!(value.is_some_and(|value| value != "0"), "{metric} is empty in {stats}");
    }

    app.update(
        json!({"memory_limit_in_bytes": 48 * MIB, "cpu_quota": 80_000, "cpu_period": 100_000}),
    )?;
    ensure_eq("the new limits", (cgroup.memory()?, cgroup.cpu()?), (48 * MIB, (80_000, 100_000)))?;

    app.stop(60)?;
    ensure_eq("the exit code after SIGTERM", app.wait()?.code, 7)?;
    ensure_eq("a short job's exit code", pod.container().sh("exit 3").run()?.wait()?.code, 3)?;
    pod.remove()
}

fn no_findings(t: &Trial) -> Result<()> {
    type Case = fn(&Trial) -> Result<()>;
    let cases: [(_, Case); 3] = [
        ("in a pod", without_limits),
        ("in a sub-cgroup", in_a_sub_cgroup),
        ("ctr", without_a_pod),
    ];
    in_parallel(2, cases, |(name, case)| case(t).context(name))?;
    let mut findings = t.cgward("events")?.findings().to_vec();
    // The one privileged container would strip those of the node's cgroup2 options that
    // containerd does not pass on.
    let is_mount_repair = |it: &Value| it["id"] == "mount-options" && it["action"] == "repaired";
    findings.iter().position(is_mount_repair).map(|index| findings.remove(index));
    // On v1, systemd really does take each sandbox out of its `devices` cgroup.
    findings.retain(|it| {
        let is_moved_back = it["message"].as_str().is_some_and(|it| it.ends_with("move it back"));
        t.node.cgroup_v2 || !(is_moved_back && it["subject"]["container"] == "sandbox")
    });
    ensure_eq("the findings", findings, Vec::new())?;
    t.ensure_nothing_left()
}

fn without_limits(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    for resources in [json!({}), json!({"cpu_period": 5000})] {
        let app = pod.container().resources(resources).run()?;
        ensure_eq("the quota", app.cgroup()?.cpu()?.0, -1)?;
    }
    pod.remove()
}

/// As systemd or Docker does when it runs in a container.
fn in_a_sub_cgroup(t: &Trial) -> Result<()> {
    let privileged = json!({"linux": {"security_context": {"privileged": true}}});
    let pod = t.pod().with(privileged.clone()).run()?;
    let own = if t.node.cgroup_v2 { "$(cut -d: -f3 /proc/self/cgroup)" } else { "/memory" };
    let script = format!(
        "cd /sys/fs/cgroup{own} && mkdir inner && echo $$ >inner/cgroup.procs && echo moved; exec sleep 1000"
    );
    let app = pod.container().with(privileged).sh(&script).run()?;
    app.wait_for_log("moved")?;
    let inner = app.cgroup()?.path;
    let outer = Cgroup::at(t, inner.strip_suffix("/inner").context("it did not move")?);
    app.update(json!({"cpu_quota": 50_000, "cpu_period": 100_000}))?;
    ensure_eq("the new limit", outer.cpu()?, (50_000, 100_000))?;
    pod.remove()
}

fn without_a_pod(t: &Trial) -> Result<()> {
    let runtime = match t.shim {
        Shim::Stock => "io.containerd.runc.v2",
        Shim::Cgward => "io.containerd.cgward.v2",
    };
    for (name, path) in [("default-path", ""), ("empty-path", "--cgroup ''")] {
        let run = format!("ctr -n k8s.io run --rm --runtime {runtime} {path} {IMAGE} {name}");
        let output = t.try_sh(format!("{run} sh -c 'echo ran; exit 4'"))?;
        ensure!((output.code, output.stdout.trim()) == (4, "ran"), "{name}: {output:?}");
    }
    Ok(())
}
