use cgward_policy::CgroupVersion::{self, V1, V2};
use cgward_policy::cpu_list::CpuList;
use cgward_policy::limit::Limit;
use cgward_policy::spec::Resources;
use cgward_policy::table;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{Bench, assert_refused, cpu, seeded};

fn accepts(version: CgroupVersion, resources: Value, found: &str) -> bool {
    let bench = Bench::new(version, 257).cgroupfs();
    let limit = bench.create(resources).unwrap().plan.limits.remove(0);
    limit.is_met_exactly_by(&Limit::parse(&limit.name, found, &bench.node).unwrap().value)
}

#[test]
fn the_kernels_own_rendering_of_a_value_is_no_alarm() {
    for (shares, linear, curved) in [
        (2, "1", "1"),
        (102, "4", "17"),
        (1024, "39", "100"),
        (2048, "79", "174"),
        (262_144, "10000", "10000"),
    ] {
        let accepted = [linear, curved, "555"]
            .map(|weight| accepts(V2, json!({"cpu": {"shares": shares}}), weight));
        assert_eq!(accepted, [true, true, false], "{shares}");
    }
    assert!(accepts(V2, json!({"memory": {"limit": 50_000_001}}), "49999872"));
    assert!(accepts(V1, json!({"memory": {"limit": -1}}), "9223372036854771712"));
    assert!(accepts(V2, json!({"unified": {"memory.high": " 64M\n"}}), "67108864"));
    assert!(accepts(
        V2,
        json!({"hugepageLimits": [{"pageSize": "2MB", "limit": 5_000_000}]}),
        "4194304"
    ));
    assert!(accepts(V2, json!({"cpu": {"cpus": "3,1,2,7"}}), "1-3,7"));
    assert!(accepts(
        V2,
        json!({"unified": {"io.max": "8:0 wbps=max rbps=5"}}),
        "8:0 rbps=5 wbps=max riops=max wiops=9"
    ));
    assert!(accepts(V2, cpu(1000, 5000), "1148 5742"), "a period that the kernel stretched");
    assert!(
        !accepts(V2, cpu(1000, 5000), "1001 5000") && !accepts(V2, cpu(1000, 5000), "max 5000")
    );
}

#[test]
fn a_cpu_share_may_be_rounded_up_but_never_down() {
    let limit = |quota| Limit::parse("cpu.max", quota, &Bench::new(V2, 257).node).unwrap();
    let accepted =
        ["1499", "1500", "2000", "2501"].map(|found| limit("1500").is_met_by(&limit(found).value));
    assert_eq!(accepted, [false, true, true, false]);
}

#[test]
fn a_value_that_cannot_be_read_is_refused_or_noted() {
    let bench = Bench::new(V2, 257);
    for list in ["banana", "0-4294967295", "3-1"] {
        assert_refused(bench.create(json!({"cpu": {"cpus": list}})), "verify", &["cpu.cpus", list]);
        assert_refused(bench.create(json!({"cpu": {"mems": list}})), "verify", &["cpu.mems", list]);
        let unified = json!({"unified": {"cpuset.cpus": list}});
        assert_refused(bench.create(unified), "verify", &["cpuset.cpus", list]);
    }
    // The kernel takes the first three, so a refusal would be a false one.
    for unchecked in [
        json!({"cpu": {"cpus": "0-7:1/2"}}),
        json!({"cpu": {"cpus": "0-N"}}),
        json!({"unified": {"memory.max": "0x100000"}}),
        json!({"hugepageLimits": [{"pageSize": "banana", "limit": 1}]}),
    ] {
        assert_eq!(bench.create(unchecked).unwrap().notes, ["verify unknown"]);
    }
    assert_eq!(bench.create(json!({"cpu": {"cpus": "", "mems": "0\n"}})).unwrap().notes, [""; 0]);
}

#[test]
fn an_update_keeps_what_it_does_not_name() {
    let bench = Bench::new(V2, 257);
    let created =
        bench.create(json!({"pids": {"limit": 9}, "unified": {"memory.max": "8M"}})).unwrap();
    let files = bench.update(&created, json!({"memory": {"limit": 1 << 30}})).unwrap().files();
    assert_eq!(json!(files), json!({"pids.max": "9", "memory.max": "1073741824"}));

    let resources = |value: Value| Resources::parse(value.to_string().as_bytes()).unwrap();
    let earlier = resources(json!({"cpu": {"quota": 2000, "period": 5000, "shares": 9}}));
    let update = resources(json!({"cpu": {"quota": 3000, "shares": 0}})).completed_from(&earlier);
    assert_eq!(
        json!(update.over(&earlier)),
        json!({"cpu": {"quota": 3000, "period": 5000, "shares": 9}})
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_cpu_list_reads_back_as_written(mask in prop::collection::vec(any::<u8>(), 0..20)) {
        let list = CpuList::from_mask(mask);
        prop_assert_eq!(CpuList::parse(&list.to_string()), Some(list));
    }

    #[test]
    fn whatever_is_read_is_written_back_the_same(text in r"([0-9]{1,20}|max|-1|8:0|rbps=|default|[ ,\-\nMé]){0,6}") {
        let node = Bench::new(V2, 257).node;
        for limit in table::files(V2).filter_map(|(file, _)| Limit::parse(file.name, &text, &node)) {
            let written: Vec<String> = limit.writes(None).into_iter().map(|(_, line)| line).collect();
            // A weight file has no word for "no default".
            if !limit.value.to_string().contains("default max") {
                prop_assert_eq!(Limit::parse(&limit.name, &written.join("\n"), &node), Some(limit));
            }
        }
    }
}
