//! containerd's own `integration/client` and CRI `integration` suites.

use std::collections::BTreeMap;
use std::time::Duration;

use super::conformance::import_images;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("containerd-tests/client", |t| run(t, &CLIENT)).long_on(NODES),
    Scenario::regression("containerd-tests/cri", |t| run(t, &CRI)).long_on(NODES),
];

/// Each has the suites of its own containerd release.
const NODES: &[&str] = &["containerd-2.4", "containerd-2.0"];

struct Suite {
    command: &'static str,
    /// Patterns for the start of a test's name, after `Test`.
    left_out: &'static [&'static str],
}

const CLIENT: Suite = Suite {
    command: "./client.test -test.root",
    left_out: &[
        // They test containerd's stores, and most need a public registry.
        "ContentClient|Convert|Export|Image|Import|Lease|Migration|Pull|Snapshotter|Transfer",
        // It takes over five minutes under emulation.
        "ContainerExecLargeOutputWithTTY",
        // It fails under the stock shim too, on the stand-in image.
        "IDMappedOverlay",
    ],
};

const CRI: Suite = Suite {
    // One test needs the shim's absolute path, through a flag that the suite of 2.0 lacks.
    command: r#"./cri.test -image-list images.toml $(./cri.test -h 2>&1 | grep -q build-dir && echo "-build-dir=$PWD")"#,
    left_out: &[
        // They test images.
        "CRIImagePull|ContainerdImage|ContainerdSandboxImage|Image",
        // They download earlier releases of containerd.
        "Upgrade|Issue10467",
        // They need a loopback helper and an nginx image.
        "Issue10244|Issue10598",
        // It starts 100 pods, as `soak/many-pods` does.
        "Reload100Pods",
        // They need the contents of images that have no stand-in.
        "VolumeCopyUp|VolumeOwnership|UsernsVolumeCopyUp|ContainerConsumedStats",
        // They need containerd's failpoint shim, which is built from the stock one, and its failpoint
        // CNI plugin.
        "RunPodSandboxWith(SetupCNI|Shim)|RunPodSandboxAndTeardown|SandboxStopWithNilCNI",
        "PodSandboxController|Issue7496_ShouldRetry|ContainerdRestartSandboxRecover",
    ],
};

fn run(t: &Trial, suite: &Suite) -> Result<()> {
    import_images(t, include_str!("../../guest/tools/containerd-tests.sh"))?;
    if !t.is_stock() {
        // Some tests name the stock shim, or start a containerd of their own. With cgward in its
        // place, these test cgward too, and none can pass by way of the stock shim.
        t.sh("ln -f /usr/local/bin/containerd-shim-cgward-v2 /usr/bin/containerd-shim-runc-v2")?;
    }
    // 2.0's test gives containerd two seconds to start, which is too little for an emulated one.
    let too_slow =
        (t.node.name == "containerd-2.0").then_some("DaemonReconnectsToShimIOPipesOnRestart");
    let left_out: Vec<&str> = suite.left_out.iter().copied().chain(too_slow).collect();
    let script = format!(
        "cd /lab/containerd-tests; {} -test.v -test.parallel 2 -test.timeout 40m -test.skip {} >log 2>&1",
        suite.command,
        quote(format!("^Test({})", left_out.join("|"))),
    );
    let code = t.with_timeout(Duration::from_secs(3000)).try_sh(script)?.code;
    let log = t.read("/lab/containerd-tests/log")?;
    let outcomes = outcomes(&log);
    let named = |outcome| outcomes.get(outcome).map_or(&[][..], Vec::as_slice);
    let (passed, failed, skipped) = (named("PASS"), named("FAIL"), named("SKIP"));
    t.note(format!("{} passed, {} failed, {} skipped", passed.len(), failed.len(), skipped.len()));
    t.note(format!("the suite skipped: {}", skipped.join(" ")));
    ensure!(
        code == 0 && failed.is_empty() && !passed.is_empty(),
        "the suite exited with {code}; see /lab/containerd-tests/log. These failed: {}",
        failed.join(" ")
    );
    Ok(())
}

/// The top-level tests of a `go test -v` log, by `PASS`, `FAIL` or `SKIP`. Subtests are indented.
fn outcomes(log: &str) -> BTreeMap<&str, Vec<&str>> {
    let mut outcomes = BTreeMap::<_, Vec<_>>::new();
    for (outcome, rest) in
        log.lines().filter_map(|line| line.strip_prefix("--- ")?.split_once(": "))
    {
        outcomes.entry(outcome).or_default().extend(rest.split(' ').next());
    }
    outcomes
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_top_level_tests_are_counted() {
        let log = "=== RUN   TestA\n--- FAIL: TestA (1.00s)\n    --- PASS: TestA/one (0.50s)\n\
                   --- PASS: TestB (0.10s)\n--- SKIP: TestC (0.00s)\nFAIL";
        let expected = [("FAIL", vec!["TestA"]), ("PASS", vec!["TestB"]), ("SKIP", vec!["TestC"])];
        assert_eq!(super::outcomes(log), expected.into());
    }
}
