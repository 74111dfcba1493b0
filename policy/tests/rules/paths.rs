use cgward_policy::CgroupVersion::V2;
use cgward_policy::Driver::{Cgroupfs, Systemd};
use cgward_policy::node;
use cgward_policy::path::{crun_only_location, form_of, locate};
use cgward_policy::rules::placement::place;
use proptest::prelude::*;
use serde_json::json;

use crate::{Bench, SLICE_PATH, assert_refused, seeded};

const SCOPE: &str = "/kubepods.slice/kubepods-pod1.slice/cri-containerd-abc.scope";

fn mismatches() -> [Bench; 2] {
    [
        Bench { handler: Cgroupfs, ..Bench::new(V2, 257) },
        Bench { handler: Systemd, ..Bench::new(V2, 257).cgroupfs() },
    ]
}

#[test]
fn the_driver_follows_the_path() {
    for (bench, (driver, path)) in
        mismatches().iter().zip([(Systemd, SCOPE), (Cgroupfs, "/kubepods/pod1/abc")])
    {
        let planned = bench.create(json!({})).unwrap();
        assert_eq!(
            (planned.placement.driver, planned.placement.location.unwrap().path.as_str()),
            (driver, path)
        );
        assert_eq!(planned.notes, ["driver repaired"]);
    }
}

#[test]
fn a_mismatch_is_refused_naming_both_sides_or_only_audited() {
    for bench in mismatches() {
        let strict = Bench { config: "rules.driver = 'refuse'", ..bench.clone() };
        assert_refused(
            strict.create(json!({})),
            "driver",
            &[bench.path, "SystemdCgroup", "systemd", "cgroupfs"],
        );
        let audits =
            [("mode = 'audit'", vec!["driver would-repair"]), ("rules.driver = 'off'", vec![])];
        for (config, notes) in audits
            .into_iter()
            .chain([("mode = 'audit'\nrules.driver = 'refuse'", vec!["driver would-refuse"])])
        {
            let planned = Bench { config, ..bench.clone() }.create(json!({})).unwrap();
            assert_eq!(planned.notes, notes);
            assert!(planned.placement.driver == bench.handler && planned.plan.edits.is_empty());
        }
    }
}

#[test]
fn without_systemd_a_slice_becomes_its_directory() {
    let mut bench = Bench::new(V2, 257);
    bench.node.systemd = node::Systemd::Absent;
    let planned = bench.create(json!({})).unwrap();
    assert_eq!((planned.placement.driver, planned.placement.unit()), (Cgroupfs, None));
    assert_eq!(planned.spec["linux"]["cgroupsPath"], SCOPE);
}

#[test]
fn an_empty_path_keeps_the_handlers_driver() {
    for handler in [Systemd, Cgroupfs] {
        let planned = Bench { path: "", handler, ..Bench::new(V2, 257) }.create(json!({})).unwrap();
        assert_eq!((planned.placement.driver, planned.notes), (handler, vec![]));
    }
}

#[test]
fn a_pod_keeps_its_driver_when_the_configuration_changes() {
    let [bench, _] = mismatches();
    for (first, later, driver) in [
        ("", "rules.driver = 'refuse'", Systemd),
        ("", "mode = 'audit'", Systemd),
        ("mode = 'audit'", "", Cgroupfs),
    ] {
        let sandbox = Bench { config: first, ..bench.clone() }.create(json!({})).unwrap();
        let mut judge = Bench { config: later, ..bench.clone() }.judge();
        let placed = place(
            SLICE_PATH,
            Cgroupfs,
            Some(sandbox.placement.precedent()),
            &bench.node,
            &mut judge,
        )
        .unwrap();
        assert_eq!(placed.driver, driver, "{first:?}, then {later:?}");
    }
}

#[test]
fn each_form_leads_where_runc_puts_it() {
    let cases = [
        (":p:n", "/system.slice/p-n.scope"),
        ("-.slice:p:n", "/p-n.scope"),
        ("a.slice:p:a-n.slice", "/a.slice/a-n.slice"),
        ("/a//b/./c/", "/a/b/c"),
        ("/a.slice:p:n", "/a.slice:p:n"),
        ("x/y", "x/y"),
    ];
    for (path, place) in cases {
        assert_eq!(
            locate(path, form_of(path, Cgroupfs).unwrap(), false).unwrap().path,
            place,
            "{path}"
        );
    }
}

#[test]
fn crun_reads_two_more_forms() {
    let place = |path| crun_only_location(path, false).map(|location| location.path);
    assert_eq!(place("a.slice:n").as_deref(), Some("/a.slice/n.scope"));
    assert_eq!(place("a.slice:p:n.slice").as_deref(), Some("/a.slice/p-n.slice.scope"));
    assert_eq!(["a.slice:p:n", "/a/b", "a.slice:../n"].map(place), [None, None, None]);
}

#[test]
fn a_malformed_path_is_refused_by_what_is_wrong() {
    let long = format!("a.slice:p:{}", "n".repeat(5000)).leak();
    let cases = [
        ("/kubepods/../x", ".."),
        ("/a\nb", "line break"),
        ("a--b.slice:p:n", "dashes"),
        ("a/b.slice:p:n", "'/'"),
        ("a.slice:p", "three fields"),
        ("a:p:n", "not a slice"),
        ("a.slice:p:n+1", "'+'"),
        ("cpu-x.slice:p:n", "rename"),
        (long, "255"),
    ];
    for (path, detail) in cases {
        let outcome = Bench { path, ..Bench::new(V2, 257) }.create(json!({}));
        assert!(outcome.as_ref().is_err_and(|refusal| refusal.to_string().len() < 1000));
        assert_refused(outcome, "cgroup-path", &[detail]);
    }
}

#[test]
fn a_process_is_in_place_in_or_below_its_cgroup() {
    let scope = locate("a.slice:p:n", Systemd, false).unwrap();
    for (found, own) in [
        ("/a.slice/p-n.scope/x", Some("/a.slice/p-n.scope")),
        ("/u/a.slice/p-n.scope", Some("/u/a.slice/p-n.scope")),
        ("/b.slice/p-n.scope", None),
    ] {
        assert_eq!(scope.within(found), own, "{found}");
    }
    let directory = locate("/a/b", Cgroupfs, false).unwrap();
    assert_eq!(
        ["/a/b/c", "/a/bc", "/x/a/b"].map(|found| directory.within(found)),
        [Some("/a/b"), None, None]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_accepted_path_stays_inside_its_parent(path in r"([a-c:/.\-_é\n]|\.slice|\.\.){0,12}", systemd: bool) {
        let form = form_of(&path, if systemd { Systemd } else { Cgroupfs });
        if let Some(Ok(location)) = form.map(|form| locate(&path, form, false)) {
            prop_assert!(!location.path.split('/').any(|name| name == ".." || name.contains('\n')));
            prop_assert_eq!(location.within(&format!("/{}", location.path.trim_start_matches('/'))).is_some(), true);
            prop_assert!(location.ancestors().all(|ancestor| location.path.starts_with(ancestor)));
            prop_assert_eq!(locate(&location.path, Cgroupfs, false).unwrap().path, location.path);
        }
    }

    #[test]
    fn every_kubelet_slice_is_accepted_with_a_level_for_each_dash(
        levels in prop::collection::vec("[k-n][a-z0-9_]{7,20}", 1..5), id in "[0-9a-f]{64}",
    ) {
        let location = locate(&format!("{}.slice:cri-containerd:{id}", levels.join("-")), Systemd, false).unwrap();
        prop_assert_eq!(location.ancestors().count(), levels.len() + 1);
        let last = format!("/{}.slice/cri-containerd-{id}.scope", levels.join("-"));
        prop_assert!(location.path.ends_with(&last));
    }
}
