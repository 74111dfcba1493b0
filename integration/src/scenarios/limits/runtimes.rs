//! Where runtimes differ, cgward follows the one that the handler names.

use crate::prelude::*;
use crate::task::{Bundle, Tasks};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("runtimes/huge-page-update", huge_page_update).long_on(&["v2", "v1"]),
    Scenario::regression("runtimes/pids-zero", pids_zero).long_on(&["v2"]),
    Scenario::regression("runtimes/crun-paths", crun_paths).long_on(&["v2"]),
];

/// runc limits reservations as well as use, and a raised limit is of no use unless both are raised.
fn huge_page_update(t: &Trial) -> Result<()> {
    let pages = |limit: i64| json!({"hugepage_limits": [{"page_size": "2MB", "limit": limit}]});
    // On v1, containerd passes huge pages on only if this is set.
    t.sh(
        r#"sed -i '/sandbox_image/a disable_hugetlb_controller = false' /etc/containerd/config.toml
        systemctl restart containerd"#,
    )?;
    t.wait_for_containerd()?;
    let pod = t.pod().runtime(Runtime::Runc14).run()?;
    let app = pod.container().resources(pages(2 * MIB)).run()?;
    let (cgroup, ending) = (app.cgroup()?, if t.node.cgroup_v2 { "max" } else { "limit_in_bytes" });
    let limits = || {
        let read =
            |kind| anyhow::Ok(cgroup.read(&format!("hugetlb.2MB.{kind}{ending}"))?.parse::<i64>()?);
        anyhow::Ok((read("")?, read("rsvd.")?))
    };
    ensure_eq("the limits at the start", limits()?, (2 * MIB, 2 * MIB))?;
    app.update(pages(8 * MIB))?;
    ensure_eq("the limits on use and on reservations", limits()?, (8 * MIB, 8 * MIB)).is_the_fault()
}

/// From 1.4.1, runc reads a limit of zero as "no further process".
fn pids_zero(t: &Trial) -> Result<()> {
    let pod = t.pod().runtime(Runtime::Runc14).run()?;
    let app = pod.container().run()?;
    let (tasks, cgroup) = (Tasks::of_pod(&pod)?, app.cgroup()?);
    for (limit, expected) in [(100, "100"), (0, "1")] {
        tasks.update(&app.id, &json!({"pids": {"limit": limit}}).to_string())?;
        ensure_eq("pids.max", cgroup.read("pids.max")?.as_str(), expected)?;
    }
    Ok(())
}

fn crun_paths(t: &Trial) -> Result<()> {
    let paths = [
        ("short", "system.slice:short", "/system.slice/short.scope"),
        ("slice", "system.slice:p:n.slice", "/system.slice/p-n.slice.scope"),
    ];
    for (id, path, scope) in paths {
        let linux = json!({"cgroupsPath": path, "resources": {"memory": {"limit": 64 * MIB}}});
        let bundle = Bundle::with(t, id, "exec sleep 1000", json!({"linux": linux}))?;
        let tasks = Tasks::launch(t, t.shim, &bundle)?;
        let pid = tasks.run(&bundle.request_with_systemd("crun")?).context(path)?;
        let cgroup = Cgroup::of_process(t, pid)?;
        ensure!(cgroup.is_inside(scope), "{path} leads to {}", cgroup.path);
        ensure_eq("its memory limit", cgroup.memory()?, 64 * MIB)?;
    }
    Ok(())
}
