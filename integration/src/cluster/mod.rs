//! A cluster's API, driven by kubectl and helm. Like crictl, they run on the host.

pub mod prometheus;

use std::io::{self, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;
use std::{fs, thread};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::cache::{self, output_of};
use crate::guest::Forward;
use crate::nodes::cluster::{HELM, KEYS};
use crate::product::Product;
use crate::trial::{Trial, wait_until};

const TIMEOUT: &str = "--timeout=300s";

pub fn deploy_dir() -> PathBuf {
    cache::source_dir().join("../deploy")
}

pub fn chart() -> String {
    deploy_dir().join("chart/cgward").display().to_string()
}

/// A client that knows no cluster but the one in `home`, whatever the user's environment names.
pub fn client(program: &Path, home: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("HOME", home).env("KUBECONFIG", home.join("kubeconfig"));
    command
}

pub struct Cluster<'t> {
    trial: &'t Trial,
    home: TempDir,
    programs: PathBuf,
    listener: TcpStream,
    second_node: OnceLock<()>,
    _forward: Forward,
}

impl Drop for Cluster<'_> {
    /// Ends the thread that accepts.
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}

impl<'t> Cluster<'t> {
    pub fn of(trial: &'t Trial) -> Result<Self> {
        let programs = trial.node.control_plane().context("this node is no cluster")?.build()?;
        let home = TempDir::with_prefix("cgward-lab")?;
        let socket = home.path().join("api.sock");
        let forward = trial.forward("/run/kube-api.sock", &socket)?;
        // Kubernetes' clients speak only TCP. The API server asks for the guest's token.
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let config = trial.read("/etc/kubernetes/admin.conf")?;
        let config = config.replace("127.0.0.1:6443", &port.local_addr()?.to_string());
        let config = config.replace("/lab/keys", &KEYS.build()?.display().to_string());
        fs::write(home.path().join("kubeconfig"), config)?;
        let listener = OwnedFd::from(port.try_clone()?).into();
        thread::spawn(move || {
            for client in port.incoming().map_while(Result::ok) {
                let Ok(server) = UnixStream::connect(&socket) else { continue };
                thread::spawn(move || relay(&client, &server));
            }
        });
        Ok(Self {
            trial,
            home,
            programs,
            listener,
            second_node: OnceLock::new(),
            _forward: forward,
        })
    }

    /// Adds the node `second`, a container in the guest that starts as a copy of the first node.
    pub fn add_second_node(&self) -> Result<()> {
        self.trial.sh(include_str!("../../guest/tools/second-node.sh"))?;
        self.second_node.get_or_init(|| ());
        wait_until("the second node has registered", || Ok(self.get("node/second").is_ok()))?;
        self.kubectl(&["wait", "--for=condition=Ready", TIMEOUT, "node/second"]).map(drop)
    }

    pub fn nodes(&self) -> &'static [&'static str] {
        if self.second_node.get().is_some() { &["lab", "second"] } else { &["lab"] }
    }

    /// Runs a script as root on one of the nodes.
    pub fn on(&self, node: &str, script: &str) -> Result<String> {
        let enter = if node == "second" { "on-second" } else { "" };
        self.trial.sh_with(&format!(r#"exec {enter} sh -ec "$1""#), &[script])
    }

    /// Runs commands as a user types them, in the checkout and with kubectl, the plugin and Helm.
    pub fn typed(&self, script: &str) -> Result<String> {
        let path =
            [self.programs.clone(), HELM.build()?, deploy_dir(), "/usr/bin".into(), "/bin".into()];
        let mut shell = client(Path::new("/bin/bash"), self.home.path());
        shell.env("PATH", std::env::join_paths(path)?).current_dir(deploy_dir().join(".."));
        output_of(shell.args([
            "-e",
            "-o",
            "pipefail",
            "-c",
            &format!("{{ {script}\n}} 2>&1 | tee /dev/stderr"),
        ]))
    }

    /// The name of the chart's pod on a node.
    pub fn agent_on(&self, node: &str) -> Result<String> {
        let on_node = format!("--field-selector=spec.nodeName={node}");
        let selector = "--selector=app.kubernetes.io/name=cgward";
        self.kubectl(&[
            "get",
            "pods",
            "-A",
            selector,
            &on_node,
            "-o=jsonpath={.items[0].metadata.name}",
        ])
    }

    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        let output = output_of(client(&self.programs.join("kubectl"), self.home.path()).args(args));
        Ok(output.with_context(|| format!("kubectl {}", args.join(" ")))?.trim_end().to_owned())
    }

    pub fn get(&self, object: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&["get", object, "--output=json"])?)?)
    }

    pub fn get_raw(&self, path: &str) -> Result<String> {
        self.kubectl(&["get", "--raw", path])
    }

    pub fn create(&self, objects: &[Value]) -> Result<()> {
        let mut file = NamedTempFile::new_in(&self.home)?;
        write!(file, "{}", json!({"apiVersion": "v1", "kind": "List", "items": objects}))?;
        let path = file.path().display().to_string();
        self.kubectl(&["create", "--validate=false", "--filename", &path]).map(drop)
    }

    /// Creates the pods, and waits until they are ready.
    pub fn run(&self, pods: &[Value]) -> Result<()> {
        self.create(pods)?;
        let names = pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str());
        let args: Vec<_> =
            ["wait", "--for=condition=Ready", TIMEOUT, "pod"].into_iter().chain(names).collect();
        self.explained(self.kubectl(&args)).map(drop)
    }

    /// Begins an in-place resize of some of a pod's `containers`.
    pub fn resize(&self, pod: &str, containers: Value) -> Result<()> {
        self.resize_spec(pod, json!({"containers": containers}))
    }

    pub fn resize_spec(&self, pod: &str, spec: Value) -> Result<()> {
        let patch = json!({"spec": spec}).to_string();
        self.kubectl(&["patch", "pod", pod, "--subresource=resize", "--patch", &patch]).map(drop)
    }

    /// Runs `kubectl cgward`, with the plugin on the `PATH` as a user has it.
    pub fn plugin(&self, args: &[&str]) -> Result<Output> {
        let path = format!("{}:{}:/usr/bin:/bin", self.programs.display(), deploy_dir().display());
        let mut kubectl = client(&self.programs.join("kubectl"), self.home.path());
        Ok(kubectl.env("PATH", path).arg("cgward").args(args).output()?)
    }

    pub fn helm(&self, args: &[&str]) -> Result<String> {
        output_of(client(&HELM.build()?.join("helm"), self.home.path()).args(args))
    }

    /// `helm install` or `helm upgrade` with these values, until the rollout has ended.
    pub fn release(&self, verb: &str, values: &str) -> Result<()> {
        let lab = "--set=rollout.minReadySeconds=0,cleanup.kubectlImage=lab.test/kubectl:1";
        self.helm(&[
            verb,
            "cgward",
            &chart(),
            "--disable-openapi-validation",
            lab,
            "--set",
            values,
        ])?;
        self.wait_for_agent()
    }

    pub fn wait_for_agent(&self) -> Result<()> {
        self.explained(self.kubectl(&["rollout", "status", "daemonset/cgward", TIMEOUT])).map(drop)
    }

    pub fn uninstall(&self) -> Result<()> {
        self.explained(self.helm(&["uninstall", "cgward", TIMEOUT])).map(drop)
    }

    /// `helm uninstall` must fail, and say this.
    pub fn ensure_uninstall_is_refused(&self, words: &str) -> Result<()> {
        let refusal = self.helm(&["uninstall", "cgward", TIMEOUT]).err();
        let said = refusal.context("helm uninstall exited with 0")?.to_string();
        self.explained(said.contains(words).then_some(()).context(format!("helm said: {said}")))
    }

    /// Builds the chart's image and imports it. A `mark` after each program's end makes it another file.
    pub fn load_image(&self, mark: &str) -> Result<()> {
        let directory = self.home.path();
        for name in ["cgward", "containerd-shim-cgward-v2"] {
            let program = self.trial.bytes_from(r#"exec cat "/lab/product/$1""#, &[name])?;
            fs::write(directory.join(name), [&program, mark.as_bytes()].concat())?;
        }
        fs::copy(Product::publisher()?, directory.join("cgward-publisher"))?;
        let image = directory.join("image.tar");
        output_of(
            Command::new(deploy_dir().join("image.sh")).arg(directory).arg("amd64").arg(&image),
        )?;
        let import = "ctr -n k8s.io images import -";
        self.trial.capture(import, &[], &fs::read(&image)?)?.success(import)?;
        if self.second_node.get().is_some() {
            let import = format!("on-second {import}");
            self.trial.capture(&import, &[], &fs::read(image)?)?.success(&import)?;
        }
        Ok(())
    }

    /// Adds to a failure what an operator would look at.
    pub fn explained<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.with_context(|| {
            let logs =
                ["logs", "daemonset/cgward", "--all-containers", "--ignore-errors", "--tail=20"];
            let hook = ["logs", "job/cgward-cleanup", "--all-containers", "--ignore-errors"];
            let warnings =
                ["get", "events", "--field-selector=type=Warning,reason!=MissingClusterDNS"];
            let views = [&["get", "pods"][..], &warnings, &logs, &hook];
            views
                .map(|args| self.kubectl(args).unwrap_or_else(|error| format!("{error:#}")))
                .join("\n")
        })
    }
}

fn relay(mut client: &TcpStream, mut server: &UnixStream) {
    let _ = client.set_nodelay(true);
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = io::copy(&mut client, &mut server);
            server.shutdown(Shutdown::Write)
        });
        let _ = io::copy(&mut server, &mut client);
        let _ = client.shutdown(Shutdown::Both);
    });
}
