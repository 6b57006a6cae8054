//! Machines that boot from nothing but what `render` and `mirror` made of a cluster file.

use crate::life::{NODE, start_cluster};
use crate::machine::{DISK, HOST, MAC, Machine, UEFI, built};
use crate::matchbox::{ENDPOINT, pxe_nic};
use crate::support::{Sandbox, sandboxed};

/// Mirrors the stand-in, a real kubelet and a CNI archive, and renders a cluster of one worker.
fn prepare(sandbox: &Sandbox, more: &str) {
    sandbox.lay_out_for_mirroring("STAND_IN");
    sandbox.sh("ln -s $(command -v kubelet) mirror; tar -C /bin -czf mirror/cni.tgz true; ssh-keygen -q -t ed25519 -N '' -f id; truncate -s 4G disk");
    sandbox.add_pxe_files();
    let upstream = crate::support::http::Server::mirror(&sandbox.path("mirror"), |_| None);
    let download = |name| sandbox.download(&upstream, name);
    sandbox.write(
        "cluster.yaml",
        format!(
            "cluster_name: mercury
matchbox_http_endpoint: {ENDPOINT}
os_version: 9999.0.0
cached_install: true
ssh_authorized_key: {}
master_address: {HOST}:6443
cfssl: {{servers: [{HOST}], auth_key_file: /etc/glowplug/cfssl.key}}
kernel_args: [console=ttyS0, quiet, cryptomgr.notests]
downloads: {{kubelet: {}, cni: {}}}
workers: [{{name: node1, mac: '{MAC}', domain: node1.example.com, node_labels: [rack=a1], {more}}}]",
            sandbox.read("id.pub").trim().to_owned() + " {{ me }}",
            download("kubelet"),
            download("cni.tgz")
        ),
    );
    sandbox.sh(&format!(
        "glowplug render cluster.yaml -o .; glowplug mirror cluster.yaml -o matchbox/assets -b {} -k key.asc --pxe pxe",
        upstream.url
    ));
}

fn hand_key_and_see_it_register(sandbox: &Sandbox, machine: &mut Machine<'_>, user: &str) {
    let ssh = format!(
        "ssh -i id -p 2222 -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ConnectTimeout=60 {user}@127.0.0.1"
    );
    machine.expect("/etc/glowplug/cfssl.key is missing or empty; waiting");
    machine.until("SSH", |_| {
        sandbox
            .run(&format!(
                "{ssh} sudo install -m 600 /dev/stdin /etc/glowplug/cfssl.key < cfssl.key"
            ))
            .output
            .status
            .success()
            .then_some(())
    });
    machine.until("the kubelet", |_| {
        sandbox.kubectl(&format!("get --raw {NODE}"))
    });
    assert_eq!(
        sandbox.await_object(NODE)["metadata"]["labels"]["rack"],
        "a1"
    );
    let report = sandbox.sh(&format!("{ssh} 'hostname; ls /opt/cni/bin; sudo /opt/bin/glowplug status; cat /etc/prom-text-collectors/machine_role.prom'"));
    assert!(
        report.starts_with("node1.example.com\ntrue\n")
            && report.ends_with("machine_role{role=\"worker\"} 1"),
        "{report}"
    );
}

#[test]
fn a_flatcar_worker_is_handed_its_key_and_registers() {
    sandboxed(|sandbox| {
        let _cluster = start_cluster(sandbox);
        prepare(sandbox, "install_disk: 'transport=virtio,size>3G'");
        let _matchbox = sandbox.start_matchbox();
        let mut machine = sandbox.power_on(&format!(
            "-m 1536 -boot order=c,once=n {DISK} {}",
            pxe_nic()
        ));
        hand_key_and_see_it_register(sandbox, &mut machine, "core");
    });
}

#[test]
fn real_cloud_init_runs_the_rendered_worker_config_on_another_system() {
    sandboxed(|sandbox| {
        let _cluster = start_cluster(sandbox);
        prepare(
            sandbox,
            "os: fedora-atomic, os_version: 27, install_disk: /dev/vda",
        );
        let _matchbox = sandbox.start_matchbox();
        let user_data = format!("http://127.0.0.1:8080/generic?mac={MAC}&os=installed");
        sandbox.sh(&format!(
            "glowplug install -d disk --image-url {}/cloud.raw.zst -k key.asc -c '{user_data}'",
            built("STAND_IN").display()
        ));
        let mut machine = sandbox.power_on(&format!("-m 1536 {UEFI} -drive file=disk,format=raw,if=none,id=disk -device virtio-blk-pci,drive=disk,bootindex=0 {},romfile=", pxe_nic()));
        hand_key_and_see_it_register(sandbox, &mut machine, "debian");
    });
}
