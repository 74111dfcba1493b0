//! The sentence of each Event. Whoever can read one namespace's Events must learn nothing of the
//! pods of another.

use std::time::SystemTime;

use super::{Occurrence, PodReference, Topic};
use crate::causes::{Cause, REFUSED, exits, starvation, throttling};
use crate::event::Event;
use crate::finding::{Subject, one_line};
use crate::level::Level;
use crate::oom::OOM_KILLED;
use crate::text::Timestamp;
use crate::verdict::Outcome;

/// The API server's limit on a message.
const MOST_BYTES: usize = 1024;

/// One for the pod with this uid, and for a cause above the pods one for the Node too.
pub fn of_cause(cause: &Cause, uid: &str, now: SystemTime) -> Vec<Occurrence> {
    let (finding, id) = (&cause.finding, cause.finding.id.as_str());
    let subject = finding.subject.clone().unwrap_or_default();
    // The kubelet tells of these itself, and no limit is behind an exit.
    let is_the_kubelets = [exits::EXITED, exits::EVICTED].contains(&id);
    let Some(pod) = PodReference::new(&subject, uid).filter(|_| !is_the_kubelets) else {
        return Vec::new();
    };
    let occurrence = |topic, what: String| Occurrence {
        count: cause.count.unwrap_or(1),
        time: cause.time.unwrap_or(Timestamp(now)),
        ..Occurrence::new(topic, &what, finding.remedy.as_deref(), now)
    };
    let (on_pod, on_node) = (Topic::new(Some(pod), &subject, id), Topic::new(None, &subject, id));
    // The messages of these two kinds name neighbours, so they are made anew from fields that cannot.
    let lost = cause.lost_percent.map(|it| format!(" {it}% of the time")).unwrap_or_default();
    let limit = cause.resource.iter().chain(&cause.value).map(String::as_str);
    let limit = Some(Vec::from_iter(limit).join(" = ")).filter(|it| !it.is_empty());
    let limit = limit.map(|it| format!(" ({it})")).unwrap_or_default();
    let above = finding.level.filter(|&level| level > Level::Pod);
    let what = match above.map(Level::owner) {
        _ if id == starvation::ID => {
            format!("waited for a CPU{lost}, since those that it may use were busy{limit}")
        }
        None => return vec![occurrence(on_pod, finding.message.clone())],
        Some(owner) if id == OOM_KILLED => {
            format!("had a process killed below its own limit, since {owner} memory ran out")
        }
        Some(owner) if id == throttling::ID => {
            format!("was throttled{lost} by {owner} CPU limit{limit}")
        }
        Some(owner) if limit.is_empty() => {
            format!("was held back{lost}, since {owner} memory ran short")
        }
        Some(owner) => format!("was held back{lost} by {owner} limit{limit}"),
    };
    let of_node = above.map(|_| occurrence(on_node, format!("a container {what}")));
    [occurrence(on_pod, format!("it {what}"))].into_iter().chain(of_node).collect()
}

/// `None` for any other line of the record. Its message is the error that the pod's owner gets too.
pub fn of_refusal(event: &Event, uid: &str) -> Option<Occurrence> {
    let finding = Some(&event.note.finding).filter(|_| event.note.action == Outcome::Refused)?;
    let subject = finding.subject.as_ref()?;
    let topic = Topic::new(Some(PodReference::new(subject, uid)?), subject, REFUSED);
    let what = format!("the rule {} refused it: {}", finding.id, finding.message);
    Some(Occurrence::new(topic, &what, finding.remedy.as_deref(), event.at()?))
}

impl Topic {
    /// A finding's id becomes a reason as Kubernetes spells them: `oom-killed` is `OomKilled`.
    pub(super) fn new(pod: Option<PodReference>, subject: &Subject, id: &str) -> Self {
        let capitalized = |word: &str| {
            let (first, rest) = word.split_at_checked(1).unwrap_or(("", word));
            first.to_uppercase() + rest
        };
        let container = subject.container.clone().filter(|_| pod.is_some());
        Self { pod, container, reason: id.split('-').map(capitalized).collect() }
    }
}

impl Occurrence {
    pub(super) fn new(topic: Topic, what: &str, remedy: Option<&str>, time: SystemTime) -> Self {
        let container = topic.container.as_ref().map(|name| format!("Container {name}: "));
        let remedy = remedy.map(|remedy| format!("; {remedy}"));
        let [container, remedy] = [container, remedy].map(Option::unwrap_or_default);
        let mut message = one_line(&format!("{container}{what}{remedy}"));
        message.truncate(message.floor_char_boundary(MOST_BYTES));
        Self { topic, message, count: 1, time: Timestamp(time) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::causes::INCIDENTS;
    use crate::finding::{Finding, Status};
    use crate::verdict::Note;

    const NOW: SystemTime = SystemTime::UNIX_EPOCH;

    fn subject() -> Subject {
        let [namespace, pod, container] = ["shop", "web", "api"].map(|it| Some(it.to_owned()));
        Subject { namespace, pod, container, handler: None }
    }

    fn said(id: &str, level: Option<Level>, message: &str) -> Vec<Occurrence> {
        let finding = Finding { level, ..Finding::new(id, Status::Warn, message) };
        of_cause(&Cause::from(finding.with_remedy("raise it")).of(None, &subject()), "u", NOW)
    }

    #[test]
    fn a_pods_own_limit_is_told_in_full_and_only_on_the_pod() {
        let [only] = &said(OOM_KILLED, Some(Level::Container), "it fired")[..] else { panic!() };
        assert_eq!(only.message, "Container api: it fired; raise it");
        assert_eq!(only.topic.reason, "OomKilled");
        assert_eq!(said(exits::EXITED, None, "it exited"), []);
    }

    #[test]
    fn no_message_that_can_name_a_neighbour_is_passed_on() {
        for level in [Level::Qos, Level::Node, Level::Reserved] {
            for id in
                INCIDENTS.into_iter().filter(|id| ![exits::EXITED, exits::EVICTED].contains(id))
            {
                let [on_pod, on_node] = &said(id, Some(level), "other/db")[..] else {
                    panic!("{id}")
                };
                let on_node = format!("{on_node:?}");
                assert!(!on_pod.message.contains("other"), "{on_pod:?}");
                assert!(
                    ["other", "shop", "web", "api"].iter().all(|it| !on_node.contains(it)),
                    "{on_node}"
                );
            }
        }
        let starved = said(starvation::ID, Some(Level::Container), "it went to other/db");
        assert!(starved.len() == 1 && !starved[0].message.contains("other"), "{starved:?}");
    }

    #[test]
    fn a_message_is_one_line_that_the_api_server_takes() {
        let message = &said(OOM_KILLED, None, &"\x1b\né".repeat(500))[0].message;
        assert!(message.len() <= MOST_BYTES && !message.contains(char::is_control), "{message}");
    }

    #[test]
    fn of_the_record_only_a_pods_refusal_is_told() {
        let told = |action, subject| {
            let mut note = Note { action, ..Note::unknown("verify", "it is wrong") };
            note.finding.subject = Some(subject);
            of_refusal(&Event::new(NOW, "c", note), "u").map(|it| it.message)
        };
        let expected = "Container api: the rule verify refused it: it is wrong";
        assert_eq!(told(Outcome::Refused, subject()).as_deref(), Some(expected));
        assert_eq!(told(Outcome::WouldRefuse, subject()), None);
        assert_eq!(told(Outcome::Refused, Subject { pod: None, ..subject() }), None);
    }
}
