//! What a shim costs an idle pod while containerd asks for each container's stats every second.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::memory::{Resident, each};
use super::{Sizes, table};
use crate::trial::Trial;

/// With more, the emulated containerd falls behind its period.
const PODS_OF_EACH: usize = 4;

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    let groups = Resident::run_groups(t, PODS_OF_EACH)?;
    let used = || each(&groups, Resident::cpu_milliseconds);
    sleep(Duration::from_secs(10));
    let (began, before) = (Instant::now(), used()?);
    sleep(Duration::from_secs(sizes.idle));
    let (minutes, mut rates) = (began.elapsed().as_secs_f64() / 60.0, used()?);
    for (rate, before) in rates.iter_mut().flatten().zip(before.iter().flatten()) {
        *rate = (*rate - before) / minutes;
    }
    table::row("The shim's CPU for an idle pod, ms in a minute", Some(0.1), &rates);
    let connection = t.cri.connect()?;
    groups.iter().flatten().try_for_each(|pod| pod.remove(&connection))
}

/// A node of many pods would take hours to fill while it is polled.
pub fn switch_off(t: &Trial) -> Result<()> {
    t.sh(r#"printf '[plugins."io.containerd.cri.v1.runtime"]\nstats_collect_period = "24h"\n' \
            >>/etc/containerd/config.toml
        systemctl restart containerd"#)?;
    t.wait_for_containerd()
}

pub fn switch_on(t: &Trial) -> Result<()> {
    t.sh(
        "sed -i /stats_collect_period/d /etc/containerd/config.toml; systemctl restart containerd",
    )?;
    t.wait_for_containerd()
}
