//! A scratch copy of a fixture, and the answers that cgward gives for it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

pub const CONTAINERD: &str = "/etc/containerd/config.toml";
pub const KUBELET: &str = "/var/lib/kubelet/config.yaml";
pub const KUBELET_HEAD: &str =
    "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
pub const VENDOR: &str = "/usr/lib/systemd/logind.conf.d/unattended-upgrades-logind-maxdelay.conf";

pub struct Sysroot(tempfile::TempDir);

pub struct Report {
    pub code: i32,
    pub json: Value,
}

/// A handler's tables in a version 2 file.
pub fn handler(name: &str, options: &str) -> String {
    let table = format!("plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.{name}");
    format!("[{table}]\nruntime_type = \"io.containerd.runc.v2\"\n[{table}.options]\n{options}\n")
}

impl Sysroot {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn of(fixture: &str) -> Self {
        Self(tempfile::tempdir().unwrap()).with(fixture)
    }

    /// Copies another fixture's files over these.
    pub fn with(self, fixture: &str) -> Self {
        let source = format!("{}/fixtures/{fixture}/.", env!("CARGO_MANIFEST_DIR"));
        assert!(
            Command::new("cp").args(["-r", &source]).arg(self.0.path()).status().unwrap().success()
        );
        self
    }

    pub fn kubeadm() -> Self {
        Self::of("kubeadm")
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path.trim_start_matches('/'))
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
        self
    }

    pub fn append(&self, path: &str, text: &str) -> &Self {
        self.write(path, self.read(path) + text)
    }

    pub fn replace(&self, path: &str, from: &str, to: &str) -> &Self {
        assert!(self.read(path).contains(from), "{path} has no {from:?}");
        self.write(path, self.read(path).replace(from, to))
    }

    pub fn make_default(&self, handler: &str) -> &Self {
        let table = "[plugins.\"io.containerd.grpc.v1.cri\".containerd]";
        self.append(CONTAINERD, &format!("{table}\ndefault_runtime_name = '{handler}'\n"))
    }

    pub fn remove(&self, path: &str) -> &Self {
        let path = self.path(path);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
        self
    }

    pub fn output(&self, arguments: &str) -> Output {
        let mut command = cgward_tests::cgward();
        command.args(arguments.split(' ')).arg("--sysroot").arg(self.0.path()).output().unwrap()
    }

    pub fn run(&self, arguments: &str) -> Report {
        let output = self.output(&format!("{arguments} --output json"));
        let json = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        Report { code: output.status.code().unwrap(), json }
    }

    pub fn doctor(&self) -> Report {
        self.run("doctor")
    }

    /// The mode and content of everything in it.
    pub fn snapshot(&self) -> BTreeMap<PathBuf, (u32, String)> {
        let mut found = BTreeMap::new();
        let mut pending = vec![self.0.path().to_owned()];
        while let Some(path) = pending.pop() {
            let metadata = fs::symlink_metadata(&path).unwrap();
            if metadata.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            }
            found.insert(path.clone(), (metadata.permissions().mode(), content(&path)));
        }
        found
    }
}

fn content(path: &Path) -> String {
    let link = fs::read_link(path).map(|target| format!("-> {}", target.display()));
    link.unwrap_or_else(|_| fs::read(path).unwrap_or_default().escape_ascii().to_string())
}

impl Report {
    fn findings(&self) -> impl Iterator<Item = &Value> {
        self.json["findings"].as_array().unwrap().iter()
    }

    /// `id:status` of each finding that is neither `pass` nor `skip`.
    pub fn complaints(&self) -> Vec<String> {
        let words =
            self.findings().map(|f| (f["id"].as_str().unwrap(), f["status"].as_str().unwrap()));
        let complaints = words.filter(|(_, status)| !["pass", "skip"].contains(status));
        complaints.map(|(id, status)| format!("{id}:{status}")).collect()
    }

    /// The check has one finding with this status, which mentions each of `details`.
    #[track_caller]
    pub fn expect(&self, id: &str, status: &str, details: &[&str]) -> &Value {
        let found: Vec<_> =
            self.findings().filter(|f| f["id"] == id && f["status"] == status).collect();
        let [finding] = found[..] else { panic!("no single {status} of {id} in {:#}", self.json) };
        for detail in details {
            assert!(finding.to_string().contains(detail), "{detail:?} is not in {finding:#}");
        }
        finding
    }

    #[track_caller]
    pub fn expect_healthy(&self) {
        assert_eq!((self.complaints(), self.code), (vec![], 0), "{:#}", self.json);
    }
}
