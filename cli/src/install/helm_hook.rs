//! `cgward helm-hook`: the Job of `helm uninstall`. It changes nothing until no pod and no node needs
//! cgward, and then has the DaemonSet remove the handler, a node at a time.
//!
//! It runs in kubectl's image, which has no shell, and reaches the cluster only through kubectl.

use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cgward_policy::finding::{Finding, Status};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tokio::process::Command;
use tokio::time::timeout;

use super::outcome::{Outcome, refusal};
use super::stranding;
use crate::exit::Exit;
use crate::options::Global;
use crate::report::note;

const ID: &str = "uninstall";
const CALL_DEADLINE: Duration = Duration::from_secs(300);
const NODES_AT_ONCE: usize = 4;

#[derive(Debug, clap::Subcommand)]
pub enum Step {
    /// Copy this program to a volume that kubectl's container shares
    Copy { to: PathBuf },
    /// Check every node, and then remove the handler from each
    PreDelete(Args),
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(long)]
    namespace: String,
    #[arg(long)]
    release: String,
    #[arg(long)]
    revision: u32,
    #[arg(long)]
    daemon_set: String,
    /// The handler that the release has installed, and the name of its RuntimeClass
    #[arg(long, requires = "patch")]
    handler: Option<String>,
    /// What makes the DaemonSet uninstall that handler
    #[arg(long, requires = "handler")]
    patch: Option<String>,
    /// That uninstall restarts containerd
    #[arg(long, requires = "handler")]
    restart: bool,
    /// The release's agents have been the NRI plugin
    #[arg(long)]
    nri: bool,
    /// How long the rollout may take
    #[arg(long)]
    timeout_seconds: u64,
}

pub async fn run(step: &Step, global: &Global) -> Result<Exit> {
    match step {
        Step::Copy { to } => {
            let copied = std::fs::copy("/proc/self/exe", to);
            copied.map(|_| Exit::Healthy).with_context(|| format!("cannot write {}", to.display()))
        }
        Step::PreDelete(args) => {
            let mut outcome = Outcome::default();
            let ending = args.pre_delete(&mut outcome).await;
            outcome.print(ID, ending, false, global.output)
        }
    }
}

impl Args {
    async fn pre_delete(&self, outcome: &mut Outcome) -> Result<()> {
        let Self { namespace, release, revision, .. } = self;
        let daemon_set = format!("daemonset/{}", self.daemon_set);
        // Helm marks what it has applied itself, and `helm template` does not print that mark.
        if !self.is_of_release(&daemon_set).await? {
            let message =
                format!("Helm did not apply {daemon_set}, so this is no `helm uninstall`");
            return Err(refusal(message, "delete this Job, and render with --no-hooks"));
        }
        outcome.findings = self.pods_of_class().await?;
        if outcome.findings.is_empty() {
            outcome.findings = self.objections_of_nodes().await?;
        }
        let is_fault = |finding: &Finding| finding.status > Status::Warn;
        if outcome.findings.iter().any(is_fault) {
            outcome.findings.retain(is_fault);
            let remedy = format!(
                "mend the above and uninstall again; to upgrade the release before that, first run \
                 `helm rollback {release} {revision} -n {namespace}`"
            );
            return Err(refusal("nothing was changed", remedy));
        }
        let (Some(handler), Some(patch)) = (&self.handler, &self.patch) else {
            outcome.conclude(ID, "no node requires the NRI plugin".to_owned());
            return Ok(());
        };

        self.text(&["patch", &daemon_set, "--patch", patch]).await?;
        note("removing the handler; if a node fails, the log of its `setup` container says why");
        let deadline = Duration::from_secs(self.timeout_seconds);
        successful(self.kubectl(&["rollout", "status", &daemon_set], deadline).await?)?;
        let late = self.pods_of_class().await?;
        if !late.is_empty() {
            outcome.findings = late;
            let message = "these pods were created during the removal, so the RuntimeClass stays";
            return Err(refusal(message, "mend the above and uninstall again"));
        }
        let class = format!("runtimeclass/{handler}");
        if self.is_of_release(&class).await? {
            self.text(&["delete", &class, "--wait=false"]).await?;
        }
        if !outcome.findings.is_empty() {
            let remedy = "delete them there once `cgward uninstall --check-unused` passes";
            outcome.warn(ID, "both programs stay on those nodes", remedy);
        }
        outcome.conclude(ID, format!("handler {handler} removed from containerd's files"));
        Ok(())
    }

    async fn is_of_release(&self, object: &str) -> Result<bool> {
        let owner = r"--output=jsonpath={.metadata.annotations.meta\.helm\.sh/release-name}";
        Ok(self.text(&["get", object, "--ignore-not-found", owner]).await? == self.release)
    }

    /// The cluster also knows the pods that wait for a node, or run on one without an agent.
    async fn pods_of_class(&self) -> Result<Vec<Finding>> {
        let Some(class) = &self.handler else { return Ok(Vec::new()) };
        let unfinished = "--field-selector=status.phase!=Succeeded,status.phase!=Failed";
        let columns = r#"--output=jsonpath={range .items[*]}{.spec.runtimeClassName} {.metadata.namespace}/{.metadata.name}{"\n"}{end}"#;
        let rows = self.text(&["get", "pods", "--all-namespaces", unfinished, columns]).await?;
        let rows = rows.lines().filter_map(|row| row.split_once(' '));
        let pods: Vec<&str> = rows.filter(|(its, _)| its == class).map(|(_, pod)| pod).collect();
        Ok(Vec::from_iter((!pods.is_empty()).then(|| stranding::of_handler(class, &pods))))
    }

    /// A node whose agent does not run is not asked: it loses no plugin, and its own `uninstall`
    /// makes the other checks when the rollout reaches it.
    async fn objections_of_nodes(&self) -> Result<Vec<Finding>> {
        let agents = format!(
            "--selector=app.kubernetes.io/name=cgward,app.kubernetes.io/instance={}",
            self.release
        );
        let columns = r#"--output=jsonpath={range .items[*]}{.metadata.name} {.spec.nodeName} {.status.containerStatuses[0].state.running.startedAt}{"\n"}{end}"#;
        let rows = self.text(&["get", "pods", &agents, columns]).await?;
        let running = rows.lines().filter_map(|row| {
            let [pod, node, _started] = row.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            Some(self.objections_of(pod, node))
        });
        stream::iter(running).buffered(NODES_AT_ONCE).try_concat().await
    }

    async fn objections_of(&self, pod: &str, node: &str) -> Result<Vec<Finding>> {
        #[derive(Deserialize)]
        struct Answer {
            findings: Vec<Finding>,
        }
        let of_handler = self.handler.as_deref().map(|handler| {
            let restart = self.restart.then_some("--restart");
            ["--dry-run", "--handler", handler].into_iter().chain(restart).collect()
        });
        let mut objections = Vec::new();
        for check in [self.nri.then(|| vec!["--check-agent"]), of_handler].into_iter().flatten() {
            let exec = ["exec", pod, "--container=agent", "--", "/usr/local/bin/cgward", "on-host"];
            let command = [&exec[..], &["--", "uninstall", "--output=json"], &check].concat();
            let output = self.kubectl(&command, CALL_DEADLINE).await?;
            let findings = match serde_json::from_slice::<Answer>(&output.stdout) {
                Ok(answer) => answer.findings,
                Err(_) => {
                    let said = String::from_utf8_lossy(&output.stderr);
                    let message = format!("its agent gave no answer: {}", said.trim());
                    let remedy = "bring the node back, or delete it from the cluster";
                    vec![Finding::new(ID, Status::Unknown, message).with_remedy(remedy)]
                }
            };
            let faults = findings.into_iter().filter(|finding| finding.status > Status::Pass);
            objections.extend(faults.map(|finding| Finding {
                message: format!("node {node}: {}", finding.message),
                ..finding
            }));
        }
        Ok(objections)
    }

    async fn text(&self, arguments: &[&str]) -> Result<String> {
        successful(self.kubectl(arguments, CALL_DEADLINE).await?)
    }

    async fn kubectl(&self, arguments: &[&str], deadline: Duration) -> Result<Output> {
        let mut kubectl = Command::new("kubectl");
        kubectl.arg(format!("--namespace={}", self.namespace)).args(arguments);
        let running = kubectl.stdin(Stdio::null()).kill_on_drop(true).output();
        let late = |_| {
            let verb = arguments.first().unwrap_or(&"");
            anyhow!("`kubectl {verb}` did not end within {} s", deadline.as_secs())
        };
        timeout(deadline, running).await.map_err(late)?.context(
            "cannot run kubectl; set cleanup.kubectlImage to an image that has it on its PATH",
        )
    }
}

fn successful(output: Output) -> Result<String> {
    ensure!(output.status.success(), "kubectl: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
