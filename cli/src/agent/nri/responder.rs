//! Answers each of containerd's calls in time whatever the worker does.
//!
//! One lock in containerd covers every NRI call, so each pod on the node waits while we do. Nothing
//! here touches a file or the bus once the plugin is connected.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use cgward_node::Version;
use cgward_nri::api::{Configuration, Event, Notice};
use cgward_nri::{Changes, Plugin};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::clearance::StopLog;
use super::link::{Call, Job, Link};

/// After this many late verdicts in a row, the node is slow and not one call. Each call then waits
/// only briefly, until a verdict has come in time again.
const LATE_IN_A_ROW: u32 = 3;
const BRIEFLY: Duration = Duration::from_millis(200);

/// How far one connection has come.
#[derive(Default)]
pub(super) struct Progress {
    pub synchronized: Cell<Option<SystemTime>>,
    pub is_called: Cell<bool>,
}

pub(super) struct Responder<'a> {
    link: &'a Link,
    progress: &'a Progress,
    /// Until the last look at it.
    log: Option<StopLog>,
    patience: Duration,
    late_in_a_row: u32,
    sees_unified: bool,
}

impl<'a> Responder<'a> {
    pub fn new(link: &'a Link, progress: &'a Progress, log: Option<StopLog>) -> Self {
        Self {
            link,
            progress,
            log,
            patience: Duration::ZERO,
            late_in_a_row: 0,
            sees_unified: false,
        }
    }
}

impl Plugin for Responder<'_> {
    const NAME: &'static str = "cgward";
    /// Late, so that it checks what the other plugins have made of a container.
    const INDEX: &'static str = "90";

    async fn configure(&mut self, configuration: &Configuration) -> Result<(), String> {
        let told = u64::try_from(configuration.request_timeout).ok().filter(|&millis| millis > 0);
        let limit =
            told.map_or(Duration::from_secs(self.link.args.nri_timeout), Duration::from_millis);
        // The rest is for the way there and back, on a node that is short of CPU.
        self.patience = limit / 2;
        self.sees_unified = Version::find(&configuration.runtime_version) >= Some(Version(2, 2, 0));
        // containerd takes plugins one at a time, so the clearance may be old by now.
        let Some(mut log) = self.log.take() else { return Ok(()) };
        log.confirm().await.map_err(|error| format!("{error:#}"))
    }

    fn synchronized(&mut self) {
        self.progress.synchronized.set(Some(SystemTime::now()));
        self.link.report(None);
        let _ = self.link.jobs.send(Job::AdoptAll);
    }

    fn missed(&mut self) {
        self.progress.is_called.set(true);
        self.link.health.send_modify(|health| health.failed += 1);
    }

    async fn handle(&mut self, event: Event, notice: Notice) -> Result<Changes, String> {
        self.progress.is_called.set(true);
        if matches!(event, Event::STOP_CONTAINER | Event::REMOVE_CONTAINER) {
            let _ = self.link.jobs.send(Job::Forget(notice.container.id.clone()));
            return Ok(Changes::default());
        }
        let (reply, mut verdict) = oneshot::channel();
        let _ = self.link.jobs.send(Job::Call(Box::new(Call {
            event,
            notice,
            sees_unified: self.sees_unified,
            reply,
        })));
        let patience = if self.late_in_a_row < LATE_IN_A_ROW {
            self.patience
        } else {
            self.patience.min(BRIEFLY)
        };
        let (answer, is_late) = match timeout(patience, &mut verdict).await {
            Ok(answer) => (answer.ok(), false),
            Err(_) => {
                // From here on the worker learns that it is late, so a verdict counts on both sides
                // or on neither.
                verdict.close();
                let answer = verdict.try_recv().ok();
                let is_late = answer.is_none();
                (answer, is_late)
            }
        };
        self.late_in_a_row = if is_late { self.late_in_a_row.saturating_add(1) } else { 0 };
        self.link.health.send_modify(|health| match answer {
            Some(_) => health.in_time += 1,
            None if is_late => health.late += 1,
            None => health.failed += 1,
        });
        answer.unwrap_or(Ok(Changes::default()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::{mpsc, watch};
    use tokio::time::Instant;

    use super::*;
    use crate::agent::nri::{Args, Health};

    fn link() -> (Link, mpsc::UnboundedReceiver<Job>) {
        let (jobs, queue) = mpsc::unbounded_channel();
        let args = Args {
            nri: true,
            nri_enforce: true,
            nri_socket: "/s".into(),
            nri_timeout: 2,
            nri_no_wait: false,
        };
        (Link::new(args, jobs, watch::Sender::default()), queue)
    }

    async fn configured<'a>(link: &'a Link, progress: &'a Progress) -> Responder<'a> {
        let mut responder = Responder::new(link, progress, None);
        responder.configure(&Configuration::default()).await.unwrap();
        responder
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_the_worker_drops_or_never_gets_has_failed() {
        let ((link, mut queue), progress) = (link(), Progress::default());
        let mut responder = configured(&link, &progress).await;
        let call = responder.handle(Event::START_CONTAINER, Notice::default());
        let (dropped, ()) = tokio::join!(call, async { drop(queue.recv().await) });
        drop(queue);
        let unsent = responder.handle(Event::START_CONTAINER, Notice::default()).await;
        assert_eq!([dropped, unsent], [Ok(Changes::default()), Ok(Changes::default())]);
        assert_eq!(*link.health.borrow(), Health { failed: 2, ..Health::default() });
    }

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_does_not_answer_holds_up_no_call() {
        let ((link, mut queue), progress) = (link(), Progress::default());
        let mut responder = configured(&link, &progress).await;
        let mut waits = Vec::new();
        for _ in 0..5 {
            let began = Instant::now();
            assert_eq!(
                responder.handle(Event::START_CONTAINER, Notice::default()).await,
                Ok(Changes::default())
            );
            waits.push(began.elapsed().as_millis());
            let Some(Job::Call(call)) = queue.recv().await else { panic!("no call was passed on") };
            assert!(call.reply.send(Err("too late".into())).is_err());
        }
        assert_eq!((waits, link.health.borrow().late), (vec![1000, 1000, 1000, 200, 200], 5));
    }
}
