//! Which workload a pod belongs to, from its name alone, since that is all that outlives the pod.

use crate::finding::Subject;

/// Kubernetes makes random suffixes and template hashes of these, so that they spell no word.
const GENERATED: &str = "bcdfghjklmnpqrstvwxz2456789";
const SUFFIX: usize = 5;
/// What comes before the suffix is cut to this length.
const LONGEST_BASE: usize = 58;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
    CronJob,
}

/// `KIND/NAME` or `NAMESPACE/KIND/NAME`.
#[derive(Clone, Copy, Debug)]
pub struct Workload<'a> {
    pub namespace: Option<&'a str>,
    kind: Kind,
    pub name: &'a str,
}

impl<'a> Workload<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (namespace, kind, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [kind, name] => (None, kind, name),
            [namespace, kind, name] => (Some(namespace), kind, name),
            _ => return None,
        };
        // `kubectl get -o name` adds the API group, as in `deployment.apps/web`.
        let kind = match kind.split('.').next()?.to_ascii_lowercase().as_str() {
            "deploy" | "deployment" | "deployments" => Kind::Deployment,
            "sts" | "statefulset" | "statefulsets" => Kind::StatefulSet,
            "ds" | "daemonset" | "daemonsets" => Kind::DaemonSet,
            "job" | "jobs" => Kind::Job,
            "cj" | "cronjob" | "cronjobs" => Kind::CronJob,
            _ => return None,
        };
        Some(Self { namespace, kind, name })
    }

    pub fn owns(&self, subject: &Subject) -> bool {
        self.namespace.is_none_or(|it| subject.namespace.as_deref() == Some(it))
            && subject.pod.as_deref().is_some_and(|pod| self.names_its_pods_like(pod))
    }

    fn names_its_pods_like(&self, pod: &str) -> bool {
        let prefix = format!("{}-", self.name);
        if self.kind == Kind::StatefulSet {
            return pod.strip_prefix(&prefix).is_some_and(is_number);
        }
        let Some((base, _)) = split_suffix(pod) else { return false };
        let is_cut = base.len() == LONGEST_BASE;
        let Some(rest) = base.strip_prefix(&prefix) else {
            return is_cut && prefix.starts_with(base);
        };
        let Some(middle) = rest.strip_suffix('-').or((is_cut || rest.is_empty()).then_some(rest))
        else {
            return false;
        };
        match self.kind {
            Kind::Deployment => is_generated(middle) && (is_cut || middle.len() > SUFFIX),
            Kind::CronJob => middle.split('-').all(is_number),
            // The pods of an indexed Job have their number there.
            Kind::Job => middle.is_empty() || is_number(middle),
            Kind::DaemonSet | Kind::StatefulSet => middle.is_empty(),
        }
    }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit())
}

fn is_generated(text: &str) -> bool {
    text.chars().all(|it| GENERATED.contains(it))
}

fn split_suffix(pod: &str) -> Option<(&str, &str)> {
    pod.split_at_checked(pod.len().checked_sub(SUFFIX)?).filter(|(_, it)| is_generated(it))
}

/// A pod's name without the parts that differ among the pods of one workload.
pub fn stem(pod: &str) -> &str {
    let mut stem = pod;
    while let Some((rest, last)) = stem.rsplit_once('-')
        && (is_number(last) || (last.len() >= SUFFIX && is_generated(last)))
    {
        stem = rest;
    }
    match split_suffix(stem) {
        Some((base, _)) if base.len() == LONGEST_BASE => base,
        _ => stem,
    }
}

/// The Deployment that a pod seems to belong to, as a name for `why`.
pub fn deployment_of(subject: &Subject) -> Option<String> {
    let (namespace, name) = (subject.namespace.as_deref()?, stem(subject.pod.as_deref()?));
    let workload = Workload { namespace: None, kind: Kind::Deployment, name };
    workload.owns(subject).then(|| format!("{namespace}/deploy/{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(name: &str) -> Subject {
        Subject { namespace: Some("shop".into()), pod: Some(name.into()), ..Subject::default() }
    }

    #[test]
    fn a_workload_owns_only_the_pods_that_its_controller_would_name_so() {
        let long = "a".repeat(54);
        for (workload, name, owns) in [
            ("deploy/web", "web-7d4b9c8f6d-x2x9k", true),
            ("shop/deployment.apps/web", "web-7d4b9c8f6d-x2x9k", true),
            ("test/deploy/web", "web-7d4b9c8f6d-x2x9k", false),
            ("deploy/web", "web-admin-7d4b9c8f6d-x2x9k", false),
            ("deploy/web", "web-x2x9k", false),
            ("deploy/web", "web-gw-x2x9k", false),
            ("ds/web", "web-x2x9k", true),
            ("ds/web", "web-7d4b9c8f6d-x2x9k", false),
            ("sts/db", "db-0", true),
            ("statefulsets/db", "db-replica-0", false),
            ("job/load", "load-3-x2x9k", true),
            ("cronjob/load", "load-29981340-x2x9k", true),
            ("cronjob/load", "load-x2x9k", false),
            (&format!("deploy/{long}"), &format!("{long}-7d4x2x9k"), true),
            (&format!("ds/{long}bcdefg"), &format!("{long}bcdex2x9k"), true),
            ("deploy/web", "wéb", false),
        ] {
            assert_eq!(
                Workload::parse(workload).unwrap().owns(&pod(name)),
                owns,
                "{workload} {name}"
            );
        }
        assert!(Workload::parse("shop/web").is_none());
    }

    #[test]
    fn the_pods_of_one_workload_share_a_stem() {
        let pods =
            ["web-7d4b9c8f6d-x2x9k", "db-0", "load-29981340-x2x9k", "kube-proxy-x2x9k", "a-b"];
        assert_eq!(pods.map(stem), ["web", "db", "load", "kube-proxy", "a-b"]);
        assert_eq!(
            pods.map(|it| deployment_of(&pod(it))).into_iter().flatten().collect::<Vec<_>>(),
            ["shop/deploy/web"]
        );
    }
}
