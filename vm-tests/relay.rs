//! A rack behind a router: a DHCP relay, Kea with reservations alone, and IPv6 from the router.

use serde_json::json;

use crate::machine::{DISK_AFTER_MEDIUM, MAC, UEFI};
use crate::site::{ROUTER, reporting};
use crate::support::hosts::Host;
use crate::support::{Daemon, Sandbox, sandboxed};

const RESERVED: &str = "198.51.100.50";
const SLAAC: &str = "2001:db8:2:0:5054:ff:feaa:bb01";

/// Gives the router the port `rack`. Its dnsmasq relays DHCP to the sandbox, advertises IPv6, and
/// resolves the server's name in both families.
fn start_router(sandbox: &Sandbox, router: &Host<'_>) -> Daemon {
    sandbox.sh(&format!(
        "ip address add 2001:db8:1::1/64 dev hub nodad
        ip route add 198.51.100.0/24 via 192.0.2.11; ip route add 2001:db8:2::/64 via 2001:db8:1::11
        printf '%s pxe.example.com\\n' {ROUTER} 2001:db8:1::1 >> hosts; echo {RESERVED} w1.example.com >> hosts"
    ));
    router.sh(
        "echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding
        ip address add 2001:db8:1::11/64 dev eth0 nodad
        ip tuntap add rack mode tap; ip link set rack up
        ip address add 198.51.100.1/24 dev rack; ip address add 2001:db8:2::1/64 dev rack nodad",
    );
    router.start(
        "dnsmasq",
        &format!(
            "dnsmasq -d -C /dev/null --no-resolv --local /#/ --log-queries --leasefile-ro \
             --dhcp-relay 198.51.100.1,{ROUTER} --enable-ra -F 2001:db8:2::,ra-only"
        ),
    )
}

/// Kea shares the sandbox's address and port with the server. It has no pool, and by default it
/// tells clients apart by their identifiers.
fn start_kea(sandbox: &Sandbox) -> Daemon {
    let config = json!({"Dhcp4": {
        "interfaces-config": {"interfaces": ["hub"], "dhcp-socket-type": "udp"},
        "lease-database": {"type": "memfile", "persist": false},
        "subnet4": [{
            "id": 1,
            "subnet": "198.51.100.0/24",
            "option-data": [
                {"name": "routers", "data": "198.51.100.1"},
                {"name": "domain-name-servers", "data": "198.51.100.1"},
            ],
            "reservations": [{"hw-address": MAC, "ip-address": RESERVED}],
        }],
        "loggers": [{"name": "kea-dhcp4", "severity": "INFO", "output_options": [{"output": "stdout"}]}],
    }});
    sandbox.write("kea.json", config.to_string());
    sandbox.start(
        "kea",
        "env KEA_PIDFILE_DIR=/run KEA_LOCKFILE_DIR=/run kea-dhcp4 -c kea.json",
    )
}

#[test]
fn a_relayed_machine_keeps_its_reserved_address_and_enrols_from_it_beside_ipv6() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["router"]);
        let _router = start_router(sandbox, &hosts[0]);
        let snippet = reporting(
            "ip -br address show scope global
            curl -6 -fso /dev/null -w 'from=%{local_ip}\\n' pxe.example.com:8080/boot.ipxe
            cat /etc/flatcar/update.conf",
        );
        sandbox.write("report.ign", snippet.to_string());
        let upstream = sandbox.list_worker(
            "STAND_IN",
            "kernel_args: [console=ttyS0, quiet, cryptomgr.notests]\nsnippets: {w1: [report.ign]}",
        );
        sandbox.sh(&format!(
            "sed -i 's/^server_address: {ROUTER}/server_address: pxe.example.com/; s/, node_ip: [0-9.]*//' cluster.yaml"
        ));
        let _server = sandbox.serve_worker(&upstream, "PXE", "--proxy-dhcp hub");
        let _kea = start_kea(sandbox);
        let power_on = |more: &str| {
            let hardware = format!(
                "-no-reboot -m 768 {UEFI} {DISK_AFTER_MEDIUM} -netdev tap,id=net,ifname=rack,script=no \
                 -device virtio-net-pci,netdev=net,mac={MAC},romfile={more}"
            );
            hosts[0].enter(|| sandbox.power_on(&hardware))
        };

        // With no ROM of iPXE's, the firmware asks on port 4011 and fetches iPXE by TFTP.
        let console = power_on(",bootindex=0").installs();
        assert!(
            console.contains(&format!("released the lease of {RESERVED}")),
            "{console}"
        );
        let kea_log = sandbox.read("kea.log");
        assert!(kea_log.contains("was released properly"), "{kea_log}");

        // The stand-in's systemd is too old to take a binary credential from the kernel's command
        // line, so it gets the same one from the firmware.
        let grub_config = sandbox.inside("disk", "OEM", "cat grub.cfg");
        let credential = (grub_config.split([' ', '"', '\'', '\n']))
            .find_map(|word| word.strip_prefix("systemd.set_credential_binary=tmpfiles.extra:"))
            .expect(&grub_config);
        let mut machine = power_on(&format!(
            " -smbios type=11,value=io.systemd.credential.binary:tmpfiles.extra={credential}"
        ));
        let boot_entry = machine.expect("BdsDxe: starting Boot");
        let report = machine.expect("]: REPORT ");
        // The machine could have enrolled over IPv6, from an address that the server does not know.
        assert!(
            report.contains(&format!("{RESERVED}/24")) && report.contains(&format!("from={SLAAC}")),
            "{report}"
        );
        // The server's installs make a UEFI entry, and hold the release that the file names.
        assert!(
            boot_entry.contains("\"Flatcar Container Linux stable\""),
            "{boot_entry}"
        );
        assert!(report.ends_with(" SERVER=disabled"), "{report}");
        let w1 = sandbox.show("w1");
        assert_eq!(
            (&w1["key"]["address"], &w1["key"]["reason"]),
            (&json!(RESERVED), &json!("by its address"))
        );
        assert!(w1["certificates"].to_string().contains(RESERVED), "{w1}");
        let kea_log = sandbox.read("kea.log");
        let (_, first_boot_log) = kea_log.rsplit_once("was released properly").unwrap();
        let leases: Vec<_> = (first_boot_log.lines())
            .filter(|line| line.contains("DHCP4_LEASE_ALLOC"))
            .collect();
        let is_by_mac = |lease: &&str| lease.contains(&format!("cid=[01:{MAC}]"));
        assert!(
            !leases.is_empty() && leases.iter().all(is_by_mac),
            "{kea_log}"
        );
    });
}
