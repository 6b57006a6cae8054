//! `logs` and `doctor`, over a node's own connection to the server.

use super::*;
use crate::controllers::soon;
use crate::support::{eventually, sandboxed};

const JOURNALD: &str = "/lib/systemd/systemd-journald";

fn poll(key: &Key, number: u16, health: Value) -> Value {
    let body = json!({ "standing": {}, "takes_orders": true, "health": health });
    let (status, mut response) = session(key, number).call("/v1/poll", &body).unwrap();
    assert_eq!(status, 200, "{response}");
    response["diagnostics"].take()
}

#[test]
fn a_real_node_sends_its_journal_and_its_doctors_findings_even_while_it_is_stuck() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        let w1 = &hosts[1];
        sandbox.write("cluster.yaml", format!("{HEAD}{HOSTS}"));
        let _server = sandbox.start_server("");
        configure(sandbox, w1);
        // The node gets a journal of its own, which takes no lines from the host's kernel.
        w1.sh("glowplug node; mount -t tmpfs none /var/log
            echo 0123456789abcdef0123456789abcdef > /run/machine-id; touch /etc/machine-id; mount --bind /run/machine-id /etc/machine-id
            mkdir -p /run/systemd/journald.conf.d /run/systemd/journal
            printf '[Journal]\\nStorage=volatile\\nReadKMsg=no\\nAudit=\\nRateLimitBurst=0\\n' > /run/systemd/journald.conf.d/test.conf");
        let _journal = w1.start("journald", JOURNALD);
        soon(w1, "test -S /run/systemd/journal/stdout");
        w1.sh("seq -f 'line %0200g' 3000 | systemd-cat");
        soon(w1, "journalctl -n 1 | grep 03000");
        let _follow = w1.start("follow", "glowplug follow");

        let printed = sandbox.operate("logs w1 -n 3").succeeds().stdout();
        assert!(
            printed.lines().count() == 3 && printed.contains("03000"),
            "{printed}"
        );
        let long = sandbox.operate("logs w1 -n 3000").succeeds();
        assert!((200_000..=256 << 10).contains(&long.stdout().len()));
        assert!(
            long.stdout().contains("03000") && long.stderr().contains("only the last 256.0 KiB")
        );
        let printed = sandbox
            .operate("logs w1 --unit=--version")
            .succeeds()
            .stdout();
        assert_eq!(printed, "-- No entries --\n");

        let printed = (sandbox.operate("doctor w1"))
            .fails(1, "on w1: glowplug doctor failed")
            .stdout();
        assert!(
            printed.contains("signer        ok")
                && printed.contains("containerd    BROKEN")
                && printed.contains("systemctl restart containerd"),
            "{printed}"
        );
        has(&sandbox.ask_server("events"), "logs -u --version, by ");
        has(&sandbox.ask_server("events"), "doctor, by ");
        assert_eq!(
            sandbox.sh(
                "sqlite3 -cmd '.timeout 60000' state/state.db 'SELECT count(*) FROM diagnostics'"
            ),
            "0"
        );

        // `follow` stops polling, because it hangs on a file that it reads before each poll.
        w1.sh("mkfifo /run/reboot-required; sleep 4");
        has(
            &json!(sandbox.operate("logs w1 -n 3").succeeds().stdout()),
            "03000",
        );
    });
}

#[test]
fn only_the_machine_itself_can_answer_and_no_escape_reaches_the_terminal() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 3, "");
        let keys = [0, 1, 2].map(enrolled);
        let send = |key: &Key, number: u16, answer: Value| {
            session(key, number)
                .call("/v1/diagnostics", &answer)
                .unwrap()
                .0
        };
        let mut silent = sandbox.start("silent", "glowplug-server --state state doctor c1");
        let mut logs = sandbox.start("logs", "glowplug-server --state state logs w1 -u kubelet");
        let request = eventually("the request", || {
            std::thread::sleep(std::time::Duration::from_millis(250));
            assert!(poll(&keys[2], 2, json!({})).is_null());
            poll(&keys[1], 1, json!({})).get(0).cloned()
        });
        assert_eq!(request["unit"], "kubelet");
        let answer = |output: &str| json!({ "id": request["id"], "output": output });
        assert_eq!(send(&Key::generate(), 1, answer("a stranger")), 403);
        assert_eq!(send(&keys[2], 2, answer("another machine")), 200);
        assert_eq!(
            send(&keys[1], 1, answer("a\x1b]0;b\x07\r\u{9b}c\n\td\n")),
            200
        );
        assert!(logs.child.wait().unwrap().success());
        assert_eq!(sandbox.read("logs.log"), "a ]0;b   c\n\td\n");

        sandbox
            .operate("logs w1 -u 'a; b'")
            .refused_for("not a unit's name");
        sandbox.operate("logs w3").refused_for("w3 is not enrolled");
        // The first release reports nothing about its health, and takes no requests.
        poll(&keys[2], 2, Value::Null);
        sandbox
            .operate("doctor w2")
            .refused_for("too old to answer");
        assert_eq!(silent.child.wait().unwrap().code(), Some(1));
        has(
            &json!(sandbox.read("silent.log")),
            "c1 did not contact the server within 23 s",
        );
        drop(server);
        sandbox.operate("logs w1").refused_for("no server runs");
    });
}
