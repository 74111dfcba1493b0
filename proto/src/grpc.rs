//! gRPC calls over a Unix socket.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use h2::RecvStream;
use h2::client::{ResponseFuture, SendRequest};
use http::HeaderMap;
use protobuf::Message;
use tokio::net::UnixStream;

/// containerd's own limit on a message, in either direction.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);

/// A compression flag and a 32-bit length precede each message.
const PREFIX_BYTES: usize = 5;
const WINDOW_BYTES: u32 = 1 << 20;

/// The status with which a server refuses a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Cancelled,
    Unknown,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
}

impl Code {
    fn from_wire(number: &str) -> Self {
        match number {
            "1" => Self::Cancelled,
            "3" => Self::InvalidArgument,
            "4" => Self::DeadlineExceeded,
            "5" => Self::NotFound,
            "6" => Self::AlreadyExists,
            "7" => Self::PermissionDenied,
            "8" => Self::ResourceExhausted,
            "9" => Self::FailedPrecondition,
            "10" => Self::Aborted,
            "11" => Self::OutOfRange,
            "12" => Self::Unimplemented,
            "13" => Self::Internal,
            "14" => Self::Unavailable,
            "15" => Self::DataLoss,
            "16" => Self::Unauthenticated,
            _ => Self::Unknown,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {}: {cause}", socket.display())]
    Connect { socket: PathBuf, cause: io::Error },
    #[error("{} gave no answer within {deadline:?}", socket.display())]
    Deadline { socket: PathBuf, deadline: Duration },
    #[error("{message} ({code:?})")]
    Status { code: Code, message: String },
    #[error("the answer is larger than the limit of {MAX_MESSAGE_BYTES} bytes")]
    TooLarge,
    #[error("the connection failed: {0}")]
    Transport(h2::Error),
    #[error("not a valid gRPC exchange: {0}")]
    Protocol(String),
}

impl Error {
    /// The server's status, if it was the server that refused.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Status { code, .. } => Some(*code),
            _ => None,
        }
    }

    fn protocol(cause: impl ToString) -> Self {
        Self::Protocol(cause.to_string())
    }
}

impl From<h2::Error> for Error {
    fn from(cause: h2::Error) -> Self {
        Self::Transport(cause)
    }
}

/// A connection that its clones share. Once it is seen to be closed, the next call opens another;
/// a call that was already sent is never repeated.
#[derive(Clone, Debug)]
pub struct Channel {
    socket: Arc<Path>,
    sender: Arc<Mutex<SendRequest<Bytes>>>,
    deadline: Duration,
}

impl Channel {
    pub async fn connect(socket: impl AsRef<Path>) -> Result<Self, Error> {
        let socket = socket.as_ref();
        let sender = within(DEFAULT_DEADLINE, socket, dial(socket)).await?;
        Ok(Self {
            socket: socket.into(),
            sender: Arc::new(Mutex::new(sender)),
            deadline: DEFAULT_DEADLINE,
        })
    }

    /// The same connection, with another deadline on each call.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline, ..self.clone() }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// The process that listens on the socket now. Zero if it is outside our PID namespace.
    pub async fn server_pid(&self) -> Result<i32, Error> {
        let peer = UnixStream::connect(&self.socket).await.and_then(|stream| stream.peer_cred());
        let peer =
            peer.map_err(|cause| Error::Connect { socket: self.socket.to_path_buf(), cause })?;
        Ok(peer.pid().unwrap_or(0))
    }

    /// Calls `service`'s `method`, in a containerd namespace if one is given.
    pub async fn call<Response: Message>(
        &self,
        service: &str,
        method: &str,
        namespace: Option<&str>,
        request: &impl Message,
    ) -> Result<Response, Error> {
        // The header holds at most eight digits.
        let millis = self.deadline.as_millis().clamp(1, 99_999_999);
        let mut head = head_of(service, method).header("grpc-timeout", format!("{millis}m"));
        if let Some(namespace) = namespace {
            head = head.header("containerd-namespace", namespace);
        }
        let head = head.body(()).map_err(Error::protocol)?;
        let exchange = self.exchange(head, frame(request)?);
        unframe(&within(self.deadline, &self.socket, exchange).await?)
    }

    /// Calls a method that answers with a stream. The deadline covers only sending the request.
    pub async fn subscribe(
        &self,
        service: &str,
        method: &str,
        request: &impl Message,
    ) -> Result<Stream, Error> {
        let head = head_of(service, method).body(()).map_err(Error::protocol)?;
        let response =
            within(self.deadline, &self.socket, self.send(head, frame(request)?)).await?;
        Ok(Stream { response, incoming: None, buffer: Vec::new() })
    }

    async fn send(&self, head: http::Request<()>, request: Bytes) -> Result<ResponseFuture, Error> {
        let (response, mut outgoing) = self.ready().await?.send_request(head, false)?;
        // A server may refuse before it has read the request; its answer then says why.
        let _ = outgoing.send_data(request, true);
        Ok(response)
    }

    async fn exchange(&self, head: http::Request<()>, request: Bytes) -> Result<Vec<u8>, Error> {
        let (head, mut incoming) = self.send(head, request).await?.await?.into_parts();
        if let Some(status) = status(&head.headers) {
            return status.map(|()| Vec::new());
        }
        if !head.status.is_success() {
            return Err(Error::Protocol(format!("HTTP status {}", head.status)));
        }
        let mut body = Vec::new();
        while let Some(chunk) = incoming.data().await {
            let chunk = chunk?;
            if body.len() + chunk.len() > PREFIX_BYTES + MAX_MESSAGE_BYTES {
                return Err(Error::TooLarge);
            }
            body.extend_from_slice(&chunk);
            incoming.flow_control().release_capacity(chunk.len())?;
        }
        let trailers = incoming.trailers().await?;
        trailers.as_ref().and_then(status).ok_or_else(|| Error::protocol("no status"))??;
        Ok(body)
    }

    async fn ready(&self) -> Result<SendRequest<Bytes>, Error> {
        let kept = self.sender.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Ok(sender) = kept.ready().await {
            return Ok(sender);
        }
        let fresh = dial(&self.socket).await?;
        *self.sender.lock().unwrap_or_else(PoisonError::into_inner) = fresh.clone();
        Ok(fresh.ready().await?)
    }
}

pub struct Stream {
    response: ResponseFuture,
    /// `None` until the server has begun to answer, which may be with its first message.
    incoming: Option<RecvStream>,
    buffer: Vec<u8>,
}

impl Stream {
    /// The end of the stream is an error too.
    pub async fn next<M: Message>(&mut self) -> Result<M, Error> {
        let incoming = match &mut self.incoming {
            Some(incoming) => incoming,
            None => {
                let (head, incoming) = (&mut self.response).await?.into_parts();
                status(&head.headers).transpose()?;
                self.incoming.insert(incoming)
            }
        };
        loop {
            if let Some(&[_, a, b, c, d]) = self.buffer.first_chunk() {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if length > MAX_MESSAGE_BYTES {
                    return Err(Error::TooLarge);
                } else if self.buffer.len() >= PREFIX_BYTES + length {
                    return unframe(self.buffer.drain(..PREFIX_BYTES + length).as_slice());
                }
            }
            let chunk =
                incoming.data().await.ok_or_else(|| Error::protocol("the stream ended"))??;
            self.buffer.extend_from_slice(&chunk);
            incoming.flow_control().release_capacity(chunk.len())?;
        }
    }
}

fn head_of(service: &str, method: &str) -> http::request::Builder {
    http::Request::post(format!("http://localhost/{service}/{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
}

async fn dial(socket: &Path) -> Result<SendRequest<Bytes>, Error> {
    let stream = UnixStream::connect(socket)
        .await
        .map_err(|cause| Error::Connect { socket: socket.to_owned(), cause })?;
    let (sender, connection) = h2::client::Builder::new()
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .handshake(stream)
        .await?;
    // This task ends when the last sender is dropped. If it fails, every call in flight gets the
    // error.
    tokio::spawn(connection);
    Ok(sender)
}

async fn within<T>(
    deadline: Duration,
    socket: &Path,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(deadline, work)
        .await
        .map_err(|_| Error::Deadline { socket: socket.to_owned(), deadline })?
}

fn status(headers: &HeaderMap) -> Option<Result<(), Error>> {
    let number = headers.get("grpc-status")?.to_str().unwrap_or_default();
    if number == "0" {
        return Some(Ok(()));
    }
    let encoded = headers.get("grpc-message").map(|value| value.as_bytes()).unwrap_or_default();
    let message = percent_encoding::percent_decode(encoded).decode_utf8_lossy().into_owned();
    Some(Err(Error::Status { code: Code::from_wire(number), message }))
}

fn frame(message: &impl Message) -> Result<Bytes, Error> {
    let length = u32::try_from(message.compute_size()).map_err(Error::protocol)?;
    let mut framed = vec![0];
    framed.put_u32(length);
    message.write_to_vec(&mut framed).map_err(Error::protocol)?;
    Ok(framed.into())
}

/// Decodes the single message in a response body.
pub fn unframe<M: Message>(body: &[u8]) -> Result<M, Error> {
    match body.split_first_chunk::<PREFIX_BYTES>() {
        Some((&[0, a, b, c, d], message))
            if u32::from_be_bytes([a, b, c, d]) as usize == message.len() =>
        {
            M::parse_from_bytes(message).map_err(Error::protocol)
        }
        _ => Err(Error::protocol("the answer is not one uncompressed message")),
    }
}
