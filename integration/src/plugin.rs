//! cgward's NRI plugin in the guest, run by the agent's own unit.

use std::time::Duration;

use anyhow::Result;

use crate::trial::{Trial, wait_for, wait_until};

/// An emulated guest needs more than containerd's two seconds for a check now and then. The
/// scenarios that test the deadline itself keep the default.
pub const PATIENT: u32 = 20;
pub const DEFAULT_TIMEOUT: u32 = 2;

const METRICS: &str = "busybox wget -qO- http://127.0.0.1:9643/metrics";

/// Installs the agent's unit, which will start with these options.
pub fn set_up_agent(t: &Trial, options: &str) -> Result<()> {
    let unit = include_str!("../../deploy/cgward-agent.service");
    t.write("/etc/systemd/system/cgward-agent.service", unit)?;
    t.write("/etc/default/cgward-agent", format!("CGWARD_AGENT_OPTIONS={options}\n"))
}

/// Starts the agent anew, with its metrics where [`Plugin::metric`] reads them.
pub fn launch_agent(t: &Trial, options: &str) -> Result<()> {
    set_up_agent(t, &format!("--listen 127.0.0.1:9643 {options}"))?;
    // systemd refuses a sixth start within ten seconds, unless its count is reset.
    t.try_sh("systemctl reset-failed cgward-agent")?;
    t.sh("systemctl restart cgward-agent").map(drop)
}

pub fn wait_for_first_scan(t: &Trial) -> Result<()> {
    wait_until("the agent's first scan", || {
        Ok(Plugin(t).metric("cgward_last_scan_timestamp_seconds")? > Some(0.0))
    })
}

/// Restarts containerd with NRI, and with this much time for each answer of a plugin.
pub fn switch_nri_on(t: &Trial, timeout_seconds: u32) -> Result<()> {
    t.sh(switching_nri_on(timeout_seconds))?;
    t.wait_for_containerd()
}

pub fn switching_nri_on(timeout_seconds: u32) -> String {
    format!(
        r#"printf '[plugins."io.containerd.nri.v1.nri"]\ndisable = false\nplugin_request_timeout = "{timeout_seconds}s"\n' \
            >>/etc/containerd/config.toml
        systemctl restart containerd"#
    )
}

pub struct Plugin<'t>(pub &'t Trial);

impl Plugin<'_> {
    /// Switches NRI on, and starts the plugin as one that enforces.
    pub fn set_up(&self, timeout_seconds: u32) -> Result<()> {
        switch_nri_on(self.0, timeout_seconds)?;
        self.start(&format!("--nri-enforce --nri-timeout {timeout_seconds}"))
    }

    /// Returns once it is connected.
    pub fn start(&self, options: &str) -> Result<()> {
        self.launch(options)?;
        self.wait_until_connected()
    }

    pub fn launch(&self, options: &str) -> Result<()> {
        launch_agent(self.0, &format!("--nri {options}"))
    }

    pub fn stop(&self) -> Result<()> {
        self.0.sh("systemctl stop cgward-agent").map(drop)
    }

    pub fn wait_until_connected(&self) -> Result<()> {
        wait_until("the plugin is connected", || {
            Ok(self.metric("cgward_nri_connected")? == Some(1.0))
        })
    }

    pub fn waits_for(&self, reason: &str) -> Result<bool> {
        Ok(self.metric(&format!(r#"cgward_nri_waiting{{reason="{reason}"}}"#))? == Some(1.0))
    }

    pub fn log(&self) -> Result<String> {
        self.0.sh("journalctl --unit cgward-agent --output cat")
    }

    /// `count` leaves out the sandboxes.
    pub fn wait_until_adopted(&self, count: usize) -> Result<()> {
        wait_for(Duration::from_secs(900), "all are adopted", || {
            Ok(self.0.sh("ls /run/cgward/nri/containers/*/cgward.json | wc -l")?
                == count.to_string())
        })
    }

    /// `None` while the agent does not answer, or has no such series.
    pub fn metric(&self, series: &str) -> Result<Option<f64>> {
        let metrics = self.0.try_sh(METRICS)?.stdout;
        Ok(metrics.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()))
    }
}
