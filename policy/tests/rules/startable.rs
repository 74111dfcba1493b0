//! Values that a runtime or the kernel would refuse or misread.

use cgward_policy::CgroupVersion::{V1, V2};
use serde_json::json;

use crate::{Bench, assert_refused};

#[test]
fn the_runtime_is_given_the_nearest_shares_unless_the_rule_audits() {
    for (config, asked, given, notes) in [
        ("", 1, 2, &["verify repaired"][..]),
        ("", 1 << 20, 262_144, &["verify repaired"]),
        ("", 2, 2, &[]),
        ("", 0, 0, &[]),
        ("mode = 'audit'", 1, 1, &["verify would-repair"]),
    ] {
        let planned = Bench { config, ..Bench::new(V1, 252) }
            .create(json!({"cpu": {"shares": asked}}))
            .unwrap();
        assert_eq!(planned.spec["linux"]["resources"]["cpu"]["shares"], given);
        assert_eq!(planned.notes, notes);
    }
}

#[test]
fn memory_in_which_nothing_starts_and_swap_below_memory_are_refused() {
    for version in [V1, V2] {
        let create = |limit: i64, swap: i64| {
            Bench::new(version, 257).create(json!({"memory": {"limit": limit, "swap": swap}}))
        };
        assert_refused(create(5000, 0), "verify", &["4096 bytes", "128Mi"]);
        assert_refused(create(2 << 20, 1 << 20), "verify", &["together", "3145728"]);
        for swap in [-1, 0, 2 << 20] {
            assert!(create(2 << 20, swap).is_ok(), "{swap}");
        }
    }
}

#[test]
fn what_runtimes_read_differently_is_reported_and_passed_on() {
    for (resources, is_reported) in [
        (json!({"pids": {"limit": 0}}), true),
        (json!({"pids": {"limit": -1}}), false),
        (json!({"blockIO": {"leafWeight": 300}}), true),
        (json!({"blockIO": {"weightDevice": [{"major": 8, "minor": 0, "leafWeight": 300}]}}), true),
        (json!({"blockIO": {"leafWeight": 0}}), false),
    ] {
        let planned = Bench::new(V2, 257).create(resources.clone()).unwrap();
        assert_eq!(
            planned.notes.contains(&"verify reported".to_owned()),
            is_reported,
            "{resources}"
        );
        assert_eq!(planned.spec["linux"]["resources"], resources);
    }
}
