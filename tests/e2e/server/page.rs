//! The status page, in a real browser.

use base64::prelude::*;

use super::*;
use crate::support::browser::Browser;
use crate::support::client::SIGN;
use crate::support::sandboxed;

const ROWS: &str = "document.querySelectorAll('#rows tr')";
const MARKUP: &str = "<img src=x onerror='window.ran=1'></td><script>window.ran=1</script>";

fn names(browser: &mut Browser) -> Value {
    browser.value(&format!(
        "[...{ROWS}].slice(0, 3).map(row => row.querySelector('a').textContent)"
    ))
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
        session(&enrolled(5), 5)
            .call(SIGN, &node_request(5))
            .unwrap();
        browser.until(&format!("{ROWS}[999].textContent.includes('in 364 days') || {ROWS}[999].textContent.includes('in 365 days')"));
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
        assert!(
            sandbox
                .sh(command.as_str().unwrap())
                .contains(&unknown_key.fingerprint)
        );
        browser.until("document.title.startsWith('2 of 1000 enrolled, 1 failed')");

        "/w900"
            .chars()
            .for_each(|letter| browser.press(&letter.to_string(), 0));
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

        drop(server);
        browser.until(
            "document.querySelector('[role=alert]').textContent.includes('does not answer')",
        );
        assert_eq!(json!(browser.complaints), json!([]));
    });
}

/// With GLOWPLUG_PICTURE set, this also draws the manual's picture there.
#[test]
fn trouble_comes_first_and_a_state_can_be_chosen() {
    sandboxed(|sandbox| {
        sandbox.sh("mount -t tmpfs none /var/lib; mkdir /var/lib/glowplug-server; ln -s /var/lib/glowplug-server state");
        list(sandbox, 6, "");
        let _server = sandbox.start_server("--state /var/lib/glowplug-server");
        for number in [0, 1] {
            session(&enrolled(number), number)
                .call(SIGN, &node_request(number))
                .unwrap();
        }
        report(&mac(2), json!({"run": "r", "phase": "installed"}));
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
        browser.resize(1200, 620);
        browser.until(&format!("{ROWS}.length == 7"));
        assert_eq!(names(&mut browser), json!(["w4", "w5", "w3"]));
        if let Some(path) = std::env::var_os("GLOWPLUG_PICTURE") {
            let picture = browser.call("Page.captureScreenshot", json!({}));
            std::fs::write(
                path,
                BASE64_STANDARD
                    .decode(picture["data"].as_str().unwrap())
                    .unwrap(),
            )
            .unwrap();
        }
        browser.value("document.querySelector('#states [data-state=enrolled]').click()");
        assert_eq!(names(&mut browser), json!(["c1", "w1"]));
        let metrics = sandbox.sh("curl -fs 127.0.0.1:8081/metrics");
        for line in [
            "machines{state=\"failed\"} 1",
            "machines_needing_attention 2",
            "certificate_expiry_timestamp_seconds{machine=\"w1\"}",
        ] {
            assert!(metrics.contains(line), "{metrics}");
        }
    });
}
