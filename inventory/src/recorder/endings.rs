//! Finds the pods in which something was killed or has ended, and examines only those.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use cgward_host::kernel_log;
use cgward_policy::causes::logs::Logs;
use cgward_policy::causes::runs::{Ending, PodEvidence, Run};
use cgward_policy::causes::{exits, oom};
use cgward_policy::level::pod_uid_of;
use cgward_policy::pods::{Member, Pod, State};

use super::ledger::Ledger;
use crate::evidence::{logs, runs};
use crate::usage::{Counters, Sampler};
use crate::{Inventory, pods};

/// The kubelet logs an eviction only after the pod has ended.
const AFTER_A_PODS_END: Duration = Duration::from_secs(4);
/// However many pods end, the daemons' log is read no more often.
const BETWEEN_READS: Duration = Duration::from_secs(10);
const EXITS_KEPT_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Endings {
    /// The node's count of OOM kills, and the inventory's listing, at the last look.
    looked: Option<(Option<u64>, u64)>,
    /// Of the latest kill in the kernel's log then.
    logged_until: Option<Duration>,
    /// From containerd's events, by the container's id.
    exits: BTreeMap<String, Ending>,
    /// The uids of the pods whose kills are left to the next look.
    unsettled: BTreeSet<String>,
    log_read: Option<Instant>,
    pub next_wake: Option<Instant>,
}

impl Endings {
    pub fn has_looked(&self) -> bool {
        self.looked.is_some()
    }

    pub fn note_exits(&mut self, exits: Vec<(String, Ending)>) {
        self.exits.retain(|_, exit| !exit.time.elapsed().is_ok_and(|age| age > EXITS_KEPT_FOR));
        self.exits.extend(exits);
    }

    pub async fn look(&mut self, inventory: &Inventory, ledger: &mut Ledger) -> Result<()> {
        let is_woken = self.next_wake.take_if(|wake| *wake <= Instant::now()).is_some();
        // Without the exited containers, their kills would be told again later. The counts can wait.
        inventory.require_pods()?;
        let now = (kernel_log::kills_since_boot(), inventory.listing);
        if self.looked == Some(now) && !is_woken {
            return Ok(());
        }
        let has_killed = self.looked.map_or(now.0 != Some(0), |(kills, _)| kills != now.0)
            || !self.unsettled.is_empty();
        let read =
            has_killed.then(|| logs::of_kernel(&inventory.sources, &inventory.pods)).transpose();
        let (kernel, outcome) = match read {
            Ok(kernel) => (kernel, Ok(())),
            Err(error) => (None, Err(error)),
        };
        let (mut pods, logs) = (recent_pods(inventory), Logs { kernel, daemons: None });
        let with_kills = match has_killed {
            true => self.pods_with_kills(inventory, &mut pods, &logs, ledger),
            false => BTreeSet::new(),
        };
        pods.retain(|pod| with_kills.contains(&pod.uid) || has_untold_end(pod, ledger));
        if !pods.is_empty() {
            self.examine(inventory, &pods, logs, ledger).await?;
        }
        self.looked = Some(now);
        outcome.context("cannot read the kernel's log")
    }

    /// Their uids. It adds to `pods` those that CRI does not list.
    fn pods_with_kills(
        &mut self,
        inventory: &Inventory,
        pods: &mut Vec<Pod>,
        logs: &Logs,
        ledger: &mut Ledger,
    ) -> BTreeSet<String> {
        let (sources, boot) = (&*inventory.sources, inventory.sources.boot_id());
        pods.extend(pods::unlisted(sources, pods));
        let kills = logs.kernel.iter().flat_map(|log| &log.kills).map(|logged| &logged.kill);
        let new = kills
            .clone()
            .filter(|kill| kill.since_boot.is_none() || kill.since_boot > self.logged_until);
        let is_known = |uid: &String| pods.iter().any(|pod| pod.uid == *uid);
        let own_pod =
            |path| pod_uid_of(path).filter(is_known).or_else(|| sources.own_pod_in_log(path));
        let mut uids: BTreeSet<String> =
            new.filter_map(|kill| own_pod(kill.victim_cgroup.as_ref()?)).collect();
        uids.append(&mut self.unsettled);
        self.logged_until = self.logged_until.max(kills.filter_map(|kill| kill.since_boot).max());
        let nameless = uids
            .iter()
            .filter(|uid| !is_known(uid))
            .filter(|uid| self.has_looked() || !ledger.has_told_of(uid));
        pods.extend(nameless.map(|uid| pods::nameless(uid)).collect::<Vec<_>>());

        let (paths, Ok(mounts)) = (sources.pod_cgroups(), sources.host.mounts()) else {
            return uids;
        };
        let tasks: BTreeMap<_, _> =
            inventory.tasks.iter().map(|task| (task.id(), &task.cgroup)).collect();
        let options = sources.host.mount_options().unwrap_or_default();
        let count = |cgroup: &_| Counters { host: sources.host, cgroup }.kills(&options);
        for pod in pods {
            let of_pod = paths.get(&pod.uid).and_then(|path| count(&mounts.cgroup(path)));
            let counted = match of_pod.filter(|it| it.ooms.is_some()) {
                Some(counters) => counters.processes,
                None => pod.ids().filter_map(|id| Some(count(tasks.get(id)?)?.processes)).sum(),
            };
            if counted != ledger.get(&pod.uid).map_or(0, |entry| entry.counted) {
                ledger.entry(pod, &boot).counted = counted;
                uids.insert(pod.uid.clone());
            }
        }
        uids
    }

    async fn examine(
        &mut self,
        inventory: &Inventory,
        pods: &[Pod],
        mut logs: Logs,
        ledger: &mut Ledger,
    ) -> Result<()> {
        let (sources, is_catching_up) = (&*inventory.sources, !self.has_looked());
        let (mut all, boot) = (Vec::new(), sources.boot_id());
        for pod in pods {
            all.push(
                runs::of_pod(inventory, pod, ledger.entry(pod, &boot).told(), &self.exits).await,
            );
        }
        // Reading it costs the most, and says nothing of an exit with 0.
        let mut endings = all.iter().flat_map(|it| &it.runs).filter_map(|run| run.ending.as_ref());
        if logs.kernel.is_none() && endings.any(|it| it.code != 0 || it.reason == "OOMKilled") {
            logs.kernel = logs::of_kernel(sources, &inventory.pods).ok();
        }
        let ids: BTreeSet<&str> = pods.iter().flat_map(Pod::ids).collect();
        let mut sampler = Sampler::of_some(inventory, |id| ids.contains(id), false).await?;
        let paths = sources.pod_cgroups();
        pods.iter().filter_map(|pod| paths.get(&pod.uid)).for_each(|path| sampler.add_pod(path));
        sampler.read_all();
        runs::add_cgroups(&mut all, &sampler.usage);
        let waits = |it: &mut PodEvidence<'_>| {
            !is_catching_up && oom::is_unsettled(it, &logs, SystemTime::now())
        };
        self.unsettled.extend(all.extract_if(.., waits).map(|it| it.pod.uid.clone()));
        if !self.unsettled.is_empty() {
            self.wake_by(Instant::now() + Duration::from_secs(1));
        }

        let (now, mut ripe, mut first_ends) = (Instant::now(), Vec::new(), Vec::new());
        let next_read = self.log_read.map_or(now, |read| read + BETWEEN_READS);
        for evidence in &all {
            let entry = ledger.entry(evidence.pod, &boot);
            entry.ended =
                exits::has_ended(evidence.pod).then(|| entry.ended.unwrap_or((now, false)));
            let needs_log = exits::needs_daemon_log(evidence, &logs, entry.told());
            let after_its_end = entry
                .ended
                .filter(|_| !is_catching_up)
                .map_or(now, |(at, _)| at + AFTER_A_PODS_END);
            let due = if needs_log { after_its_end.max(next_read) } else { now };
            if due > now {
                self.wake_by(due);
                continue;
            }
            let unknown =
                if is_catching_up { evidence.pod.created } else { Some(SystemTime::now()) };
            first_ends.extend(needs_log.then(|| runs::first_end(evidence).or(unknown)));
            entry.ended = entry.ended.map(|(at, _)| (at, true));
            ripe.push(evidence);
        }
        if let Some(since) = first_ends.into_iter().min() {
            logs.daemons = logs::of_daemons(sources, since).await;
            self.log_read = Some(Instant::now());
        }
        for evidence in &all {
            ledger
                .add(&evidence.pod.uid, is_catching_up, |told| oom::causes(evidence, &logs, told));
        }
        for evidence @ PodEvidence { pod, runs, .. } in ripe {
            ledger.add(&pod.uid, is_catching_up, |told| {
                exits::causes(evidence, &logs, told, Some(SystemTime::now()))
            });
            let told = ledger.entry(pod, &boot).told();
            if runs.iter().any(|Run { id, ending, .. }| ending.is_some() && !told.run(id).has_ended)
            {
                self.wake_by(Instant::now() + BETWEEN_READS);
            }
        }
        Ok(())
    }

    fn wake_by(&mut self, time: Instant) {
        self.next_wake = Some(self.next_wake.map_or(time, |wake| wake.min(time)));
    }
}

fn has_untold_end(pod: &Pod, ledger: &Ledger) -> bool {
    let entry = ledger.get(&pod.uid);
    let is_untold = |it: &Member| {
        it.state == State::Exited && entry.is_none_or(|entry| !entry.told().run(&it.id).has_ended)
    };
    let is_examined =
        entry.and_then(|entry| entry.ended).is_some_and(|(_, is_examined)| is_examined);
    pod.containers.iter().any(is_untold)
        || (exits::has_ended(pod) && !pod.containers.is_empty() && !is_examined)
}

/// The listed pods with the containers that they have just lost, the pods that have just gone, and
/// the containers of no pod.
fn recent_pods(inventory: &Inventory) -> Vec<Pod> {
    let mut pods: BTreeMap<&str, Pod> =
        inventory.pods.iter().map(|pod| (pod.uid.as_str(), pod.clone())).collect();
    for (_, earlier) in inventory.departed.iter().rev() {
        let gone = || Pod { sandboxes: Vec::new(), containers: Vec::new(), ..earlier.clone() };
        let pod = pods.entry(&earlier.uid).or_insert_with(gone);
        for (known, earlier) in
            [(&mut pod.sandboxes, &earlier.sandboxes), (&mut pod.containers, &earlier.containers)]
        {
            let lost = earlier.iter().filter(|it| known.iter().all(|known| known.id != it.id));
            let lost: Vec<_> =
                lost.map(|it| Member { state: State::Exited, ..it.clone() }).collect();
            known.splice(..0, lost);
        }
    }
    let members: BTreeSet<&str> = inventory.pods.iter().flat_map(Pod::ids).collect();
    let lone = inventory
        .tasks
        .iter()
        .filter(|task| task.pod.sandbox_id.is_none() && !members.contains(task.id()));
    pods.into_values()
        .chain(lone.map(|task| pods::of_lone(task.id(), &task.container.spec.subject)))
        .collect()
}
