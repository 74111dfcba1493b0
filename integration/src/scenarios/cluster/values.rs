//! What the chart renders from its values. No cluster takes part.

use super::INSTALLING;
use crate::cache::output_of;
use crate::cluster::{chart, client};
use crate::nodes::cluster::HELM;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[Scenario::single("chart/values", values).on(&["v2"])];

fn values(_: &Trial) -> Result<()> {
    let (program, home, chart) = (HELM.build()?.join("helm"), tempfile::tempdir()?, chart());
    let helm = |args: &[&str]| output_of(client(&program, home.path()).args(args).arg(&chart));
    helm(&["lint", "--strict"])?;

    let template = ["template", "--set=rollout.allAtOnce=true"];
    let marks = [
        "--copy-to",
        "\"--restart\"",
        "\"--repair\"",
        "\"--pod-metrics\"",
        "kind: Job",
        "handler: \"cgward\"",
        "feature.node",
        "CgwardScanStale",
        "honorLabels: true",
        "\"uninstall\"",
        "serviceAccount",
    ];
    let (
        copies,
        restarts,
        repairs,
        pod_metrics,
        _job,
        class,
        label,
        alerts,
        own_labels,
        removes,
        token,
    ) = marks.into();
    for (option, expected) in [
        ("--set=privileged=false", &[][..]),
        ("--set=install.enabled=true", &[copies, class]),
        ("--set=install.enabled=true,install.remove=true", &[copies, class, removes]),
        ("--set=nri.enabled=true,nri.enforce=true", &[]),
        ("--set=install.enabled=true,install.restartContainerd=true", &[copies, restarts, class]),
        ("--set=repair.enabled=true", &[repairs]),
        ("--set=events.enabled=true", &[token]),
        ("--set=agent.podMetrics=true", &[pod_metrics]),
        ("--set=runtimeClass.create=true,runtimeClass.requireLabel=true", &[class, label]),
        ("--set=runtimeClass.create=true --api-versions=nfd.k8s-sigs.io/v1alpha1", &[class, label]),
        (
            "--set=monitoring.alerts=true,monitoring.podMonitor=true --kube-version=1.28.0",
            &[alerts, own_labels],
        ),
    ] {
        let rendered = helm(&[&template[..], &option.split(' ').collect::<Vec<_>>()[..]].concat())?;
        let found: Vec<_> = marks.into_iter().filter(|mark| rendered.contains(mark)).collect();
        ensure_eq(option, &found[..], expected)?;
        ensure!(
            !rendered.contains("preStop") && !rendered.contains("hostPath"),
            "{option}:\n{rendered}"
        );
    }
    helm(&["template", "--set", INSTALLING, r"--set=nodeSelector.kubernetes\.io/hostname=a"])?;
    for (values, complaint) in [
        (INSTALLING, "rendered without a cluster"),
        ("repair.enabled=true", "rendered without a cluster"),
        ("nri.enabled=true,nri.enforce=true", "rendered without a cluster"),
        ("install.enable=true", "enable"),
        ("install.enabled=yes", "install/enabled"),
        ("install.restartContainerd=true", "does nothing without install.enabled"),
        ("install.binDir=bin", "binDir"),
        ("handler=$(HOME)", "handler"),
        ("handler=runc", "need another handler"),
        ("agent.intervalSeconds=0", "intervalSeconds"),
    ] {
        let error = helm(&["template", "--set", values])
            .err()
            .with_context(|| format!("{values} is accepted"))?;
        ensure!(error.to_string().contains(complaint), "{values}: {error}");
    }
    Ok(())
}
