//! The undo journal: as release 0.1.0 wrote it, after many installs, and after a killed one.

use std::fs;

use serde_json::Value;

use crate::sysroot::{CONTAINERD, KUBELET, Sysroot};
use crate::{CRI, JOURNAL};

fn records(node: &Sysroot) -> Vec<Value> {
    let journal: Value = serde_json::from_str(&node.read(JOURNAL)).unwrap();
    journal["records"].as_array().unwrap().clone()
}

fn without_config() -> Sysroot {
    let node = Sysroot::kubeadm();
    fs::remove_dir_all(node.path("/etc/containerd")).unwrap();
    node
}

#[test]
fn what_the_first_release_did_is_undone_to_the_byte() {
    let faulty = Sysroot::kubeadm();
    faulty.replace(KUBELET, "20s", "60s").replace(CONTAINERD, "true", "false");
    for (node, written, commands) in [
        (faulty, "fix-and-install", &["uninstall --handler old", "uninstall", "fix --undo"][..]),
        (without_config(), "reinstalled", &["uninstall"]),
        (without_config(), "reinstalled", &["install", "uninstall"]),
        (Sysroot::of("rke2"), "template", &["uninstall"]),
    ] {
        let before = node.snapshot();
        let node = node.with(&format!("written-by-0.1.0/{written}"));
        for command in commands {
            assert!(!node.ok(command).changed().is_empty(), "{written}: {command}");
        }
        assert_eq!(node.snapshot(), before, "{written}");
    }
}

#[test]
fn the_first_releases_records_are_saved_again_as_they_were() {
    let node = Sysroot::kubeadm().with("written-by-0.1.0/fix-and-install");
    let earlier = records(&node);
    node.ok("install --handler new");
    assert_eq!(records(&node).split_last().unwrap().1, earlier);
}

#[test]
fn the_journal_stops_growing_and_still_undoes_everything() {
    let with_default = Sysroot::kubeadm();
    with_default
        .append(CONTAINERD, &format!("[{CRI}.containerd]\ndefault_runtime_name = 'runc'\n"));
    for node in [Sysroot::kubeadm(), with_default, without_config()] {
        let before = node.snapshot();
        for round in 0..10 {
            let flags = ["", " --set-as-default --audit"][round % 2];
            for name in ["a", "b"] {
                let shim = format!("/opt/{round}/containerd-shim-cgward-v2");
                node.ok(&format!("install --handler {name} --shim {shim}{flags}"));
            }
        }
        // Three for each handler, three for the audit mode, and one for a new file.
        assert!(records(&node).len() <= 10, "{}", records(&node).len());
        node.ok("uninstall");
        assert_eq!(node.snapshot(), before);
    }
}

#[test]
fn the_journal_stops_growing_where_the_file_is_reset_before_each_install() {
    let node = Sysroot::kubeadm();
    let text = |round| format!("version = 2\n# written by run {round}\n");
    for round in 0..8 {
        node.write(CONTAINERD, text(round)).ok("install");
    }
    assert!(records(&node).len() <= 4, "{}", records(&node).len());
    node.ok("uninstall");
    assert_eq!(node.read(CONTAINERD), text(7));
}

#[test]
fn merged_records_do_not_bring_back_a_default_that_is_gone() {
    let node = Sysroot::kubeadm();
    let before = node.snapshot();
    let install_b = |directory| {
        let shim = format!("/{directory}/containerd-shim-cgward-v2");
        node.ok(&format!("install --handler b --set-as-default --shim {shim}"));
    };
    node.ok("install --handler b");
    node.ok("install --handler a --set-as-default");
    install_b("one");
    install_b("two");
    node.ok("uninstall --handler a");
    install_b("three");
    node.ok("uninstall");
    assert_eq!(node.snapshot(), before);
}

/// An install that is killed while it writes the journal for the first time leaves this state.
#[test]
fn the_directory_of_a_killed_install_goes_with_the_next_run() {
    for commands in [&["uninstall"][..], &["install", "uninstall"]] {
        let node = Sysroot::kubeadm();
        let before = node.snapshot();
        node.write("/var/lib/cgward/.cgward-aB3xYz", "half a jou");
        commands.iter().for_each(|command| drop(node.ok(command)));
        assert_eq!(node.snapshot(), before);
    }
}

#[test]
fn a_journal_that_is_a_loop_of_links_is_named() {
    let node = Sysroot::kubeadm();
    fs::create_dir(node.path("/var/lib/cgward")).unwrap();
    std::os::unix::fs::symlink("undo.json", node.path(JOURNAL)).unwrap();
    for command in ["install", "uninstall", "fix --all", "fix --undo"] {
        node.refuses(command, 2, &[JOURNAL, "link"]);
    }
}
