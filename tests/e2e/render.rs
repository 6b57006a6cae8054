//! `glowplug render`, judged by real Ignition, and by `glowplug node` on the settings that it hands out.

use serde_json::json;

use crate::support::cfssl::{self, AUTH_KEY};
use crate::support::configs::{
    BUTANE, CLUSTER, KUBELET_CONFIG, data, download_url, installer_arguments, render, source,
};
use crate::support::sandboxed;

#[test]
fn groups_profiles_and_configs_are_what_matchbox_and_ignition_take() {
    sandboxed(|sandbox| {
        sandbox.write(
            "motd.bu",
            format!("{BUTANE}storage: {{files: [{{path: /etc/motd, contents: {{inline: hi}}}}]}}"),
        );
        let more = "  - {name: w2, mac: '52:54:00:00:00:02', domain: w2.example.com, installer: flatcar, os_channel: flatcar-lts, download_protocol: http, replace: [kernel_args]}
  - name: w3
    mac: 525400000003
    domain: w3.example.com
    installer: flatcar
    cached_install: true
    oem_type: ami
    install_disk: model=it's big,size>1T
kernel_args: [console=ttyS0]
snippets: {w1: [motd.bu]}
install_snippets: [{variant: flatcar, version: 1.0.0, storage: {filesystems: [{device: /dev/sdb, format: xfs}]}}]
";
        render(sandbox, &format!("{CLUSTER}{more}"), "").succeeds();
        assert_eq!(
            sandbox.sh(
                "for config in out/matchbox/ignition/*; do ignition-validate $config; done 2>&1"
            ),
            ""
        );
        let group = json!({"id": "mercury-c1", "name": "mercury-c1", "profile": "mercury-controller-c1", "selector": {"mac": "52:54:00:a1:9c:ae", "os": "installed"}});
        assert_eq!(data(sandbox, "groups/mercury-c1.json"), group);
        assert_eq!(
            data(sandbox, "groups/install-w1.json")["selector"],
            json!({"mac": "52:54:00:b2:2f:86"})
        );

        let boot = |name: &str| {
            data(sandbox, &format!("profiles/mercury-install-{name}.json"))["boot"].clone()
        };
        let url = "flatcar.config.url=http://matchbox.example.com:8080/ignition?uuid=${uuid}&mac=${mac:hexhyp}";
        let args = [
            "initrd=glowplug-initrd-storage.gz",
            url,
            "flatcar.first_boot=yes",
            "console=ttyS0",
        ];
        assert_eq!(
            boot("w1"),
            json!({"kernel": "/assets/glowplug/glowplug-vmlinuz", "initrd": ["/assets/glowplug/glowplug-initrd-storage.gz"], "args": args})
        );
        assert_eq!(
            boot("w2")["kernel"],
            "http://lts.release.flatcar-linux.net/amd64-usr/4459.2.1/flatcar_production_pxe.vmlinuz"
        );
        assert_eq!(
            boot("w2")["args"],
            json!([
                "initrd=flatcar_production_pxe_image.cpio.gz",
                url,
                "flatcar.first_boot=yes"
            ])
        );
        assert_eq!(
            boot("w3")["initrd"][0],
            "/assets/flatcar/4459.2.1/flatcar_production_pxe_image.cpio.gz"
        );

        // A real shell splits the script's words as they were meant.
        assert_eq!(
            installer_arguments(sandbox, "w3"),
            "install|-d|model=it's big,size>1T|-C|stable|-V|4459.2.1|-o|ami|-b|http://matchbox.example.com:8080/assets/flatcar|-i|ignition.json|reboot"
        );
        assert_eq!(
            ["worker-w1", "worker-w2"].map(|profile| source(sandbox, profile, "/etc/motd")),
            ["hi", ""]
        );
        assert_eq!(
            source(sandbox, "worker-w1", "/etc/hostname"),
            "w1.example.com"
        );
        assert_eq!(
            download_url(sandbox, "worker-w1", "/opt/bin/kubelet"),
            "https://dl.k8s.io/release/v1.36.5/bin/linux/amd64/kubelet"
        );
        assert_eq!(
            download_url(sandbox, "worker-w3", "/opt/bin/kubelet"),
            "http://matchbox.example.com:8080/assets/downloads/kubelet/v1.36.5/kubelet"
        );
        assert_eq!(
            ["controller-c1", "worker-w1"].map(|profile| download_url(
                sandbox,
                profile,
                "/opt/downloads/etcd.tar.gz"
            )
            .is_empty()),
            [false, true]
        );
    });
}

#[test]
fn nodes_accept_their_settings_and_secrets_and_write_the_same_manifests() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.make_ca("etcd");
        let _etcd = sandbox.serve_ca("etcd", 8889, &cfssl::config(), "");
        let cluster = CLUSTER
            .replacen(
                "auth_key_file: cfssl.key",
                &format!("auth_key: {AUTH_KEY}"),
                1,
            )
            .replace("W1.example.com", "w1.example.com, node_labels: [rack=a1]");
        render(
            sandbox,
            &format!("{cluster}enable_aggregation: true\npod_cidr: 10.20.0.0/14\nkubelet_config: {{maxPods: 42}}"),
            "--allow-secrets",
        )
        .succeeds();
        sandbox.sh("mkdir -p root/etc/glowplug; cp -r out/secrets root/etc/glowplug; openssl verify -purpose sslclient -CAfile out/secrets/proxy{-ca,}.pem");
        for profile in ["controller-c1", "worker-w1"] {
            sandbox.write(
                "node.yaml",
                source(sandbox, profile, "/etc/glowplug/node.yaml") + "node_ip: 192.0.2.11",
            );
            sandbox.sh("rm -rf root/var/lib/glowplug root/etc/kubernetes/config");
            assert!(!sandbox.node("").succeeds().stderr().contains("warning"));
            assert!(
                sandbox
                    .read("root/var/lib/kubelet/kubeconfig")
                    .contains("https://127.0.0.1:7445")
            );
        }
        assert!(
            sandbox
                .read("root/etc/kubernetes/config/kubelet.env")
                .contains("role=worker,rack=a1")
        );
        assert_eq!(sandbox.yaml(KUBELET_CONFIG)["maxPods"], 42);
        sandbox.sh("diff -r out/assets/manifests root/etc/kubernetes/cluster-manifests");
        let pod = |folder: &str| {
            sandbox.yaml(&format!("{folder}/kube-apiserver.yaml"))["spec"].to_string()
        };
        assert_eq!(
            pod("out/assets/static-manifests").replace("$(POD_IP)", "192.0.2.11"),
            pod("root/etc/kubernetes/manifests")
        );
    });
}

#[test]
fn after_a_full_disk_the_same_render_succeeds_and_leaves_no_drafts() {
    sandboxed(|sandbox| {
        render(sandbox, CLUSTER, "").succeeds();
        let names = |folder: &str| sandbox.sh(&format!("cd {folder}; find . | sort"));
        for kibibytes in (4..48).step_by(4) {
            sandbox.sh(&format!(
                "mkdir -p small; mount -t tmpfs -o size={kibibytes}k none small"
            ));
            sandbox
                .run("glowplug render cluster.yaml -o small")
                .fails(1, "No space left");
            sandbox.sh("mount -o remount,size=9m small; glowplug render cluster.yaml -o small; cd small/secrets
                openssl verify -CAfile proxy{-ca,}.pem; cmp <(openssl pkey -pubout < proxy-key.pem) <(openssl x509 -pubkey -noout < proxy.pem)");
            assert_eq!(names("small"), names("out"));
            sandbox.sh("umount small");
        }
        render(
            sandbox,
            CLUSTER,
            "; rm out/secrets/proxy.pem; glowplug render cluster.yaml -o out",
        )
        .refused_for("lacks proxy.pem");
    });
}

#[test]
fn fedoras_kickstart_and_cloud_configs_pass_their_real_validators() {
    sandboxed(|sandbox| {
        render(
            sandbox,
            &format!("{CLUSTER}os: fedora-atomic\ninstall_disk: sda"),
            "",
        )
        .refused_for("needs an os_version such as 27");
        render(
            sandbox,
            &format!(
                "{}os: fedora-atomic\ninstall_disk: sda\nkernel_args: [quiet]",
                CLUSTER.replace("4459.2.1", "27")
            ),
            "",
        )
        .succeeds();
        let args = [
            "initrd=initrd.img",
            "inst.repo=http://matchbox.example.com:8080/assets/fedora/27/Server/x86_64/os/",
            "inst.ks=http://matchbox.example.com:8080/generic?mac=52:54:00:a1:9c:ae",
            "inst.text",
            "quiet",
        ];
        let boot = json!({"kernel": "/assets/fedora/27/vmlinuz", "initrd": ["/assets/fedora/27/initrd.img"], "args": args});
        assert_eq!(
            data(sandbox, "profiles/mercury-cached-fedora-install-c1.json")["boot"],
            boot
        );
        sandbox.sh("ksvalidator -v F27 out/matchbox/generic/mercury-cached-fedora-install-c1");
        for profile in ["worker-w1", "controller-c1"] {
            sandbox.write(
                "user-data",
                crate::support::expand_template(
                    &sandbox.read(&format!("out/matchbox/generic/mercury-{profile}")),
                )
                .unwrap(),
            );
            assert!(
                sandbox
                    .sh("cloud-init schema -c user-data")
                    .contains("Valid")
            );
            assert_eq!(
                sandbox.yaml("user-data")["ssh_authorized_keys"][0],
                "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73 {{ me }}"
            );
            assert_eq!(
                sandbox
                    .read("user-data")
                    .contains("ETCD_INITIAL_CLUSTER=c1=https://c1.example.com:2380"),
                profile == "controller-c1"
            );
        }
    });
}

#[test]
fn the_unpacking_units_commands_work_on_archives_of_the_official_form() {
    sandboxed(|sandbox| {
        sandbox.sh("mount -t tmpfs none /opt; mkdir -p /opt/downloads cni etcd-v3.6.5-linux-amd64; touch cni/bridge etcd-v3.6.5-linux-amd64/{etcd,etcdctl,etcdutl,README.md}
            tar -C cni -czf /opt/downloads/cni.tar.gz .; tar -czf /opt/downloads/etcd.tar.gz etcd-v*");
        let units = [
            include_str!("../../systemd/glowplug-unpack-cni.service"),
            include_str!("../../systemd/glowplug-unpack-etcd.service"),
        ]
        .concat();
        units
            .lines()
            .filter_map(|line| Some(line.strip_prefix("ExecStart=")?.trim_start_matches('-')))
            .for_each(|command| drop(sandbox.sh(&format!("set -f; {command}"))));
        assert_eq!(
            sandbox.sh("find /opt -type f | sort | xargs"),
            "/opt/bin/etcd /opt/bin/etcdctl /opt/bin/etcdutl /opt/cni/bin/bridge"
        );
    });
}
