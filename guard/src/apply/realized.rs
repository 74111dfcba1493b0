//! Remembers which other pods a call to systemd cannot disturb, so that repairing every container
//! of a node does not read every pod once for each.
//!
//! A call rewrites a neighbour only if systemd has not realized that since its last reload, and
//! each call realizes all of its neighbours. One that had nothing to lose then is left out of the
//! next calls' surveys.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cgward_host::Host;

use crate::lock;

/// systemd also realizes a slice's members anew when the controllers that they need have changed.
const LIFETIME: Duration = Duration::from_secs(10);

/// What the repairs of one process share.
#[derive(Default)]
pub struct Realized(Mutex<Option<SafeNeighbours>>);

pub(super) struct SafeNeighbours {
    pub paths: BTreeSet<String>,
    /// The reload that they have been realized since.
    reload: u64,
    since: Instant,
}

impl Realized {
    /// Nothing is known afterwards, unless the call ends well and [`Self::keep`] follows.
    pub(super) fn take(&self, host: &dyn Host) -> SafeNeighbours {
        let known = mem::take(&mut *lock(&self.0));
        let known = known.filter(|it| it.is_current(host) && host.now() < it.since + LIFETIME);
        known.unwrap_or_else(|| SafeNeighbours::none(host))
    }

    pub(super) fn keep(&self, safe: SafeNeighbours) {
        *lock(&self.0) = Some(safe);
    }
}

impl SafeNeighbours {
    pub fn none(host: &dyn Host) -> Self {
        Self { paths: BTreeSet::new(), reload: host.last_reload(), since: host.now() }
    }

    pub fn is_current(&self, host: &dyn Host) -> bool {
        self.reload == host.last_reload()
    }
}
