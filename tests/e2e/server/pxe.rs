//! Proxy DHCP and TFTP, packet by packet. vm-tests has real firmware.

use std::net::UdpSocket;
use std::time::Duration;

use super::*;
use crate::support::sandboxed;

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
        let socket = hosts[0].enter(|| UdpSocket::bind("0.0.0.0:68").unwrap());
        socket.set_broadcast(true).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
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
