use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::rules::memory_shrink::{MemoryInUse, check, kept_limits};
use cgward_policy::spec::{Edits, MemoryLimits, Resources};
use serde_json::json;

use crate::Bench;

const MIB: u64 = 1 << 20;

#[test]
fn only_a_fall_below_what_cannot_be_given_back_is_a_fault() {
    let full = MemoryInUse {
        limit: 64 * MIB,
        swappable: 60 * MIB,
        node_free_swap: 500 * MIB,
        ..MemoryInUse::default()
    };
    let cases = [
        ("anonymous memory", full, (20, 20), true),
        ("room enough", full, (61, 61), false),
        ("page cache", MemoryInUse { swappable: MIB, ..full }, (20, 20), false),
        ("permitted swap", full, (20, 70), false),
        ("too little swap", full, (20, 50), true),
        ("swap that the node lacks", MemoryInUse { node_free_swap: 0, ..full }, (20, 70), true),
        ("swap that is used up", MemoryInUse { swapped: 40 * MIB, ..full }, (20, 70), true),
        ("locked memory", MemoryInUse { pinned: 30 * MIB, swappable: 0, ..full }, (20, 200), true),
        ("a rise", MemoryInUse { limit: 10 * MIB, ..full }, (20, 20), false),
    ];
    for version in [V1, V2] {
        for (case, usage, (limit, with_swap), is_fault) in cases {
            let planned = Bench::new(version, 252)
                .create(json!({"memory": {"limit": limit * MIB, "swap": with_swap * MIB}}));
            assert_eq!(
                check(&planned.unwrap().plan.limits, &usage, version).is_some(),
                is_fault,
                "{case} on {version}"
            );
        }
    }
}

#[test]
fn a_raised_limit_is_given_to_the_runtime_with_the_swap_that_the_update_allows() {
    for (version, held_swap, with_swap) in [(V2, 256, 264), (V1, 300, 300)] {
        let limits = |limit: u64, swap: u64| {
            let resources = json!({"memory": {"limit": limit * MIB, "swap": swap * MIB}});
            Bench::new(version, 252).create(resources).unwrap().plan.limits
        };
        let (held, named) = (limits(256, held_swap), limits(64, 72));
        assert_eq!(kept_limits(&held, [256 * MIB, u64::MAX], &named, version), None);
        let kept = MemoryLimits { limit: 256 * MIB, with_swap: Some(with_swap * MIB) };
        assert_eq!(kept_limits(&held, [u64::MAX, 64 * MIB], &named, version), Some(kept));
    }
}

#[test]
fn no_limit_is_given_as_a_runtime_spells_it_wherever_the_update_has_one() {
    let memory = Some(MemoryLimits { limit: u64::MAX, with_swap: Some(u64::MAX) });
    let sent = br#"{"memory": {"limit": 64}, "unified": {"memory.max": "64"}}"#;
    let given =
        Edits { memory, ..Edits::default() }.apply_to_resources(Resources::parse(sent).unwrap());
    let expected = json!({"memory": {"limit": -1, "swap": -1}, "unified": {"memory.max": "max"}});
    assert_eq!(json!(given), expected);
}
