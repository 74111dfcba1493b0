//! How near a cgroup's processes are to their limits on open files.

use std::fs;

use cgward_policy::usage::OpenFiles;

use super::Counters;

/// The others of a larger cgroup are workers like these.
const MOST_PROCESSES: usize = 512;

/// Of the process that has used most of its limit.
pub fn fullest(counters: &Counters<'_>) -> Option<OpenFiles> {
    let read = |pid: i32, name| {
        counters.host.read_kernel_file(format!("/proc/{pid}/{name}").as_ref()).ok()
    };
    let of_process = |pid: i32| {
        let limits = read(pid, "limits")?;
        let mut words =
            limits.lines().find_map(|line| line.strip_prefix("Max open files"))?.split_whitespace();
        let (soft_limit, hard_limit) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        let directory = format!("/proc/{pid}/fd");
        // From Linux 6.2, the directory's size is the number of its entries.
        let open = match fs::metadata(&directory).ok()?.len() {
            0 => fs::read_dir(&directory).ok()?.count() as u64,
            open => open,
        };
        // A process may have lowered its limit below what it had open, to be unable to open more.
        (open <= soft_limit).then(|| OpenFiles {
            pid,
            process: String::new(),
            open,
            soft_limit,
            hard_limit,
        })
    };
    let listing = counters.cgroup.dir("memory").map(|directory| directory.join("cgroup.procs"))?;
    let pids = counters.host.read_kernel_file(&listing).ok()?;
    let processes = pids.lines().filter_map(|pid| pid.parse().ok()).take(MOST_PROCESSES);
    let fullest = processes
        .filter_map(of_process)
        .max_by_key(|it| (it.open << 32).checked_div(it.soft_limit))?;
    Some(OpenFiles { process: read(fullest.pid, "comm")?.trim_end().to_owned(), ..fullest })
}
