//! Hands each call to the task of its container, and finds the containers that were missed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use std::{fs, mem};

use cgward_guard::apply::intent;
use cgward_host::LiveHost;
use cgward_host::plugin_status::{CONTAINERS, PluginMode};
use cgward_inventory::pods;
use cgward_policy::pods::State;
use cgward_proto::containerd::CRI_NAMESPACE;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::announcer::Announcer;
use super::container::{self, Step};
use super::link::Job;
use super::shared::Shared;
use super::wind_up::wind_up;
use crate::report::note;

/// containerd sends events only once it has read our answer to `Synchronize`. A container that
/// starts before then is in the list that is taken after this pause.
const ADOPTION_DELAY: Duration = Duration::from_secs(1);
const MODE_POLL: Duration = Duration::from_secs(5);

/// A task for each container, by its id.
struct Worker {
    shared: Rc<Shared>,
    tasks: RefCell<BTreeMap<String, ContainerTask>>,
}

struct ContainerTask {
    steps: mpsc::UnboundedSender<Step>,
    ended: JoinHandle<()>,
}

pub(super) async fn run(
    mut jobs: mpsc::UnboundedReceiver<Job>,
    mut announcer: Announcer,
    address: Option<PathBuf>,
) {
    let shared = Rc::new(Shared::new(announcer.args.nri_enforce, address));
    let worker = Rc::new(Worker { shared, tasks: RefCell::default() });
    let mut adopting: Option<JoinHandle<()>> = None;
    let mut polls = interval(MODE_POLL);
    polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let job = tokio::select! {
            job = jobs.recv() => job,
            _ = polls.tick() => match announcer.follow_mode() {
                // The containers that started under audit were left as they were.
                Some(PluginMode::Enforcing) => Some(Job::AdoptAll),
                _ => continue,
            },
        };
        let Some(job) = job else { return };
        match job {
            Job::Call(call) => worker.send(&call.notice.container.id.clone(), Step::Call(call)),
            Job::Forget(id) => worker.forget(&id),
            Job::AdoptAll => {
                worker.shared.disconnect();
                adopting
                    .replace(spawn_local(worker.clone().adopt_all()))
                    .inspect(JoinHandle::abort);
            }
            Job::Publish(waiting) => announcer.publish(waiting),
            Job::Finish(done) => {
                adopting.inspect(JoinHandle::abort);
                // Calls that come from now on are answered at once.
                drop(jobs);
                let tasks = mem::take(&mut *worker.tasks.borrow_mut());
                let recover = async || drop(intent::recover(&LiveHost::SHIM, false).await);
                wind_up(tasks.into_values().map(|task| task.ended).collect(), recover).await;
                let _ = done.send(());
                return;
            }
        }
    }
}

/// Where a container's plan is saved. `None` for an id that is not a file's name.
pub(super) fn directory_of(id: &str) -> Option<PathBuf> {
    let is_name = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_name.then(|| Path::new(CONTAINERS).join(id))
}

impl Worker {
    fn send(&self, id: &str, step: Step) {
        let Some(directory) = directory_of(id) else { return };
        let start = || {
            let (steps, queue) = mpsc::unbounded_channel();
            ContainerTask {
                steps,
                ended: spawn_local(container::follow(
                    self.shared.clone(),
                    id.to_owned(),
                    directory,
                    queue,
                )),
            }
        };
        let _ = self.tasks.borrow_mut().entry(id.to_owned()).or_insert_with(start).steps.send(step);
    }

    fn forget(&self, id: &str) {
        let task = self.tasks.borrow_mut().remove(id);
        let Some(directory) = directory_of(id) else { return };
        let ended = task.map(|task| task.ended);
        spawn_local(async move {
            if let Some(ended) = ended {
                let _ = ended.await;
            }
            let _ = fs::remove_dir_all(directory);
        });
    }

    /// containerd starts NRI before it serves its own API, so this tries until that answers.
    async fn adopt_all(self: Rc<Self>) {
        let mut known: BTreeSet<String> = self.tasks.borrow().keys().cloned().collect();
        let saved = fs::read_dir(CONTAINERS).into_iter().flatten().flatten();
        known.extend(saved.filter_map(|entry| entry.file_name().into_string().ok()));
        let mut pause = ADOPTION_DELAY;
        let (sources, pods) = loop {
            sleep(pause).await;
            let sources = self.shared.sources().await;
            match pods::list(&sources).await {
                Ok(pods) => break (sources, pods),
                Err(error) => {
                    note(&format!("NRI: cannot list the running containers yet: {error:#}"))
                }
            }
            self.shared.disconnect();
            pause = (2 * pause).min(Duration::from_secs(30));
        };
        let containers = pods.iter().flat_map(|pod| &pod.containers);
        for container in containers.filter(|container| container.state != State::Exited) {
            known.remove(&container.id);
            self.send(&container.id, Step::Adopt);
        }
        // A container that has no task and is yet to start gets its plan again when it does.
        let has_task = |id| sources.bundle(CRI_NAMESPACE, id).is_some_and(|it| sources.exists(&it));
        known.iter().filter(|id| !has_task(id)).for_each(|id| self.forget(id));
    }
}
