//! Classes, the keys for a site, and seeing an edit first.

use serde_json::{Value, json};

use crate::support::configs::{
    BUTANE, CLUSTER, data, download_url, first_yaml, installer_arguments, render, source,
};
use crate::support::{Sandbox, checkout, in_folder};

/// With `worker_keys` on w1.
fn cluster(more: &str, worker_keys: &str) -> String {
    CLUSTER.replace(
        "W1.example.com}",
        &format!("w1.example.com, {worker_keys}}}"),
    ) + more
}

fn settings(sandbox: &Sandbox, profile: &str) -> Value {
    serde_saphyr::from_str(&source(sandbox, profile, "/etc/glowplug/node.yaml")).unwrap()
}

fn snippet(sandbox: &Sandbox, name: &str) {
    let storage =
        format!("storage: {{files: [{{path: /etc/{name}, contents: {{inline: here}}}}]}}");
    sandbox.write(&format!("{name}.bu"), format!("{BUTANE}{storage}"));
}

fn has(sandbox: &Sandbox, names: [&str; 3]) -> [bool; 3] {
    names.map(|name| source(sandbox, "worker-w1", &format!("/etc/{name}")) == "here")
}

const LAYERS: &str = "x-shared: &limits {maxPods: 50, kubeReserved: {cpu: 1}}
kernel_args: [quiet, glowplug.keep-partition=OLD]
node_labels: [site=a, rack=0]
kubelet_config: *limits
snippets: all.bu
classes:
  Dense: {kernel_args: nosmt, kubelet_config: {maxPods: 250}, install_disk: /dev/sdb, snippets: [dense.bu]}
  gpu:
    node_labels: rack=7
    install_disk: /dev/nvme0n1
    system_reserved_memory: 2Gi
    kubelet_config: {kubeReserved: {memory: 1Gi}}
    kubernetes_version: v1.35.0
";

#[test]
fn the_lists_of_classes_and_machines_add_up_unless_they_replace() {
    in_folder(|sandbox| {
        for name in ["all", "dense", "own"] {
            snippet(sandbox, name);
        }
        let arguments = || {
            data(sandbox, "profiles/mercury-install-w1.json")["boot"]["args"]
                .as_array()
                .unwrap()[3..]
                .to_vec()
        };
        render(sandbox, &cluster(LAYERS, "classes: [dense, GPU]"), "").succeeds();
        let worker = settings(sandbox, "worker-w1");
        assert_eq!(worker["node_labels"], json!(["site=a", "rack=7"]));
        assert_eq!(worker["system_reserved_memory"], "2Gi");
        assert_eq!(worker["kubernetes_version"], "v1.35.0");
        assert_eq!(
            worker["kubelet_config"],
            json!({"maxPods": 250, "kubeReserved": {"cpu": "1", "memory": "1Gi"}})
        );
        assert!(download_url(sandbox, "worker-w1", "/opt/bin/kubelet").contains("v1.35.0"));
        assert_eq!(
            settings(sandbox, "controller-c1")["kubelet_config"]["maxPods"],
            50
        );
        assert_eq!(
            arguments(),
            ["quiet", "glowplug.keep-partition=OLD", "nosmt"]
        );
        assert!(source(sandbox, "install-w1", "/opt/installer").contains("-d /dev/nvme0n1"));
        assert_eq!(has(sandbox, ["all", "dense", "own"]), [true, true, false]);

        let labels = || settings(sandbox, "worker-w1")["node_labels"].clone();
        let worker_keys =
            "classes: dense, kernel_args: [ro], snippets: [own.bu], node_labels: [rack=9, a=b]";
        render(sandbox, &cluster(LAYERS, worker_keys), "").succeeds();
        assert_eq!(
            arguments(),
            ["quiet", "glowplug.keep-partition=OLD", "nosmt", "ro"]
        );
        assert_eq!(has(sandbox, ["all", "dense", "own"]), [true; 3]);
        assert_eq!(labels(), json!(["site=a", "rack=9", "a=b"]));

        let replacing = format!("{worker_keys}, replace: [kernel_args, Snippets, node_labels]");
        render(sandbox, &cluster(LAYERS, &replacing), "").succeeds();
        assert_eq!(arguments(), ["ro", "glowplug.keep-partition=OLD"]);
        assert_eq!(has(sandbox, ["all", "dense", "own"]), [false, false, true]);
        assert_eq!(labels(), json!(["rack=9", "a=b"]));

        let layers = LAYERS.replace("Dense: {", "Dense: {replace: [snippets, node_labels], ");
        render(sandbox, &cluster(&layers, worker_keys), "").succeeds();
        assert_eq!(has(sandbox, ["all", "dense", "own"]), [false, true, true]);
        assert_eq!(labels(), json!(["rack=9", "a=b"]));

        for (keys, cause) in [
            ("node_label", "did you mean node_labels?"),
            ("install_disk", "holds a list"),
            ("keep_partitions", "protects data"),
            ("proxy", "proxy is not set here"),
            ("ssh_authorized_key", "at least one"),
        ] {
            render(sandbox, &cluster(LAYERS, &format!("replace: {keys}")), "").refused_for(cause);
        }

        render(
            sandbox,
            &cluster(
                "snippets: {w1: [all.bu]}\n",
                "snippets: own.bu, replace: snippets",
            ),
            "",
        )
        .succeeds();
        assert_eq!(has(sandbox, ["all", "dense", "own"]), [true, false, true]);
    });
}

#[test]
fn a_machine_with_its_own_snippets_must_say_whether_it_wants_one_that_erases() {
    in_folder(|sandbox| {
        snippet(sandbox, "own");
        for storage in [
            "disks: [{device: /dev/sdb, wipe_table: true}]",
            "filesystems: [{device: /dev/sdb, format: xfs, wipe_filesystem: true}]",
        ] {
            sandbox.write("wipe.bu", format!("{BUTANE}storage: {{{storage}}}"));
            for (key, profile) in [("snippets", "worker"), ("install_snippets", "install")] {
                let with = |worker_keys: &str| {
                    let worker_keys = worker_keys.replace("KEY", key);
                    let top = format!("installer: flatcar\n{key}: [wipe.bu]\n");
                    render(sandbox, &cluster(&top, &worker_keys), "")
                };
                let erases = || {
                    let path = format!("out/matchbox/ignition/mercury-{profile}-w1.ign");
                    sandbox.read(&path).contains("/dev/sdb")
                };
                with("KEY: [own.bu]").refused_for("the cluster's snippet wipe.bu, which may wipe");
                with("KEY: []").refused_for(&format!("replace: [{key}]"));
                with("KEY: [own.bu, wipe.bu]").succeeds();
                assert!(erases());
                with("KEY: [own.bu], replace: [KEY]").succeeds();
                assert!(!erases());
            }
        }
    });
}

#[test]
fn a_machine_with_its_own_arguments_must_say_whether_it_wants_one_that_picks_the_disk() {
    in_folder(|sandbox| {
        let with = |worker_keys: &str| {
            let file = cluster("kernel_args: [glowplug.smallest]\n", worker_keys);
            render(sandbox, &file, "")
        };
        let picks_smallest = || {
            let profile = sandbox.read("out/matchbox/profiles/mercury-install-w1.json");
            profile.contains("glowplug.smallest")
        };
        with("kernel_args: [quiet]").refused_for("the cluster's glowplug.smallest, which decides");
        with("kernel_args: [quiet, glowplug.smallest]").succeeds();
        assert!(picks_smallest());
        with("kernel_args: [quiet], replace: kernel_args").succeeds();
        assert!(!picks_smallest());
    });
}

#[test]
fn a_mistake_in_a_class_is_named_once_at_its_own_line() {
    in_folder(|sandbox| {
        let second = "  - {name: w2, mac: 52:54:00:00:00:02, domain: w2.example.com, classes: a}\n";
        for (class, cause) in [
            (
                "instal_disk: x",
                "line 13: classes.a.instal_disk: unknown key; did you mean install_disk?",
            ),
            (
                "install_disk: /dev/sda1",
                "line 13: classes.a.install_disk: this is a partition",
            ),
            (
                "system_reserved_cpu: lots",
                "line 13: classes.a.system_reserved_cpu",
            ),
            ("pod_cidr: 10.9.0.0/16", "all nodes must agree"),
            ("kubernetes_version: v1.99.0", "never ahead"),
            (
                "extra_args: {kube_proxy: {v: 2}}",
                "every controller applies",
            ),
            (
                "cfssl: {auth_key: '00', auth_key_file: null}",
                "would give this secret",
            ),
            (
                "proxy: {http: 'http://me:word@proxy'}",
                "would give this secret",
            ),
            (
                "proxy: {http: 'http://proxy', no_proxy: 'a:80'}",
                "give no port",
            ),
            ("trusted_cas: missing.pem", "missing.pem"),
            ("keep_partitions: 'A,B'", "an item of its own"),
            ("classes: b", "takes no classes"),
            ("mac: 1", "unknown key"),
        ] {
            let file = cluster(
                &format!("{second}classes: {{a: {{{class}}}}}\n"),
                "classes: a",
            );
            let said = render(sandbox, &file, "").refused_for(cause).stderr();
            assert_eq!(
                said.split(": error: ")
                    .last()
                    .unwrap()
                    .matches("line ")
                    .count(),
                1,
                "{said}"
            );
        }
        render(
            sandbox,
            &cluster("classes: {dense: {}}\n", "classes: [dence]"),
            "",
        )
        .refused_for("no class has this name; did you mean dense?");
    });
}

#[test]
fn strict_snippets_lets_a_warning_pass_for_those_who_ask() {
    in_folder(|sandbox| {
        sandbox.write(
            "a.bu",
            format!("{BUTANE}ignition: {{proxy: {{https_proxy: 'http://proxy'}}}}"),
        );
        let named = "snippets: {w1: a.bu}\n";
        render(sandbox, &cluster(named, "oem_type: ''"), "").refused_for("a.bu");
        render(sandbox, &cluster(named, "strict_snippets: false"), "").succeeds();
        render(
            sandbox,
            &cluster("snippets: a.bu\n", "strict_snippets: false"),
            "",
        )
        .refused_for("a.bu");
        render(
            sandbox,
            &format!("{CLUSTER}snippets: a.bu\nstrict_snippets: no\n"),
            "",
        )
        .succeeds();
    });
}

#[test]
fn a_sites_keys_reach_the_installer_ignition_and_containerd() {
    in_folder(|sandbox| {
        let key = rcgen::KeyPair::generate().unwrap();
        let ca = rcgen::CertificateParams::default()
            .self_signed(&key)
            .unwrap()
            .pem();
        sandbox.write("ca.pem", format!("\u{feff}{}", ca.replace('\n', "\r\n")));
        let site =
            "proxy: {http: 'http://proxy.example.com:3128/', no_proxy: '*.Example.org, 10.0.0.0/8'}
trusted_cas: ca.pem\nkeep_partitions: [-DATA]\n";
        for installer in ["glowplug", "flatcar"] {
            let worker_keys = format!("keep_partitions: 'ceph $x', installer: {installer}");
            render(sandbox, &cluster(site, &worker_keys), "").succeeds();
            for profile in ["install-w1", "worker-w1"] {
                let ignition =
                    &data(sandbox, &format!("ignition/mercury-{profile}.ign"))["ignition"];
                assert_eq!(
                    ignition["proxy"]["httpsProxy"],
                    "http://proxy.example.com:3128"
                );
                let except = ignition["proxy"]["noProxy"].as_array().unwrap();
                for host in [
                    ".example.org",
                    "matchbox.example.com",
                    "k8s.example.com",
                    "10.3.0.0/16",
                ] {
                    assert!(except.contains(&json!(host)), "{except:?}");
                }
                assert_eq!(
                    ignition["security"]["tls"]["certificateAuthorities"][0]["source"],
                    ca
                );
            }
        }
        let words = installer_arguments(sandbox, "w1");
        assert!(
            words.contains("|--keep-partition=-DATA|--keep-partition=ceph $x|"),
            "{words}"
        );
        for profile in ["install-w1", "worker-w1"] {
            sandbox.write(
                "proxy.env",
                source(sandbox, profile, "/etc/glowplug/proxy.env"),
            );
            assert_eq!(
                sandbox.sh(". ./proxy.env; echo $HTTPS_PROXY"),
                "http://proxy.example.com:3128"
            );
            assert_eq!(source(sandbox, profile, "/etc/glowplug/ca/trusted.pem"), ca);
        }
        assert_eq!(
            source(sandbox, "worker-w1", "/etc/ssl/certs/glowplug-1.pem"),
            ca
        );
        let units = data(sandbox, "ignition/mercury-worker-w1.ign")["systemd"]["units"].take();
        let mut units = units.as_array().unwrap().iter();
        let containerd = units
            .find(|unit| unit["name"] == "containerd.service")
            .unwrap();
        assert!(
            containerd["dropins"]
                .to_string()
                .contains("EnvironmentFile=-/etc/glowplug/proxy.env")
        );
        sandbox.write("ca.pem", ca + &key.serialize_pem());
        render(sandbox, &cluster(site, "oem_type: ''"), "").refused_for("holds a private key");
    });
}

#[test]
fn a_dry_run_says_what_each_edit_takes_and_writes_nothing() {
    in_folder(|sandbox| {
        snippet(sandbox, "own");
        let listed = |file: &str, flags: &str| {
            let said = render(sandbox, file, flags).succeeds().stdout();
            said.split_once('\n').unwrap().1.to_owned()
        };
        assert_eq!(listed(CLUSTER, "--dry-run"), "c1: new\nw1: new\n");
        assert!(!sandbox.path("out").exists());
        assert_eq!(listed(CLUSTER, ""), "c1: new\nw1: new\n");
        // A file that is missing from the ledger, but has not changed, makes no machine new.
        sandbox.sh("sed -i /groups.install-w1.json/d out/.glowplug-rendered.json");
        assert_eq!(listed(CLUSTER, ""), "");
        let files = || sandbox.sh("find out -printf '%p %i %C@\\n' | sort");
        let before = files();
        for (worker_keys, expected) in [
            ("oem_type: ''", ""),
            (
                "kubelet_config: {maxPods: 9}",
                "w1: takes a rollout\n  rollout    kubelet_config.maxPods: unset -> 9\n",
            ),
            (
                "keep_partitions: DATA",
                "w1: takes nothing\n  nothing    keep_partitions: +DATA\n",
            ),
            (
                "install_disk: /dev/sdb, node_labels: a=b",
                "w1: takes a reinstall\n  reinstall  install_disk: auto -> /dev/sdb\n  rollout    node_labels: +a=b\n",
            ),
            (
                "snippets: own.bu",
                "w1: takes a rollout\n  rollout    storage.files /etc/own: added\n",
            ),
            (
                "cfssl: {auth_key_file: null, auth_key: '0011'}",
                "w1: takes a rollout\n  rollout    cfssl.auth_key: added\n  rollout    cfssl.auth_key_file: cfssl.key -> null\n",
            ),
        ] {
            assert_eq!(
                listed(&cluster("", worker_keys), "--dry-run --allow-secrets"),
                expected
            );
        }
        assert!(
            listed(&cluster("", "installer: flatcar"), "--dry-run")
                .starts_with("w1: takes nothing\n")
        );
        assert_eq!(files(), before);
        assert_eq!(
            listed(&cluster("", "node_labels: a=b"), ""),
            "w1: takes a rollout\n"
        );

        let other = CLUSTER.replace("c1", "c2").replace("9C-AE", "9C-AF");
        let said = render(sandbox, &other, "--dry-run").succeeds();
        assert!(said.stdout().contains("c1: removed\n"));
        assert!(said.stderr().contains("run glowplug etcd remove c1"));
    });
}

#[test]
fn the_manuals_fleet_renders_with_nothing_dropped() {
    in_folder(|sandbox| {
        sandbox.sh(&format!("cp -r {}/docs/examples/fleet/. .", checkout()));
        let said = sandbox
            .run("glowplug render cluster.yaml -o out")
            .succeeds();
        assert!(
            said.stdout().starts_with("15 machine(s)") && said.stderr().is_empty(),
            "{}",
            said.stderr()
        );
        sandbox.write(
            "classes.yaml",
            format!(
                "{}{}",
                &CLUSTER[..CLUSTER.find("workers:").unwrap()],
                first_yaml(sandbox, "reference/cluster-file")
            ),
        );
        sandbox.sh("glowplug render classes.yaml -o other");
    });
}

#[test]
fn only_matchbox_and_the_release_limit_a_snippets_version() {
    in_folder(|sandbox| {
        let coreos = |release: &str| {
            let more = "os: fedora-coreos\nsnippets: [{variant: fcos, version: 1.7.0}]\n";
            CLUSTER.replace("4459.2.1", release) + more
        };
        render(sandbox, &coreos("44.20260707.3.1"), "").refused_for("Matchbox passes on");
        let check = |release: &str| {
            let matchbox = "matchbox_http_endpoint: http://matchbox.example.com:8080/";
            let served = coreos(release).replace(matchbox, "server_address: 192.0.2.1");
            sandbox.write("served.yaml", served);
            sandbox.run("glowplug-server check served.yaml")
        };
        check("44.20260707.3.1").succeeds();
        check("40.20240701.3.0").refused_for("3.6.0");
    });
}

#[test]
fn a_snippet_cannot_leave_a_download_unchecked_or_without_its_proxy() {
    in_folder(|sandbox| {
        let with = |body: &str, more: &str| {
            let snippets = format!("snippets: [{{variant: flatcar, version: 1.0.0, {body}}}]");
            render(sandbox, &cluster(more, &snippets), "")
        };
        let kubelet =
            |keys: &str| format!("storage: {{files: [{{path: /opt/bin/kubelet, {keys}}}]}}");
        let is_left_to_ignition =
            || download_url(sandbox, "worker-w1", "/opt/bin/kubelet").is_empty();
        with(&kubelet("contents: {inline: mine}"), "").succeeds();
        assert!(is_left_to_ignition());
        with(&kubelet("mode: 0700"), "").succeeds();
        assert!(!is_left_to_ignition());

        let proxy = "ignition: {proxy: {https_proxy: 'http://proxy:3128'}}";
        with(proxy, "strict_snippets: false").succeeds();
        let environment = source(sandbox, "worker-w1", "/etc/glowplug/fetches.env");
        assert!(
            environment.contains("https_proxy=\"http://proxy:3128\""),
            "{environment}"
        );
    });
}
