//! The configuration file is the off switch, and a mistake in it switches nothing off.

use super::{fix, limited};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("repair/audit", audit).long_on(&["containerd-2"]),
    Scenario::single("repair/misspelt-key", misspelt_key).long_on(&["v2"]),
];

const GROUP: &str = "memory.oom.group";

fn audit(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Cgward).run()?;
    let app = limited(&pod).resources(json!({"unified": {GROUP: "1"}})).run()?;
    let cgroup = app.cgroup()?;
    t.configure("mode = \"audit\"\n")?;
    pod.shake()?;
    let has_noticed = |event: &Value| event["id"] == "written-back";
    wait_until("the shim notices the reset", || Ok(app.events()?.iter().any(has_noticed)))?;
    cgroup.write("memory.max", &(200 * MIB).to_string())?;
    t.cgward("agent --once --repair")?;
    let files = (cgroup.memory()? / MIB, cgroup.read(GROUP)?);
    ensure_eq("the memory limit and memory.oom.group in audit", files, (200, "0".into()))?;
    app.ensure_event("written-back", "would-repair")?;

    t.configure("")?;
    wait_until("the shim writes back again", || Ok(cgroup.read(GROUP)? == "1"))?;
    t.configure("mode = \"audit\"\n")?;
    fix(&app)?;
    ensure_eq("the limit after a typed fix", cgroup.memory()?, 64 * MIB)
}

fn misspelt_key(t: &Trial) -> Result<()> {
    let ensure_enforced = |when: &str| {
        let pod = t.pod().shim(Shim::Cgward).run()?;
        let app = pod.container().cpu(8000, 800).run().context(when.to_owned())?;
        ensure_eq(&format!("the pair {when}"), app.cgroup()?.cpu()?, (10_000, 1000))?;
        app.events()
    };
    t.configure("mode = \"enforce\"\n")?;
    ensure_enforced("under the good file")?;
    t.configure("mode = \"enforce\"\nignroe = []\n")?;
    let events = json!(ensure_enforced("after the mistake")?).to_string();
    let doctor = t.cgward("doctor")?.json.to_string();
    for said in [events, doctor] {
        ensure!(said.contains("ignroe") && said.contains("last good"), "cgward says {said}");
    }
    t.sh("sync")?;
    t.reboot()?;
    t.wait_for_containerd()?;
    ensure_enforced("after a reboot").map(drop)
}
