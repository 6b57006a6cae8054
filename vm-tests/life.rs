//! From power-on to a registered node.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::machine::{DISK, HOST, Machine, NIC, UEFI, built};
use crate::matchbox::{ENDPOINT, pxe_nic};
use crate::support::cfssl::AUTH_KEY;
use crate::support::{Daemon, Sandbox, sandboxed};

pub const NODE: &str = "/api/v1/nodes/node1.example.com";

pub fn inline_file(path: &str, contents: &str) -> Value {
    json!({"path": path, "contents": {"source": format!("data:;base64,{}", BASE64_STANDARD.encode(contents))}})
}

/// Checks what the kubelet found when it started: containerd 2, and a root that had already grown to
/// fill its 4 GiB disk. The stand-ins' roots have at most 1 GiB before that.
#[track_caller]
pub fn assert_grown_disk_and_containerd_2(node: &Value) {
    let status = &node["status"];
    // Kubernetes prints a quantity in the largest unit that divides it.
    let disk = status["capacity"]["ephemeral-storage"].as_str().unwrap();
    let bytes = [("Ki", 10), ("Mi", 20), ("Gi", 30)]
        .into_iter()
        .find_map(|(unit, shift)| Some(disk.strip_suffix(unit)?.parse::<u64>().ok()? << shift));
    assert!(bytes > Some(2 << 30), "{status:#}");
    let runtime = status["nodeInfo"]["containerRuntimeVersion"].as_str();
    assert!(
        runtime.unwrap().starts_with("containerd://2."),
        "{status:#}"
    );
}

/// Waits until the Node has reported its disk, which may be after it has registered.
#[track_caller]
pub fn await_node_with_disk(sandbox: &Sandbox, machine: &mut Machine<'_>, path: &str) -> Value {
    machine.until("the Node's disk", |_| {
        let node: Value =
            serde_json::from_str(&sandbox.kubectl(&format!("get --raw {path}"))?).unwrap();
        let has_disk = node["status"]["capacity"]["ephemeral-storage"].is_string();
        has_disk.then_some(node)
    })
}

/// cfssl and a control plane, which the guest reaches at `HOST`.
pub fn start_cluster(sandbox: &Sandbox) -> (Daemon, [Daemon; 2]) {
    sandbox.become_node();
    (sandbox.start_cfssl(""), sandbox.start_control_plane(""))
}

/// A worker's config, which fetches a kubelet as it would on Flatcar.
pub fn worker_config(sandbox: &Sandbox) -> Value {
    sandbox.sh("mkdir -p matchbox/assets; ln -s $(command -v kubelet) matchbox/assets/");
    let settings = format!(
        "master_address: {HOST}:6443\ncfssl: {{servers: [{HOST}], auth_key: {AUTH_KEY}}}\nnode_labels: [rack=a1]\ncfssl_node_renew_timer: Sun 03:00\n"
    );
    let kubelet = json!({"path": "/opt/bin/kubelet", "mode": 0o755, "contents": {"source": format!("{ENDPOINT}/assets/kubelet")}});
    let report = "[Unit]\nAfter=glowplug-node.service\n[Service]\nExecStart=sh -c 'systemctl start glowplug-renew.service && \
        echo REPORT $$(systemctl show --value -p TimersCalendar -p ActiveState glowplug-renew.timer) $$(stat -fc %%T /etc/prom-text-collectors /sys/fs/cgroup) $$(cat /proc/cmdline)'\n\
        [Install]\nWantedBy=multi-user.target\n";
    json!({
        "ignition": {"version": "3.3.0"},
        "storage": {"files": [inline_file("/etc/hostname", "node1.example.com"), inline_file("/etc/glowplug/node.yaml", &settings), kubelet]},
        "systemd": {"units": [{"name": "report.service", "enabled": true, "contents": report}]},
    })
}

#[test]
fn whole_life_under_bios_from_an_unchanged_typhoon_profile() {
    sandboxed(|sandbox| {
        let _cluster = start_cluster(sandbox);
        sandbox.add_typhoon_install(&built("STAND_IN"), "/dev/vda", "");
        let _matchbox = sandbox.start_matchbox();
        let config = worker_config(sandbox);
        sandbox.sh("truncate -s 4G disk");
        let mut machine = sandbox.power_on(&format!(
            "-m 1536 -boot order=c,once=n {DISK} {}",
            pxe_nic()
        ));
        // Until the worker's group exists, Matchbox answers with the install config.
        machine.expect("it is the install boot's own config");
        sandbox.add_profile("worker", true, Value::Null, &config.to_string());
        machine.expect("Success! Installed Flatcar Container Linux stable 9999.0.0 on /dev/vda");
        let report = machine.expect("]: REPORT ");
        assert!(
            report.contains("OnCalendar=Sun *-*-* 03:00:00")
                && !report.contains("05:45")
                && report.contains("active tmpfs cgroup2fs"),
            "{report}"
        );
        let node = await_node_with_disk(sandbox, &mut machine, NODE);
        assert_eq!(node["metadata"]["labels"]["rack"], "a1");
        assert_grown_disk_and_containerd_2(&node);
        drop(machine);
        let table = sandbox.sh("sgdisk --verify --print disk");
        assert!(
            table.contains("No problems found") && !table.contains("00000000-0000-"),
            "{table}"
        );
    });
}

#[test]
fn whole_life_under_uefi_with_a_fixed_address_and_root_reformatted() {
    sandboxed(|sandbox| {
        let _cluster = start_cluster(sandbox);
        let arguments = "glowplug.uefi glowplug.kernel-arg=own=$x;y ip=10.0.2.77::10.0.2.2:255.255.255.0::enp0s4:none nameserver=10.0.2.3";
        sandbox.add_typhoon_install(&built("STAND_IN"), "/dev/vda", arguments);
        let mut config = worker_config(sandbox);
        config["storage"]["filesystems"] = json!([{"device": "/dev/disk/by-partlabel/ROOT", "format": "xfs", "label": "ROOT", "wipeFilesystem": true}]);
        sandbox.add_profile("worker", true, Value::Null, &config.to_string());
        let _matchbox = sandbox.start_matchbox();
        sandbox.sh("truncate -s 4G disk");
        let mut machine = sandbox.power_on(&format!("-m 1536 {UEFI} {DISK} {},addr=4", pxe_nic()));
        machine.expect("Success! Installed");
        assert!(
            machine
                .expect("BdsDxe: starting Boot")
                .contains("\"Flatcar Container Linux stable\"")
        );
        let report = machine.expect("]: REPORT ");
        assert!(
            report.contains("own=$x;y ip=10.0.2.77") && report.contains(":enp0s4:none:10.0.2.3 "),
            "{report}"
        );
        let has_address = |_: &str| {
            sandbox
                .kubectl(&format!("get --raw {NODE}"))
                .filter(|node| node.contains("\"10.0.2.77\""))
        };
        machine.until("the node at its fixed address", has_address);
        assert_grown_disk_and_containerd_2(&await_node_with_disk(sandbox, &mut machine, NODE));
        drop(machine);
        assert_eq!(
            sandbox
                .partition("disk", "ROOT")
                .sh("blkid -p -o value -s TYPE"),
            "xfs"
        );
    });
}

#[test]
fn keep_boots_a_finished_install_by_one_uefi_entry_or_stops_under_bios() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        let arguments = |id: &str| {
            format!(
                "{} glowplug.disk=/dev/vda glowplug.if-installed=keep glowplug.install-id={id}",
                crate::machine::FROM_MIRROR
            )
        };
        let uefi = format!("-m 512 {UEFI} {DISK} {NIC}");
        let entry = |console: &str| {
            console
                .lines()
                .find(|line| line.contains("boots next"))
                .unwrap()
                .to_owned()
        };
        let first = entry(
            &sandbox
                .boot_installer(&uefi, &format!("{} glowplug.uefi", arguments("one")))
                .installs(),
        );

        let written = sandbox.sh("sha256sum disk");
        let mut machine = sandbox.boot_installer(&uefi, &arguments("one"));
        machine.expect("Kept the finished install");
        assert_eq!(entry(&machine.goes_off()), first);
        let mut machine = sandbox.boot_installer(&format!("{DISK} {NIC}"), &arguments("one"));
        machine.expect("make the machine boot from its disk first");
        machine.expect("glowplug: stopped;");
        drop(machine);
        assert_eq!(sandbox.sh("sha256sum disk"), written);

        assert_eq!(
            entry(
                &sandbox
                    .boot_installer(&uefi, &format!("{} glowplug.uefi", arguments("two")))
                    .installs()
            ),
            first
        );
        assert!(
            sandbox
                .inside("disk", "OEM", "cat glowplug/install.json")
                .contains("\"install_id\": \"two\"")
        );
    });
}
