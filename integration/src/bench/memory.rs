//! What a shim takes from its node while its pod runs: memory and threads.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::{SHIMS, Sizes, Subject, field_in_proc, poll, table};
use crate::cri::{Connection, KeptPod, Runtime};
use crate::trial::{Trial, in_parallel};

/// Prints the KiB by which the kernel's memory grows for each cgroup file that is open and was read.
const OPEN_FILE: &str = r#"exec bash -ec 'ulimit -n 9000
    slab() { awk "/^Slab:/ {print \$2}" /proc/meminfo; }
    before=$(slab)
    for ((n = 0; n < 4000; n++)); do exec {file}</sys/fs/cgroup/init.scope/memory.current; read -ru $file; done
    echo "$(slab) $before" | awk "{print (\$1 - \$2) / 4000}"'"#;

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    let of_a_file: f64 = t.sh(OPEN_FILE)?.parse()?;
    poll::switch_off(t)?;
    let groups = Resident::run_groups(t, sizes.pods)?;
    poll::switch_on(t)?;
    sleep(Duration::from_secs(sizes.polled));
    // A shim closes its files when containerd falls behind, so each is counted only once.
    let of_files = each(&groups, |pod| Ok(pod.open_cgroup_files()? * of_a_file))?;
    let mut in_all = each(&groups, |pod| pod.field("smaps_rollup", "Pss"))?;
    in_all.iter_mut().flatten().zip(of_files.iter().flatten()).for_each(|(sum, it)| *sum += it);
    let measure = format!("Memory per pod, of {} pods, after {} s, KiB", sizes.pods, sizes.polled);
    table::row(&measure, Some(0.05), &in_all);
    let private = each(&groups, |pod| pod.field("smaps_rollup", "Pss_Anon"))?;
    table::row("Of that, private", None, &private);
    table::row("Of that, the kernel's for open cgroup files", None, &of_files);
    table::row("Threads", None, &each(&groups, |pod| pod.field("status", "Threads"))?);
    Ok(())
}

/// A figure of each pod, in a list for each shim.
pub fn each<'t>(
    groups: &[Vec<Resident<'t>>],
    read: impl Fn(&Resident<'t>) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    groups.iter().map(|group| group.iter().map(&read).collect()).collect()
}

/// The shim of an idle pod of two containers.
pub struct Resident<'t> {
    trial: &'t Trial,
    pod: String,
    shim: u32,
}

impl<'t> Resident<'t> {
    /// So many of each shim.
    pub fn run_groups(t: &'t Trial, count: usize) -> Result<Vec<Vec<Self>>> {
        let connection = t.cri.connect()?;
        let mut groups: Vec<Vec<Self>> = SHIMS.iter().map(|_| Vec::new()).collect();
        for _ in 0..count {
            let added = in_parallel(3, SHIMS, |shim| Self::run(t, &connection, shim))?;
            groups.iter_mut().zip(added).for_each(|(group, pod)| group.push(pod));
        }
        Ok(groups)
    }

    /// crun starts ten times faster under emulation, and a shim keeps nothing of the runtime.
    pub fn run(t: &'t Trial, connection: &Connection, shim: Subject) -> Result<Self> {
        let parent = t.pod().prepare()?.parent;
        let pod = KeptPod::run(connection, &shim.handler(Runtime::Crun), &parent)?;
        pod.run_container()?;
        pod.run_container()?;
        Ok(Self { trial: t, shim: t.shim_of(&pod.id)?, pod: pod.id })
    }

    pub fn remove(&self, connection: &Connection) -> Result<()> {
        connection.call(async |cri| cri.remove_pod(&self.pod).await)
    }

    /// `stat` counts in steps of 10 ms, which is too coarse here.
    pub fn cpu_milliseconds(&self) -> Result<f64> {
        let threads =
            self.trial.sh(format!("exec cut -d ' ' -f 1 /proc/{}/task/*/schedstat", self.shim))?;
        threads.lines().map(|nanoseconds| Ok(nanoseconds.parse::<f64>()? / 1e6)).sum()
    }

    fn open_cgroup_files(&self) -> Result<f64> {
        // A descriptor may be closed between the listing and the reading.
        let targets = self.trial.try_sh(format!("exec readlink /proc/{}/fd/*", self.shim))?.stdout;
        Ok(targets.lines().filter(|path| path.starts_with("/sys/fs/cgroup/")).count() as f64)
    }

    fn field(&self, file: &str, field: &str) -> Result<f64> {
        field_in_proc(self.trial, self.shim, file, field)
    }
}
