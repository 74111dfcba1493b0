//! The Task service over ttrpc: decodes each call, and runs it in a task of its own.

use std::collections::{BTreeMap, HashMap};
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use containerd_shim_protos::api;
use futures_util::FutureExt;
use protobuf::Message;
use tokio::sync::watch;
use ttrpc::asynchronous::{MethodHandler, TtrpcContext};
use ttrpc::{Request, Response, get_status};

use crate::deadline::Deadline;
use crate::error::{Code, Context, Error, Result};
use crate::service::Service;
use crate::sync::lock;

/// The two versions have the same calls. containerd can use v3 whatever the handshake offered.
const SERVICES: [&str; 2] = ["containerd.task.v2.Task", "containerd.task.v3.Task"];

/// The timeout of a call that sets none. It is long enough to checkpoint a large container.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// One call in progress. It runs to its end even when its caller stops waiting.
pub struct Call {
    pub deadline: Deadline,
    caller: watch::Sender<()>,
    /// Its key in [`PENDING`].
    number: u64,
}

/// The method and the start of each call in progress.
static PENDING: Mutex<BTreeMap<u64, (&str, Instant)>> = Mutex::new(BTreeMap::new());

/// Each call in progress, the oldest first, such as `Wait for 12 s`.
pub fn pending_calls() -> Vec<String> {
    let describe =
        |(method, began): &(&str, Instant)| format!("{method} for {} s", began.elapsed().as_secs());
    lock(&PENDING).values().map(describe).collect()
}

impl Drop for Call {
    fn drop(&mut self) {
        lock(&PENDING).remove(&self.number);
    }
}

impl Call {
    fn begin(method: &'static str, deadline: Deadline, caller: watch::Sender<()>) -> Self {
        let mut pending = lock(&PENDING);
        let number = pending.last_key_value().map_or(0, |(last, _)| last + 1);
        pending.insert(number, (method, Instant::now()));
        Self { deadline, caller, number }
    }

    /// Whether the caller timed out or disconnected, and so will never see the answer.
    pub fn is_abandoned(&self) -> bool {
        self.caller.is_closed()
    }

    /// Awaits `future`, or fails as soon as the caller stops waiting.
    pub async fn unless_cancelled<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            value = future => Ok(value),
            () = self.caller.closed() => Err(Error::new(Code::CANCELLED, "the caller has left")),
        }
    }
}

type Answer = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send>>;
type Method = fn(Arc<Service>, Call, Vec<u8>) -> Answer;

/// A [`Method`] that decodes its request, evaluates `$body` and encodes the result.
macro_rules! method {
    (|$service:ident, $call:ident, $request:ident: $kind:ty| $body:expr) => {
        |$service, $call, payload| {
            Box::pin(async move {
                // Moved in whole, so that the call counts as pending until its work ends.
                let $call = $call;
                let $request: $kind = decode(payload)?;
                $body.write_to_bytes().context("encode the answer")
            })
        }
    };
    // The same, with the container that the request names.
    ($container:ident => |$call:ident, $request:ident: $kind:ty| $body:expr) => {
        method!(|service, $call, $request: $kind| {
            let $container = service.container(&$request.id, &$call).await?;
            $body
        })
    };
}

const METHODS: [(&str, Method); 17] = [
    ("Create", method!(|s, call, r: api::CreateTaskRequest| s.create(r, &call).await?)),
    ("Delete", method!(|s, call, r: api::DeleteRequest| s.delete(&r, &call).await?)),
    ("Connect", method!(|s, _call, r: api::ConnectRequest| s.connect(&r.id))),
    (
        "Shutdown",
        method!(|s, _call, _r: api::ShutdownRequest| {
            s.shut_down_if_empty().await;
            api::Empty::new()
        }),
    ),
    ("Start", method!(c => |call, r: api::StartRequest| c.start(&r.exec_id, call.deadline).await?)),
    ("State", method!(c => |call, r: api::StateRequest| c.state(&r.exec_id)?)),
    (
        "Wait",
        method!(c => |call, r: api::WaitRequest| call.unless_cancelled(c.wait(&r.exec_id)).await??),
    ),
    ("Kill", method!(c => |call, r: api::KillRequest| empty(c.kill(&r, call.deadline).await?))),
    ("Exec", method!(c => |call, r: api::ExecProcessRequest| empty(c.add_exec(r)?))),
    ("Pids", method!(c => |call, r: api::PidsRequest| c.pids(call.deadline).await?)),
    ("Stats", method!(c => |call, r: api::StatsRequest| c.stats()?)),
    ("Pause", method!(c => |call, r: api::PauseRequest| empty(c.pause(call.deadline).await?))),
    ("Resume", method!(c => |call, r: api::ResumeRequest| empty(c.resume(call.deadline).await?))),
    ("ResizePty", method!(c => |call, r: api::ResizePtyRequest| empty(c.resize(&r)?))),
    ("CloseIO", method!(c => |call, r: api::CloseIORequest| empty(c.close_stdin(&r.exec_id)?))),
    (
        "Update",
        method!(c => |call, r: api::UpdateTaskRequest| {
            empty(c.update(&r.resources.value, call.deadline).await?)
        }),
    ),
    (
        "Checkpoint",
        method!(c => |call, r: api::CheckpointTaskRequest| {
            empty(c.checkpoint(&r, call.deadline).await?)
        }),
    ),
];

fn decode<M: Message>(payload: Vec<u8>) -> Result<M> {
    M::parse_from_bytes(&payload)
        .map_err(|error| Error::invalid(format_args!("not a valid {}: {error}", M::NAME)))
}

fn empty((): ()) -> api::Empty {
    api::Empty::new()
}

/// The Task service under both of its names, ready to register with a ttrpc server.
pub fn services(service: &Arc<Service>) -> HashMap<String, ttrpc::asynchronous::Service> {
    let build = || {
        let methods = METHODS.into_iter().map(|(name, method)| {
            let handler = Handler { service: service.clone(), name, method };
            (name.to_owned(), Box::new(handler) as Box<dyn MethodHandler + Send + Sync>)
        });
        ttrpc::asynchronous::Service { methods: methods.collect(), streams: HashMap::new() }
    };
    SERVICES.into_iter().map(|name| (name.to_owned(), build())).collect()
}

struct Handler {
    service: Arc<Service>,
    name: &'static str,
    method: Method,
}

#[async_trait]
impl MethodHandler for Handler {
    /// ttrpc drops this future at the call's timeout and when containerd disconnects. The work
    /// is a task of its own, so neither that nor a panic leaves anything half done or unanswered.
    async fn handler(&self, _: TtrpcContext, request: Request) -> ttrpc::Result<Response> {
        let limit = u64::try_from(request.timeout_nano).ok().filter(|&nanos| nanos > 0);
        let deadline = Deadline::after(limit.map_or(DEFAULT_TIMEOUT, Duration::from_nanos));
        let (caller, _waiting) = watch::channel(());
        let call = Call::begin(self.name, deadline, caller);
        let work = (self.method)(self.service.clone(), call, request.payload);
        let answer = match self.name {
            // It changes nothing, and comes every second.
            "Stats" => AssertUnwindSafe(work).catch_unwind().await.ok(),
            _ => tokio::spawn(work).await.ok(),
        };
        let answer = answer.unwrap_or_else(|| {
            let message = "a bug in the shim ended this call; containerd's log has the details";
            Err(Error::new(Code::INTERNAL, message))
        });
        let mut response = Response::new();
        match answer {
            Ok(payload) => {
                response.set_status(get_status(Code::OK, ""));
                response.payload = payload;
            }
            Err(error) => {
                log::debug!("{}: {error}", request.method);
                response.set_status(get_status(error.code, error.message));
            }
        }
        Ok(response)
    }
}
