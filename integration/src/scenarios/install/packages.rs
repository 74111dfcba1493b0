//! From a package, or from `cargo install`, to a running pod and back.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::{CONFIG, SHIM, cgward, containerd_pid, files, ready_pid, remove_lab_handlers, run_pod};
use crate::cache::{output_of, source_dir};
use crate::plugin::wait_for_first_scan;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("install/deb", deb).long_on(&["v2-252", "v2", "containerd-2"]),
    Scenario::single("install/deb-removal", deb_removal).long_on(&["v2"]),
    Scenario::single("install/tarball", tarball).long_on(&["v2"]),
    Scenario::single("install/cargo", cargo).after(cargo_install).long_on(&["v2"]),
];

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PACKAGED: &str = "/usr/bin/containerd-shim-cgward-v2";
const STOCK: &str = "/usr/bin/containerd-shim-runc-v2";

/// Makes the node one that has never seen cgward, with a package of its programs in `/lab`.
pub(super) fn clean_node_with_package(t: &Trial) -> Result<()> {
    clean_node_with(t, "deb", &format!("cgward_{VERSION}_amd64.deb"), "/lab/cgward.deb")
}

/// `packaging/FORMAT.sh` makes the file `name`, which goes to `path` in the guest.
fn clean_node_with(t: &Trial, format: &str, name: &str, path: &str) -> Result<()> {
    let directory = tempfile::tempdir()?;
    for program in ["cgward", SHIM] {
        let content = t.bytes_from(r#"exec cat "/usr/local/bin/$1""#, &[program])?;
        fs::write(directory.path().join(program), content)?;
    }
    let mut pack = Command::new(source_dir().join(format!("../packaging/{format}.sh")));
    output_of(pack.arg(directory.path()).arg("amd64").arg(directory.path()))?;
    t.write(path, fs::read(directory.path().join(name))?)?;
    clean_node(t)
}

fn clean_node(t: &Trial) -> Result<()> {
    t.sh(format!("rm /lab/installed /usr/local/bin/cgward /usr/local/bin/{SHIM}"))?;
    remove_lab_handlers(t)
}

fn deb(t: &Trial) -> Result<()> {
    clean_node_with_package(t)?;
    if t.node.name == "containerd-2" {
        t.sh(format!("sed -i '1a imports = [\"conf.d/*.toml\"]' {CONFIG}"))?;
    }
    let before = files(t)?;
    let existing = run_pod(t, "runc", STOCK)?;
    let pid = ready_pid(&existing)?;
    let told = t.cri.crictl(&["runtime-config"]).ok();
    t.sh("dpkg --install /lab/cgward.deb")?;
    ensure_eq("the files after dpkg", &files(t)?, &before)?;

    let report = cgward(t, "install --restart", 0, &["restarted", "serves handler"])?;
    let written = report.json["changes"].as_array().into_iter().flatten().map(|c| &c["path"]);
    t.note(format!("wrote {}", json!(written.collect::<Vec<_>>())));
    ensure_eq("the existing pod's process", &ready_pid(&existing)?, &pid)?;
    ensure_eq("the answer to the kubelet", t.cri.crictl(&["runtime-config"]).ok(), told)?;
    let pod = run_pod(t, "cgward", PACKAGED)?;
    let app = pod.container().memory(64 * MIB).run()?;
    ensure_eq("the unit's limit", app.unit_property("MemoryMax")?, (64 * MIB).to_string())?;

    let containerd = containerd_pid(t)?;
    cgward(t, "install --restart", 0, &["already"])?;
    ensure_eq("containerd's pid after a second install", containerd_pid(t)?, containerd)?;
    pod.remove()?;

    if t.scale(false, true) {
        t.reboot()?;
        run_pod(t, "cgward", PACKAGED)?.remove()?;
        t.note("a pod ran again after a reboot");
    }
    cgward(t, "uninstall --restart", 0, &["removed", "restarted"])?;
    ensure_eq("the files after uninstall", &files(t)?, &before)?;
    let served = t.cri.crictl_json(&["info"])?["config"]["containerd"]["runtimes"].take();
    ensure!(served["runc"].is_object() && served["cgward"].is_null(), "it serves {served}");
    t.sh("dpkg --remove cgward")?;
    ensure_eq("the programs left", t.sh("find /usr/bin -name '*cgward*'")?.as_str(), "")
}

fn deb_removal(t: &Trial) -> Result<()> {
    clean_node_with_package(t)?;
    t.sh("dpkg --install /lab/cgward.deb")?;
    cgward(t, "install --restart --set-as-default", 0, &[])?;
    let pod = run_pod(t, "", PACKAGED)?;
    let pid = ready_pid(&pod)?;
    t.sh("dpkg --install /lab/cgward.deb; systemctl enable --now cgward-agent")?;

    cgward(t, "uninstall --restart", 0, &[&pod.name])?;
    let said = t.sh("dpkg --remove cgward 2>&1")?;
    ensure!(said.contains(&pod.name), "dpkg does not name the pod: {said}");
    ensure!(t.try_sh("systemctl is-active cgward-agent")?.code != 0, "the agent still runs");
    let left = || t.sh("find /usr/bin -name '*cgward*' | sort");
    ensure_eq("the programs left", left()?, format!("/usr/bin/cgward\n{PACKAGED}"))?;
    t.sh("systemctl restart containerd")?;
    t.wait_for_containerd()?;
    ensure_eq("the pod's process", ready_pid(&pod)?, pid)?;

    pod.remove()?;
    t.ensure_nothing_left()?;
    t.sh("dpkg --purge cgward")?;
    ensure_eq("the programs left after a purge", left()?.as_str(), "")?;
    run_pod(t, "", STOCK).map(drop)
}

fn tarball(t: &Trial) -> Result<()> {
    let name = format!("cgward-{VERSION}-linux-amd64.tar.gz");
    clean_node_with(t, "tarball", &name, "/lab/cgward.tar.gz")?;
    let before = files(t)?;
    t.sh("tar -xzf /lab/cgward.tar.gz -C /usr/local --strip-components 1 --no-overwrite-dir")?;
    ensure_eq("the version", t.sh("cgward --version")?, format!("cgward {VERSION}"))?;
    cgward(t, "install --restart", 0, &["serves handler"])?;
    let pod = run_pod(t, "cgward", &format!("/usr/local/bin/{SHIM}"))?;
    ensure_eq("the output", pod.container().run()?.exec("echo hello")?.as_str(), "hello")?;
    pod.remove()?;
    t.sh("systemctl start cgward-agent")?;
    wait_for_first_scan(t)?;
    cgward(t, "uninstall --restart", 0, &["removed"])?;
    // The agent is not `install`'s, so it still runs, and the history is its own.
    t.sh("systemctl is-active cgward-agent; systemctl stop cgward-agent")?;
    ensure_eq("what is kept", t.sh("ls -A /var/lib/cgward")?.as_str(), "history")?;
    t.sh("rm -r /var/lib/cgward")?;
    ensure_eq("the files", files(t)?, before)
}

fn target_dir() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").map_or(source_dir().join("../target"), PathBuf::from)
}

/// Installs the last commit. With the lab's own target and profile, most crates are built already.
fn cargo_install() -> Result<()> {
    let url = format!("file://{}", source_dir().join("..").canonicalize()?.display());
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["install", "--locked", "--git", &url, "cgward", SHIM]);
    cargo.args(["--target", "x86_64-unknown-linux-musl", "--profile", "lab"]);
    cargo.arg("--target-dir").arg(target_dir()).arg("--root").arg(target_dir().join("installed"));
    output_of(&mut cargo).map(drop)
}

fn cargo(t: &Trial) -> Result<()> {
    const HOME: &str = "/home/operator/.cargo/bin";
    clean_node(t)?;
    for program in ["cgward", SHIM] {
        let built = fs::read(target_dir().join("installed/bin").join(program))?;
        t.write_program(&format!("{HOME}/{program}"), built)?;
    }
    t.sh(format!("chown -R 1000 /home/operator; ln -s {HOME}/cgward /usr/local/bin/"))?;
    let before = files(t)?;
    // containerd must not run, as root, a file that a user can replace.
    let copy = format!("/usr/local/bin/{SHIM}");
    cgward(t, "install --restart", 0, &["copied"])?;
    let pod = run_pod(t, "cgward", &copy)?;
    ensure_eq("the output", pod.container().run()?.exec("echo hello")?.as_str(), "hello")?;

    cgward(t, "uninstall --restart --force", 0, &[&pod.name])?;
    t.sh(format!("test -x {copy}"))?;
    pod.remove()?;
    cgward(t, "uninstall", 0, &[&format!("{copy} removed")])?;
    t.sh(format!("test ! -e {copy}"))?;
    ensure_eq("the files", files(t)?, before)
}
