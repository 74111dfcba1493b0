//! Two ttrpc connections over one byte stream. Nothing here does I/O.
//!
//! A frame is a connection's number, a length and that many bytes. Frames do not begin or end where
//! ttrpc messages do.

use ttrpc::MessageHeader;
use ttrpc::proto::{MESSAGE_HEADER_LENGTH, MESSAGE_LENGTH_MAX};

use crate::Error;

const FRAME_HEADER_LENGTH: usize = 8;
/// The runtime reads each frame into a buffer of this size, and fails on a longer one.
const MAX_SENT_FRAME: usize = 4096;
const MAX_RECEIVED_FRAME: usize = MESSAGE_HEADER_LENGTH + MESSAGE_LENGTH_MAX;

/// Each is named after the side that serves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Plugin = 1,
    Runtime = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub connection: Connection,
    /// ttrpc's number for a call, which its answer repeats.
    pub call: u32,
    pub is_request: bool,
    pub payload: Vec<u8>,
}

impl Message {
    pub fn to_frames(&self) -> Vec<u8> {
        let header =
            if self.is_request { MessageHeader::new_request } else { MessageHeader::new_response };
        let mut bytes = Vec::from(header(self.call, self.payload.len() as u32));
        bytes.extend(&self.payload);
        let mut frames = Vec::new();
        for part in bytes.chunks(MAX_SENT_FRAME) {
            frames.extend(
                [self.connection as u32, part.len() as u32].map(u32::to_be_bytes).as_flattened(),
            );
            frames.extend(part);
        }
        frames
    }
}

/// Turns received bytes into messages. It holds at most one unfinished message for each connection,
/// and refuses a frame or a message that is too large as soon as it has the header.
#[derive(Debug, Default)]
pub struct Decoder {
    frame_header: Vec<u8>,
    /// The frame that is being received, and how many of its bytes are still to come.
    frame: Option<(Connection, usize)>,
    unfinished: [Vec<u8>; 2],
}

impl Decoder {
    /// Returns the messages that these bytes complete.
    pub fn push(&mut self, mut bytes: &[u8]) -> Result<Vec<Message>, Error> {
        let mut messages = Vec::new();
        while !bytes.is_empty() {
            let wanted =
                self.frame.map_or(FRAME_HEADER_LENGTH - self.frame_header.len(), |(_, left)| left);
            let part;
            (part, bytes) = bytes.split_at(wanted.min(bytes.len()));
            match self.frame {
                None => self.add_to_header(part)?,
                Some((connection, left)) => {
                    self.frame =
                        Some((connection, left - part.len())).filter(|(_, left)| *left > 0);
                    self.add_to_connection(connection, part, &mut messages)?;
                }
            }
        }
        Ok(messages)
    }

    fn add_to_header(&mut self, part: &[u8]) -> Result<(), Error> {
        self.frame_header.extend(part);
        let ([number, length], []) = self.frame_header.as_chunks() else { return Ok(()) };
        let connection = match u32::from_be_bytes(*number) {
            1 => Connection::Plugin,
            2 => Connection::Runtime,
            other => return Err(Error::NoSuchConnection(other)),
        };
        let length = u32::from_be_bytes(*length) as usize;
        if length > MAX_RECEIVED_FRAME {
            return Err(Error::TooLarge(length));
        }
        self.frame = (length > 0).then_some((connection, length));
        self.frame_header.clear();
        Ok(())
    }

    fn add_to_connection(
        &mut self,
        connection: Connection,
        part: &[u8],
        messages: &mut Vec<Message>,
    ) -> Result<(), Error> {
        let unfinished = &mut self.unfinished[connection as usize - 1];
        unfinished.extend(part);
        let mut rest = unfinished.as_slice();
        while let Some((header, body)) = rest.split_at_checked(MESSAGE_HEADER_LENGTH) {
            let header = MessageHeader::from(header);
            let length = header.length as usize;
            if length > MESSAGE_LENGTH_MAX {
                return Err(Error::TooLarge(length));
            }
            let Some((payload, after)) = body.split_at_checked(length) else { break };
            let is_request = header.type_ == ttrpc::proto::MESSAGE_TYPE_REQUEST;
            messages.push(Message {
                connection,
                call: header.stream_id,
                is_request,
                payload: payload.to_vec(),
            });
            rest = after;
        }
        // A new buffer, so that one large message does not keep its memory for good.
        if rest.len() < unfinished.len() {
            *unfinished = rest.to_vec();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(connection: Connection, length: usize) -> Message {
        Message { connection, call: 7, is_request: length > 0, payload: vec![length as u8; length] }
    }

    #[test]
    fn messages_survive_any_cut_and_a_frame_of_the_other_connection() {
        let (long, short) = (message(Connection::Plugin, 9000), message(Connection::Runtime, 0));
        let frames = long.to_frames();
        assert_eq!(frames[..8], [0, 0, 0, 1, 0, 0, 16, 0]);
        let (first, rest) = frames.split_at(FRAME_HEADER_LENGTH + MAX_SENT_FRAME);
        let bytes = [first, &[0, 0, 0, 2, 0, 0, 0, 0], &short.to_frames(), rest].concat();
        for size in [1, 7, 4096, bytes.len()] {
            let mut decoder = Decoder::default();
            let decoded: Vec<_> =
                bytes.chunks(size).flat_map(|part| decoder.push(part).unwrap()).collect();
            assert_eq!(decoded, [short.clone(), long.clone()], "{size}");
        }
    }

    #[test]
    fn what_is_too_large_is_refused_at_its_header() {
        let frame = [0, 0, 0, 1, 0, 0x50, 0, 0];
        let message = [0, 0, 0, 1, 0, 0, 0, 10, 0, 0x50, 0, 0, 0, 0, 0, 1, 1, 0];
        for header in [&frame[..], &message] {
            assert!(matches!(Decoder::default().push(header), Err(Error::TooLarge(0x50_0000))));
        }
        assert!(matches!(Decoder::default().push(&[9; 8]), Err(Error::NoSuchConnection(_))));
    }
}
