//! What `fix` writes, what it leaves, and how it is undone.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::sysroot::{CONTAINERD, KUBELET, Sysroot, VENDOR, handler};

const JOURNAL: &str = "/var/lib/cgward/undo.json";
const LOCAL: &str = "/etc/systemd/logind.conf.d";

/// Lists, previews, fixes, repeats and undoes; `inspect` sees the fixed node.
pub fn fix_and_undo(node: &Sysroot, options: &str, inspect: impl FnOnce()) {
    let run = |command: &str| node.run(format!("{command} {options}").trim_end());
    let before = node.snapshot();
    assert!(!run("fix").complaints().is_empty());
    let preview = run("fix --all --dry-run");
    assert_eq!(node.snapshot(), before);

    let done = run("fix --all");
    done.expect_healthy();
    assert_eq!(done.json["changes"], preview.json["changes"]);
    run("doctor").expect_healthy();
    let fixed = node.snapshot();
    assert_eq!(fixed[&node.path(JOURNAL)].0 & 0o777, 0o600);
    run("fix --all").expect_healthy();
    run("fix --undo --dry-run");
    assert_eq!(node.snapshot(), fixed);
    inspect();

    run("fix --undo").expect_healthy();
    assert_eq!(node.snapshot(), before);
}

#[test]
fn only_the_value_changes() {
    let node = Sysroot::kubeadm();
    let text = node.read(CONTAINERD).replace("true", "false   # why").replace('\n', "\r\n");
    node.write(CONTAINERD, format!("\u{feff}{text}"));
    fs::set_permissions(node.path(CONTAINERD), PermissionsExt::from_mode(0o640)).unwrap();
    let diff = String::from_utf8(node.output("fix driver-agreement --dry-run").stdout).unwrap();
    assert!(diff.contains("\n+  SystemdCgroup = true   # why\n"), "{diff}");
    fix_and_undo(&node, "", || {
        assert_eq!(node.read(CONTAINERD), format!("\u{feff}{}", text.replace("false", "true")));
        assert_eq!(node.snapshot()[&node.path(CONTAINERD)].0 & 0o777, 0o640);
    });
}

#[test]
fn a_missing_option_is_added_however_the_handler_is_written() {
    let runtimes = "plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes";
    let kind = "runtime_type = 'io.containerd.runc.v2'";
    for text in [
        format!("version = 2\n{}", handler("runc", "# none")),
        format!(
            "version = 2\r\n[{runtimes}.runc] # why\r\n{kind}\r\n\r\n[debug]\r\nlevel = 'info'\r\n"
        ),
        format!("version = 2\n[{runtimes}]\nrunc = {{ {kind} }}\n"),
        format!("version = 2\n[{runtimes}]\nrunc.{kind}\nrunc.options.BinaryName = 'crun'\n"),
        "version = 2\n# nothing else\n".to_owned(),
        "[plugins.cri]\nsandbox_image = 'pause'\n".to_owned(),
        "# only a comment\n".to_owned(),
    ] {
        let node = Sysroot::kubeadm();
        fix_and_undo(node.write(CONTAINERD, &text), "--containerd-version 1.7", || {
            let fixed = node.read(CONTAINERD);
            let mut kept = text.split_inclusive('\n').filter(|line| !line.contains('{'));
            assert!(kept.all(|line| fixed.contains(line)), "{fixed}");
        });
    }
}

#[test]
fn comments_stay_when_one_handler_lacks_its_options_table() {
    let bare = handler("bare", "").lines().take(2).collect::<Vec<_>>().join("\n");
    let node = Sysroot::kubeadm();
    node.append(CONTAINERD, &handler("crun", "# above\nsystemdcgroup = false # beside"));
    fix_and_undo(node.append(CONTAINERD, &bare), "", || {
        let fixed = node.read(CONTAINERD);
        assert!(fixed.contains("# above\nsystemdcgroup = true # beside\n"), "{fixed}");
    });
}

#[test]
fn a_linked_file_is_edited_where_it_is() {
    let node = Sysroot::kubeadm();
    node.write("/srv/containerd.toml", node.read(CONTAINERD).replace("true", "false"));
    fs::remove_file(node.path(CONTAINERD)).unwrap();
    symlink("/srv/containerd.toml", node.path(CONTAINERD)).unwrap();
    fix_and_undo(&node, "", || assert!(node.read("/srv/containerd.toml").contains("= true")));
}

fn without_a_driver() -> Sysroot {
    let node = Sysroot::kubeadm();
    fs::remove_dir_all(node.path("/etc/containerd")).unwrap();
    node.replace(KUBELET, "cgroupDriver: systemd\n", "");
    node
}

#[test]
fn an_idle_node_without_a_driver_gets_systemd_on_both_sides() {
    for version in ["1.7", "2.1", "2.3"] {
        let node = without_a_driver();
        fix_and_undo(&node, &format!("--containerd-version {version}"), || {
            assert!(node.read(KUBELET).contains("\ncgroupDriver: systemd\n"));
            assert!(node.read(CONTAINERD).starts_with("version = 2\n"));
        });
    }
}

#[test]
fn a_driver_that_is_chosen_or_in_use_is_kept() {
    let bundle = "/run/containerd/io.containerd.runtime.v2.task/k8s.io/abc/config.json";
    let (chosen, in_use) = (without_a_driver(), without_a_driver());
    for node in [chosen.append(KUBELET, "cgroupDriver: cgroupfs\n"), in_use.write(bundle, "{}")] {
        let before = node.snapshot();
        node.run("fix --all").expect("driver-init-system", "warn", &["kubectl drain"]);
        assert_eq!(node.snapshot(), before);
    }
    let switched = without_a_driver();
    switched.run("fix --all").expect_healthy();
    switched.write(bundle, "{}").run("fix --undo").expect(
        "driver-init-system",
        "fail",
        &["running pods"],
    );
}

#[test]
fn the_shutdown_delay_is_left_to_the_kubelet() {
    let node = Sysroot::kubeadm();
    node.replace(KUBELET, "20s", "60s");
    node.write(
        "/usr/lib/systemd/logind.conf.d/vendor.conf",
        "[Login]\nInhibitDelayMaxSec=70\nKillUserProcesses=no\n",
    );
    node.write(
        &format!("{LOCAL}/zz.conf"),
        "[Login]\r\nInhibitDelayMaxSec=\\\r\n 10\r\nIdleAction=ignore\r\n",
    );
    let vendor = node.read(VENDOR);
    fix_and_undo(&node, "", || {
        assert_eq!(node.read(VENDOR), vendor);
        let mask = VENDOR.replace("/usr/lib", "/etc");
        assert_eq!(fs::read_link(node.path(&mask)).unwrap().to_str(), Some("/dev/null"));
        assert!(node.read(&format!("{LOCAL}/vendor.conf")).ends_with("\nKillUserProcesses=no\n"));
        assert!(node.read(&format!("{LOCAL}/zz.conf")).ends_with("\r\nIdleAction=ignore\r\n"));
        assert_eq!(node.doctor().json["node"]["logind"]["delay_usec"], 60_000_000);
        node.replace(KUBELET, "60s", "600s").doctor().expect_healthy();
        node.replace(KUBELET, "600s", "60s");
    });
}

#[test]
fn a_slice_keeps_its_other_disabled_controllers() {
    let node = Sysroot::of("kind");
    node.write("/etc/systemd/system/kubelet-.slice.d/site.conf", "[Slice]\nIOWeight=5");
    node.write("/etc/systemd/system/kubelet.slice", "[Slice]\nDisableControllers=io cpuset\n");
    node.doctor().expect("controllers-available", "fail", &["cpuset", "kubelet.slice:2"]);
    fix_and_undo(&node, "", || {
        let drop_in = node.read("/etc/systemd/system/kubelet.slice.d/zz-cgward-controllers.conf");
        assert!(drop_in.ends_with("DisableControllers=\nDisableControllers=io\n"), "{drop_in}");
    });
}

#[test]
fn undo_keeps_a_later_edit_and_can_be_limited_to_one_check() {
    let node = Sysroot::kubeadm();
    node.replace(KUBELET, "20s", "60s").replace(CONTAINERD, "true", "false");
    node.run("fix --all").expect_healthy();
    let edited = node.append(CONTAINERD, "# mine\n").read(CONTAINERD);
    node.run("fix --undo shutdown-delay").expect_healthy();
    assert_eq!(node.doctor().complaints(), ["shutdown-delay:fail"]);
    node.run("fix --undo").expect("driver-agreement", "fail", &["has been changed since"]);
    assert_eq!(node.read(CONTAINERD), edited);
}

#[test]
fn a_failed_write_leaves_nothing_behind() {
    let node = Sysroot::kubeadm();
    let before =
        node.replace(KUBELET, "20s", "60s").write(LOCAL, "a file, not a directory").snapshot();
    node.run("fix shutdown-delay").expect("shutdown-delay", "fail", &["cannot write"]);
    assert_eq!(node.snapshot(), before);
}

#[test]
fn a_journal_of_another_version_stops_all_writing() {
    let node = Sysroot::kubeadm();
    let before = node.replace(KUBELET, "20s", "60s").write(JOURNAL, r#"{"version": 9}"#).snapshot();
    node.run("fix --all").expect("error", "unknown", &["version 9"]);
    assert_eq!(node.snapshot(), before);
}
