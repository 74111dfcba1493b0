//! Lets zbus read from systemd's private socket.
//!
//! There, systemd gives `org.freedesktop.systemd1` as the sender of each message. A sender must be a
//! unique name, which starts with a colon, and zbus panics at any other.

use std::io;
use std::os::fd::OwnedFd;

use async_trait::async_trait;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use zbus::connection::socket::{ReadHalf, Socket, Split};

/// With the zero that ends it. No string holds a zero, so a longer name cannot match.
const SENDER: &[u8] = b"org.freedesktop.systemd1\0";
const UNIQUE_NAME: &[u8; SENDER.len()] = b":org.freedesktop.systemd\0";
/// The field's code, and the signature of a string. The name's length comes next.
const FIELD: &[u8] = b"\x07\x01s\0";
const NAME_AT: usize = FIELD.len() + size_of::<u32>();

#[derive(Debug)]
pub struct PrivateSocket(pub UnixStream);

#[derive(Debug)]
pub struct Reader(OwnedReadHalf);

impl Socket for PrivateSocket {
    type ReadHalf = Reader;
    type WriteHalf = OwnedWriteHalf;

    fn split(self) -> Split<Reader, OwnedWriteHalf> {
        let (read, write) = self.0.into_split();
        Split::new(Reader(read), write)
    }
}

#[async_trait]
impl ReadHalf for Reader {
    /// systemd sends a header in one piece, and zbus reads all of its fields with one call.
    async fn recvmsg(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        let (length, descriptors) = self.0.recvmsg(buffer).await?;
        rename_sender(&mut buffer[..length]);
        Ok((length, descriptors))
    }
}

fn rename_sender(bytes: &mut [u8]) {
    let is_sender = |it: &[u8]| it.starts_with(FIELD) && it.ends_with(SENDER);
    if let Some(at) = bytes.windows(NAME_AT + SENDER.len()).position(is_sender) {
        bytes[at + NAME_AT..][..SENDER.len()].copy_from_slice(UNIQUE_NAME);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_sender_is_renamed() {
        let field = |code: &str, name: &str| format!("{code}\x01s\0\x18\0\0\0{name}\0");
        let destination = field("\x06", "org.freedesktop.systemd1");
        let mut header =
            (destination.clone() + &field("\x07", "org.freedesktop.systemd1")).into_bytes();
        super::rename_sender(&mut header);
        assert_eq!(header, (destination + &field("\x07", ":org.freedesktop.systemd")).into_bytes());
    }
}
