//! `cgward explain`: the plan that the shim makes for a spec, without applying it.

mod source;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use cgward_guard::ancestry;
use cgward_host::config::{in_effect, load};
use cgward_host::{Host, LiveHost};
use cgward_policy::finding::{Finding, one_line};
use cgward_policy::node::{Ancestry, Node, Systemd};
use cgward_policy::path::form_of;
use cgward_policy::plan::{ContainerPlan, PlanContext};
use cgward_policy::rules::delegation::Enable;
use cgward_policy::rules::placement::{Placement, place};
use cgward_policy::verdict::{Judge, Note};
use cgward_policy::{CgroupVersion, Driver};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;

use crate::exit::{Exit, Misuse};
use crate::options::Global;
use crate::report::note_text;
use crate::report::{Report, Reported};
use crate::vantage::Needs;

/// What `--cgroup` alone describes.
const RECENT_SYSTEMD: Systemd = Systemd::Version(257);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A config.json (- for standard input), a bundle, or a running container's id
    spec: PathBuf,
    /// Plan for another node, with this cgroup version [default with --systemd: v2 from 244 on, else v1]
    #[arg(long, value_name = "VERSION", value_parser = PossibleValuesParser::new(["v1", "v2"])
          .map(|name| if name == "v1" { CgroupVersion::V1 } else { CgroupVersion::V2 }))]
    cgroup: Option<CgroupVersion>,
    /// Plan for another node, with this systemd [default with --cgroup: 257]
    #[arg(long, value_name = "VERSION|none", value_parser = systemd_version)]
    systemd: Option<Systemd>,
    /// The handler's SystemdCgroup option [default: the bundle's, else what suits the spec]
    #[arg(long, value_name = "BOOL")]
    systemd_cgroup: Option<bool>,
    /// Use these rules [default: /etc/cgward/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn systemd_version(text: &str) -> Result<Systemd, &'static str> {
    if text == "none" {
        Ok(Systemd::Absent)
    } else {
        text.parse().map(Systemd::Version).map_err(|_| "give a number such as 252, or none")
    }
}

impl Args {
    pub fn needs(&self) -> Needs {
        if source::as_id(&self.spec).is_some() {
            Needs::Node
        } else if self.spec.exists() || self.config.as_ref().is_some_and(|file| file.exists()) {
            Needs::Nothing
        } else {
            Needs::NodeIfInReach
        }
    }

    fn described_node(&self) -> Option<Node> {
        let systemd = self.systemd.or(self.cgroup.map(|_| RECENT_SYSTEMD))?;
        let usual = if matches!(systemd, Systemd::Version(..244)) {
            CgroupVersion::V1
        } else {
            CgroupVersion::V2
        };
        Some(Node::new(self.cgroup.unwrap_or(usual), systemd))
    }

    /// Without `--config`, the plan follows the same configuration as the shim.
    fn judge(&self) -> Result<Judge, Misuse> {
        match &self.config {
            Some(path) if !path.exists() => {
                Err(Misuse(format!("{}: no such file", path.display())))
            }
            Some(path) => load(path).map(Judge::new).map_err(|error| Misuse(error.to_string())),
            None => Ok(in_effect(&LiveHost::TOOL).judge()),
        }
    }
}

impl Reported for Note {
    fn finding(&self) -> &Finding {
        &self.finding
    }

    fn finding_mut(&mut self) -> &mut Finding {
        &mut self.finding
    }
}

#[derive(Serialize)]
struct Explained {
    driver: Driver,
    /// Where the container goes; null where the runtime decides.
    cgroup: Option<String>,
    unit: Option<String>,
    enable_controllers: Vec<Enable>,
    /// Beyond those that the runtime sets.
    unit_properties: BTreeMap<&'static str, u64>,
    cgroup_files: BTreeMap<String, String>,
    refusal: Option<String>,
}

pub async fn run(args: Args, global: &Global) -> anyhow::Result<Exit> {
    let mut judge = args.judge()?;
    let source = source::find(&args.spec, global).await?;
    let spec = &source.spec;
    let resources = spec.resources.typed();
    let resources = resources
        .map_err(|error| Misuse(format!("{}: linux.resources: {error}", args.spec.display())))?;
    let described = args.described_node();
    let node = match described {
        Some(node) => node,
        // The shim runs as root, whoever asks about it.
        None => Node { rootless: false, ..LiveHost::TOOL.describe(true).await? },
    };
    let suiting =
        form_of(&spec.cgroups_path, Driver::Cgroupfs).filter(|_| node.systemd != Systemd::Absent);
    let handler = args
        .systemd_cgroup
        .map(Driver::from_systemd_cgroup)
        .or(source.handler)
        .or(suiting)
        .unwrap_or(Driver::Cgroupfs);

    let mut placement = Placement::unchecked(handler);
    let planned = place(&spec.cgroups_path, handler, None, &node, &mut judge).and_then(|placed| {
        placement = placed;
        let ancestry = match described {
            Some(_) => Ancestry::default(),
            None => {
                ancestry::observe(&LiveHost::TOOL, placement.location.as_ref(), &resources, &node)
            }
        };
        ContainerPlan::for_create(
            &resources,
            &spec.annotated_properties,
            PlanContext {
                node: &node,
                ancestry: &ancestry,
                placement: &placement,
                runtime_is_crun: false,
            },
            &mut judge,
        )
    });
    let refusal = planned.as_ref().err().map(ToString::to_string);
    let plan = planned.unwrap_or_default();
    // A running container keeps what was decided when it started.
    let in_force = source
        .state
        .filter(|_| described.is_none() && args.config.is_none() && args.systemd_cgroup.is_none());
    let explained = Explained {
        driver: in_force.as_ref().map_or(placement.driver, |state| state.driver),
        unit: placement.unit().map(str::to_owned),
        cgroup: placement.location.map(|location| location.path),
        cgroup_files: in_force.map_or_else(|| plan.files(), |state| state.cgroup_files),
        enable_controllers: plan.enable,
        unit_properties: plan.edits.properties.into_iter().collect(),
        refusal,
    };
    Report::new(judge.into_notes(), explained).print(global.output, |report| text(&node, report))
}

fn text(node: &Node, report: &Report<Note, Explained>) -> String {
    let plan = &report.extra;
    if let Some(refusal) = &plan.refusal {
        return format!("The container would be refused:\n{refusal}\n");
    }
    let systemd = match node.systemd {
        Systemd::Absent => "no systemd".to_owned(),
        Systemd::Version(version) => format!("systemd {version}"),
        Systemd::Unversioned => "systemd of unknown version".to_owned(),
    };
    let mut rows = vec![
        ("Node", format!("cgroup {}, {systemd}", node.cgroup)),
        ("Driver", plan.driver.to_string()),
    ];
    rows.push((
        "Cgroup",
        plan.cgroup.clone().unwrap_or_else(|| "chosen by the runtime".to_owned()),
    ));
    rows.extend(
        plan.enable_controllers
            .iter()
            .map(|step| ("Enable", format!("{} in {}", step.controllers.join(", "), step.path))),
    );
    rows.extend(
        plan.unit_properties.iter().map(|(name, value)| ("Unit", format!("{name}={value}"))),
    );
    let width = plan.cgroup_files.keys().map(String::len).max().unwrap_or_default();
    rows.extend(
        plan.cgroup_files.iter().map(|(name, value)| ("Files", format!("{name:width$}  {value}"))),
    );

    let (mut text, mut last) = (String::new(), "");
    for (label, value) in rows {
        let _ = writeln!(text, "{:8}{}", if label == last { "" } else { label }, one_line(&value));
        last = label;
    }
    let notes: String = report.findings.iter().map(note_text).collect();
    format!("{text}\n{}", if notes.is_empty() { "Nothing to repair.\n" } else { &notes })
}
