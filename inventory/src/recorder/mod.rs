//! Notices incidents as they happen, and keeps them in the history.

mod endings;
mod ledger;
mod slowness;

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;
use cgward_history::History;
use cgward_policy::causes::Cause;
use cgward_policy::finding::Finding;

use self::endings::Endings;
use self::ledger::Ledger;
use self::slowness::Slowness;
use crate::Inventory;
use crate::changes::{Change, Changes};
use crate::usage::Sampler;

/// What has entered a pod's history.
pub struct News {
    pub uid: String,
    /// Its count is zero if it only says more of an episode, or that one goes on.
    pub cause: Cause,
}

pub struct Recorder {
    ledger: Ledger,
    endings: Endings,
    slowness: Slowness,
}

impl Recorder {
    /// Without a history, it tells what came before it only if `tells_the_past`: after each restart,
    /// that would seem new again.
    pub fn new(history: Option<History>, tells_the_past: bool) -> Self {
        Self {
            ledger: Ledger::new(history, tells_the_past),
            endings: Endings::default(),
            slowness: Slowness::default(),
        }
    }

    /// Looks for kills, exits and evictions. It costs one read if there are none.
    pub async fn look_at_endings(
        &mut self,
        inventory: &Inventory,
        changes: &BTreeSet<Change>,
        source: Option<&mut Changes>,
    ) -> Result<()> {
        self.slowness.note(changes);
        self.endings.note_exits(source.map(|it| std::mem::take(&mut it.exits)).unwrap_or_default());
        self.endings.look(inventory, &mut self.ledger).await
    }

    /// Looks for what holds containers back. `scanned` has the readings of this scan and the last.
    pub async fn look_at_running(
        &mut self,
        inventory: &Inventory,
        scanned: &Sampler,
    ) -> Result<()> {
        self.slowness.look(inventory, scanned, &mut self.ledger).await
    }

    /// Writes what has changed, and returns it.
    pub async fn finish(&mut self, inventory: &Inventory, is_scan: bool) -> Vec<News> {
        self.ledger.save(inventory, is_scan).await;
        self.ledger.take_news(self.endings.has_looked())
    }

    /// Why incidents are not reaching the history.
    pub fn failure(&self) -> Option<Finding> {
        self.ledger.failure()
    }

    /// When it must look at the endings again, although nothing has changed.
    pub fn next_wake(&self) -> Option<Instant> {
        self.endings.next_wake
    }
}
