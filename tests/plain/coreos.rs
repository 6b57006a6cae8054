//! Fedora CoreOS in a cluster file, and its shorthands in Butane.

use serde_json::json;

use crate::support::configs::{CLUSTER, data, render, source, translate};
use crate::support::in_folder;

fn with_worker(settings: &str) -> String {
    CLUSTER.replace("name: w1,", &format!("name: w1, {settings},"))
}

#[test]
fn a_cluster_may_mix_systems_and_a_change_of_system_takes_a_reinstall() {
    in_folder(|sandbox| {
        render(sandbox, CLUSTER, "").succeeds();
        let flatcars = data(sandbox, "ignition/mercury-controller-c1.ign");
        let more = "os_stream: testing\nos_channel: flatcar-beta\ncached_install: true\nproxy: {https: 'https://p:1'}\n";
        let mixed = with_worker("os: fedora-coreos");
        let changes = render(sandbox, &mixed, "--dry-run").succeeds().stdout();
        assert!(
            changes.contains("Fedora CoreOS")
                && changes.contains("reinstall")
                && !changes.contains("c1"),
            "{changes}"
        );
        render(sandbox, &mixed, "").succeeds();
        assert_eq!(
            data(sandbox, "ignition/mercury-controller-c1.ign"),
            flatcars
        );

        render(sandbox, &format!("{mixed}{more}"), "").succeeds();
        let script = |name| source(sandbox, name, "/opt/installer").replace(" \\\n ", "");
        let wanted = "--os fedora-coreos -d auto -C testing -V current -b http://matchbox.example.com:8080/assets/fedora-coreos ";
        assert!(
            script("install-w1").contains(wanted)
                && script("install-c1").contains("-C beta -V 4459.2.1")
        );
        assert!(
            source(sandbox, "worker-w1", "/etc/containerd/config.toml")
                .contains("enable_selinux = true")
        );
        let units = data(sandbox, "ignition/mercury-worker-w1.ign")["systemd"].to_string();
        assert!(
            units.contains("zincati.service")
                && !units.contains("locksmithd")
                && !units.contains("update-engine")
        );
        assert_eq!(units.matches("\"name\":\"containerd.service\"").count(), 1);

        render(
            sandbox,
            &CLUSTER.replace("os_version: 4459.2.1", "os: fedora-coreos"),
            "",
        )
        .succeeds();
        assert!(
            source(sandbox, "controller-c1", "/etc/glowplug/node.yaml")
                .contains("trusted_certs_dir: /etc/pki/")
        );
    });
}

#[test]
fn what_it_cannot_be_given_is_refused() {
    in_folder(|sandbox| {
        sandbox.write(
            "usr.bu",
            "variant: fcos\nversion: 1.5.0\nstorage: {files: [{path: /usr/bin/a}]}",
        );
        for (settings, cause) in [
            ("os_version: 4459.2.1", "not a version of Fedora CoreOS"),
            (
                "os_version: 44.20260707.2.1",
                "belongs to the stream testing",
            ),
            ("os_stream: beta", "stable"),
            ("oem_type: ami", "no OEM images"),
            ("root_mirror: /dev/sdb", "boot_device.mirror"),
            ("installer: flatcar", "use installer: glowplug"),
            ("snippets: usr.bu", "read-only /usr"),
            ("kernel_args: [glowplug.os=flatcar]", "use the key os"),
            (
                "kernel_args: [coreos.inst.install_dev=/dev/sdb]",
                "use os, install_disk",
            ),
        ] {
            render(
                sandbox,
                &with_worker(&format!("os: fedora-coreos, {settings}")),
                "",
            )
            .refused_for(cause);
        }
        for cluster in [
            format!("{CLUSTER}os_stream: stable"),
            with_worker("os_stream: stable"),
            CLUSTER.replace(
                "os_version: 4459.2.1",
                "os: fedora-coreos\nos_channel: flatcar-beta",
            ),
        ] {
            render(sandbox, &cluster, "").refused_for("which no machine has");
        }
    });
}

#[test]
fn the_users_storage_is_merged_over_what_boot_device_and_grub_stand_for() {
    in_folder(|sandbox| {
        sandbox.write(
            "a.bu",
            "variant: fcos\nversion: 1.5.0\ngrub: {users: [{name: a, password_hash: x}, {name: b, password_hash: z}]}
boot_device: {layout: aarch64, mirror: {devices: [/dev/a, /dev/b]}, luks: {tpm2: true, discard: true}}
storage:
  disks: [{device: /dev/b, partitions: [{label: var-2}, {label: root-2, size_mib: 9000}]}]
  filesystems: [{device: /dev/mapper/root, format: ext4}]",
        );
        let storage = &translate(sandbox, "a.bu -s")["storage"];
        let all = |list: &serde_json::Value, key: &str| {
            json!(Vec::from_iter(
                list.as_array().unwrap().iter().map(|item| &item[key])
            ))
        };
        let second = &storage["disks"][1]["partitions"];
        assert_eq!(
            all(second, "label"),
            json!(["reserved-2", "esp-2", "boot-2", "root-2", "var-2"])
        );
        assert_eq!(all(second, "sizeMiB"), json!([1, 127, 384, 9000, null]));
        assert_eq!(
            all(&storage["filesystems"], "format"),
            json!(["ext4", "vfat", "vfat", "ext4", "ext4"])
        );
        assert_eq!(
            all(&storage["raid"], "options"),
            json!([["--metadata=1.0"], null])
        );
        assert_eq!(
            storage["luks"],
            json!([{"name": "root", "label": "luks-root", "device": "/dev/md/md-root", "wipeVolume": true, "discard": true, "clevis": {"tpm2": true}}])
        );
        assert_eq!(
            storage["files"][0]["append"][0]["source"],
            "# Generated by Butane\n\nset superusers=\"a b\"\npassword_pbkdf2 a x\npassword_pbkdf2 b z\n"
        );

        for (version, body, cause) in [
            (
                "1.7.0",
                "boot_device: {mirror: {devices: [/dev/a, /dev/b]}}",
                "boot_device.mirror: a mirror needs a layout",
            ),
            (
                "1.5.0",
                "boot_device: {layout: x86_64, mirror: {devices: [/dev/a]}}",
                "two disks or more",
            ),
            (
                "1.5.0",
                "boot_device: {layout: s390x-virt}",
                "expected one of",
            ),
            (
                "1.5.0",
                "boot_device: {luks: {tang: [{url: 'https://a'}]}}",
                "line 3: boot_device.luks.tang[0].thumbprint",
            ),
            (
                "1.5.0",
                "grub: {users: [{name: a}]}",
                "password_hash: this is required",
            ),
            ("1.4.0", "grub: {users: [{name: a}]}", "unknown key"),
            ("1.2.0", "boot_device: {luks: {tpm2: true}}", "unknown key"),
        ] {
            sandbox.write("a.bu", format!("variant: fcos\nversion: {version}\n{body}"));
            sandbox.run("glowplug translate -s a.bu").refused_for(cause);
        }
    });
}
