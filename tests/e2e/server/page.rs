//! The status page, in a real browser.

use super::clocks::SQLITE;
use super::metrics::assert_metrics;
use super::*;
use crate::support::browser::Browser;
use crate::support::{eventually, sandboxed};

const ROWS: &str = "document.querySelectorAll('#rows tr')";
const MARKUP: &str = "<img src=x onerror='window.ran=1'></td><script>window.ran=1</script>";

fn names(browser: &mut Browser) -> Value {
    browser.value(&format!(
        "[...{ROWS}].slice(0, 3).map(row => row.querySelector('a').textContent)"
    ))
}

fn is_green(browser: &mut Browser, name: &str) -> bool {
    let script = format!(
        "{{ const row = [...{ROWS}].find(row => row.querySelector('a').textContent == '{name}');
        const [red, green, blue] = getComputedStyle(row.querySelector('.state')).color.match(/\\d+/g);
        green - red > 40 && green - blue > 40 }}"
    );
    browser.value(&script).as_bool().unwrap()
}

#[test]
fn a_thousand_machines_are_read_by_keyboard_and_on_a_phone_and_markup_stays_text() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 999, "");
        let mut browser = sandbox.browse("http://127.0.0.1:8081/");
        browser.until(&format!("{ROWS}.length == 1000"));

        // The page shows all of the following without being reloaded.
        let hardware = json!({"system": MARKUP, "disks": [MARKUP]});
        report(
            &mac(900),
            json!({"run": "r", "phase": "failed", "detail": MARKUP, "lines": [MARKUP], "hardware": hardware}),
        );
        report(
            &mac(700),
            json!({"run": "r", "detail": "writing", "percent": 40}),
        );
        let unknown_key = Key::generate();
        session(&unknown_key, 1).enrol(&domain(800)).unwrap();
        let key = enrolled(5);
        assert!(renews(&key, 5));
        tell_health(&key, 5, json!({"is_ready": true}));
        browser.until(&format!("/in 36[45] days/.test({ROWS}[999].textContent)"));
        assert_eq!(names(&mut browser), json!(["w900", "w800", "w700"]));
        assert_eq!(
            browser.value(&format!("{ROWS}[0].querySelector('.detail').textContent")),
            MARKUP
        );
        assert_eq!(
            browser.value("document.querySelector('progress').value"),
            40
        );
        let command = browser.value("document.querySelector('.command code').textContent");
        let command = command.as_str().unwrap().strip_prefix("sudo ").unwrap();
        assert!(sandbox.sh(command).contains(&unknown_key.fingerprint));
        browser.until("document.title.startsWith('2 of 1000 enrolled, 1 failed')");

        browser.type_text("/w900");
        assert_eq!(names(&mut browser), json!(["w900"]));
        browser.press("ArrowDown", 40);
        browser.press("Enter", 13);
        browser.until("document.querySelector('dialog[open] pre') != null");
        assert_eq!(
            browser.value("document.querySelector('pre').textContent"),
            MARKUP
        );
        assert_eq!(
            browser.value("[window.ran ?? 0, document.images.length]"),
            json!([0, 0])
        );

        browser.resize(360, 740);
        let fits = "[document.documentElement, document.querySelector('dialog')].every(element => element.scrollWidth <= 360)";
        assert_eq!(browser.value(fits), true);
        browser.press("Escape", 27);
        browser.until("!document.querySelector('dialog').open && document.activeElement.textContent == 'w900'");
        assert_eq!(browser.value(fits), true);

        // The warning is in sight wherever the list is scrolled to, and over a machine's details.
        // Closing the details goes back in the history, which restores the old scroll position.
        browser.until("!location.hash");
        browser.value("filter.value = ''; filter.oninput(); scrollTo(0, 20000)");
        drop(server);
        browser.sees("[role=alert]", "does not answer");
        assert_eq!(browser.value("scrollY > 10000"), true);
        browser.picture("phone-offline");
        browser.click(&format!("a[href='#{}']", mac(3)));
        browser.sees("#note", "will appear when the server answers");
        browser.sees("#name", "w3");
        browser.sees("dialog [role=alert]", "does not answer");
        browser.picture("phone-offline-details");
        let _server = sandbox.start_server("");
        browser.sees("dd", &mac(3));
        assert_eq!(
            browser.value("document.body.innerText.includes('answer')"),
            false
        );
        assert_eq!(json!(browser.complaints), json!([]));
    });
}

/// The picture `page` is the one in the manual.
#[test]
fn trouble_comes_first_and_a_group_can_be_chosen() {
    sandboxed(|sandbox| {
        sandbox.sh("mount -t tmpfs none /var/lib; mkdir /var/lib/glowplug-server; ln -s /var/lib/glowplug-server state");
        list(sandbox, 6, "");
        let _server = sandbox.start_server("--state /var/lib/glowplug-server");
        let not_ready = json!({"is_ready": false, "versions": {"kubelet": "v1.34.3"}, "doctor_failure":
            {"check": "containerd", "cause": "containerd.service is not running", "remedy": "start it"}});
        for (number, health) in [
            (0, json!({"is_ready": true})),
            (1, json!({"is_ready": true})),
            (2, not_ready),
        ] {
            let key = enrolled(number);
            assert!(renews(&key, number));
            tell_health(&key, number, health);
        }
        report(
            &mac(3),
            json!({"run": "r", "detail": "writing /dev/nvme0n1", "percent": 62}),
        );
        report(
            &mac(4),
            json!({"run": "r", "phase": "failed", "detail": "no disk matches transport=nvme"}),
        );
        session(&Key::generate(), 40).enrol(&domain(5)).unwrap();
        let mut browser = sandbox.browse("http://127.0.0.1:8081/");
        browser.resize(1200, 660);
        browser.until(&format!("{ROWS}.length == 7"));
        assert_eq!(names(&mut browser), json!(["w4", "w2", "w5"]));
        browser.picture("page");
        assert_eq!(
            ["w1", "w2"].map(|name| is_green(&mut browser, name)),
            [true, false]
        );
        assert_metrics(
            sandbox,
            &[
                r#"machines{state="failed"} 1"#,
                "machines_needing_attention 3",
            ],
        );
        let shown = sandbox.operate("show w2").succeeds().stdout();
        for line in [
            "Health:    not_ready\n",
            "\n           start it\n",
            "kubelet:   v1.34.3\n",
        ] {
            assert!(shown.contains(line), "{shown}");
        }

        sandbox.edit_cluster("name: w1,", "name: w1, install_disk: /dev/sdb,");
        sandbox.edit_cluster("name: w2,", "name: w2, node_labels: [a=b],");
        for (group, label, members) in [
            ("enrolled", "3 enrolled", json!(["w2", "c1", "w1"])),
            ("ready", "2 ready", json!(["c1", "w1"])),
            ("not_ready", "1 not ready", json!(["w2"])),
            ("behind", "1 behind", json!(["w2"])),
            ("needs_reinstall", "1 needs reinstall", json!(["w1"])),
        ] {
            let button = format!("#states [data-state={group}]");
            browser.sees(&button, label);
            browser.click(&button);
            assert_eq!(names(&mut browser), members);
        }
        assert_metrics(
            sandbox,
            &["machines_behind 1", "machines_needing_reinstall 1"],
        );
        browser.click("#states [data-state=not_ready]");
        browser.click("#rows a");
        browser.sees("dd", "start it");
        browser.picture("details");
    });
}

#[test]
fn the_filter_is_in_the_url_and_closing_a_machine_leaves_no_step_back() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 12, "");
        let mut browser = sandbox.browse("http://127.0.0.1:8081/");
        browser.until(&format!("{ROWS}.length == 13"));
        let position = |browser: &mut Browser| {
            browser.call("Page.getNavigationHistory", json!({}))["currentIndex"].take()
        };
        let first_position = position(&mut browser);
        browser.click("#states [data-state=expected]");
        // The first text is w1's whole name, and starts three others. The second is in w12's address.
        for (text, count, name) in [("w1", 4, "w1"), ("1.0.13", 1, "w12")] {
            browser.value("filter.focus(); filter.select()");
            browser.type_text(text);
            assert_eq!(browser.value(&format!("{ROWS}.length")), count);
            browser.press("Enter", 13);
            browser.sees("dd", &format!("{name}.example.com"));
            browser.press("Escape", 27);
            browser.until("!location.hash && !document.querySelector('dialog').open");
            assert_eq!(position(&mut browser), first_position);
        }
        browser.click("#rows a");
        browser.sees("#name", "w12");
        browser.value("history.back()");
        browser.until("!document.querySelector('dialog').open");
        assert_eq!(position(&mut browser), first_position);

        let link = browser.value("location.href");
        assert_eq!(link, "http://127.0.0.1:8081/?q=1.0.13&only=expected");
        browser.call("Page.navigate", json!({"url": "about:blank"}));
        browser.call(
            "Page.navigate",
            json!({"url": format!("{}#w3", link.as_str().unwrap())}),
        );
        browser.sees("dd", &mac(3));
        browser.press("Escape", 27);
        browser.sees("[aria-pressed=true]", "13 expected");
        browser.until(&format!(
            "location.href == {link} && filter.value == '1.0.13'"
        ));
        assert_eq!(names(&mut browser), json!(["w12"]));
        assert_eq!(json!(browser.complaints), json!([]));
    });
}

#[test]
fn a_failed_install_shows_beside_a_pending_key_until_the_next_boot_and_fits_a_phone() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        let disks: String = (0..60)
            .map(|number| format!("\n  /dev/nvme{number}n1 is too small"))
            .collect();
        for number in [1, 2] {
            boot_script(&mac(number));
            let detail = format!("no disk matches:{disks}");
            report(
                &mac(number),
                json!({"run": "r", "phase": "failed", "detail": detail}),
            );
        }
        session(&Key::generate(), 40).enrol(&domain(1)).unwrap();
        let row = sandbox.show("w1");
        assert_eq!(row["state"], "failed");
        has(&row["detail"], "no disk matches");
        has(&row["detail"], "is pending");
        let table = sandbox.operate("machines").succeeds().stdout();
        assert!(
            table.contains("no disk matches: /dev/nvme0n1 is too small; /dev/nvme1n1"),
            "{table}"
        );
        assert_eq!(table.lines().count(), 4);

        let mistakes: String = (0..40)
            .map(|number| format!("mistake{number}: 1\n"))
            .collect();
        sandbox.write("cluster.yaml", sandbox.read("cluster.yaml") + &mistakes);
        let mut browser = sandbox.browse("http://127.0.0.1:8081/");
        browser.resize(360, 740);
        browser.sees("#problems p", "40 mistakes");
        browser.picture("phone-long-causes");
        browser.sees("#rows a", "w1");
        browser.click(&format!("a[href='#{}']", mac(2)));
        browser.until("sections.innerText.includes('too small\\n/dev/nvme59n1')");

        boot_script(&mac(2));
        let row = sandbox.show("w2");
        assert_eq!(
            (&row["state"], &row["needs_attention"]),
            (&json!("expected"), &json!(false))
        );
        has(&row["detail"], "asked for its installer");

        // The key of a system that the installer found on the disk can still be approved.
        report(
            &mac(2),
            json!({"run": "s", "phase": "occupied", "detail": "it holds data"}),
        );
        session(&Key::generate(), 2).enrol(&domain(2)).unwrap();
        let row = sandbox.show("w2");
        has(&row["detail"], "its install failed: it holds data");
        has(&row["command"], "approve w2");
    });
}

#[test]
fn a_machine_that_never_enrols_or_whose_installer_is_silent_is_flagged_but_not_for_downtime() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        report(&mac(1), json!({"run": "r", "phase": "installed"}));
        report(&mac(2), json!({"run": "r", "detail": "writing"}));
        let flags_after = |statements: &str| {
            sandbox.sh(&format!("{SQLITE} '{statements}'"));
            let rows = sandbox.ask_server("machines");
            json!([1, 2].map(|index| [&rows[index]["state"], &rows[index]["needs_attention"]]))
        };
        assert_eq!(
            flags_after("UPDATE installs SET at = at - 700; UPDATE machines SET lifecycle = json_replace(lifecycle, \"$.booted_at\", unixepoch() - 800);
            DELETE FROM downtimes; INSERT INTO downtimes VALUES (unixepoch() - 700, unixepoch())"),
            json!([["installed", false], ["installing", false]])
        );
        assert_eq!(
            flags_after("DELETE FROM downtimes"),
            json!([["installed", true], ["failed", true]])
        );
        has(&sandbox.show("w1")["detail"], "has not asked to enrol");
        assert_metrics(sandbox, &[r#"machine_needs_attention{machine="w1"} 1"#]);

        boot_script(&mac(2));
        assert_eq!(sandbox.show("w2")["state"], "expected");
    });
}

/// Three real nodes follow the server. They have no API, so none is Ready.
#[test]
fn the_page_follows_a_real_rollout_to_its_failure_and_notices_a_node_that_is_off() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1", "w2"]);
        let w2 = "}, {name: w2, mac: '52:54:00:00:00:02', domain: w2.example.com}]\n";
        let machines = HOSTS.strip_suffix("}]\n").unwrap();
        sandbox.write("cluster.yaml", format!("{}{machines}{w2}", follow::CLUSTER));
        let server = sandbox.start_server("");
        let start_node = |host: &Host<'_>| {
            let root = &host.name;
            follow::install(sandbox, host, "glowplug-server", "own/glowplug", root);
            host.start(
                "follow",
                &format!("{root}/opt/bin/glowplug follow --root {root}"),
            )
        };
        let mut nodes = Vec::from_iter(hosts.iter().map(start_node));
        sandbox.edit_cluster("rack=old", "rack=new");
        let mut browser = sandbox.browse("http://127.0.0.1:8081/");
        browser.resize(1200, 620);
        browser.sees("#states button", "3 behind");

        // w1's upgrade waits for the node's lock, and then finds that it cannot write its files.
        let lock = std::fs::File::open(sandbox.path("w1")).unwrap();
        lock.lock().unwrap();
        hosts[1].sh("mount --bind -o ro w1/etc/kubernetes/config w1/etc/kubernetes/config");
        let mut rollout = sandbox.start("rollout", "glowplug-server --state state rollout");
        browser.sees("#rollout", "is at w1, with 1 of 3 done\nstarting");
        browser.sees("#rows .state", "upgrading");
        browser.picture("rollout-running");
        let machines = sandbox.operate("machines").succeeds().stderr();
        assert!(
            machines.contains("is at w1, with 1 of 3 done: starting"),
            "{machines}"
        );
        let at_w1 = r#"rollout_current_machine{machine="w1"} 1"#;
        assert_metrics(
            sandbox,
            &[
                "rollout_running 1",
                "rollout_steps 3",
                "rollout_steps_done 1",
                at_w1,
            ],
        );

        lock.unlock().unwrap();
        let status = eventually("the rollout", || rollout.child.try_wait().unwrap());
        assert_eq!(status.code(), Some(1));
        browser.sees("#rollout", "stopped at w1, with 1 of 3 done");
        browser.sees("#rollout", "Read-only file system");
        assert_eq!(names(&mut browser)[0], "w1");
        let machines = sandbox.operate("machines").succeeds();
        assert!(machines.stderr().contains("stopped at w1"));
        let table = machines.stdout();
        let first_row = table.lines().nth(1).unwrap();
        assert!(
            first_row.starts_with("w1") && first_row.contains("Read-only"),
            "{table}"
        );
        assert_metrics(sandbox, &["rollout_running 0", "rollout_stopped 1", at_w1]);

        // w2 loses power. The restart has the server store when it last heard each node, and then
        // every stored time is moved back, as if the server had run for another four minutes.
        drop(nodes.pop());
        drop(server);
        let _server = sandbox.start_server("");
        let healths = || {
            let rows = sandbox.ask_server("machines");
            [0, 1, 2].map(|index| rows[index]["health"].clone())
        };
        assert_eq!(healths(), ["not_ready"; 3]);
        sandbox.sh(&format!(
            "{SQLITE} 'UPDATE machines SET heard_at = heard_at - 240;
            UPDATE downtimes SET began_at = began_at - 240, ended_at = ended_at - 240'"
        ));
        eventually("the other nodes' polls", || {
            (healths() == ["not_ready", "not_ready", "unreachable"]).then_some(())
        });
        browser.until("summary.innerText == '3 of 3 enrolled, 1 unreachable, 2 not ready'");
        browser.sees(
            "#rows tr[data-state=unreachable]",
            "has not contacted the server",
        );
        assert_eq!(names(&mut browser), json!(["w1", "w2", "c1"]));
        assert!(!is_green(&mut browser, "w2"));
        assert_metrics(
            sandbox,
            &[r#"machine_health{machine="w2",health="unreachable"} 1"#],
        );
        browser.sees("#rollout", "stopped at w1");
        browser.picture("rollout-stopped");
        browser.resize(360, 740);
        browser.sees("#rows a", "w1");
        browser.picture("phone-rollout-stopped");
        assert_eq!(json!(browser.complaints), json!([]));
    });
}

#[test]
fn a_ready_machine_that_failed_its_step_is_not_green_until_that_is_dismissed() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "");
        let keys = [0, 1].map(enrolled);
        let mut browser = sandbox.browse("http://127.0.0.1:8081/");
        for dismissal in ["rollout --cancel", "rollout"] {
            let _rollout = sandbox.start(
                "rollout",
                "glowplug-server --state state rollout w1 --reboot",
            );
            browser.sees("#rollout", "waiting for it to start");
            let order = rollout::poll(&keys[1], 1, Value::Null);
            rollout::finish(&keys[1], 1, &order, "failed");
            tell_health(&keys[1], 1, json!({"is_ready": true}));
            browser.sees("#rows .state", "rollout failed\nready");
            assert!(!is_green(&mut browser, "w1"));
            assert_eq!(sandbox.show("w1")["needs_attention"], true);

            // With nothing to roll out, `rollout` starts no new one, and clears the old one.
            sandbox.operate(dismissal).succeeds();
            browser.until("document.querySelector('#rollout').hidden");
            assert!(is_green(&mut browser, "w1"));
            assert_metrics(
                sandbox,
                &["rollout_stopped 0", "machines_needing_attention 0"],
            );
        }
    });
}
