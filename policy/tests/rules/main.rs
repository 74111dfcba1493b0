//! The rules, from a spec and a described node to a plan.

mod bandwidth;
mod config;
mod delegation;
mod drift;
mod durability;
mod levels;
mod manual;
mod memory_shrink;
mod mount_options;
mod paths;
mod startable;
mod values;

use cgward_policy::bandwidth::Bandwidth;
use cgward_policy::config::Config;
use cgward_policy::node::{Ancestry, Ceiling, Node, Systemd};
use cgward_policy::plan::{ContainerPlan, PlanContext};
use cgward_policy::rules::placement::{Placement, place};
use cgward_policy::spec::Spec;
use cgward_policy::verdict::{Judge, RuleRefusal};
use cgward_policy::{CgroupVersion, Driver};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const SLICE_PATH: &str = "kubepods-pod1.slice:cri-containerd:abc";

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}

/// A node, a handler and a configuration.
#[derive(Clone, Debug)]
struct Bench {
    node: Node,
    ancestry: Ancestry,
    handler: Driver,
    path: &'static str,
    config: &'static str,
    crun: bool,
}

#[derive(Debug)]
struct Planned {
    placement: Placement,
    plan: ContainerPlan,
    /// Each note as `RULE ACTION`.
    notes: Vec<String>,
    /// The spec as the runtime gets it.
    spec: Value,
}

impl Bench {
    fn new(cgroup: CgroupVersion, systemd: u32) -> Self {
        let node = Node::new(cgroup, Systemd::Version(systemd));
        Self {
            node,
            ancestry: Ancestry::default(),
            handler: Driver::Systemd,
            path: SLICE_PATH,
            config: "",
            crun: false,
        }
    }

    fn cgroupfs(self) -> Self {
        Self { handler: Driver::Cgroupfs, path: "/kubepods/pod1/abc", ..self }
    }

    fn under(mut self, bandwidth: Option<Bandwidth>) -> Self {
        self.ancestry.cpu_ceiling =
            bandwidth.map(|bandwidth| Ceiling { path: "/pod".into(), bandwidth });
        self
    }

    fn judge(&self) -> Judge {
        Judge::new(Config::parse(self.config.as_bytes()).unwrap())
    }

    fn context<'a>(&'a self, placement: &'a Placement) -> PlanContext<'a> {
        PlanContext {
            node: &self.node,
            ancestry: &self.ancestry,
            placement,
            runtime_is_crun: self.crun,
        }
    }

    fn create(&self, resources: Value) -> Result<Planned, RuleRefusal> {
        self.plan(&json!({"linux": {"cgroupsPath": self.path, "resources": resources}}))
    }

    fn plan(&self, document: &Value) -> Result<Planned, RuleRefusal> {
        let bytes = document.to_string().into_bytes();
        let (spec, mut judge) = (Spec::parse(&bytes).unwrap(), self.judge());
        let placement = place(&spec.cgroups_path, self.handler, None, &self.node, &mut judge)?;
        let context = self.context(&placement);
        let plan = ContainerPlan::for_create(
            &spec.resources.typed().unwrap(),
            &spec.annotated_properties,
            context,
            &mut judge,
        )?;
        let spec = serde_json::from_slice(&plan.edits.apply_to_spec(&bytes).unwrap()).unwrap();
        let notes = judge
            .into_notes()
            .iter()
            .map(|note| format!("{} {}", note.finding.id, note.action))
            .collect();
        Ok(Planned { placement, plan, notes, spec })
    }

    fn update(&self, earlier: &Planned, resources: Value) -> Result<ContainerPlan, RuleRefusal> {
        let context = self.context(&earlier.placement);
        earlier.plan.for_update(
            &serde_json::from_value(resources).unwrap(),
            context,
            &mut self.judge(),
        )
    }
}

fn cpu(quota: u64, period: u64) -> Value {
    json!({"cpu": {"quota": quota, "period": period}})
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(
    outcome: Result<T, RuleRefusal>,
    rule: &str,
    details: &[&str],
) {
    let line = outcome.unwrap_err().to_string();
    assert!(line.starts_with(&format!("cgward: {rule}: ")) && !line.contains('\n'), "{line}");
    assert!(details.iter().all(|detail| line.contains(detail)), "{line}");
}
