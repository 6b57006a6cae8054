//! Rollouts that take several workers at once, with simulated nodes.

use std::time::Duration;

use serde_json::{Value, json};

use super::rollout::{finish, poll};
use super::{enrolled, has, list, session};
use crate::support::client::Key;
use crate::support::{Daemon, Sandbox, eventually, sandboxed};

/// A controller and six workers. The odd ones are in rack b, and the even ones in rack a.
struct Fleet<'a> {
    sandbox: &'a Sandbox,
    keys: Vec<Key>,
    _server: Daemon,
}

impl<'a> Fleet<'a> {
    fn start(sandbox: &'a Sandbox) -> Self {
        list(sandbox, 6, "");
        sandbox.sh(
            "sed -i -E 's|(name: w[135],)|\\1 node_labels: example.com/rack=b,|
                s|(name: w[246],)|\\1 node_labels: [example.com/rack=a],|' cluster.yaml",
        );
        Self {
            _server: sandbox.start_server(""),
            keys: (0..7).map(enrolled).collect(),
            sandbox,
        }
    }

    fn roll_out(&self, flags: &str) -> Daemon {
        self.sandbox.write("rollout.log", "");
        let command = format!("glowplug-server --state state rollout --reboot {flags}");
        let command = self.sandbox.start("rollout", &command);
        let has_plan = || self.sandbox.read("rollout.log").contains(": reboot");
        eventually("the plan", || has_plan().then_some(()));
        command
    }

    /// Has every machine poll. Exactly the `expected` ones must get an order.
    #[track_caller]
    fn orders(&self, expected: &[u16]) -> Vec<Value> {
        let orders = (0..).zip(&self.keys);
        let orders = orders.map(|(number, key)| (number, poll(key, number, Value::Null)));
        let (numbers, orders): (Vec<u16>, _) = orders.filter(|(_, order)| !order.is_null()).unzip();
        assert_eq!(numbers, expected);
        orders
    }

    fn end(&self, number: u16, order: &Value, stage: &str) {
        finish(&self.keys[usize::from(number)], number, order, stage);
    }

    #[track_caller]
    fn complete(&self, expected: &[u16]) {
        for (&number, order) in expected.iter().zip(self.orders(expected)) {
            self.end(number, &order, "done");
        }
    }
}

#[test]
fn workers_go_rack_by_rack_after_the_first_and_a_failure_starts_no_more() {
    sandboxed(|sandbox| {
        let fleet = Fleet::start(sandbox);
        sandbox
            .operate("rollout --by rack")
            .refused_for("did you mean example.com/rack?");
        let mut command = fleet.roll_out("--parallel 2 --by example.com/rack --skip w4");
        for wave in [&[0][..], &[2], &[6]] {
            fleet.complete(wave);
        }
        let orders = fleet.orders(&[1, 3]);
        fleet.end(3, &orders[1], "failed");
        // w1 is still at its turn, so its result is awaited and no other rollout may start.
        fleet.orders(&[1]);
        has(&sandbox.show("w1"), "the rollout is at w1");
        sandbox.operate("rollout").refused_for("is running");
        fleet.end(1, &orders[0], "done");
        assert_eq!(command.child.wait().unwrap().code(), Some(1));
        let log = sandbox.read("rollout.log");
        assert!(log.contains("stopped at w3, with 4 of 6"), "{log}");
        fleet.orders(&[]);
    });
}

#[test]
fn no_turn_starts_after_until_and_the_same_command_reboots_only_the_rest() {
    sandboxed(|sandbox| {
        let fleet = Fleet::start(sandbox);
        let mut command = fleet.roll_out("--until 1h");
        fleet.complete(&[0]);
        let orders = fleet.orders(&[1]);
        sandbox.sh("sqlite3 -cmd '.timeout 20000' state/*.db 'UPDATE steps SET not_after = not_after - 3600'");
        fleet.end(1, &orders[0], "done");
        fleet.orders(&[]);
        assert!(command.child.wait().unwrap().success());
        assert!(
            sandbox
                .read("rollout.log")
                .contains("2 of 7 step(s) done, and the time is up")
        );

        let mut command = fleet.roll_out("--parallel 100%");
        fleet.complete(&[2]);
        fleet.complete(&[3, 4, 5, 6]);
        assert!(command.child.wait().unwrap().success());
        let plan = sandbox.operate("rollout --reboot --dry-run").succeeds();
        assert_eq!(plan.stdout().lines().count(), 7);
    });
}

#[test]
fn the_poll_of_the_next_in_line_is_answered_with_its_order() {
    sandboxed(|sandbox| {
        let fleet = Fleet::start(sandbox);
        let _command = fleet.roll_out("");
        let orders = fleet.orders(&[0]);
        let body = json!({ "standing": {}, "takes_orders": true, "health": {} });
        let ask = || {
            session(&fleet.keys[1], 1)
                .call("/v1/poll", &body)
                .unwrap()
                .1
        };
        assert_eq!(ask()["ask_again_seconds"], 0);
        std::thread::scope(|scope| {
            let held =
                scope.spawn(|| eventually("the order", || ask()["order"].as_object().cloned()));
            std::thread::sleep(Duration::from_millis(300));
            assert!(!held.is_finished());
            fleet.end(0, &orders[0], "done");
            has(&held.join().unwrap()["settings"], "w1.example.com");
        });
    });
}
