//! Kills, a full disk, greedy clients, and databases of other versions.

use std::io::{Read, Write};

use super::*;
use crate::support::client::{SIGN, connect};
use crate::support::configs::with_readable_ssh_key;
use crate::support::{checkout, eventually, sandboxed};

/// Enrols one machine after another until the server fails. Returns each key, and how many
/// certificates were signed for it.
fn until_it_fails(numbers: impl Iterator<Item = u16>) -> Vec<(u16, String, usize)> {
    let enrol_and_sign = |number| {
        let key = Key::generate();
        let mut session = key.connect(address(number), 8443).ok()?;
        session
            .enrol(&domain(number))
            .ok()
            .filter(|(_, verdict)| verdict["state"] == "enrolled")?;
        let is_signed = |_: &u8| {
            session
                .call(SIGN, &node_request(number))
                .is_ok_and(|(status, _)| status == 200)
        };
        Some((
            number,
            key.fingerprint,
            (0..2).take_while(is_signed).count(),
        ))
    };
    numbers.map_while(enrol_and_sign).collect()
}

fn nothing_is_lost(answered: &[(u16, String, usize)]) {
    let mut admin = Session::plain(Ipv4Addr::LOCALHOST, 8081).unwrap();
    for (number, fingerprint, signed) in answered {
        let (_, shown) = admin
            .call(&format!("/machines/{}", name(*number)), &Value::Null)
            .unwrap();
        assert_eq!(shown["key"]["fingerprint"], *fingerprint, "{shown}");
        assert!(
            shown["certificates"].as_array().unwrap().len() >= *signed,
            "{shown}"
        );
    }
}

#[test]
fn a_kill_at_any_instant_loses_nothing_that_was_answered() {
    sandboxed(|sandbox| {
        list(sandbox, 1200, "");
        let (mut answered, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
        for round in 0..6 {
            let server = sandbox.start_server("");
            std::thread::scope(|scope| {
                let firsts = (0..4).map(|client| round * 200 + client * 50 + 1);
                let clients: Vec<_> = firsts
                    .map(|first| scope.spawn(move || until_it_fails(first..first + 50)))
                    .collect();
                std::thread::sleep(std::time::Duration::from_millis(random.u64(20..400)));
                drop(server);
                answered.extend(
                    clients
                        .into_iter()
                        .flat_map(|client| client.join().unwrap()),
                );
            });
        }
        let _server = sandbox.start_server("");
        assert!(!answered.is_empty());
        nothing_is_lost(&answered);
    });
}

#[test]
fn a_full_disk_stops_admissions_and_loses_none() {
    sandboxed(|sandbox| {
        sandbox.sh("mkdir state; mount -t tmpfs -o size=64M none state");
        let server = start(sandbox, 300, "");
        sandbox
            .sh("fallocate -l $(($(df --output=avail -B1 state | tail -1) - 500000)) state/filler");
        let mut answered = until_it_fails(1..=299);
        assert!((1..299).contains(&answered.len()), "{}", answered.len());
        assert!(boot_script(&mac(300)).contains("glowplug-vmlinuz"));
        assert!(
            sandbox
                .read("server.log")
                .contains("nothing is admitted or signed")
        );
        sandbox.operate("backup saved").succeeds();

        sandbox.sh("rm state/filler");
        answered.extend(until_it_fails(300..=300));
        assert_eq!(answered.last().unwrap().0, 300);
        sandbox.sh("curl -fs 127.0.0.1:8081/healthz");
        drop(server);
        let _server = sandbox.start_server("");
        nothing_is_lost(&answered);
    });
}

#[test]
fn idle_and_slow_clients_starve_nobody_and_are_dropped() {
    sandboxed(|sandbox| {
        list(sandbox, 2, "");
        let _server = sandbox.start(
            "server",
            "prlimit --nofile=400 glowplug-server run cluster.yaml --state state",
        );
        eventually("the server", || {
            sandbox
                .run("curl -fs 127.0.0.1:8081/healthz")
                .output
                .status
                .success()
                .then_some(())
        });
        let mut patient = Session::plain(address(1), 8080).unwrap();
        let mut idle: Vec<_> = (0..600)
            .map(|index| connect(address(2), [8080, 8443][index % 2]).unwrap())
            .collect();
        idle[598]
            .write_all(b"GET /boot.ipxe HTTP/1.1\r\nHo")
            .unwrap();
        enrolled(1);
        assert_eq!(patient.call("/boot.ipxe", &Value::Null).unwrap().0, 200);
        for stream in &mut idle[598..] {
            stream.read_to_end(&mut Vec::new()).unwrap();
        }
    });
}

#[test]
fn reports_fill_neither_the_disk_nor_the_table() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "");
        let status = |arguments: &str| {
            sandbox
                .run(&format!("curl -so /dev/null -w %{{http_code}} {arguments}"))
                .stdout()
        };
        let url = format!("127.0.0.1:8080/report?mac={}", mac(1));
        assert_eq!(
            status(&format!("--data-binary @<(head -c 200000 /dev/zero) {url}")),
            "413"
        );
        assert_eq!(status(&format!("-d '[[[[' {url}")), "400");
        assert_eq!(
            status(&format!("-H 'A: {}' {url}", "a".repeat(40_000))),
            "431"
        );

        let long = "\u{1b}[2J".to_owned() + &"x".repeat(1000);
        let body = json!({"run": "r", "detail": long, "lines": vec![&long; 60], "hardware": {"disks": vec![&long; 60]}});
        let statuses: Vec<_> = (0..2000)
            .map(|_| report(&mac(1), body.clone()))
            .take_while(|&status| status == 204)
            .collect();
        assert!((1..2000).contains(&statuses.len()), "{}", statuses.len());
        let shown = sandbox.operate("show w1").succeeds().stdout();
        assert!(
            shown.len() < 40_000 && !shown.contains('\u{1b}'),
            "{}",
            shown.len()
        );

        boot_script("02:00:00:00:00:01");
        let mut flood = Session::plain(address(7), 8080).unwrap();
        for number in 100..700 {
            flood
                .call(
                    &format!("/report?mac={}", mac(number)),
                    &json!({"run": "r"}),
                )
                .unwrap();
        }
        let rows = sandbox.ask_server("machines");
        assert_eq!(rows.as_array().unwrap().len(), 2 + 1 + 250);
        has(&rows, "02:00:00:00:00:01");
    });
}

/// The archive is never regenerated. The keys in it protect nothing.
#[test]
fn a_database_of_schema_1_opens_whole_and_a_newer_one_is_refused() {
    sandboxed(|sandbox| {
        sandbox.sh(&format!(
            "tar -xzf {}/tests/data/server-1.tar.gz; ip route add local 10.1.0.0/16 dev lo",
            checkout()
        ));
        sandbox.write(
            "cluster.yaml",
            with_readable_ssh_key(&sandbox.read("cluster.yaml")),
        );
        let server = sandbox.start_server("");
        let mut stored: Value = serde_json::from_str(&sandbox.read("w1.json")).unwrap();
        // Installers of that release did not report missing hardware.
        stored["hardware"]["missing"] = json!([]);
        for key in ["key", "certificates", "hardware", "events", "log"] {
            assert_eq!(sandbox.show("w1")[key], stored[key]);
        }
        assert_eq!(sandbox.show("w2")["state"], "retired");
        let key = Key::of(&rcgen::KeyPair::from_pem(&sandbox.read("machine-key.pem")).unwrap());
        let (_, ca) = session(&key, 1)
            .call(crate::support::client::INFO, &json!({}))
            .unwrap();
        assert_eq!(ca["result"]["certificate"], sandbox.read("ca.pem"));
        sandbox.operate("backup newer").succeeds();
        drop(server);

        sandbox.sh("tar -xf newer state.db; mv state.db newer; printf '\\x63' | dd of=newer bs=1 seek=63 conv=notrunc status=none");
        sandbox
            .operate("restore newer")
            .refused_for("schema version 99 is newer");
        sandbox.sh("rm state/state.db*; cp newer state/state.db");
        for command in ["run cluster.yaml", "machines"] {
            sandbox
                .operate(command)
                .refused_for("schema version 99 is newer");
        }
        sandbox.sh("cmp newer state/state.db");
    });
}
