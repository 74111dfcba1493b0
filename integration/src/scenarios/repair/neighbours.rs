//! A repair of one container leaves every other cgroup as it was.

use super::{ensure_quota_repaired, fix, limited, set_pod_quotas, spoil_quota};
use crate::prelude::*;
use crate::scenarios::limits::snapshot::AllCgroups;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("repair/neighbours", neighbours)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1", "v2-252"]),
    Scenario::single("repair/resized-neighbours", resized_neighbours).long_on(&["v2", "v1"]),
];

/// After a reload, the first change to a unit makes systemd also rewrite the files of its siblings,
/// of its ancestors and of their siblings. Each of these holds a value that its unit does not know.
fn neighbours(t: &Trial) -> Result<()> {
    let (pod, other_pod) = (t.pod().shim(Shim::Stock).run()?, t.pod().prepare()?);
    let unified = if t.node.cgroup_v2 { json!({"memory.oom.group": "1"}) } else { json!({}) };
    let app = limited(&pod).run()?;
    let sibling =
        limited(&pod).cpu(41_700, 100_000).resources(json!({"unified": unified})).run()?;
    spoil_quota(&app)?;
    set_pod_quotas([&pod, &other_pod], 91_700)?;
    t.sh("systemctl daemon-reload")?;

    // These come after the reload, because systemd 252 resets them during it.
    sibling.cgroup()?.set_quota(41_700)?;
    [&pod, &other_pod].iter().try_for_each(|pod| pod.cgroup().set_quota(91_700))?;
    Cgroup::at(t, "/kubepods.slice").write("pids.max", "5000")?;
    let others = AllCgroups::take(t)?.except(&app.cgroup()?);
    fix(&app)?;
    ensure_quota_repaired(&app)?;
    others.ensure_unchanged(t, "after the repair")
}

/// systemd saves a property before it writes the file. A repair that looks in between must not take
/// the old value for one to put back.
fn resized_neighbours(t: &Trial) -> Result<()> {
    // Repeating a property keeps systemd between those two steps for most of the time. Each of the
    // three loops resizes its own slices in turn, and then names those that have another size.
    let script = r#"cd "$1"
        padding=$(yes CPUAccounting=yes | head -n 100)
        resize() {
            size=100
            until [ -e /run/repaired ]; do
                size=$((size + 1))
                for slice; do systemctl set-property --runtime "$slice" TasksMax=$size $padding; done
                for slice; do [ "$(cat "$slice/pids.max")" = $size ] || echo "$slice"; done
            done
        }
        rm -f /run/repaired
        for loop in a b c; do resize $(seq -f "$loop%g.slice" 4) & done
        cgward fix --container "$2" >&2
        touch /run/repaired
        wait"#;
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = limited(&pod).run()?;
    t.sh("systemctl start $(for loop in a b c; do seq -f $loop%g.slice 4; done)")?;
    let pids = if t.node.cgroup_v2 { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/pids" };
    for _ in 0..3 {
        spoil_quota(&app)?;
        ensure_eq(
            "the slices that lost a resize",
            t.sh_with(script, &[pids, &app.id])?.as_str(),
            "",
        )?;
        ensure_quota_repaired(&app)?;
    }
    Ok(())
}
