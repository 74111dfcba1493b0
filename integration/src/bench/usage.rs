//! What a command takes in the guest, and what the daemons have used.

use anyhow::Result;

use super::cpu_in;
use crate::trial::Trial;

const DAEMONS: [&str; 4] = ["systemd", "dbus-daemon", "containerd", "containerd-shim"];

/// In milliseconds.
pub struct Timed {
    pub elapsed: f64,
    pub cpu: f64,
}

pub fn timed(t: &Trial, command: &str) -> Result<Timed> {
    // cgward's exit code is 1 or 2 for findings.
    let script = r#"exec bash -c 'TIMEFORMAT="%R %U %S"; { time $0 >/dev/null 2>&3; } 3>&2 2>&1
        (( $? < 3 ))' "$1""#;
    let printed = t.sh_with(script, &[command])?;
    let times = printed.split(' ').map(|seconds| Ok(seconds.parse::<f64>()? * 1000.0));
    let [elapsed, user, system] = times.collect::<Result<Vec<_>>>()?[..] else {
        anyhow::bail!("expected three times, got {printed:?}");
    };
    Ok(Timed { elapsed, cpu: user + system })
}

/// The milliseconds that systemd, the bus, containerd and the shims have used so far.
pub fn cpu_of_daemons(t: &Trial) -> Result<f64> {
    // A process may end between the listing and the reading.
    let stats = t.sh("cat /proc/[0-9]*/stat 2>/dev/null || true")?;
    let is_daemon = |stat: &&str| DAEMONS.iter().any(|name| stat.contains(&format!("({name})")));
    stats.lines().filter(is_daemon).map(cpu_in).sum()
}
