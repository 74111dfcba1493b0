//! Task events, delivered to containerd in order, across its restarts.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use containerd_shim_protos::api::ForwardRequest;
use containerd_shim_protos::shim::event::Envelope;
use containerd_shim_protos::shim_async::{Client, EventsClient};
use protobuf::Message;
use protobuf::well_known_types::any::Any;
use protobuf::well_known_types::timestamp::Timestamp;
use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::sync::lock;

/// How many events are queued while containerd is down. Beyond that, the oldest is dropped.
const QUEUE_LIMIT: usize = 1024;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// An event that containerd rejects this many times is dropped, so that later ones can be sent.
const REJECTION_LIMIT: u32 = 5;

/// Wraps a message in an `Any` as containerd does, with no host in the type URL. This avoids
/// protobuf's reflection.
pub fn pack<M: Message>(package: &str, message: &M) -> Any {
    Any {
        type_url: format!("{package}.{}", M::NAME),
        // Encoding into memory fails only past 2 GiB.
        value: message.write_to_bytes().unwrap_or_default(),
        ..Any::default()
    }
}

#[derive(Clone)]
pub struct Events(Arc<EventQueue>);

struct EventQueue {
    namespace: String,
    queue: Mutex<VecDeque<Envelope>>,
    progress: watch::Sender<Progress>,
    queued: Notify,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    published: u64,
    /// The number of events that were delivered or dropped.
    finished: u64,
}

impl Events {
    /// Starts the task that delivers to containerd's ttrpc socket at `address`.
    pub fn start(address: String, namespace: String) -> Self {
        let outbox = Arc::new(EventQueue {
            namespace,
            queue: Mutex::default(),
            progress: watch::Sender::default(),
            queued: Notify::new(),
        });
        tokio::spawn(EventPublisher { address, client: None, outbox: outbox.clone() }.run());
        Self(outbox)
    }

    /// Queues an event. The order of these calls is the order that containerd sees.
    pub fn publish(&self, topic: &str, event: &impl Message) {
        self.enqueue(topic, pack("containerd.events", event));
    }

    fn enqueue(&self, topic: &str, event: Any) {
        let mut queue = lock(&self.0.queue);
        if queue.len() >= QUEUE_LIMIT && queue.pop_front().is_some() {
            self.0.progress.send_modify(|progress| progress.finished += 1);
        }
        queue.push_back(Envelope {
            timestamp: Some(Timestamp::now()).into(),
            namespace: self.0.namespace.clone(),
            topic: topic.into(),
            event: Some(event).into(),
            ..Envelope::default()
        });
        self.0.progress.send_modify(|progress| progress.published += 1);
        self.0.queued.notify_one();
    }

    /// Waits, for at most `limit`, until containerd has every event published so far.
    pub async fn flush(&self, limit: Duration) {
        let mut progress = self.0.progress.subscribe();
        let goal = progress.borrow().published;
        // The caller is serving a request, so containerd is up. End any wait between retries now.
        self.0.queued.notify_one();
        let _ = timeout(limit, progress.wait_for(|progress| progress.finished >= goal)).await;
    }
}

/// The task that sends each queued event to containerd, and reconnects until that succeeds.
struct EventPublisher {
    address: String,
    client: Option<EventsClient>,
    outbox: Arc<EventQueue>,
}

impl EventPublisher {
    async fn run(mut self) {
        loop {
            let next = lock(&self.outbox.queue).pop_front();
            let Some(envelope) = next else {
                lock(&self.outbox.queue).shrink_to(4);
                self.outbox.queued.notified().await;
                continue;
            };
            let request = ForwardRequest { envelope: Some(envelope).into(), ..Default::default() };
            Box::pin(self.deliver(&request)).await;
            self.outbox.progress.send_modify(|progress| progress.finished += 1);
        }
    }

    async fn deliver(&mut self, request: &ForwardRequest) {
        let topic = &request.envelope.topic;
        let (mut pause, mut rejections) = (Duration::ZERO, 0);
        loop {
            match timeout(CALL_TIMEOUT, self.forward(request)).await {
                Ok(Ok(())) => return,
                Ok(Err(ttrpc::Error::RpcStatus(status))) => {
                    rejections += 1;
                    if rejections == REJECTION_LIMIT {
                        return log::error!("containerd rejects {topic}: {}", status.message);
                    }
                }
                _ if pause == FIRST_PAUSE => {
                    log::warn!("containerd does not answer at {}; keeping {topic}", self.address);
                }
                _ => {}
            }
            self.client = None;
            let _ = timeout(pause, self.outbox.queued.notified()).await;
            pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
    }

    async fn forward(&mut self, request: &ForwardRequest) -> ttrpc::Result<()> {
        let client = match &mut self.client {
            Some(client) => client,
            unconnected => {
                let stream = UnixStream::connect(self.address.trim_start_matches("unix://"))
                    .await
                    .map_err(|error| ttrpc::Error::Socket(error.to_string()))?;
                unconnected.insert(EventsClient::new(Client::new(stream.into())))
            }
        };
        client.forward(ttrpc::context::Context::default(), request).await.map(drop)
    }
}
