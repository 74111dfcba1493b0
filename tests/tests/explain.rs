//! `cgward explain`, for nodes described on the command line.

use std::path::Path;
use std::process::Output;

use cgward_tests::{cgward, cgward_with_memory};
use serde_json::{Value, json};

const IN_A_SLICE: &str = "kubepods-pod1.slice:cri-containerd:abc";

fn spec(path: &str, quota: i64, period: i64) -> Value {
    let resources =
        json!({"cpu": {"quota": quota, "period": period}, "memory": {"limit": 1 << 26}});
    json!({
        "ociVersion": "1.1.0",
        "process": {"args": ["app", "--token=hunter2"], "env": ["PASSWORD=hunter2"]},
        "linux": {"cgroupsPath": path, "resources": resources},
    })
}

/// Runs in a bundle that holds `config.json` and `rules.toml`.
fn explain(config: impl AsRef<[u8]>, rules: &str, arguments: &str) -> Output {
    let bundle = tempfile::tempdir().unwrap();
    std::fs::write(bundle.path().join("config.json"), config).unwrap();
    std::fs::write(bundle.path().join("rules.toml"), rules).unwrap();
    run_in(bundle.path(), &format!("{arguments} --config rules.toml"))
}

fn run_in(directory: &Path, arguments: &str) -> Output {
    cgward().current_dir(directory).arg("explain").args(arguments.split(' ')).output().unwrap()
}

fn plan(spec: &Value, rules: &str, node: &str) -> (i32, Value) {
    let output = explain(spec.to_string(), rules, &format!("config.json {node} --output json"));
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

fn actions(plan: &Value) -> Vec<String> {
    let brief = |note: &Value| format!("{} {}", note["id"], note["action"]).replace('"', "");
    plan["findings"].as_array().unwrap().iter().map(brief).collect()
}

#[test]
fn an_ordinary_container_needs_nothing() {
    let (code, plan) = plan(&spec(IN_A_SLICE, 2500, 5000), "", "--cgroup v2");
    assert_eq!((code, &plan["schema"], &plan["driver"]), (0, &json!(1), &json!("systemd")));
    assert_eq!(plan["cgroup"], "/kubepods.slice/kubepods-pod1.slice/cri-containerd-abc.scope");
    assert_eq!(plan["cgroup_files"], json!({"cpu.max": "2500 5000", "memory.max": "67108864"}));
    assert_eq!(plan["findings"], json!([]));
}

#[test]
fn systemd_219_gets_the_same_share_over_100_ms() {
    let (code, plan) = plan(&spec(IN_A_SLICE, 1000, 5000), "", "--systemd 219");
    assert_eq!(code, 0);
    assert_eq!(plan["cgroup_files"]["cpu.cfs_quota_us"], "20000");
    assert_eq!(plan["cgroup_files"]["cpu.cfs_period_us"], "100000");
    assert_eq!(actions(&plan), ["cpu-bandwidth repaired"]);
}

#[test]
fn without_systemd_a_slice_becomes_a_directory() {
    let (code, plan) = plan(&spec(IN_A_SLICE, 2500, 5000), "", "--systemd none");
    assert_eq!((code, &plan["driver"], &plan["unit"]), (0, &json!("cgroupfs"), &Value::Null));
    assert_eq!(actions(&plan), ["driver repaired"]);
}

#[test]
fn each_action_decides_a_driver_mismatch() {
    for (rules, code, driver, expected) in [
        ("", 0, "systemd", &["driver repaired"][..]),
        ("[rules]\ndriver = 'refuse'", 1, "cgroupfs", &["driver refused"]),
        ("mode = 'audit'", 0, "cgroupfs", &["driver would-repair"]),
        ("mode = 'audit'\nrules.driver = 'refuse'", 0, "cgroupfs", &["driver would-refuse"]),
        ("\u{feff}# Windows\r\n[rules]\r\n\"driver\" = \"off\"\r\n", 0, "cgroupfs", &[]),
    ] {
        let found =
            plan(&spec(IN_A_SLICE, 2500, 5000), rules, "--cgroup v2 --systemd-cgroup false");
        assert_eq!((found.0, &found.1["driver"]), (code, &json!(driver)), "{rules}");
        assert_eq!(actions(&found.1), expected, "{rules}");
    }
}

#[test]
fn a_refusal_is_the_line_that_the_shim_gives() {
    let output = explain(spec("/pods/a", 10, 1_000_000).to_string(), "", ". --cgroup v1");
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    let line = text.lines().find(|line| line.starts_with("cgward: cpu-bandwidth: ")).unwrap();
    assert!(line.contains("10/1000000") && line.matches("; ").count() >= 2, "{line}");
}

#[test]
fn a_spec_reads_the_same_however_it_was_saved() {
    let clean = serde_json::to_string_pretty(&spec(IN_A_SLICE, 500, 5000)).unwrap();
    let outputs =
        [clean.clone(), format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"))].map(|text| {
            String::from_utf8(explain(text, "", "config.json --cgroup v2").stdout).unwrap()
        });
    assert!(outputs[0].contains("1000 10000") && !outputs[0].contains("hunter2"), "{}", outputs[0]);
    assert_eq!(outputs[0], outputs[1]);
}

#[test]
fn bad_input_is_misuse_and_is_named() {
    let good = spec(IN_A_SLICE, 2500, 5000).to_string();
    let huge = good.clone() + &" ".repeat(64 << 20);
    for (config, rules, words) in [
        ("", "", "config.json: not a runtime spec"),
        (r#"{"kind": "Pod"}"#, "", "config.json: not a runtime spec"),
        (r#"{"linux": {"resources": {"cpu": {"quota": "1"}}}}"#, "", "resources: cpu.quota: "),
        (r#"{"linux": {"resources": {"cpu": {}, "pids": 7}}}"#, "", "resources: pids: "),
        (&huge, "", "larger than the limit"),
        (&good, "mood = 'audit'", "mood"),
        (&good, "[rules]\ndriver = 'mend'", "mend"),
    ] {
        let output = explain(config, rules, "config.json --cgroup v2");
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(64) && error.contains(words), "{words}: {output:?}");
    }
    let output = run_in(Path::new("/"), "absent/config.json --systemd new");
    assert_eq!(output.status.code(), Some(64));
}

#[test]
fn many_small_objects_need_little_memory_wherever_they_are() {
    // As a parsed tree, these take over 120 MiB.
    let objects = format!("[{}{{}}]", r#"{"a":1},"#.repeat(200_000));
    let small = r#"{"linux":{"resources":{"pids":{"limit":7}}}}"#.to_owned();
    for (config, options) in [
        (small.replace(r#""pids""#, &format!(r#""new":{objects},"pids""#)), "{}".to_owned()),
        (small.replace(r#""limit""#, &format!(r#""new":{objects},"limit""#)), "{}".to_owned()),
        (small.clone(), format!(r#"{{"new":{objects}}}"#)),
    ] {
        let bundle = tempfile::tempdir().unwrap();
        std::fs::write(bundle.path().join("config.json"), config).unwrap();
        std::fs::write(bundle.path().join("options.json"), options).unwrap();
        let mut command = cgward_with_memory(64);
        command.args(["explain", "--cgroup=v2", "--output=json"]).arg(bundle.path());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(plan["cgroup_files"], json!({"pids.max": "7"}));
    }
}

/// A `cgward.json` with every field that release 0.1.0 writes.
const STATE_OF_0_1_0: &str = r#"{"version":1,"state":{"driver":"systemd","handler_driver":"cgroupfs","spec":{"cgroups_path":"kubepods-pod1.slice:cri-containerd:abc","resources":{"blockIO":{"weight":300},"cpu":{"cpus":"0-1","period":100000,"quota":41700,"shares":427},"hugepageLimits":[{"limit":0,"pageSize":"2MB"}],"memory":{"limit":67108864,"swap":67108864},"new":[null],"pids":{"limit":9},"unified":{"memory.oom.group":"1"}},"annotated_properties":["TimeoutStopUSec"],"subject":{"namespace":"shop","pod":"web","container":"app"}},"cgroup_files":{"cpu.max":"41700 100000","memory.oom.group":"1"},"written_back":["memory.oom.group"]}}"#;

#[test]
fn the_bundle_state_of_a_released_shim_gives_the_same_plan_as_its_spec() {
    let bundle = tempfile::tempdir().unwrap();
    std::fs::write(bundle.path().join("cgward.json"), STATE_OF_0_1_0).unwrap();
    let output = run_in(bundle.path(), ". --cgroup v2 --output json");
    let from_state: Value = serde_json::from_slice(&output.stdout).unwrap();

    let stored: Value = serde_json::from_str(STATE_OF_0_1_0).unwrap();
    let resources = &stored["state"]["spec"]["resources"];
    let spec = json!({"linux": {"cgroupsPath": IN_A_SLICE, "resources": resources}});
    assert_eq!(from_state, plan(&spec, "", "--cgroup v2 --systemd-cgroup false").1);
    assert_eq!(from_state["cgroup_files"]["cpu.max"], "41700 100000");
}
