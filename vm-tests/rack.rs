//! A rack behind glowplug-server, with no SSH, cfssl or Matchbox. `vm-tests/demo` shows its steps.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::life::{assert_grown_disk_and_containerd_2, await_node_with_disk};
use crate::machine::{Machine, UEFI};
use crate::support::http::Server;
use crate::support::{Daemon, Sandbox, checkout, sandboxed};

/// Each has 52:54:00:00:00:NUMBER and 192.0.2.NUMBER.
pub const MACHINES: [(&str, u8); 2] = [("c1", 11), ("w1", 12)];

/// Prints each line with the seconds since the first step.
fn step(text: &str) {
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    let seconds = STARTED.elapsed().as_secs();
    text.lines()
        .for_each(|line| eprintln!("» {seconds:3} s  {line}"));
}

/// The site's own DHCP and DNS, which know nothing of booting.
pub fn start_site(sandbox: &Sandbox) -> Daemon {
    sandbox.sh("ip link add rack up type bridge; ip address add 192.0.2.1/24 dev rack; echo 127.0.0.1 localhost > hosts; mount --bind hosts /etc/hosts");
    for (name, number) in MACHINES {
        sandbox.sh(&format!(
            "ip tuntap add {name} mode tap; ip link set {name} master rack up; truncate -s 4G {name}.disk
            echo 192.0.2.{number} {name}.example.com >> hosts; echo 52:54:00:00:00:{number},192.0.2.{number} >> reservations"
        ));
    }
    sandbox.start(
        "dnsmasq",
        "dnsmasq -d -C /dev/null --no-resolv --no-ping --bind-interfaces -i rack -l leases -F 192.0.2.0,static --dhcp-hostsfile reservations --local /#/",
    )
}

/// Adds a node's programs to mirror/, and the API server's images to the server's assets.
pub fn stock_mirror(sandbox: &Sandbox) {
    sandbox.sh(&format!(
        "ln -s $(command -v kubelet) mirror; tar -C /usr/lib/cni -czf mirror/cni.tgz loopback
        tar -C /usr -c bin/etcd bin/etcdctl | gzip -1 > mirror/etcd.tgz
        cp {0}/vm-tests/pods/*.bu .; {0}/vm-tests/pods/build state/assets/pods",
        checkout()
    ));
}

pub fn start_upstream(sandbox: &Sandbox) -> Server {
    sandbox.lay_out_for_mirroring("STAND_IN");
    stock_mirror(sandbox);
    Server::mirror(&sandbox.path("mirror"), |_| None)
}

pub fn cluster_file(sandbox: &Sandbox, upstream: &Server) -> String {
    let [kubelet, cni, etcd] =
        ["kubelet", "cni.tgz", "etcd.tgz"].map(|name| sandbox.download(upstream, name));
    format!(
        "cluster_name: mercury
server_address: 192.0.2.1
os_version: 9999.0.0
cached_install: true
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73
api_servers: [c1.example.com]
kubernetes_version: v1.34.3
networking: none
install_disk: /dev/vda
kernel_args: [console=ttyS0, quiet, cryptomgr.notests]
downloads: {{kubelet: {kubelet}, cni: {cni}, etcd: {etcd}}}
snippets: {{c1: [network.bu, images.bu], w1: [network.bu]}}
controllers: [{{name: c1, mac: '52:54:00:00:00:11', domain: c1.example.com}}]
workers: [{{name: w1, mac: '52:54:00:00:00:12', domain: w1.example.com}}]"
    )
}

/// It always tries the network first.
pub fn power_on<'a>(
    sandbox: &'a Sandbox,
    (name, number): (&str, u8),
    card: &str,
    more: &str,
) -> Machine<'a> {
    sandbox.power_on_as(name, &format!(
        "-cpu max -netdev tap,id=net,ifname={name},script=no -device virtio-net-pci,netdev=net,mac=52:54:00:00:00:{number},bootindex=0{card} \
         -drive file={name}.disk,format=raw,if=none,id=disk,discard=unmap,cache=unsafe -device virtio-blk-pci,drive=disk,bootindex=1 {more}"
    ))
}

/// Runs `wait` on a terminal, shows what it says, and answers its question.
fn await_enrolment(sandbox: &Sandbox, machines: &mut [Machine<'_>]) {
    let (mut wait, mut shown) = (
        sandbox.start_on_terminal("wait", "glowplug-server wait --state state"),
        0,
    );
    let mut answers = 0;
    for (machine, (name, _)) in machines.iter_mut().zip(MACHINES) {
        machine.until("its enrolment", |_| {
            let log = sandbox.read("wait.log").replace('\r', "");
            let log = log.replace("\x1b[K", "");
            if log.matches("[y/N]").count() > answers {
                sandbox.type_into("wait", "y");
                answers += 1;
            }
            let end = log.rfind('\n').map_or(0, |end| end + 1);
            step(&log[shown..end].replace("glowplug-server: ", "  "));
            shown = end;
            log[..end]
                .contains(&format!("{name}: enrolled"))
                .then_some(())
        });
    }
    assert!(
        machines[0]
            .until("its certificates", |_| wait.child.try_wait().unwrap())
            .success()
    );
}

#[test]
fn two_blank_machines_become_a_cluster() {
    sandboxed(|sandbox| {
        step("Setting up a network with dnsmasq, and a mirror of a stand-in for Flatcar");
        let (_site, upstream) = (start_site(sandbox), start_upstream(sandbox));
        let (tpm, digest) = sandbox.start_tpm("tpm", "ecc");
        drop(tpm);
        let _tpm = sandbox.start(
            "tpm",
            "swtpm socket --tpm2 --tpmstate dir=tpm --ctrl type=unixio,path=qemu.sock",
        );
        sandbox.write("cluster.yaml", cluster_file(sandbox, &upstream));

        step("$ glowplug-server run cluster.yaml --proxy-dhcp rack");
        let _server = sandbox.start_server(&format!(
            "--proxy-dhcp rack --pxe pxe -k key.asc -b {}",
            upstream.url
        ));
        step("Powering on two blank machines: c1 has a BIOS, and w1 has UEFI and a TPM");
        let uefi = format!(
            "-m 1024 {UEFI} -chardev socket,id=tpm,path=qemu.sock -tpmdev emulator,id=own,chardev=tpm -device tpm-tis,tpmdev=own"
        );
        let mut machines = [
            // With two emulated processors, the kernel sometimes panics while it patches its code.
            power_on(sandbox, MACHINES[0], "", "-m 2560"),
            // With no ROM of iPXE's, the firmware fetches that by TFTP.
            power_on(sandbox, MACHINES[1], ",romfile=", &uefi),
        ];
        step("$ glowplug-server wait");
        await_enrolment(sandbox, &mut machines);
        for (name, _) in MACHINES {
            assert_eq!(sandbox.show(name)["key"]["reason"], "by approval");
        }
        assert_eq!(sandbox.show("w1")["remembered_tpm"], digest);

        step("$ glowplug-server kubeconfig > admin.conf");
        sandbox.operate("kubeconfig > admin.conf").succeeds();
        step("Waiting for etcd, the API server and both kubelets");
        let nodes = machines[0].until("two ready nodes", |_| {
            std::thread::sleep(Duration::from_secs(3));
            sandbox
                .kubectl("get nodes")
                .filter(|nodes| nodes.matches(" Ready ").count() == 2)
        });
        step(&format!(
            "$ glowplug-server machines\n{}",
            sandbox.operate("machines").succeeds().stdout()
        ));
        step(&format!("$ kubectl get nodes\n{nodes}"));
        for (machine, (name, _)) in machines.iter_mut().zip(MACHINES) {
            let path = format!("/api/v1/nodes/{name}.example.com");
            assert_grown_disk_and_containerd_2(&await_node_with_disk(sandbox, machine, &path));
            assert_eq!(machine.console().matches("Success! Installed").count(), 1);
        }
    });
}
