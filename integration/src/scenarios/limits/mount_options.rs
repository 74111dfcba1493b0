//! A privileged pod mounts cgroup2 again, which replaces the options of the whole node.

use crate::prelude::*;
use crate::scenarios::cluster::provide_huge_pages;
use crate::scenarios::incidents::HOG;
use crate::scenarios::incidents::answer::{Agent, ensure_causes};
use crate::scenarios::incidents::workload::{Site, Wish};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("mount-options/privileged-pod", privileged_pod)
        .on(&["v2"])
        .long_on(&["containerd-2.4", "forky"])
        .with_plugin_on(PLUGIN_NODES_V2),
    Scenario::single("mount-options/fix", fix).long_on(&["v2", "forky"]),
    Scenario::single("mount-options/local-events", local_events).long_on(&["containerd-2"]),
    Scenario::single("mount-options/huge-pages", huge_pages).long_on(&["containerd-2"]),
];

const OF_SYSTEMD: &str = "nsdelegate,memory_recursiveprot";
const CHECK: &str = "cgroup-mount-options";

fn options(t: &Trial) -> Result<String> {
    Ok(t.sh("findmnt --noheadings --output FS-OPTIONS /sys/fs/cgroup")?.replace("rw,", ""))
}

fn remount(t: &Trial, options: &str) -> Result<()> {
    t.sh(format!(
        "mount --options-mode ignore -o remount,nosuid,nodev,noexec,{options} /sys/fs/cgroup"
    ))
    .map(drop)
}

/// Returns what the container sees of its cgroup mount.
fn run_privileged(pod: PodBuilder<'_>) -> Result<String> {
    let privileged = json!({"linux": {"security_context": {"privileged": true}}});
    let pod = pod.with(privileged.clone()).run()?;
    let app = pod.container().with(privileged).run()?;
    app.exec(
        "cd /sys/fs/cgroup; mkdir writable; rmdir writable; ls -d init.scope; stat -f -c %t .
        grep ' /sys/fs/cgroup ' /proc/self/mountinfo | cut -d ' ' -f 4-7",
    )
}

/// containerd 2.1.7 and later keep systemd's two options under runc, and no other.
fn privileged_pod(t: &Trial) -> Result<()> {
    let (all, mut faults) = (format!("{OF_SYSTEMD},memory_hugetlb_accounting"), Vec::new());
    for runtime in [Runtime::Runc, Runtime::Crun] {
        remount(t, &all)?;
        let seen = run_privileged(t.pod().runtime(runtime))?;
        let expected = "init.scope\n63677270\n/ /sys/fs/cgroup rw,nosuid,nodev,noexec,relatime -";
        ensure_eq("what the container sees", seen.as_str(), expected)?;
        let left = options(t)?;
        faults
            .extend((left != all).then(|| format!("under {runtime:?}, the node has only {left}")));
    }
    ensure_that(faults.is_empty(), faults.join("; ")).is_the_fault()?;
    let events = t.cgward("events --rule mount-options --action repaired")?;
    ensure_eq("the recorded repairs", events.findings().len(), 2)
}

fn fix(t: &Trial) -> Result<()> {
    let statuses = |command: &str| {
        let report = t.cgward(command)?;
        let of_check = report.findings().iter().filter(|it| it["id"] == CHECK);
        of_check.clone().for_each(|it| t.note(format!("{command}: {}", it["message"])));
        anyhow::Ok(json!(Vec::from_iter(of_check.map(|it| &it["status"]))))
    };
    let at_boot = options(t)?;
    ensure_eq("doctor on a fresh node", statuses("doctor")?, json!(["pass"]))?;
    run_privileged(t.pod().shim(Shim::Stock).runtime(Runtime::Crun))?;
    ensure_eq("doctor after a privileged pod", statuses("doctor")?, json!(["warn"]))?;

    remount(t, "favordynmods")?;
    t.cgward(&format!("fix {CHECK} --dry-run"))?;
    ensure_eq("after a dry run", options(t)?.as_str(), "favordynmods")?;
    ensure_eq("fix", statuses(&format!("fix {CHECK}"))?, json!(["pass"]))?;
    ensure_eq(
        "the options",
        options(t)?,
        at_boot.replace("nsdelegate", "nsdelegate,favordynmods"),
    )?;
    ensure_eq("doctor after the fix", statuses("doctor")?, json!(["pass"]))?;

    t.sh(format!(
        "echo 'cgroup2 /sys/fs/cgroup cgroup2 {OF_SYSTEMD},memory_hugetlb_accounting 0 0' >>/etc/fstab
        echo 2 >/proc/sys/vm/nr_hugepages"
    ))?;
    remount(t, "nsdelegate")?;
    ensure_eq(
        "fix, with huge pages",
        statuses(&format!("fix {CHECK}"))?.as_array().map(Vec::len),
        Some(2),
    )?;
    ensure_eq("the options then", options(t)?.as_str(), OF_SYSTEMD)
}

/// With `memory_localevents`, a pod's cgroup counts none of its containers' kills.
fn local_events(t: &Trial) -> Result<()> {
    remount(t, &format!("{OF_SYSTEMD},memory_localevents"))?;
    let (site, agent) = (Site::under(t, Shim::Stock)?, Agent::start(t, "")?);
    let [outlives, ends] = site.start(["outlives", "ends"].map(|name| Wish {
        name,
        mebibytes: Some(24),
        ..Wish::default()
    }))?;
    // The kernel's log has only the first few of these.
    outlives.complete(&format!("for i in $(seq 15); do {HOG}; done"))?;
    ensure_eq("the kills that its pod counts", outlives.pod.oom_kills()?, 0)?;
    ends.run(&format!("exec {HOG}"))?;
    ends.wait_for_exit()?;
    let [kills] = ensure_causes(t, "outlives", [("oom-killed", &outlives.own.path, &[])])?;
    ensure_eq("the kills that why counts", &kills["count"], &json!(15))?;
    let [kill] = ensure_causes(t, "ends", [("oom-killed", "", &[])])?;
    ensure!(kill["level"] != "node", "the node is blamed: {kill}");
    agent.wait_for(r#"cgward_oom_kills_total{level="container"}"#, 15)
}

/// With `memory_hugetlb_accounting`, huge pages can be what fills a memory limit.
fn huge_pages(t: &Trial) -> Result<()> {
    remount(t, &format!("{OF_SYSTEMD},memory_hugetlb_accounting"))?;
    provide_huge_pages(t, None)?;
    let wish = Wish { name: "huge", mebibytes: Some(20), huge_pages: Some(8), ..Wish::default() };
    let [app] = Site::under(t, Shim::Stock)?.start([wish])?;
    ensure_eq("taking them", app.complete("fallocate -l 16777216 /huge/pages")?.as_str(), "0")?;
    app.complete(HOG)?;
    ensure_causes(t, "huge", [("oom-killed", &app.own.path, &["filled by 16Mi", "huge pages"])])
        .map(drop)
}
