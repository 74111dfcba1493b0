//! A container's `config.json`, through the whole plan, on each kind of node.

use cgward_policy::config::Config;
use cgward_policy::node::{Ancestry, Node, Systemd};
use cgward_policy::plan::{ContainerPlan, PlanContext};
use cgward_policy::rules::placement::place;
use cgward_policy::spec::Spec;
use cgward_policy::verdict::{Judge, RuleRefusal};
use cgward_policy::{CgroupVersion, Driver};

pub fn fuzz(input: &[u8]) {
    let _ = cgward_shim::spec::Spec::parse(input);
    let _ = cgward_shim::spec::process_with_terminal(input, true);
    let Ok(spec) = Spec::parse(input) else { return };
    for (cgroup, systemd) in [
        (CgroupVersion::V1, Systemd::Version(219)),
        (CgroupVersion::V1, Systemd::Version(252)),
        (CgroupVersion::V2, Systemd::Version(257)),
        (CgroupVersion::V2, Systemd::Absent),
    ] {
        match plan(&spec, &Node::new(cgroup, systemd)) {
            Ok(plan) => {
                assert!(plan.files().keys().all(|name| !name.contains('/')), "a path as a file");
                if let Ok(edited) = plan.edits.apply_to_spec(input) {
                    assert!(Spec::parse(&edited).is_ok(), "an edit broke the spec");
                }
            }
            Err(refusal) => assert!(!refusal.to_string().contains('\n'), "{refusal:?}"),
        }
    }
}

fn plan(spec: &Spec, node: &Node) -> Result<ContainerPlan, RuleRefusal> {
    let mut judge = Judge::new(Config::default());
    let placement = place(&spec.cgroups_path, Driver::Systemd, None, node, &mut judge)?;
    let mut names = placement.location.iter().flat_map(|location| location.path.split('/'));
    assert!(!names.any(|name| name == ".."), "{placement:?} leaves its parent");
    let resources = spec.resources.typed().unwrap_or_default();
    let context = PlanContext {
        node,
        ancestry: &Ancestry::default(),
        placement: &placement,
        runtime_is_crun: false,
    };
    let plan =
        ContainerPlan::for_create(&resources, &spec.annotated_properties, context, &mut judge)?;
    let updated = plan.for_update(&resources, context, &mut judge)?;
    assert_eq!(updated.files(), plan.files(), "sending the same resources again changed them");
    Ok(plan)
}
