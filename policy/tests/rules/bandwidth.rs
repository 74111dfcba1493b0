use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::bandwidth::{Bandwidth, MAX_QUOTA, UNLIMITED};
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Systemd;
use cgward_policy::spec::Resources;
use cgward_policy::value::Value;
use proptest::prelude::*;
use serde_json::json;

use crate::{Bench, Planned, assert_refused, cpu, seeded};

fn target(planned: &Planned) -> Bandwidth {
    limit::bandwidth(&planned.plan.limits).unwrap()
}

fn pair(quota: u64, period: u64) -> Bandwidth {
    Bandwidth { quota, period }
}

/// The `cpu` fields that the runtime gets for an update.
fn handed_update(bench: &Bench, earlier: &Planned, sent: serde_json::Value) -> serde_json::Value {
    let edits = bench.update(earlier, sent.clone()).unwrap().edits;
    let sent: Resources = serde_json::from_value(sent).unwrap();
    json!(edits.apply_to_resources(sent))["cpu"].take()
}

/// What runc 1.3.2 and later write under systemd.
fn rounded_by_runc(handed: Bandwidth) -> Bandwidth {
    let per_second = handed.quota * 1_000_000 / handed.period;
    let rounded = per_second.next_multiple_of(10_000);
    if rounded == per_second {
        handed
    } else {
        pair(rounded * handed.period / 1_000_000, handed.period)
    }
}

fn legal() -> impl Strategy<Value = Bandwidth> {
    let period = prop_oneof![Just(100_000), Just(5000), 1000u64..=1_000_000];
    (prop_oneof![1000u64..3000, 1000u64..2_000_000], period)
        .prop_map(|(quota, period)| pair(quota, period))
}

fn any_pair() -> impl Strategy<Value = Bandwidth> {
    let number = || prop_oneof![1u64..2000, 1u64..3_000_000, 1u64..1 << 62];
    prop_oneof![legal(), (number(), number()).prop_map(|(quota, period)| pair(quota, period))]
}

fn systemd() -> impl Strategy<Value = u32> {
    prop::sample::select(vec![219, 239, 252, 257])
}

#[test]
fn pairs_become_what_the_kernel_and_this_systemd_keep() {
    let cases = [
        (257, (2500, 5000), (2500, 5000)),
        (257, (500, 5000), (1000, 10_000)),
        (257, (50_000, 500), (100_000, 1000)),
        (257, (400_000, 2_000_000), (200_000, 1_000_000)),
        (257, (41_700, 100_000), (41_700, 100_000)),
        (257, (123_456, 100_000), (123_460, 100_000)),
        (257, (1000, 1_000_000), (1000, 1_000_000)),
        (252, (41_700, 100_000), (42_000, 100_000)),
        (252, (1000, 99_991), (1999, 99_991)),
        (252, (1000, 1_000_000), (10_000, 1_000_000)),
        (219, (1000, 5000), (20_000, 100_000)),
        (219, (1275, 5000), (26_000, 100_000)),
        (219, (1000, 1_000_000), (1000, 100_000)),
    ];
    for (systemd, asked, expected) in cases {
        let planned = Bench::new(V1, systemd).create(cpu(asked.0, asked.1)).unwrap();
        assert_eq!(target(&planned), pair(expected.0, expected.1), "{asked:?} under {systemd}");
        assert_eq!(planned.notes.is_empty(), asked == expected, "{asked:?}: {:?}", planned.notes);
    }
}

#[test]
fn a_share_that_no_pair_gives_is_refused_with_the_bounds() {
    assert_refused(
        Bench::new(V2, 257).create(cpu(77, 900_000)),
        "cpu-bandwidth",
        &["77/900000", "1000", "1000000"],
    );
    assert_refused(
        Bench::new(V2, 257).create(cpu(MAX_QUOTA, 10)),
        "cpu-bandwidth",
        &["17592186044415"],
    );
}

#[test]
fn under_a_v1_pod_a_quota_stays_exact_and_a_real_excess_is_refused() {
    for (quota, systemd) in [(1500, 252), (2500, 252), (12_500, 219), (41_700, 252), (41_700, 257)]
    {
        let asked = pair(quota, 100_000);
        let planned =
            Bench::new(V1, systemd).under(Some(asked)).create(cpu(quota, 100_000)).unwrap();
        // The runtime would round it above the pod, so it is given none.
        assert_eq!(
            (target(&planned), &planned.spec["linux"]["resources"]["cpu"]),
            (asked, &json!({}))
        );
    }
    let pod = Some(pair(41_700, 100_000));
    assert_refused(
        Bench::new(V1, 252).under(pod).create(cpu(50_000, 100_000)),
        "cpu-bandwidth",
        &["/pod", "41700/100000"],
    );
}

#[test]
fn a_period_without_a_quota_is_no_finding() {
    for period in [5000, 100_000] {
        let planned = Bench::new(V2, 257).create(json!({"cpu": {"period": period}})).unwrap();
        assert_eq!((target(&planned), planned.notes), (Bandwidth::NONE, vec![]));
    }
}

#[test]
fn a_runtime_gets_a_quota_of_minus_one_only_as_asked_or_to_lift_one() {
    let bench = Bench::new(V1, 252);
    let handed = |planned: &Planned| planned.spec["linux"]["resources"]["cpu"].clone();
    let unlimited = json!({"cpu": {"quota": -1, "period": 100_000}});
    assert_eq!(handed(&bench.create(unlimited.clone()).unwrap()), unlimited["cpu"]);
    let only_a_period = bench.create(cpu(0, 5000)).unwrap();
    assert_eq!(handed(&only_a_period), json!({}));
    assert_eq!(handed_update(&bench, &only_a_period, cpu(0, 5000)), json!({}));

    let limited = bench.create(cpu(2500, 5000)).unwrap();
    let lift = json!({"cpu": {"quota": -1, "period": 5000}});
    assert_eq!(handed_update(&bench, &limited, lift), unlimited["cpu"]);

    let tiny = pair(5000, 1_000_000);
    let too_small_to_round = bench.under(Some(tiny)).create(cpu(5000, 1_000_000)).unwrap();
    assert_eq!((handed(&too_small_to_round), target(&too_small_to_round)), (json!({}), tiny));
}

#[test]
fn crun_gets_no_quota_of_minus_one_unless_the_shim_only_audits() {
    let bench = Bench { crun: true, ..Bench::new(V1, 252) };
    let unlimited = json!({"cpu": {"quota": -1, "period": 100_000, "shares": 9}});
    let created = bench.create(unlimited.clone()).unwrap();
    assert_eq!(created.spec["linux"]["resources"], json!({"cpu": {"shares": 9}}));
    assert_eq!(target(&created), Bandwidth::NONE);
    let limited = bench.create(cpu(2500, 5000)).unwrap();
    assert_eq!(handed_update(&bench, &limited, unlimited.clone()), json!({"shares": 9}));
    let audited = Bench { config: "mode = 'audit'", ..bench }.create(unlimited.clone()).unwrap();
    assert_eq!(audited.spec["linux"]["resources"], unlimited);
}

#[test]
fn a_unified_pair_and_a_burst_are_rescaled_together() {
    let unified = json!({"unified": {"cpu.max": "500 5000", "cpu.max.burst": "250"}});
    let planned = Bench::new(V2, 257).create(unified).unwrap();
    assert_eq!(
        planned.spec["linux"]["resources"]["unified"],
        json!({"cpu.max": "1000 10000", "cpu.max.burst": "500"})
    );
    let excess = Bench::new(V2, 257)
        .create(json!({"cpu": {"quota": 2000, "period": 5000, "burst": 9000}}))
        .unwrap();
    assert_eq!(
        (excess.plan.edits.burst, excess.notes),
        (Some(2000), vec!["cpu-bandwidth repaired".to_owned()])
    );
}

#[test]
fn an_update_repairs_the_pair_again_and_never_moves_it() {
    let bench = Bench::new(V1, 252).under(Some(pair(41_700, 100_000)));
    let created = bench.create(cpu(41_700, 100_000)).unwrap();
    let after_reload = bench.under(Some(pair(42_000, 100_000)));
    let updated = after_reload
        .update(&created, json!({"cpu": {"quota": 41_700, "period": 100_000, "shares": 9}}))
        .unwrap();
    assert_eq!(updated.files()["cpu.cfs_quota_us"], "41700");
}

#[test]
fn a_capped_pair_rises_to_what_was_asked_once_the_pod_allows_it() {
    let bench = Bench::new(V1, 252).under(Some(pair(41_700, 100_000)));
    let created = bench.create(cpu(42_000, 100_000)).unwrap();
    assert_eq!(target(&created), pair(41_700, 100_000));
    let updated = bench.under(Some(pair(42_000, 100_000))).update(&created, cpu(42_000, 100_000));
    assert_eq!(updated.unwrap().files()["cpu.cfs_quota_us"], "42000");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn rescaling_keeps_the_share(asked in any_pair()) {
        match asked.legalized() {
            Some(legal) => {
                prop_assert!(legal.is_legal());
                prop_assert!(!asked.exceeds(legal) && legal.quota - asked.over(legal.period).quota <= 1, "{legal}");
            }
            None => prop_assert!(pair(1000, 1_000_000).exceeds(asked) || asked.exceeds(pair(MAX_QUOTA, 1000))),
        }
    }

    #[test]
    fn the_planned_pair_is_near_and_survives_a_reload(asked in legal(), version in systemd()) {
        let planned = target(&Bench::new(V2, version).create(cpu(asked.quota, asked.period)).unwrap());
        prop_assert!(planned.is_limited() && planned.is_near(asked), "{planned}");
        prop_assert!(!asked.exceeds(planned), "{planned}");
        let saved = planned.unit_rate(Systemd::Version(version)).unwrap();
        prop_assert_eq!(saved % if version >= 257 { 100 } else { 10_000 }, 0);
        prop_assert_eq!(Bandwidth::of_unit(saved, (version >= 242).then_some(planned.period)), planned);
    }

    #[test]
    fn nothing_ends_above_a_v1_pod(pod in legal(), less in prop_oneof![Just(0), 0u64..3000], version in systemd()) {
        let asked = pair(pod.quota.saturating_sub(less).max(1000), pod.period);
        let planned = Bench::new(V1, version).under(Some(pod)).create(cpu(asked.quota, asked.period)).unwrap();
        let (target, handed) = (target(&planned), planned.plan.edits.bandwidth.unwrap_or(asked));
        prop_assert!(target.is_legal() && !target.exceeds(pod) && target.is_near(asked), "{target}");
        prop_assert!(!asked.exceeds(target) && !asked.exceeds(handed), "{target} by way of {handed}");
        // With no quota of its own, a cgroup has its pod's.
        prop_assert!(!handed.is_limited() || !(handed.exceeds(pod) || rounded_by_runc(handed).exceeds(pod)), "{handed}");
    }

    #[test]
    fn no_v1_write_on_the_way_exceeds_the_pod(old in legal(), new in legal()) {
        let pod = if old.exceeds(new) { old } else { new };
        let limit = Limit::new("cpu.cfs_quota_us", Value::Bandwidth(new), &Bench::new(V1, 252).node).unwrap();
        let mut held = old;
        for (file, text) in limit.writes(Some(&Value::Bandwidth(old))) {
            let number = text.parse().unwrap_or(UNLIMITED);
            held = if file == "cpu.cfs_quota_us" { pair(number, held.period) } else { pair(held.quota, number) };
            prop_assert!(!held.is_limited() || !held.exceeds(pod), "{held}");
        }
        prop_assert_eq!(held, new);
    }

    #[test]
    fn planning_a_planned_spec_changes_nothing(
        asked in any_pair(), burst in 0u64..5000, pod in prop::option::of(legal()), version in systemd(), cgroupfs: bool,
    ) {
        let bench = Bench::new(if pod.is_some() { V1 } else { V2 }, version).under(pod);
        let bench = if cgroupfs { bench.cgroupfs() } else { bench };
        let resources = json!({
            "cpu": {"quota": asked.quota, "period": asked.period, "burst": burst},
            "memory": {"limit": 1 << 26, "swap": 1 << 26},
        });
        if let Ok(first) = bench.create(resources) {
            let second = bench.plan(&first.spec).unwrap();
            prop_assert!(second.plan.edits.is_empty(), "{:?} after {:?}", second.plan.edits, first.plan.edits);
        }
    }
}
