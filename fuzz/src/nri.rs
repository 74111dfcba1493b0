//! What comes over NRI's socket.

use cgward_nri::api::{Notice, StateChange};
use cgward_nri::multiplexer::Decoder;
use cgward_proto::protobuf::Message as _;

/// How the bytes are cut must not matter, and what was decoded must survive being sent.
pub fn fuzz(input: &[u8]) {
    let whole = Decoder::default().push(input);
    let mut decoder = Decoder::default();
    let parts: Result<Vec<_>, _> =
        input.chunks(1 + input.len() % 13).map(|part| decoder.push(part)).collect();
    assert_eq!(whole.as_ref().ok(), parts.map(|parts| parts.concat()).as_ref().ok());
    for message in whole.unwrap_or_default() {
        let again = Decoder::default().push(&message.to_frames()).expect("our frames are valid");
        let _ = StateChange::parse_from_bytes(&message.payload);
        if let Ok(notice) = Notice::parse_from_bytes(&message.payload) {
            let _ = cgward::agent::nri::convert::spec_of(&notice).resources.typed();
        }
        assert_eq!(again, [message]);
    }
}
