//! The type of each key of the kubelet's file. A value of another type makes it refuse the whole file.

use serde_json::Value;

use super::duration::is_go_duration;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Type {
    Switch,
    Number,
    LongNumber,
    Fraction,
    Duration,
    Text,
    Amount,
    List,
    Mapping,
}

/// As of Kubernetes 1.37. In a path, `*` is each name of a mapping, and `#` each item of a list. What
/// leads to a path must be a mapping or a list.
const PATHS: [(Type, &str); 9] = [
    (
        Type::Switch,
        "authentication.anonymous.enabled authentication.webhook.enabled cgroupsPerQOS cpuCFSQuota \
         enableContentionProfiling enableControllerAttachDetach enableDebugFlagsHandler \
         enableDebuggingHandlers enableProfilingHandler enableServer enableSystemLogHandler \
         enableSystemLogQuery failCgroupV1 failSwapOn featureGates.* kernelMemcgNotification \
         localStorageCapacityIsolation makeIPTablesUtilChains mergeDefaultEvictionSettings \
         protectKernelDefaults registerNode rotateCertificates runOnce seccompDefault \
         serializeImagePulls serverTLSBootstrap singleProcessOOMKill",
    ),
    (
        Type::Number,
        "containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS \
         evictionMaxPodGracePeriod healthzPort imageGCHighThresholdPercent imageGCLowThresholdPercent \
         iptablesDropBit iptablesMasqueradeBit kubeAPIBurst kubeAPIQPS logging.verbosity \
         maxParallelImagePulls maxPods nodeLeaseDurationSeconds nodeStatusMaxImages oomScoreAdj \
         podsPerCore port readOnlyPort registryBurst registryPullQPS reservedMemory.#.numaNode \
         shutdownGracePeriodByPodPriority.#.priority tlsCurvePreferences.# tracing.samplingRatePerMillion",
    ),
    (
        Type::LongNumber,
        "maxOpenFiles podPidsLimit shutdownGracePeriodByPodPriority.#.shutdownGracePeriodSeconds \
         userNamespaces.idsPerPod",
    ),
    (Type::Fraction, "memoryThrottlingFactor"),
    (
        Type::Duration,
        "authentication.webhook.cacheTTL authorization.webhook.cacheAuthorizedTTL \
         authorization.webhook.cacheUnauthorizedTTL containerLogMonitorInterval cpuCFSQuotaPeriod \
         cpuManagerReconcilePeriod crashLoopBackOff.maxContainerRestartPeriod \
         evictionPressureTransitionPeriod fileCheckFrequency httpCheckFrequency imageMaximumGCAge \
         imageMinimumGCAge nodeStatusReportFrequency nodeStatusUpdateFrequency runtimeRequestTimeout \
         shutdownGracePeriod shutdownGracePeriodCriticalPods streamingConnectionIdleTimeout \
         syncFrequency volumeStatsAggPeriod",
    ),
    (
        Type::Text,
        "address allowedUnsafeSysctls.# authentication.x509.clientCAFile authorization.mode \
         cgroupDriver cgroupRoot clusterDNS.# clusterDomain configMapAndSecretChangeDetectionStrategy \
         containerLogMaxSize containerRuntimeEndpoint contentType cpuManagerPolicy \
         cpuManagerPolicyOptions.* defaultPodSysctls.* enforceNodeAllocatable.# evictionHard.* \
         evictionMinimumReclaim.* evictionSoft.* evictionSoftGracePeriod.* hairpinMode \
         healthzBindAddress imagePullCredentialsVerificationPolicy imageServiceEndpoint kubeReserved.* \
         kubeReservedCgroup kubeletCgroups logging.format memoryManagerPolicy memoryReservationPolicy \
         memorySwap.swapBehavior podCIDR podLogsDir preloadedImagesVerificationAllowlist.# providerID \
         qosReserved.* registerWithTaints.#.effect registerWithTaints.#.key registerWithTaints.#.value \
         reservedSystemCPUs resolvConf showHiddenMetricsForVersion staticPodPath staticPodURL \
         staticPodURLHeader.*.# systemCgroups systemReserved.* systemReservedCgroup tlsCertFile \
         tlsCipherSuites.# tlsMinVersion tlsPrivateKeyFile topologyManagerPolicy \
         topologyManagerPolicyOptions.* topologyManagerScope tracing.endpoint volumePluginDir",
    ),
    (Type::Amount, "reservedMemory.#.limits.*"),
    (Type::List, "logging.vmodule"),
    (Type::Mapping, "logging.options"),
];

/// A value that the kubelet cannot load.
#[derive(Debug, PartialEq, Eq)]
pub struct WrongType {
    /// Such as `maxPods is "110"`.
    pub found: String,
    pub expected: &'static str,
}

/// Takes a key of the top level.
pub fn wrong_type(key: &str, value: &Value) -> Option<WrongType> {
    let paths =
        PATHS.iter().flat_map(|(leaf, all)| all.split_whitespace().map(move |it| (*leaf, it)));
    paths.into_iter().find_map(|(leaf, path)| {
        let steps = Vec::from_iter(path.split('.'));
        let below = steps.strip_prefix(&[key])?;
        check(key.to_owned(), value, below, leaf)
    })
}

fn check(place: String, value: &Value, below: &[&str], leaf: Type) -> Option<WrongType> {
    let wanted = match below.first() {
        None => leaf,
        Some(&"#") => Type::List,
        Some(_) => Type::Mapping,
    };
    if !wanted.takes(value) {
        // Text could be a secret, as in a header for staticPodURL, so it is shown only where none belongs.
        let found = match value {
            Value::Array(_) => "a list".to_owned(),
            Value::Object(_) => "a mapping".to_owned(),
            Value::String(_) if leaf == Type::Text => "a string".to_owned(),
            _ => value.to_string(),
        };
        return Some(WrongType {
            found: format!("{place} is {found}"),
            expected: wanted.in_words(),
        });
    }
    let (step, below) = below.split_first()?;
    match *step {
        "#" => (0..)
            .zip(value.as_array()?)
            .find_map(|(n, item)| check(format!("{place}[{n}]"), item, below, leaf)),
        _ => {
            let mut named =
                value.as_object()?.iter().filter(|(name, _)| [name, "*"].contains(step));
            named.find_map(|(name, value)| check(format!("{place}.{name}"), value, below, leaf))
        }
    }
}

impl Type {
    fn takes(self, value: &Value) -> bool {
        match self {
            _ if value.is_null() => true,
            Self::Switch => value.is_boolean(),
            Self::Number => value.as_i64().is_some_and(|it| i32::try_from(it).is_ok()),
            Self::LongNumber => value.is_i64(),
            Self::Fraction => value.is_number(),
            Self::Duration => value.as_str().is_some_and(is_go_duration),
            Self::Text => value.is_string(),
            Self::Amount => {
                value.is_number()
                    || value.as_str().and_then(cgward_policy::quantity::parse).is_some()
            }
            Self::List => value.is_array(),
            Self::Mapping => value.is_object(),
        }
    }

    fn in_words(self) -> &'static str {
        match self {
            Self::Switch => "true or false, without quotes",
            Self::Number => "a whole number below 2^31, without quotes",
            Self::LongNumber => "a whole number, without quotes",
            Self::Fraction => "a number, without quotes",
            Self::Duration => "a duration with its unit, such as 60s",
            Self::Text => "a string, in quotes",
            Self::Amount => "an amount such as 1Gi",
            Self::List => "a list",
            Self::Mapping => "a mapping of names to values",
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_place_of_a_wrong_value_is_named_and_text_that_may_be_secret_is_not() {
        for (key, value, found) in [
            ("maxPods", json!("110"), Some(r#"maxPods is "110""#)),
            (
                "authentication",
                json!({"webhook": {"cacheTTL": 5}}),
                Some("authentication.webhook.cacheTTL is 5"),
            ),
            ("clusterDNS", json!(["a", 1]), Some("clusterDNS[1] is 1")),
            (
                "staticPodURLHeader",
                json!({"Token": "secret"}),
                Some("staticPodURLHeader.Token is a string"),
            ),
            ("authentication", json!({"webhook": null, "later": 1}), None),
            ("fromTheFuture", json!(1), None),
        ] {
            assert_eq!(wrong_type(key, &value).map(|it| it.found).as_deref(), found);
        }
    }
}
