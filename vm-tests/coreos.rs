//! Fedora CoreOS's stand-in, from Typhoon's own kernel arguments to a registered node, and from
//! glowplug-server to a controller.

use serde_json::{Value, json};

use crate::life::{
    NODE, assert_grown_disk_and_containerd_2, await_node_with_disk, start_cluster, worker_config,
};
use crate::machine::{DISK, MAC, Machine, NIC, UEFI, built};
use crate::matchbox::ENDPOINT;
use crate::rack;
use crate::site::reporting;
use crate::support::http::Server;
use crate::support::release::COREOS_VERSION as VERSION;
use crate::support::{Sandbox, sandboxed};

const REPORT: &str = "[Unit]\nAfter=glowplug-node.service\n[Service]\nExecStart=sh -c 'echo REPORT \
    runs=$$(wc -l < /var/ignition-runs) $$(nmcli -g NAME connection show --active | sort) $$(ip -4 route) \
    $$(head -1 /etc/containerd/config.toml) $$(ls /boot) $$(cat /proc/cmdline); sync; echo SYNCED'\n[Install]\nWantedBy=multi-user.target\n";

/// Runs the defragment unit as its timer would, once etcd answers.
const ETCD_REPORT: &str = "until systemctl start glowplug-etcd-defragment.service 2>/dev/null; do sleep 20; done
    echo timer=$(systemctl is-active glowplug-etcd-defragment.timer) shipped=$(id -u etcd) $(stat -c data=%u:%U /var/lib/etcd/member)";

/// Lays out Matchbox as for Typhoon's cached install, and returns the arguments that iPXE makes of
/// its profile.
fn typhoon_arguments(sandbox: &Sandbox) -> String {
    let mut config = worker_config(sandbox);
    config["systemd"]["units"] =
        json!([{"name": "report.service", "enabled": true, "contents": REPORT}]);
    sandbox.add_profile("worker", false, Value::Null, &config.to_string());
    sandbox.sh(&format!(
        "ln -s {}/mirror/prod/streams/stable/builds/{VERSION}/x86_64 matchbox/assets/fedora-coreos; truncate -s 4G disk",
        built("COREOS_STAND_IN").display()
    ));
    format!(
        "initrd=main coreos.live.rootfs_url={ENDPOINT}/assets/fedora-coreos/fedora-coreos-{VERSION}-live-rootfs.x86_64.img \
        coreos.inst.install_dev=vda coreos.inst.ignition_url={ENDPOINT}/ignition?uuid=&mac={}",
        MAC.replace(':', "-")
    )
}

#[track_caller]
fn reports(machine: &mut Machine<'_>, wanted: &[&str]) -> String {
    let report = machine.expect("]: REPORT ");
    assert!(wanted.iter().all(|part| report.contains(part)), "{report}");
    report
}

#[test]
fn typhoons_arguments_install_it_with_256_mib_and_ignition_runs_once() {
    sandboxed(|sandbox| {
        let _cluster = start_cluster(sandbox);
        let arguments = typhoon_arguments(sandbox);
        let _matchbox = sandbox.start_matchbox();
        let console = sandbox
            .boot_installer(&format!("{DISK} {NIC}"), &arguments)
            .installs();
        assert!(console.contains(&format!("Fedora CoreOS stable {VERSION} on /dev/vda")));

        let mut machine = sandbox.power_on(&format!("-m 1536 {DISK} {NIC}"));
        reports(
            &mut machine,
            &[
                "runs=1 ",
                "version = 2",
                " glowplug ",
                " rw ignition.firstboot mitigations",
            ],
        );
        let node = await_node_with_disk(sandbox, &mut machine, NODE);
        assert_eq!(node["metadata"]["labels"]["rack"], "a1");
        assert_grown_disk_and_containerd_2(&node);
        machine.expect("]: SYNCED");
        drop(machine);

        let mut machine = sandbox.power_on(&format!("-m 1536 {DISK} {NIC}"));
        let report = reports(&mut machine, &["runs=1 ", " rw mitigations"]);
        assert!(!report.contains("ignition.firstboot"), "{report}");
    });
}

#[test]
fn after_kexec_ignition_runs_once_and_the_next_boot_is_grubs() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_stand_in(&crate::kexec::counting_config());
        sandbox.sh(&format!(
            "ln -s {}/mirror mirror/coreos",
            built("COREOS_STAND_IN").display()
        ));
        let [first, _] = sandbox.boots_twice_after_kexec(
            "glowplug.os=fedora-coreos glowplug.disk=/dev/vda glowplug.base-url=http://10.0.2.2:8080/coreos glowplug.kernel-arg=root=LABEL=root \
            glowplug.ignition=http://10.0.2.2:8080/config.ign glowplug.first-boot-arg=only=first",
        );
        assert!(
            first.contains(" rw ignition.firstboot ") && first.contains("only=first mitigations"),
            "{first}"
        );
    });
}

#[test]
fn on_4096_byte_sectors_it_boots_by_uefi_with_its_console_and_a_bond() {
    sandboxed(|sandbox| {
        let _cluster = start_cluster(sandbox);
        let more = "bond=bond0:enp0s4:mode=active-backup ip=10.0.2.77::10.0.2.2:24::bond0:none nameserver=10.0.2.3 \
            rd.route=198.51.100.0/24:10.0.2.2:bond0 glowplug.kernel-arg=console=ttyS0,115200n8 glowplug.uefi";
        let arguments = format!("{} {more}", typhoon_arguments(sandbox));
        let _matchbox = sandbox.start_matchbox();
        let disk = "-drive file=disk,format=raw,if=none,id=disk,discard=unmap \
            -device virtio-blk-pci,drive=disk,addr=5,logical_block_size=4096,physical_block_size=4096";
        let hardware = format!("-m 1536 {UEFI} {disk} {NIC},addr=4");
        let console = sandbox.boot_installer(&hardware, &arguments).installs();
        assert!(console.contains("-metal4k.x86_64.raw.xz"), "{console}");

        let mut machine = sandbox.power_on(&hardware);
        assert!(
            machine
                .expect("BdsDxe: starting Boot")
                .contains("\"Fedora CoreOS stable\"")
        );
        machine.expect("GRUB starts Fedora CoreOS");
        let wanted = [
            "runs=1 glowplug-525400aabb01 glowplug-bond0 ",
            "default via 10.0.2.2 dev bond0",
            "198.51.100.0/24 via 10.0.2.2 dev bond0",
            "ignition.firstboot rd.neednet=1 bond=bond0:",
            "id=metal console=ttyS0,115200n8",
        ];
        reports(&mut machine, &wanted);
        machine.until("the node at its fixed address", |_| {
            let node = sandbox.kubectl(&format!("get --raw {NODE}"));
            node.filter(|node| node.contains("\"10.0.2.77\""))
        });
    });
}

#[test]
fn a_blank_machine_becomes_a_ready_controller() {
    sandboxed(|sandbox| {
        let _site = rack::start_site(sandbox);
        sandbox.sh(&format!(
            "cp -rs {0}/mirror .; ln -s {0}/key.asc .",
            built("COREOS_STAND_IN").display()
        ));
        rack::stock_mirror(sandbox);
        let upstream = Server::mirror(&sandbox.path("mirror"), |_| None);
        sandbox.write("cluster.yaml", rack::cluster_file(sandbox, &upstream));
        sandbox.write("report.ign", reporting(ETCD_REPORT).to_string());
        sandbox.sh(
            "sed -i 's/^os_version.*/os: fedora-coreos\\nadmission: address/; s/], w1: .*/, report.ign]}/; /^workers/d' cluster.yaml
            sed -i 's/^variant: flatcar/variant: fcos/' *.bu",
        );
        let _server = sandbox.start_server(&format!(
            "--proxy-dhcp rack --pxe {} -k key.asc -b {}",
            built("PXE").display(),
            upstream.url
        ));
        let mut machine = rack::power_on(sandbox, rack::MACHINES[0], "", "-m 2560");
        machine.expect(&format!(
            "Success! Installed Fedora CoreOS stable {VERSION}"
        ));
        sandbox.operate("kubeconfig > admin.conf").succeeds();

        // The API server answers only if etcd runs, under an account that this system does not ship.
        machine.until("a ready controller", |console| {
            assert!(!console.contains("217/USER"), "{console}");
            std::thread::sleep(std::time::Duration::from_secs(3));
            let nodes = sandbox.kubectl("get nodes");
            nodes.filter(|nodes| nodes.contains(" Ready "))
        });
        let node = await_node_with_disk(sandbox, &mut machine, "/api/v1/nodes/c1.example.com");
        assert_grown_disk_and_containerd_2(&node);
        machine.expect("defragmented 0 of 1 member(s)");
        reports(
            &mut machine,
            &["timer=active shipped=998 data=232:glowplug-etcd"],
        );
    });
}
