//! A real Prometheus on the host, which scrapes the agents through the API server's proxy, and
//! evaluates the chart's alerts.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::{Child, Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Cluster, deploy_dir};
use crate::cache::{Recipe, output_of};
use crate::trial::wait_until;

pub const PROMTOOL: Recipe = Recipe::new("promtool", &["recipes/promtool.sh"]);
const PROMETHEUS: Recipe = Recipe::new("prometheus", &["recipes/promtool.sh"]);

pub struct Prometheus {
    process: Child,
    address: SocketAddr,
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Prometheus {
    /// Returns once it has scraped each node's agent.
    pub fn watch(cluster: &Cluster) -> Result<Self> {
        let home = cluster.home.path();
        let view = ["config", "view", "--raw", "--output=json"];
        let access: Value = serde_json::from_str(&cluster.kubectl(&view)?)?;
        let server = &access["clusters"][0]["cluster"];
        let api = server["server"].as_str().and_then(|url| url.strip_prefix("https://"));
        // Debian builds it without Kubernetes' discovery. The labels are those of the chart's PodMonitor.
        let target = |node: &&str| {
            let path = format!(
                "/api/v1/namespaces/default/pods/{}:9643/proxy/metrics",
                cluster.agent_on(node)?
            );
            Ok(json!({"targets": [api], "labels": {"instance": node, "__metrics_path__": path}}))
        };
        let targets = cluster.nodes().iter().map(target).collect::<Result<Vec<_>>>()?;
        let config = json!({
            "global": {"scrape_interval": "30s", "scrape_timeout": "25s", "evaluation_interval": "15s"},
            "rule_files": [deploy_dir().join("prometheus/alerts.yaml")],
            "scrape_configs": [{
                "job_name": "cgward", "scheme": "https", "honor_labels": true,
                "authorization": {"credentials": access["users"][0]["user"]["token"]},
                "tls_config": {"ca_file": server["certificate-authority"]},
                "static_configs": targets,
            }],
        });
        fs::write(home.join("prometheus.json"), config.to_string())?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let process = Command::new(PROMETHEUS.build()?.join("prometheus"))
            .env_clear()
            .current_dir(home)
            .args(["--config.file=prometheus.json", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}"))
            .stderr(File::create(home.join("prometheus.log"))?)
            .spawn()?;
        let prometheus = Self { process, address };
        let scraped =
            || Ok(prometheus.query("up == 1").is_ok_and(|up| up.len() == cluster.nodes().len()));
        wait_until("Prometheus has scraped each agent", scraped)
            .with_context(|| fs::read_to_string(home.join("prometheus.log")).unwrap_or_default())?;
        Ok(prometheus)
    }

    /// Each series, with its `metric` and its `value`.
    pub fn query(&self, expression: &str) -> Result<Vec<Value>> {
        let mut promtool = Command::new(PROMTOOL.build()?.join("promtool"));
        promtool.env_clear().args(["query", "--format=json", "instant"]);
        let found = output_of(promtool.arg(format!("http://{}", self.address)).arg(expression))?;
        Ok(serde_json::from_str(&found)?)
    }

    /// `ALERT NODE` for each alert that has fired since it started.
    pub fn fired(&self) -> Result<BTreeSet<String>> {
        let alerts = self.query(r#"count_over_time(ALERTS{alertstate="firing"}[1d])"#)?;
        let brief = |alert: &Value| {
            ["alertname", "instance"]
                .map(|it| alert["metric"][it].as_str().unwrap_or("-"))
                .join(" ")
        };
        Ok(alerts.iter().map(brief).collect())
    }
}
