//! `/metrics`, `/healthz` and `/readyz`. A request gets the last scan's text and never causes any work.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::ready;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::errno::Errno;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch::Receiver;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout, timeout_at};

use super::metrics;
use super::nri::Health;
use crate::report::note;

const MAX_CLIENTS: usize = 64;
const MAX_HEADERS: usize = 64;
const MAX_REQUEST_BYTES: usize = 8192;
const CLIENT_DEADLINE: Duration = Duration::from_secs(5);
/// A connection is not closed in favour of a newer one until it has had this long to finish.
const CLIENT_GRACE: Duration = Duration::from_millis(100);
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// What the server answers with, until the next scan replaces it.
pub struct Page {
    pub metrics: Arc<str>,
    /// The plugin's metrics do not wait for a scan.
    pub plugin: Option<Health>,
    /// `/healthz` succeeds until this moment.
    pub good_until: Option<Instant>,
}

impl Page {
    pub fn before_first_scan() -> Self {
        Self { metrics: metrics::last_scan(None).into(), plugin: None, good_until: None }
    }

    pub fn all_metrics(&self) -> String {
        format!("{}{}", self.metrics, self.plugin.map(metrics::of_plugin).unwrap_or_default())
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<String> {
        let is_fresh = self.good_until.is_some_and(|until| Instant::now() < until);
        let (status, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            "/metrics" => (StatusCode::OK, self.all_metrics()),
            "/readyz" if self.plugin.is_some_and(|it| it.waiting.is_some()) => {
                (StatusCode::SERVICE_UNAVAILABLE, "the NRI plugin is not connected\n".into())
            }
            "/healthz" | "/readyz" if is_fresh => (StatusCode::OK, "ok\n".into()),
            "/healthz" | "/readyz" => {
                (StatusCode::SERVICE_UNAVAILABLE, "no recent scan reached the containers\n".into())
            }
            _ => (StatusCode::NOT_FOUND, "see /metrics and /healthz\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        response
    }
}

pub async fn start(address: SocketAddr, page: Receiver<Page>) -> anyhow::Result<()> {
    // This is not reported as misuse: the address may come up later, so a restart can help.
    let listener = bind(address).await.map_err(|error| {
        anyhow!("--listen {address}: {error}; name a free port on an address of this node")
    })?;
    note(&format!("serving http://{}/metrics", listener.local_addr()?));
    tokio::spawn(accept_clients(listener, page, CLIENT_DEADLINE));
    Ok(())
}

/// At the limit on connections, the oldest is closed for each new one. Idle clients therefore
/// cannot keep a readiness probe waiting.
async fn accept_clients(listener: TcpListener, page: Receiver<Page>, deadline: Duration) {
    let mut clients: VecDeque<(Instant, JoinHandle<_>)> = VecDeque::new();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // The likely cause is a lack of descriptors, so trying again at once would spin.
            sleep(Duration::from_millis(200)).await;
            continue;
        };
        clients.retain(|(_, task)| !task.is_finished());
        if clients.len() >= MAX_CLIENTS
            && let Some((accepted, mut oldest)) = clients.pop_front()
        {
            let _ = timeout_at((accepted + CLIENT_GRACE).into(), &mut oldest).await;
            oldest.abort();
        }
        let task = tokio::spawn(timeout(deadline, respond(client, page.clone())));
        clients.push_back((Instant::now(), task));
    }
}

/// `[::]` means every address, on a kernel without IPv6 too.
async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error)
            if address.ip().is_unspecified()
                && error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32) =>
        {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    }
}

/// Answers one request, and closes the connection.
async fn respond(mut client: TcpStream, page: Receiver<Page>) -> io::Result<()> {
    let answer = |request| ready(Ok::<_, Infallible>(page.borrow().answer(&request)));
    // hyper answers a malformed or oversized request itself, before it returns the error.
    let _ = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_headers(MAX_HEADERS)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(&mut client), service_fn(answer))
        .await;
    client.shutdown().await?;
    // Closing with input unread would reset the connection, and could lose the answer.
    io::copy(&mut client.take(1 << 20), &mut io::sink()).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn health_needs_a_recent_good_scan() {
        let request = Request::get("/healthz").body(()).unwrap();
        let health =
            |good_until| Page { good_until, ..Page::before_first_scan() }.answer(&request).status();
        assert_eq!(health(None), 503);
        assert_eq!(health(Some(Instant::now())), 503);
        assert_eq!(health(Some(Instant::now() + Duration::from_secs(60))), 200);
    }

    /// Sends `request`, and returns all that arrives until the server closes the connection.
    async fn ask(client: &mut TcpStream, request: &str) -> String {
        client.write_all(request.as_bytes()).await.unwrap();
        let mut answer = String::new();
        let read = timeout(Duration::from_secs(60), client.read_to_string(&mut answer)).await;
        read.expect("the server never closes the connection").unwrap();
        answer
    }

    async fn connect_clients(count: usize, deadline: Duration) -> Vec<TcpStream> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (_, page) = tokio::sync::watch::channel(Page::before_first_scan());
        tokio::spawn(accept_clients(listener, page, deadline));
        let mut clients = Vec::new();
        for _ in 0..count {
            clients.push(TcpStream::connect(address).await.unwrap());
        }
        clients
    }

    #[tokio::test]
    async fn at_the_limit_only_the_oldest_idle_client_makes_way() {
        const REQUEST: &str = "GET /metrics HTTP/1.1\r\n\r\n";
        let mut clients = connect_clients(MAX_CLIENTS + 1, Duration::from_secs(86_400)).await;
        assert!(ask(&mut clients[MAX_CLIENTS], REQUEST).await.starts_with("HTTP/1.1 200"));
        assert_eq!(ask(&mut clients[0], "").await, "");
        assert!(ask(&mut clients[1], REQUEST).await.starts_with("HTTP/1.1 200"));
    }

    #[tokio::test]
    async fn an_idle_client_is_closed_at_the_deadline() {
        let mut clients = connect_clients(1, Duration::from_millis(1)).await;
        assert_eq!(ask(&mut clients[0], "").await, "");
    }
}
