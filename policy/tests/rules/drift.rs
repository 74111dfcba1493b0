//! What is found in a running cgroup, and what a repair then does.

use cgward_policy::CgroupVersion::{self, V1, V2};
use cgward_policy::bandwidth::Bandwidth;
use cgward_policy::drift::{Problem, compare};
use cgward_policy::limit;
use cgward_policy::node::Ancestry;
use cgward_policy::reconcile::{Action, Restrictions, reconcile};
use cgward_policy::rules::memory_shrink::MemoryInUse;
use cgward_policy::snapshot::{AfterReload, CgroupSnapshot};
use cgward_policy::unit::{Defaults, Setting};
use cgward_policy::wanted::{Wanted, recorded_resources};
use serde_json::{Value, json};

use crate::Bench;
use crate::durability::{limits, unit};

type Files<'a> = &'a [(&'a str, &'a str)];

struct Case {
    wanted: Wanted,
    snapshot: CgroupSnapshot,
}

impl Case {
    fn new(version: CgroupVersion, asked: Files, kernel: Files, unit_files: Files) -> Self {
        let bench = Bench::new(version, 252);
        let mut snapshot = CgroupSnapshot::of_files(bench.node, limits(&bench, kernel));
        snapshot.saved =
            Some(unit(unit_files).with_defaults(
                "a.scope",
                Defaults { tasks_max: Some(4000), ..Defaults::default() },
            ));
        snapshot.default_tasks_max = Some(4000);
        Self { wanted: Wanted { limits: limits(&bench, asked), ..Wanted::default() }, snapshot }
    }

    fn problems(&self) -> Vec<Option<Problem>> {
        compare(&self.wanted, &self.snapshot).into_iter().map(|row| row.problem).collect()
    }

    fn after_reload(&self) -> Vec<String> {
        let text = |after| match after {
            AfterReload::Holds(value) => value.to_string(),
            other => format!("{other:?}"),
        };
        let rows = compare(&self.wanted, &self.snapshot);
        rows.into_iter().map(|row| text(row.after_reload)).collect()
    }

    fn changes(&self, ignore: &[&str]) -> Vec<String> {
        let ignore: Vec<String> = ignore.iter().map(|id| id.to_string()).collect();
        let restrictions = Restrictions { ignore: &ignore, ..Restrictions::default() };
        let describe = |action| match action {
            Action::SetProperty { property: (name, Setting::Number(number)), .. } => {
                Some(format!("{name}={number}"))
            }
            Action::Write(limit) => Some(format!("{}={}", limit.name, limit.value)),
            Action::PostponeMemory(_) => Some("postpone".to_owned()),
            _ => None,
        };
        let actions = reconcile(&self.wanted, &self.snapshot, restrictions);
        actions.into_iter().filter_map(describe).collect()
    }
}

#[test]
fn a_change_is_predicted_for_a_file_that_shares_its_property_with_an_asked_one() {
    let idle = [("cpu.idle", "1")];
    let case = Case::new(V2, &idle, &[idle[0], ("cpu.weight", "1")], &[]);
    assert_eq!(case.after_reload(), ["0", "100"]);
    assert_eq!(case.problems(), [Problem::ReloadChanges, Problem::ReloadChanges].map(Some));
    assert_eq!(case.changes(&[]), ["CPUWeight=0"]);

    let weight = [("io.weight", "100")];
    let case = Case::new(V2, &weight, &[weight[0], ("io.bfq.weight", "7")], &[]);
    assert_eq!(case.problems(), [None, Some(Problem::Unasked)]);
}

#[test]
fn a_stock_containers_losses_are_predicted_unless_crun_or_the_shim_prevents_them() {
    let held = [("cpu.max", "123456 100000"), ("memory.swap.max", "0"), ("memory.oom.group", "1")];
    let mut case = Case::new(V2, &held, &held, &[("50-x.conf", "CPUQuota=124%")]);
    assert_eq!(case.after_reload(), ["124000 100000", "max", "0"]);
    let expected = [Problem::ReloadChanges, Problem::ReloadChanges, Problem::UnitCannotHold];
    assert_eq!(case.problems(), expected.map(Some));
    let rows = compare(&case.wanted, &case.snapshot);
    assert_eq!(rows.iter().map(|row| row.is_harmless).collect::<Vec<_>>(), [true, false, false]);
    assert_eq!(case.changes(&[]), ["MemorySwapMax=0", "cpu.max=124000 100000"]);

    case.wanted.written_back.push("memory.oom.group".into());
    assert_eq!((&*case.after_reload()[2], &case.problems()[2]), ("1", &None));
    case.snapshot.nested = true;
    assert_eq!(case.problems(), [None, None, None]);
}

#[test]
fn a_write_that_the_kernel_will_refuse_is_no_change() {
    let held = [("memory.limit_in_bytes", "64M"), ("memory.memsw.limit_in_bytes", "64M")];
    let case = Case::new(V1, &held, &held, &[("99-x.conf", "MemoryMax=2G")]);
    assert_eq!((&*case.after_reload()[0], &case.problems()[0]), ("67108864", &None));
}

#[test]
fn the_memory_limit_is_lowered_only_if_the_workload_fits() {
    let (asked, held) = ([("memory.max", "64M")], [("memory.max", "2G")]);
    let mut case = Case::new(V2, &asked, &held, &[("50-x.conf", "MemoryMax=64M")]);
    assert_eq!(case.problems(), [Some(Problem::Lost)]);
    let postponed = ["postpone", "MemoryMax=2147483648"];
    assert_eq!(case.changes(&[]), postponed, "the memory in use is unknown");
    let using =
        |bytes| Some(MemoryInUse { limit: 2 << 30, pinned: bytes, ..MemoryInUse::default() });
    case.snapshot.memory = using(65 << 20);
    assert_eq!(case.changes(&[]), postponed);
    case.snapshot.memory = using(63 << 20);
    assert_eq!(case.changes(&[]), ["memory.max=67108864"]);
}

#[test]
fn a_limit_that_nobody_asked_for_is_reported_and_never_acted_on() {
    let stray = [("pids.max", "3"), ("memory.high", "8M")];
    let defaults = [("pids.max", "4000"), ("memory.high", "max")];
    let in_unit = [("50-x.conf", "TasksMax=3\nMemoryHigh=8M")];
    for (kernel, files) in [(&stray, &[][..]), (&stray, &in_unit), (&defaults, &in_unit)] {
        let case = Case::new(V2, &[], kernel, files);
        assert_eq!(case.problems(), [Some(Problem::Unasked), Some(Problem::Unasked)]);
        assert_eq!(case.changes(&[]), [""; 0]);
    }
    assert_eq!(Case::new(V2, &[], &defaults, &[]).problems(), [None, None]);

    let mut annotated = Case::new(V2, &[], &stray, &in_unit);
    annotated.wanted.properties = vec!["TasksMax".into(), "MemoryHigh".into()];
    assert_eq!(annotated.problems(), [None, None]);
}

#[test]
fn an_ignored_finding_is_left_alone_while_another_is_repaired() {
    let asked = [("pids.max", "9"), ("memory.swap.max", "0")];
    let held = [("pids.max", "20"), ("memory.swap.max", "0")];
    let case = Case::new(V2, &asked, &held, &[("50-x.conf", "TasksMax=20")]);
    assert_eq!(case.changes(&[]), ["TasksMax=9", "MemorySwapMax=0", "pids.max=9"]);
    assert_eq!(case.changes(&["limit-lost"]), ["MemorySwapMax=0"]);
    assert_eq!(case.changes(&["reload-changes"]), ["pids.max=9"]);
}

#[test]
fn a_quota_that_was_rounded_down_is_raised_and_its_unit_rounded_up() {
    let (asked, held) = ([("cpu.cfs_quota_us", "1500")], [("cpu.cfs_quota_us", "1000")]);
    let mut case = Case::new(V1, &asked, &held, &[("50-x.conf", "CPUQuota=1%")]);
    case.snapshot.ceiling = Some(Bandwidth::new(1500, 100_000));
    let unit = ["CPUQuotaPerSecUSec=20000", "CPUQuotaPeriodUSec=100000"];
    assert_eq!(case.changes(&[]), [unit[0], unit[1], "cpu.cfs_quota_us=1500 100000"]);

    // Where the pod allows no more, the container has lost nothing.
    case.snapshot.ceiling = Some(Bandwidth::new(1000, 100_000));
    assert_eq!(case.problems(), [None]);
}

/// What is wanted of a stock container with this spec, and this in runc's state.
fn wanted(spec: &Value, runc: Option<Value>) -> Wanted {
    let node = Bench::new(V2, 252).node;
    let declared: cgward_policy::spec::Resources = serde_json::from_value(spec.clone()).unwrap();
    let runc = runc.map(|state| serde_json::from_value(json!({"config": {"cgroups": state}})));
    let recorded = recorded_resources(&declared, runc.transpose().unwrap().as_ref()).unwrap();
    let limits = |resources| limit::limits(resources, &node, &Ancestry::default());
    Wanted::of_container(limits(&declared.typed().unwrap()), limits(&recorded), None)
}

#[test]
fn a_lower_quota_in_runcs_state_is_a_resize_unless_the_shim_planned_it() {
    let node = Bench::new(V1, 252).node;
    let quota = |quota: i64| {
        let resources = json!({"cpu": {"quota": quota, "period": 100_000}});
        limit::limits(&serde_json::from_value(resources).unwrap(), &node, &Ancestry::default())
    };
    for (planned, wanted) in [("12000", 12_500), ("12500", 12_000)] {
        let planned = [("cpu.cfs_quota_us", planned), ("cpu.cfs_period_us", "100000")];
        let planned = planned.map(|(file, text)| (file.to_owned(), text.to_owned())).into();
        let found = Wanted::of_container(quota(12_500), quota(12_000), Some(&planned));
        assert_eq!(found.limits, quota(wanted));
    }
}

#[test]
fn a_resize_that_only_the_runtime_knows_of_is_what_is_wanted() {
    let spec = json!({"memory": {"limit": 1 << 26}, "pids": {"limit": 9}, "cpu": {"burst": 5}});
    let resized = wanted(&spec, Some(json!({"memory": 1 << 27, "pids_limit": 0})));
    let values: Vec<_> = resized.limits.iter().map(|limit| limit.value.to_string()).collect();
    assert_eq!(values, ["5", "134217728", "9"]);
    assert_eq!(resized.unconfirmed, ["pids.max"], "runc has forgotten it");
    assert_eq!(wanted(&spec, None).unconfirmed, ["cpu.max.burst", "memory.max", "pids.max"]);
}

#[test]
fn without_a_record_only_an_unchanged_unit_rules_out_a_resize() {
    for (files, problem, changes) in [
        (Some("MemoryMax=8K"), Problem::Lost, &["memory.max=8192"][..]),
        (Some("MemoryMax=4K"), Problem::LostOrResized, &[]),
        (None, Problem::LostOrResized, &[]),
    ] {
        let mut case = Case::new(V2, &[], &[("memory.max", "4K")], &[]);
        case.snapshot.saved = files.map(|text| unit(&[("50-x.conf", text)]));
        case.wanted = wanted(&json!({"memory": {"limit": 8192}}), None);
        assert_eq!(case.problems(), [Some(problem)]);
        assert_eq!(case.changes(&[]), changes);
    }
}
