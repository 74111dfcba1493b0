//! The label's file, read by the real Node Feature Discovery.

use super::{INSTALLING, pod};
use crate::cache::Recipe;
use crate::cluster::Cluster;
use crate::prelude::*;

const NFD: Recipe = Recipe::new("nfd", &["recipes/node-feature-discovery.sh"]).of("v0.19.0");

pub const SCENARIOS: &[Scenario] =
    &[Scenario::single("cluster/node-label", node_label).needs(&[NFD]).long_on(&["cluster"])];

fn node_label(t: &Trial) -> Result<()> {
    let cluster = Cluster::of(t)?;
    cluster.load_image("")?;
    t.sh(r#"kubectl create --validate=false -f /lab/nfd/crds.yaml
        mkdir -p /etc/kubernetes/node-feature-discovery/features.d
        run="systemd-run --quiet --setenv NODE_NAME=lab --setenv KUBERNETES_NAMESPACE=default --unit"
        access=-kubeconfig=/etc/kubernetes/admin.conf
        $run nfd-master /lab/nfd/nfd-master $access -port=8081
        $run nfd-worker /lab/nfd/nfd-worker $access -port=8082 -no-owner-refs -feature-sources=local -label-sources=local \
            -options='{"core": {"sleepInterval": "3s"}}'"#)?;
    let wait_for_label = |expected: Value| {
        let waited = wait_until(&format!("the label is {expected}"), || {
            Ok(cluster.get("node/lab")?["metadata"]["labels"]["feature.node.kubernetes.io/cgward"]
                == expected)
        });
        waited.with_context(|| t.sh("journalctl -u 'nfd-*' -n 30 --no-pager").unwrap_or_default())
    };
    cluster.release("install", INSTALLING)?;
    wait_for_label(json!("true"))?;
    let selector = &cluster.get("runtimeclass/cgward")?["scheduling"]["nodeSelector"];
    ensure!(
        selector["feature.node.kubernetes.io/cgward"] == "true",
        "the class selects {selector}"
    );
    cluster.run(&[pod("ours", Some("cgward"), json!({}))])?;
    cluster.kubectl(&["delete", "pod", "ours", "--grace-period=1"])?;
    cluster.uninstall()?;
    wait_for_label(Value::Null)
}
