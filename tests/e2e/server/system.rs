//! Rollouts that change what Ignition wrote.

use super::follow::{CLUSTER, roll_out};
use super::*;
use crate::support::sandboxed;

const NEW_KEY: &str = "AAAAC3NzaC1lZDI1NTE5AAAAIPa5uKa1e2/Qc5FDonqxFwWb5weSSvYA7Lj0dt1ZNKpk";
const OLD_KEY: &str = "AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73";

/// Sets each host up under the folder of its name.
pub(super) fn install_under_roots(sandbox: &Sandbox, hosts: &[Host<'_>]) {
    for host in hosts {
        let name = &host.name;
        sandbox.sh(&format!(
            "mkdir -p {name}/etc/glowplug; glowplug-server --state state settings {name} > {name}/etc/glowplug/node.yaml"
        ));
        host.sh(&format!(
            "glowplug node --config {name}/etc/glowplug/node.yaml --root {name}"
        ));
    }
}

#[track_caller]
pub(super) fn roll_out_under_roots(sandbox: &Sandbox, hosts: &[Host<'_>]) {
    let (has_succeeded, output) = roll_out(sandbox, hosts, |root| {
        format!("glowplug follow --root {root}")
    });
    assert!(has_succeeded, "{output}");
}

fn snippet(body: &str) -> String {
    format!("snippets: [{{variant: flatcar, version: 1.0.0, {body}}}]\n")
}

#[test]
fn the_plan_says_what_each_change_takes() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "");
        let _keys = [0, 1].map(enrolled);
        let base = sandbox.read("cluster.yaml");
        let unit = "systemd: {units: [{name: a.service, enabled: true, contents: \"[Install]\\nWantedBy=a.target\"}]}";
        for (file, expected) in [
            (
                base.replace(OLD_KEY, NEW_KEY),
                "ssh_authorized_key (files only)",
            ),
            (
                base.clone() + &snippet(unit),
                "snippets (restart a.service)",
            ),
            (
                base.clone() + "proxy: {http: 'http://a:3128'}",
                "proxy (restart containerd.service, update-engine.service)",
            ),
            (
                base.clone() + &snippet("storage: {files: [{path: /etc/sysctl.d/a.conf}]}"),
                "snippets (drain and reboot, for /etc/sysctl.d/a.conf)",
            ),
            (
                base.clone() + "network: {mtu: 9000}",
                "network (drain and reboot, for the network)",
            ),
            (
                base.replace("9999.0.0", "9999.0.1"),
                "os_version (drain and reboot, for the release 9999.0.1)",
            ),
            (
                base.replace("9999.0.0", "current"),
                "os_version (files only)",
            ),
            (
                base.replace("os_version: 9999.0.0", "os: fedora-coreos"),
                "needs reinstall for os, os_channel, os_stream, os_version, which a rollout cannot change",
            ),
        ] {
            sandbox.write("next.yaml", file);
            let plan = sandbox.operate("plan next.yaml").succeeds().stdout();
            assert!(plan.ends_with(&format!("w1: {expected}\n")), "{plan}");
        }
    });
}

#[test]
fn a_rollout_applies_keys_and_files_and_lists_the_storage() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        let first = snippet("storage: {files: [{path: /etc/first, contents: {inline: a}}]}");
        sandbox.write("cluster.yaml", format!("{CLUSTER}{HOSTS}{first}"));
        let _server = sandbox.start_server("");
        install_under_roots(sandbox, &hosts);
        // c1 has its own copy of its config, as on Flatcar. w1 relies on the server's.
        sandbox.sh("mkdir c1/oem; echo -n a | tee {c1,w1}/etc/{first,by-hand}
            curl -fsSm 60 -o c1/oem/config.ign 'http://127.0.0.1:8080/ignition?mac=52:54:00:00:00:c1&os=installed'");

        let second = snippet(
            "storage: {files: [{path: /etc/second, contents: {inline: b}}, {path: /var/data/a}], \
             filesystems: [{device: /dev/sdb, format: ext4, path: /var/data, with_mount_unit: true}]}",
        );
        sandbox.edit_cluster(&first, &second);
        sandbox.edit_cluster(OLD_KEY, NEW_KEY);
        assert_eq!(
            sandbox.show("w1")["behind"],
            json!(["snippets", "ssh_authorized_key"])
        );
        roll_out_under_roots(sandbox, &hosts);
        for name in ["c1", "w1"] {
            sandbox.sh(&format!(
                "cd {name}; grep -q {NEW_KEY} home/core/.ssh/authorized_keys.d/ignition; grep -q b etc/second; test -e etc/by-hand
                test ! -e etc/first; test ! -e var/data; test ! -e etc/systemd/system/var-data.mount"
            ));
            let shown = sandbox.show(name);
            assert_eq!(
                [&shown["behind"], &shown["needs_reinstall"]],
                [&json!([]), &json!(["snippets"])]
            );
        }
        sandbox.edit_cluster(&second, &first);
        roll_out_under_roots(sandbox, &hosts);
        sandbox.sh("test -e w1/etc/first; test ! -e w1/etc/second");
        assert_eq!(sandbox.show("w1")["needs_reinstall"], json!([]));
    });
}

#[test]
fn an_older_glowplug_that_ignores_the_change_stays_behind() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 0, "");
        let key = enrolled(0);
        sandbox.edit_cluster(OLD_KEY, NEW_KEY);
        let mut command = sandbox.start("rollout", "glowplug-server --state state rollout");
        let order = crate::support::eventually("its turn", || {
            Some(rollout::poll(&key, 0, Value::Null)).filter(Value::is_object)
        });
        rollout::finish(&key, 0, &order, "done");
        assert!(command.child.wait().unwrap().success());
        assert_eq!(sandbox.show("c1")["behind"], json!(["ssh_authorized_key"]));
    });
}
