//! What the shim's checks take of a container's create and start.

use anyhow::{Result, ensure};

use super::{SHIMS, Sizes, milliseconds, table};
use crate::cri::KeptPod;
use crate::trial::Trial;

/// The shim logs the time of its checks only at the debug level, which would slow the other measures.
pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    t.sh(r#"printf '[debug]\nlevel = "debug"\n' >>/etc/containerd/config.toml
        systemctl restart containerd"#)?;
    t.wait_for_containerd()?;
    let connection = t.cri.connect()?;
    let pod =
        KeptPod::run(&connection, &SHIMS[0].handler(sizes.runtime), &t.pod().prepare()?.parent)?;
    let mut ids = Vec::new();
    let start = |_| milliseconds(|| pod.run_container().map(|id| ids.push(id)));
    let starts = (0..sizes.samples).map(start).collect::<Result<Vec<_>>>()?;
    pod.remove()?;
    let log = t.sh("journalctl --unit containerd --output cat | grep 'checks of'")?;
    let microseconds = |id: &String| {
        let rest = log.split_once(&format!("checks of {id} took "))?.1;
        rest.split(' ').next()?.parse::<f64>().ok()
    };
    let samples: Vec<_> = ids.iter().filter_map(microseconds).map(|time| time / 1000.0).collect();
    ensure!(samples.len() == ids.len(), "the log lacks some of the times:\n{log}");
    table::row("The checks within a create, ms", None, std::slice::from_ref(&samples));
    let shares = samples.iter().zip(starts).map(|(checks, start)| 100.0 * checks / start).collect();
    table::estimate("The checks, as a share of that create and start, %", shares, Some(2.0));
    Ok(())
}
