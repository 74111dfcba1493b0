//! Under sudo, the calling user's processes must not choose what root runs or reads.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

const CALLER: u32 = 65534;

#[test]
fn a_containerd_of_the_calling_user_is_not_trusted() {
    if !nix::unistd::geteuid().is_root() {
        // The unit tests of the process list cover the rule without a second user.
        return eprintln!("skipped: only root can start a process as another user");
    }
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    std::os::unix::fs::symlink("/bin/sh", path("containerd")).unwrap();
    fs::write(path("runc"), format!("#!/bin/sh\n: > {:?}\n", path("ran"))).unwrap();
    fs::write(path("theirs.toml"), "version = 2\n").unwrap();
    for name in ["", "runc"] {
        fs::set_permissions(path(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let mut theirs = Command::new(path("containerd"));
    theirs.args(["-c", "read line", "--config"]).arg(path("theirs.toml"));
    theirs.env("PATH", directory.path()).uid(CALLER).stdin(std::process::Stdio::piped());
    let mut theirs = theirs.spawn().unwrap();

    let mut doctor = cgward_tests::cgward();
    doctor.args(["doctor", "--address"]).arg(path("absent.sock"));
    let output = doctor.env("SUDO_UID", CALLER.to_string()).output().unwrap();
    assert!(theirs.try_wait().unwrap().is_none(), "their containerd ended early");
    theirs.wait().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("containerd-config") && !report.contains("theirs.toml"), "{report}");
    assert!(!path("ran").exists(), "root ran their runc");
}
