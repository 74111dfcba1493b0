//! Reads, at each scan, what the limits have done to the containers since the last.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use cgward_host::kernel_log;
use cgward_inventory::changes::Change;
use cgward_inventory::monitor::Pass;
use cgward_inventory::usage::Sampler;
use cgward_inventory::{Inventory, suspects};
use cgward_policy::causes::oom::Suspect;
use cgward_policy::finding::Subject;
use cgward_policy::level::{Level, pod_uid_of};
use cgward_policy::oom::Kill;
use cgward_policy::usage::Usage;
use cgward_policy::usage::effects::{ByLevel, Effects, PodName, pids, pod_name, throttled};

use super::schedule::Work;

pub struct LimitWatch {
    sampler: Option<Sampler>,
    /// The inventory's listing that the sampler was made from.
    listing: u64,
    /// The cgroups whose limits have been written since the last look.
    written: BTreeSet<String>,
    is_all_written: bool,
    oom_kills: ByLevel,
    /// The kernel's own count of kills, when its log was last read.
    kills_since_boot: Option<u64>,
    /// The time and pid of each kill that the kernel's log held last. `None` until the first look,
    /// whose kills are not counted: after a restart, Prometheus would take them for new ones.
    seen: Option<BTreeSet<(Option<Duration>, i32)>>,
}

impl LimitWatch {
    pub fn new(counts_past_kills: bool) -> Self {
        Self {
            sampler: None,
            listing: 0,
            written: BTreeSet::new(),
            is_all_written: false,
            oom_kills: ByLevel::default(),
            kills_since_boot: None,
            seen: counts_past_kills.then(BTreeSet::new),
        }
    }

    pub fn note(&mut self, work: &Work) {
        self.is_all_written |= work.pass >= Pass::Files;
        for change in &work.changes {
            if let Change::Cgroup(path) = change {
                self.written.insert(path.clone());
            }
        }
    }

    /// Adds to `effects` whatever it saw before an error.
    pub async fn look(&mut self, inventory: &Inventory, effects: &mut Effects) -> Result<()> {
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
        let counted = self.count_oom_kills(inventory, &sampler.usage).await;
        self.sampler = Some(sampler);
        counted.map(|()| effects.oom_kills = self.oom_kills.clone())
    }

    async fn count_oom_kills(&mut self, inventory: &Inventory, usage: &Usage) -> Result<()> {
        inventory.require_pods()?;
        // Reading the log costs far more than all else that a scan of a small node does.
        let count = kernel_log::kills_since_boot();
        if count.is_none() || count != self.kills_since_boot {
            self.count_logged_kills(inventory, usage).await?;
            self.kills_since_boot = count;
        }
        // Prometheus sees an increase only in a series that already exists.
        let of_no_pod = Subject::default();
        let subjects = || inventory.pods.iter().map(|pod| &pod.subject);
        for subject in subjects().chain([&of_no_pod]) {
            for level in Level::AROUND_A_CONTAINER {
                self.oom_kills.update(subject, level, |count| count);
            }
        }
        let names: BTreeSet<PodName> = subjects().filter_map(pod_name).collect();
        self.oom_kills.of_pods.retain(|(pod, _), _| names.contains(pod));
        Ok(())
    }

    async fn count_logged_kills(&mut self, inventory: &Inventory, usage: &Usage) -> Result<()> {
        let kills = kernel_log::past_kills().context("cannot read the kernel's log")?;
        let key = |kill: &Kill| (kill.since_boot, kill.pid);
        let seen = self.seen.replace(kills.iter().map(key).collect());
        for kill in
            kills.iter().filter(|kill| seen.as_ref().is_some_and(|seen| !seen.contains(&key(kill))))
        {
            if let Some((subject, level)) = attribute(kill, inventory, usage).await {
                self.oom_kills.update(&subject, level, |count| count + 1.0);
            }
        }
        Ok(())
    }
}

/// `None` if the victim is not known to be a container's process.
async fn attribute(kill: &Kill, inventory: &Inventory, usage: &Usage) -> Option<(Subject, Level)> {
    let uid = pod_uid_of(kill.victim_cgroup.as_ref()?);
    let pod = inventory.pods.iter().find(|pod| Some(&pod.uid) == uid.as_ref());
    let suspects = match (pod, &uid) {
        (Some(pod), _) => suspects::of_pod(inventory, usage, pod).await,
        (None, Some(uid)) => vec![Suspect { pod_uid: Some(uid), ..Suspect::default() }],
        (None, None) => usage.containers.iter().map(|it| suspects::of_lone(usage, it)).collect(),
    };
    let suspect = suspects.into_iter().find(|suspect| suspect.is_victim_of(kill, &[]))?;
    let level = kill.level(suspect.victim(kill))?;
    Some((suspect.subject, level))
}
