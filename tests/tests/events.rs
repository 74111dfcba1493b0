//! `cgward events`, on a copy of a node's record. The lines are of format 1, as shims store it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use cgward_tests::{cgward, cgward_with_memory};
use serde_json::Value;

const OLDER: &str = r#"
{"version":1,"time":1700000000000,"container_id":"aaa1","id":"driver","status":"warn","message":"mended","subject":{"namespace":"shop","pod":"web","container":"app"},"action":"repaired"}"#;
const NEWER: &str = r#"
{"version":1,"time":1700000060000,"container_id":"bb
{"version":1,"time":1700000120000,"container_id":"ccccccc3","id":"memory-shrink","status":"fail","message":"too low","remedy":"ask for more","subject":{"namespace":"shop","pod":"db\nforged","container":"app"},"action":"refused"}"#;

fn events(files: &[(&str, &str)], arguments: &[&str]) -> Output {
    let record = tempfile::tempdir().unwrap();
    for (name, lines) in files {
        std::fs::write(record.path().join(name), lines).unwrap();
    }
    let mut command = cgward_with_memory(100);
    command.args(["events", "--record"]).arg(record.path()).args(arguments).output().unwrap()
}

const BOTH: &[(&str, &str)] = &[("events.1.jsonl", OLDER), ("events.jsonl", NEWER)];

#[test]
fn the_oldest_comes_first_and_a_cut_line_hides_no_other() {
    let output = events(BOTH, &[]);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "2023-11-14T22:13:20Z repaired     driver: shop/web/app: mended\n\
         2023-11-14T22:15:20Z refused      memory-shrink: shop/db\\nforged/app: too low\n    \
         remedy: ask for more\n"
    );
    assert!(String::from_utf8_lossy(&output.stderr).contains("cut short"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_filter_keeps_one_pod_or_container() {
    for (filter, id, code) in
        [(["--pod", "web"], "aaa1", 0), (["--container", "cccccc"], "ccccccc3", 1)]
    {
        let output = events(BOTH, &[&filter[..], &["--output", "json"]].concat());
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let findings = report["findings"].as_array().unwrap();
        assert_eq!(findings.iter().map(|event| &event["container_id"]).collect::<Vec<_>>(), [id]);
        assert_eq!(output.status.code(), Some(code));
    }
}

#[test]
fn a_node_with_no_record_has_no_events() {
    let output = events(&[], &[]);
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"No events.\n"[..]));
}

#[test]
fn every_action_and_field_of_a_released_shim_opens_whole() {
    let lines = [
        ("repaired", "warn"),
        ("refused", "fail"),
        ("would-repair", "warn"),
        ("would-refuse", "warn"),
        ("reported", "warn"),
        ("unknown", "unknown"),
    ]
    .map(|(action, status)| {
        format!(
            r#"{{"version":1,"time":1700000000123,"container_id":"c","id":"durability","status":"{status}","message":"m","remedy":"r","files":["/a.conf"],"subject":{{"namespace":"n","pod":"p","container":"app","handler":"h"}},"action":"{action}"}}"#
        )
    });
    let output =
        events(&[("events.jsonl", &format!("\n{}", lines.join("\n")))], &["--output=json"]);
    assert!(output.stderr.is_empty(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let expected = lines.map(|line| {
        let mut event: Value = serde_json::from_str(&line).unwrap();
        event.as_object_mut().unwrap().remove("version");
        event["time"] = "2023-11-14T22:13:20Z".into();
        event
    });
    assert_eq!(report["findings"].as_array().unwrap(), &expected);
}

#[test]
fn a_huge_line_is_left_out_without_being_parsed() {
    let huge = format!(r#"{{"version":1,"new":[{}0]}}"#, "[0],".repeat(3_500_000));
    let output = events(&[("events.jsonl", &(huge + OLDER))], &[]);
    assert!(String::from_utf8_lossy(&output.stdout).ends_with("mended\n"), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("too long"), "{output:?}");
}

#[test]
fn what_is_not_a_record_is_never_taken_for_an_empty_one() {
    let root = tempfile::tempdir().unwrap();
    let prepare = "mkdir fifo device link; mkfifo fifo/events.jsonl; \
                   ln -s /dev/null device/events.jsonl; ln -s absent link/events.1.jsonl";
    assert!(
        Command::new("sh").args(["-ec", prepare]).current_dir(&root).status().unwrap().success()
    );
    for (record, code, words) in [
        ("absent", 64, "--record absent: no such directory"),
        ("fifo/events.jsonl", 64, "not a directory"),
        ("fifo", 2, "fifo/events.jsonl: it is not a regular file"),
        ("device", 2, "not a regular file"),
        ("link", 2, "cannot read link/events.1.jsonl"),
    ] {
        let output =
            cgward().args(["events", "--record", record]).current_dir(&root).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && errors.contains(words), "{output:?}");
    }
}

const ROUTINE: &str = r#"
{"version":1,"time":1700000001000,"container_id":"d1","id":"durability","status":"warn","message":"kept","action":"would-repair"}
{"version":1,"time":1700000002000,"container_id":"d2","id":"durability","status":"warn","message":"kept","action":"repaired"}
{"version":1,"time":1700000003000,"container_id":"d2","id":"written-back","status":"warn","message":"reset","action":"repaired"}"#;

#[test]
fn routine_events_are_counted_and_filters_combine() {
    let record = [("events.1.jsonl", &*format!("{OLDER}{ROUTINE}")), ("events.jsonl", NEWER)];
    let shown = |arguments: &str| {
        let output = events(&record, &arguments.split_whitespace().collect::<Vec<_>>());
        let text = String::from_utf8(output.stdout).unwrap();
        let ids = text.lines().filter(|line| !line.starts_with(' ')).map(|line| {
            match line.strip_prefix("The limits of ") {
                Some(count) => &count[..1],
                None => line.split_whitespace().nth(2).unwrap_or("none").trim_end_matches(':'),
            }
        });
        ids.collect::<Vec<_>>().join(" ")
    };
    for (arguments, expected) in [
        ("", "driver written-back memory-shrink 1 1"),
        ("--all", "driver durability durability written-back memory-shrink"),
        ("--rule durability,driver", "driver durability durability"),
        ("--action refused", "memory-shrink"),
        ("--since 2023-11-14T23:13:22+01:00 --action repaired", "written-back 1"),
        ("--since 1d", "none"),
        ("--container shop/web/app", "driver"),
        ("--container cc", "none"),
        ("--pod other/web", "none"),
    ] {
        assert_eq!(shown(arguments), expected, "{arguments}");
    }
    for (wrong, remedy) in [
        ("--since=10", "such as 10m"),
        ("--rule=oom", "oom-killed"),
        ("--action=fixed", "repaired"),
    ] {
        let output = events(&record, &[wrong]);
        assert!(
            output.status.code() == Some(64)
                && String::from_utf8_lossy(&output.stderr).contains(remedy),
            "{output:?}"
        );
    }
}

#[test]
fn following_shows_each_event_once_across_a_rotation_and_ends_with_its_reader() {
    let record = tempfile::tempdir().unwrap();
    let (current, previous) =
        (record.path().join("events.jsonl"), record.path().join("events.1.jsonl"));
    std::fs::write(&current, OLDER).unwrap();
    let mut command = cgward();
    command.args(["events", "--follow", "--record"]).arg(record.path());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().ends_with("mended"));
    std::fs::rename(&current, previous).unwrap();
    std::fs::write(&current, ROUTINE).unwrap();
    assert!(lines.next().unwrap().ends_with("written-back: reset"));
    drop(lines);
    assert_eq!(child.wait().unwrap().code(), Some(0));
}
