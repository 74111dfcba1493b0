//! critest, the CRI conformance suite, in parts that each hold the guest for a few minutes.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cache::{self, Recipe};
use crate::plugin::switch_nri_on;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    part(Scenario::regression("conformance/containers", |t| critest(t, CONTAINERS, &[OOM]))),
    part(Scenario::regression("conformance/namespaces", |t| critest(t, NAMESPACES, &[]))),
    part(Scenario::regression("conformance/security", |t| critest(t, SECURITY, &[NAMESPACES]))),
    part(Scenario::regression("conformance/rest", rest)),
    Scenario::single("conformance/unknown-ids", unknown_ids)
        .needs(&[cache::CRITEST])
        .long_on(&["v1"]),
    // The stock shim passes this spec or fails it by chance; `oom/fast` repeats the race to show that.
    part(Scenario::single("conformance/oom-killed", |t| critest(t, OOM, &[]))).with_plugin_on(&[]),
    newest(Scenario::regression("conformance/newest/containers", |t| {
        critest(t, CONTAINERS, &[OOM])
    })),
    newest(Scenario::regression("conformance/newest/namespaces", |t| critest(t, NAMESPACES, &[]))),
    newest(Scenario::regression("conformance/newest/security", |t| {
        critest(t, SECURITY, &[NAMESPACES])
    })),
    newest(Scenario::regression("conformance/newest/nri", nri)),
    newest(Scenario::regression("conformance/newest/rest", rest)),
    newest(Scenario::single("conformance/newest/oom-killed", |t| critest(t, OOM, &[]))),
];

const CONTAINERS: &str = r"\[k8s.io\] Container ";
const SECURITY: &str = "Security Context";
const NAMESPACES: &str = "Security Context (NamespaceOption|SeccompProfilePath|UserNamespaces)";
const NRI: &str = r"\[k8s.io\] NRI ";
const OOM: &str = "OOMKilled";
/// containerd 1.6 fails these by itself.
const UNKNOWN_IDS: &str = "Idempotence Stop.* if not found";
/// These pull from a registry, and never reach a shim.
const NEEDS_A_REGISTRY: &str = "Image (Manager|Consistency|Identifier)";

const fn part(scenario: Scenario) -> Scenario {
    scenario
        .needs(&[cache::CRITEST])
        .long_on(&["v2", "containerd-2", "v1"])
        .with_plugin_on(&["containerd-2"])
}

/// These nodes have AppArmor's tools, and the first has it switched on.
const fn newest(scenario: Scenario) -> Scenario {
    const CRITEST: &[Recipe] = &[cache::CRITEST.of("v1.37.0")];
    scenario.needs(CRITEST).long_on(&["containerd-2.4", "containerd-2.0"])
}

/// Runs a script that imports a suite's images, and that may serve some with `lab-serve-images`.
pub fn import_images(t: &Trial, script: &str) -> Result<()> {
    t.write_program(
        "/usr/local/bin/lab-serve-images",
        include_str!("../../guest/tools/registry.sh"),
    )?;
    t.sh(script)?;
    t.wait_for_containerd()
}

fn nri(t: &Trial) -> Result<()> {
    // Two specs keep a plugin from answering for two seconds, which is containerd's default
    // timeout. They would pass or fail by chance.
    switch_nri_on(t, 30)?;
    critest(t, NRI, &[])
}

fn rest(t: &Trial) -> Result<()> {
    match t.node.name {
        "v1" => critest(t, ".", &[CONTAINERS, SECURITY, NRI, UNKNOWN_IDS]),
        _ => critest(t, ".", &[CONTAINERS, SECURITY, NRI]),
    }
}

fn unknown_ids(t: &Trial) -> Result<()> {
    let failed =
        |shim| anyhow::Ok(failures(t, shim, UNKNOWN_IDS, &[])?.into_keys().collect::<Vec<_>>());
    ensure_eq("the specs that fail", failed(Shim::Cgward)?, failed(Shim::Stock)?)
}

fn critest(t: &Trial, focus: &str, skipped: &[&str]) -> Result<()> {
    import_images(t, include_str!("../../guest/tools/critest-images.sh"))?;
    if t.shim == Shim::Cgward {
        // No spec can then pass by way of the default handler.
        t.sh("chmod -x /usr/bin/containerd-shim-runc-v2")?;
    }
    let failed = failures(t, t.shim, focus, skipped)?;
    let lines: Vec<_> = failed.iter().map(|(name, why)| format!("{name}: {why:.700}")).collect();
    ensure!(lines.is_empty(), "{}", lines.join("\n"));
    Ok(())
}

/// Runs the specs, and returns why each failed, by its name.
fn failures(
    t: &Trial,
    shim: Shim,
    focus: &str,
    skipped: &[&str],
) -> Result<BTreeMap<String, String>> {
    let script = r#"cd /lab/critest
        ln -f critest critest.test
        ./ginkgo --procs 2 --no-color --json-report report.json --focus "$1" --skip "$2" critest.test -- \
            -runtime-endpoint unix:///run/containerd/containerd.sock -runtime-handler "$3" $4 >log 2>&1
        jq -c '[.[].SpecReports[] | select(.LeafNodeType == "It") | {state: .State,
            name: (.ContainerHierarchyTexts + [.LeafNodeText] | join(" ")), why: .Failure.Message}]' \
            report.json || { tail log; exit 1; }"#;
    let skipped = [skipped, &[NEEDS_A_REGISTRY]].concat().join("|");
    // containerd 2 offers user namespaces and recursive read-only mounts only with a newer runc.
    let runtime = if t.node.name == "containerd-2" { Runtime::Runc14 } else { Runtime::Runc };
    let handler = format!("{shim}-systemd-{runtime}");
    // Only a critest that has these specs knows the flag.
    let flag = if focus == NRI { "-nri-socket=/var/run/nri/nri.sock" } else { "" };
    let patient = t.with_timeout(Duration::from_secs(1800));
    let report =
        patient.capture(script, &[focus, &skipped, &handler, flag], &[])?.success("critest")?;
    let specs: Vec<Value> = serde_json::from_str(&report)?;

    let (mut passed, mut failed) = (0, BTreeMap::new());
    let mut inapplicable = BTreeMap::<_, u32>::new();
    for spec in &specs {
        let name = spec["name"].as_str().unwrap_or_default();
        match (spec["state"].as_str(), spec["why"].as_str()) {
            (Some("passed"), _) => passed += 1,
            (Some("skipped"), None) => {}
            (Some("skipped"), Some(why)) => *inapplicable.entry(why).or_default() += 1,
            (_, why) => drop(failed.insert(name.to_owned(), why.unwrap_or_default().to_owned())),
        }
    }
    t.note(format!(
        "{shim}: {passed} specs passed and {} failed, of the suite's {}",
        failed.len(),
        specs.len()
    ));
    for (why, count) in inapplicable {
        t.note(format!("critest skipped {count}: {why}"));
    }
    ensure!(passed + failed.len() > 0, "no spec matches {focus}");
    Ok(failed)
}
