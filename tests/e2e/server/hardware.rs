//! Machines of two architectures, with and without iPXE, and over IPv6.

use super::*;
use crate::support::configs::meaning;
use crate::support::{eventually, sandboxed};

fn arguments(query: &str) -> (u16, String) {
    let (status, line) = plain(
        &format!("/arguments?mac=02:00:00:00:00:09&{query}"),
        &Value::Null,
    );
    (
        status,
        line.as_str().map_or(line.to_string(), str::to_owned),
    )
}

#[test]
fn a_machine_that_is_to_be_installed_tells_its_architecture() {
    sandboxed(|sandbox| {
        sandbox.make_boot_folder("pxe", "x86_64");
        sandbox.make_boot_folder("arm", "aarch64");
        list(sandbox, 3, "");
        sandbox.sh("sed -i 's/name: w2,/& architecture: amd64,/' cluster.yaml");
        sandbox
            .operate("run cluster.yaml --pxe arm")
            .refused_for("and w2 is x86_64");
        let start = || sandbox.start_server("--pxe pxe --pxe arm");
        let server = start();
        let as_arm = |number| boot_script(&format!("{}&arch=arm64", mac(number)));
        assert!(as_arm(1).contains("chain --replace"));
        let kernel = "kernel /assets/glowplug/aarch64/glowplug-vmlinuz";
        eventually("its kernel", || as_arm(1).contains(kernel).then_some(()));
        assert!(as_arm(2).contains("w2 is arm64"));
        sandbox.sh("for name in glowplug glowplug-vmlinuz; do curl -fs 127.0.0.1:8080/assets/glowplug/aarch64/$name | cmp - arm/$name; done");

        // An installed machine keeps its architecture, whatever a later request claims.
        assert_eq!(
            report(&mac(3), json!({"run": "a", "phase": "installed"})),
            204
        );
        assert!(as_arm(3).contains("booting from the disk"));
        drop(server);
        let _server = start();
        let config = |number| {
            let path = format!("/ignition?mac={}&os=installed", mac(number));
            meaning(&plain(&path, &Value::Null).1)
        };
        has(&config(1), "linux/arm64/kubelet");
        has(&config(3), "linux/amd64/kubelet");

        let (status, line) = arguments(&format!("mac={}&arch=aarch64", mac(1)));
        assert!(
            status == 200 && line.contains("if-installed=keep") && !line.contains('$'),
            "{line}"
        );
        assert!(!arguments(&format!("mac={}", mac(3))).1.contains("glowplug"));
        assert_eq!(arguments(&format!("mac={}&arch=aarch64", mac(2))).0, 409);
        assert_eq!(arguments("arch=x86_64").0, 404);
    });
}

#[test]
fn its_iso_changes_only_with_a_machines_network() {
    sandboxed(|sandbox| {
        sandbox.make_boot_folder("pxe", "x86_64");
        list(sandbox, 1, "node_labels: [a=1]");
        let _server = sandbox.start_server("--pxe pxe");
        let tag =
            || sandbox.sh("curl -fsI 127.0.0.1:8080/assets/glowplug/glowplug.iso | grep -i etag");
        let first = tag();
        sandbox.edit_cluster("a=1", "a=2");
        assert_eq!(tag(), first);
        sandbox.edit_cluster(
            "name: w1,",
            "name: w1, network: {addresses: 10.1.0.2/16, ports: 02-00-00-00-00-07, name_servers: 10.1.0.53},",
        );
        eventually("a new ISO", || (tag() != first).then_some(()));
        assert!(boot_script("02-00-00-00-00-07").contains(&format!("report?mac={}", mac(1))));
        let networks = sandbox.sh("xorriso -osirrox on -indev state/assets/glowplug/glowplug.iso -extract /boot/initrd initrd
            tail -c +$((($(stat -c %s pxe/glowplug-initrd.gz) + 3) / 4 * 4 + 1)) initrd | cpio -i --to-stdout etc/glowplug/networks");
        assert_eq!(
            networks,
            format!(
                "{} ip=10.1.0.2:::16::02-00-00-00-00-07:none nameserver=10.1.0.53",
                mac(1)
            )
        );
    });
}

#[test]
fn a_node_enrols_and_is_signed_for_over_ipv6() {
    sandboxed(|sandbox| {
        sandbox.become_node();
        sandbox.sh("ip address add fd00::1 dev lo");
        let head = HEAD.replace("192.0.2.1", "'fd00::1'").replace(
            "api_servers: [c1.example.com]",
            "master_address: '[fd00::2]:6443'",
        );
        let worker = format!(
            "workers: [{{name: w1, mac: '{}', domain: w1.example.com, node_ip: 'fd00::1'}}]",
            mac(1)
        );
        sandbox.write(
            "cluster.yaml",
            format!("{head}networking: none\npod_cidr: 'fd00:2::/56'\nservice_cidr: 'fd00:3::/112'\n{worker}"),
        );
        let _server = sandbox.start_server("");
        let script = sandbox.sh(&format!(
            "curl -fsg 'http://[fd00::1]:8080/ipxe?mac={}'",
            mac(1)
        ));
        assert!(
            script.contains("glowplug.report=http://[fd00::1]:8080/report"),
            "{script}"
        );
        sandbox.sh("glowplug-server --state state settings w1 > node.yaml; glowplug node --config node.yaml --root root");
        assert_eq!(sandbox.show("w1")["state"], "enrolled");
        let names = sandbox.sh("find -L root -name '*.pem' -exec openssl x509 -noout -ext subjectAltName -in {} \\; 2>&1");
        assert!(names.contains("IP Address:FD00:0:0:0:0:0:0:1"), "{names}");
    });
}
