//! Proxy DHCP and TFTP, packet by packet. vm-tests has real firmware.

use std::net::UdpSocket;
use std::time::Duration;

use super::*;
use crate::support::{eventually, sandboxed};

fn question(kind: u8, last: u8, class: &str, architecture: u8, more: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; 236];
    bytes[..8].copy_from_slice(&[1, 1, 6, 0, 9, 9, last, architecture]);
    bytes[28..34].copy_from_slice(&[0x52, 0x54, 0, 0, 0, last]);
    let options = [
        99,
        130,
        83,
        99,
        53,
        1,
        kind,
        93,
        2,
        0,
        architecture,
        60,
        class.len() as u8,
    ];
    [&bytes, &options[..], class.as_bytes(), more, &[255]].concat()
}

#[test]
fn listed_firmware_is_told_its_file_and_given_no_address() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["w1"]);
        sandbox.write("cluster.yaml", format!("{HEAD}{HOSTS}"));
        sandbox
            .operate("run cluster.yaml --proxy-dhcp nothing")
            .refused_for("no interface nothing");
        // A dist/pxe folder beside the binary would give the server a shim to serve.
        sandbox.make_boot_folder("bare", "x86_64");
        sandbox.sh("rm bare/*.efi");
        sandbox
            .operate("run cluster.yaml --proxy-dhcp hub --ipxe . --pxe bare")
            .refused_for("install the package ipxe");
        sandbox.make_boot_folder("arm", "aarch64");
        let _server = sandbox.start_server("--proxy-dhcp hub --pxe arm");
        let socket = listen(&hosts[0], 68);
        let (broadcast, ipxe) = ("255.255.255.255:67", b"\x4d\x04iPXE\xaf\x03\x13\x01\x01");
        // None of these requests is answered, so the first reply belongs to the request after them.
        for silent in [
            question(1, 7, "PXEClient", 0, &[]),
            question(1, 1, "MSFT 5.0", 7, &[]),
            question(1, 1, "PXEClient", 10, &[]),
            vec![1; 300],
            vec![],
        ] {
            socket.send_to(&silent, broadcast).unwrap();
        }
        for (to, question, file) in [
            (
                broadcast,
                question(1, 1, "PXEClient:Arch", 0, &[]),
                "undionly.kpxe",
            ),
            (
                broadcast,
                question(1, 1, "PXEClient", 7, &[]),
                "snponly.efi",
            ),
            (
                broadcast,
                question(1, 1, "PXEClient", 11, &[]),
                "shimaa64.efi",
            ),
            (
                broadcast,
                question(1, 1, "HTTPClient", 19, &[]),
                "http://192.0.2.1:8080/assets/glowplug/aarch64/glowplug.iso",
            ),
            (
                "192.0.2.1:4011",
                question(3, 1, "PXEClient", 9, &[]),
                "snponly.efi",
            ),
            (
                broadcast,
                question(1, 1, "PXEClient", 0, ipxe),
                "http://192.0.2.1:8080/boot.ipxe",
            ),
            (
                broadcast,
                question(1, 1, "HTTPClient", 16, &[]),
                "http://192.0.2.1:8080/loaders/snponly.efi",
            ),
        ] {
            let mut answer = [0; 1500];
            socket.send_to(&question, to).unwrap();
            socket.recv(&mut answer).unwrap();
            assert_eq!(
                (&answer[4..8], &answer[16..24]),
                (&question[4..8], &[0, 0, 0, 0, 192, 0, 2, 1][..])
            );
            assert_eq!(
                str::from_utf8(&answer[108..236])
                    .unwrap()
                    .trim_end_matches('\0'),
                file
            );
        }
        hosts[0].sh("curl -fsm 60 tftp://192.0.2.1/undionly.kpxe --tftp-no-options | cmp - /usr/lib/ipxe/undionly.kpxe
            for url in tftp://192.0.2.1 http://192.0.2.1:8080/loaders; do
                curl -fsm 60 --tftp-blksize 1468 $url/snponly.efi | cmp - /usr/lib/ipxe/snponly.efi
            done
            curl -fsm 60 tftp://192.0.2.1/arm64/glowplug-vmlinuz | cmp - arm/glowplug-vmlinuz");
        hosts[0]
            .run("curl -sm 60 --path-as-is tftp://192.0.2.1/../../../etc/passwd")
            .exits(68);
        assert_eq!(sandbox.show("52:54:00:00:00:07")["state"], "unknown");
    });
}

/// Returns a socket on this port of the host, that waits up to a minute for an answer.
fn listen(host: &Host<'_>, port: u16) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind(("0.0.0.0", port)).unwrap());
    socket.set_broadcast(true).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    socket
}

#[test]
fn a_relay_is_answered_from_server_address_beside_a_dhcp_server_on_the_same_host() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["router"]);
        hosts[0].sh("ip address add 203.0.113.1/24 dev eth0");
        sandbox.sh(
            "ip address add 198.51.100.1/24 dev hub; ip route add 203.0.113.0/24 via 192.0.2.11
            echo 198.51.100.1 pxe.example.com >> hosts",
        );
        let head = HEAD.replace("192.0.2.1", "pxe.example.com");
        sandbox.write("cluster.yaml", format!("{head}{HOSTS}"));
        let _server = sandbox.start_server("--proxy-dhcp hub");
        let (relay, dhcp_server) = (
            listen(&hosts[0], 67),
            UdpSocket::bind("198.51.100.1:67").unwrap(),
        );
        let circuit = b"\x52\x06\x01\x04rack";
        let mut discovery = question(1, 1, "PXEClient", 7, circuit);
        discovery[24..28].copy_from_slice(&[203, 0, 113, 1]);
        relay.send_to(&discovery, "198.51.100.1:67").unwrap();

        let mut answer = [0; 1500];
        let (count, from) = relay.recv_from(&mut answer).unwrap();
        assert_eq!(from.to_string(), "198.51.100.1:67");
        assert_eq!(answer[10], 0x80, "the relay must broadcast the offer");
        assert_eq!(answer[20..28], [198, 51, 100, 1, 203, 0, 113, 1]);
        let ending = [&circuit[..], &[255]].concat();
        assert!((answer[240..count].windows(ending.len())).any(|options| options == ending));
        dhcp_server
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        assert_eq!(dhcp_server.recv(&mut answer).unwrap(), discovery.len());

        // The firmware then asks directly, and may repeat the relay's address.
        let (firmware, mut request) = (listen(&hosts[0], 68), question(3, 1, "PXEClient", 7, &[]));
        request[24..28].copy_from_slice(&[203, 0, 113, 1]);
        firmware.send_to(&request, "198.51.100.1:4011").unwrap();
        firmware.recv(&mut answer).unwrap();
        assert!(answer[108..].starts_with(b"snponly.efi\0"));
    });
}

#[test]
fn a_listed_machine_that_gets_no_answer_is_shown_with_the_reason_and_floods_nothing() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["w1"]);
        sandbox.write("cluster.yaml", format!("{HEAD}{HOSTS}"));
        sandbox.sh("mkdir ipxe; echo loader > ipxe/undionly.kpxe");
        let _server = sandbox.start_server("--proxy-dhcp hub --ipxe ipxe");
        let socket = listen(&hosts[0], 68);
        let ask = |architecture| {
            let discovery = question(1, 1, "PXEClient", architecture, &[]);
            socket.send_to(&discovery, "255.255.255.255:67").unwrap();
        };
        let await_row = |text: &str| {
            eventually(text, || {
                let rows = sandbox.operate("machines").succeeds().stdout();
                let mut rows = rows.lines();
                rows.any(|row| row.starts_with("w1") && row.contains(text))
                    .then_some(())
            })
        };
        for (architecture, reason) in [(11, "ipxe-arm64.efi"), (6, "architecture type 6")] {
            ask(architecture);
            await_row(reason);
            eventually("the log", || {
                sandbox.read("server.log").contains(reason).then_some(())
            });
        }
        ask(0);
        socket.recv(&mut [0; 1500]).unwrap();
        await_row("waiting for a network boot");

        (100..160).for_each(ask);
        await_row("architecture type 1");
        // This answer shows that the server has seen every request before it.
        ask(0);
        socket.recv(&mut [0; 1500]).unwrap();
        let events = sandbox.show("w1")["events"].to_string();
        assert!(events.matches("got no answer").count() < 10, "{events}");
    });
}
