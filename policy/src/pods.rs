//! The node's pods, and the names by which a user picks one.

use std::collections::BTreeSet;
use std::time::SystemTime;

use crate::finding::Subject;
use crate::verdict::quoted;
use crate::workload::Workload;

/// The start of an id that tools print, since it is unique in practice.
pub const SHORT_ID: usize = 12;
/// Fewer characters could be the name of a pod, such as `db`, and start some id by chance.
const SHORTEST_ID: usize = 6;

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub uid: String,
    /// Without a container.
    pub subject: Subject,
    /// When its first sandbox was made, if that one is still listed.
    pub created: Option<SystemTime>,
    /// Oldest first. The kubelet makes a new sandbox when one has died.
    pub sandboxes: Vec<Member>,
    /// Oldest first, and exited ones too until the kubelet removes them.
    pub containers: Vec<Member>,
}

/// A sandbox or a container of a pod.
#[derive(Clone, Debug)]
pub struct Member {
    pub id: String,
    pub name: String,
    pub state: State,
    /// `None` unless CRI has listed it.
    pub created: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It is being started, or CRI has lost track of it.
    Unsure,
    Running,
    Exited,
}

impl Member {
    pub fn is_running(&self) -> bool {
        self.state == State::Running
    }
}

/// A name that picks nothing, or more than one thing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadName(String);

impl BadName {
    pub fn no_such(kind: &str, name: &str) -> Self {
        Self(format!(
            "no {kind} here is named {}; give POD, NAMESPACE/POD, \
             NAMESPACE/POD/CONTAINER or at least six characters of an id, as `cgward tree` and `crictl ps` list them",
            quoted(name)
        ))
    }

    pub fn ambiguous(name: &str, choices: BTreeSet<String>) -> Self {
        let choices = Vec::from_iter(choices).join(", ");
        Self(format!("several pods are named {}; give one of {choices}", quoted(name)))
    }

    #[must_use]
    pub fn adding(self, sentence: &str) -> Self {
        Self(format!("{}. {sentence}", self.0))
    }
}

impl Pod {
    pub fn ready_sandbox(&self) -> Option<&Member> {
        self.sandboxes.iter().rfind(|sandbox| sandbox.is_running())
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.sandboxes.iter().chain(&self.containers)
    }

    /// The ids of its sandboxes and containers.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.members().map(|member| member.id.as_str())
    }

    /// Whether `name` is its own, one of its containers', a short or whole id of either, or its
    /// workload's.
    pub fn answers_to(&self, name: &str) -> bool {
        names(name, &self.subject)
            || self.containers.iter().any(|it| names(name, &self.subject_of(&it.name)))
            || Workload::parse(name).is_some_and(|workload| workload.owns(&self.subject))
            || (name.len() >= SHORT_ID && self.ids().any(|id| id.starts_with(name)))
    }

    /// The names of the containers that run, besides the one with this name.
    pub fn running_beside<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let running = self.containers.iter().filter(|it| it.is_running());
        running.map(|it| it.name.as_str()).filter(move |other| *other != name)
    }

    pub fn subject_of(&self, container: &str) -> Subject {
        Subject { container: Some(container.to_owned()), ..self.subject.clone() }
    }
}

/// Whether `name`, as `POD`, `NAMESPACE/POD` or `NAMESPACE/POD/CONTAINER`, covers a subject.
pub fn names(name: &str, subject: &Subject) -> bool {
    let Subject { namespace, pod, container, .. } = subject;
    let fields = match name.matches('/').count() {
        0 => vec![pod],
        1 => vec![namespace, pod],
        _ => vec![namespace, pod, container],
    };
    name.splitn(3, '/').zip(fields).all(|(part, field)| field.as_deref() == Some(part))
}

/// Whether `name` is this id, or enough of its start.
pub fn abbreviates(name: &str, id: &str) -> bool {
    name == id || (name.len() >= SHORTEST_ID && id.starts_with(name))
}

/// What a user has named: a whole pod, or one container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    /// Of sandboxes and containers, running or not.
    pub ids: BTreeSet<String>,
    pub is_whole_pod: bool,
}

impl Selection {
    /// Takes `name` for a whole id, else for a pod's or a container's name, else for the start of
    /// an id. Only the ids in `known` are candidates. `None` if nothing matches.
    pub fn of(name: &str, pods: &[Pod], known: &BTreeSet<&str>) -> Result<Option<Self>, BadName> {
        let single = |id: &str| Some(Self { ids: [id.to_owned()].into(), is_whole_pod: false });
        if known.contains(name) {
            return Ok(single(name));
        }
        let (mut ids, mut matched) = (BTreeSet::new(), BTreeSet::new());
        for pod in pods {
            let containers = pod.containers.iter();
            let named = containers.filter(|it| names(name, &pod.subject_of(&it.name)));
            let sandboxes = pod.sandboxes.iter().filter(|_| names(name, &pod.subject));
            for id in named.map(|it| &it.id).chain(sandboxes.map(|it| &it.id)) {
                if known.contains(id.as_str()) {
                    ids.insert(id.clone());
                    matched.insert(pod.subject.to_string());
                }
            }
        }
        if matched.len() > 1 {
            return Err(BadName::ambiguous(name, matched));
        }
        if !ids.is_empty() {
            return Ok(Some(Self { ids, is_whole_pod: name.matches('/').count() < 2 }));
        }
        match known.iter().filter(|id| abbreviates(name, id)).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [id] => Ok(single(id)),
            ref several => Err(BadName(format!(
                "{} containers have an id that starts with {}; `crictl ps` lists the ids",
                several.len(),
                quoted(name)
            ))),
        }
    }

    pub fn touches(&self, pod: &Pod) -> bool {
        pod.ids().any(|id| self.ids.contains(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its uid and its sandbox's id are `id`. Each container's id is that and the container's name.
    fn pod(namespace: &str, name: &str, id: &str, containers: &[&str]) -> Pod {
        let member = |name: &&str| Member {
            id: format!("{id}{name}"),
            name: (*name).into(),
            state: State::Running,
            created: None,
        };
        let (namespace, pod) = (Some(namespace.into()), Some(name.into()));
        Pod {
            uid: id.into(),
            subject: Subject { namespace, pod, ..Subject::default() },
            created: None,
            sandboxes: vec![member(&"")],
            containers: containers.iter().map(member).collect(),
        }
    }

    #[test]
    fn a_few_characters_of_an_id_could_be_any_containers() {
        let pod = pod("shop", "db", "0123456789abcdef", &["main"]);
        let names = ["db", "shop/db/main", "0123456789ab", "0123", "shop/db/log", "main"];
        assert_eq!(names.map(|name| pod.answers_to(name)), [true, true, true, false, false, false]);
    }

    #[test]
    fn a_pods_name_comes_before_the_start_of_an_id() {
        let pods = [
            pod("shop", "decade", "a11111", &["main", "log"]),
            pod("shop", "web", "decade2", &[]),
            pod("test", "web", "db3", &[]),
            pod("test", "other", "a222222", &["main"]),
        ];
        let known = pods.iter().flat_map(Pod::ids).collect();
        let select = |name| match Selection::of(name, &pods, &known) {
            Ok(None) => "nothing".to_owned(),
            Ok(Some(it)) => format!("{} {}", Vec::from_iter(it.ids).join(","), it.is_whole_pod),
            Err(error) => error.to_string(),
        };
        for (name, expected) in [
            ("decade", "a11111,a11111log,a11111main true"),
            ("shop/decade/log", "a11111log false"),
            ("test/web", "db3 true"),
            ("db3", "db3 false"),
            ("db", "nothing"),
            ("a11111m", "a11111main false"),
            ("shop/decade/none", "nothing"),
            ("web", "several pods are named \"web\"; give one of shop/web, test/web"),
            (
                "a22222",
                "2 containers have an id that starts with \"a22222\"; `crictl ps` lists the ids",
            ),
        ] {
            assert_eq!(select(name), expected);
        }
    }
}
