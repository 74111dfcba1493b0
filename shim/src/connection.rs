//! containerd's connections to the shim, read and written with the fewest wake-ups.
//!
//! tokio's own socket always waits for room to write as well. The kernel then wakes the shim a
//! second time for each call, when containerd has read the answer.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use ttrpc::asynchronous::transport::Listener;

use crate::stdio::pipe::{self, End};

/// Holds a call that only names a container, so that one read gets its header and its body.
const BUFFER_SIZE: usize = 256;

pub fn accept_all(listener: std::os::unix::net::UnixListener) -> io::Result<Listener> {
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let wrap = |(stream, _): (UnixStream, _)| {
        Ok(BufReader::with_capacity(BUFFER_SIZE, Connection::new(stream.into_std()?.into())?))
    };
    Ok(Listener::new(futures_util::stream::poll_fn(move |context| {
        listener.poll_accept(context).map(|accepted| Some(accepted.and_then(wrap)))
    })))
}

struct Connection {
    socket: End,
    /// A second descriptor of the socket, which exists only while a write waits for room.
    full: Option<End>,
}

impl Connection {
    fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self { socket: pipe::reading(socket)?, full: None })
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut readable = ready!(self.socket.poll_read_ready(context))?;
            let room = buffer.initialize_unfilled();
            let Ok(length) = readable.try_io(|socket| socket.get_ref().read(room)) else {
                continue;
            };
            let length = length?;
            // A short read has emptied the socket, so another would only fail.
            if length < room.len() {
                readable.clear_ready();
            }
            buffer.advance(length);
            return Poll::Ready(Ok(()));
        }
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, full } = self.get_mut();
        loop {
            match socket.get_ref().write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => {
                    *full = None;
                    return Poll::Ready(written);
                }
            }
            let waiting = match full {
                Some(waiting) => waiting,
                None => full.insert(pipe::writing(socket.get_ref().try_clone()?)?),
            };
            ready!(waiting.poll_write_ready(context))?.clear_ready();
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// The socket is closed when it is dropped.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn pair() -> [Connection; 2] {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        [ours, theirs].map(|socket| Connection::new(socket.into()).unwrap())
    }

    #[tokio::test]
    async fn more_than_the_socket_holds_arrives_whole_and_then_its_end() {
        let [mut writer, mut reader] = pair();
        let sent = Vec::from_iter((0..4_000_000u32).map(|n| (n % 251) as u8));
        let write = async {
            writer.write_all(&sent).await.unwrap();
            assert!(writer.full.is_none());
            drop(writer);
        };
        let mut received = Vec::new();
        tokio::join!(write, reader.read_to_end(&mut received)).1.unwrap();
        assert!(received == sent);
    }

    #[tokio::test]
    async fn a_write_that_waits_for_room_fails_when_the_peer_leaves() {
        let ([mut writer, reader], bytes) = (pair(), vec![0; 4_000_000]);
        let leave = async {
            tokio::task::yield_now().await;
            drop(reader);
        };
        assert!(tokio::join!(writer.write_all(&bytes), leave).0.is_err());
    }
}
