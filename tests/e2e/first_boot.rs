//! What an install leaves on OEM for the first boot, and for the next install.

use serde_json::{Value, json};

use crate::install::mirror;
use crate::refusal::assert_refused;
use crate::support::{Sandbox, binary, sandboxed};

const SETTINGS: &str =
    "master_address: k8s\ncfssl: {servers: [ca]}\ncfssl_node_renew_timer: weekly\n";

fn base_config(sandbox: &Sandbox) -> Value {
    let text = sandbox.inside(
        "disk",
        "OEM",
        "test $(stat -c %a base/base.ign) = 600; cat base/base.ign",
    );
    sandbox.write("base.ign", &text);
    serde_json::from_str(&text).unwrap()
}

fn names<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|entry| entry[key].as_str().unwrap())
        .collect()
}

/// Makes `own.bin`, an image whose OEM has a base config, and a grub.cfg with no final newline.
fn image_with_base(sandbox: &Sandbox, base: &Value) {
    sandbox.sh("cp --sparse=always image.bin own.bin; mkdir -p edit");
    let oem = sandbox.partition("own.bin", "OEM");
    sandbox.sh(&format!("mount {} edit; mkdir edit/base; echo '{base}' > edit/base/base.ign; printf 'set oem_id=ec2' > edit/grub.cfg; umount edit", oem.path));
}

#[test]
fn node_config_plants_the_binary_and_merges_with_what_oem_has() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.write("node.yaml", SETTINGS);
        for version in ["2.0.0", "3.2.0"] {
            image_with_base(
                sandbox,
                &json!({"ignition": {"version": version}, "systemd": {"units": [{"name": "oem.service", "contents": "[Unit]"}]}}),
            );
            sandbox.blank_file("disk");
            sandbox.sh("glowplug install -d disk -f own.bin --node-config node.yaml --kernel-arg console=ttyS1 --kernel-arg 'a=$b'");
            let base = base_config(sandbox);
            let units = [
                "oem.service",
                "glowplug-node.service",
                "glowplug-renew.service",
                "glowplug-renew.timer",
                "prometheus-tmpfs-dir.service",
                "kubelet.service",
            ];
            assert_eq!(names(&base["systemd"]["units"], "name"), units);
            assert_eq!(
                base["storage"]["links"][0]["target"],
                "/oem/glowplug/glowplug"
            );
            assert_eq!(
                base["storage"]["files"][0]["filesystem"] == "root",
                version == "2.0.0"
            );
        }
        assert_eq!(sandbox.sh("ignition-validate base.ign"), "");
        sandbox.inside(
            "disk",
            "OEM",
            &format!(
                "test -x glowplug/glowplug; cmp glowplug/glowplug {}",
                binary().display()
            ),
        );
        assert_eq!(
            sandbox.inside("disk", "OEM", "sed '/first_boot/,/^fi$/d' grub.cfg"),
            "set oem_id=ec2\nset linux_append=\"$linux_append console=ttyS1 a=\\$b\""
        );
    });
}

#[test]
fn a_node_asks_dhcp_by_its_mac_address_in_the_initramfs_and_in_the_real_root() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.write("node.yaml", SETTINGS);
        sandbox.blank_file("disk");
        sandbox.sh(
            "glowplug install -d disk -f image.bin --node-config node.yaml --kernel-arg ip=eno1:dhcp",
        );
        let base = base_config(sandbox);
        let path = "/etc/systemd/network/zz-default.network.d/10-glowplug.conf";
        assert!(names(&base["storage"]["files"], "path").contains(&path));

        sandbox.write("grub.cfg", sandbox.inside("disk", "OEM", "cat grub.cfg"));
        sandbox.sh(
            "mkdir initramfs; grep -oP 'systemd.set_credential_binary=tmpfiles.extra:\\K[^\"]*' grub.cfg |
            base64 -d | systemd-tmpfiles --create --root $PWD/initramfs -",
        );
        for unit in ["zz-default", "10-dracut-cmdline-99", "70-eno1"] {
            assert_eq!(
                sandbox.sh(&format!(
                    "cat initramfs/run/systemd/network/{unit}.network.d/*"
                )),
                "[DHCPv4]\nClientIdentifier=mac\n[DHCPv6]\nDUIDType=link-layer"
            );
        }
    });
}

#[test]
fn settings_in_the_config_are_checked_and_its_own_kubelet_unit_is_left() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.blank_file("disk");
        let disk = sandbox.attach("disk");
        let config = |settings: &str, unit: &str, path: &str| {
            let source = format!(
                "data:;base64,{}",
                sandbox.sh(&format!("echo '{settings}' | base64 -w0"))
            );
            let files = json!([{"path": path, "contents": {"source": source}}]);
            let config = json!({"ignition": {"version": "3.3.0"}, "storage": {"files": files}, "systemd": {"units": [{"name": unit, "contents": "[Unit]"}]}});
            format!(
                "{release} -i {}",
                sandbox.write("worker.ign", config.to_string())
            )
        };
        let with_settings =
            |settings: &str| config(settings, "kubelet.service", "/etc/glowplug/node.yaml");
        assert_refused(
            sandbox,
            &disk,
            &with_settings("master_adress: x"),
            "did you mean master_address",
        );
        assert_refused(
            sandbox,
            &disk,
            &config("", "installer.service", "/opt/installer"),
            "install itself again",
        );
        assert_refused(
            sandbox,
            &disk,
            &format!("{} -B arm64-usr", with_settings(SETTINGS)),
            "cannot run on the board",
        );
        assert_refused(
            sandbox,
            &disk,
            &format!("{release} --kernel-arg 'a\"; reboot'"),
            "GRUB",
        );
        assert_refused(sandbox, &disk, &format!("{release} -u"), "-u: ");
        sandbox.sh(&format!(
            "glowplug install -d {} {}",
            disk.path,
            with_settings(SETTINGS)
        ));
        let base = base_config(sandbox);
        assert!(!names(&base["systemd"]["units"], "name").contains(&"kubelet.service"));
        assert_eq!(
            names(&base["storage"]["files"], "path"),
            [
                "/etc/systemd/network/zz-default.network.d/10-glowplug.conf",
                "/etc/systemd/network/yy-vmware.network.d/10-glowplug.conf",
                "/etc/systemd/network/71-default.network.d/10-glowplug.conf",
                "/etc/systemd/system/glowplug-renew.timer.d/calendar.conf"
            ]
        );
    });
}

#[test]
fn keep_leaves_a_finished_install_unless_its_id_differs() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        sandbox.used_file("disk");
        let disk = sandbox.attach("disk");
        let install = |flags: &str| {
            sandbox.sh(&format!(
                "glowplug install -d {} {release} {flags}",
                disk.path
            ))
        };
        assert!(
            install("--if-installed keep --install-id one -i config.ign").starts_with("Success")
        );
        let record: Value =
            serde_json::from_str(&sandbox.inside(&disk.path, "OEM", "cat glowplug/install.json"))
                .unwrap();
        assert_eq!(
            (&record["format"], &record["version"]),
            (&json!(1), &json!("9999.0.0"))
        );
        assert_eq!(
            record["image_digest"],
            format!("sha512-{}", sandbox.sh("sha512sum < packed | cut -c-128"))
        );
        assert_eq!(
            record["ignition_digest"],
            format!(
                "sha256-{}",
                sandbox.sh("sha256sum < config.ign | cut -c-64")
            )
        );

        let before = disk.writes();
        for flags in ["--install-id one", "-V 1.2.3 -b http://127.0.0.1:1"] {
            assert!(install(&format!("--if-installed keep {flags}")).starts_with("Kept"));
        }
        assert_eq!(disk.writes(), before);
        assert!(install("--if-installed keep --install-id two").starts_with("Success"));
        assert!(install("--install-id two").starts_with("Success"));
    });
}

#[test]
fn typhoons_kubelet_unit_gets_the_files_that_it_reads() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("cfssl_node_renew_timer: weekly\n");
        let unit = "[Service]\nExecStartPre=docker run kubelet \\\n  --config=/etc/kubernetes/kubelet.yaml \\\n  --hostname-override=Node2.example.com\n";
        sandbox.write("root/etc/systemd/system/kubelet.service", unit);
        sandbox
            .node("")
            .refused_for("kubelet.service calls the node node2.example.com");
        assert!(
            sandbox
                .sh("sed -i /node_name/d node.yaml; glowplug node --config node.yaml --root root")
                .ends_with("/etc/kubernetes/kubeconfig")
        );
        assert!(crate::node::describe(sandbox, "node").contains("system:node:node2.example.com"));
        sandbox.sh("cd root/etc/kubernetes; cmp kubelet.yaml config/node-kubelet-conf.yaml
                    grep certificate-authority-data kubeconfig | awk '{print $2}' | base64 -d | cmp - ssl/ca.pem");
        assert_eq!(
            sandbox.read("root/etc/systemd/system/kubelet.service"),
            unit
        );

        let calendar = "root/etc/systemd/system/glowplug-renew.timer.d/calendar.conf";
        assert!(sandbox.read(calendar).ends_with("OnCalendar=weekly\n"));
        sandbox.sh(&format!(
            "sed -i /renew_timer/d node.yaml; glowplug node --config node.yaml --root root; test ! -e {calendar}"
        ));
    });
}
