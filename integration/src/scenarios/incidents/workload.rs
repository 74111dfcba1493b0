//! A pod of one container, from the real kubelet on the `cluster` node and from crictl elsewhere.

use crate::cluster::Cluster;
use crate::prelude::*;
use crate::scenarios::cluster::{hold_still, install, pod};
use crate::trial::Report;

const TAKE_ORDERS: &str =
    r#"mkfifo /tmp/orders; while :; do read -r order </tmp/orders && eval "$order"; done"#;

#[derive(Clone, Copy, Default)]
pub struct Wish<'a> {
    pub name: &'a str,
    pub mebibytes: Option<i64>,
    pub millicores: Option<i64>,
    /// Of 2 MiB each, which it can allocate below `/huge`.
    pub huge_pages: Option<i64>,
    /// JSON that is merged into CRI's configuration of the container. A kubelet does not get it.
    pub with: &'a str,
}

/// Starts pods.
pub struct Site<'t> {
    t: &'t Trial,
    shim: Shim,
    pub cluster: Option<Cluster<'t>>,
}

pub struct Workload<'t> {
    t: &'t Trial,
    /// As `NAMESPACE/POD`.
    pub name: String,
    pub id: String,
    pub pid: u64,
    pub own: Cgroup<'t>,
    pub pod: Cgroup<'t>,
    pub class: Cgroup<'t>,
    pub kubepods: Cgroup<'t>,
}

impl<'t> Site<'t> {
    /// Under the trial's shim.
    pub fn of(t: &'t Trial) -> Result<Self> {
        Self::under(t, t.shim)
    }

    pub fn under(t: &'t Trial, shim: Shim) -> Result<Self> {
        let cluster = t.node.control_plane().map(|_| Cluster::of(t)).transpose()?;
        if let Some(cluster) = &cluster {
            install(t, cluster, shim == Shim::Cgward)?;
        }
        Ok(Self { t, shim, cluster })
    }

    /// Each container runs what [`Workload::run`] gives it.
    pub fn start<const N: usize>(&self, wishes: [Wish; N]) -> Result<[Workload<'t>; N]> {
        match &self.cluster {
            Some(cluster) => cluster.run(&wishes.map(|wish| self.manifest(wish)))?,
            None => drop(in_parallel(2, wishes, |wish| self.through_cri(wish))?),
        }
        let found = wishes.iter().map(|wish| Workload::find(self.t, wish.name));
        found.collect::<Result<Vec<_>>>()?.try_into().ok().context("a pod for each wish")
    }

    fn manifest(&self, wish: Wish) -> Value {
        let mut limits = serde_json::Map::new();
        limits.extend(wish.mebibytes.map(|it| ("memory".into(), json!(format!("{it}Mi")))));
        limits.extend(wish.millicores.map(|it| ("cpu".into(), json!(format!("{it}m")))));
        limits.extend(
            wish.huge_pages.map(|it| ("hugepages-2Mi".into(), json!(format!("{}Mi", 2 * it)))),
        );
        // With a request of its own every such pod is Burstable, as crictl's are.
        let resources = json!({"limits": limits, "requests": {"cpu": "10m"}});
        let mut pod = pod(wish.name, (self.shim == Shim::Cgward).then_some("cgward"), resources);
        pod["spec"]["containers"][0]["command"][2] = json!(TAKE_ORDERS);
        if wish.huge_pages.is_some() {
            pod["spec"]["volumes"] = json!([{"name": "huge", "emptyDir": {"medium": "HugePages"}}]);
            pod["spec"]["containers"][0]["volumeMounts"] =
                json!([{"name": "huge", "mountPath": "/huge"}]);
        }
        pod
    }

    fn through_cri(&self, wish: Wish) -> Result<()> {
        let mut pod = self
            .t
            .pod()
            .shim(self.shim)
            .with(json!({"metadata": {"name": wish.name, "namespace": "default"}}));
        if let Some(mebibytes) = wish.mebibytes {
            pod = pod.memory(mebibytes * MIB);
        }
        if let Some(millicores) = wish.millicores {
            pod = pod.cpu(millicores * 100, 100_000);
        }
        let pod = pod.run()?;
        let mut app =
            pod.container().name("app").sh(TAKE_ORDERS).memory(wish.mebibytes.unwrap_or(0) * MIB);
        if let Some(millicores) = wish.millicores {
            app = app.cpu(millicores * 100, 100_000);
        }
        if wish.huge_pages.is_some() {
            app = app.with(
                json!({"mounts": [{"container_path": "/huge", "host_path": "/dev/hugepages"}]}),
            );
        }
        if !wish.with.is_empty() {
            app = app.with(serde_json::from_str(wish.with)?);
        }
        app.run().map(drop)
    }

    /// Stops a real kubelet's rewriting of the QoS classes, and keeps its process, until the trial ends.
    pub fn hold_still(&self) -> Result<()> {
        self.cluster.as_ref().map_or(Ok(()), |_| hold_still(self.t))
    }
}

impl<'t> Workload<'t> {
    pub fn find(t: &'t Trial, name: &str) -> Result<Self> {
        let id = t.cri.crictl(&[
            "ps",
            "--quiet",
            "--label",
            &format!("io.kubernetes.pod.name={name}"),
        ])?;
        let pid = t.cri.crictl_json(&["inspect", &id])?["info"]["pid"].as_u64().context("a pid")?;
        let own = Cgroup::of_process(t, pid.try_into()?)?;
        let above = |it: &Cgroup| Cgroup::at(t, it.path.rsplit_once('/').unwrap_or_default().0);
        let pod = above(&own);
        let class = above(&pod);
        let this = Self {
            t,
            name: format!("default/{name}"),
            id,
            pid,
            kubepods: above(&class),
            own,
            pod,
            class,
        };
        wait_until("the container takes orders", || {
            Ok(t.try_sh(format!("test -p {}", this.file("orders")))?.code == 0)
        })?;
        Ok(this)
    }

    pub fn file(&self, name: &str) -> String {
        format!("/proc/{}/root/tmp/{name}", self.pid)
    }

    /// Gives the container's first process a line of shell, and does not wait for it to end.
    pub fn run(&self, line: &str) -> Result<()> {
        self.t.sh_with(r#"echo "$2" >"$1""#, &[&self.file("orders"), line]).map(drop)
    }

    /// As [`Self::run`], and returns the line's exit code.
    pub fn complete(&self, line: &str) -> Result<String> {
        self.t.sh(format!("rm -f {}", self.file("code")))?;
        self.run(&format!("{line}; echo $? >/tmp/code"))?;
        let mut code = String::new();
        wait_until(line, || {
            code = self.t.read_optional(self.file("code"))?.unwrap_or_default();
            Ok(!code.is_empty())
        })?;
        Ok(code)
    }

    /// To each of its processes. One may have ended meanwhile.
    pub fn signal(&self, name: &str) -> Result<()> {
        self.t.try_sh(format!("kill -{name} $(cat {})", self.own.path_of("cgroup.procs"))).map(drop)
    }

    pub fn wait_for_exit(&self) -> Result<()> {
        let is_running = || anyhow::Ok(self.t.cri.crictl(&["ps", "--quiet"])?.contains(&self.id));
        wait_until(&format!("{} has exited", self.name), || Ok(!is_running()?))
    }

    pub fn why(&self) -> Result<Report> {
        self.t.cgward(&format!("why {}", self.name))
    }
}

pub fn set_property(t: &Trial, cgroup: &Cgroup, assignment: &str) -> Result<()> {
    let unit = cgroup.path.rsplit('/').next().unwrap_or_default();
    t.sh(format!("exec systemctl set-property --runtime {unit} {assignment}")).map(drop)
}

/// The findings with one of these statuses, each as the given fields with spaces between them.
pub fn brief(report: &Report, statuses: &[&str], fields: &[&str]) -> Vec<String> {
    let wanted =
        report.findings().iter().filter(|it| statuses.iter().any(|status| it["status"] == *status));
    let line = |finding: &Value| {
        fields
            .iter()
            .map(|field| finding[field].as_str().unwrap_or("-"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let mut lines: Vec<_> = wanted.map(line).collect();
    lines.sort();
    lines
}
