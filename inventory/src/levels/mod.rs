//! The cgroups above the containers: each pod's, the QoS classes', `kubepods` and the reserved ones.

mod leftovers;
mod node;
mod pod;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::Result;
use cgward_guard::observe::{Observation, Observer};
use cgward_guard::stamps::Stamps;
use cgward_node::kubelet::{Allocations, RunningKubelet};
use cgward_policy::drift::levels::{CONTROLLERS, findings, lacking_controllers};
use cgward_policy::drift::{Drift, Wording};
use cgward_policy::expected::Expected;
use cgward_policy::finding::Subject;
use cgward_policy::level::{KubeletCgroup, Level, lineage};
use cgward_policy::pods::Pod;

pub use self::pod::Asking;
use self::pod::PodCgroup;
use crate::Inventory;

/// Where each driver puts `kubepods` by default, for a node that runs no pod.
const USUAL_KUBEPODS: [&str; 2] = ["/kubepods.slice", "/kubepods"];

pub struct LevelTarget<'a> {
    pub path: String,
    pub level: Level,
    pub subject: Subject,
    basis: Basis<'a>,
}

/// Where a target's wanted values come from.
enum Basis<'a> {
    /// The kubelet's settings, which hold as long as it runs.
    Settings(Expected),
    Pod(PodCgroup<'a>),
}

impl LevelTarget<'_> {
    /// Of a pod's sandboxes and containers.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        let pod = if let Basis::Pod(cgroup) = &self.basis { Some(cgroup.pod) } else { None };
        pod.into_iter().flat_map(Pod::ids)
    }
}

pub struct Levels<'a> {
    inventory: &'a Inventory,
    kubelet: Option<&'a RunningKubelet>,
    /// With the stamp of their file, since parsing it for each pod would take quadratic time.
    allocations: RefCell<(Stamps, Rc<Allocations>)>,
    pub targets: Vec<LevelTarget<'a>>,
}

impl<'a> Levels<'a> {
    /// Every level of the node, or only the cgroup of the pod that is selected.
    pub fn of(inventory: &'a Inventory) -> Self {
        let (sources, selection) = (&*inventory.sources, inventory.selection.as_ref());
        let kubelet = sources.daemons.kubelet.as_ref();
        let is_selected = |pod: &&_| selection.is_none_or(|it| it.is_whole_pod && it.touches(pod));
        let (mut pods, mut paths) = (Vec::new(), BTreeSet::new());
        for pod in inventory.pods.iter().filter(is_selected) {
            if let Some((path, cgroup)) = PodCgroup::of(inventory, pod)
                && paths.insert(path.clone())
            {
                let (level, subject, basis) = (Level::Pod, pod.subject.clone(), Basis::Pod(cgroup));
                pods.push(LevelTarget { path, level, subject, basis });
            }
        }
        let mut targets = Vec::new();
        if selection.is_none() {
            // A change of driver leaves the other tree behind, which the kubelet no longer keeps up.
            let usual = USUAL_KUBEPODS.into_iter().filter(|_| paths.is_empty());
            let mut kubepods: BTreeSet<&str> =
                paths.iter().flat_map(|path| lineage(path).skip(1)).chain(usual).collect();
            kubepods.retain(|path| {
                KubeletCgroup::at(path) == Some(KubeletCgroup::Kubepods) && sources.has_cgroup(path)
            });
            let kubelet = kubelet.filter(|_| kubepods.len() == 1);
            targets.extend(kubepods.iter().flat_map(|path| node::targets(sources, path, kubelet)));
        }
        targets.extend(pods);
        Self { inventory, kubelet, allocations: RefCell::default(), targets }
    }

    fn allocations(&self) -> (Stamps, Rc<Allocations>) {
        let file = self.kubelet.map(RunningKubelet::allocations_file);
        let (stamps, mut known) =
            (Stamps::take(self.inventory.sources.host, file), self.allocations.borrow_mut());
        if known.0 != stamps {
            *known =
                (stamps, self.kubelet.map(RunningKubelet::allocations).unwrap_or_default().into());
        }
        known.clone()
    }

    /// `None` if the cgroup has been removed.
    pub async fn look(
        &self,
        observer: &Observer<'_>,
        target: &LevelTarget<'_>,
        asking: Asking,
        wording: Wording,
    ) -> Result<Option<(Observation, Vec<Drift>)>> {
        let (sources, LevelTarget { path, level, .. }) = (&self.inventory.sources, target);
        let (records, allocations) = self.allocations();
        let (records, (mut expected, gap)) = match &target.basis {
            Basis::Settings(expected) => (Stamps::default(), (expected.clone(), None)),
            Basis::Pod(pod) => (records, pod.expected(&allocations, asking).await),
        };
        if allocations.is_of_newer_kubelet {
            expected = expected.for_newer_kubelet();
        }
        let mut observation = Observation { records, ..observer.level(path, &expected).await? };
        observation.gaps.extend(gap);
        let Observation { wanted, snapshot, .. } = &mut observation;
        let mut found = findings(wanted, snapshot, &expected, *level, wording);
        if *level == Level::Pod && self.kubelet.is_some() {
            // cgroup v1 has no such list.
            let [of_root, of_pod] = ["/", path].map(|path| sources.cgroup_file(path, CONTROLLERS));
            found.extend(
                of_root.zip(of_pod).and_then(|(root, pod)| lacking_controllers(&root, &pod)),
            );
        }
        found.extend(
            observation.tighter_ancestors.iter().map(|it| it.finding(path, &observation.snapshot)),
        );
        Ok(sources.has_cgroup(path).then_some((observation, found)))
    }

    /// Why the kubelet's allocations are unknown.
    pub fn unknown(&self) -> Option<Drift> {
        let (file, (_, allocations)) = (self.kubelet?.allocations_file(), self.allocations());
        Some(Drift::unknown(format!(
            "cannot read {}: {}; each pod's cgroup is compared only with its unit",
            file.display(),
            allocations.problem.as_ref()?
        )))
    }

    /// The cgroups that should be gone.
    pub fn leftovers(&self) -> Vec<Drift> {
        let Inventory { sources, pods, pods_unknown, selection, .. } = self.inventory;
        let mut found = Vec::new();
        if selection.is_none() {
            if let Some(kubelet) = self.kubelet.filter(|_| pods_unknown.is_none()) {
                let parents =
                    self.targets.iter().filter(|it| matches!(it.level, Level::Node | Level::Qos));
                found.extend(
                    parents.flat_map(|it| leftovers::leaked_pods(sources, &it.path, pods, kubelet)),
                );
            }
            found.extend(leftovers::dying_cgroups(sources));
        }
        found
    }
}
