use std::collections::BTreeSet;

use cgward_policy::CgroupVersion::V2;
use cgward_policy::node::Ancestor;
use serde_json::json;

use crate::{Bench, assert_refused, cpu};

fn names(text: &str) -> Option<BTreeSet<String>> {
    Some(text.split_whitespace().map(str::to_owned).collect())
}

/// The root, `/kubepods` and the pod, each enabling these controllers.
fn ancestry(mut bench: Bench, enabled: [&str; 3]) -> Bench {
    let ancestor = |(path, enabled): (&str, &str)| Ancestor {
        path: path.into(),
        enabled: names(enabled),
        ..Ancestor::default()
    };
    bench.ancestry.ancestors =
        ["/", "/kubepods", "/kubepods/pod1"].into_iter().zip(enabled).map(ancestor).collect();
    bench.ancestry.available = names("cpu cpuset memory pids");
    bench
}

#[test]
fn controllers_are_enabled_from_the_top_and_only_a_gap_is_a_finding() {
    let bench = Bench::new(V2, 257).cgroupfs();
    let planned = ancestry(bench.clone(), ["cpu", "memory", ""]).create(cpu(5000, 10_000)).unwrap();
    let paths: Vec<_> = planned.plan.enable.iter().map(|step| step.path.as_str()).collect();
    assert_eq!(
        (paths, planned.notes),
        (vec!["/kubepods", "/kubepods/pod1"], vec!["delegation repaired".to_owned()])
    );
    let fresh = ancestry(bench, ["cpu", "cpu", ""]).create(cpu(5000, 10_000)).unwrap();
    assert_eq!((fresh.plan.enable.len(), fresh.notes.len()), (1, 0));
}

#[test]
fn a_veto_refuses_a_bound_and_only_reports_a_weight() {
    let mut bench = ancestry(Bench::new(V2, 257), ["cpu"; 3]);
    bench.ancestry.ancestors[1].disabled = vec![("cpu".into(), "/etc/x.conf".into())];
    assert_refused(
        bench.create(cpu(5000, 10_000)),
        "delegation",
        &["/kubepods has DisableControllers=cpu", "/etc/x.conf"],
    );
    assert_eq!(bench.create(json!({"cpu": {"shares": 2}})).unwrap().notes, ["delegation reported"]);
}

#[test]
fn processes_in_an_ancestor_refuse_only_what_runc_would_fail_on() {
    let mut bench = ancestry(Bench::new(V2, 257).cgroupfs(), ["cpu memory", "", ""]);
    bench.ancestry.ancestors[1].occupied = true;
    assert_refused(
        bench.create(json!({"memory": {"limit": 1 << 30}})),
        "delegation",
        &["/kubepods holds processes"],
    );
    assert_eq!(bench.create(json!({"pids": {"limit": 9}})).unwrap().plan.enable, []);
}

#[test]
fn what_asks_for_nothing_needs_no_controller() {
    let mut bench = ancestry(Bench::new(V2, 257).cgroupfs(), [""; 3]);
    bench.ancestry.available = names("");
    let nothing = json!({"hugepageLimits": [{"pageSize": "2MB", "limit": 0}], "cpu": {"period": 5000}, "pids": {"limit": -1}});
    assert_eq!(bench.create(nothing).unwrap().notes, [""; 0]);
    assert_refused(
        bench.create(json!({"cpu": {"cpus": "0"}})),
        "delegation",
        &["cpuset", "root cgroup"],
    );
}
