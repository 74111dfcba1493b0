//! Hears of each systemd reload.

use std::time::Duration;

use anyhow::{Result, bail};
use cgward_host::bus::Bus;
use cgward_host::systemd::{self, MANAGER};
use futures_util::StreamExt;
use tokio::sync::watch::Sender;
use tokio::time::{sleep, timeout};
use zbus::message::Type;
use zbus::{MatchRule, MessageStream};

use crate::report::note;

const RECONNECT_PAUSE: Duration = Duration::from_secs(5);
const MATCH_DEADLINE: Duration = Duration::from_secs(15);

/// Adds one for each reload, and for each gap in which one could have been missed.
pub async fn count(reloads: Sender<u64>) {
    let mut has_gap = false;
    while systemd::is_running() {
        let Err(error) = listen(&reloads, &mut has_gap).await;
        if !std::mem::replace(&mut has_gap, true) {
            note(&format!("systemd's reloads go unheard until it answers again: {error:#}"));
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

async fn listen(reloads: &Sender<u64>, has_gap: &mut bool) -> Result<std::convert::Infallible> {
    let bus = Bus::to_systemd().await?;
    let rule = MatchRule::builder().msg_type(Type::Signal).path(MANAGER.path)?;
    let rule = rule.interface(MANAGER.interface)?.member("Reloading")?.build();
    let matching = MessageStream::for_match_rule(rule, bus.connection(), None);
    let mut signals = timeout(MATCH_DEADLINE, matching).await??;
    // systemd sends no signals unless somebody has subscribed.
    bus.call::<_, ()>(MANAGER, "Subscribe", &()).await?;
    let add = || reloads.send_modify(|count| *count += 1);
    if std::mem::take(has_gap) {
        add();
    }
    while let Some(signal) = signals.next().await {
        let is_start: bool = signal?.body().deserialize()?;
        if !is_start {
            add();
        }
    }
    bail!("the connection closed")
}
