//! LACP bonds, with Open vSwitch as the switch.

use std::io::Write;

use serde_json::json;

use crate::machine::{DISK, DISK_AFTER_MEDIUM, MAC, UEFI};
use crate::site::{ROUTER, get, reporting};
use crate::support::{Daemon, Sandbox, eventually, sandboxed};

const SECOND_MAC: &str = "52:54:00:aa:bb:02";
const VSCTL: &str = "ovs-vsctl --timeout 60 --db unix:/run/openvswitch/db.sock";
/// It prints the bond's mode and rate, and how many of its ports have heard the switch.
const BOND_STATE: &str = "cd /sys/class/net/bond0; cut -d' ' -f1 bonding/{mode,lacp_rate}
    until [ $(cat bonding/ad_num_ports) = 2 ]; do sleep 1; done; cat bonding/ad_num_ports address";

/// The ports `p0` and `p1` are one group, which passes nothing without LACP. `site` has the settings
/// given. Returns the machine's two cards too.
fn start_switch(sandbox: &Sandbox, site: &str) -> ([Daemon; 2], String) {
    sandbox.sh("mkdir /run/openvswitch; ovsdb-tool create switch.db /usr/share/openvswitch/vswitch.ovsschema
        for port in p0 p1; do
            ip tuntap add $port mode tap; echo 1 > /proc/sys/net/ipv6/conf/$port/disable_ipv6; ip link set $port arp off up
        done");
    let quiet = "env OVS_RUNDIR=/run/openvswitch";
    let database =
        format!("{quiet} ovsdb-server switch.db --remote punix:/run/openvswitch/db.sock");
    let database = sandbox.start("database", &database);
    sandbox.sh(&format!("{VSCTL} --retry --no-wait init"));
    let switch = format!("{quiet} ovs-vswitchd --disable-system unix:/run/openvswitch/db.sock");
    let switch = sandbox.start("switch", &switch);
    sandbox.sh(&format!(
        "{VSCTL} add-br site -- set bridge site datapath_type=netdev -- set port site {site} \
         -- add-bond site group p0 p1 lacp=active bond_mode=balance-tcp other_config:lacp-time=fast; ip link set site up"
    ));
    sandbox.add_addresses(&[ROUTER]);
    // Without a speed, Linux sends no LACP.
    let cards = [("p0", MAC, 5), ("p1", SECOND_MAC, 6)].map(|(port, mac, slot)| {
        format!(
            "-netdev tap,id={port},ifname={port},script=no,vnet_hdr=off \
         -device virtio-net-pci,netdev={port},mac={mac},addr={slot},speed=1000,duplex=full,romfile="
        )
    });
    ([database, switch], cards.join(" "))
}

/// What each port of the switch has sent to the machine.
fn bytes_sent(sandbox: &Sandbox) -> [u64; 2] {
    let sent = |port| format!("awk '$1 == \"{port}:\" {{ print $10 }}' /proc/self/net/dev");
    ["p0", "p1"].map(|port| sandbox.sh(&sent(port)).parse().unwrap())
}

#[test]
fn an_install_over_lacp_outlives_a_cut_link_and_the_first_boot_has_the_bond() {
    sandboxed(|sandbox| {
        let (_switch, cards) = start_switch(sandbox, "vlan_mode=native-untagged");
        // Only the bond's own address gets a lease, and only a route leads to the mirror.
        let _dnsmasq = sandbox.start_dnsmasq(&format!(
            "-F 192.0.2.0,static -G {MAC},192.0.2.50 -O option:router -O option:domain-search,a.test,b.test \
             --host-record mirror.b.test,203.0.113.1"
        ));
        sandbox.sh("ip address add 203.0.113.1/32 dev lo");
        let mut config = reporting(&format!(
            "{BOND_STATE}; cat /etc/fetched; echo; {}",
            get("203.0.113.1:8080/hello")
        ));
        let fetched = json!({"path": "/etc/fetched", "contents": {"source": "http://203.0.113.1:8080/hello"}});
        config["storage"]["files"]
            .as_array_mut()
            .unwrap()
            .push(fetched);
        let _mirror = sandbox.serve_stand_in(&config);
        let hardware = format!("-m 768 {DISK} {cards} -monitor unix:monitor,server,nowait");
        let arguments = |ports: &str| {
            format!(
                "glowplug.base-url=http://mirror:8080 glowplug.ignition=http://mirror:8080/config.ign glowplug.disk=/dev/vda \
             bond=bond0:{ports}:mode=802.3ad,lacp_rate=fast ip=bond0:dhcp rd.route=203.0.113.0/24:{ROUTER}"
            )
        };
        let mut machine = sandbox.boot_installer(&hardware, &arguments("ens5,52-54-00-AA-BB-02"));
        let before = machine.until("the download", |_| {
            Some(bytes_sent(sandbox)).filter(|sent| sent[0] + sent[1] > 8 << 20)
        });
        let busy = usize::from(before[1] > before[0]);
        let mut monitor = std::os::unix::net::UnixStream::connect(sandbox.path("monitor")).unwrap();
        writeln!(monitor, "set_link {} off", ["p0", "p1"][busy]).unwrap();
        sandbox.sh(&format!("ip link set {} down", ["p0", "p1"][busy]));
        let console = machine.installs();
        assert!(
            console.contains("bond0: address 192.0.2.50/24"),
            "{console}"
        );
        assert!(bytes_sent(sandbox)[1 - busy] > before[1 - busy] + (8 << 20));

        sandbox.sh("ip link set p0 up; ip link set p1 up");
        assert_eq!(
            sandbox.power_on(&hardware).expect("]: REPORT "),
            format!("802.3ad fast 2 {MAC} hello hello")
        );

        let written = sandbox.sh("stat -c %y disk");
        sandbox.sh(&format!(
            "{VSCTL} set port group lacp=off bond_mode=active-backup"
        ));
        for (ports, cause) in [
            ("ens5,ens6", "the switch never answered LACP on bond0"),
            ("ens5,ens9", "the bond bond0: there is no port ens9"),
        ] {
            let arguments = arguments(ports) + " glowplug.timeout=20";
            sandbox
                .boot_installer(&hardware, &arguments)
                .stops_with(cause);
        }
        assert_eq!(sandbox.sh("stat -c %y disk"), written);
    });
}

#[test]
fn the_servers_iso_needs_no_dhcp_for_a_vlan_on_a_bond_and_a_mirrored_root() {
    sandboxed(|sandbox| {
        let (_switch, cards) = start_switch(sandbox, "tag=7");
        let script = format!(
            "{BOND_STATE}; ip -br -4 address show vlan7; cat /sys/class/net/vlan7/mtu /opt/bin/kubelet /opt/cni/bin/program
            ip route show 10.9.0.0/16 | cut -d' ' -f3; grep -o raid1 /sys/dev/block/$(mountpoint -d /)/md/level; cat /etc/boots; echo again > /etc/boots; sync"
        );
        sandbox.write("report.ign", reporting(&script).to_string());
        let upstream = sandbox.list_worker("STAND_IN", &format!(
            "kernel_args: [console=ttyS0, quiet, cryptomgr.notests]\nsnippets: report.ign\nroot_mirror: transport=virtio
network: {{ports: ['{MAC}', '{SECOND_MAC}'], bond: {{mode: lacp, lacp_rate: fast}}, vlan: 7, mtu: 1400, addresses: 192.0.2.50/24, gateways: {ROUTER}, name_servers: {ROUTER},
  routes: [{{to: 10.9.0.0/16, via: 192.0.2.9}}]}}"
        ));
        let _server = sandbox.serve_worker(&upstream, "PXE", "");
        sandbox.sh("curl -fso server.iso 127.0.0.1:8080/assets/glowplug/glowplug.iso; truncate -s 3G second");
        let disks = format!(
            "{DISK_AFTER_MEDIUM} -drive file=second,format=raw,if=none,id=second -device virtio-blk-pci,drive=second"
        );
        let hardware = format!("-m 768 {UEFI} {disks} {cards}");
        let with_cd = format!(
            "{hardware} -drive file=server.iso,format=raw,if=none,id=cd,media=cdrom -device ide-cd,drive=cd,bootindex=0"
        );

        // The medium stays in, and is the first to boot every time.
        let mut machine = sandbox.power_on(&with_cd);
        machine.expect("Success! Installed");
        machine.expect("Kept the finished install on /dev/vda");
        let report = format!(
            "802.3ad fast 2 {MAC} vlan7@bond0 UP 192.0.2.50/24 1400 program program 192.0.2.9 raid1"
        );
        let first = machine.expect("]: REPORT ");
        assert!(
            first.starts_with(&report) && first.contains("No such file"),
            "{first}"
        );
        eventually("its enrolment", || {
            (sandbox.show("w1")["state"] == "enrolled").then_some(())
        });
        drop(machine);
        assert_eq!(
            sandbox.power_on(&hardware).expect("]: REPORT "),
            report + " again"
        );

        // What is left of the array must not be assembled before the next is made.
        sandbox.operate("reinstall w1 --yes").succeeds();
        sandbox
            .power_on(&format!("-no-reboot {with_cd}"))
            .installs();
        for (disk, label) in [("disk", "ROOT-1"), ("second", "ROOT-2")] {
            assert_eq!(sandbox.partition(disk, label).sh("wipefs"), "");
        }
    });
}
