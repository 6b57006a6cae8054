//! A running machine gets other keys, files, a proxy, a release, a network and a network card, and is
//! reinstalled and wiped.

use crate::machine::{DISK, MAC, Machine, built};
use crate::support::http::Server;
use crate::support::{Sandbox, checkout, sandboxed};

/// The machine is on a subnet of its own, so only its gateway leads to the server and the API.
const ADDRESS: &str = "198.51.100.50";
const GATEWAY: &str = "198.51.100.1";
const SNIPPET: &str = "variant: flatcar\nversion: 1.0.0\nstorage: {files: [{path: /etc/sysctl.d/a.conf, contents: {inline: vm.swappiness=7}}]}";

fn cluster_file(sandbox: &Sandbox, upstream: &Server) -> String {
    let [kubelet, cni] = ["kubelet", "cni.tgz"].map(|name| sandbox.download(upstream, name));
    format!(
        "cluster_name: mercury
server_address: 192.0.2.10
master_address: 192.0.2.10:6443
kubernetes_version: v1.34.3
os_version: 9999.0.0
cached_install: true
admission: address
ssh_authorized_key: {}
downloads: {{kubelet: {kubelet}, cni: {cni}}}
snippets: [network.bu]
network: {{addresses: {ADDRESS}/24, gateways: {GATEWAY}, name_servers: {GATEWAY}}}
workers: [{{name: w1, mac: '{MAC}', domain: w1.example.com}}]\n",
        sandbox.sh("cat old.pub")
    )
}

fn ssh(key: &str, script: &str) -> String {
    format!(
        "timeout 100 ssh -F /dev/null -i {key} -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null core@{ADDRESS} '{script}'"
    )
}

/// Runs a command of the server's to its end, and returns whether it succeeded and its output.
fn operate(sandbox: &Sandbox, machine: &mut Machine<'_>, arguments: &str) -> (bool, String) {
    sandbox.write("command.log", "");
    let mut command = sandbox.start(
        "command",
        &format!("glowplug-server --state state {arguments}"),
    );
    let status = machine.until(arguments, |_| command.child.try_wait().unwrap());
    (status.success(), sandbox.read("command.log"))
}

fn await_ready(sandbox: &Sandbox, machine: &mut Machine<'_>) {
    machine.until("a ready node", |_| {
        std::thread::sleep(std::time::Duration::from_secs(2));
        (sandbox.show("w1")["health"] == "ready").then_some(())
    });
}

/// Returns the services, QEMU's arguments for the network card, and the machine once it is ready.
fn install<'a>(sandbox: &'a Sandbox, more: &str) -> (impl Sized + use<'a>, String, Machine<'a>) {
    sandbox.become_node();
    sandbox.lay_out_for_mirroring("STAND_IN");
    sandbox.write("sysctl.bu", SNIPPET);
    sandbox.sh(&format!(
            "ln -s $(command -v kubelet) mirror; tar -C /usr/lib/cni -czf mirror/cni.tgz loopback
            cp {}/vm-tests/pods/network.bu .; truncate -s 4G disk
            for key in old new; do ssh-keygen -q -t ed25519 -N '' -C $key -f $key; done
            cp -rs $PWD/mirror/9999.0.0 mirror/9999.0.1; cd mirror/9999.0.1; payload=flatcar_production_update.gz
            echo CrAU 9999.0.1 > $payload; sha256sum $payload > $payload.sha256",
            checkout()
        ));
    let upstream = Server::mirror(&sandbox.path("mirror"), |_| None);
    sandbox.write("cluster.yaml", cluster_file(sandbox, &upstream) + more);
    let server = sandbox.start_server(&format!("--pxe pxe -k key.asc -b {}", upstream.url));
    sandbox.sh("for name in ca ca-key; do sqlite3 state/state.db \"SELECT contents FROM secrets WHERE name = '$name.pem'\" > $name.pem; done");
    let api = sandbox.start_control_plane("");

    let card = sandbox.plug_in(&[GATEWAY]);
    let arguments = sandbox.sh(&format!(
            "curl -fsSm 60 --retry 30 'http://192.0.2.10:8080/ipxe?mac={MAC}' | sed -n 's/^kernel [^ ]* //p' | sed 's/${{uuid}}//; s/${{mac:hexhyp}}/{MAC}/'"
        ));
    let initrd = built("INITRD").display().to_string();
    (sandbox.boot_initrd(&initrd, &format!("-m 512 {DISK} {card}"), &arguments)).installs();
    let mut machine = sandbox.power_on(&format!("-cpu max -m 1536 {DISK},cache=unsafe {card}"));
    await_ready(sandbox, &mut machine);
    ((upstream, server, api), card, machine)
}

#[test]
fn a_machine_takes_a_key_a_sysctl_a_proxy_and_a_release_and_rolls_a_wrong_gateway_back() {
    sandboxed(|sandbox| {
        let (_services, _, mut machine) = install(sandbox, "");
        let machine = &mut machine;
        let lasting = "sudo cat /var/lib/glowplug/machine-key.pem /var/data";
        let before = sandbox.sh(&ssh(
            "old",
            &format!("echo kept | sudo tee /var/data >&2; {lasting}"),
        ));

        sandbox.edit_cluster(&sandbox.sh("cat old.pub"), &sandbox.sh("cat new.pub"));
        sandbox.edit_cluster(
            "[network.bu]",
            "[network.bu, sysctl.bu]\nproxy: {http: 'http://192.0.2.10:3128'}",
        );
        sandbox.edit_cluster("9999.0.0", "9999.0.1");
        let (has_succeeded, output) = operate(sandbox, machine, "rollout");
        assert!(
            has_succeeded && output.contains("drain and reboot"),
            "{output}"
        );
        sandbox.run(&ssh("old", "true")).exits(255);
        let state = "sudo sysctl -n vm.swappiness; grep VERSION /etc/os-release; grep SERVER /etc/flatcar/update.conf; ip route show default | cut -d\" \" -f3
            sudo grep -zs ^https_proxy /proc/$(pgrep -x containerd)/environ | tr -d \"\\0\"";
        let expected = format!(
            "7\nVERSION_ID=9999.0.1\nSERVER=disabled\n{GATEWAY}\nhttps_proxy=http://192.0.2.10:3128"
        );
        assert_eq!(sandbox.sh(&ssh("new", state)), expected);
        assert_eq!(
            sandbox.operate("rollout --dry-run").stdout(),
            "nothing to roll out\n"
        );

        sandbox.edit_cluster(&format!("gateways: {GATEWAY}"), "gateways: 198.51.100.99");
        let (has_succeeded, output) = operate(sandbox, machine, "rollout --timeout 150");
        assert!(
            !has_succeeded && output.trim_end().ends_with("the node was rolled back"),
            "{output}"
        );
        assert_eq!(sandbox.sh(&ssh("new", state)), expected);
        assert_eq!(sandbox.sh(&ssh("new", lasting)), before);
        let nodes = sandbox.kubectl("get nodes").unwrap();
        assert!(nodes.contains(" Ready "), "{nodes}");
    });
}

#[test]
fn a_machine_with_no_bmc_gets_a_new_card_is_reinstalled_and_is_wiped_around_its_data() {
    sandboxed(|sandbox| {
        const NEW_MAC: &str = "52:54:00:aa:bb:02";
        let more = "install_disk: /dev/vda\nkeep_partitions: [data]\nkernel_args: [console=ttyS0, quiet, cryptomgr.notests]\n";
        let (_services, card, mut machine) = install(sandbox, more);
        let has_ports = ssh("old", "test -e /var/lib/glowplug/ports.json && sync");
        machine.until("its ports", |_| {
            sandbox
                .run(&has_ports)
                .output
                .status
                .success()
                .then_some(())
        });
        let key = sandbox.show("w1")["key"]["fingerprint"].clone();
        drop(machine);

        sandbox.edit_cluster(MAC, NEW_MAC);
        sandbox.sh("truncate -s 64M data; sgdisk -n 1:1M:+8M -c 1:data -n 2:16M:+8M -c 2:scratch data
            echo precious | dd of=data bs=1M seek=2 conv=notrunc; echo private | dd of=data bs=1M seek=17 conv=notrunc");
        let hardware = format!(
            "-cpu max -m 1536 {DISK},cache=unsafe -drive file=data,format=raw,if=virtio {}",
            card.replace(MAC, NEW_MAC)
        );
        let machine = &mut sandbox.power_on(&hardware);
        machine.until("its network", |_| {
            sandbox
                .run(&ssh("old", "true"))
                .output
                .status
                .success()
                .then_some(())
        });
        let (has_succeeded, output) = operate(sandbox, machine, "rollout");
        assert!(has_succeeded, "{output}");
        await_ready(sandbox, machine);
        assert_eq!(sandbox.show("w1")["key"]["fingerprint"], key);

        // The machine boots from its disk first, so only kexec leads to the installer.
        let (has_succeeded, output) = operate(sandbox, machine, "reinstall w1 --now --yes");
        assert!(has_succeeded, "{output}");
        assert_ne!(sandbox.show("w1")["key"]["fingerprint"], key);
        let nodes = sandbox.kubectl("get nodes").unwrap();
        assert!(nodes.contains(" Ready "), "{nodes}");

        let _command = sandbox.start(
            "command",
            "glowplug-server --state state remove w1 --wipe --yes",
        );
        machine.expect("glowplug: powering off");
        let output = sandbox.operate("remove w1 --watch").succeeds().stdout();
        assert!(output.contains("except for data"), "{output}");
        sandbox.sh("cmp -n 4G disk /dev/zero; grep -q precious data");
        sandbox
            .run("grep -q private data || sgdisk -p data | grep scratch")
            .exits(1);
        sandbox.sh("sgdisk -p data | grep ' data$'");
    });
}
