//! The fields of a KubeletConfiguration as of Kubernetes 1.34, and the values that the kubelet
//! accepts for each.

#[derive(Clone, Copy)]
pub enum FieldKind {
    Boolean,
    /// An integer between the minimum and the maximum, inclusive.
    Integer(i64, i64),
    Number,
    Text,
    /// One of these strings. An empty string selects the kubelet's default.
    Choice(&'static [&'static str]),
    Duration,
    /// A duration, or a number of nanoseconds.
    Interval,
    Quantity,
    /// An eviction threshold.
    Threshold,
    /// A quantity or a percentage.
    Reclaim,
    Networks,
    List(&'static FieldKind),
    Map(Keys, &'static FieldKind),
    /// An object. Each pair is a kind, and the space-separated names of the fields of that kind.
    Object(&'static [(FieldKind, &'static str)]),
}

#[derive(Clone, Copy)]
pub enum Keys {
    Any,
    FeatureGates,
    Resources,
    Signals,
}

use FieldKind::{
    Boolean, Choice, Duration, Integer, Interval, List, Map, Networks, Number, Object, Quantity,
    Reclaim, Text, Threshold,
};

pub const RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];
pub const SIGNALS: [&str; 9] = [
    "memory.available",
    "allocatableMemory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "containerfs.available",
    "containerfs.inodesFree",
    "pid.available",
];

const MAX: i64 = i32::MAX as i64;
const INT32: FieldKind = Integer(-MAX - 1, MAX);
const INT64: FieldKind = Integer(i64::MIN, i64::MAX);
const COUNT: FieldKind = Integer(0, MAX);

const AUTHENTICATION: FieldKind = Object(&[
    (Object(&[(Text, "clientCAFile")]), "x509"),
    (
        Object(&[(Boolean, "enabled"), (Duration, "cacheTTL")]),
        "webhook",
    ),
    (Object(&[(Boolean, "enabled")]), "anonymous"),
]);
const AUTHORIZATION: FieldKind = Object(&[
    (Choice(&["Webhook", "AlwaysAllow"]), "mode"),
    (
        Object(&[(Duration, "cacheAuthorizedTTL cacheUnauthorizedTTL")]),
        "webhook",
    ),
]);
const LOGGING: FieldKind = Object(&[
    (Choice(&["text", "json"]), "format"),
    (Interval, "flushFrequency"),
    (COUNT, "verbosity"),
    (
        List(&Object(&[(Text, "filePattern"), (COUNT, "verbosity")])),
        "vmodule",
    ),
    (
        Object(&[(
            Object(&[(Boolean, "splitStream"), (Quantity, "infoBufferSize")]),
            "text json",
        )]),
        "options",
    ),
]);
const ALLOCATABLE: FieldKind = Choice(&[
    "pods",
    "none",
    "system-reserved",
    "kube-reserved",
    "system-reserved-compressible",
    "kube-reserved-compressible",
]);

pub const CONFIGURATION: FieldKind = Object(&[
    (Choice(&["KubeletConfiguration"]), "kind"),
    (Choice(&["kubelet.config.k8s.io/v1beta1"]), "apiVersion"),
    (
        Boolean,
        "cgroupsPerQOS cpuCFSQuota enableContentionProfiling enableControllerAttachDetach \
         enableDebugFlagsHandler enableDebuggingHandlers enableProfilingHandler enableServer \
         enableSystemLogHandler enableSystemLogQuery failCgroupV1 failSwapOn \
         kernelMemcgNotification localStorageCapacityIsolation makeIPTablesUtilChains \
         mergeDefaultEvictionSettings protectKernelDefaults registerNode rotateCertificates \
         runOnce seccompDefault serializeImagePulls serverTLSBootstrap singleProcessOOMKill",
    ),
    (
        Text,
        "address cgroupRoot clusterDomain containerRuntimeEndpoint contentType healthzBindAddress \
         imagePullCredentialsVerificationPolicy imageServiceEndpoint kubeReservedCgroup \
         kubeletCgroups podLogsDir providerID reservedSystemCPUs resolvConf \
         showHiddenMetricsForVersion staticPodPath staticPodURL systemCgroups systemReservedCgroup \
         tlsCertFile tlsPrivateKeyFile volumePluginDir",
    ),
    (
        Duration,
        "containerLogMonitorInterval cpuCFSQuotaPeriod cpuManagerReconcilePeriod \
         evictionPressureTransitionPeriod fileCheckFrequency httpCheckFrequency imageMaximumGCAge \
         imageMinimumGCAge nodeStatusReportFrequency nodeStatusUpdateFrequency \
         runtimeRequestTimeout shutdownGracePeriod shutdownGracePeriodCriticalPods \
         streamingConnectionIdleTimeout syncFrequency volumeStatsAggPeriod",
    ),
    (
        COUNT,
        "eventBurst eventRecordQPS kubeAPIBurst kubeAPIQPS maxPods nodeLeaseDurationSeconds \
         podsPerCore registryBurst registryPullQPS",
    ),
    (Integer(0, 65535), "healthzPort port readOnlyPort"),
    (
        Integer(0, 100),
        "imageGCHighThresholdPercent imageGCLowThresholdPercent",
    ),
    (Integer(0, 31), "iptablesDropBit iptablesMasqueradeBit"),
    (Integer(-1000, 1000), "oomScoreAdj"),
    (Integer(-1, MAX), "nodeStatusMaxImages"),
    (
        Integer(1, MAX),
        "containerLogMaxWorkers maxParallelImagePulls",
    ),
    (Integer(2, MAX), "containerLogMaxFiles"),
    (Integer(0, i64::MAX), "maxOpenFiles"),
    (INT32, "evictionMaxPodGracePeriod"),
    (INT64, "podPidsLimit"),
    (Number, "memoryThrottlingFactor"),
    (Quantity, "containerLogMaxSize"),
    (Networks, "podCIDR"),
    (Choice(&["systemd", "cgroupfs"]), "cgroupDriver"),
    (Choice(&["none", "static"]), "cpuManagerPolicy"),
    (Choice(&["None", "Static"]), "memoryManagerPolicy"),
    (
        Choice(&["none", "best-effort", "restricted", "single-numa-node"]),
        "topologyManagerPolicy",
    ),
    (Choice(&["container", "pod"]), "topologyManagerScope"),
    (
        Choice(&["promiscuous-bridge", "hairpin-veth", "none"]),
        "hairpinMode",
    ),
    (
        Choice(&["Watch", "Cache", "Get"]),
        "configMapAndSecretChangeDetectionStrategy",
    ),
    (
        Choice(&[
            "VersionTLS10",
            "VersionTLS11",
            "VersionTLS12",
            "VersionTLS13",
        ]),
        "tlsMinVersion",
    ),
    (
        List(&Text),
        "allowedUnsafeSysctls clusterDNS preloadedImagesVerificationAllowlist tlsCipherSuites",
    ),
    (List(&ALLOCATABLE), "enforceNodeAllocatable"),
    (
        List(&Object(&[(Text, "key value effect timeAdded")])),
        "registerWithTaints",
    ),
    (
        List(&Object(&[
            (INT32, "priority"),
            (INT64, "shutdownGracePeriodSeconds"),
        ])),
        "shutdownGracePeriodByPodPriority",
    ),
    (
        List(&Object(&[
            (COUNT, "numaNode"),
            (Map(Keys::Any, &Quantity), "limits"),
        ])),
        "reservedMemory",
    ),
    (
        Map(Keys::Any, &Text),
        "cpuManagerPolicyOptions qosReserved topologyManagerPolicyOptions",
    ),
    (Map(Keys::Any, &List(&Text)), "staticPodURLHeader"),
    (Map(Keys::FeatureGates, &Boolean), "featureGates"),
    (
        Map(Keys::Resources, &Quantity),
        "kubeReserved systemReserved",
    ),
    (Map(Keys::Signals, &Threshold), "evictionHard evictionSoft"),
    (Map(Keys::Signals, &Duration), "evictionSoftGracePeriod"),
    (Map(Keys::Signals, &Reclaim), "evictionMinimumReclaim"),
    (AUTHENTICATION, "authentication"),
    (AUTHORIZATION, "authorization"),
    (LOGGING, "logging"),
    (
        Object(&[(Choice(&["NoSwap", "LimitedSwap"]), "swapBehavior")]),
        "memorySwap",
    ),
    (
        Object(&[(Duration, "maxContainerRestartPeriod")]),
        "crashLoopBackOff",
    ),
    (
        Object(&[
            (Text, "endpoint"),
            (Integer(0, 1_000_000), "samplingRatePerMillion"),
        ]),
        "tracing",
    ),
    (Object(&[(INT64, "idsPerPod")]), "userNamespaces"),
]);
