//! `deploy/kubectl-cgward`, against a script in place of kubectl. The lab tries it on a cluster.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

/// One agent runs on each of the nodes one and two, and every pod but `pending` and `gone` is on the
/// second. With `ANSWERS`, there is a third, and each agent runs the part of that which follows its number.
const KUBECTL: &str = r#"#!/bin/sh
    [ -z "${SHOW_CALLS:-}" ] || printf '\ncall %s\n' "$*" >>"$SHOW_CALLS"
    case $* in
    *'get pod '*pending) printf 'shop/' ;;
    *'get pod '*gone) exit 1 ;;
    *status.reason*) printf '%s' "${STATUS:-: }" ;;
    *'get events'*) printf '%s' "${EVENTS:-}" ;;
    *'config view'*) printf context ;;
    *'get pod '*) printf 'shop/two' ;;
    *nodeName=one*) echo one kube-system agent-1 ;;
    *nodeName=two*) echo two kube-system agent-2 ;;
    *nodeName=*) ;;
    *'get pods'*) printf '%s kube-system agent-%s\n' one 1 two 2 ${ANSWERS:+three 3} ;;
    *) [ -z "${ANSWERS:-}" ] || eval "case \$4 in $ANSWERS esac"; printf '[%s]' "$@"; exit 1 ;;
    esac
"#;

/// Written once, before any test starts a process that could hold the file open.
static SEARCH_PATH: LazyLock<String> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kubectl-plugin");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("kubectl"), KUBECTL).unwrap();
    fs::set_permissions(directory.join("kubectl"), fs::Permissions::from_mode(0o755)).unwrap();
    format!("{}:/usr/bin:/bin", directory.display())
});

fn plugin(arguments: &[&str]) -> (i32, String) {
    run(&[], arguments)
}

/// The arguments of each call of kubectl.
fn calls(line: &str) -> Vec<String> {
    let log = tempfile::NamedTempFile::new().unwrap();
    let (code, text) =
        run(&[("SHOW_CALLS", log.path().to_str().unwrap())], &line.split(' ').collect::<Vec<_>>());
    assert_eq!(code, 1, "{line}: {text}");
    let log = fs::read_to_string(log).unwrap();
    log.lines().filter_map(|line| line.strip_prefix("call ")).map(str::to_owned).collect()
}

fn run(variables: &[(&str, &str)], arguments: &[&str]) -> (i32, String) {
    let mut shell = Command::new("/bin/sh");
    shell.env("PATH", &*SEARCH_PATH).envs(variables.iter().copied());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/kubectl-cgward");
    let output = shell.arg(script).args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn the_command_runs_on_the_right_node_and_its_exit_code_comes_back() {
    for (arguments, agent, command) in [
        (&["why", "web", "-o", "json"][..], 2, "[why][--output=json][--][shop/web]"),
        (&["why", "shop/web/a b;'$c"], 2, "[why][--][shop/web/a b;'$c]"),
        (&["why", "--node=one", "--since", "2h"], 1, "[why][--since=2h]"),
        (&["doctor", "--node=one"], 1, "[doctor]"),
        (&["fix", "a-check", "--node=one", "--dry-run"], 1, "[fix][a-check][--dry-run]"),
        (&["fix", "--container", "web"], 2, "[fix][--container=shop/web]"),
        (&["events", "web", "-f"], 2, "[events][-f][--container=shop/web]"),
        (&["why", "4f3c", "--node=one"], 1, "[why][--][4f3c]"),
        (
            &["tree", "--watch", "-n", "shop", "--node", "one"],
            1,
            "[tree][--watch][--namespace=shop]",
        ),
        (&["drift", "--container", "web", "--all"], 2, "[drift][--all][--container=shop/web]"),
    ] {
        let expected = format!(
            "[exec][--namespace=kube-system][--container=agent][agent-{agent}][--][/usr/local/bin/cgward][on-host][--]{command}"
        );
        assert_eq!(plugin(arguments), (1, expected));
    }
    assert!(
        plugin(&["tree", "--node=one", "--context", "a b"]).1.starts_with("[--context=a b][exec]")
    );
}

#[test]
fn what_names_no_node_is_refused_with_the_remedy() {
    for (arguments, code, words) in [
        (&["tree"][..], 64, "give --node"),
        (&["fix", "--all"], 64, "give --node"),
        (&["install"], 64, "Usage:"),
        (&["doctor", "web"], 64, "takes no pod"),
        (&["drift", "gone"], 2, "cannot find the node of gone"),
        (&["drift", "--node"], 64, "--node needs a value"),
        (&["drift", "--node=three"], 2, "no agent runs on the node three"),
        (&["why", "pending"], 2, "is on no node yet"),
    ] {
        let (found, text) = plugin(arguments);
        assert!(found == code && text.contains(words), "{arguments:?}: {found} {text}");
    }
}

#[test]
fn each_spelling_of_the_namespace_finds_the_pod() {
    for spelling in ["-n a", "-n=a", "-na", "-wn a", "-wna", "--namespace a", "--namespace=a"] {
        for line in [format!("tree web {spelling}"), format!("{spelling} tree web")] {
            assert!(calls(&line)[0].starts_with("get pod --namespace=a "), "{line}");
        }
    }
}

#[test]
fn kubectls_options_go_to_each_of_its_calls_and_never_to_the_node() {
    for (given, passed) in [
        ("--token=SECRET", "--token=SECRET"),
        ("--token -SECRET=", "--token=-SECRET="),
        ("--username me --password SECRET", "--username=me --password=SECRET"),
        ("--as admin --as-group a --as_group=b", "--as=admin --as-group=a --as-group=b"),
        ("--cluster=b --user u --kubeconfig /k", "--cluster=b --user=u --kubeconfig=/k"),
        ("-s a -s=b -sc --server d -v6", "-s=a -s=b -s=c --server=d -v=6"),
        ("--insecure-skip-tls-verify", "--insecure-skip-tls-verify"),
        ("--insecure-skip-tls-verify=false", "--insecure-skip-tls-verify=false"),
    ] {
        let expected: Vec<_> =
            calls("why web").iter().map(|call| format!("{passed} {call}")).collect();
        assert_eq!(expected.len(), 5);
        assert_eq!(calls(&format!("why {given} web")), expected);
        assert_eq!(calls(&format!("{given} why web")), expected);
    }
}

#[test]
fn an_unknown_or_misplaced_option_is_refused_without_its_value() {
    for (given, words) in [
        ("--tokn=SECRET", "--tokn is not an option"),
        ("--tokn SECRET", "--tokn is not an option"),
        ("-tSECRET", "-t is not an option"),
        ("-n --token=SECRET", "-n needs a value"),
        ("--output --token SECRET", "--output needs a value"),
        ("--watch=SECRET", "--watch takes no value"),
    ] {
        let line = format!("tree --node=one {given}");
        let (code, text) = plugin(&line.split(' ').collect::<Vec<_>>());
        assert!(code == 64 && text.contains(words) && !text.contains("SECRET"), "{given}: {text}");
    }
}

#[test]
fn every_option_of_the_commands_is_known() {
    for command in ["why", "tree", "drift", "events"] {
        let help = cgward_tests::cgward().args([command, "-h"]).output().unwrap().stdout;
        let help = String::from_utf8(help).unwrap();
        let lines = help.lines().map(|line| line.split([' ', ',']).filter(|it| !it.is_empty()));
        let options: Vec<_> =
            lines.flat_map(|words| words.take_while(|word| word.starts_with('-'))).collect();
        assert!(options.contains(&"--output"), "{help}");
        // That one is for a copy of a node's files.
        for option in options.into_iter().filter(|it| *it != "--record") {
            let (_, text) = plugin(&[command, option]);
            assert!(!text.contains("is not an option"), "{command}: {text}");
        }
    }
}

#[test]
fn a_workload_or_a_deleted_pod_is_asked_of_every_node() {
    let answers =
        r#"agent-1) echo "well $*"; exit 0 ;; agent-2) echo killed; exit 1 ;; *) exit 64 ;;"#;
    for (name, asked) in
        [("deploy/web", "context/deploy/web"), ("a/sts/db", "a/sts/db"), ("gone", "context/gone")]
    {
        let (code, text) = run(&[("ANSWERS", answers)], &["why", name]);
        let is_whole = text.starts_with("On the node two:\n\nkilled\n\nOn the node one:")
            && !text.contains("three");
        assert!(code == 1 && is_whole && text.contains(&format!("why -- {asked}\n")), "{text}");
    }
    let (code, text) =
        run(&[("ANSWERS", "*) echo 'cgward: The nearest: a' >&2; exit 64 ;;")], &["why", "gone"]);
    assert_eq!(
        (code, text.as_str()),
        (64, "cgward: The nearest: a\nkubectl cgward: no node knows context/gone\n")
    );
}

#[test]
fn the_clusters_list_is_worst_first_and_names_a_node_that_does_not_answer() {
    let answers = r#"agent-1) printf 'NAME x\na/slow/app cpu-starved - 80%% now\nb/one/app exited 1 - T\n\nSince'; exit 1 ;;
        agent-2) printf 'NAME x\na/loop/app oom-killed 9 - T exited\n\n'; exit 1 ;; *) exec sleep 1000 ;;"#;
    let (code, text) = run(&[("ANSWERS", answers)], &["why", "--node-timeout=5"]);
    let expected = "\
NAME        NODE  CAUSE        COUNT  LOST  LAST  ALSO
a/loop/app  two   oom-killed   9      -     T     exited
b/one/app   one   exited       1      -     T
a/slow/app  one   cpu-starved  -      80%   now

`kubectl cgward why NAME` says what to change.
kubectl cgward: the node three did not answer: no answer in time
";
    assert_eq!((code, text.as_str()), (1, expected));
}

#[test]
fn a_node_that_kubectl_cannot_reach_is_unknown_and_null() {
    let answers = r#"agent-3) echo 'error: unreachable' >&2; exit 1 ;; *) echo '{"findings": []}'; exit 0 ;;"#;
    let (code, text) = run(&[("ANSWERS", answers)], &["why", "-o", "json"]);
    let (json, complaint) = text.split_once("kubectl cgward: ").unwrap();
    let nodes = serde_json::from_str::<serde_json::Value>(json).unwrap()["nodes"].take();
    assert_eq!(
        nodes,
        serde_json::json!({"one": {"findings": []}, "two": {"findings": []}, "three": null})
    );
    assert_eq!((code, complaint), (2, "the node three did not answer: error: unreachable\n"));
}

#[test]
fn why_adds_what_kubernetes_says_of_the_pod_without_control_characters() {
    let said =
        [("STATUS", "Evicted: low on memory\n"), ("EVENTS", "Liveness probe failed: \x1b[2Jx\n")];
    let (_, text) = run(&said, &["why", "web"]);
    assert!(
        text.ends_with(
            "Kubernetes adds:\n  Evicted: low on memory\n  Liveness probe failed: [2Jx\n"
        ),
        "{text}"
    );
}
