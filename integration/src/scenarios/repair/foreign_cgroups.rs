//! A repair writes only to a cgroup that is provably the container's own.

use super::{findings_about, limited};
use crate::cache::Recipe;
use crate::prelude::*;
use crate::scenarios::limits::snapshot::AllCgroups;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("repair/moved-process", moved_process)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1"]),
    Scenario::single("repair/gvisor", gvisor).needs(&[RUNSC]).long_on(&["v2"]),
];

const RUNSC: Recipe = Recipe::new("runsc", &["recipes/runsc.sh"]);
/// The pod gets no network: under this kernel, runsc takes a pod's namespace for the host's.
const RUNSC_OPTIONS: &str = r#"[runsc_config]
systemd-cgroup = "true"
network = "none"
"#;

fn ensure_repairs_write_nothing(t: &Trial) -> Result<()> {
    let before = AllCgroups::take(t)?;
    for command in ["fix --all", "agent --once --repair"] {
        t.cgward(command)?;
        before.ensure_unchanged(t, &format!("after `cgward {command}`"))?;
    }
    Ok(())
}

fn moved_process(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = limited(&pod).run()?;
    let script = r#"systemd-run --quiet --unit bystander -p MemoryMax=300M -p CPUQuota=90% sleep 1d
        for cgroup in $(find /sys/fs/cgroup -type d -name bystander.service); do
            echo "$1" >"$cgroup/cgroup.procs"
        done"#;
    t.sh_with(script, &[&app.pid()?.to_string()])?;
    ensure_eq("where it is", app.cgroup()?.path.as_str(), "/system.slice/bystander.service")?;
    // The container's scope is now empty, and must not vanish in the middle of the comparison.
    wait_until("the scope has ended", || Ok(app.unit_property("ActiveState")? == "inactive"))?;

    ensure_repairs_write_nothing(t)?;
    let drift = t.cgward("drift")?;
    ensure!(!findings_about(&drift, &app, "outside-pod").is_empty(), "drift says {}", drift.json);
    Ok(())
}

/// gVisor runs all of a pod's containers in one process, and reports its pid for each of them.
fn gvisor(t: &Trial) -> Result<()> {
    t.write("/etc/containerd/runsc.toml", RUNSC_OPTIONS)?;
    t.sh(r#"ln -s /lab/runsc/* /usr/local/bin/
        cat >>/etc/containerd/config.toml <<'TOML'
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.gvisor]
runtime_type = "io.containerd.runsc.v1"
options = { TypeUrl = "io.containerd.runsc.v1.options", ConfigPath = "/etc/containerd/runsc.toml" }
TOML
        systemctl restart containerd"#)?;
    t.wait_for_containerd()?;
    let pod = t.pod().handler("gvisor").memory(512 * MIB).run()?;
    let app = limited(&pod).run()?;
    ensure_eq("the container's pid", &json!(app.pid()?), &pod.inspect()?["info"]["pid"])?;

    ensure_repairs_write_nothing(t)?;
    let drift = t.cgward("drift --all")?;
    let skipped = findings_about(&drift, &app, "sandboxed-runtime");
    ensure!(matches!(skipped[..], [one] if one["status"] == "skip"), "drift says {}", drift.json);
    Ok(())
}
