//! The cgroups that `drift`, `fix` and the agent go through, and a look at any of them.
//!
//! Files pick the suspects. containerd and systemd are asked about those, and before any write.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use cgward_guard::apply::intent;
use cgward_guard::container::{RunningContainer, Sureness};
use cgward_guard::observe::{Observation, Observer};
use cgward_guard::repair::SETTLE;
use cgward_policy::drift::{Drift, Wording};
use cgward_policy::finding::Subject;
use cgward_policy::level::Level;

use crate::levels::{Asking, LevelTarget, Levels};
use crate::updates::wait_for_updates;
use crate::{Inventory, Sources, Task, in_flight};

/// For fewer cgroups, listing all of systemd's directories takes longer than probing them.
const MANY: usize = 8;

/// A target's key, and a container's pid. An id alone comes again in another of containerd's
/// namespaces, and after a restart under Docker.
pub type Identity = (String, i32);

#[derive(Clone, Copy)]
pub enum Target<'a> {
    Container(&'a Task),
    Level(&'a LevelTarget<'a>),
}

impl<'a> Target<'a> {
    /// A container's id, or else the cgroup's path, as in [`Drift::target`].
    pub fn key(self) -> &'a str {
        match self {
            Self::Container(task) => task.id(),
            Self::Level(target) => &target.path,
        }
    }

    pub fn identity(self) -> Identity {
        let pid = if let Self::Container(task) = self { task.container.pid } else { 0 };
        (self.key().to_owned(), pid)
    }

    pub fn level(self) -> Level {
        match self {
            Self::Container(_) => Level::Container,
            Self::Level(target) => target.level,
        }
    }

    pub fn subject(self) -> &'a Subject {
        match self {
            Self::Container(task) => &task.container.spec.subject,
            Self::Level(target) => &target.subject,
        }
    }
}

/// Which cgroups systemd is asked about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Those whose files show something wrong. For the others, a unit's files stand in for it.
    Suspects,
    /// All. Only this finds a unit that differs in systemd's memory from both its files and its cgroup.
    Every,
}

/// Empty if the target has ended.
#[derive(Default)]
pub struct Look {
    pub findings: Vec<Drift>,
    /// `None` unless a cgroup is provably the target's own.
    pub observation: Option<Observation>,
    /// Why the target could not be seen at all. It is among the findings too.
    error: Option<String>,
    sureness: Sureness,
}

impl Look {
    fn alarms(&self) -> impl Iterator<Item = &Drift> {
        self.findings.iter().filter(|drift| drift.is_alarm())
    }

    fn has_alarm(&self) -> bool {
        self.alarms().next().is_some()
    }

    /// Whether all that is wrong is what a reload does under the stock shim, as it does to every
    /// container at once. The runtime's record then says all that containerd and systemd could.
    fn is_only_reset(&self, target: Target<'_>) -> bool {
        target.level() == Level::Container
            && self.observation.is_some()
            && self.sureness == Sureness::default()
            && self.alarms().all(|drift| drift.is_reset)
    }
}

pub struct Survey<'a> {
    inventory: &'a Inventory,
    sources: &'a Sources,
    observer: Observer<'static>,
    levels: Levels<'a>,
    wording: Wording,
}

impl<'a> Survey<'a> {
    /// With `shows_held`, each file that holds what it should gets a finding too.
    pub async fn of(inventory: &'a Inventory, shows_held: bool) -> Result<Self> {
        let sources = &*inventory.sources;
        let observer =
            Observer::new(sources.host).await.context("cannot see this node's cgroups")?;
        let (levels, wording) =
            (Levels::of(inventory), Wording { swap: sources.swap(), shows_held });
        Ok(Self { inventory, sources, observer, levels, wording })
    }

    /// From the top down, since cgroup v1 refuses a quota above an ancestor's.
    pub fn targets(&self) -> impl Iterator<Item = Target<'_>> {
        let levels = self.levels.targets.iter().map(Target::Level);
        levels.chain(self.inventory.tasks.iter().map(Target::Container))
    }

    /// What could not be seen, and what is wrong with the node's cgroups and belongs to no target.
    pub fn other_findings(&self) -> Vec<Drift> {
        let Inventory { unseen, pods_unknown, tasks_unknown, .. } = self.inventory;
        let containerd = self.sources.containerd_failure().or(pods_unknown.clone());
        let containerd = containerd.map(|why| format!("only files were read: {why}"));
        let systemd = self.observer.lacks_systemd().then(|| {
            "systemd does not answer, so its default limit on tasks and its units in memory are unknown"
                .to_owned()
        });
        let of_node = [containerd, tasks_unknown.clone(), systemd].into_iter().flatten();
        let mut found: Vec<Drift> = of_node.map(Drift::unknown).collect();
        for unseen in unseen {
            let mut drift =
                Drift { container_id: unseen.id.clone(), ..Drift::unknown(unseen.why.clone()) };
            (drift.finding.subject, drift.finding.level) =
                (Some(unseen.subject.clone()), Some(Level::Container));
            found.push(drift);
        }
        found.extend(self.levels.unknown());
        found.extend(self.levels.leftovers());
        found
    }

    /// Whether a daemon has not answered, so that a look may have missed something.
    pub fn is_partial(&self) -> bool {
        self.sources.containerd_failure().is_some()
            || self.inventory.pods_unknown.is_some()
            || self.observer.lacks_systemd()
    }

    /// Reads the target anew, and asks containerd and systemd about it.
    pub async fn look(&self, target: Target<'_>) -> Look {
        self.look_with(&self.observer, target, true).await
    }

    /// The same as the ground for a write, which files alone never are. `None` if it has ended.
    pub async fn look_before_write(&self, target: Target<'_>) -> io::Result<Option<Observation>> {
        let look = self.look(target).await;
        // What a pod should have follows from all of its containers and its sandbox.
        let of_pod = || {
            let gap = look.observation.as_ref().and_then(|it| it.gaps.first());
            gap.or(self.inventory.pods_unknown.as_ref())
                .filter(|_| target.level() == Level::Pod)
                .cloned()
        };
        match look.error.clone().or_else(|| self.sources.containerd_failure()).or_else(of_pod) {
            Some(error) => Err(io::Error::other(error)),
            None => Ok(look.observation),
        }
    }

    /// Hands each look to `keep` as soon as it is sure, so not in the order of the targets.
    ///
    /// A resize takes several steps, between which units, files and specs disagree. So an alarm
    /// counts only if the same resource still raises one after any update has ended.
    pub async fn look_at_each<'t>(
        &self,
        targets: &[Target<'t>],
        depth: Depth,
        keep: impl FnMut(Target<'t>, Look),
    ) {
        let host = self.sources.host;
        let observer = || self.observer.for_one_pass(targets.len() >= MANY);
        let first =
            if depth == Depth::Every { observer() } else { observer().trusting_unit_files() };
        let (keep, suspects) = (RefCell::new(keep), RefCell::new(Vec::new()));
        let sort = async |&target: &Target<'t>| {
            let look = self.first_look(&first, target, depth).await;
            match look.has_alarm() {
                true => suspects.borrow_mut().push((target, look, host.now())),
                false => keep.borrow_mut()(target, look),
            }
        };
        in_flight::each(targets, sort).await;
        let (resets, mut suspects): (Vec<_>, Vec<_>) = suspects
            .into_inner()
            .into_iter()
            .partition(|(target, look, _)| look.is_only_reset(*target));

        self.wait_for_updates(&resets).await;
        // A repair resets such files for a moment too.
        let is_quiet = host.list(Path::new(intent::DIRECTORY)).unwrap_or_default().is_empty();
        for (target, look, taken) in resets {
            match look.observation.as_ref().is_some_and(|it| is_quiet && first.is_unchanged(it)) {
                true => keep.borrow_mut()(target, look),
                false => suspects.push((target, look, taken)),
            }
        }

        let Some(latest) = suspects.iter().map(|(_, _, taken)| *taken).max() else { return };
        host.sleep_until(latest + SETTLE).await;
        self.wait_for_updates(&suspects).await;
        let second = observer();
        let confirm = async |(target, first, _): (Target<'t>, Look, Instant)| {
            let mut look = self.look_with(&second, target, true).await;
            // What could not be read the first time cannot be held against the second look.
            let is_comparable = first.findings.iter().all(|it| it.resource.is_some());
            let was_there = |drift: &Drift| first.alarms().any(|it| it.resource == drift.resource);
            look.findings.retain(|it| {
                !it.is_alarm() || it.resource.is_none() || !is_comparable || was_there(it)
            });
            keep.borrow_mut()(target, look);
        };
        in_flight::each(suspects, confirm).await;
    }

    /// A look at every target, in their order.
    pub async fn look_at_all<T>(
        &self,
        depth: Depth,
        part: impl Fn(Look) -> T,
    ) -> Vec<(Target<'_>, T)> {
        let (targets, mut looks) = (Vec::from_iter(self.targets()), BTreeMap::new());
        let keep = |target: Target<'_>, look| drop(looks.insert(target.identity(), part(look)));
        self.look_at_each(&targets, depth, keep).await;
        targets.into_iter().filter_map(|it| Some((it, looks.remove(&it.identity())?))).collect()
    }

    async fn wait_for_updates(&self, suspects: &[(Target<'_>, Look, Instant)]) {
        let tasks = suspects.iter().filter_map(|(target, ..)| match target {
            Target::Container(task) => Some(*task),
            Target::Level(_) => None,
        });
        wait_for_updates(self.sources, &tasks.collect::<Vec<_>>()).await;
    }

    /// Asks containerd only if a resize or a pod's overhead may be behind what the files show.
    async fn first_look(&self, observer: &Observer<'_>, target: Target<'_>, depth: Depth) -> Look {
        if matches!(target, Target::Level(_)) && depth == Depth::Every {
            return self.look_with(observer, target, true).await;
        }
        let look = self.look_with(observer, target, false).await;
        let is_doubtful = look.has_alarm() && !look.is_only_reset(target);
        if !is_doubtful && !look.sureness.rests_on_spec {
            return look;
        }
        let Target::Container(Task { container, .. }) = target else {
            return self.look_with(observer, target, true).await;
        };
        match self.sources.confirmed(container).await {
            Ok(confirmed) if confirmed.spec == container.spec => look,
            confirmed => {
                about(target, self.look_at_container(observer, container, confirmed).await)
            }
        }
    }

    async fn look_with(&self, observer: &Observer<'_>, target: Target<'_>, asks: bool) -> Look {
        let look = match target {
            Target::Container(Task { container, .. }) if asks => {
                let confirmed = self.sources.confirmed(container).await;
                self.look_at_container(observer, container, confirmed).await
            }
            Target::Container(task) => self.observe(observer, &task.container).await,
            Target::Level(level) => {
                let asking = if asks { Asking::All } else { Asking::Least };
                let found = self.levels.look(observer, level, asking, self.wording).await;
                found.map(|found| {
                    let (observation, findings) = found.unzip();
                    Look { findings: findings.unwrap_or_default(), observation, ..Look::default() }
                })
            }
        };
        about(target, look)
    }

    /// Without containerd's copy of the spec, the bundle's does for a report.
    async fn look_at_container(
        &self,
        observer: &Observer<'_>,
        listed: &RunningContainer,
        confirmed: Result<RunningContainer>,
    ) -> Result<Look> {
        let mut look = self.observe(observer, confirmed.as_ref().unwrap_or(listed)).await?;
        if let (Err(error), Some(_)) = (confirmed, &look.observation) {
            let error = format!("cannot tell whether it has been resized: {error:#}");
            look.findings
                .extend(look.sureness.rests_on_spec.then(|| Drift::unknown(error.clone())));
            look.error = Some(error);
        }
        Ok(look)
    }

    async fn observe(&self, observer: &Observer<'_>, container: &RunningContainer) -> Result<Look> {
        let Some(observed) = observer.container(container).await? else {
            return Ok(Look::default());
        };
        let mut findings = Vec::from_iter(Drift::of_membership(&observed.membership));
        if let Some(Observation { cgroup, wanted, snapshot, tighter_ancestors: tighter, .. }) =
            &observed.limits
        {
            findings.extend(Drift::of_container(
                cgroup.path(),
                wanted,
                snapshot,
                tighter,
                self.wording,
            ));
        }
        Ok(Look {
            findings,
            observation: observed.limits,
            error: None,
            sureness: observed.sureness,
        })
    }
}

/// Adds what could not be read, and says in each finding what it is about.
fn about(target: Target<'_>, look: Result<Look>) -> Look {
    let mut look = look.unwrap_or_else(|error| {
        let error = format!("{error:#}");
        Look {
            findings: vec![Drift::unknown(error.clone())],
            error: Some(error),
            ..Look::default()
        }
    });
    look.findings
        .extend(look.observation.iter().flat_map(Observation::unknowns).map(Drift::unknown));
    let (id, cgroup) = match target {
        Target::Container(task) => {
            (task.id(), look.observation.as_ref().map(|it| it.cgroup.path()))
        }
        Target::Level(target) => ("", Some(target.path.as_str())),
    };
    for Drift { finding, container_id, .. } in &mut look.findings {
        id.clone_into(container_id);
        finding.subject = Some(target.subject().clone()).filter(|it| *it != Subject::default());
        finding.level.get_or_insert(target.level());
        finding.cgroup = cgroup.map(str::to_owned);
    }
    look
}
