//! `Create`: checks the request, mounts the rootfs, runs the runtime and verifies the cgroup.
//!
//! If a step fails, the earlier ones are undone.

use std::sync::Arc;

use cgward_guard::lifecycle::Admission;
use cgward_host::cgroup::Cgroup;
use containerd_shim_protos::api::CreateTaskRequest;
use containerd_shim_protos::events::task::{TaskCreate, TaskIO};
use containerd_shim_protos::topics::TASK_CREATE_EVENT_TOPIC;

use super::process::Process;
use super::{Container, Shared};
use crate::bundle::Bundle;
use crate::deadline::Deadline;
use crate::error::{Code, Error, Result};
use crate::launch::check_identifier;
use crate::options::Options;
use crate::reaper::{self, Child};
use crate::rpc::Call;
use crate::runtime::{Checkpoint, Launch, Runtime};
use crate::spec::Spec;
use crate::{rootfs, stdio};

impl Container {
    pub async fn create(
        shared: &Arc<Shared>,
        request: CreateTaskRequest,
        call: &Call,
    ) -> Result<Arc<Self>> {
        let container = Arc::new(Self::admit(shared, &request).await?);
        let child = match container.build(&request, call).await {
            Ok(child) => child,
            Err(error) => {
                container.discard().await;
                return Err(error);
            }
        };
        let io = TaskIO {
            stdin: request.stdin,
            stdout: request.stdout,
            stderr: request.stderr,
            terminal: request.terminal,
            ..TaskIO::default()
        };
        let event = TaskCreate {
            container_id: request.id,
            bundle: request.bundle,
            rootfs: request.rootfs,
            io: Some(io).into(),
            checkpoint: request.checkpoint,
            pid: container.pid(),
            ..TaskCreate::default()
        };
        shared.events.publish(TASK_CREATE_EVENT_TOPIC, &event);
        if let Some(child) = child {
            container.supervise(child);
        }
        Ok(container)
    }

    /// Makes every check that is possible before anything is mounted or run.
    async fn admit(shared: &Arc<Shared>, request: &CreateTaskRequest) -> Result<Self> {
        let id = &request.id;
        check_identifier("the container id", id)?;
        let bundle = Bundle::at(&request.bundle);
        if !bundle.path().is_absolute() {
            let path = &request.bundle;
            return Err(Error::invalid(format_args!(
                "the bundle {path:?} is not an absolute path"
            )));
        }
        let mut options = Options::from_any(request.options.as_ref())?;
        let stdio = stdio::Request::new(
            &request.stdin,
            &request.stdout,
            &request.stderr,
            request.terminal,
        )?;
        let spec = bundle.read_spec()?;
        let parsed = Spec::parse(&spec)?;

        let admission = Admission {
            namespace: &shared.namespace,
            id,
            bundle: bundle.path(),
            spec: &spec,
            systemd_cgroup: options.systemd_cgroup,
            runtime_is_crun: crate::runtime::is_crun(&options),
            runtime_is_sandboxed: crate::runtime::is_sandboxed(&options),
        };
        let guard = Box::pin(shared.guard.admit(admission)).await.map_err(Error::failed)?;
        options.systemd_cgroup = guard.systemd_cgroup();

        bundle.save_options(&options)?;
        if let Some(binary) = &shared.binary {
            bundle.ensure_shim_binary_path(binary)?;
        }
        Ok(Self {
            id: id.clone(),
            runtime: Runtime::new(&options, &shared.namespace, id, &bundle),
            bundle,
            shared: shared.clone(),
            guard,
            has_own_pid_namespace: parsed.has_own_pid_namespace(),
            has_mounts: !request.rootfs.is_empty(),
            is_from_cri: parsed.is_from_cri(),
            restore_from: (!request.checkpoint.is_empty()).then(|| Checkpoint {
                image: request.checkpoint.clone(),
                parent: request.parent_checkpoint.clone(),
            }),
            init: Arc::new(Process::new(stdio)),
            execs: Default::default(),
            live_execs: Default::default(),
            cgroup: Default::default(),
            statistics: Default::default(),
            oom: Default::default(),
            sent_signal: Default::default(),
            has_ended_by_oom: Default::default(),
            changes: Default::default(),
            is_deleted: Default::default(),
        })
    }

    async fn build(&self, request: &CreateTaskRequest, call: &Call) -> Result<Option<Child>> {
        rootfs::mount(&request.rootfs, self.bundle.path(), call.deadline).await?;
        let child = match self.restore_from {
            Some(_) => None,
            None => Some(self.spawn_init(Launch::Create, call.deadline).await?),
        };
        // containerd has given up on this call, so it would never start or delete the container.
        if call.is_abandoned() {
            return Err(Error::new(Code::CANCELLED, "containerd stopped waiting"));
        }
        Ok(child)
    }

    /// Has the runtime create init, and the guard verify its cgroup. On failure, the caller must
    /// call [`Self::force_delete`].
    pub(super) async fn spawn_init(&self, launch: Launch<'_>, deadline: Deadline) -> Result<Child> {
        let pid_file = self.bundle.init_pid_file();
        let (child, streams) =
            self.spawn(&self.id, &self.init, launch, &pid_file, deadline).await?;
        let is_restored = matches!(launch, Launch::Restore(_));
        if let Err(refusal) = Box::pin(self.guard.confirm(child.pid, is_restored)).await {
            let _ = reaper::send_signal(child.pid, libc::SIGKILL);
            return Err(Error::failed(refusal));
        }
        self.init.attach(child.pid, streams);
        Ok(child)
    }

    /// Records init's cgroup, and starts watching for its OOM kills and its exit.
    pub(super) fn supervise(self: &Arc<Self>, child: Child) {
        match Cgroup::of_pid(child.pid) {
            Ok(cgroup) => {
                self.watch_for_kills(child.pid, &cgroup);
                self.cgroup.get_or_init(|| cgroup);
            }
            Err(error) => log::warn!("find the cgroup of {}: {error}", self.id),
        }
        tokio::spawn(self.clone().monitor_init(child));
    }

    pub(super) async fn force_delete(&self) {
        if !self.runtime.is_known_to_be_deleted()
            && let Err(error) = self.runtime.force_delete(Deadline::for_cleanup()).await
        {
            log::warn!("clean up {}: {error}", self.id);
        }
    }

    async fn discard(&self) {
        self.guard.release();
        self.force_delete().await;
        if let Err(error) = self.unmount().await {
            log::warn!("clean up {}: {error}", self.id);
        }
    }

    pub(super) async fn unmount(&self) -> Result<()> {
        if self.has_mounts { rootfs::unmount(self.bundle.path()).await } else { Ok(()) }
    }
}
