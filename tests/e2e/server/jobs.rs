//! `reinstall --now` and `remove`, with simulated nodes. vm-tests has them with real ones.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::power::{add_bmc, store_login};
use super::*;
use crate::support::redfish::{Bmc, Vendor};
use crate::support::{eventually, sandboxed};

/// A node that is ready, and does every task. It stops polling when it is dropped.
struct Node(Arc<AtomicBool>);

#[derive(Default)]
struct Tasks {
    done: Mutex<Vec<String>>,
    blocks_drains: AtomicBool,
}

impl Tasks {
    fn list(&self) -> Vec<String> {
        self.done.lock().unwrap().clone()
    }

    fn answer(&self, number: u16, request: &Value) -> Value {
        let task = &request["task"];
        let action = task["action"].as_str().unwrap();
        let subject = [&task["node"], &task["name"], &task["departure"]["by"]]
            .into_iter()
            .find_map(Value::as_str);
        let output = match action {
            "drain" if self.blocks_drains.load(SeqCst) => "a disruption budget blocks it",
            "list_disks" => "/dev/sda (1 TiB, sata, serial A)",
            _ => {
                let line = format!(
                    "{} {action} {}",
                    name(number),
                    subject.unwrap().replace(".example.com", "")
                );
                self.done.lock().unwrap().push(line);
                ""
            }
        };
        json!({ "id": request["id"], "output": output })
    }
}

impl Node {
    fn start(sandbox: &Sandbox, number: u16, tasks: &Arc<Tasks>) -> Self {
        let (key, is_on, tasks) = (
            enrolled(number),
            Arc::new(AtomicBool::new(true)),
            tasks.clone(),
        );
        let node = Self(is_on.clone());
        let poll = json!({ "standing": { "holds_etcd": name(number).starts_with('c') }, "takes_orders": true, "health": { "is_ready": true } });
        std::thread::spawn(move || {
            let call = |path, body: &Value| {
                key.connect(address(number), 8443)
                    .and_then(|mut session| session.call(path, body))
            };
            while is_on.load(SeqCst) {
                let mut requests =
                    call("/v1/poll", &poll).map(|(_, response)| response["diagnostics"].clone());
                while let Some(request) =
                    requests.ok().as_ref().and_then(|requests| requests.get(0))
                {
                    requests = call("/v1/diagnostics", &tasks.answer(number, request))
                        .map(|(_, more)| more);
                }
                std::thread::sleep(Duration::from_millis(400));
            }
        });
        eventually("its first poll", || {
            (sandbox.ask_server("machines").as_array()?.iter())
                .find(|row| row["name"] == name(number) && row["health"] == "ready")
                .map(drop)
        });
        node
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

/// Waits until the machine's network boot has this argument, and returns its install id.
fn await_offer(number: u16, argument: &str) -> String {
    let script = eventually("the offer", || {
        Some(boot_script(&mac(number))).filter(|script| script.contains(argument))
    });
    script.split_once("glowplug.install-id=").unwrap().1[..36].to_owned()
}

fn finish(number: u16, id: &str, phase: &str) {
    let body = json!({ "run": id, "install_id": id, "phase": phase, "detail": "what it did" });
    eventually("the report", || {
        (report(&mac(number), body.clone()) == 204).then_some(())
    });
}

fn in_background(sandbox: &Sandbox, arguments: &str) -> Daemon {
    sandbox.start(
        "command",
        &format!("glowplug-server --state state {arguments}"),
    )
}

#[test]
fn a_reinstall_goes_on_after_its_command_and_the_server_have_ended() {
    sandboxed(|sandbox| {
        let (bmc, tasks) = (Bmc::start(Vendor::Hpe, &mac(1)), Arc::<Tasks>::default());
        list(sandbox, 2, "");
        add_bmc(sandbox, 1, &bmc.server.url, "");
        bmc.state().is_on = true;
        let server = sandbox.start_server("");
        store_login(sandbox);
        let mut nodes = Vec::from([0, 1, 2].map(|number| Node::start(sandbox, number, &tasks)));
        sandbox
            .operate("reinstall c1 --now --yes")
            .refused_for("last copy");
        sandbox
            .operate("reinstall w1 --now < /dev/null")
            .refused_for("not confirmed");
        sandbox.operate("reinstall w1 --parallel 2").exits(2);

        let command = in_background(sandbox, "reinstall w1 w2 --now --yes");
        eventually("the restart", || {
            (bmc.state().boots == ["pxe"]).then_some(())
        });
        let id = await_offer(1, "install-id");
        finish(1, &id, "installing");
        sandbox
            .operate("rollout --reboot")
            .refused_for("being reinstalled");
        drop((command, server));
        let _server = sandbox.start_server("");
        assert_eq!(sandbox.show("w2")["job"], "waiting");
        finish(1, &id, "installed");
        nodes.push(Node::start(sandbox, 1, &tasks));
        finish(2, &await_offer(2, "install-id"), "installed");
        nodes.push(Node::start(sandbox, 2, &tasks));
        assert_eq!(
            sandbox
                .operate("reinstall w1 w2 --watch")
                .succeeds()
                .stdout(),
            "w1: reinstalled, and ready\nw2: reinstalled, and ready\n"
        );
        let expected = [
            "c1 drain w1",
            "c1 uncordon w1",
            "c1 drain w2",
            "w2 leave restarting",
            "c1 uncordon w2",
        ];
        assert_eq!(tasks.list(), expected);
        assert_eq!(bmc.state().resets, ["GracefulShutdown", "On"]);
    });
}

#[test]
fn a_job_that_fails_before_the_installer_starts_loses_nothing() {
    sandboxed(|sandbox| {
        let (_server, tasks) = (start(sandbox, 2, ""), Arc::<Tasks>::default());
        let _nodes = [0, 1, 2].map(|number| Node::start(sandbox, number, &tasks));
        let assert_untouched = || {
            assert!(
                [1, 2]
                    .map(|number| boot_script(&mac(number)))
                    .iter()
                    .all(|script| script.contains("from the disk"))
            );
            assert_eq!(
                [1, 2].map(|number| sandbox.show(&name(number))["state"].clone()),
                ["enrolled"; 2]
            );
        };
        tasks.blocks_drains.store(true, SeqCst);
        let ran = sandbox
            .operate("reinstall w1 w2 --now --yes --drain-timeout 2")
            .fails(1, "disruption budget");
        assert!(
            ran.stderr().contains("w2: it was not started"),
            "{}",
            ran.stderr()
        );
        assert_eq!(tasks.list(), ["c1 uncordon w1"]);
        has(&sandbox.show("w1")["detail"], "reinstall w1 --now failed");
        assert_untouched();

        for (end, cause) in [("cancel", "cancelled"), ("edit", "changed its name or MAC")] {
            let _command = in_background(sandbox, "remove w1 --wipe --yes");
            eventually("the drain", || {
                sandbox.show("w1")["detail"]
                    .as_str()?
                    .contains("remove w1 --wipe: a disruption")
                    .then_some(())
            });
            match end {
                "cancel" => drop(sandbox.operate("remove w1 --cancel").succeeds()),
                _ => sandbox.edit_cluster(&mac(1), &mac(9)),
            }
            sandbox.operate("remove w1 --watch").fails(1, cause);
        }
        sandbox.edit_cluster(&mac(9), &mac(1));
        assert_untouched();

        tasks.blocks_drains.store(false, SeqCst);
        sandbox
            .operate("reinstall w1 --now --yes --timeout 2")
            .fails(1, "installer never started");
        assert_untouched();
        assert_eq!(tasks.list().last().unwrap(), "c1 uncordon w1");
    });
}

#[test]
fn a_controller_is_removed_and_is_offered_its_wipe_once() {
    sandboxed(|sandbox| {
        let (_server, tasks) = (
            start_three_controllers(sandbox, 0, "keep_partitions: [data]"),
            Arc::<Tasks>::default(),
        );
        let _nodes = CONTROLLERS.map(|number| Node::start(sandbox, number, &tasks));
        let c3 = CONTROLLERS[2];
        sandbox.operate("remove c2 c3 --yes").refused_for("quorum");
        let asked = sandbox
            .operate("remove c3 --wipe <<< n")
            .refused_for("not confirmed")
            .stderr();
        assert!(
            asked.contains("to be erased: /dev/sda (1 TiB")
                && asked.contains("partitions that match data"),
            "{asked}"
        );

        let _command = in_background(sandbox, "remove c3 --wipe --yes");
        let id = await_offer(c3, "glowplug.keep-partition=data");
        assert_eq!(sandbox.show("c3")["state"], "retired");
        assert_eq!(
            report(&mac(c3), json!({ "run": "a", "phase": "wiped" })),
            409
        );
        sandbox.operate("backup during").succeeds();
        finish(c3, &id, "wiped");
        assert!(boot_script(&mac(c3)).contains("from the disk"));
        let ended = sandbox.operate("remove c3 --watch").succeeds().stdout();
        assert_eq!(
            ended,
            "c3: removed, wiped and switched off\nc3: what it did\n"
        );
        assert_eq!(
            tasks.list(),
            [
                "c1 drain c3",
                "c3 leave restarting",
                "c1 remove_member c3",
                "c1 delete_node c3"
            ]
        );

        sandbox.sh("glowplug-server --state other restore during");
        let restored = sandbox.sh("glowplug-server --state other show c3 --json");
        assert!(restored.contains("\"job\": null"), "{restored}");
    });
}
