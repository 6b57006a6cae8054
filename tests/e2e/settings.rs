//! The node's settings file, as people and Terraform write it.

use serde_json::json;

use crate::support::cfssl::AUTH_KEY;
use crate::support::configs::{CLUSTER, KUBELET_CONFIG, render, source};
use crate::support::sandboxed;

#[test]
fn terraforms_json_and_a_windows_editor_give_the_same_files() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl(
            "feature_gates: {NodeSwap: true}\neviction_threshold_memory_hard: 1073741824\n",
        );
        sandbox.node("").succeeds();
        assert_eq!(
            sandbox.yaml(KUBELET_CONFIG)["evictionHard"]["memory.available"],
            "1073741824"
        );
        let clean = sandbox.read("node.yaml");
        let terraform = json!({
            "master_address": "https://192.0.2.10:6443/", "node_name": "node1.example.com.", "node_ip": "192.0.2.10",
            "cfssl": {"servers": ["127.0.0.1:8888"], "auth_key": AUTH_KEY, "auth_key_file": null},
            "cloud_provider": "", "role": "worker", "node_labels": [""], "node_taints": [], "cluster_dns": "10.3.0.10", "kubeconfig": null,
            "feature_gates": {"NodeSwap": "true"}, "eviction_threshold_memory_hard": "1073741824", "kubelet_config": {},
        });
        let inline_key = clean.lines().map(|line| {
            if line.contains("auth_key_file") {
                format!("  auth_key: {AUTH_KEY}\n")
            } else {
                format!("{line}\n")
            }
        });
        sandbox.write("cfssl.key", format!("\u{feff}{AUTH_KEY}\r\n"));
        for variant in [
            terraform.to_string(),
            format!("\u{feff}---\n{clean}").replace('\n', "\r\n"),
            inline_key.collect(),
        ] {
            sandbox.write("node.yaml", &variant);
            assert_eq!(
                sandbox.node("").succeeds().stdout(),
                "up to date\n",
                "{variant}"
            );
            sandbox.node("--force").succeeds();
        }
    });
}

fn calendar_event(random: &mut fastrand::Rng) -> String {
    fn pick(random: &mut fastrand::Rng, good: &'static str, odd: &'static str) -> &'static str {
        let choices: Vec<_> = if random.u8(..8) == 0 { odd } else { good }
            .split('|')
            .collect();
        choices[random.usize(..choices.len())]
    }
    let mut values = |max: u32| {
        let number = |random: &mut fastrand::Rng| {
            format!(
                "{:01$}",
                random.u32(max / 2200 * 1960..=max),
                random.usize(..3)
            )
        };
        let item = |random: &mut fastrand::Rng| {
            let form = pick(
                random,
                "N|N|N|N|N/2|1..N|1..N/3",
                "N..N|N/N|N..N/N|N.5|N.5..N|N/0|*/2|N..|",
            );
            form.split('N')
                .map(str::to_owned)
                .reduce(|text, next| text + &number(random) + &next)
                .unwrap()
        };
        let count = random.usize(..3);
        if count == 0 {
            "*".to_owned()
        } else {
            (0..count)
                .map(|_| item(random))
                .collect::<Vec<_>>()
                .join(",")
        }
    };
    let parts = [2200, 13, 32, 24, 60, 60].map(&mut values);
    let form = [
        pick(
            random,
            "||||Mon |sat,SUNDAY |Tue..Fri |Mon-Wed,Sun, ",
            "Fri..Mon |Mon..Tue..Wed |Tues |Mon.. |Mon|daily |monthly|Mon,,Tue |bi-annually",
        ),
        pick(
            random,
            "||<0>-<1>-<2> |<1>-<2> |*-<1>~<2> ",
            "<1>~<2> |<0>~<1>-<2> |<2> |*-*-*|<3>-<1>-<2>  |@17 ",
        ),
        pick(
            random,
            "|<3>:<4>|<3>:<4>:<5>",
            "<3>|<3>.<4>|<3>:<4>:<5>:<5>|<3>:",
        ),
        pick(
            random,
            "||| UTC| Europe/Berlin",
            " utc| AM| Europe/Berln|  UTC| +02:00| Etc/GMT+2| CET",
        ),
    ];
    parts
        .iter()
        .enumerate()
        .fold(form.concat(), |text, (index, part)| {
            text.replace(&format!("<{index}>"), part)
        })
        .trim()
        .to_owned()
}

#[test]
fn a_calendar_event_is_refused_exactly_when_systemd_refuses_it() {
    sandboxed(|sandbox| {
        let mut random = fastrand::Rng::with_seed(1);
        let count = 300;
        let (mut accepted, mut disagreements) = (0, Vec::new());
        for event in (0..count)
            .map(|_| calendar_event(&mut random))
            .filter(|event| !event.is_empty())
        {
            sandbox.write_settings(&format!("cfssl_node_renew_timer: '{event}'"));
            let ours = sandbox.node("--dry-run").output.status.success();
            let systemds = !sandbox
                .run(&format!("systemd-analyze calendar -- '{event}'"))
                .stderr()
                .contains("Failed to parse");
            accepted += usize::from(systemds);
            disagreements.extend((ours != systemds).then_some((event, systemds)));
        }
        assert!(
            disagreements.is_empty() && (count / 5..count * 4 / 5).contains(&accepted),
            "{accepted}: {disagreements:#?}"
        );
    });
}

#[test]
fn what_stops_the_kubelet_is_refused_by_node_and_by_render() {
    sandboxed(|sandbox| {
        sandbox.shield_host();
        for (field, config) in [
            ("failSwapOn", "failSwapOn: maybe"),
            ("maxPods", "maxPods: -1"),
            ("clusterDNS", "clusterDNS: 10.3.0.10"),
            ("duration", "syncFrequency: 1d"),
            ("port", "port: 65536"),
            ("topologyManagerPolicy", "topologyManagerPolicy: strict"),
            ("containerLogMaxFiles", "containerLogMaxFiles: 1"),
            (
                "imageGCLowThresholdPercent",
                "imageGCHighThresholdPercent: 70",
            ),
            ("imageMaximumGCAge", "imageMaximumGCAge: 1m"),
            (
                "maxParallelImagePulls",
                "serializeImagePulls: yes, maxParallelImagePulls: 2",
            ),
            (
                "shutdownGracePeriodCriticalPods",
                "shutdownGracePeriodCriticalPods: 10s",
            ),
            ("systemCgroups", "systemCgroups: /system"),
            (
                "kubeReservedCgroup",
                "enforceNodeAllocatable: [kube-reserved]",
            ),
        ] {
            sandbox.write(
                "kubelet.yaml",
                format!("---\n{{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, {config}}}"),
            );
            let said = sandbox
                .run("timeout 60 kubelet --config kubelet.yaml")
                .exits(1)
                .stderr();
            assert!(
                said.to_lowercase().contains(&field.to_lowercase()),
                "{config}: {said}"
            );
            let setting = format!("kubelet_config: {{{config}}}");
            sandbox.write_settings(&setting);
            sandbox.node("").refused_for(field);
            render(sandbox, &format!("{CLUSTER}{setting}"), "").refused_for(field);
        }
        render(
            sandbox,
            &format!("{CLUSTER}cfssl_node_renew_timer: daily at 05:45"),
            "",
        )
        .refused_for("calendar event");
    });
}

#[test]
fn text_stays_text_from_the_cluster_file_to_the_kubelets_config() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        let more = "node_taints: ['1e3=no:NoSchedule']\nfeature_gates: {MemoryQoS: no}\n\
            kubelet_config: {failSwapOn: yes, providerID: 1.10, cpuManagerPolicyOptions: {a: 0755, b: no}}";
        render(sandbox, &format!("{CLUSTER}{more}"), "").succeeds();
        sandbox.write(
            "node.yaml",
            source(sandbox, "worker-w1", "/etc/glowplug/node.yaml") + "node_ip: 192.0.2.11",
        );
        sandbox.node("").succeeds();
        let config = sandbox.yaml(KUBELET_CONFIG);
        assert_eq!(
            [
                "failSwapOn",
                "providerID",
                "cpuManagerPolicyOptions",
                "featureGates"
            ]
            .map(|field| config[field].clone()),
            [
                json!(true),
                json!("1.10"),
                json!({"a": "0755", "b": "no"}),
                json!({"MemoryQoS": false})
            ]
        );
        assert_eq!(
            config["registerWithTaints"],
            json!([{"key": "1e3", "value": "no", "effect": "NoSchedule"}])
        );
    });
}

#[test]
fn render_takes_the_feature_gates_that_the_kubelet_takes() {
    sandboxed(|sandbox| {
        let known =
            include_str!("../../src/cluster/src/kube/feature_gates/1.34.txt").split_whitespace();
        let names: Vec<_> = known.filter_map(|gate| gate.split('=').next()).collect();
        for value in [true, false] {
            let flag: Vec<_> = names.iter().map(|name| format!("{name}={value}")).collect();
            // Some are locked either way, so it stops at its flags, and names them all.
            let said = sandbox
                .run(&format!("kubelet --feature-gates {}", flag.join(",")))
                .exits(1)
                .stderr();
            let is_refused = |name: &&str| said.contains(&format!("gate {name} to"));
            let (mut bad, good): (Vec<_>, Vec<_>) = names.iter().copied().partition(is_refused);
            assert!(!said.contains("unrecognized"), "{said}");
            bad.push("NodeSwop");
            let gates = |names: &[&str]| {
                format!(
                    "feature_gates: {{{}}}",
                    names
                        .iter()
                        .map(|name| format!("{name}: {value},"))
                        .collect::<String>()
                )
            };
            render(
                sandbox,
                &format!("{CLUSTER}kubernetes_version: 1.34.3\n{}", gates(&good)),
                "",
            )
            .succeeds();
            render(
                sandbox,
                &format!("{CLUSTER}kubernetes_version: 1.34.3\n{}", gates(&bad)),
                "",
            )
            .refused_for(&format!("{} mistakes", bad.len()));
            render(
                sandbox,
                &format!("{CLUSTER}kubernetes_version: 1.33.4\n{}", gates(&bad)),
                "",
            )
            .succeeds();
            sandbox.write_settings(&gates(&bad));
            assert!(
                sandbox
                    .node("--dry-run")
                    .succeeds()
                    .stderr()
                    .contains("did you mean NodeSwap?")
            );
        }
    });
}

#[test]
fn render_refuses_exactly_the_audit_policies_on_which_the_api_server_exits() {
    sandboxed(|sandbox| {
        sandbox.shield_host();
        sandbox.sh("openssl ecparam -name prime256v1 -genkey -noout -out key.pem");
        let with_group = |group: &str| format!("rules: [{{level: None, resources: [{group}]}}]");
        let with_rule = |rule: &str| format!("rules: [{{level: None, {rule}}}]");
        let with_top = |keys: &str| format!("{keys}, rules: [{{level: None}}]");
        for (policy, is_valid) in [
            (with_group("{group: rbac.authorization.k8s.io}"), true),
            (with_group("{resources: ['*'], resourceNames: [a]}"), true),
            (with_group("{group: apps/v1}"), false),
            (with_group("{group: Apps}"), false),
            (with_group("{group: apps.}"), false),
            (with_group("{group: '*'}"), false),
            (with_group("{resources: [], resourceNames: [a]}"), false),
            (with_rule("nonResourceURLs: ['/a*']"), true),
            (with_rule("nonResourceURLs: [/a], resources: []"), true),
            (with_rule("nonResourceURLs: ['/*/a']"), false),
            (with_rule("nonResourceURLs: [/a], namespaces: [b]"), false),
            (with_top("omitStages: [Never]"), false),
            (with_top("metadata: {name: a, labels: {b: c}}"), true),
            (with_top("metadata: {labels: [a]}"), false),
            (with_top("metadata: a"), false),
        ] {
            sandbox.write(
                "policy.yaml",
                format!("---\n{{apiVersion: audit.k8s.io/v1, kind: Policy, {policy}}}"),
            );
            // The API server reads the policy before it opens the log, which cannot be created.
            let api_server = sandbox.run(
                "timeout 60 kube-apiserver --etcd-servers http://127.0.0.1:1 --cert-dir certs --advertise-address 192.0.2.1 \
                --service-account-issuer a --service-account-key-file key.pem --service-account-signing-key-file key.pem \
                --audit-policy-file policy.yaml --audit-log-path key.pem/log",
            );
            let said = api_server.exits(1).stderr();
            let cause = if is_valid { "key.pem" } else { "policy.yaml" };
            assert!(
                said.lines().last().unwrap().contains(cause),
                "{policy}: {said}"
            );
            let cluster =
                format!("{CLUSTER}kubernetes_version: 1.34.3\naudit_policy: {{{policy}}}");
            let rendered = render(sandbox, &cluster, "");
            match is_valid {
                true => rendered.succeeds(),
                false => rendered.refused_for("audit_policy"),
            };
        }
        let any_group = with_group("{group: '*'}");
        let cluster = format!("{CLUSTER}kubernetes_version: 1.36.0\naudit_policy: {{{any_group}}}");
        render(sandbox, &cluster, "").succeeds();
    });
}

#[test]
fn kubeadms_config_is_refused_only_where_it_undoes_glowplugs() {
    sandboxed(|sandbox| {
        let printed = sandbox
            .sh("kubeadm config print init-defaults --component-configs KubeletConfiguration");
        let config = printed
            .rsplit("---\n")
            .next()
            .unwrap()
            .replace('\n', "\n  ");
        let setting = format!("kubelet_config:\n  {config}\n");
        sandbox.write_settings(&setting);
        let conflicts = ["clientCAFile", "rotateCertificates", "clusterDNS"];
        for ran in [
            sandbox.node("--dry-run"),
            render(sandbox, &format!("{CLUSTER}{setting}"), ""),
        ] {
            let refusal = ran.refused_for("3 mistakes").stderr();
            assert!(
                conflicts.iter().all(|field| refusal.contains(field)),
                "{refusal}"
            );
        }
        let corrected = setting
            .replace("pki/ca.crt", "ssl/ca.pem")
            .replace("rotateCertificates: true", "rotateCertificates: false");
        let cluster = format!("{CLUSTER}service_cidr: 10.96.0.0/12\n{corrected}");
        render(sandbox, &cluster, "").succeeds();
    });
}

#[test]
fn overrides_that_depend_on_the_machine_get_what_they_need_or_a_warning() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl(
            "node_taints: ['gpu=yes:NoSchedule']\nkubelet_config: {protectKernelDefaults: true, \
            resolvConf: /etc/resolv.conf, cgroupDriver: cgroupfs, registerWithTaints: [], \
            containerRuntimeEndpoint: 'unix:///run/crio/crio.sock'}",
        );
        let warnings = sandbox.node("").succeeds().stderr();
        assert_eq!(warnings.matches("with this ").count(), 4, "{warnings}");
        let sysctls = "root/etc/sysctl.d/glowplug-kubelet.conf";
        assert!(sandbox.read(sysctls).contains("vm.overcommit_memory = 1"));
        sandbox.sh("sed -i 's/protectKernelDefaults: true,//' node.yaml");
        sandbox.node("").succeeds();
        assert!(!sandbox.path(sysctls).exists());
    });
}

#[test]
fn a_node_that_already_runs_with_a_refused_override_still_renews() {
    sandboxed(|sandbox| {
        let _cfssl =
            sandbox.start_cfssl("kubernetes_version: 1.35.0\nfeature_gates: {ImageVolume: false}");
        sandbox.node("").succeeds();
        sandbox.sh("sed -i s/1.35.0/1.36.0/ node.yaml");
        sandbox.node("").refused_for("ImageVolume locked to true");
        sandbox.write_settings("kubelet_config: {serverTLSBootstrap: true}\nextra_args: {kubelet: {anonymous-auth: true}}");
        sandbox.node("").refused_for("2 mistakes");
        sandbox.sh(&format!(
            "echo 'serverTLSBootstrap: true' >> {KUBELET_CONFIG}
            sed -i 's/--config/--anonymous-auth=true &/' root/etc/kubernetes/config/kubelet.env"
        ));
        let renewal = sandbox.node("--renew").succeeds();
        assert!(renewal.stderr().contains("nobody signs"));
    });
}
