//! The scripts and manifests under `deploy/`. The lab tries them on a node.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

fn deploy(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(path)
}

/// Packs three files that begin as an amd64 program does.
fn image(directory: &Path, tail: &str, arch: &str, name: &str) -> (Option<i32>, String) {
    for program in ["cgward", "containerd-shim-cgward-v2", "cgward-publisher"] {
        let start = [b"\x7fELF".as_slice(), &[0; 14], &[62, 0], tail.as_bytes()].concat();
        fs::write(directory.join(program), start).unwrap();
    }
    let mut script = Command::new(deploy("image.sh"));
    let output = script.current_dir(directory).args([".", arch, name]).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_image_is_reproducible_and_has_the_version_of_the_programs() {
    let directory = tempfile::tempdir().unwrap();
    let [first, second] = ["a b.tar", "-c.tar"].map(|name| {
        assert_eq!(image(directory.path(), "", "amd64", name), (Some(0), String::new()));
        fs::read(directory.path().join(name)).unwrap()
    });
    assert!(first == second, "the archives differ");
    let mut tar = Command::new("tar");
    let index =
        tar.current_dir(&directory).args(["-xOf", "a b.tar", "index.json"]).output().unwrap();
    let index: Value = serde_json::from_slice(&index.stdout).unwrap();
    let name = &index["manifests"][0]["annotations"]["io.containerd.image.name"];
    assert_eq!(name, concat!("localhost/cgward:", env!("CARGO_PKG_VERSION")));
}

#[test]
fn programs_that_could_not_run_in_the_image_are_refused_and_nothing_is_left() {
    for (tail, arch, name, complaint) in [
        ("", "arm64", "a.tar", "not a program for arm64"),
        ("", "x86_64", "a.tar", "give amd64 or arm64"),
        ("/lib64/ld-linux-x86-64.so.2", "amd64", "a.tar", "linked dynamically"),
        ("", "amd64", "absent/a.tar", "a directory that exists"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let (code, errors) = image(directory.path(), tail, arch, name);
        assert!(code != Some(0) && errors.contains(complaint), "{errors}");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 3);
    }
}

#[test]
fn the_detector_gets_one_line_and_a_code_that_it_knows() {
    let monitor = fs::read(deploy("node-problem-detector/cgward-monitor.json")).unwrap();
    let monitor: Value = serde_json::from_slice(&monitor).unwrap();
    let rule = &monitor["rules"][0];
    let plugin = Path::new(rule["path"].as_str().unwrap()).file_name().unwrap();
    let program = PathBuf::from(cgward_tests::cgward().get_program());
    let path = format!("{}:/usr/bin:/bin", program.parent().unwrap().display());
    let root = tempfile::tempdir().unwrap();
    let check = |sysroot: &Path| {
        let mut command = Command::new(deploy("node-problem-detector").join(plugin));
        command
            .env("PATH", &path)
            .arg(rule["args"][0].as_str().unwrap())
            .arg("--sysroot")
            .arg(sysroot);
        let output = command.output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(text.lines().count(), 1, "{text}");
        format!("{}: {text}", output.status.code().unwrap())
    };
    assert!(check(root.path()).starts_with("2: unknown containerd-config "));
    fs::create_dir_all(root.path().join("etc/containerd")).unwrap();
    fs::write(root.path().join("etc/containerd/config.toml"), "version = 2").unwrap();
    assert_eq!(check(root.path()), "0: nothing fails\n");
    assert!(check(&root.path().join("absent")).starts_with("2: cgward: --sysroot"));
    fs::create_dir_all(root.path().join("etc/cgward")).unwrap();
    fs::write(root.path().join("etc/cgward/config.toml"), "mode = 1").unwrap();
    assert!(check(root.path()).starts_with("1: 1 failing; first: cgward-config "));
}

#[test]
fn the_krew_manifest_names_the_archive_and_its_program() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#""$0" 1.2.3 .; tar -xzf cgward-1.2.3-kubectl.tar.gz; test -x kubectl-cgward; sha256sum *.gz"#;
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", script])
        .arg(deploy("../packaging/krew.sh"))
        .env("RELEASE_URL", "https://r.test");
    let output = shell.current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    let (sum, name) = printed.trim().split_once("  ").unwrap();
    let manifest = fs::read_to_string(directory.path().join("cgward.yaml")).unwrap();
    for line in [format!("sha256: \"{sum}\""), format!("uri: \"https://r.test/{name}\"")] {
        assert!(manifest.contains(&line), "{line} is not in {manifest}");
    }
}
