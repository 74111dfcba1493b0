//! The client against a server that misbehaves in ways that containerd will not on request.

use std::time::Duration;

use bytes::Bytes;
use cgward_proto::cri::Id;
use cgward_proto::grpc::{Channel, Code, Error, MAX_MESSAGE_BYTES};
use h2::server::SendResponse;
use http::{HeaderMap, Request, Response};
use tokio::net::UnixListener;

async fn answer(mut request: Request<h2::RecvStream>, mut respond: SendResponse<Bytes>) {
    let sent = request.body_mut().data().await.unwrap().unwrap();
    let body = match request.uri().path() {
        "/test/Echo" => {
            assert_eq!(request.headers()["containerd-namespace"], "k8s.io");
            sent
        }
        "/test/Twice" => {
            let mut stream = respond.send_response(Response::new(()), false).unwrap();
            let both = [&sent[..], &sent[..]].concat();
            for piece in [&both[..3], &both[3..sent.len() + 2], &both[sent.len() + 2..]] {
                stream.send_data(Bytes::copy_from_slice(piece), false).unwrap();
            }
            return stream.send_trailers(HeaderMap::new()).unwrap();
        }
        "/test/Short" => sent.slice(..sent.len() - 1),
        "/test/Huge" => vec![0; MAX_MESSAGE_BYTES + 6].into(),
        "/test/Silent" => return std::future::pending().await,
        _ => {
            let refusal =
                Response::builder().header("grpc-status", 5).header("grpc-message", "100%25 gone");
            respond.send_response(refusal.body(()).unwrap(), true).unwrap();
            return;
        }
    };
    let mut stream = respond.send_response(Response::new(()), false).unwrap();
    stream.send_data(body, false).unwrap();
    let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    stream.send_trailers(ok).unwrap();
}

async fn connect(deadline: Duration) -> Channel {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let listener = UnixListener::bind(&socket).unwrap();
    tokio::spawn(async move {
        let (stream, _) = listener.accept().await.unwrap();
        let mut connection = h2::server::handshake(stream).await.unwrap();
        while let Some(Ok((request, respond))) = connection.accept().await {
            tokio::spawn(answer(request, respond));
        }
    });
    Channel::connect(&socket).await.unwrap().with_deadline(deadline)
}

async fn call(method: &str, deadline: Duration) -> Result<String, Error> {
    let channel = connect(deadline).await;
    let request = Id { id: "abc".into(), ..Id::new() };
    Ok(channel.call::<Id>("test", method, Some("k8s.io"), &request).await?.id)
}

const AMPLE: Duration = Duration::from_secs(60);
const BRIEF: Duration = Duration::from_millis(50);

#[tokio::test]
async fn a_message_makes_the_round_trip() {
    assert_eq!(call("Echo", AMPLE).await.unwrap(), "abc");
}

#[tokio::test]
async fn a_refusal_keeps_its_code_and_words() {
    let error = call("Missing", AMPLE).await.unwrap_err();
    assert_eq!(error.code(), Some(Code::NotFound));
    assert_eq!(error.to_string(), "100% gone (NotFound)");
}

#[tokio::test]
async fn bad_answers_are_errors() {
    assert!(matches!(call("Short", AMPLE).await, Err(Error::Protocol(_))));
    assert!(matches!(call("Huge", AMPLE).await, Err(Error::TooLarge)));
    assert!(matches!(call("Silent", BRIEF).await, Err(Error::Deadline { .. })));
}

#[tokio::test]
async fn a_stream_has_each_message_however_it_is_cut_and_then_fails() {
    let (channel, request) = (connect(AMPLE).await, Id { id: "abc".into(), ..Id::new() });
    let mut stream = channel.subscribe("test", "Twice", &request).await.unwrap();
    for _ in 0..2 {
        assert_eq!(stream.next::<Id>().await.unwrap(), request);
    }
    assert!(matches!(stream.next::<Id>().await, Err(Error::Protocol(_))));
    let mut refused = channel.subscribe("test", "Missing", &request).await.unwrap();
    assert_eq!(refused.next::<Id>().await.unwrap_err().code(), Some(Code::NotFound));
}
