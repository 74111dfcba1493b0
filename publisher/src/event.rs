//! A series as the object that Kubernetes stores.

use cgward_policy::pod_events::{RESTORED, Series};
use cgward_policy::text::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};

pub const COMPONENT: &str = "cgward";
/// Leaves room for the series' id in a name of 253 characters.
const LONGEST_STEM: usize = 230;

/// It is of the core group, as the kubelet's are, since `events.k8s.io` lets no message change.
pub fn of(Series { id, first_time, all }: &Series, node: &str) -> Event {
    let text = |text: &str| Some(text.to_owned());
    let topic = &all.topic;
    let (kind, namespace, name, uid) = match &topic.pod {
        Some(pod) => ("Pod", text(&pod.namespace), pod.name.as_str(), pod.uid.as_str()),
        // The kubelet, too, gives a Node's name as its uid, and `kubectl describe` looks for that.
        None => ("Node", None, node, node),
    };
    let stem = name.get(..LONGEST_STEM).unwrap_or(name).trim_end_matches(['.', '-']);
    let time = |time: Timestamp| time.0.try_into().ok().map(Time);
    Event {
        metadata: ObjectMeta {
            name: Some(format!("{stem}.{id}")),
            namespace: namespace.clone().or(text("default")),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: text("v1"),
            kind: text(kind),
            namespace,
            name: text(name),
            uid: text(uid),
            ..ObjectReference::default()
        },
        type_: text(if topic.reason == RESTORED { "Normal" } else { "Warning" }),
        reason: text(&topic.reason),
        message: text(&all.message),
        count: Some(all.count.try_into().unwrap_or(i32::MAX)),
        first_timestamp: time(*first_time),
        last_timestamp: time(all.time),
        source: Some(EventSource { component: text(COMPONENT), host: text(node) }),
        reporting_component: text(COMPONENT),
        reporting_instance: text(node),
        ..Event::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn published(pod: Value, reason: &str) -> Value {
        let series = json!({"id": "1f", "first_time": "2027-01-01T00:00:00Z", "time": "2027-01-01T00:05:00Z",
            "topic": {"pod": pod, "container": null, "reason": reason}, "message": "m", "count": u64::MAX});
        serde_json::to_value(of(&serde_json::from_value(series).unwrap(), "n1")).unwrap()
    }

    #[test]
    fn a_pods_event_is_in_its_namespace_under_a_valid_name() {
        let name = format!("{}-{}", "a".repeat(LONGEST_STEM - 1), "b".repeat(23));
        let event = published(json!({"namespace": "shop", "name": name, "uid": "u"}), "OomKilled");
        let metadata = json!({"name": "a".repeat(LONGEST_STEM - 1) + ".1f", "namespace": "shop"});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "namespace": "shop", "name": name, "uid": "u"});
        assert_eq!((&event["metadata"], &event["involvedObject"]), (&metadata, &pod));
        assert_eq!((&event["type"], &event["count"]), (&json!("Warning"), &json!(i32::MAX)));
        assert_eq!(event["lastTimestamp"], "2027-01-01T00:05:00Z");
    }

    #[test]
    fn a_nodes_event_is_in_the_default_namespace() {
        let event = published(Value::Null, RESTORED);
        let node = json!({"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": "n1"});
        assert_eq!(event["metadata"], json!({"name": "n1.1f", "namespace": "default"}));
        assert_eq!((&event["involvedObject"], &event["type"]), (&node, &json!("Normal")));
    }
}
