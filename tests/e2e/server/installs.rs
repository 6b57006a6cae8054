//! Installers' reports, and the rules that keep a machine from being erased by accident.

use super::*;
use crate::support::sandboxed;

fn install_id(number: u16) -> Option<String> {
    let script = boot_script(&mac(number));
    assert!(
        script.contains("sanboot") || script.contains(" glowplug.if-installed=keep"),
        "{script}"
    );
    Some(script.split_once("glowplug.install-id=")?.1[..36].to_owned())
}

#[test]
fn a_real_installer_reports_its_failure_and_its_success_and_needs_no_server() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.blank_file("disk");
        let server = start(sandbox, 1, "");
        let install = format!(
            "glowplug install -b mirror -k key.asc -i config.ign --report 'http://127.0.0.1:8080/report?mac={}' -d",
            mac(1)
        );
        sandbox
            .run(&format!("truncate -s 1M small; {install} small"))
            .exits(2);
        let row = &sandbox.ask_server("machines")[1];
        assert_eq!(row["state"], "failed");
        has(&row["detail"], "small");
        sandbox.sh(&format!("{install} disk"));
        let shown = sandbox.show("w1");
        assert_eq!(shown["state"], "installed");
        has(&shown["hardware"]["system"], "of memory");
        has(&shown["log"], "signature");
        assert!(boot_script(&mac(1)).contains("sanboot"));

        // A stopped server accepts connections, but never answers.
        sandbox.sh(&format!("kill -STOP {}", server.child.id()));
        sandbox.blank_file("disk");
        sandbox.sh(&format!("{install} disk"));
        sandbox.assert_installed_with_config("disk");
    });
}

#[test]
fn only_reinstall_gives_an_install_id_and_it_is_used_once() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 3, "");
        (1..=3).for_each(|number| drop(enrolled(number)));
        for phase in ["failed", "installing", "untouched"] {
            assert_eq!(
                report(
                    &mac(1),
                    json!({"run": phase, "phase": phase, "install_id": "x"})
                ),
                409
            );
        }
        assert!(boot_script(&mac(1)).contains("sanboot"));
        sandbox
            .operate("reinstall w1 <<< n")
            .refused_for("nothing was done to");
        assert_eq!(install_id(1), None);

        let output = sandbox.operate("reinstall w1 --yes").succeeds().stdout();
        let undone = sandbox.sh(output.split_once("to cancel that, run: ").unwrap().1);
        assert_eq!(undone, "w1 will keep booting from its disk");
        assert_eq!(install_id(1), None);
        assert_eq!(sandbox.show("w1")["state"], "enrolled");

        sandbox.operate("reinstall w1 --yes").succeeds();
        let id = install_id(1).unwrap();
        // Neither an older installer's final report nor a failure ends the reinstall.
        report(&mac(1), json!({"run": "old", "phase": "installed"}));
        report(
            &mac(1),
            json!({"run": "one", "phase": "failed", "install_id": id}),
        );
        assert_eq!((install_id(1), install_id(2)), (Some(id.clone()), None));
        assert_eq!(
            report(
                &mac(1),
                json!({"run": "two", "phase": "installed", "install_id": id})
            ),
            204
        );
        report(
            &mac(1),
            json!({"run": "three", "phase": "failed", "install_id": id}),
        );
        assert!(boot_script(&mac(1)).contains("sanboot"));
        assert_eq!(sandbox.show("w1")["key"], Value::Null);

        // A reinstall does not follow a name to other hardware, or hardware to another name.
        sandbox.operate("reinstall w2 --yes").succeeds();
        sandbox.operate("reinstall w3 --yes").succeeds();
        sandbox.edit_cluster(&mac(2), &mac(9));
        sandbox.edit_cluster("name: w3", "name: other");
        assert_eq!([2, 9, 3].map(install_id), [None, None, None]);
    });
}

#[test]
fn an_installer_that_cannot_keep_an_install_is_served_once_and_only_after_reinstall() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        let fedora = "os: fedora-atomic, os_version: 27, install_disk: sda, name: w";
        sandbox.edit_cluster("name: w", fedora);
        assert!(boot_script(&mac(1)).contains("sanboot"));
        sandbox.operate("reinstall w1 --yes").succeeds();
        assert!(
            boot_script(&mac(1)).contains("kernel ") && boot_script(&mac(1)).contains("sanboot")
        );
        sandbox.edit_cluster(fedora, "name: w");
        assert!(boot_script(&mac(1)).contains("sanboot"));
        assert!(boot_script(&mac(2)).contains("glowplug.first-install"));
    });
}

#[test]
fn a_backup_brings_back_the_cluster_and_no_reinstall() {
    sandboxed(|sandbox| {
        let mut server = start(sandbox, 3, "");
        let (key, settings) = (enrolled(1), sandbox.operate("settings w1").stdout());
        enrolled(2);
        sandbox.operate("reinstall w2 --yes").succeeds();
        sandbox
            .operate("backup cluster.yaml")
            .refused_for("is not a backup");
        sandbox.operate("backup saved").succeeds();
        assert_eq!(sandbox.sh("stat -c %a saved"), "600");
        sandbox
            .operate("restore saved")
            .refused_for("stop that first");

        sandbox.sh("rm -r state");
        assert_eq!(server.child.wait().unwrap().code(), Some(1));
        let server = sandbox.start_server("");
        assert_eq!([1, 2].map(install_id), [None, None]);
        assert_ne!(sandbox.operate("settings w1").stdout(), settings);
        drop(server);

        sandbox.operate("restore <(head -c 9000 saved)").exits(2);
        sandbox
            .operate("restore cluster.yaml")
            .refused_for("or not a backup");
        sandbox.sh("head -c 9000 saved > cut");
        sandbox.operate("restore cut").refused_for("the backup cut");
        let output = sandbox.operate("restore saved").succeeds().stdout();
        assert!(
            output.contains("1 reinstall(s) cancelled") && output.contains("is kept as"),
            "{output}"
        );
        let _server = sandbox.start_server("");
        assert_eq!(
            (sandbox.operate("settings w1").stdout(), install_id(2)),
            (settings, None)
        );
        assert_eq!(enrol(&Key::generate(), 3)["state"], "pending");
        assert_eq!(
            session(&key, 1)
                .call(crate::support::client::SIGN, &node_request(1))
                .unwrap()
                .0,
            200
        );
    });
}
