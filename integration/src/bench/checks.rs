//! What checking itself takes: in the shim, and in `cgward drift`.

use anyhow::{Result, ensure};

use super::{SHIMS, Sizes, cpu_in, interleave, milliseconds, table};
use crate::cri::KeptPod;
use crate::trial::Trial;

/// The shim logs the time of its checks only at the debug level, which would slow the other measures.
pub fn measure_shim(t: &Trial, sizes: &Sizes) -> Result<()> {
    t.sh(r#"cd /etc/containerd; cp config.toml plain.toml
        printf '[debug]\nlevel = "debug"\n' >>config.toml; systemctl restart containerd"#)?;
    t.wait_for_containerd()?;
    let connection = t.cri.connect()?;
    let pod =
        KeptPod::run(&connection, &SHIMS[0].handler(sizes.runtime), &t.pod().prepare()?.parent)?;
    let ids = (0..sizes.samples).map(|_| pod.run_container()).collect::<Result<Vec<_>>>()?;
    pod.remove()?;
    let log = t.sh("journalctl --unit containerd --output cat | grep 'checks of'")?;
    let microseconds = |id: &String| {
        let rest = log.split_once(&format!("checks of {id} took "))?.1;
        rest.split(' ').next()?.parse::<f64>().ok()
    };
    let samples: Vec<_> = ids.iter().filter_map(microseconds).map(|time| time / 1000.0).collect();
    ensure!(samples.len() == ids.len(), "the log lacks some of the times:\n{log}");
    table::row("The checks within a create, ms", None, &[samples]);
    t.sh("cd /etc/containerd; mv plain.toml config.toml; systemctl restart containerd")?;
    t.wait_for_containerd()
}

/// Times a scan of the containers that run now, and says whose CPU that time is.
pub fn measure_drift(t: &Trial) -> Result<()> {
    let count = t.cgward("drift")?.json["containers"].clone();
    let mut uses = Vec::new();
    let times = interleave(5, &[()], |()| {
        let before = cpu_by_party(t)?;
        let mut own = String::new();
        let time = milliseconds(|| t.sh(TIMED_SCAN).map(|printed| own = printed))?;
        let own = own.split(' ').map(|seconds| Ok(seconds.parse::<f64>()? * 1000.0));
        let others = cpu_by_party(t)?.into_iter().zip(before).map(|(now, then)| now - then);
        uses.push([own.sum::<Result<f64>>()?].into_iter().chain(others).collect::<Vec<_>>());
        Ok(time)
    })?;
    table::row(&format!("`cgward drift` over {count} containers, ms"), None, &times);
    for (index, party) in
        ["its own CPU", "systemd's", "containerd's", "the shims'"].iter().enumerate()
    {
        let samples = uses.iter().map(|used| used[index]).collect();
        table::row(&format!("Of that, {party}"), None, &[samples]);
    }
    Ok(())
}

/// Prints the user and system seconds. The exit code is 1 or 2 for findings.
const TIMED_SCAN: &str = r#"exec bash -c 'TIMEFORMAT="%U %S"
    { time cgward drift --output json >/dev/null; } 2>&1; (( $? < 3 ))'"#;

/// The milliseconds that systemd, containerd and all the shims have used so far.
fn cpu_by_party(t: &Trial) -> Result<[f64; 3]> {
    let mut used = [0.0; 3];
    // A process may end between the listing and the reading.
    for stat in t.sh("cat /proc/[0-9]*/stat 2>/dev/null || true")?.lines() {
        let names = ["(systemd)", "(containerd)", "(containerd-shim)"];
        if let Some(party) = names.iter().position(|name| stat.contains(name)) {
            used[party] += cpu_in(stat)?;
        }
    }
    Ok(used)
}
