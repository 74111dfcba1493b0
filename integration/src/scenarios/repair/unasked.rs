//! A limit that the container never asked for is reported, and neither removed nor made permanent.

use super::{ensure_quota_repaired, findings_about, fix, limited, set_property, spoil_quota};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[Scenario::single("repair/unasked-limits", unasked_limits)
    .on(&["containerd-2"])
    .long_on(&["v2", "v1"])];

/// Each file with its unit property and a stray value. cgroup v1 has only the first.
const STRAYS: [(&str, &str, &str); 2] =
    [("pids.max", "TasksMax", "77"), ("memory.high", "MemoryHigh", "33554432")];

fn unasked_limits(t: &Trial) -> Result<()> {
    let strays = if t.node.cgroup_v2 { &STRAYS[..] } else { &STRAYS[..1] };
    let pod = t.pod().shim(Shim::Stock).run()?;
    let apps = in_parallel(3, [(); 3], |()| limited(&pod).run())?;
    let [in_file, in_unit, fresh] = &apps[..] else { bail!("not three containers") };
    // systemd rewrites a scope's files at each of these calls, so the stray writes come last.
    spoil_quota(in_file)?;
    spoil_quota(in_unit)?;
    for (_, property, value) in strays {
        set_property(t, &in_unit.scope(), &format!("{property}={value}"))?;
    }
    for (file, _, value) in strays {
        in_file.cgroup()?.write(file, value)?;
    }
    let drift = t.cgward("drift")?;

    for (app, place) in [(in_file, "file"), (in_unit, "unit")] {
        let cgroup = app.cgroup()?;
        let files_and_unit = || -> Result<Vec<_>> {
            let read =
                |&(file, property, _)| Ok((file, cgroup.read(file)?, app.unit_property(property)?));
            strays.iter().map(read).collect()
        };
        let before = files_and_unit()?;
        fix(app)?;
        ensure_quota_repaired(app)?;
        ensure_eq(
            &format!("file and unit, with strays in the {place}"),
            files_and_unit()?,
            before,
        )?;

        let findings = findings_about(&drift, app, "limit-unasked");
        for (file, ..) in strays {
            let warns = findings.iter().any(|it| it["resource"] == *file && it["status"] == "warn");
            ensure!(warns, "no warning of {file} in the {place}: {}", drift.json);
        }
    }
    ensure_eq(
        "a fresh container's findings",
        findings_about(&drift, fresh, "limit-unasked"),
        vec![],
    )
}
