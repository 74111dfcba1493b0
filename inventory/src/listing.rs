//! The running containers of every handler, and their pods.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::mem;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use cgward_host::plugin_status;
use cgward_policy::finding::Subject;
use cgward_policy::pods::{BadName, Member, Pod, Selection, State, abbreviates};
use cgward_policy::spec::Spec;
use cgward_proto::containerd::{CRI_NAMESPACE, Containerd};

use crate::{Sources, Task, in_flight, pods};

const DEPARTED_FOR: Duration = Duration::from_secs(60);

/// containerd's namespace, and the container's id.
type Key = (String, String);

/// A container that may be running, and that cannot be looked at.
#[derive(Clone, Debug)]
pub struct Unseen {
    pub id: String,
    pub subject: Subject,
    pub why: String,
}

pub struct Inventory {
    pub sources: Rc<Sources>,
    /// In the order of their namespaces and ids.
    pub tasks: Vec<Task>,
    pub unseen: Vec<Unseen>,
    pub pods: Vec<Pod>,
    /// As they were last listed, the pods that have lately lost a container or are gone, and when.
    /// The kubelet removes the containers of a deleted or evicted pod as soon as they have ended.
    pub(crate) departed: Vec<(Instant, Pod)>,
    /// Why `pods` has only what the running tasks say of their pods.
    pub pods_unknown: Option<String>,
    /// Why there may be containers that are in neither `tasks` nor `unseen`.
    pub tasks_unknown: Option<String>,
    /// `None` for the whole node. Otherwise `tasks` and `unseen` have only what was selected.
    pub selection: Option<Selection>,
    /// Counts how often the node has been listed.
    pub listing: u64,
    /// As they were listed, running or not.
    bundles: BTreeSet<Key>,
}

impl Inventory {
    /// It has nothing until it is refreshed.
    pub fn empty(sources: Rc<Sources>) -> Self {
        let (tasks, unseen, pods, pods_unknown, tasks_unknown, selection, bundles) =
            Default::default();
        Self {
            sources,
            tasks,
            unseen,
            pods,
            pods_unknown,
            tasks_unknown,
            selection,
            departed: Vec::new(),
            listing: 0,
            bundles,
        }
    }

    /// Every running container or, given a name or the start of an id, those that have it.
    pub async fn list(sources: Sources, name: Option<&str>) -> Result<Self> {
        let mut inventory = Self::around(sources, name).await?;
        inventory.require_containers()?;
        if let Some(name) = name {
            let selection = Selection::of(name, &inventory.pods, &inventory.ids().collect())?;
            if selection.is_none() {
                inventory.require_pods()?;
            }
            inventory.select(selection.ok_or(BadName::no_such("running pod or container", name))?);
        }
        Ok(inventory)
    }

    /// The running containers that `name` may stand for, and perhaps others. It fails only if the
    /// user has named a socket that does not work.
    pub async fn around(sources: Sources, name: Option<&str>) -> Result<Self> {
        let mut inventory = Self::empty(Rc::new(sources));
        inventory.read(name, Vec::new()).await;
        match inventory.sources.containerd_failure() {
            Some(failure) if inventory.sources.daemons.is_socket_named => Err(anyhow!(failure)),
            _ => Ok(inventory),
        }
    }

    /// Lists the node anew. Of the known tasks, it reads only those that `is_doubted` picks.
    pub async fn refresh(&mut self, is_doubted: impl Fn(&Task) -> bool) {
        let mut known = mem::take(&mut self.tasks);
        known.retain(|task| !is_doubted(task));
        self.read(None, known).await;
    }

    /// Whether it is whole, and has the very bundles that there are now.
    pub fn is_current(&self) -> bool {
        self.pods_unknown.is_none()
            && self.tasks_unknown.is_none()
            && self.unseen.is_empty()
            && self.list_bundles().is_ok_and(|bundles| bundles == self.bundles)
    }

    /// Fails if containerd does not answer, and no file tells of any container either.
    pub fn require_containers(&self) -> Result<()> {
        if self.ids().next().is_none() { self.require_pods() } else { Ok(()) }
    }

    /// For an answer that would be wrong without all of the pods.
    pub fn require_pods(&self) -> Result<()> {
        self.pods_unknown.as_ref().map_or(Ok(()), |error| Err(anyhow!("{error}")))
    }

    /// Of the tasks, and of what is unseen.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.tasks.iter().map(Task::id).chain(self.unseen.iter().map(|it| it.id.as_str()))
    }

    pub fn of_cri(&self, id: &str) -> Option<&Task> {
        let found = self.tasks.binary_search_by(|task| key_of(task).cmp(&(CRI_NAMESPACE, id)));
        self.tasks.get(found.ok()?)
    }

    pub fn select(&mut self, selection: Selection) {
        self.tasks.retain(|task| selection.ids.contains(task.id()));
        self.unseen.retain(|unseen| selection.ids.contains(&unseen.id));
        self.selection = Some(selection);
    }

    async fn read(&mut self, name: Option<&str>, known: Vec<Task>) {
        let sources = &*self.sources;
        // In this order, the pod of each bundle is among the pods.
        let bundles = self.list_bundles();
        let listed = pods::list(sources).await;
        self.pods_unknown = listed.as_ref().err().map(|error| {
            sources.containerd_failure().unwrap_or(format!("cannot list the pods: {error}"))
        });
        let earlier = mem::replace(&mut self.pods, listed.unwrap_or_default());
        let members = self.pods.iter().flat_map(|pod| pod.members().map(move |it| (pod, it)));
        let members: BTreeMap<&str, (&Pod, &Member)> =
            members.map(|(pod, member)| (member.id.as_str(), (pod, member))).collect();
        let now = sources.host.now();
        let has_lost_one = |pod: &Pod| {
            self.pods_unknown.is_none() && pod.ids().any(|id| !members.contains_key(id))
        };
        self.departed.retain(|(at, _)| now < *at + DEPARTED_FOR);
        self.departed.extend(earlier.into_iter().filter(has_lost_one).map(|pod| (now, pod)));
        let member = |(namespace, id): &Key| {
            members.get(id.as_str()).copied().filter(|_| namespace == CRI_NAMESPACE)
        };

        let is_sure = bundles.is_ok() && sources.daemons.are_bundles_sure;
        let of_containerd = if is_sure { Ok(BTreeSet::new()) } else { self.list_tasks().await };
        // A containerd that does not answer at all is reported once, as such.
        let failure = of_containerd.as_ref().err().and_then(|error| {
            bundles.as_ref().err().or(sources.containerd_failure().is_none().then_some(error))
        });
        self.tasks_unknown = failure.map(|error| format!("cannot list the tasks: {error:#}"));
        self.bundles = bundles.unwrap_or_default();
        let of_containerd = of_containerd.unwrap_or_default();
        let running = members.values().filter(|(_, member)| member.is_running());
        let mut keys: BTreeSet<Key> =
            running.map(|(_, it)| (CRI_NAMESPACE.to_owned(), it.id.clone())).collect();
        keys.extend(self.bundles.iter().chain(&of_containerd).cloned());
        if let Some(name) = name.filter(|_| self.pods_unknown.is_none()) {
            let is_named = |key| member(key).is_some_and(|(pod, _)| pod.answers_to(name));
            let named = keys.iter().filter(|key| abbreviates(name, &key.1) || is_named(key));
            keys = named.cloned().collect();
        }
        keys.retain(|key| member(key).is_none_or(|(_, it)| it.state != State::Exited));

        let mut tasks = known;
        tasks.retain(|task| keys.remove(&(task.container.namespace.clone(), task.id().to_owned())));
        let read =
            async |key: &Key| match of_containerd.contains(key) && !self.bundles.contains(key) {
                true => sources.task_without_bundle(&key.0, &key.1).await,
                false => sources.task(&key.0, &key.1, member(key).map(|(_, it)| it.state)).await,
            };
        self.unseen.clear();
        for (key, task) in keys.iter().zip(in_flight::each(&keys, read).await) {
            match task {
                Ok(task) => tasks.extend(task),
                Err(error) => {
                    let subject = subject_of(sources, key, member(key));
                    let (id, why) = (key.1.clone(), format!("{error:#}"));
                    self.unseen.push(Unseen { id, subject, why });
                }
            }
        }
        tasks.sort_by(|a, b| key_of(a).cmp(&key_of(b)));
        let plugin_runs = plugin_status::is_running();
        for Task { container, .. } in &mut tasks {
            let handler = members.get(container.id.as_str()).map(|(pod, _)| &pod.subject.handler);
            let own = &mut container.spec.subject.handler;
            *own = handler.cloned().unwrap_or(own.take()).or(Some(container.runtime.clone()));
            container.plugin_runs = plugin_runs;
        }
        if self.pods_unknown.is_some() {
            self.pods = pods::of_tasks(&tasks);
        }
        self.tasks = tasks;
        self.listing += 1;
    }

    fn list_bundles(&self) -> Result<BTreeSet<Key>> {
        let Sources { host, daemons, .. } = &*self.sources;
        let Some(top) = &daemons.bundles else { return Ok(BTreeSet::new()) };
        let directories = |path: &std::path::Path| match host.list(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(error).with_context(|| format!("cannot list {}", path.display())),
            // containerd hides a bundle before it removes it.
            Ok(entries) => Ok(Vec::from_iter(
                entries.into_iter().filter(|it| it.is_directory && !it.name.starts_with('.')),
            )),
        };
        let mut bundles = BTreeSet::new();
        for namespace in directories(top)? {
            let ids = directories(&top.join(&namespace.name))?;
            bundles.extend(ids.into_iter().map(|id| (namespace.name.clone(), id.name)));
        }
        Ok(bundles)
    }

    /// For a containerd whose shims are not seen. It nearly always has none, so this is quick.
    async fn list_tasks(&self) -> Result<BTreeSet<Key>> {
        let list = async |channel| {
            let (containerd, mut keys) = (Containerd(channel), BTreeSet::new());
            for namespace in containerd.namespaces().await? {
                let tasks = containerd.tasks(&namespace).await?;
                keys.extend(tasks.into_iter().map(|task| (namespace.clone(), task.id)));
            }
            Ok(keys)
        };
        self.sources.ask(list).await
    }
}

fn key_of(task: &Task) -> (&str, &str) {
    (&task.container.namespace, task.id())
}

/// The best name that there is for a task which could not be read.
fn subject_of(
    sources: &Sources,
    (namespace, id): &Key,
    member: Option<(&Pod, &Member)>,
) -> Subject {
    match (member, sources.created(namespace, id)) {
        (Some((pod, member)), _) => pod.subject_of(&member.name),
        (None, Ok(Some((container, _)))) => container.spec.subject,
        (None, _) => Spec::default().subject_in(namespace, id),
    }
}
