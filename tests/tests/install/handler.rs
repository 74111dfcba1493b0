//! What the handler holds.

use crate::sysroot::{CONTAINERD, KUBELET, Sysroot, handler};
use crate::{CRI, SHIM};

const OWN_CONFIG: &str = "/etc/cgward/config.toml";

#[test]
fn print_gives_what_install_appends_and_neither_it_nor_a_dry_run_writes() {
    let node = Sysroot::kubeadm();
    let (before, original) = (node.snapshot(), node.read(CONTAINERD));
    let printed = String::from_utf8(node.output("install --print").stdout).unwrap();
    let expected = format!(
        "[{CRI}.containerd.runtimes.cgward]\n  runtime_path = \"{SHIM}\"\n  runtime_type = \
         \"io.containerd.runc.v2\"\n[{CRI}.containerd.runtimes.cgward.options]\n  SystemdCgroup = true\n"
    );
    assert_eq!(printed.split_once('\n').unwrap().1, expected);
    let foreseen = node.ok("install --dry-run");
    assert_eq!(node.snapshot(), before);

    assert_eq!(node.ok("install").json["changes"], foreseen.json["changes"]);
    assert_eq!(node.read(CONTAINERD), format!("{original}\n{printed}"));
    let installed = node.snapshot();
    assert_eq!(node.ok("uninstall --dry-run").changed(), [CONTAINERD]);
    assert_eq!(node.snapshot(), installed);
}

#[test]
fn a_named_handler_is_copied_whole_with_the_nodes_driver() {
    let node = Sysroot::kubeadm();
    let gpu = handler("gpu", "BinaryName = '/opt/a \"b\"\\c'\nIoUid = 7");
    let gpu = gpu.replacen("\n", "\npod_annotations = ['x.*', 'y']\nbase_runtime_spec = '/s'\n", 1);
    node.append(CONTAINERD, &gpu).ok("install --from-handler gpu --handler cgward-gpu");
    let text = node.read(CONTAINERD);
    let ours = text.split_once("runtimes.cgward-gpu]").unwrap().1;
    for line in [
        r#"BinaryName = "/opt/a \"b\"\\c""#,
        "IoUid = 7",
        r#"pod_annotations = ["x.*","y"]"#,
        "base_runtime_spec = \"/s\"",
    ] {
        assert!(ours.contains(line), "{line} in {ours}");
    }
    assert_eq!(node.handlers("1.7"), "cgward-gpu=systemd gpu=cgroupfs *runc=systemd");
}

#[test]
fn the_default_handler_is_the_one_copied_even_once_ours_has_replaced_it() {
    let node = Sysroot::kubeadm();
    node.append(CONTAINERD, &handler("crun", "BinaryName = 'crun'\nSystemdCgroup = true"));
    node.append(CONTAINERD, &format!("[{CRI}.containerd]\ndefault_runtime_name = 'crun'\n"));
    node.ok("install --set-as-default");
    assert_eq!(node.handlers("1.7"), "*cgward=systemd crun=systemd runc=systemd");
    let again = node.ok("install --set-as-default");
    again.expect("install", "pass", &["crun", "already"]);
    node.ok("install");
    assert_eq!(node.handlers("1.7"), "cgward=systemd *crun=systemd runc=systemd");
}

#[test]
fn the_answer_to_the_kubelet_stays() {
    let bare =
        format!("[{CRI}.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\n");
    let with_last = bare.clone() + &handler("zeta", "SystemdCgroup = false");
    for config in [String::new(), bare, with_last, handler("runc", "SystemdCgroup = false")] {
        for flag in ["", " --set-as-default"] {
            for has_kubelet in [true, false] {
                let node = Sysroot::kubeadm();
                node.write(CONTAINERD, format!("version = 2\n{config}"));
                if !has_kubelet {
                    std::fs::remove_file(node.path(KUBELET)).unwrap();
                }
                let told = || node.node("2.1")["containerd"]["tells_kubelet"].take();
                let before = told();
                assert!(before.is_string());
                node.ok(&format!("install --containerd-version 2.1{flag}"));
                assert_eq!(told(), before, "{}", node.read(CONTAINERD));
            }
        }
    }
}

#[test]
fn an_empty_options_table_does_not_decide_the_answer_before_or_after() {
    let default = format!("[{CRI}.containerd]\ndefault_runtime_name = 'zeta'\n");
    for (options, answer) in [("", "systemd"), ("BinaryName = 'runc'", "cgroupfs")] {
        let node = Sysroot::kubeadm();
        let handlers = handler("runc", "SystemdCgroup = true") + &handler("zeta", options);
        node.write(CONTAINERD, format!("version = 2\n{default}{handlers}"));
        let told = || node.node("2.1")["containerd"]["tells_kubelet"].take();
        assert_eq!(told(), answer);
        node.ok("install --containerd-version 2.1 --set-as-default");
        assert_eq!(told(), answer, "{}", node.read(CONTAINERD));
    }
}

#[test]
fn a_containerd_that_ignores_runtime_path_gets_our_type_and_an_options_file() {
    for (version, ignores) in [("1.6.20", true), ("1.6.21", false), ("1.7.1", false)] {
        let node = Sysroot::kubeadm();
        node.replace(CONTAINERD, "SystemdCgroup", "BinaryName = 'crun'\nSystemdCgroup");
        let before = node.snapshot();
        node.ok(&format!("install --containerd-version {version}"));
        let text = node.read(CONTAINERD);
        assert_eq!(text.contains("io.containerd.cgward.v2"), ignores, "{text}");
        assert_eq!(text.contains("runtime_path"), !ignores, "{text}");
        if ignores {
            assert!(text.contains("ConfigPath = \"/etc/cgward/handlers/cgward.toml\""));
            let options = node.read("/etc/cgward/handlers/cgward.toml");
            assert_eq!(options, "BinaryName = \"crun\"\nSystemdCgroup = true\n");
        }
        node.ok("uninstall");
        assert_eq!(node.snapshot(), before);
    }
}

#[test]
fn audit_sets_the_mode_until_a_run_without_it() {
    let node = Sysroot::kubeadm();
    let original = "# ours\n[rules]\ndriver = 'refuse'\n";
    let before = node.write(OWN_CONFIG, original).snapshot();
    node.ok("install --audit").expect("install", "pass", &["mode audit"]);
    assert_eq!(node.read(OWN_CONFIG), format!("mode = \"audit\"\n{original}"));
    node.ok("install --handler second").expect("install", "pass", &["mode audit"]);
    assert_eq!(node.ok("install").changed(), [OWN_CONFIG]);
    assert_eq!(node.read(OWN_CONFIG), original);
    node.ok("install --audit");
    node.ok("uninstall");
    assert_eq!(node.snapshot(), before);
}

#[test]
fn the_shims_path_is_where_it_is_installed_and_stays_text() {
    let node = Sysroot::kubeadm();
    node.ok("install").expect("shim-missing", "warn", &[SHIM]);
    let packaged = "/usr/bin/containerd-shim-cgward-v2";
    std::fs::create_dir_all(node.path("/usr/bin")).unwrap();
    std::fs::copy("/bin/sh", node.path(packaged)).unwrap();
    node.ok("install").expect_healthy();
    node.doctor().expect("handler-served", "pass", &["cgward"]);
    assert!(node.read(CONTAINERD).contains(packaged));

    node.ok("install --shim /a\"\n[b]/containerd-shim-cgward-v2");
    assert!(node.read(CONTAINERD).contains(r#"runtime_path = "/a\"\n[b]/containerd-shim"#));
}

#[test]
fn a_handler_written_by_hand_is_neither_rewritten_nor_removed() {
    let node = Sysroot::kubeadm();
    let own = handler("cgward", "SystemdCgroup = true").replacen(
        "\n",
        &format!("\nruntime_path = '{SHIM}'\n"),
        1,
    );
    let before = node.append(CONTAINERD, &own).snapshot();
    node.ok("install").expect("install", "pass", &["by hand"]);
    assert_eq!(node.snapshot(), before);
    node.ok("install --set-as-default");
    assert_eq!(node.handlers("1.7"), "*cgward=systemd runc=systemd");
    node.ok("uninstall").expect("shim-in-use", "warn", &["config.toml:"]);
    assert_eq!(node.snapshot(), before);
}
