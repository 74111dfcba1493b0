use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::devices::{DeviceNames, allowed_by, list, parse_list, revoked};
use cgward_policy::limit::Limit;
use cgward_policy::rules::durability::{UnitChanges, overridden, unit_changes};
use cgward_policy::unit::{Defaults, Property, Rewrite, Setting, Unit};
use serde_json::json;

use crate::{Bench, assert_refused, cpu};

/// A unit from files, each a name and its settings. systemd wrote those whose name starts with 50.
pub fn unit(files: &[(&str, &str)]) -> Unit {
    let mut unit = Unit::default();
    for (name, text) in files {
        unit.read(&format!("/d/{name}"), &format!("[Scope]\n{text}"), !name.starts_with("50"));
    }
    unit
}

fn properties(changes: &UnitChanges) -> Vec<Property> {
    changes.to_set.iter().map(|(_, property)| property.clone()).collect()
}

pub fn limits(bench: &Bench, files: &[(&str, &str)]) -> Vec<Limit> {
    files.iter().map(|(name, text)| Limit::parse(name, text, &bench.node).unwrap()).collect()
}

#[test]
fn what_runtimes_leave_out_is_given_at_creation_and_all_else_stays() {
    let spec = json!({
        "process": {"env": ["SECRET=1"]}, "future": [1.5, null], "annotations": {"org.systemd.property.IOWeight": "uint64 7"},
        "linux": {"cgroupsPath": crate::SLICE_PATH, "future": true, "resources": {
            "devices": [{"allow": false}], "memory": {"limit": 1 << 26, "swap": 1 << 26},
            "unified": {"io.weight": "300", "memory.oom.group": "1"},
        }},
    });
    let mut expected = spec.clone();
    expected["annotations"]["org.systemd.property.MemorySwapMax"] = json!("uint64 0");
    assert_eq!(Bench::new(V2, 252).plan(&spec).unwrap().spec, expected);
    assert_eq!(
        Bench { config: "mode = 'audit'", ..Bench::new(V2, 257) }.plan(&spec).unwrap().spec,
        spec
    );
    assert_eq!(Bench::new(V2, 239).plan(&spec).unwrap().spec, spec);
}

#[test]
fn the_runtime_is_not_given_the_key_that_it_would_turn_into_an_oom_policy() {
    let given = |bench: Bench, value: &str| {
        let planned = bench.create(json!({"unified": {"memory.oom.group": value}})).unwrap();
        assert_eq!(planned.plan.files()["memory.oom.group"], value);
        let is_given = planned.spec["linux"]["resources"]["unified"]["memory.oom.group"] == value;
        assert_ne!(planned.plan.is_written_by_shim(&planned.plan.limits[0]), is_given);
        is_given
    };
    assert!(!given(Bench::new(V2, 253), "1"));
    assert!(given(Bench::new(V2, 253), "0"));
    assert!(given(Bench::new(V2, 252), "1"));
    assert!(given(Bench::new(V2, 253).cgroupfs(), "1"));
    assert!(given(Bench { config: "mode = 'audit'", ..Bench::new(V2, 253) }, "1"));
}

#[test]
fn under_refuse_only_a_change_to_what_was_asked_is_refused() {
    let bench = Bench { config: "rules.durability = 'refuse'", ..Bench::new(V2, 252) };
    assert_refused(bench.create(cpu(41_700, 100_000)), "durability", &["42000/100000"]);
    assert_eq!(
        bench.create(json!({"unified": {"memory.oom.group": "1"}})).unwrap().notes,
        ["durability repaired"]
    );
}

#[test]
fn the_unit_is_given_what_it_can_hold_and_the_rest_is_named() {
    let bench = Bench::new(V2, 257);
    let saved = unit(&[
        ("10-a.conf", "MemoryHigh=1G"),
        ("50-x.conf", "CPUQuota=42%\nTasksMax=9"),
        ("99-z.conf", "MemoryMax=2G"),
    ]);
    let wanted = [
        ("cpu.max", "41700 100000"),
        ("pids.max", "9"),
        ("memory.high", "8M"),
        ("memory.max", "64M"),
        ("memory.oom.group", "1"),
        ("io.weight", "300"),
        ("io.bfq.weight", "250"),
    ];
    let changes = unit_changes(&saved, &limits(&bench, &wanted), &bench.node, false);
    let set = [
        ("CPUQuotaPerSecUSec", 417_000),
        ("CPUQuotaPeriodUSec", 100_000),
        ("MemoryHigh", 8 << 20),
        ("IOWeight", 300),
    ];
    assert_eq!(properties(&changes), set.map(|(name, number)| (name, Setting::Number(number))));
    let unkept: Vec<_> = changes
        .cannot_keep
        .iter()
        .map(|limit| (limit.name.as_str(), overridden(&saved, limit, &bench.node).is_some()))
        .collect();
    assert_eq!(
        unkept,
        [("memory.max", true), ("memory.oom.group", false), ("io.bfq.weight", false)]
    );
}

#[test]
fn the_bfq_weight_follows_the_units_in_each_systemds_way() {
    for (systemd, setting, written) in [
        (242, "IOWeight=300", None),
        (247, "", Some("100")),
        (247, "IOWeight=300", Some("300")),
        (247, "IOWeight=1001", None),
        (252, "IOWeight=300", Some("118")),
        (252, "IOWeight=10000", Some("1000")),
    ] {
        let bench = Bench::new(V2, systemd);
        let weight = |text| limits(&bench, &[("io.bfq.weight", text)]).remove(0);
        let expected = written.map_or(Rewrite::Nothing, |text| Rewrite::To(weight(text).value));
        let found = unit(&[("50-x.conf", setting)]).rewrite(&weight("250"), &bench.node);
        assert_eq!(found, expected, "{setting} under {systemd}");
    }
}

/// runc sets both: the first from 1.6, the second from 1.4.4 and 1.5.2.
#[test]
fn a_unit_keeps_a_file_that_its_own_switch_holds() {
    let bench = Bench::new(V2, 257);
    for (file, value, holds, does_not) in [
        ("memory.zswap.writeback", "0", "MemoryZSwapWriteback=no", "MemoryZSwapWriteback=yes"),
        ("memory.oom.group", "1", "OOMPolicy=kill", "OOMPolicy=stop"),
    ] {
        let limit = &limits(&bench, &[(file, value)])[0];
        let keeps = |setting| unit(&[("50-x.conf", setting)]).keeps(limit, &bench.node);
        assert_eq!([holds, does_not, ""].map(keeps), [true, false, false], "{file}");
    }
}

#[test]
fn the_managers_default_decides_zswap_writeback_unless_the_unit_does() {
    let bench = Bench::new(V2, 262);
    let disabled = &limits(&bench, &[("memory.zswap.writeback", "0")])[0];
    let defaults = Defaults { disables_zswap_writeback: true, ..Defaults::default() };
    let keeps = |setting| {
        unit(&[("50-x.conf", setting)])
            .with_defaults("a.scope", defaults)
            .keeps(disabled, &bench.node)
    };
    assert_eq!(["", "MemoryZSwapWriteback=yes"].map(keeps), [true, false]);
}

#[test]
fn above_a_sub_cgroup_the_unit_must_only_not_be_tighter() {
    let bench = Bench::new(V2, 257);
    let wanted = limits(
        &bench,
        &[("memory.max", "64M"), ("memory.swap.max", "8M"), ("memory.oom.group", "1")],
    );
    let changes =
        unit_changes(&unit(&[("50-x.conf", "MemorySwapMax=0")]), &wanted, &bench.node, true);
    assert_eq!(
        (properties(&changes), changes.cannot_keep),
        (vec![("MemorySwapMax", Setting::Number(u64::MAX))], vec![])
    );
}

#[test]
fn above_a_sub_cgroup_a_limit_that_the_files_do_not_show_is_replaced() {
    let bench = Bench::new(V2, 252);
    let wanted =
        limits(&bench, &[("pids.max", "5000"), ("memory.max", "1G"), ("memory.low", "8M")]);
    let saved = unit(&[("10-site.conf", "MemoryMax=5%\nMemoryLow=1%")]);
    assert_eq!(
        properties(&unit_changes(&saved, &wanted, &bench.node, true)),
        ["TasksMax", "MemoryMax"].map(|name| (name, Setting::Number(u64::MAX)))
    );
}

#[test]
fn a_key_that_cannot_work_is_refused_by_name() {
    let mut bench = Bench::new(V2, 257);
    bench.ancestry.lacking.insert("memory.zswap.max".into());
    assert_refused(
        bench.create(json!({"unified": {"memory.zswap.max": "0"}})),
        "verify",
        &["memory.zswap.max", "kernel"],
    );
    assert_refused(
        bench.create(json!({"unified": {"../memory.max": "0"}})),
        "verify",
        &["../memory.max"],
    );
    assert_refused(
        Bench::new(V1, 252).create(json!({"unified": {"memory.high": "1"}})),
        "verify",
        &["memory.high", "v1"],
    );
}

#[test]
fn a_device_is_at_risk_unless_the_unit_lists_it() {
    struct Terminals;
    impl DeviceNames for Terminals {
        fn node(&self, path: &str) -> Option<(bool, u32, u32)> {
            (path == "/dev/null").then_some((false, 1, 3))
        }

        fn majors(&self, _: bool, pattern: &str) -> Vec<u32> {
            Vec::from_iter((pattern == "pts").then_some(136))
        }
    }
    let usable = parse_list("c *:* m\nc 1:3 rwm\nc 136:* rwm\nb 8:0 rw\nc 195:0 rw\n");
    let list_of = "DevicePolicy=strict\nDeviceAllow=/dev/null\nDeviceAllow=char-pts rwm\nDeviceAllow=/dev/block/8:0 r";
    assert_eq!(
        list(&revoked(&usable, &allowed_by(&unit(&[("50-x.conf", list_of)]), &Terminals))),
        "b 8:0 rw, c 195:0 rw"
    );
    assert_eq!(revoked(&usable, &allowed_by(&Unit::default(), &Terminals)), []);
}

#[test]
fn a_memory_limit_under_one_page_is_refused() {
    for bench in [Bench::new(V1, 252), Bench::new(V2, 257)] {
        let create = |limit: i64| bench.create(json!({"memory": {"limit": limit}}));
        for limit in [1, 4095] {
            assert_refused(create(limit), "verify", &["less than one page", "4096"]);
        }
        for limit in [-1, 0, 32 << 10] {
            assert!(create(limit).is_ok(), "{limit}");
        }
    }
}
