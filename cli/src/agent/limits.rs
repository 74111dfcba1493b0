//! Reads, at each scan, what the limits have done to the containers since the last.

use std::collections::BTreeSet;

use anyhow::Result;
use cgward_inventory::Inventory;
use cgward_inventory::changes::Change;
use cgward_inventory::monitor::Pass;
use cgward_inventory::usage::Sampler;
use cgward_policy::usage::effects::{Effects, pids, throttled};

use super::schedule::Work;

#[derive(Default)]
pub struct LimitWatch {
    sampler: Option<Sampler>,
    /// The inventory's listing that the sampler was made from.
    listing: u64,
    /// The cgroups whose limits have been written since the last look.
    written: BTreeSet<String>,
    is_all_written: bool,
}

impl LimitWatch {
    pub fn note(&mut self, work: &Work) {
        self.is_all_written |= work.pass >= Pass::Files;
        for change in &work.changes {
            if let Change::Cgroup(path) = change {
                self.written.insert(path.clone());
            }
        }
    }

    /// Returns the readings of this look and the last.
    pub async fn look(&mut self, inventory: &Inventory, effects: &mut Effects) -> Result<&Sampler> {
        let mut sampler = match self.sampler.take() {
            Some(sampler) if self.listing == inventory.listing => sampler,
            earlier => {
                let mut sampler = Sampler::of(inventory).await?;
                sampler.resume(earlier.map(|it| it.usage).unwrap_or_default());
                sampler
            }
        };
        sampler.read_few(|path| self.is_all_written || self.written.contains(path));
        (self.listing, self.written, self.is_all_written) =
            (inventory.listing, BTreeSet::new(), false);
        (effects.throttled, effects.pids) = (throttled(&sampler.usage), pids(&sampler.usage));
        Ok(self.sampler.insert(sampler))
    }
}
