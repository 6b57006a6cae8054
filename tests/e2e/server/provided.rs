//! Holds every unit and file that a machine is given against what its real system provides. The
//! stand-ins are Debian, so they cannot show that a unit needs something that the real system lacks.

use super::*;
use crate::support::configs::{CLUSTER, data, meaning, render};
use crate::support::contract::{Delivery, Provided};
use crate::support::{checkout, sandboxed};

/// Each system's folder, and its value of `os`.
const SYSTEMS: [(&str, &str); 2] = [("flatcar", "flatcar"), ("fedora_coreos", "fedora-coreos")];
const GROW_ROOT: &str = "variant: flatcar\nversion: 1.0.0\nstorage: {disks: [{device: /dev/disk/by-id/coreos-boot-disk, \
    partitions: [{number: 9, size_mib: 100, resize: true}]}]}";

/// Returns a file in which the controller and the worker between them get every optional unit.
fn cluster_file(os: &str, networking: &str) -> String {
    let download = format!(
        "{{url: 'http://127.0.0.1:1/a', hash: '{}'}}",
        "a".repeat(64)
    );
    format!(
        "{}os: {os}\nnetworking: {networking}\nproxy: {{http: 'http://proxy.example.com:3128'}}
cfssl_node_renew_timer: weekly
api_vip: 192.0.2.100
registries: {{docker.io: {{mirror: mirror.example.com}}}}
downloads: {{kubelet: {download}, cni: {download}, etcd: {download}}}
controllers: [{{name: c1, mac: '52:54:00:00:00:c1', domain: c1.example.com}}]
workers: [{{name: w1, mac: '52:54:00:00:00:01', domain: w1.example.com, network: {{vlan: 7}}}}]\n",
        match os {
            "flatcar" => HEAD.to_owned(),
            _ => HEAD.replace("os_version: 9999.0.0\n", ""),
        }
    )
}

/// Installs the machine onto a file, runs `glowplug node` for it, and returns all that they wrote.
fn deliver(sandbox: &Sandbox, host: &Host<'_>, os: &str, mac: &str) -> Delivery {
    sandbox.sh(&format!(
        "curl -fsSm 60 -o config.ign 'http://127.0.0.1:8080/ignition?mac={mac}&os=installed'
        rm -rf disk root; mkdir root; truncate -s 1G disk"
    ));
    let install = "glowplug install -d disk -i config.ign -k key.asc -b mirror";
    let (partition, configs) = if os == "flatcar" {
        sandbox.write("grow.bu", GROW_ROOT);
        sandbox.sh(&format!("{install} --snippet grow.bu"));
        ("OEM", &["base/base.ign", "config.ign"][..])
    } else {
        sandbox.sh(&format!("{install} --os {os}"));
        ("boot", &["ignition/config.ign"][..])
    };
    let mut delivery = Delivery::default();
    for path in configs {
        let text = sandbox.inside("disk", partition, &format!("cat {path}"));
        let mut config: Value = serde_json::from_str(&text).unwrap();
        // Unpacking the embedded binary would take seconds, and only its path matters.
        let files = config["storage"]["files"].as_array_mut();
        for file in files.into_iter().flatten() {
            if file["path"] == "/opt/bin/glowplug" {
                file["contents"].take();
            }
        }
        delivery.add_config(&meaning(&config));
    }
    sandbox.write("node.yaml", &delivery.files["/etc/glowplug/node.yaml"]);
    // Only a machine whose install wrote its network gets the unit for new cards.
    host.sh(
        "install -D /dev/null root/etc/systemd/network/69-glowplug-a.network
        glowplug node --config node.yaml --root root; rm -r root/etc/systemd/network",
    );
    delivery.add_tree(&sandbox.path("root"));
    // An upgrade writes this unit for as long as it is tried out.
    let unit = "glowplug-confirm.service";
    delivery.add_unit(
        unit,
        &sandbox.read(&format!("{}/systemd/{unit}", checkout())),
    );
    delivery
}

#[test]
fn all_that_is_delivered_works_with_what_the_real_systems_provide() {
    let mut deliveries = Vec::new();
    for (folder, os) in SYSTEMS {
        for networking in ["flannel", "cilium"] {
            sandboxed(|sandbox| {
                match os {
                    "flatcar" => sandbox.lay_out_release(),
                    _ => sandbox.lay_out_coreos(),
                }
                let hosts = sandbox.start_hosts(&["c1", "w1"]);
                sandbox.write("cluster.yaml", cluster_file(os, networking));
                let _server = sandbox.start_server("");
                let macs = ["52:54:00:00:00:c1", "52:54:00:00:00:01"];
                // Only a controller has the pod network's manifests, so one worker is enough.
                let count = if networking == "flannel" { 2 } else { 1 };
                for (host, mac) in hosts.iter().zip(macs).take(count) {
                    let name = format!("{} on {os} with {networking}", host.name);
                    deliveries.push((name, folder, deliver(sandbox, host, os, mac)));
                }
            });
        }
    }
    sandboxed(|sandbox| {
        render(sandbox, &format!("{CLUSTER}installer: flatcar\n"), "").succeeds();
        let mut delivery = Delivery::default();
        delivery.add_config(&data(sandbox, "ignition/mercury-install-w1.ign"));
        // The manual has users add this unit to Flatcar's PXE image, with its settings.
        let unit = sandbox.read(&format!("{}/systemd/glowplug-install.service", checkout()));
        delivery.add_unit("glowplug-install.service", &unit);
        delivery.add_file("/etc/glowplug/install.env", "");
        deliveries.push(("Flatcar's PXE image".to_owned(), "flatcar", delivery));
    });

    let systems = SYSTEMS.map(|(folder, _)| Provided::read(folder));
    let mut faults = Vec::new();
    for (name, folder, delivery) in &deliveries {
        let found = delivery.faults(&Provided::read(folder), &systems);
        faults.extend(found.iter().map(|fault| format!("{name}: {fault}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    for entry in std::fs::read_dir(format!("{}/systemd", checkout())).unwrap() {
        let unit = entry.unwrap().file_name().into_string().unwrap();
        assert!(
            deliveries
                .iter()
                .any(|(.., delivery)| delivery.has_unit(&unit)),
            "no machine in this test gets {unit}; change the test's cluster file so that one does"
        );
    }
}

#[test]
fn each_kind_of_fault_is_found() {
    let systems = SYSTEMS.map(|(folder, _)| Provided::read(folder));
    let [flatcar, coreos] = &systems;
    let faults = |system: &Provided, unit: &str, text: &str| {
        let mut delivery = Delivery::default();
        delivery.add_unit(unit, text);
        delivery.faults(system, &systems).len()
    };
    for (line, on_flatcar, on_coreos) in [
        ("User=232", 0, 1),
        ("Group=232", 0, 1),
        ("User=etcd", 0, 0),
        ("ExecStartPre=-+/usr/sbin/setsebool a on", 1, 0),
        ("ExecStart=python3", 1, 1),
        ("ExecStart=/usr/bin/mkdir -p /data", 0, 1),
        ("ExecStart=/usr/bin/mkdir -p /usr/local/a", 1, 0),
        ("Requires=sshd.socket zincati.service", 1, 1),
        ("After=extend-filesystems.service", 0, 0),
        ("After=extend-filesystem.service", 1, 1),
        ("EnvironmentFile=/etc/absent.env", 1, 1),
        ("ReadWritePaths=/var/absent -/var/optional", 1, 1),
    ] {
        let found = [flatcar, coreos].map(|system| faults(system, "a.service", line));
        assert_eq!(found, [on_flatcar, on_coreos], "{line}");
    }
    assert_eq!(faults(flatcar, "kubelet.service", "[Unit]"), 1);
    assert_eq!(faults(coreos, "a.timer", "[Timer]"), 1);

    let mut delivery = Delivery::default();
    delivery.add_file("/usr/bin/a", "");
    delivery.add_file(
        "/etc/kubernetes/manifests/a.yaml",
        "spec: {volumes: [{hostPath: {path: /usr/libexec/a}}]}",
    );
    assert_eq!(delivery.faults(flatcar, &systems).len(), 2);
}
