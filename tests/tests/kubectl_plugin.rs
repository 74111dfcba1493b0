//! `deploy/kubectl-cgward`, against a script in place of kubectl. The lab tries it on a cluster.

use std::fs;
use std::process::Command;

/// One agent runs on each of two nodes, and every pod but `pending` is on the second.
const KUBECTL: &str = r#"kubectl() {
    case $* in
    *'get pod '*pending) printf 'shop/' ;;
    *'get pod '*) printf 'shop/two' ;;
    *nodeName=one*) echo kube-system/agent-1 ;;
    *nodeName=two*) echo kube-system/agent-2 ;;
    *nodeName=*) ;;
    *'get pods'*) printf 'kube-system/agent-%s\n' 1 2 ;;
    *) printf '[%s]' "$@"; return 1 ;;
    esac
}
"#;

fn plugin(arguments: &[&str]) -> (i32, String) {
    let script =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/kubectl-cgward"))
            .unwrap();
    let output = Command::new("sh")
        .args(["-c", &(KUBECTL.to_owned() + &script), "plugin"])
        .args(arguments)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn the_command_runs_on_the_right_node_and_its_exit_code_comes_back() {
    for (arguments, agent, command) in [
        (&["why", "web", "-o", "json"][..], 2, "[why][-o][json][--][shop/web]"),
        (&["why", "shop/web/a b;c"], 2, "[why][--][shop/web/a b;c]"),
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
        (&["fix", "--all"], 64, "Usage:"),
        (&["why"], 64, "needs the name of a pod"),
        (&["drift", "--node"], 64, "--node needs a value"),
        (&["drift", "--node=three"], 2, "no agent runs on the node three"),
        (&["why", "pending"], 2, "is on no node yet"),
    ] {
        let (found, text) = plugin(arguments);
        assert!(found == code && text.contains(words), "{arguments:?}: {found} {text}");
    }
}
