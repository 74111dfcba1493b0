//! Playing containerd's part towards a shim, for the calls and inputs that CRI never sends.

mod bundle;
mod events;

use std::time::Duration;

use anyhow::{Context, Result};
use containerd_shim_protos::api::*;
use containerd_shim_protos::bootstrap_api::BootstrapParams;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::ttrpc::{self, Code};
use serde_json::json;
use tempfile::TempDir;

pub use self::bundle::{Bundle, mount};
pub use self::events::EventLog;
use crate::cri::{Pod, Shim};
use crate::guest::Forward;
use crate::trial::Trial;

/// Keeps these containers and their events apart from CRI's.
const NAMESPACE: &str = "direct";
const CONTAINERD: &str = "/run/containerd/containerd.sock";
const TIMEOUT: Duration = Duration::from_secs(90);

/// A call's failure, as the shim reported it.
#[derive(Debug)]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:?}: {}", self.code, self.message)
    }
}

impl std::error::Error for Failure {}

pub type Answer<T> = Result<T, Failure>;

pub fn any(type_url: &str, value: impl Into<Vec<u8>>) -> Any {
    Any { type_url: type_url.into(), value: value.into(), ..Any::default() }
}

/// A running shim, and a connection to its Task service.
pub struct Tasks {
    client: ttrpc::Client,
    service: &'static str,
    _forward: (Forward, TempDir),
}

/// A request that names a container and, if it has the field, one of its processes.
macro_rules! request {
    ($kind:ident, $id:expr $(, $field:ident: $value:expr)*) => {
        &$kind { id: $id.into(), $($field: $value.into(),)* ..Default::default() }
    };
}

fn program(shim: Shim) -> &'static str {
    match shim {
        Shim::Stock => "containerd-shim-runc-v2",
        Shim::Cgward => "containerd-shim-cgward-v2",
    }
}

/// Runs `delete` in the bundle, as containerd does once a shim has died.
pub fn clean_up(t: &Trial, shim: Shim, bundle: &Bundle) -> Result<DeleteResponse> {
    let script = r#"cd "$1"; exec "$2" -namespace "$3" -id "$4" -address "$5" -bundle "$1" delete"#;
    let args = [&bundle.path, program(shim), NAMESPACE, &bundle.id, CONTAINERD];
    let reply = t.bytes_from(script, &args).with_context(|| format!("{shim}'s delete failed"))?;
    Ok(DeleteResponse::parse_from_bytes(&reply)?)
}

impl Tasks {
    /// Runs `start` in the bundle, as containerd does. The shim's log goes to `shim.log` there.
    pub fn launch(t: &Trial, shim: Shim, bundle: &Bundle) -> Result<Self> {
        Self::launch_program(t, program(shim), bundle)
    }

    pub fn launch_program(t: &Trial, program: &str, bundle: &Bundle) -> Result<Self> {
        let script = r#"cd "$1"; mkfifo log; cat <>log >shim.log 2>&1 &
            echo $! >log-reader.pid; ulimit -Sn 1024
            TTRPC_ADDRESS=$5.ttrpc MAX_SHIM_VERSION=2 "$2" -namespace "$3" -id "$4" \
                -address "$5" -debug start <input >reply
            grep -aoE '/run/containerd/s/[0-9a-f]{64}' reply"#;

        let parameters = BootstrapParams {
            instance_id: bundle.id.clone(),
            namespace: NAMESPACE.into(),
            containerd_grpc_address: CONTAINERD.into(),
            containerd_ttrpc_address: format!("{CONTAINERD}.ttrpc"),
            ..Default::default()
        };
        // The stock shim of 2.4 no longer takes its parameters from the flags.
        let takes_protobuf = ["containerd-2.4", "bench"].contains(&t.node.name);
        let input = if takes_protobuf { parameters.write_to_bytes()? } else { vec![] };
        t.write(&bundle.file("input"), input)?;
        let socket =
            t.sh_with(script, &[&bundle.path, program, NAMESPACE, &bundle.id, CONTAINERD])?;
        let reply = t.read(bundle.file("reply"))?;
        // The reply is a bare address, JSON, or a protobuf whose first field is the version.
        let is_v2 = reply.starts_with("unix://")
            || reply.contains(r#""version":2"#)
            || reply.starts_with("\x08\x02");
        Self::connect_to(t, &socket, is_v2)
    }

    /// A second connection to the shim that containerd 1.x started for a pod.
    pub fn of_pod(pod: &Pod) -> Result<Self> {
        let bundle = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{}", pod.id);
        let address = pod.trial.read(format!("{bundle}/address"))?;
        Self::connect_to(pod.trial, address.trim_start_matches("unix://"), true)
    }

    fn connect_to(t: &Trial, socket: &str, is_v2: bool) -> Result<Self> {
        let directory = TempDir::with_prefix("cgward-lab")?;
        let local = directory.path().join("task.sock");
        let forward = t.forward(socket, &local)?;
        Ok(Self {
            client: ttrpc::Client::connect(&format!("unix://{}", local.display()))?,
            service: match is_v2 {
                true => "containerd.task.v2.Task",
                false => "containerd.task.v3.Task",
            },
            _forward: (forward, directory),
        })
    }

    pub fn call<R: Message>(&self, method: &str, request: &impl Message) -> Answer<R> {
        self.call_within(TIMEOUT, method, request)
    }

    pub fn call_within<R: Message>(
        &self,
        limit: Duration,
        method: &str,
        request: &impl Message,
    ) -> Answer<R> {
        let exchange = || {
            let response = self.client.request(ttrpc::Request {
                service: self.service.into(),
                method: method.into(),
                payload: request.write_to_bytes()?,
                timeout_nano: limit.as_nanos().try_into()?,
                ..Default::default()
            })?;
            R::parse_from_bytes(&response.payload).context("decoding the answer")
        };
        exchange().map_err(|error| match error.downcast_ref() {
            Some(ttrpc::Error::RpcStatus(status)) => {
                Failure { code: status.code(), message: format!("{method}: {}", status.message) }
            }
            _ => Failure { code: Code::UNAVAILABLE, message: format!("{method}: {error}") },
        })
    }

    fn command(&self, method: &str, request: &impl Message) -> Answer<()> {
        self.call::<Empty>(method, request).map(drop)
    }

    pub fn create(&self, request: &CreateTaskRequest) -> Answer<u32> {
        self.call("Create", request).map(|created: CreateTaskResponse| created.pid)
    }

    /// An empty `exec` names the container's init, here and below.
    pub fn start(&self, id: &str, exec: &str) -> Answer<u32> {
        let started = self.call("Start", request!(StartRequest, id, exec_id: exec));
        started.map(|started: StartResponse| started.pid)
    }

    pub fn run(&self, request: &CreateTaskRequest) -> Answer<u32> {
        self.create(request)?;
        self.start(&request.id, "")
    }

    /// Runs a container to its end, deletes it, and returns its exit code.
    pub fn complete(&self, request: &CreateTaskRequest) -> Answer<u32> {
        self.run(request)?;
        self.wait(&request.id, "")?;
        self.delete(&request.id, "")
    }

    pub fn add_exec(&self, request: &ExecProcessRequest) -> Answer<()> {
        self.command("Exec", request)
    }

    pub fn state(&self, id: &str, exec: &str) -> Answer<StateResponse> {
        self.call("State", request!(StateRequest, id, exec_id: exec))
    }

    pub fn status(&self, id: &str, exec: &str) -> Answer<Status> {
        self.state(id, exec).map(|state| state.status.enum_value_or_default())
    }

    pub fn wait(&self, id: &str, exec: &str) -> Answer<u32> {
        let exit = self.call("Wait", request!(WaitRequest, id, exec_id: exec));
        exit.map(|exit: WaitResponse| exit.exit_status)
    }

    pub fn kill(&self, id: &str, exec: &str, signal: u32, all: bool) -> Answer<()> {
        self.command("Kill", request!(KillRequest, id, exec_id: exec, signal: signal, all: all))
    }

    /// Returns the exit code.
    pub fn delete(&self, id: &str, exec: &str) -> Answer<u32> {
        let deleted = self.call("Delete", request!(DeleteRequest, id, exec_id: exec));
        deleted.map(|deleted: DeleteResponse| deleted.exit_status)
    }

    /// Kills a running container and deletes it.
    pub fn destroy(&self, id: &str) -> Answer<()> {
        self.kill(id, "", 9, false)?;
        self.wait(id, "")?;
        self.delete(id, "").map(drop)
    }

    pub fn pause(&self, id: &str) -> Answer<()> {
        self.command("Pause", request!(PauseRequest, id))
    }

    pub fn resume(&self, id: &str) -> Answer<()> {
        self.command("Resume", request!(ResumeRequest, id))
    }

    pub fn update(&self, id: &str, resources: &str) -> Answer<()> {
        let kind = "types.containerd.io/opencontainers/runtime-spec/1/LinuxResources";
        self.command(
            "Update",
            request!(UpdateTaskRequest, id, resources: Some(any(kind, resources))),
        )
    }

    pub fn pids(&self, id: &str) -> Answer<Vec<ProcessInfo>> {
        self.call("Pids", request!(PidsRequest, id)).map(|listed: PidsResponse| listed.processes)
    }

    pub fn stats(&self, id: &str) -> Answer<Any> {
        let stats = self.call("Stats", request!(StatsRequest, id));
        stats.map(|stats: StatsResponse| stats.stats.unwrap_or_default())
    }

    pub fn resize(&self, id: &str, exec: &str, width: u32, height: u32) -> Answer<()> {
        let request = request!(ResizePtyRequest, id, exec_id: exec, width: width, height: height);
        self.command("ResizePty", request)
    }

    pub fn close_stdin(&self, id: &str, exec: &str) -> Answer<()> {
        self.command("CloseIO", request!(CloseIORequest, id, exec_id: exec, stdin: true))
    }

    pub fn connect(&self, id: &str) -> Answer<ConnectResponse> {
        self.call("Connect", request!(ConnectRequest, id))
    }

    /// A shim that exits may not get to answer, so there is no answer to return.
    pub fn shut_down(&self) {
        let _ = self.command("Shutdown", request!(ShutdownRequest, ""));
    }
}

/// A request to run `script` in container `id`, with no stdio.
pub fn exec_request(id: &str, exec: &str, script: &str) -> ExecProcessRequest {
    let process =
        json!({"args": ["sh", "-c", script], "cwd": "/", "env": ["PATH=/bin"], "user": {}});
    let kind = "types.containerd.io/opencontainers/runtime-spec/1/Process";
    let spec = Some(any(kind, process.to_string()));
    request!(ExecProcessRequest, id, exec_id: exec, spec: spec).clone()
}
