//! Publishes the Kubernetes Events that the agent hands it.
//!
//! It runs beside the agent, in a container without privileges, and is the only part of cgward that
//! has a token or speaks TLS. It decides nothing and keeps nothing.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod event;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cgward_policy::finding::one_line;
use cgward_policy::pod_events::{Answer, SOCKET, Series};
use k8s_openapi::api::core::v1::Event;
use kube::api::{Api, Patch, PatchParams};
use kube::{Client, Config, ResourceExt};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

/// A pause of so many milliseconds comes before each call, so that nodes which have the same
/// trouble at the same moment do not all call at once.
const PAUSE: std::ops::Range<u64> = 1000..4000;
const CALL_DEADLINE: Duration = Duration::from_secs(20);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let node = std::env::var("NODE_NAME").context("set NODE_NAME to the name of this Node")?;
    let mut config =
        Config::incluster().context("cannot find the API server; run this in a pod")?;
    // The agent decides when to try again, within its limits on the rate.
    config.default_retry = false;
    let client = Client::try_from(config)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let work = async {
        loop {
            // The agent is away while it starts or restarts.
            if let Ok(agent) = UnixStream::connect(SOCKET).await
                && let Err(error) = relay(agent, &client, &node).await
            {
                log(&format!("the connection to the agent has ended: {error}"));
            }
            sleep(Duration::from_secs(2)).await;
        }
    };
    tokio::select! { _ = terminate.recv() => Ok(()), never = work => never }
}

async fn relay(agent: UnixStream, client: &Client, node: &str) -> io::Result<()> {
    let (reader, mut writer) = agent.into_split();
    let (mut lines, mut last) = (BufReader::new(reader).lines(), Answer::Published);
    while let Some(line) = lines.next_line().await? {
        let series: Series = serde_json::from_str(&line)?;
        sleep(Duration::from_millis(fastrand::u64(PAUSE))).await;
        let event = event::of(&series, node);
        let (answer, words) = apply(client, &event).await;
        // An outage gets a line at its start, and one at its end.
        if answer != last || answer == Answer::Rejected {
            log(&format!("{}: {words}", event.name_any()));
        }
        last = answer;
        writer.write_all((serde_json::to_string(&answer)? + "\n").as_bytes()).await?;
    }
    Ok(())
}

/// Server-side apply creates the Event or brings it up to date, in one call and without a read.
async fn apply(client: &Client, event: &Event) -> (Answer, String) {
    let events = Api::<Event>::namespaced(client.clone(), &event.namespace().unwrap_or_default());
    let (name, manager) = (event.name_any(), PatchParams::apply(event::COMPONENT).force());
    match timeout(CALL_DEADLINE, events.patch(&name, &manager, &Patch::Apply(event))).await {
        Ok(Ok(_)) => (Answer::Published, "Events are published again".to_owned()),
        Ok(Err(kube::Error::Api(status))) if is_rejection(status.code) => {
            (Answer::Rejected, format!("the API server rejects it: {}", status.message))
        }
        Ok(Err(error)) => {
            (Answer::Failed, format!("Events wait for the API server: {:#}", anyhow!(error)))
        }
        Err(_) => (Answer::Failed, "Events wait for the API server, which is silent".to_owned()),
    }
}

/// A token that has expired, a timeout and "too many requests" say nothing of the Event.
fn is_rejection(code: u16) -> bool {
    (400..500).contains(&code) && ![401, 408, 429].contains(&code)
}

fn log(line: &str) {
    let _ = writeln!(io::stderr(), "cgward-publisher: {}", one_line(line));
}
