//! Takes one container through its steps, in the order in which containerd reported them.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use anyhow::{Context, Result};
use cgward_guard::container::{RunningContainer, RuntimeOptions};
use cgward_guard::lifecycle::{FollowedContainer, Identity, Sandbox, Verdict};
use cgward_host::Host;
use cgward_host::LiveHost;
use cgward_host::bundle_state::BundleState;
use cgward_inventory::Sources;
use cgward_node::root::file_name;
use cgward_nri::Changes;
use cgward_nri::api::Event;
use cgward_policy::config::Rule;
use cgward_policy::event::Event as Recorded;
use cgward_policy::finding::Subject;
use cgward_policy::spec::{Edits, Spec};
use cgward_policy::verdict::Note;
use cgward_proto::containerd::CRI_NAMESPACE;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::convert;
use super::link::{Call, Reply};
use super::shared::Shared;
use crate::report::note;

/// containerd does not report an update that has failed. One that it has not confirmed by then is
/// taken to have.
const UPDATE_DEADLINE: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(30);

pub(super) enum Step {
    Call(Box<Call>),
    /// It may be running.
    Adopt,
}

struct Container {
    shared: Rc<Shared>,
    id: String,
    directory: PathBuf,
    /// Zero until it is known to have been started.
    pid: i32,
    followed: Option<FollowedContainer>,
    /// When to adopt it, unless a step makes that needless first.
    adopt_at: Option<Instant>,
    /// Its last adoption failed, and the record says so.
    is_retrying: bool,
}

/// Ends when its queue is closed.
pub(super) async fn follow(
    shared: Rc<Shared>,
    id: String,
    directory: PathBuf,
    mut steps: mpsc::UnboundedReceiver<Step>,
) {
    let mut container = Container {
        shared: shared.clone(),
        id,
        directory,
        pid: 0,
        followed: None,
        adopt_at: None,
        is_retrying: false,
    };
    loop {
        let adopt_at = container.adopt_at;
        let turn = async {
            sleep_until(adopt_at?).await;
            shared.adoptions.acquire().await.ok()
        };
        tokio::select! {
            biased;
            step = steps.recv() => match step {
                None => return,
                Some(Step::Adopt) => {
                    container.adopt_at.get_or_insert_with(Instant::now);
                }
                Some(Step::Call(call)) => {
                    let subject = convert::subject_of(&call.notice);
                    if let Err(error) = Box::pin(container.take(*call)).await {
                        container.call_failed(subject, &error);
                    }
                }
            },
            Some(_turn) = turn => match Box::pin(container.adopt()).await {
                Ok(()) => container.is_retrying = false,
                Err(error) => container.adoption_failed(&error),
            },
        }
    }
}

impl Container {
    async fn take(&mut self, Call { event, notice, sees_unified, reply }: Call) -> Result<()> {
        let (sources, sandbox_pid) = (self.shared.sources().await, notice.pod.pid.cast_signed());
        let sandbox = || under_stock_shim(&sources, &notice.pod.id, sandbox_pid);
        self.note_pid(notice.container.pid);
        let unchanged = |_: &Edits| Changes::default();
        if event == Event::START_CONTAINER {
            let Some((created, runtime)) = under_stock_shim(&sources, &self.id, self.pid)? else {
                return leave_alone(reply);
            };
            let (spec, pid) = (created.spec, self.pid);
            self.adopt_at = None;
            let answer = killing_if_refused(pid, answer(reply, unchanged));
            let describe = self.describer();
            self.followed(&spec, &runtime).await?.start(spec, pid, describe, answer).await;
            self.retry_if_unsure();
            return Ok(());
        }
        if event == Event::CREATE_CONTAINER {
            // A sandbox that has ended can start no container, and shows no shim.
            let Some((sandbox, runtime)) = sandbox()? else {
                return leave_alone(reply);
            };
            let (path, spec) = (sandbox.spec.cgroups_path, convert::spec_of(&notice));
            self.followed(&spec, &runtime).await?.create(
                Sandbox { cgroups_path: &path, pid: sandbox_pid },
                convert::shared_mounts(&notice),
                sees_unified,
                answer(reply, |edits| convert::create_changes(&spec.resources, edits)),
            );
            return Ok(());
        }
        let is_adoption_due = self.adopt_at.is_some_and(|at| at <= Instant::now());
        if self.pid != 0
            && (self.followed.is_none() || is_adoption_due)
            && event == Event::UPDATE_CONTAINER
        {
            self.adopt().await?;
        }
        if self.followed.is_none() {
            let Some((_, runtime)) = sandbox()? else { return leave_alone(reply) };
            self.followed(&convert::spec_of(&notice), &runtime).await?;
            self.adopt_at = (self.pid != 0).then(Instant::now);
        }
        let describe = self.describer();
        let Some(followed) = &mut self.followed else { return leave_alone(reply) };
        let asked = followed.asked();
        match event {
            Event::UPDATE_CONTAINER => {
                let request = convert::resources_of(&notice.resources);
                followed.update(
                    &request,
                    answer(reply, |edits| convert::update_changes(&request, &asked, edits)),
                );
                self.adopt_at = (self.pid != 0).then(|| Instant::now() + UPDATE_DEADLINE);
            }
            Event::POST_UPDATE_CONTAINER => {
                let spec = describe().await?.spec;
                followed.updated(spec, describe, answer(reply, unchanged)).await;
                self.adopt_at.take_if(|at| *at > Instant::now());
                self.retry_if_unsure();
            }
            _ => return leave_alone(reply),
        }
        Ok(())
    }

    async fn adopt(&mut self) -> Result<()> {
        self.adopt_at = None;
        let sources = self.shared.sources().await;
        if self.pid == 0 {
            // Without a pid it is yet to be started, which containerd will report.
            self.pid = sources.pid_of(CRI_NAMESPACE, &self.id).await?.unwrap_or(0);
        }
        let Some((_, runtime)) = under_stock_shim(&sources, &self.id, self.pid)? else {
            return Ok(());
        };
        let describe = self.describer();
        let container = describe().await?;
        // `ctr` can run containers in CRI's namespace too, and NRI reports nothing of those.
        let Subject { pod, container: name, .. } = &container.spec.subject;
        if pod.is_some() && name.as_deref() != Some("sandbox") {
            self.followed(&container.spec, &runtime).await?.adopt(&container, describe).await;
            self.retry_if_unsure();
        }
        Ok(())
    }

    fn describer(&self) -> impl AsyncFn() -> io::Result<RunningContainer> + use<> {
        let (shared, id, pid) = (self.shared.clone(), self.id.clone(), self.pid);
        async move || {
            let described = async { shared.sources().await.stored(CRI_NAMESPACE, &id, pid).await };
            let described = async {
                described.await.map(|(it, _)| RunningContainer { plugin_runs: true, ..it })
            };
            described.await.map_err(|error| io::Error::other(format!("{error:#}")))
        }
    }

    fn retry_if_unsure(&mut self) {
        if self.followed.as_ref().is_some_and(|followed| followed.is_unsure) {
            self.shared.disconnect();
            self.adopt_at.get_or_insert(Instant::now() + RETRY);
        }
    }

    async fn followed(
        &mut self,
        spec: &Spec,
        runtime: &RuntimeOptions,
    ) -> Result<&mut FollowedContainer> {
        let followed = match self.followed.take() {
            Some(followed) => followed,
            None => {
                fs::create_dir_all(&self.directory)
                    .context("cannot make a directory for its plan")?;
                let identity =
                    Identity { namespace: CRI_NAMESPACE, id: &self.id, directory: &self.directory };
                self.shared.guard.follow(identity, spec, runtime).await
            }
        };
        Ok(self.followed.insert(followed))
    }

    fn note_pid(&mut self, pid: u32) {
        if pid != 0 {
            self.pid = pid.cast_signed();
        }
    }

    fn has_ended(&self) -> bool {
        self.pid != 0 && LiveHost::SHIM.has_exited(self.pid)
    }

    fn call_failed(&mut self, subject: Subject, error: &anyhow::Error) {
        if self.has_ended() {
            self.adopt_at = None;
            return;
        }
        self.shared.disconnect();
        record_unknown(&self.id, subject, error);
        if self.pid != 0 {
            self.adopt_at = Some(Instant::now() + RETRY);
        }
    }

    fn adoption_failed(&mut self, error: &anyhow::Error) {
        if self.has_ended() {
            return;
        }
        self.shared.disconnect();
        if !std::mem::replace(&mut self.is_retrying, true) {
            record_unknown(&self.id, Spec::default().subject_in(CRI_NAMESPACE, &self.id), error);
        }
        self.adopt_at = Some(Instant::now() + RETRY);
    }
}

fn record_unknown(id: &str, subject: Subject, error: &anyhow::Error) {
    let mut unknown =
        Note::unknown(Rule::Verify.id(), &format!("the plugin could not check it: {error:#}"));
    note(&format!("{subject}: {}", unknown.finding.message));
    unknown.finding.subject = Some(subject);
    let _ = LiveHost::SHIM.record(&[Recorded::new(SystemTime::now(), id, unknown)]);
}

/// The task as it was created, and its runtime, if the stock shim runs it with a runtime like runc.
/// `None` under cgward's own shim, which applies the rules itself, and for a task that has ended.
fn under_stock_shim(
    sources: &Sources,
    id: &str,
    pid: i32,
) -> Result<Option<(RunningContainer, RuntimeOptions)>> {
    let shim = sources.shim_of(pid).and_then(|pid| fs::read_link(format!("/proc/{pid}/exe")).ok());
    if !shim.is_some_and(|shim| file_name(&shim).starts_with("containerd-shim-runc")) {
        return Ok(None);
    }
    let (created, _) = sources.created(CRI_NAMESPACE, id)?.context("its bundle was not found")?;
    let bundle = created.bundle.as_deref().context("its bundle was not found")?;
    let runtime = RuntimeOptions::of_bundle(sources.host, bundle)?;
    // Someone may have put our shim in the stock one's place.
    let is_ours = BundleState::load(sources.host, bundle)?.is_some();
    Ok((!is_ours && runtime.sandboxed_runtime("").is_none()).then_some((created, runtime)))
}

/// A reply that is dropped instead counts as a check that failed.
fn leave_alone(reply: Reply) -> Result<()> {
    let _ = reply.send(Ok(Changes::default()));
    Ok(())
}

fn answer(reply: Reply, changes: impl FnOnce(&Edits) -> Changes) -> impl FnOnce(Verdict) -> bool {
    move |verdict| {
        reply.send(verdict.map(|edits| changes(&edits)).map_err(|it| it.to_string())).is_ok()
    }
}

/// The stock shim ends a refused container by killing what is in its cgroup. A process that was
/// refused for being elsewhere would wait for ever, and keep its bundle mounted.
fn killing_if_refused(
    pid: i32,
    answer: impl FnOnce(Verdict) -> bool,
) -> impl FnOnce(Verdict) -> bool {
    move |verdict| {
        // Opened before the answer, after which the pid may become another process's.
        let refused = Pid::from_raw(pid.max(0)).filter(|_| verdict.is_err());
        let refused = refused.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let is_heeded = answer(verdict);
        if let Some(process) = refused.filter(|_| is_heeded) {
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
        is_heeded
    }
}
