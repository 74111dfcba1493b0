//! `cgward agent`: `doctor` and `drift` whenever something changes, published as metrics and a
//! node label, and the history of incidents.

mod args;
mod incidents;
mod limits;
mod log;
mod metrics;
pub mod nri;
pub mod on_host;
mod pod_events;
mod repairer;
mod scan;
mod schedule;
mod serve;
mod shims;
mod tally;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use cgward_host::files::{Persistence, write_atomic};
use cgward_inventory::changes::Change;
use cgward_inventory::monitor::Pass;
use cgward_policy::finding::Status;
use nix::time::ClockId;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::sleep_until;

pub use self::args::Args;
use self::log::FaultLog;
use self::nri::RunningPlugin;
use self::repairer::Repairer;
use self::scan::{Part, Scanner, State, trouble};
use self::schedule::Schedule;
use self::serve::Page;
use crate::exit::{Exit, Misuse};
use crate::options::Global;
use crate::report::{Format, Report, note, print};
use crate::{label, repairs};

impl Args {
    /// How long a good scan vouches for the node. One slow or failed scan must not outlast it.
    fn validity(&self) -> Duration {
        Duration::from_secs(2 * self.interval) + scan::DEADLINE
    }
}

pub async fn run(args: Args, global: &Global) -> Result<Exit> {
    // Where the kernel gives huge pages unasked, a thread's stack or the heap would take 2 MiB at once.
    let _ = nix::sys::prctl::set_thp_disable(true);
    let mut plugin = None;
    let outcome = watch_node(&args, global, &mut plugin).await;
    if let Some(plugin) = plugin {
        plugin.stop().await;
    }
    outcome
}

async fn watch_node(
    args: &Args,
    global: &Global,
    plugin: &mut Option<RunningPlugin>,
) -> Result<Exit> {
    let mut scanner = Scanner::new(args, global)?;
    args.textfile.as_deref().map(check_textfile).transpose()?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    tokio::pin!(stop);

    let (page, readers) = watch::channel(Page::before_first_scan());
    if let Some(address) = args.listen {
        serve::start(address, readers).await?;
    }
    *plugin = RunningPlugin::start(&args.nri, global).await?;
    if let Some(plugin) = plugin {
        tokio::spawn(publish_plugin(plugin.health.clone(), page.clone(), args.textfile.clone()));
        plugin.settle().await;
    }
    let interval = Duration::from_secs(args.interval);
    let mut repairer = args.repair.then(|| Repairer::new(args.max_repairs, interval));
    let mut results = Results { args, page, last_good: None };
    let (mut schedule, mut log) = (Schedule::new(interval, Instant::now()), FaultLog::default());
    let mut health = plugin.as_ref().map(|plugin| *plugin.health.borrow());
    loop {
        let wake =
            scanner.recorder.next_wake().into_iter().fold(schedule.next_wake(), Instant::min);
        let changes = tokio::select! {
            biased;
            () = &mut stop => return Ok(if args.once { Exit::Unknown } else { Exit::Healthy }),
            () = sleep_until(wake.into()) => Vec::new(),
            changes = scanner.next_changes() => changes,
            // `doctor` reports whether the plugin is connected.
            () = RunningPlugin::connection_changed(plugin, &mut health) => vec![Change::Configuration],
        };
        changes.into_iter().for_each(|change| schedule.note(change, Instant::now()));
        if Instant::now() < wake {
            continue;
        }
        plugin.as_ref().map(RunningPlugin::ensure_alive).transpose()?;
        let (work, used) = (schedule.take(Instant::now()), cpu_time());
        let is_scan = work.pass >= Pass::Scan;
        // Even without --repair: this only finishes what cgward itself began.
        if is_scan && args.target.sysroot.is_none() {
            let (done, left): (Vec<_>, _) =
                repairs::recover(false).await.into_iter().partition(|it| it.status == Status::Pass);
            done.iter().for_each(|finding| note(&log::line(finding)));
            scanner.state.report(Part::Recovery, left);
        }
        let looked_at = tokio::select! {
            () = &mut stop => return Ok(if args.once { Exit::Unknown } else { Exit::Healthy }),
            looked_at = scanner.work(&work, &mut schedule) => looked_at,
        };
        if let (Some(repairer), Some(monitor)) = (&mut repairer, &mut scanner.monitor) {
            // `stop` must not cancel this: half a repair leaves limits reset, or a container frozen.
            repairer.repair(monitor, work.pass, &looked_at, &mut scanner.state).await;
            scanner.tell_of_limits();
        }
        // After the repairs, which must not wait for a sample or a disk.
        scanner.record(&work).await;
        let state = &mut scanner.state;
        let failure = results.publish(state, is_scan, repairer.as_ref()).err();
        if args.once {
            return failure.map_or_else(|| results.conclude(state, global), Err);
        }
        let failure = failure.map(|error| trouble("textfile", &error));
        log.since_last(state.findings().chain(&failure)).iter().for_each(|line| note(line));
        schedule.finish(&work, state.is_good, cpu_time().saturating_sub(used), Instant::now());
    }
}

/// What this thread has used so far.
fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

struct Results<'a> {
    args: &'a Args,
    page: watch::Sender<Page>,
    last_good: Option<SystemTime>,
}

impl Results<'_> {
    /// Fails only if the textfile cannot be written.
    fn publish(
        &mut self,
        state: &mut State,
        is_scan: bool,
        repairer: Option<&Repairer>,
    ) -> Result<()> {
        let (args, now) = (self.args, SystemTime::now());
        let mut good_until = self.page.borrow().good_until;
        if is_scan && state.is_good {
            (self.last_good, good_until) = (Some(now), Some(Instant::now() + args.validity()));
        }
        if is_scan {
            let updated = label::update(
                &args.features_dir,
                &args.handler,
                state.handler,
                state.is_handler_unused,
            );
            state.report(Part::Label, updated.err().map(|error| trouble("node-label", &error)));
        }
        let mut metrics = metrics::render(state, repairer.map(Repairer::outcomes), self.last_good);
        if args.pod_metrics {
            metrics += &metrics::of_pods(state);
        }
        self.page
            .send_modify(|page| (page.metrics, page.good_until) = (metrics.into(), good_until));
        args.textfile.as_deref().map_or(Ok(()), |path| write_textfile(path, &self.page.borrow()))
    }

    fn conclude(&self, state: &State, global: &Global) -> Result<Exit> {
        let report = Report::new(state.findings().cloned().collect(), ());
        if global.output == Format::Text && self.args.textfile.is_none() {
            print(&self.page.borrow().metrics)?;
        }
        report.print(global.output, |_| String::new())
    }
}

/// Keeps the plugin's metrics up to date between scans, and during one.
async fn publish_plugin(
    mut health: watch::Receiver<nri::Health>,
    page: watch::Sender<Page>,
    textfile: Option<PathBuf>,
) {
    loop {
        let (now, before) = (*health.borrow_and_update(), page.borrow().plugin);
        page.send_modify(|page| page.plugin = Some(now));
        // Before the first scan, the last agent's file says more than ours would.
        let has_scanned = page.borrow().good_until.is_some();
        if let Some(path) = &textfile
            && has_scanned
            && before.is_some_and(|before| before.waiting != now.waiting)
        {
            // The next scan writes it too, and reports a failure.
            let _ = write_textfile(path, &page.borrow());
        }
        if health.changed().await.is_err() {
            return;
        }
    }
}

fn write_textfile(path: &Path, page: &Page) -> Result<()> {
    write_atomic(path, page.all_metrics().as_bytes(), 0o644, Persistence::Volatile)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn check_textfile(path: &Path) -> Result<(), Misuse> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let wrong = if path.extension().is_none_or(|extension| extension != "prom") || path.is_dir() {
        "name a file that ends in .prom, since node_exporter reads no other"
    } else if directory.is_some_and(|directory| !directory.is_dir()) {
        "its directory does not exist; use node_exporter's --collector.textfile.directory"
    } else {
        return Ok(());
    };
    Err(Misuse(format!("--textfile {}: {wrong}", path.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_plugins_metrics_change_without_a_scan() {
        let directory = tempfile::tempdir().unwrap();
        let textfile = directory.path().join("cgward.prom");
        let (reporter, health) = watch::channel(nri::Health::default());
        let scanned = Page { good_until: Some(Instant::now()), ..Page::before_first_scan() };
        let (page, mut served) = watch::channel(scanned);
        tokio::spawn(publish_plugin(health, page, Some(textfile.clone())));
        served.changed().await.unwrap();
        assert!(
            served.borrow().all_metrics().contains("cgward_nri_waiting{reason=\"starting\"} 1\n")
        );

        reporter.send_modify(|health| health.waiting = None);
        served.changed().await.unwrap();
        let metrics = served.borrow().all_metrics();
        assert!(metrics.contains("\ncgward_nri_connected 1\n"), "{metrics}");
        assert_eq!(std::fs::read_to_string(textfile).unwrap(), metrics);
    }
}
