//! Which cgroups a set of changes concerns.

use std::collections::BTreeSet;

use cgward_policy::level::{Level, lineage};
use cgward_policy::path::slice_of;
use cgward_policy::unit_file::names_for;

use super::Change;

#[derive(Default)]
pub struct Marks<'a> {
    written: BTreeSet<&'a str>,
    ancestors: BTreeSet<&'a str>,
    pub unit_files: BTreeSet<&'a str>,
    /// The containers that have started or ended.
    pub tasks: BTreeSet<&'a str>,
    plans: BTreeSet<&'a str>,
}

impl<'a> Marks<'a> {
    pub fn of(changes: &'a BTreeSet<Change>) -> Self {
        let mut marks = Self::default();
        for change in changes {
            let (set, name) = match change {
                Change::Cgroup(path) => (&mut marks.written, path),
                Change::Ancestor(path) => (&mut marks.ancestors, path),
                Change::UnitFiles(name) => (&mut marks.unit_files, name),
                Change::Task(id) => (&mut marks.tasks, id),
                Change::Plan(id) => (&mut marks.plans, id),
                _ => continue,
            };
            set.insert(name);
        }
        marks
    }

    pub fn is_empty(&self) -> bool {
        let Self { written, ancestors, unit_files, tasks, plans } = self;
        [written, ancestors, unit_files, tasks, plans].iter().all(|set| set.is_empty())
    }

    /// For a cgroup above the containers, which holds those with these ids.
    pub fn concern_level<'i>(&self, path: &str, mut ids: impl Iterator<Item = &'i str>) -> bool {
        self.written.contains(path) || ids.any(|id| self.tasks.contains(id)) || self.reach(path)
    }

    /// Under crun, the scope above `path` is the container's too.
    pub fn concern_container(&self, id: &str, path: &str) -> bool {
        let is_own = |written: &str| Level::of(written, path) == Level::Container;
        self.tasks.contains(id)
            || self.plans.contains(id)
            || lineage(path).take(2).any(|it| self.written.contains(it) && is_own(it))
            || self.reach(path)
    }

    /// Whether something has changed that applies to this cgroup and all below it, here or above.
    fn reach(&self, path: &str) -> bool {
        let has_new_files =
            |path| names_for(slice_of(path)).any(|it| self.unit_files.contains(&*it));
        lineage(path).chain(["/"]).any(|above| {
            self.ancestors.contains(above) || (!self.unit_files.is_empty() && has_new_files(above))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "/k.slice/k-pod1.slice";
    const SCOPE: &str = "/k.slice/k-pod1.slice/cri-a.scope";

    #[test]
    fn a_change_concerns_its_own_cgroup_and_only_what_follows_from_that() {
        let under_crun = format!("{SCOPE}/container");
        // The pod, its container `a`, and its container `b`.
        for (change, expected) in [
            (Change::Cgroup(under_crun.clone()), [false, true, false]),
            (Change::Cgroup(SCOPE.into()), [false, true, false]),
            (Change::Cgroup(POD.into()), [true, false, false]),
            (Change::Ancestor(POD.into()), [true, true, true]),
            (Change::Ancestor("/".into()), [true, true, true]),
            (Change::Ancestor("/k.slice/k-pod2.slice".into()), [false; 3]),
            (Change::UnitFiles("cri-b.scope.d".into()), [false, false, true]),
            (Change::UnitFiles("cri-.scope.d".into()), [false, true, true]),
            (Change::UnitFiles("slice.d".into()), [true, true, true]),
            (Change::UnitFiles("user-.slice.d".into()), [false; 3]),
            (Change::Task("b".into()), [true, false, true]),
            (Change::Plan("b".into()), [false, false, true]),
            (Change::Service, [false; 3]),
        ] {
            let changes = BTreeSet::from([change]);
            let marks = Marks::of(&changes);
            let found = [
                marks.concern_level(POD, ["a", "b"].into_iter()),
                marks.concern_container("a", &under_crun),
                marks.concern_container("b", &format!("{POD}/cri-b.scope")),
            ];
            assert_eq!(found, expected, "{changes:?}");
        }
    }
}
