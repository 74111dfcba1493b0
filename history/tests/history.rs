use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, SystemTime};

use cgward_history::{Added, History, MAX_AGE, MAX_BYTES, PodHistory, Writer};
use cgward_policy::causes::Cause;
use cgward_policy::finding::{Finding, Status, Subject};
use tempfile::TempDir;

const MINUTE: Duration = Duration::from_secs(60);
const VERSION_1: &str = r#"{"version":1,"pod":{"uid":"u","subject":{"namespace":"shop","pod":"web"},"told":{"boot":"b","kills_of_runs":3,"kills_counted":4,"runs":{"0123456789ab":{"kills":1,"is_killed":true,"has_ended":true}},"is_evicted":false}}}
{"version":1,"incident":{"noted":"2027-01-02T03:04:06Z","cause":{"id":"oom-killed","status":"fail","message":"m","subject":{"namespace":"shop","pod":"web","container":"app"},"level":"container","container_id":"0123456789ab","resource":null,"value":"25165824","field":"resources.limits.memory","time":"2027-01-02T03:04:05Z","first_time":"2027-01-02T03:00:00Z","count":4,"exit_code":null,"lost_percent":null}}}
"#;

/// Shortly after the incident of [`VERSION_1`].
fn start() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_860_000)
}

fn subject(pod: &str) -> Subject {
    Subject { namespace: Some("shop".into()), pod: Some(pod.into()), ..Subject::default() }
}

fn cause(id: &str, message: &str) -> Cause {
    Finding::new(id, Status::Fail, message).into()
}

fn killed(pod: &str, message: &str, at: SystemTime) -> PodHistory {
    let mut history = PodHistory::new(pod, &subject(pod));
    history.add(cause("oom-killed", message).occurred(1, Some(at)), at);
    history
}

fn open() -> (TempDir, History, Writer) {
    let top = tempfile::tempdir().unwrap();
    let history = History::at(top.path().join("cgward/history"));
    let writer = Writer::open(&history).unwrap();
    (top, history, writer)
}

#[test]
fn version_1_opens_whole_and_is_written_the_same() {
    let (_top, history, mut writer) = open();
    let pod = PodHistory::parse(VERSION_1.as_bytes());
    assert_eq!(
        (pod.incidents[0].cause.count, pod.told.kills_counted, pod.unreadable),
        (Some(4), 4, 0)
    );
    writer.save(&pod).unwrap();
    assert_eq!(
        fs::read_to_string(history.directory().join("shop_web_u.jsonl")).unwrap(),
        VERSION_1
    );
}

#[test]
fn a_torn_line_costs_only_itself_and_a_later_versions_line_is_kept() {
    let (_top, history, mut writer) = open();
    let (path, later) = (history.directory().join("shop_web_u.jsonl"), r#"{"version":2,"new":1}"#);
    fs::write(&path, format!("{}{later}\n{}", &VERSION_1[20..], &VERSION_1[..50])).unwrap();
    let pod = history.read("shop_web_u.jsonl", start()).unwrap().unwrap();
    assert_eq!((pod.incidents.len(), pod.unreadable, &pod.subject), (1, 3, &subject("web")));
    writer.save(&pod).unwrap();
    assert!(fs::read_to_string(path).unwrap().ends_with(&format!("{later}\n")));
}

#[test]
fn it_is_roots_alone_has_one_writer_and_no_name_leaves_it() {
    let (_top, history, mut writer) = open();
    assert!(
        Writer::open(&history).is_err_and(|it| it.to_string().ends_with("another agent keeps it"))
    );
    let name = format!("../a_b/{}", "é".repeat(300));
    writer.save(&killed(&name, "m", start())).unwrap();
    let [file] = &history.files(&name).unwrap()[..] else { panic!() };
    assert_eq!(history.read(file, start()).unwrap().unwrap().subject, subject(&name));
    let mode = |name: &str| {
        fs::metadata(history.directory().join(name)).unwrap().permissions().mode() & 0o777
    };
    assert_eq!([mode(""), mode(file)], [0o700, 0o600]);
}

#[test]
fn a_crash_loop_keeps_its_count_in_a_few_lines_and_the_pods_other_incidents() {
    let mut pod = PodHistory::new("u", &subject("web"));
    pod.add(cause("evicted", "m").occurred(1, None), start());
    for number in 0..1000 {
        let now = start() + number * MINUTE + number / 10 * 30 * MINUTE;
        assert_eq!(pod.add(cause("oom-killed", "m").occurred(1, Some(now)), now), Added::New(1));
    }
    let kills: u64 = pod.incidents[1..].iter().filter_map(|it| it.cause.count).sum();
    assert_eq!(
        (pod.incidents.len(), pod.incidents[0].cause.finding.id.as_str(), kills),
        (32, "evicted", 1000)
    );
}

#[test]
fn more_detail_on_one_containers_kill_leaves_anothers_alone() {
    let mut pod = PodHistory::new("u", &subject("web"));
    for (name, message, count) in [("a", "first", 1), ("b", "other", 1), ("a", "detail", 0)] {
        let subject = Subject { container: Some(name.into()), ..subject("web") };
        pod.add(cause("oom-killed", message).of(None, &subject).occurred(count, None), start());
    }
    let kept = pod.incidents.iter().map(|it| (it.cause.finding.message.as_str(), it.cause.count));
    assert_eq!(Vec::from_iter(kept), [("other", Some(1)), ("detail", Some(1))]);
}

#[test]
fn what_goes_on_is_one_episode_until_it_pauses() {
    let mut pod = PodHistory::new("u", &subject("web"));
    let added = [0, 1, 6, 60]
        .map(|minutes| pod.add(cause("cpu-throttled", "m"), start() + minutes * MINUTE));
    assert_eq!(added, [Added::New(1), Added::Continued, Added::Continued, Added::New(1)]);
}

#[test]
fn a_workload_that_makes_pod_after_pod_pushes_out_only_its_own() {
    let (_top, history, mut writer) = open();
    writer.save(&killed("quiet", "m", start())).unwrap();
    for number in 1..=200 {
        writer
            .save(&killed(
                &format!("loop-{number}"),
                &"m".repeat(100_000),
                start() + number * MINUTE,
            ))
            .unwrap();
        let files = fs::read_dir(history.directory()).unwrap();
        assert!(
            files.map(|it| it.unwrap().metadata().unwrap().blocks() * 512).sum::<u64>() < MAX_BYTES
        );
    }
    let has = |pod: &str| history.directory().join(History::file_name(pod, &subject(pod))).exists();
    assert_eq!(["quiet", "loop-1", "loop-199", "loop-200"].map(has), [true, false, true, true]);
}

#[test]
fn nothing_is_kept_for_more_than_seven_days() {
    let (_top, history, mut writer) = open();
    let now = start() + MAX_AGE + MINUTE;
    let mut mixed = killed("mixed", "old", start());
    mixed.add(cause("exited", "new").occurred(1, Some(now)), now);
    for pod in [killed("gone", "old", start()), killed("present", "old", start()), mixed] {
        writer.save(&pod).unwrap();
    }
    writer.tidy(now, &BTreeSet::from_iter(history.files("present").unwrap())).unwrap();
    let read = |name: &String| fs::read_to_string(history.directory().join(name)).unwrap();
    let texts: Vec<String> = history.files("").unwrap().iter().map(read).collect();
    assert!(
        texts.len() == 2
            && texts.concat().contains(r#""new""#)
            && !texts.concat().contains(r#""old""#),
        "{texts:?}"
    );
}

#[test]
fn its_reach_begins_anew_after_a_gap() {
    let (_top, history, mut writer) = open();
    for (minutes, since) in [(0, 0), (60, 0), (600, 600)] {
        writer.tidy(start() + minutes * MINUTE, &BTreeSet::new()).unwrap();
        assert_eq!(history.reach().unwrap().since.0, start() + since * MINUTE);
    }
}
