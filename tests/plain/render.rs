//! `glowplug render`: what it writes for a cluster file, and what it refuses.

use serde_json::json;

use crate::support::configs::{
    CLUSTER, data, installer_arguments, render, source, with_readable_ssh_key,
};
use crate::support::{checkout, in_folder};

/// `CLUSTER`, with more keys for the whole and for its worker.
fn with(top: &str, worker: &str) -> String {
    format!(
        "{}{top}\n",
        CLUSTER.replace("name: w1,", &format!("{worker} name: w1,"))
    )
}

#[test]
fn a_second_render_changes_only_what_it_must_and_only_its_own() {
    in_folder(|sandbox| {
        let state = || sandbox.sh("find out -type f -printf '%p %i %m %C@\\n' | sort");
        render(sandbox, CLUSTER, "").succeeds();
        assert_eq!(
            sandbox.sh("stat -c %a out/secrets out/secrets/* | xargs"),
            "700 600 600 600 600 600"
        );
        sandbox.write("out/matchbox/groups/install-mine.json", "{}");
        let before = state();
        render(
            sandbox,
            &format!("\u{feff}{}", CLUSTER.replace('\n', "\r\n")),
            "",
        )
        .succeeds();
        assert_eq!(state(), before);
        sandbox.sh("glowplug render cluster.yaml -o again; diff -r -x secrets -x install-mine.json out again");

        render(sandbox, &CLUSTER.replace("w1", "mine"), "")
            .refused_for("install-mine.json is not from an earlier render");
        render(sandbox, CLUSTER.split("workers").next().unwrap(), "").succeeds();
        let others = |state: &str| {
            state
                .lines()
                .filter(|line| !line.contains("w1.") && !line.contains(".glowplug"))
                .collect::<Vec<_>>()
                .join("\n")
        };
        assert!(!state().contains("w1.") && others(&state()) == others(&before));
    });
}

#[test]
fn all_mistakes_are_reported_at_once_and_nothing_is_written() {
    in_folder(|sandbox| {
        let more = "  - {name: W1, mac: '52:54:00:A1:9C:AE', domain: w2.example.com, node_taints: [x]}
os_channel: stable
pod_cidr: 10.3.128.0/17
kernel_args: [\"a\\nboot\"]
snippets: [\"variant: flatcar\\nversion: 1.0.0\\nstorge: {}\", \"variant: fcos\\nversion: 1.6.0\", absent.bu]
install_snippets: {w9: []}
downloads: {kubelet: {url: 'https://example.com/k', hash: abc}}
";
        let errors = render(sandbox, &format!("{CLUSTER}{more}"), "")
            .exits(2)
            .stderr();
        for mistake in [
            "line 12: workers[1].name: w1 is repeated",
            "line 12: workers[1].mac: 52:54:00:a1:9c:ae is repeated",
            "line 12: workers[1].node_taints[0]",
            "line 13: os_channel",
            "line 14: pod_cidr",
            "line 15: kernel_args[0]",
            "did you mean storage?",
            "spec 3.0 to 3.4",
            "absent.bu",
            "line 17: install_snippets.w9: no machine",
            "line 18: downloads.kubelet.hash",
        ] {
            assert!(errors.contains(mistake), "{mistake} in {errors}");
        }
        let key_snippet = "snippets: [{variant: flatcar, version: 1.0.0, storage: {files: [{path: /etc/glowplug/cfssl.key, contents: {inline: 5ec2e7}}]}}]\nworkers:";
        for (from, to, cause) in [
            (
                "auth_key_file: cfssl.key",
                "auth_key: 5ec2e7",
                "--allow-secrets",
            ),
            ("[127.0.0.1]", "['http://me:5ec2e7@ca']", "--allow-secrets"),
            ("workers:", key_snippet, "the file /etc/glowplug/cfssl.key"),
            (
                "\ncfssl:",
                "\nkubeconfig: /etc/kubeconfig\n#",
                "hold no CA key",
            ),
            ("mercury", "install", "twice"),
            (
                "workers:",
                "kernel_args: [glowplug.if-instaled=keep]\nworkers:",
                "did you mean glowplug.if-installed",
            ),
            (
                "workers:",
                "kernel_args: ['ip=${ip}', 'team=team0:eth0']\nworkers:",
                "team= is not supported",
            ),
            (
                "workers:",
                "kernel_args: [console=ttyS0,115200n8]\nworkers:",
                "put quotes",
            ),
            (
                "workers:",
                "install_disk: /dev/nvme0n1p2\nworkers:",
                "is a partition",
            ),
            (
                "workers:",
                "install_disk: transport=ssd\nworkers:",
                "the transports are",
            ),
            ("4459.2.1", "latest", "os_channel names the channel"),
            (":8889", ":8888", "any worker could access etcd"),
            (
                "name: w1,",
                "name: w1, node_ip: 192.0.2,",
                "workers[0].node_ip",
            ),
        ] {
            assert!(
                !render(sandbox, &CLUSTER.replace(from, to), "")
                    .refused_for(cause)
                    .stderr()
                    .contains("5ec2e7")
            );
        }
        assert!(!sandbox.path("out").exists());
    });
}

#[test]
fn what_protects_data_reaches_the_install_or_is_refused() {
    in_folder(|sandbox| {
        let wipe = "{variant: flatcar, version: 1.0.0, storage: {disks: [{device: /dev/sda, wipe_table: true}]}}";
        let top = format!(
            "installer: flatcar\ninstall_snippets: [{wipe}]\n\
             kernel_args: ['glowplug.keep_partition=\"my data\"', glowplug.if-installed=keep, glowplug.after=poweroff]"
        );
        render(
            sandbox,
            &with(
                &top,
                "kernel_args: [quiet, glowplug.dry-run], replace: kernel_args,",
            ),
            "",
        )
        .succeeds();
        let start = "install|-d|auto|-C|stable|-V|4459.2.1|--snippet|/opt/install-disk.ign|-i|ignition.json";
        let kept = "--keep-partition=my data|--if-installed=keep";
        assert_eq!(
            installer_arguments(sandbox, "c1"),
            format!("{start}|{kept}|poweroff")
        );
        assert_eq!(
            installer_arguments(sandbox, "w1"),
            format!("{start}|--dry-run|{kept}|")
        );
        assert!(data(sandbox, "ignition/mercury-install-c1.ign")["storage"]["disks"].is_null());

        render(
            sandbox,
            &with(
                "kernel_args: [glowplug.keep-partition=data]",
                "kernel_args: [quiet], replace: kernel_args,",
            ),
            "",
        )
        .succeeds();
        let args = data(sandbox, "profiles/mercury-install-w1.json")["boot"]["args"].clone();
        assert_eq!(
            args.as_array().unwrap()[3..],
            ["quiet", "glowplug.keep-partition=data"]
        );

        let own_script = "install_snippets: [{variant: flatcar, version: 1.0.0, storage: {files: [{path: /opt/installer, contents: {inline: x}}]}}]";
        let long = format!("{}, glowplug.keep-partition=data", "x".repeat(1900));
        for (more, arguments, cause) in [
            (
                "os: fedora-atomic, os_version: 27, install_disk: sda",
                "glowplug.keep-partition=data",
                "cannot be honoured by fedora-atomic",
            ),
            (
                "installer: flatcar",
                "glowplug.keep-partiton=data",
                "did you mean glowplug.keep-partition?",
            ),
            (
                "installer: flatcar",
                "'glowplug.keep-partition=${label}'",
                "expands no variable",
            ),
            (
                "installer: flatcar",
                "glowplug.log=logs:514",
                "cannot be honoured by Flatcar's PXE image",
            ),
            (
                &format!("installer: flatcar, {own_script}"),
                "glowplug.dry-run",
                "a snippet replaces /opt/installer",
            ),
            (
                "os: flatcar",
                "'glowplug.kep-partition=${label}'",
                "did you mean glowplug.keep-partition?",
            ),
            (
                "os: flatcar",
                "glowplug.keep-partition=data,logs",
                "line 11: workers[0].kernel_args: YAML splits",
            ),
            (
                "os: flatcar",
                "glowplug.disk=transport=nvme,size<1T",
                "cluster.yaml: line 11: the kernel_args of w1",
            ),
            (
                "os: flatcar",
                "glowplug.disk=transport=ssd",
                "the transports are",
            ),
            ("os: flatcar", &long, "limit of 2047 bytes"),
        ] {
            render(
                sandbox,
                &with("", &format!("{more}, kernel_args: [{arguments}],")),
                "",
            )
            .refused_for(cause);
        }
        let warnings = |list: &str| {
            render(sandbox, &with(&format!("kernel_args: {list}"), ""), "")
                .succeeds()
                .stderr()
        };
        assert!(
            warnings("[isolcpus=1,2]").contains("line 12: kernel_args: YAML splits isolcpus=1,2")
        );
        assert!(
            warnings("[glowplug.keep-partition=data, logs]")
                .contains("write glowplug.keep-partition=logs")
        );
        assert!(
            !warnings("[quiet,splash, 'isolcpus=1,2', glowplug.keep-partition=a, quiet]")
                .contains("kernel")
        );
    });
}

#[test]
fn what_would_not_boot_is_refused() {
    in_folder(|sandbox| {
        let snippet = |key: &str, body: &str| {
            format!("{key}: [{{variant: flatcar, version: 1.0.0, {body}}}]")
        };
        let fixed = "kernel_args: ['ip=192.0.2.5:::24::eno1:none', nameserver=192.0.2.53]";
        let second = "  - {name: w2, mac: '52:54:00:00:00:02', domain: w2.example.com, node_ip: '::ffff:192.0.2.5'}";
        for (top, worker, cause) in [
            (
                second,
                "node_ip: 192.0.2.5,",
                "line 12: w2: node_ip: 192.0.2.5 is also the address of w1, on line 11",
            ),
            (
                second,
                &format!("{fixed},"),
                "192.0.2.5 is also the address of w1",
            ),
            (
                fixed,
                "",
                "w1: kernel_args: 192.0.2.5 is also the address of c1",
            ),
            (
                "kernel_args: ['vlan=eno1.7:eno1']",
                "snippets: [{variant: flatcar, version: 1.0.0, storage: {files: [{path: /a, contents: {source: 'https://a/b'}}]}}],",
                "has only a VLAN",
            ),
            ("", "os_version: 3033.3.5,", "too new for Flatcar 3033.3.5"),
            (
                "",
                "os_version: 3510.3.7, snippets: [{variant: flatcar, version: 1.1.0}],",
                "too new for Flatcar 3510.3.7",
            ),
            (
                &snippet(
                    "snippets",
                    "storage: {files: [{path: /a, append: [{source: 'oem:///a'}]}]}",
                ),
                "",
                "oem: URLs",
            ),
            (
                &snippet(
                    "snippets",
                    "storage: {files: [{path: /etc/systemd/system/kubelet.service}]}",
                ),
                "",
                "a unit of this config is written there too",
            ),
            (
                &snippet(
                    "install_snippets",
                    "systemd: {units: [{name: a.service, mask: true}]}",
                ),
                "",
                "a.service",
            ),
            (
                "",
                "ssh_authorized_key: [command=\"a b\",no-pty ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73],",
                "put quotes",
            ),
        ] {
            render(sandbox, &with(top, worker), "").refused_for(cause);
        }
        let long = format!("{}.{}.example.com", "n".repeat(40), "r".repeat(20));
        render(sandbox, &CLUSTER.replace("W1.example.com", &long), "").refused_for("63");
        assert!(!sandbox.path("out").exists());
    });
}

#[test]
fn nodes_are_given_the_port_that_the_api_listens_on() {
    in_folder(|sandbox| {
        for (written, meant) in [
            ("master_address: c1.example.com", "c1.example.com:6443"),
            (
                "master_address: https://c1.example.com/",
                "c1.example.com:6443",
            ),
            ("master_address: k8s.example.com", "k8s.example.com:6443"),
            ("master_address: k8s.example.com:443", "k8s.example.com:443"),
            (
                "master_address: k8s.example.com\nexternal_apiserver_port: 8443",
                "k8s.example.com:8443",
            ),
            ("k8s_domain_name: k8s.example.com", "k8s.example.com:6443"),
        ] {
            render(
                sandbox,
                &CLUSTER.replace("api_servers: [k8s.example.com]", written),
                "",
            )
            .succeeds();
            for profile in ["controller-c1", "worker-w1"] {
                sandbox.write(
                    "node.yaml",
                    source(sandbox, profile, "/etc/glowplug/node.yaml"),
                );
                assert_eq!(sandbox.yaml("node.yaml")["master_address"], meant);
            }
            sandbox.sh(&format!("grep -r https://{meant} out/assets/manifests"));
        }
    });
}

#[test]
fn typhoons_variables_mean_what_they_do_there() {
    in_folder(|sandbox| {
        let more = "worker_node_labels: {W1: [zone=a], gone: []}\nworker_node_taints: {w1: ['gpu=yes:NoSchedule']}
components: {enable: null}\nnetwork_mtu: 1480\ninstall_disk: vda\ninstaller: flatcar
service_account_issuer: https://kubernetes.default.svc.cluster.local";
        let keys = "ssh_authorized_key: [\"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73 a\\r\\n# b\\nssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIPa5uKa1e2/Qc5FDonqxFwWb5weSSvYA7Lj0dt1ZNKpk b\\n\", ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73 a], replace: ssh_authorized_key,";
        let cluster = with(more, keys).replace("4459.2.1", "current-2024");
        assert!(
            render(sandbox, &cluster, "")
                .succeeds()
                .stderr()
                .contains("network_mtu is Typhoon's")
        );
        sandbox.write(
            "node.yaml",
            source(sandbox, "worker-w1", "/etc/glowplug/node.yaml"),
        );
        let settings = sandbox.yaml("node.yaml");
        assert_eq!(
            [&settings["node_labels"][0], &settings["node_taints"][0]],
            ["zone=a", "gpu=yes:NoSchedule"]
        );
        assert!(
            installer_arguments(sandbox, "w1")
                .starts_with("install|-d|/dev/vda|-C|stable|-V|current-2024|")
        );
        let user = data(sandbox, "ignition/mercury-worker-w1.ign")["passwd"]["users"][0].clone();
        assert_eq!(
            user["sshAuthorizedKeys"],
            json!([
                "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73 a",
                "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIPa5uKa1e2/Qc5FDonqxFwWb5weSSvYA7Lj0dt1ZNKpk b"
            ])
        );
        for (top, worker, cause) in [
            (
                "worker_node_labels: {c1: [a=b]}",
                "",
                "line 12: worker_node_labels.c1: no worker has this name",
            ),
            (
                "worker_node_taints: {w1: [a]}",
                "",
                "line 12: worker_node_taints.w1[0]",
            ),
            (
                "worker_node_labels: {w1: [a=b]}",
                "node_labels: [c=d],",
                "in one place",
            ),
            ("worker_macs: [a]", "", "list workers as"),
        ] {
            render(sandbox, &with(top, worker), "").refused_for(cause);
        }
    });
}

#[test]
fn the_first_releases_folder_opens_whole_and_for_its_own_cluster_only() {
    in_folder(|sandbox| {
        let stored = format!("{}/tests/data/rendered-0.1", checkout());
        sandbox.sh(&format!("cp -r {stored}/out ."));
        let cluster = sandbox.read(&format!("{stored}/cluster.yaml"));
        let cluster = with_readable_ssh_key(&cluster);
        let other = cluster.replace("mercury", "venus").replace("w1", "v1");
        render(sandbox, &other, "").refused_for("secrets of the cluster mercury");
        sandbox.sh(&format!("diff -r {stored}/out out"));

        assert!(
            render(sandbox, &cluster, "")
                .succeeds()
                .stdout()
                .contains(" 0 removed")
        );
        sandbox.sh(&format!(
            "diff -r -x ignition -x '.glowplug-*' {stored}/out out"
        ));
        sandbox.write(
            "out/matchbox/groups/mine.json",
            r#"{"selector": {"mac": "52-54-00-B2-2F-86"}}"#,
        );
        render(sandbox, &cluster, "").refused_for("mine.json selects the MAC address of w1 too");

        // With no machine left, the secrets are still that cluster's.
        assert!(
            render(sandbox, cluster.split("workers").next().unwrap(), "")
                .succeeds()
                .stdout()
                .contains(" 6 removed")
        );
        render(sandbox, &other, "").refused_for("secrets of the cluster mercury");
        sandbox.sh(&format!(
            "diff -r {stored}/out/secrets out/secrets; test -e out/matchbox/groups/mine.json"
        ));
    });
}

#[test]
fn a_dry_run_counts_the_files_that_the_real_run_writes_and_removes() {
    in_folder(|sandbox| {
        let assert_same = |file: &str| {
            let [preview, real] = ["--dry-run", ""].map(|flags| {
                let said = render(sandbox, file, flags).succeeds().stdout();
                said.lines().next().unwrap().replace("would be ", "")
            });
            assert_eq!(preview, real);
        };
        assert_same(CLUSTER);
        sandbox.sh("rm out/matchbox/groups/install-w1.json");
        assert_same(CLUSTER.split("workers").next().unwrap());
    });
}

#[test]
fn a_link_to_nowhere_is_refused_before_any_write() {
    in_folder(|sandbox| {
        sandbox.sh("mkdir out; ln -s ../elsewhere out/matchbox");
        render(sandbox, CLUSTER, "")
            .refused_for("out/matchbox is a link to a folder that does not");
        assert_eq!(sandbox.sh("ls -A out"), "matchbox");
        sandbox.sh("mkdir elsewhere");
        render(sandbox, CLUSTER, "").succeeds();
        assert!(sandbox.path("elsewhere/groups/install-w1.json").exists());
    });
}
