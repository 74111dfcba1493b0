//! What is wanted of a pod's cgroup or one above it, and what is then found there.

use cgward_policy::CgroupVersion::V2;
use cgward_policy::drift::compare;
use cgward_policy::expected::Expectation::{
    Configured, Exactly, Possibly, SomeLimit, Unknown, Unlimited,
};
use cgward_policy::expected::Expected;
use cgward_policy::snapshot::CgroupSnapshot;
use cgward_policy::unit::Defaults;

use crate::Bench;
use crate::durability::{limits, unit};

/// The problem of the one file, with what is wanted of it, then whether it is a mismatch.
fn found(expected: &Expected, file: (&str, &str), setting: Option<&str>) -> String {
    let bench = Bench::new(V2, 252);
    let mut snapshot = CgroupSnapshot::of_files(bench.node, limits(&bench, &[file]));
    let files = |setting| unit(&[("50-a.conf", setting)]);
    snapshot.saved =
        setting.map(|setting| files(setting).with_defaults("a.slice", Defaults::default()));
    let wanted = expected.wanted(&snapshot);
    let row = compare(&wanted, &snapshot).remove(0);
    let problem = row.problem.map_or("holds".to_owned(), |problem| format!("{problem:?}"));
    let asked = row.asked.map_or("-".to_owned(), |asked| asked.value.to_string());
    let mismatch = if expected.mismatches(&snapshot).is_empty() { "" } else { " mismatch" };
    format!("{problem} {asked}{mismatch}")
}

#[test]
fn the_unit_stands_in_for_a_value_that_is_not_sure() {
    let (exactly, configured) = (Exactly(8192.into()), Configured(8192.into()));
    for (memory, file, setting, expected) in [
        (&Unknown, "8192", Some("MemoryMax=8192"), "holds 8192"),
        (&Unknown, "max", Some("MemoryMax=8192"), "Lost 8192"),
        (&Unknown, "4096", Some(""), "Unasked -"),
        (&Unknown, "4096", None, "holds -"),
        (&Unlimited, "4096", None, "Unasked -"),
        (&Unlimited, "4096", Some("MemoryMax=4096"), "Unasked -"),
        (&SomeLimit, "max", Some("MemoryMax=infinity"), "holds - mismatch"),
        (&SomeLimit, "max", Some("MemoryMax=8192"), "Lost 8192"),
        (&exactly, "4096", Some("MemoryMax=4096"), "Lost 8192"),
        (&exactly, "max", None, "Lost 8192"),
        (&configured, "4096", Some("MemoryMax=4096"), "holds 4096 mismatch"),
        (&configured, "4096", Some("MemoryMax=8192"), "Lost 8192"),
        (&configured, "4096", None, "holds - mismatch"),
        (&configured, "8192", Some(""), "ReloadChanges 8192"),
    ] {
        let levels = Expected { memory: memory.clone(), ..Expected::default() };
        assert_eq!(
            found(&levels, ("memory.max", file), setting),
            expected,
            "{memory:?} {file} {setting:?}"
        );
    }
}

#[test]
fn under_a_newer_kubelet_only_the_unit_gives_a_value() {
    for (memory, file, setting, expected) in [
        (Exactly(8192.into()), "4096", Some("MemoryMax=4096"), "holds 4096"),
        (Exactly(8192.into()), "max", Some("MemoryMax=8192"), "Lost 8192"),
        (Exactly(8192.into()), "max", None, "holds - mismatch"),
        (Unlimited, "4096", Some("MemoryMax=4096"), "holds 4096"),
    ] {
        let levels = Expected { memory, ..Expected::default() }.for_newer_kubelet();
        assert_eq!(found(&levels, ("memory.max", file), setting), expected);
    }
}

#[test]
fn a_value_that_only_some_kubelets_set_is_asked_where_it_is_found() {
    let expected = Expected { memory_min: Possibly(8192.into()), ..Expected::default() };
    let found = |file| found(&expected, ("memory.min", file), Some(""));
    assert_eq!(["8192", "0", "4096"].map(found), ["ReloadChanges 8192", "holds -", "Unasked -"]);
}

#[test]
fn an_exact_quota_under_a_rounded_unit_is_not_lost() {
    let quota = |file| found(&Expected::default(), ("cpu.max", file), Some("CPUQuota=12%"));
    assert_eq!(quota("11700 100000"), "ReloadChanges 11700 100000");
    assert_eq!(quota("9000 100000"), "Lost 12000 100000");
}

#[test]
fn huge_pages_are_only_ever_raised() {
    let expected = Expected { huge_pages: [("2MB".into(), 4 << 20)].into(), ..Expected::default() };
    assert_eq!(found(&expected, ("hugetlb.2MB.max", "0"), None), "Lost 4194304");
    assert_eq!(found(&expected, ("hugetlb.2MB.max", "8M"), None), "holds -");
}

#[test]
fn an_edit_of_the_units_file_is_not_what_the_kubelet_asked() {
    let bench = Bench::new(V2, 252);
    let mut snapshot =
        CgroupSnapshot::of_files(bench.node, limits(&bench, &[("memory.max", "8192")]));
    snapshot.loaded = Some(unit(&[("50-a.conf", "MemoryMax=8192")]));
    snapshot.saved = Some(unit(&[("50-a.conf", "MemoryMax=4096")]));
    assert_eq!(Expected::default().wanted(&snapshot).limits, []);
}
