//! What checking itself takes: in the shim, and in `cgward drift`.

use anyhow::{Result, ensure};

use super::kept_pod::KeptPod;
use super::table::Table;
use super::{SHIMS, Sizes, interleave, milliseconds};
use crate::trial::Trial;

/// The shim logs the time of its checks only at the debug level, which would slow the other measures.
pub fn measure_shim(t: &Trial, sizes: &Sizes, table: &Table) -> Result<()> {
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
    table.row("The checks within a create, ms", None, &[samples]);
    t.sh("cd /etc/containerd; mv plain.toml config.toml; systemctl restart containerd")?;
    t.wait_for_containerd()
}

/// Times a scan of the containers that run now.
pub fn measure_drift(t: &Trial, table: &Table) -> Result<()> {
    let count = t.cgward("drift")?.json["containers"].clone();
    let scan = |(): &()| milliseconds(|| t.cgward("drift").map(drop));
    table.row(
        &format!("`cgward drift` over {count} containers, ms"),
        None,
        &interleave(5, &[()], scan)?,
    );
    Ok(())
}
