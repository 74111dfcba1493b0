//! critest, the CRI conformance suite, in parts that each hold the guest for a few minutes.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cache;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    part(Scenario::regression("conformance/containers", |t| critest(t, CONTAINERS, &[OOM]))),
    part(Scenario::regression("conformance/namespaces", |t| critest(t, NAMESPACES, &[]))),
    part(Scenario::regression("conformance/security", |t| critest(t, SECURITY, &[NAMESPACES]))),
    part(Scenario::regression("conformance/rest", |t| critest(t, ".", &[CONTAINERS, SECURITY]))),
    // The stock shim passes this one only when it wins a race with systemd.
    part(Scenario::fault("conformance/oom-killed", |t| critest(t, OOM, &[]))),
];

const CONTAINERS: &str = r"\[k8s.io\] Container ";
const SECURITY: &str = "Security Context";
const NAMESPACES: &str = "Security Context (NamespaceOption|SeccompProfilePath|UserNamespaces)";
const OOM: &str = "OOMKilled";
/// These pull from a registry, and never reach a shim.
const NEEDS_A_REGISTRY: &str = "Image Manager|Image Consistency";

const fn part(scenario: Scenario) -> Scenario {
    scenario.needs(&[cache::CRITEST]).long_on(&["v2", "containerd-2", "v1"])
}

fn critest(t: &Trial, focus: &str, skipped: &[&str]) -> Result<()> {
    t.sh(include_str!("../../guest/tools/critest-images.sh"))?;
    if !t.is_stock() {
        // No spec can then pass by way of the default handler.
        t.sh("chmod -x /usr/bin/containerd-shim-runc-v2")?;
    }
    let script = r#"cd /lab/critest
        ln -f critest critest.test
        ./ginkgo --procs 2 --no-color --json-report report.json --focus "$1" --skip "$2" critest.test -- \
            -runtime-endpoint unix:///run/containerd/containerd.sock -runtime-handler "$3" >log 2>&1
        jq -c '[.[].SpecReports[] | select(.LeafNodeType == "It") | {state: .State,
            name: (.ContainerHierarchyTexts + [.LeafNodeText] | join(" ")), why: .Failure.Message}]' \
            report.json || { tail log; exit 1; }"#;
    let skipped = [skipped, &[NEEDS_A_REGISTRY]].concat().join("|");
    // containerd 2 offers user namespaces and recursive read-only mounts only with a newer runc.
    let runtime = if t.node.name == "containerd-2" { Runtime::Runc14 } else { Runtime::Runc };
    let handler = format!("{}-systemd-{runtime}", t.shim);
    let patient = t.with_patience(Duration::from_secs(1800));
    let report = patient.capture(script, &[focus, &skipped, &handler], &[])?.success("critest")?;
    let specs: Vec<Value> = serde_json::from_str(&report)?;

    let (mut passed, mut failed) = (0, Vec::new());
    let mut inapplicable = BTreeMap::<_, u32>::new();
    for spec in &specs {
        let name = spec["name"].as_str().unwrap_or_default();
        match (spec["state"].as_str(), spec["why"].as_str()) {
            (Some("passed"), _) => passed += 1,
            (Some("skipped"), None) => {}
            (Some("skipped"), Some(why)) => *inapplicable.entry(why).or_default() += 1,
            (_, why) => failed.push(format!("{name}: {:.700}", why.unwrap_or_default())),
        }
    }
    t.note(format!(
        "{passed} specs passed and {} failed, of the suite's {}",
        failed.len(),
        specs.len()
    ));
    for (why, count) in inapplicable {
        t.note(format!("critest skipped {count}: {why}"));
    }
    ensure!(failed.is_empty(), "{}", failed.join("\n"));
    ensure!(passed > 0, "no spec matches {focus}");
    Ok(())
}
