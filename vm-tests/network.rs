//! Ports, DHCP, VLANs, the clock and the log server.

use std::net::UdpSocket;
use std::time::Duration;

use crate::machine::{DISK, FROM_MIRROR, MAC, NIC, built};
use crate::support::http::{Response, Server};
use crate::support::{Sandbox, await_port, sandboxed};

#[test]
fn a_dead_port_a_link_local_one_and_a_wrong_network_are_passed_over() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        let others = [
            "hubport,hubid=0",
            "user,net=169.254.0.0/16,restrict=on",
            "user,restrict=on",
        ]
        .iter()
        .enumerate();
        let others: String = others
            .map(|(index, kind)| {
                format!(
                    "-netdev {kind},id=n{index} -device virtio-net-pci,netdev=n{index},romfile= "
                )
            })
            .collect();
        let arguments = format!(
            "{FROM_MIRROR} glowplug.disk=/dev/vda BOOTIF=01-{}",
            MAC.replace(':', "-")
        );
        let console = sandbox
            .boot_installer(&format!("{DISK} {others} {NIC}"), &arguments)
            .installs();
        assert!(
            console.contains("eth3: address 10.0.2.15/24")
                && !console.contains("169.254")
                && !console.contains("trying again"),
            "{console}"
        );
    });
}

#[test]
fn a_mirror_that_is_down_at_first_is_waited_for_and_the_log_is_sent_on() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.blank_file("disk");
        sandbox.sh("cp config.ign mirror/");
        let syslog = UdpSocket::bind("127.0.0.1:5514").unwrap();
        syslog.set_nonblocking(true).unwrap();
        let arguments = "glowplug.base-url=http://mirror.invalid glowplug.proxy=http://10.0.2.2:8080 glowplug.log=10.0.2.2:5514 glowplug.disk=/dev/vda";
        let mut machine = sandbox.boot_installer(&format!("{DISK} {NIC}"), arguments);
        machine.expect("trying again");
        let _proxy = sandbox.serve_mirror();
        machine.installs();
        let mut buffer = [0; 2048];
        let log: Vec<_> = std::iter::from_fn(|| {
            syslog
                .recv(&mut buffer)
                .ok()
                .map(|len| String::from_utf8_lossy(&buffer[..len]).into_owned())
        })
        .collect();
        assert!(
            log[0].starts_with("<30>1 - 10.0.2.15 glowplug - - - version"),
            "{log:?}"
        );
        assert!(
            log.iter().any(|line| line.starts_with("<28>"))
                && log.last().unwrap().ends_with("rebooting"),
            "{log:?}"
        );
    });
}

/// Serves the mirror over HTTPS, with a certificate for mirror.test that is valid in `years`.
fn serve_https(sandbox: &Sandbox, years: std::ops::Range<i32>) -> crate::support::Daemon {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut parameters =
        rcgen::CertificateParams::new(["mirror.test".into(), "10.0.2.2".into()]).unwrap();
    (parameters.not_before, parameters.not_after) = (
        rcgen::date_time_ymd(years.start, 1, 1),
        rcgen::date_time_ymd(years.end, 1, 1),
    );
    sandbox.write(
        "extra/etc/glowplug/ca/mirror.pem",
        parameters.self_signed(&key).unwrap().pem(),
    );
    sandbox.write("tls-key.pem", key.serialize_pem());
    sandbox.write(
        "nginx.conf",
        "daemon off; master_process off; pid /run/nginx.pid; events {} http { access_log off; server { listen 8443 ssl; root mirror; \
         ssl_certificate extra/etc/glowplug/ca/mirror.pem; ssl_certificate_key tls-key.pem; } }",
    );
    sandbox.sh(&format!(
        "cat {} <(cd extra; find . | cpio --quiet -o -H newc | gzip) > initrd",
        built("INITRD").display()
    ));
    let nginx = sandbox.start("nginx", "nginx -e stderr -p $PWD -c nginx.conf");
    await_port(8443);
    nginx
}

#[test]
fn a_machine_that_wakes_in_1970_installs_over_https_or_blames_its_clock() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        let boot = || {
            sandbox.boot_initrd(
                "initrd",
                &format!("-rtc base=1970-01-02 {DISK} {NIC}"),
                "glowplug.base-url=https://10.0.2.2:8443 glowplug.disk=/dev/vda",
            )
        };
        let nginx = serve_https(sandbox, 2020..2070);
        let console = boot().installs();
        assert!(
            console.contains("from the build's date") && console.contains("set the hardware clock"),
            "{console}"
        );
        drop(nginx);
        let _nginx = serve_https(sandbox, 2060..2070);
        boot().stops_with("clock");
    });
}

#[test]
fn dnsmasq_gives_a_lease_that_is_renewed_a_far_gateway_a_name_server_and_a_time_server() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.blank_file("disk");
        let _nginx = serve_https(sandbox, 2060..2070);
        // The gateway is outside the leased subnet, and the mirror lies beyond it.
        sandbox.sh(
            "ip tuntap add tap0 mode tap; ip address add 192.0.2.1/24 dev tap0; ip link set tap0 up
            ip address add 198.51.100.1/32 dev tap0; ip address add 203.0.113.1/32 dev lo",
        );
        let _dnsmasq = sandbox.start(
            "dnsmasq",
            "dnsmasq -d -C /dev/null --no-resolv --no-hosts --no-ping -i tap0 -l leases -F 192.0.2.50,192.0.2.50,2m \
             -O option:T1,3 -O option:ntp-server,192.0.2.1 -O option:router,198.51.100.1 --host-record mirror.test,203.0.113.1 --local /test/",
        );
        let time_server = UdpSocket::bind("192.0.2.1:123").unwrap();
        std::thread::spawn(move || {
            let mut packet = [0; 48];
            let (_, client) = time_server.recv_from(&mut packet).unwrap();
            packet.copy_within(40.., 24);
            packet[..2].copy_from_slice(&[0x24, 2]);
            // 2065, in the era that starts in 2036.
            packet[40..44].copy_from_slice(&(29 * 31_557_600u32).to_be_bytes());
            time_server.send_to(&packet, client).unwrap();
        });

        let hardware = format!(
            "{DISK} -netdev tap,id=net,ifname=tap0,script=no -device virtio-net-pci,netdev=net,romfile="
        );
        // nginx is held up until the lease has been renewed twice.
        sandbox.sh("kill -STOP $(cat /run/nginx.pid)");
        let mut machine = sandbox.boot_initrd(
            "initrd",
            &hardware,
            "glowplug.base-url=https://mirror.test:8443 glowplug.disk=/dev/vda glowplug.verbose",
        );
        machine.expect("set the clock to 2065");
        machine.expect("renewed the lease of 192.0.2.50");
        machine.expect("renewed the lease of 192.0.2.50");
        sandbox.sh("kill -CONT $(cat /run/nginx.pid)");
        assert!(machine.installs().contains("gateway 198.51.100.1"));
        assert_eq!(sandbox.read("dnsmasq.log").matches("DHCPOFFER").count(), 1);
    });
}

/// A switch port that passes only VLAN 7, between the guest and QEMU's user network.
fn start_trunk() -> String {
    let [guest, outside] = [7001, 7003].map(|port| {
        let socket = UdpSocket::bind(("127.0.0.1", port)).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_secs(900)))
            .unwrap();
        socket
    });
    const TAG: [u8; 4] = [0x81, 0, 0, 7];
    for (from, to, is_tagged) in [(guest, 7004, true), (outside, 7002, false)] {
        std::thread::spawn(move || {
            let mut frame = [0; 2048];
            while let Ok(len) = from.recv(&mut frame) {
                let passed = match is_tagged {
                    true if frame[12..16] != TAG => continue,
                    true => [&frame[..12], &frame[16..len]].concat(),
                    false => [&frame[..12], &TAG, &frame[12..len]].concat(),
                };
                let _ = from.send_to(&passed, ("127.0.0.1", to));
            }
        });
    }
    format!(
        "-netdev socket,id=net,udp=127.0.0.1:7001,localaddr=127.0.0.1:7002 -device virtio-net-pci,netdev=net,mac={MAC},addr=5,romfile= \
         -netdev socket,id=far,udp=127.0.0.1:7003,localaddr=127.0.0.1:7004 -netdev user,id=user \
         -netdev hubport,id=a,hubid=1,netdev=far -netdev hubport,id=b,hubid=1,netdev=user"
    )
}

#[test]
fn a_fixed_address_on_a_vlan_installs_and_carries_over() {
    sandboxed(|sandbox| {
        let unit = "[Unit]\nWants=network-online.target\nAfter=network-online.target\n[Service]\n\
            ExecStart=bash -c 'networkctl status ens5.7 | grep -q 69-glowplug-ens5.7 && : </dev/tcp/10.0.2.2/8080 && echo REPORT %H $$(ip -br -4 address show ens5.7)'\n[Install]\nWantedBy=multi-user.target\n";
        let config = serde_json::json!({"ignition": {"version": "3.3.0"}, "systemd": {"units": [{"name": "report.service", "enabled": true, "contents": unit}]}});
        sandbox.write("config.ign", config.to_string());
        sandbox.sh(&format!(
            "ln -s {}/assets/flatcar/* .; truncate -s 4G disk",
            built("STAND_IN").display()
        ));
        let folder = sandbox.folder.clone();
        let _mirror = Server::start_on(8080, move |request| Response::file(&folder, request));
        let hardware = format!("-m 768 {DISK} {}", start_trunk());
        let arguments = format!(
            "{FROM_MIRROR} glowplug.disk=/dev/vda vlan=ens5.7:ens5 ip=10.0.2.77::10.0.2.2:24:node7:ens5.7:none"
        );
        sandbox.boot_installer(&hardware, &arguments).installs();
        assert_eq!(
            sandbox.power_on(&hardware).expect("]: REPORT "),
            "node7 ens5.7@ens5 UP 10.0.2.77/24"
        );
    });
}
