//! Waits for a moment at which connecting holds up no pod.
//!
//! containerd synchronizes a new plugin under a lock that each stop holds for its whole grace period.
//! While the plugin queues for that lock, so does every create, start and stop on the node, and
//! hanging up does not take it out of the queue.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use cgward_node::{Version, daemons};
use cgward_proto::containerd::Containerd;
use cgward_proto::cri::{Container, ContainerState, Cri};
use cgward_proto::grpc::Channel;
use tokio::time::{sleep, timeout};

use super::containerd_log::ContainerdLog;
use super::stops::{MARKER, Obstacle, Stops};
use super::waiting::{Reason, Waiting};

const GRACE_ANNOTATION: &str = "io.kubernetes.pod.terminationGracePeriod";
/// A stop may be given more time than its pod asks for.
const LEAST_GRACE: Duration = Duration::from_secs(120);
/// How long the log may be silent, and how long it may take in all, before it shows the marker.
const SILENCE: Duration = Duration::from_secs(15);
const MARKER_DEADLINE: Duration = Duration::from_secs(120);
/// containerd gives a plugin two seconds to answer `Configure`.
const CATCH_UP_DEADLINE: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_millis(250);

/// What connecting a plugin can do to a release of containerd.
#[derive(Debug, PartialEq, Eq)]
enum Hazard {
    None,
    Deadlock,
    Stall,
}

impl Hazard {
    fn of(version: Version) -> Self {
        match version {
            Version(1, 7, ..=15) => Self::Deadlock,
            Version(1, 7, ..=25) | Version(2, 0, ..=2) => Self::None,
            _ => Self::Stall,
        }
    }
}

/// Leave to connect.
pub(super) struct Clearance {
    pub cri: Cri,
    /// `None` where stops do not matter.
    pub log: Option<StopLog>,
}

/// Unless it `minds_stops`, only a containerd that can deadlock keeps it waiting.
pub(super) async fn wait(address: &Path, minds_stops: bool, report: impl Fn(Waiting)) -> Clearance {
    let mut pause = FIRST_RETRY;
    loop {
        let waiting = match attempt(address, minds_stops, &report).await {
            Ok(clearance) => return clearance,
            Err(waiting) => waiting,
        };
        // containerd opens NRI's socket shortly before it serves its API.
        let longest =
            Duration::from_secs(if waiting.reason == Reason::NoContainerd { 2 } else { 60 });
        report(waiting);
        sleep(pause).await;
        pause = longest.min(2 * pause);
    }
}

async fn attempt(
    address: &Path,
    minds_stops: bool,
    report: &impl Fn(Waiting),
) -> Result<Clearance, Waiting> {
    let channel = daemons::connect(address).await;
    let channel: Channel = channel
        .map_err(|_| Waiting::no_containerd(format!("cannot connect to {}", address.display())))?;
    let version = Containerd(channel.clone()).version().await.map_err(Waiting::no_containerd)?;
    let cri = Cri(channel);
    match Version::find(&version.version).map(|version| (Hazard::of(version), version)) {
        Some((Hazard::Deadlock, version)) => return Err(Waiting::deadlock(version)),
        Some((Hazard::Stall, _)) | None if minds_stops => {}
        _ => return Ok(Clearance { cri, log: None }),
    }
    let containers = cri.list_containers().await.map_err(Waiting::no_containerd)?;
    let Some(longest_grace) = longest_grace(&containers) else {
        return Ok(Clearance { cri, log: None });
    };
    let pid = cri.0.server_pid().await.map_err(Waiting::no_containerd)?;
    let log = ContainerdLog::open(pid).map_err(Waiting::no_log)?;
    let mut log = StopLog { log, stops: Stops::default(), longest_grace };
    log.until_none(&cri, report).await.map_err(Waiting::no_log)?;
    Ok(Clearance { cri, log: Some(log) })
}

/// `None` if no container runs, so that none can be in its grace period.
fn longest_grace(containers: &[Container]) -> Option<Duration> {
    let has_no_process = [ContainerState::CONTAINER_CREATED, ContainerState::CONTAINER_EXITED];
    let grace = |container: &Container| {
        let seconds = container.annotations.get(GRACE_ANNOTATION).and_then(|it| it.parse().ok());
        Duration::from_secs(seconds.unwrap_or(0)).max(LEAST_GRACE)
    };
    let is_running =
        |it: &&Container| !it.state.enum_value().is_ok_and(|state| has_no_process.contains(&state));
    containers.iter().filter(is_running).map(grace).max()
}

pub(super) struct StopLog {
    log: ContainerdLog,
    stops: Stops,
    longest_grace: Duration,
}

impl StopLog {
    /// The last look, while hanging up still does no harm.
    pub async fn confirm(&mut self) -> Result<()> {
        self.catch_up().await?;
        if self.obstacle().is_some() {
            bail!("a stop began while the plugin was connecting");
        }
        Ok(())
    }

    async fn until_none(&mut self, cri: &Cri, report: &impl Fn(Waiting)) -> Result<()> {
        loop {
            self.read_to_marker(cri).await?;
            if self.obstacle().is_none() {
                return Ok(());
            }
            while let Some(obstacle) = self.obstacle() {
                report(Waiting::behind(&obstacle, self.longest_grace));
                self.read_within(Duration::from_secs(1)).await?;
            }
        }
    }

    fn obstacle(&self) -> Option<Obstacle> {
        self.stops.obstacle(self.longest_grace, SystemTime::now())
    }

    /// Asks for the stop of a container that cannot exist, which takes no lock. Its line proves that
    /// this is containerd's log, that it shows stops as we expect, and that it is up to date.
    async fn read_to_marker(&mut self, cri: &Cri) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let marker = format!("{MARKER}{}", now.as_nanos());
        match cri.stop_container(&marker).await {
            // Some releases say that there is no such container.
            Err(error) if error.code().is_none() => return Err(error.into()),
            _ => {}
        }
        let reading = async {
            while !self.stops.has_marker(&marker) && self.read_within(SILENCE).await? {}
            anyhow::Ok(())
        };
        timeout(MARKER_DEADLINE, reading).await.unwrap_or(Ok(()))?;
        if !self.stops.has_marker(&marker) {
            bail!("it does not show stops");
        }
        Ok(())
    }

    async fn catch_up(&mut self) -> Result<()> {
        let reading = async {
            while self.read_within(Duration::from_millis(1)).await? {}
            Ok(())
        };
        timeout(CATCH_UP_DEADLINE, reading).await.context("containerd's log grows too fast")?
    }

    /// Returns whether the log had more.
    async fn read_within(&mut self, patience: Duration) -> Result<bool> {
        let mut buffer = vec![0; 64 << 10];
        let Ok(length) = timeout(patience, self.log.read(&mut buffer)).await else {
            return Ok(false);
        };
        self.stops.push(&buffer[..length?], SystemTime::now());
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn each_release_has_its_hazard() {
        for (versions, hazard) in [
            (["v1.7.0", "1.7.2-0ubuntu1~22.04.1", "v1.7.15-k3s1"], Hazard::Deadlock),
            (["v1.7.16", "1.7.25", "v2.0.2"], Hazard::None),
            (["v1.7.26", "v2.0.3", "v2.4.2"], Hazard::Stall),
        ] {
            for version in versions {
                assert_eq!(Hazard::of(version.parse().unwrap()), hazard, "{version}");
            }
        }
    }

    #[test]
    fn only_a_container_that_may_run_can_be_in_a_grace_period() {
        let container = |state: ContainerState, grace: &str| Container {
            state: state.into(),
            annotations: [(GRACE_ANNOTATION.to_owned(), grace.to_owned())].into(),
            ..Container::default()
        };
        let containers = [
            container(ContainerState::CONTAINER_EXITED, "9000"),
            container(ContainerState::CONTAINER_RUNNING, "soon"),
            container(ContainerState::CONTAINER_UNKNOWN, "3600"),
        ];
        assert_eq!(
            [1, 2, 3].map(|count| longest_grace(&containers[..count])),
            [None, Some(LEAST_GRACE), Some(Duration::from_secs(3600))]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn the_last_look_sees_a_stop_that_began_after_the_clearance() {
        const START: &str = "msg=\"starting containerd\"\n";
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, START).unwrap();
        let log = ContainerdLog::of_file(file.path()).unwrap();
        let mut log = StopLog { log, stops: Stops::default(), longest_grace: LEAST_GRACE };
        log.confirm().await.unwrap();
        let stop = r#"msg="StopContainer for \"a1\" with timeout 100 (s)""#;
        fs::write(&file, format!("{START}{stop}\n")).unwrap();
        assert!(log.confirm().await.is_err());
    }
}
