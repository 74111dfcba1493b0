//! cgward reads containerd's configuration files as containerd does.

use std::collections::BTreeMap;

use super::{CONTAINERD_CONFIG, having};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[Scenario::single("doctor/handlers", handlers)
    .on(&["containerd-2"])
    .long_on(&["v2", "v2-252"])];

/// The default handler's name, each handler's type and driver, and the answer to the kubelet.
type Loaded = (String, BTreeMap<String, (String, bool)>, Option<String>);

const RUNC: &str = "io.containerd.runc.v2";

fn handlers(t: &Trial) -> Result<()> {
    let version = t.cgward("doctor")?.json["node"]["containerd"]["version"].clone();
    let version = version.as_str().context("no version")?;
    t.write("/etc/systemd/system/containerd.service.d/once.conf", "[Service]\nRestart=no\n")?;
    t.sh("systemctl daemon-reload")?;
    let mut random = fastrand::Rng::with_seed(7);
    let (rounds, mut refused) = (t.scale(2, 30), 0);
    let mut differences = Vec::new();
    for round in 0..rounds {
        let tree = random_tree(&mut random, version.starts_with('2'));
        t.sh(format!("rm -rf /etc/containerd; mkdir -p /etc/containerd/conf.d\n{tree}"))?;
        let (computed, loaded) = (computed(t, version)?, loaded(t)?);
        refused += usize::from(loaded.is_none());
        let same = ensure_eq(&format!("the handlers of tree {round}:\n{tree}"), computed, loaded);
        differences.extend(same.err().map(|error| error.to_string()));
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    t.note(format!("containerd {version}: {rounds} trees, {refused} of them refused"));
    ensure!(refused < rounds, "containerd refused every tree");
    Ok(())
}

/// `None` if containerd does not come up with CRI.
fn loaded(t: &Trial) -> Result<Option<Loaded>> {
    if t.try_sh("systemctl reset-failed containerd; systemctl restart containerd")?.code != 0 {
        return Ok(None);
    }
    let mut info = None;
    wait_until("CRI answers, or is not there", || {
        let answer = t.cri.crictl_json(&["info"]);
        let is_absent = answer.as_ref().is_err_and(|e| format!("{e:#}").contains("Unimplemented"));
        info = answer.ok();
        Ok(info.is_some() || is_absent)
    })?;
    let Some(config) = info.as_ref().map(|info| &info["config"]["containerd"]) else {
        return Ok(None);
    };
    let runtimes = config["runtimes"].as_object().context("no runtimes")?.iter();
    let handlers = runtimes.map(|(name, runtime)| {
        let kind = runtime["runtimeType"].as_str().unwrap_or_default().to_owned();
        let is_systemd = kind == RUNC && runtime["options"]["SystemdCgroup"] == true;
        (name.clone(), (kind, is_systemd))
    });
    let told = t.cri.crictl(&["runtime-config"]).ok();
    let told = told.and_then(|text| Some(text.split_whitespace().last()?.to_lowercase()));
    Ok(Some((
        config["defaultRuntimeName"].as_str().unwrap_or_default().into(),
        handlers.collect(),
        told,
    )))
}

fn computed(t: &Trial, version: &str) -> Result<Option<Loaded>> {
    let report = t.cgward(&format!("doctor --sysroot / --containerd-version {version}"))?;
    let node = &report.json["node"];
    let handlers = node["handlers"].as_array().context("no handlers")?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let Some(default) = handlers.iter().find(|handler| handler["default"] == true) else {
        ensure_eq(
            "failures of containerd-config",
            having(&report, "containerd-config", "fail").len(),
            1,
        )?;
        return Ok(None);
    };
    let handlers = handlers.iter().map(|handler| {
        (text(&handler["name"]), (text(&handler["runtime_type"]), handler["driver"] == "systemd"))
    });
    let told = node["containerd"]["tells_kubelet"].as_str().map(str::to_owned);
    Ok(Some((text(&default["name"]), handlers.collect(), told)))
}

/// A script that writes a root file and three others, which import one another in various ways.
fn random_tree(random: &mut fastrand::Rng, is_containerd_2: bool) -> String {
    const IMPORTS: [&str; 6] = [
        r#"["/etc/containerd/conf.d/*.toml"]"#,
        r#"["conf.d/*.toml", "more.toml"]"#,
        r#"["conf.d/b.toml", "./conf.d/../conf.d/a.toml"]"#,
        r#"["more.toml", "/etc/containerd/none/*.toml"]"#,
        r#"["conf.d/b.toml", "config.toml"]"#,
        "[]",
    ];
    let formats: &[u8] = if is_containerd_2 { &[0, 2, 2, 3, 3, 4] } else { &[0, 2, 2, 2, 3] };
    let root_format = formats[random.usize(..formats.len())];
    let mut script = String::new();
    for path in [CONTAINERD_CONFIG, "conf.d/a.toml", "conf.d/b.toml", "more.toml"] {
        let is_root = path == CONTAINERD_CONFIG;
        let is_odd = !is_root && random.u8(..5) == 0;
        let format = if is_odd { formats[random.usize(..formats.len())] } else { root_format };
        let mut text = if format == 0 { String::new() } else { format!("version = {format}\n") };
        if is_root {
            text += &format!("imports = {}\n", IMPORTS[random.usize(..IMPORTS.len())]);
        } else if path.ends_with("b.toml") && random.bool() {
            text += "imports = ['../more.toml']\n";
        }
        text += &random_plugin(random, format, is_containerd_2);
        let text = match random.u8(..16) {
            0 => format!("\u{feff}{text}"),
            1..4 => text.replace('\n', "\r\n"),
            4 if random.bool() => text.replace("version = 2", "version = '2'"),
            _ => text,
        };
        script += &format!("cd /etc/containerd; printf %s {} >{path}\n", quote(text));
    }
    script
}

fn random_plugin(random: &mut fastrand::Rng, format: u8, is_containerd_2: bool) -> String {
    const PLUGINS: [&str; 3] =
        ["cri", "\"io.containerd.grpc.v1.cri\"", "'io.containerd.cri.v1.runtime'"];
    let fitting = match format {
        0 => 0,
        2 => 1,
        _ if is_containerd_2 => 2,
        _ => 1,
    };
    let plugin = PLUGINS[if random.u8(..6) == 0 { random.usize(1..3) } else { fitting }];
    if random.u8(..6) == 0 {
        return "# nothing for CRI\n".to_owned();
    }
    let mut names = vec!["alpha", "runc", "zeta"];
    names.retain(|name| random.u8(..6) < if *name == "runc" { 5 } else { 3 });
    let mut text = format!("[plugins.{plugin}.containerd]\n");
    if let Some(name) = names.last().filter(|_| random.u8(..3) == 0) {
        text += &format!("default_runtime_name = '{name}'\n");
    }
    for name in names {
        let kind = if random.u8(..6) == 0 { "io.containerd.kata.v2" } else { RUNC };
        let table = format!("plugins.{plugin}.containerd.runtimes.{name}");
        text += &format!("[{table}] # note\nruntime_type = \"{kind}\"\n");
        let is_systemd = random.bool();
        text += &match random.u8(..6) {
            0 => String::new(),
            1 => format!("[{table}.options]\n"),
            2 => format!("options = {{ 'SystemdCgroup' = {is_systemd} }}\n"),
            3 => format!("options.SystemdCgroup = {is_systemd}\n"),
            _ => format!("[{table}.options]\n  SystemdCgroup = {is_systemd}\n"),
        };
    }
    text
}
