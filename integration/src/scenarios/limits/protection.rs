//! What `tree` and `drift` say of a `memory.min` is held to what the kernel then reclaims.

use crate::prelude::*;

pub const SCENARIOS: &[Scenario] =
    &[Scenario::single("protection/reclaim", reclaim).long_on(&["containerd-2"])];

const ASKED: i64 = 40 * MIB;

fn reclaim(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let asking = json!({"unified": {"memory.min": ASKED.to_string()}});
    let app = pod.container().resources(asking).run()?;
    let cgroup = app.cgroup()?;
    let mut slices = Vec::from_iter(cgroup.path.split('/').filter(|it| it.ends_with(".slice")));
    let top = slices.remove(0);
    app.exec("truncate -s 30M /tmp/file")?;
    for (options, of_top, of_the_rest, holds) in [
        ("memory_recursiveprot", "0", "100M", false),
        ("memory_recursiveprot", "100M", "0", true),
        ("nsdelegate", "100M", "0", false),
        ("nsdelegate", "100M", "100M", true),
    ] {
        let case = format!("with {options}, {of_top} at the top and {of_the_rest} below");
        t.sh(format!(
            "mount --options-mode ignore -o remount,{options} /sys/fs/cgroup
            systemctl set-property --runtime {top} MemoryMin={of_top}
            for slice in {}; do systemctl set-property --runtime $slice MemoryMin={of_the_rest}; done",
            slices.join(" ")
        ))?;
        app.exec("cat /tmp/file >/dev/null")?;
        // It fails, since there is not that much to take.
        t.sh("echo 2G >/sys/fs/cgroup/memory.reclaim || true")?;
        ensure_eq(&format!("the cache is kept {case}"), cgroup.memory_used()? > 25 * MIB, holds)?;

        let drift = t.cgward(&format!("drift --container {}", app.id))?;
        let void = drift.findings().iter().find(|it| it["resource"] == "memory.min");
        let expected = (!holds).then(|| json!(["ancestor-tighter", "warn"]));
        ensure_eq(
            &format!("drift {case}"),
            void.map(|it| json!([it["id"], it["status"]])),
            expected,
        )?;
        void.inspect(|it| t.note(it["message"].to_string()));
        let tree = t.cgward("tree")?.json;
        let own =
            tree["cgroups"].as_array().into_iter().flatten().find(|it| it["cgroup"] == cgroup.path);
        let effective = &own.context("its row")?["protections"]["memory.min"]["effective"];
        ensure_eq(&format!("tree {case}"), effective, &json!(if holds { ASKED } else { 0 }))?;
    }
    t.note(t.sh("cgward tree")?);
    Ok(())
}
