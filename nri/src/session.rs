//! One connection to a runtime: registration, then an answer to each of its calls in turn.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use protobuf::{Message as _, MessageField};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use ttrpc::{Code, Request, Response, get_status};

use crate::Error;
use crate::api::{self, Configuration, Event, Notice, Resources};
use crate::multiplexer::{Connection, Decoder, Message};

/// How long the runtime may leave an answer unread.
const PATIENCE: Duration = Duration::from_secs(30);

/// From NRI 0.12 on, each event has a call of its own. Before, most come as `StateChange`.
const CALLS: [(&str, Event); 6] = [
    ("CreateContainer", Event::CREATE_CONTAINER),
    ("StartContainer", Event::START_CONTAINER),
    ("UpdateContainer", Event::UPDATE_CONTAINER),
    ("PostUpdateContainer", Event::POST_UPDATE_CONTAINER),
    ("StopContainer", Event::STOP_CONTAINER),
    ("RemoveContainer", Event::REMOVE_CONTAINER),
];

pub trait Plugin {
    const NAME: &str;
    /// Two digits. Plugins are called in this order, and each sees what the earlier ones changed.
    const INDEX: &str;

    /// An error ends the connection. This is the last moment at which that spares the runtime from
    /// synchronizing.
    fn configure(
        &mut self,
        configuration: &Configuration,
    ) -> impl Future<Output = Result<(), String>>;

    /// The runtime has listed its pods and containers, and sends every event from now on.
    fn synchronized(&mut self);

    /// An event was too large to read, and the runtime goes on unchanged.
    fn missed(&mut self);

    /// An error fails the runtime's operation, where the event allows that.
    fn handle(
        &mut self,
        event: Event,
        notice: Notice,
    ) -> impl Future<Output = Result<Changes, String>>;
}

/// What to change in a container that is being created or updated. The runtime lets only one plugin
/// set each field.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes {
    pub resources: Option<Resources>,
    /// These two are only for a create. A mount whose destination starts with `-` is a removal.
    pub annotations: HashMap<String, String>,
    pub mounts: Vec<api::Mount>,
}

/// Serves the runtime until the connection ends. The runtime never says goodbye.
///
/// There is no deadline for `Synchronize`. The runtime would go on waiting for its lock after a
/// hang-up, and then wait once more for the next connection.
pub async fn serve<P: Plugin>(
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    plugin: &mut P,
) -> Result<Infallible, Error> {
    let registration =
        api::Registration { name: P::NAME.into(), index: P::INDEX.into(), ..Default::default() };
    let request = Request {
        service: "nri.pkg.api.v1alpha1.Runtime".into(),
        method: "RegisterPlugin".into(),
        payload: registration.write_to_bytes()?,
        ..Default::default()
    };
    let payload = request.write_to_bytes()?;
    send(
        &mut socket,
        &Message {
            connection: Connection::Runtime,
            call: 1,
            is_request: true,
            payload,
            is_cut: false,
        },
    )
    .await?;

    let mut session = Session { plugin };
    let (mut decoder, mut buffer) = (Decoder::default(), vec![0; 16 << 10]);
    loop {
        let length = socket.read(&mut buffer).await?;
        if length == 0 {
            return Err(Error::Closed);
        }
        for message in decoder.push(&buffer[..length])? {
            if message.is_request {
                let response = if message.is_cut {
                    session.answer_unread(&message.payload)
                } else {
                    session.answer(&Request::parse_from_bytes(&message.payload)?).await?
                };
                let payload = response.write_to_bytes()?;
                send(
                    &mut socket,
                    &Message { is_request: false, payload, is_cut: false, ..message },
                )
                .await?;
                continue;
            }
            let response = Response::parse_from_bytes(&message.payload)?;
            if response.status().code() != Code::OK {
                return Err(Error::Refused(response.status().message().to_owned()));
            }
        }
    }
}

async fn send(socket: &mut (impl AsyncWrite + Unpin), message: &Message) -> Result<(), Error> {
    let written = timeout(PATIENCE, socket.write_all(&message.to_frames())).await;
    Ok(written.map_err(|_| Error::Timeout)??)
}

struct Session<'p, P> {
    plugin: &'p mut P,
}

impl<P: Plugin> Session<'_, P> {
    /// Before NRI 0.7 a node's whole state comes in one message, of any size. We use none of it.
    fn answer_unread(&mut self, beginning: &[u8]) -> Response {
        let mut request = Request::new();
        // This fails where the payload breaks off, which is after the method's name.
        let _ = request.merge_from_bytes(beginning);
        if request.method == "Synchronize" {
            self.plugin.synchronized()
        } else {
            self.plugin.missed()
        }
        success(Vec::new())
    }

    async fn answer(&mut self, request: &Request) -> Result<Response, Error> {
        let payload = &request.payload;
        let (event, notice) = match request.method.as_str() {
            "Configure" => {
                let configuration = Configuration::parse_from_bytes(payload)?;
                self.plugin.configure(&configuration).await.map_err(Error::Withdrawn)?;
                // Every release of NRI knows these events. One that it did not know would end the
                // connection.
                let events = CALLS.iter().map(|&(_, event)| 1 << (event as i32 - 1)).sum();
                return Ok(success(
                    api::Subscription { events, ..Default::default() }.write_to_bytes()?,
                ));
            }
            "Synchronize" => {
                let more = api::SynchronizeRequest::parse_from_bytes(payload)?.more;
                if !more {
                    self.plugin.synchronized();
                }
                return Ok(success(
                    api::SynchronizeResponse { more, ..Default::default() }.write_to_bytes()?,
                ));
            }
            "StateChange" => {
                let api::StateChange { event, pod, container, .. } =
                    api::StateChange::parse_from_bytes(payload)?;
                (event.enum_value_or_default(), Notice { pod, container, ..Default::default() })
            }
            method => match CALLS.iter().find(|(name, _)| *name == method) {
                Some(&(_, event)) => (event, Notice::parse_from_bytes(payload)?),
                None => return Ok(failure(Code::UNIMPLEMENTED, method)),
            },
        };
        let id = notice.container.id.clone();
        match self.plugin.handle(event, notice).await {
            Ok(changes) => Ok(success(changes.encode(event, id)?)),
            // The runtime takes some other codes for a broken plugin, and then goes on without it.
            Err(reason) => Ok(failure(Code::FAILED_PRECONDITION, &reason)),
        }
    }
}

impl Changes {
    /// An empty answer leaves the runtime's own request alone. Any other replaces it by a copy.
    fn encode(self, event: Event, container_id: String) -> protobuf::Result<Vec<u8>> {
        if self == Self::default() {
            return Ok(Vec::new());
        }
        let resources = MessageField::from_option(self.resources);
        if event == Event::UPDATE_CONTAINER {
            let linux = MessageField::some(api::LinuxUpdate { resources, ..Default::default() });
            let updates = vec![api::Update { container_id, linux, ..Default::default() }];
            return api::UpdateResponse { updates, ..Default::default() }.write_to_bytes();
        }
        let linux = MessageField::some(api::LinuxAdjustment { resources, ..Default::default() });
        let adjustment = MessageField::some(api::Adjustment {
            annotations: self.annotations,
            mounts: self.mounts,
            linux,
            ..Default::default()
        });
        api::CreateResponse { adjustment, ..Default::default() }.write_to_bytes()
    }
}

fn success(payload: Vec<u8>) -> Response {
    Response { payload, ..failure(Code::OK, "") }
}

fn failure(code: Code, message: &str) -> Response {
    Response { status: MessageField::some(get_status(code, message)), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Recorder(Vec<String>);

    impl Plugin for Recorder {
        const NAME: &str = "recorder";
        const INDEX: &str = "10";

        async fn configure(&mut self, configuration: &Configuration) -> Result<(), String> {
            self.0.push(configuration.runtime_version.clone());
            if configuration.runtime_version.is_empty() { Err("not now".into()) } else { Ok(()) }
        }

        fn missed(&mut self) {
            self.0.push("missed".into());
        }

        fn synchronized(&mut self) {
            self.0.push("synchronized".into());
        }

        async fn handle(&mut self, event: Event, notice: Notice) -> Result<Changes, String> {
            self.0.push(format!("{event:?} {}", notice.container.id));
            if event == Event::START_CONTAINER { Err("no".into()) } else { Ok(Changes::default()) }
        }
    }

    /// Makes the calls, each after an hour's silence, and hangs up. Returns how the plugin ended, what it was told and what it sent.
    async fn exchange(calls: &[(&str, &[u8])]) -> (Error, Vec<String>, Vec<Message>) {
        let (ours, mut theirs) = tokio::io::duplex(1 << 16);
        let runtime = async {
            for &(method, payload) in calls {
                let service = "nri.pkg.api.v1alpha1.Plugin".into();
                let request = Request {
                    service,
                    method: method.into(),
                    payload: payload.into(),
                    ..Default::default()
                };
                let payload = request.write_to_bytes().unwrap();
                let message = Message {
                    connection: Connection::Plugin,
                    call: 3,
                    is_request: true,
                    payload,
                    is_cut: false,
                };
                tokio::time::sleep(Duration::from_secs(3600)).await;
                theirs.write_all(&message.to_frames()).await.unwrap();
            }
            theirs.shutdown().await.unwrap();
            let mut sent = Vec::new();
            theirs.read_to_end(&mut sent).await.unwrap();
            Decoder::default().push(&sent).unwrap()
        };
        let mut plugin = Recorder::default();
        let (Err(error), sent) = tokio::join!(serve(ours, &mut plugin), runtime);
        (error, plugin.0, sent)
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_is_too_large_is_answered_with_no_change() {
        let large = vec![0xff; 5 << 20];
        let (error, told, sent) =
            exchange(&[("Synchronize", &large), ("CreateContainer", &large)]).await;
        assert!(matches!(error, Error::Closed));
        assert_eq!(told, ["synchronized", "missed"]);
        let answers = sent[1..].iter().map(|it| Response::parse_from_bytes(&it.payload).unwrap());
        assert_eq!(answers.collect::<Vec<_>>(), [success(Vec::new()), success(Vec::new())]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_plugin_that_withdraws_does_not_answer_configure() {
        let (error, _, sent) = exchange(&[("Configure", b"")]).await;
        assert_eq!((error.to_string().as_str(), sent.len()), ("not now", 1));
    }

    #[tokio::test(start_paused = true)]
    async fn both_forms_of_an_event_are_served_and_a_state_may_come_in_parts() {
        // Each payload is written out, so that it does not depend on our own declarations.
        let calls: [(&str, &[u8], Code, &[u8]); 7] = [
            ("Configure", b"\x1a\x032.0", Code::OK, &[0x10, 0xa8, 0x0f]),
            ("Synchronize", b"\x18\x01", Code::OK, &[0x10, 1]),
            ("Synchronize", b"", Code::OK, &[]),
            ("StateChange", b"\x08\x06\x1a\x03\x0a\x01a", Code::FAILED_PRECONDITION, &[]),
            ("StartContainer", b"\x12\x03\x0a\x01b", Code::FAILED_PRECONDITION, &[]),
            ("UpdateContainer", b"\x12\x03\x0a\x01c", Code::OK, &[]),
            ("UpdatePodSandbox", b"", Code::UNIMPLEMENTED, &[]),
        ];
        let (error, told, sent) =
            exchange(&calls.map(|(method, payload, ..)| (method, payload))).await;
        assert!(matches!(error, Error::Closed));
        assert_eq!(
            told,
            ["2.0", "synchronized", "START_CONTAINER a", "START_CONTAINER b", "UPDATE_CONTAINER c"]
        );
        assert_eq!(
            Request::parse_from_bytes(&sent[0].payload).unwrap().payload,
            b"\x0a\x08recorder\x12\x0210"
        );
        assert_eq!(sent.len(), 1 + calls.len());
        for (answer, (method, _, code, payload)) in sent[1..].iter().zip(calls) {
            let response = Response::parse_from_bytes(&answer.payload).unwrap();
            assert_eq!(
                (answer.call, response.status().code(), &response.payload[..]),
                (3, code, payload),
                "{method}"
            );
        }
    }
}
