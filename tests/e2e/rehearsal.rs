//! `glowplug install --cluster`, against the machine's own install boot.

use crate::install::mirror;
use crate::support::configs::{BUTANE, CLUSTER, render};
use crate::support::http::{Response, Server};
use crate::support::sandboxed;

const INSTALL: &str = "glowplug install --cluster cluster.yaml --machine W1";

#[test]
fn an_image_file_gets_what_the_machine_would() {
    sandboxed(|sandbox| {
        let (_server, release) = mirror(sandbox);
        let release = format!("{release} -V 9999.0.0");
        let disk = "disks: [{device: /dev/sdq, partitions: [{label: EXTRA, start_mib: 240, size_mib: 20}]}]";
        sandbox.write("disk.bu", format!("{BUTANE}storage: {{{disk}}}"));
        let more = "install_disk: /dev/sdq\ninstall_snippets: disk.bu\nkeep_partitions: DATA
kernel_args: [glowplug.kernel-arg=nosmt, glowplug.uefi, 'hint=${mac}']\n";
        render(sandbox, &format!("{CLUSTER}{more}"), "").succeeds();
        sandbox.blank_file("disk");
        sandbox.sh("sgdisk -n 20:270M:+10M -c 20:DATA disk; echo precious | dd of=disk bs=1M seek=270 conv=notrunc; cp disk before");
        let plan = sandbox.sh(&format!("{INSTALL} {release} -d disk -y; cmp disk before"));
        assert!(plan.contains("DATA") && plan.contains("EXTRA"), "{plan}");

        sandbox.sh(&format!("{INSTALL} {release} -d disk"));
        let labels = sandbox.sh("sgdisk -p disk | grep -c -e EXTRA -e DATA");
        assert_eq!(
            (
                &*labels,
                &*sandbox.bytes("disk", 270 << 20..(270 << 20) + 8)
            ),
            ("2", &b"precious"[..])
        );
        sandbox.sh(&format!("glowplug install {release} -d before --kernel-arg nosmt -i out/matchbox/ignition/mercury-worker-w1.ign"));
        let placed = |disk| sandbox.inside(disk, "OEM", "cat config.ign grub.cfg");
        assert_eq!(placed("disk"), placed("before"));
        sandbox
            .run(&INSTALL.replace("W1", "w11"))
            .refused_for("did you mean w1?");
    });
}

#[test]
fn the_files_proxy_carries_the_image() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let folder = sandbox.path("mirror/current");
        let proxy = Server::start(move |request| {
            let name = request.path.rsplit('/').next().unwrap();
            std::fs::read(folder.join(name))
                .map_or(Response::new(404, ""), |body| Response::new(200, body))
        });
        sandbox.write(
            "cluster.yaml",
            format!("{CLUSTER}proxy: {{http: '{}'}}\n", proxy.url),
        );
        sandbox.blank_file("disk");
        sandbox.sh(&format!(
            "{INSTALL} -d disk -V 9999.0.0 -b http://images.example.com -k key.asc"
        ));
        assert!(
            proxy.image_requests()[0]
                .path
                .starts_with("http://images.example.com/")
        );

        // An installed machine has it in a file, for any run.
        sandbox.shield_host();
        sandbox.sh(&format!(
            "mkdir -p /etc/glowplug; echo http_proxy={} > /etc/glowplug/proxy.env",
            proxy.url
        ));
        sandbox.sh("glowplug install -D -V 9999.0.0 -b http://images.example.com -k key.asc");
    });
}
