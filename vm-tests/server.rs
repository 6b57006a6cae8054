//! No accident erases a machine of glowplug-server's; and the server under its own unit.

use serde_json::json;

use crate::life::inline_file;
use crate::machine::{DISK, HOST, MAC, Machine, NIC, built};
use crate::matchbox::{ENDPOINT, pxe_nic};
use crate::support::http::Server;
use crate::support::{Sandbox, eventually, sandboxed};

const HEAD: &str = "cluster_name: mercury
os_version: 9999.0.0
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73
master_address: k8s.example.com:6443
workers: [{name: w1, mac: '02:00:00:00:00:01', domain: w1.example.com}]
";

/// It goes off where it would reboot.
fn network_boot<'a>(sandbox: &'a Sandbox, disks: &str) -> Machine<'a> {
    sandbox.power_on(&format!(
        "-no-reboot -machine graphics=off -boot order=n {disks} {}",
        pxe_nic()
    ))
}

#[test]
fn only_a_reinstall_erases_a_finished_install_and_only_once() {
    sandboxed(|sandbox| {
        sandbox.lay_out_for_mirroring("RELEASE");
        sandbox.blank_file("disk");
        sandbox.write("mirror/program", "x");
        let upstream = Server::mirror(&sandbox.path("mirror"), |_| None);
        let program = sandbox.download(&upstream, "program");
        sandbox.write("cluster.yaml", format!(
            "{HEAD}server_address: {HOST}\ncached_install: true\nunknown_machines: inventory\ninstall_disk: transport=nvme
kernel_args: [console=ttyS0, quiet, cryptomgr.notests]\ndownloads: {{kubelet: {program}, cni: {program}}}"
        ));
        let start = || sandbox.start_server(&format!("--pxe pxe -k key.asc -b {}", upstream.url));
        let await_row = |words: [&str; 2]| {
            eventually(words[1], || {
                let rows = sandbox.operate("machines").succeeds().stdout();
                rows.lines()
                    .any(|row| words.iter().all(|word| row.contains(word)))
                    .then_some(())
            })
        };
        let last_write = || sandbox.sh("stat -c %y disk");
        let boots_from_its_disk =
            || network_boot(sandbox, DISK).expect("glowplug: booting from the disk");
        let (server, blank) = (start(), last_write());

        let mut machine = network_boot(sandbox, DISK);
        machine.until("its inventory", |_| {
            sandbox
                .operate(&format!("show {MAC}"))
                .stdout()
                .contains("/dev/vda")
                .then_some(())
        });
        drop(machine);
        sandbox.edit_cluster("02:00:00:00:00:01", MAC);
        let mut machine = network_boot(sandbox, DISK);
        machine.expect("glowplug: stopped;");
        await_row(["failed", "transport=nvme"]);
        drop(machine);
        assert_eq!(last_write(), blank);

        // Listing the machine does not erase what its only disk holds.
        sandbox.edit_cluster("install_disk: transport=nvme", "install_disk: auto");
        sandbox.used_file("disk");
        let used = last_write();
        let mut machine = network_boot(sandbox, DISK);
        machine.expect("glowplug: stopped;");
        await_row(["w1", "holds partition 1 OLD"]);
        drop(machine);
        assert_eq!(last_write(), used);

        boots_from_its_disk();
        sandbox.operate("reinstall w1 --yes").succeeds();
        network_boot(sandbox, DISK).installs();
        await_row(["w1", " installed "]);
        boots_from_its_disk();
        sandbox
            .partition("disk", "ROOT")
            .sh("debugfs -w -R 'mkdir old-data'");
        sandbox.inside("disk", "ROOT", "test -e old-data");
        sandbox.operate("reinstall w1 --yes").succeeds();
        network_boot(sandbox, DISK).installs();
        sandbox.inside("disk", "ROOT", "test ! -e old-data");
        let installed = last_write();
        boots_from_its_disk();

        drop(server);
        sandbox
            .sh("rm -r state; sed -i 's|install_disk: auto|install_disk: /dev/vda|' cluster.yaml");
        let server = start();
        // The disks have changed places, so /dev/vda is a blank one.
        sandbox.blank_file("other");
        let mut machine = network_boot(
            sandbox,
            &format!("{} {DISK}", DISK.replace("file=disk", "file=other")),
        );
        machine.expect("glowplug: stopped;");
        await_row(["w1", "/dev/vdb"]);
        drop(machine);
        boots_from_its_disk();

        drop(server);
        sandbox.sh("rm -r state");
        let _server = start();
        let mut machine = network_boot(sandbox, DISK);
        machine.expect("Kept the finished install");
        machine.goes_off();
        boots_from_its_disk();
        assert_eq!(last_write(), installed);
    });
}

#[test]
fn the_server_runs_under_its_unit_and_root_can_operate_it() {
    sandboxed(|sandbox| {
        sandbox.sh(&format!(
            "mkdir mirror; ln -s {0} {0}-server mirror; truncate -s 4G disk",
            built("BINARY").display()
        ));
        let _mirror = sandbox.serve_mirror();
        let program = |name: &str| json!({"path": format!("/opt/bin/{name}"), "mode": 0o755, "contents": {"source": format!("{ENDPOINT}/{name}")}});
        let unit =
            include_str!("../packaging/glowplug-server.service").replace("/usr/bin/", "/opt/bin/");
        let check = "get() { curl -fsS --retry 100 --retry-delay 2 --retry-all-errors \"$@\"; }; PATH=/opt/bin:$PATH
            get 127.0.0.1:8081/healthz; get 127.0.0.1:8080/assets/glowplug/glowplug | cmp - /opt/bin/glowplug
            glowplug-server backup /run/saved; systemctl stop glowplug-server; glowplug-server restore /run/saved
            glowplug-server retire w1 --yes; systemctl start glowplug-server; get 127.0.0.1:8081/healthz
            echo REPORT $(get tftp://10.0.2.15/snponly.efi) $(ps -o user:20= -C glowplug-server) $(get 127.0.0.1:8081/machines/w1 | grep -o '\"state\":[^,]*')";
        let report = "[Unit]\nAfter=glowplug-server.service\n[Service]\nExecStart=bash -e /etc/check\nExecStopPost=echo REPORT ended\n[Install]\nWantedBy=multi-user.target\n";
        let config = json!({
            "ignition": {"version": "3.3.0"},
            "storage": {"files": [
                program("glowplug"), program("glowplug-server"), inline_file("/etc/check", check), inline_file("/opt/ipxe/snponly.efi", "loader"),
                inline_file("/etc/glowplug-server/cluster.yaml", &format!("{HEAD}server_address: 10.0.2.15")),
                inline_file("/etc/default/glowplug-server", "SERVER_ARGS=\"--proxy-dhcp ens5 --ipxe /opt/ipxe\""),
            ]},
            "systemd": {"units": [
                {"name": "glowplug-server.service", "enabled": true, "contents": unit},
                {"name": "report.service", "enabled": true, "contents": report},
            ]},
        });
        sandbox.write("config.ign", config.to_string());
        sandbox.sh(&format!(
            "glowplug install -d disk -b {0}/assets/flatcar -k {0}/key.asc -i config.ign",
            built("STAND_IN").display()
        ));
        let mut machine = sandbox.power_on(&format!("-m 768 {DISK} {NIC},addr=5"));
        let report = machine.expect("]: REPORT ");
        assert!(
            report.starts_with("loader ")
                && !report.contains("root")
                && report.ends_with("\"retired\""),
            "{}",
            machine.console()
        );
    });
}
