//! A D-Bus connection on which nothing waits forever. Drop it when done: the bus allows root few.

use std::future::Future;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use serde::Serialize;
use tokio::net::UnixStream;
use tokio::task::coop::unconstrained;
use zbus::connection::Builder;
use zbus::zvariant::{DynamicDeserialize, DynamicType, OwnedValue};

use crate::LastLook;
use crate::private_socket::PrivateSocket;
use crate::write_window::{self, WRITE_WINDOW};

const SYSTEM_BUS: &str = "/run/dbus/system_bus_socket";
const SYSTEMD_PRIVATE_SOCKET: &str = "/run/systemd/private";
const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const CALL_DEADLINE: Duration = Duration::from_secs(15);
pub(crate) const PROPERTIES: &str = "org.freedesktop.DBus.Properties";

#[derive(Debug, thiserror::Error)]
pub enum BusError {
    #[error("{what} got no answer within {} s", deadline.as_secs())]
    Timeout { what: String, deadline: Duration },
    #[error("{what} failed: {source}")]
    Failed { what: String, source: Box<zbus::Error> },
}

impl From<BusError> for io::Error {
    fn from(error: BusError) -> Self {
        let is_timeout = matches!(error, BusError::Timeout { .. });
        Self::new(if is_timeout { io::ErrorKind::TimedOut } else { io::ErrorKind::Other }, error)
    }
}

/// An interface of an object of a service.
#[derive(Clone, Copy, Debug)]
pub struct Object<'a> {
    pub service: &'a str,
    pub path: &'a str,
    pub interface: &'a str,
}

pub struct Bus {
    connection: zbus::Connection,
    /// The connection's own descriptor.
    socket: RawFd,
}

impl Bus {
    /// Connects to the system bus.
    pub async fn system() -> Result<Self, BusError> {
        Self::connect(SYSTEM_BUS, false).await
    }

    /// Connects to systemd: through the system bus or, failing that, its private socket.
    pub async fn to_systemd() -> Result<Self, BusError> {
        match Self::system().await {
            Ok(bus) => Ok(bus),
            Err(first) => Self::connect(SYSTEMD_PRIVATE_SOCKET, true).await.map_err(|_| first),
        }
    }

    async fn connect(socket: &str, direct: bool) -> Result<Self, BusError> {
        let connecting = async {
            // Connecting by address would start a thread.
            let stream = UnixStream::connect(socket).await?;
            let socket = stream.as_raw_fd();
            let builder = match direct {
                true => Builder::socket(PrivateSocket(stream)).p2p(),
                false => Builder::unix_stream(stream),
            };
            let connection = builder.build().await?;
            Ok(Self { connection, socket })
        };
        within(CONNECT_DEADLINE, &format!("connecting to {socket}"), Box::pin(connecting)).await
    }

    /// For signals, which have no deadline.
    pub fn connection(&self) -> &zbus::Connection {
        &self.connection
    }

    pub async fn call<A, R>(
        &self,
        object: Object<'_>,
        method: &str,
        arguments: &A,
    ) -> Result<R, BusError>
    where
        A: Serialize + DynamicType,
        R: for<'d> DynamicDeserialize<'d>,
    {
        let Object { service, path, interface } = object;
        let calling = async {
            self.connection
                .call_method(Some(service), path, Some(interface), method, arguments)
                .await?
                .body()
                .deserialize()
        };
        within(CALL_DEADLINE, method, Box::pin(calling)).await
    }

    /// As [`Self::call`], for a method that changes something and returns nothing.
    pub(crate) async fn call_after(
        &self,
        last_look: LastLook<'_>,
        object: Object<'_>,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> io::Result<()> {
        // The socket has room, so the first poll sends the message unless tokio makes it yield.
        let mut call = pin!(unconstrained(self.call(object, method, arguments)));
        let send =
            || last_look().map(|()| call.as_mut().poll(&mut Context::from_waker(Waker::noop())));
        // SAFETY: the connection keeps its socket open for as long as `self` lives.
        let socket = unsafe { BorrowedFd::borrow_raw(self.socket) };
        let (sent, is_late) = write_window::within(WRITE_WINDOW, socket, send)?;
        match sent? {
            Poll::Ready(Err(_)) if is_late => Err(write_window::missed()),
            Poll::Ready(answer) => Ok(answer?),
            Poll::Pending => Ok(call.await?),
        }
    }

    pub async fn property<T>(&self, object: Object<'_>, name: &str) -> Result<T, BusError>
    where
        T: TryFrom<OwnedValue, Error: Into<zbus::Error>>,
    {
        let properties = Object { interface: PROPERTIES, ..object };
        let value: OwnedValue = self.call(properties, "Get", &(object.interface, name)).await?;
        T::try_from(value).map_err(|error| BusError::Failed {
            what: format!("reading {name}"),
            source: Box::new(error.into()),
        })
    }
}

async fn within<T>(
    deadline: Duration,
    what: &str,
    work: impl Future<Output = zbus::Result<T>>,
) -> Result<T, BusError> {
    match tokio::time::timeout(deadline, work).await {
        Ok(result) => result
            .map_err(|source| BusError::Failed { what: what.to_owned(), source: Box::new(source) }),
        Err(_) => Err(BusError::Timeout { what: what.to_owned(), deadline }),
    }
}
