//! `power`, against mock BMCs.

use std::time::Duration;

use super::*;
use crate::support::http::Response;
use crate::support::redfish::{self, Bmc, LOGIN, VENDORS, Vendor};
use crate::support::{await_port, eventually, sandboxed};

/// Gives the listed machine a BMC, with these further fields.
pub(super) fn add_bmc(sandbox: &Sandbox, number: u16, url: &str, more: &str) {
    let name = format!("name: {},", name(number));
    let with_bmc = format!("{name} bmc: {{address: '{url}', secret: bmc{more}}},");
    sandbox.write(
        "cluster.yaml",
        sandbox.read("cluster.yaml").replace(&name, &with_bmc),
    );
}

pub(super) fn store_login(sandbox: &Sandbox) {
    sandbox
        .operate(&format!("secret set bmc <<< {LOGIN}"))
        .succeeds();
}

/// Starts the server with a worker of each vendor.
fn start_vendors(sandbox: &Sandbox, more: &str) -> (Daemon, Vec<Bmc>) {
    list(sandbox, 5, "");
    sandbox.sh("sed -i /^admission/d cluster.yaml");
    let bmcs = Vec::from_iter(
        VENDORS
            .iter()
            .zip(1..)
            .map(|(&vendor, number)| Bmc::start(vendor, &mac(number))),
    );
    for (bmc, number) in bmcs.iter().zip(1..) {
        add_bmc(sandbox, number, &bmc.server.url, more);
    }
    sandbox.make_boot_folder("pxe", "x86_64");
    let server = sandbox.start_server("--pxe pxe");
    store_login(sandbox);
    assert!(bmcs.iter().all(|bmc| bmc.server.requests().is_empty()));
    (server, bmcs)
}

fn all_are(power: &str) -> String {
    (1..=5)
        .map(|number| format!("w{number} {power}\n"))
        .collect()
}

#[test]
fn each_vendor_boots_a_new_machine_from_the_network_once() {
    sandboxed(|sandbox| {
        let (_server, bmcs) = start_vendors(sandbox, "");
        let power = |action: &str| {
            sandbox
                .operate(&format!("power --all {action}"))
                .succeeds()
                .stdout()
        };
        assert_eq!(
            [power("status"), power("on"), power("on")],
            ["off", "on", "on"].map(all_are)
        );
        for number in 1..=5 {
            boot_script(&mac(number));
            assert_eq!(
                report(&mac(number), json!({ "run": "a", "phase": "installed" })),
                204
            );
        }
        assert_eq!(
            [power("cycle"), power("off"), power("off")],
            ["on", "off", "off"].map(all_are)
        );
        for (bmc, vendor) in bmcs.iter().zip(VENDORS) {
            let off = if vendor == Vendor::Supermicro {
                "ForceOff"
            } else {
                "GracefulShutdown"
            };
            assert_eq!(bmc.state().boots, ["pxe", "disk"], "{vendor:?}");
            assert_eq!(bmc.state().resets, ["On", off, "On", off], "{vendor:?}");
            assert!(
                !bmc.server
                    .requests()
                    .iter()
                    .any(|request| request.path.contains("Session"))
            );
        }
        bmcs[0].state().is_on = true;
        assert_eq!(sandbox.show("w1")["bmc"]["power"], "on");
        sandbox.operate("power c1 on").refused_for("no bmc");
        sandbox
            .operate("power w1")
            .refused_for("on, off, cycle or status");
        sandbox
            .operate("secret delete bmc")
            .refused_for("still names bmc");
    });
}

#[test]
fn each_vendor_boots_an_iso_whose_token_admits_one_key() {
    sandboxed(|sandbox| {
        let (_server, bmcs) = start_vendors(sandbox, ", boot: media");
        sandbox.operate("power --all on").succeeds();
        let urls = Vec::from_iter(
            bmcs.iter()
                .map(|bmc| bmc.state().boots[0].replace("192.0.2.1", "127.0.0.1")),
        );
        let token_in = |url: &str| {
            sandbox.sh(&format!(
                "curl -fsSm 60 -o own.iso {url}; start=$(grep -abo 'glowplug-server has put no' state/assets/glowplug/glowplug.iso | cut -d: -f1)
                (($(cmp -l own.iso state/assets/glowplug/glowplug.iso | wc -l) <= 64))
                curl -fsSm 60 -r $start-$((start + 63)) {url} | tee token; grep -qaFf token own.iso"
            ))
        };
        let tokens = Vec::from_iter(urls.iter().map(|url| token_in(url)));
        let enrol_with = |number: u16, token: &str| {
            let body = json!({ "node_name": domain(number), "token": token });
            session(&Key::generate(), number)
                .call("/v1/enrol", &body)
                .unwrap()
                .1["state"]
                .clone()
        };
        assert_eq!(enrol_with(1, &tokens[1]), "pending");
        std::thread::sleep(Duration::from_secs(1));
        for (number, bmc) in (1..).zip(&bmcs) {
            assert_eq!(
                report(&mac(number), json!({ "run": "a", "phase": "installing" })),
                204
            );
            eventually("the eject", || bmc.state().image.is_none().then_some(()));
        }
        eventually("the URL's end", || {
            (!sandbox
                .run(&format!("curl -fsm 60 -I {}", urls[0]))
                .output
                .status
                .success())
            .then_some(())
        });
        assert_eq!(enrol_with(1, &tokens[0]), "enrolled");
        sandbox.operate("reinstall w1 --yes").succeeds();
        boot_script(&mac(1));
        assert_eq!(enrol_with(1, &tokens[0]), "pending");

        assert_eq!(enrol_with(3, &tokens[2]), "enrolled");
        sandbox.operate("reinstall w3 --yes").succeeds();
        sandbox.operate("power w3 cycle").succeeds();
        assert!(bmcs[2].state().image.is_some());
        sandbox.operate("reinstall w3 --cancel").succeeds();
        eventually("the eject", || {
            bmcs[2].state().image.is_none().then_some(())
        });

        let shown = sandbox.sh("for command in events 'show w2 --json' 'machines --json'; do glowplug-server --state state $command; done; cat *.log");
        let id = urls[1].split('/').nth(4).unwrap();
        assert!(
            ![id, &tokens[1], "hush"]
                .iter()
                .any(|secret| shown.contains(secret)),
            "{shown}"
        );
    });
}

#[test]
fn a_bmc_that_may_be_another_machines_changes_nothing() {
    sandboxed(|sandbox| {
        let bmcs = [9, 2, 3, 4].map(|number| Bmc::start(Vendor::Lenovo, &mac(number)));
        let [mistyped, unknown, impostor, replaced] = &bmcs;
        list(sandbox, 5, "");
        add_bmc(sandbox, 1, &mistyped.server.url, "");
        add_bmc(sandbox, 2, &unknown.server.url, "");
        add_bmc(
            sandbox,
            3,
            &impostor.server.url,
            &format!(", sha256: '{}'", mistyped.sha256),
        );
        add_bmc(sandbox, 4, &replaced.server.url, "");
        add_bmc(sandbox, 5, &unknown.server.url, "");
        bmcs.iter().for_each(|bmc| bmc.state().is_on = true);
        unknown.state().macs.clear();
        let _server = sandbox.start_server("");
        sandbox
            .operate("power w1 off")
            .refused_for("secret set bmc");
        store_login(sandbox);

        sandbox
            .operate("power w1 off --yes")
            .refused_for("not this machine's");
        sandbox
            .operate("reinstall w1 --now --yes")
            .refused_for("not this machine's");
        has(
            &sandbox.ask_server("machines")[1]["detail"],
            "not this machine's",
        );
        mistyped.state().macs = vec![mac(1), mac(3)];
        sandbox.operate("power w1 off").refused_for("but w3's");
        let borrowed = format!("name: w1, bmc: {{mac: '{}', ", mac(3));
        sandbox.write(
            "other.yaml",
            sandbox
                .read("cluster.yaml")
                .replace("name: w1, bmc: {", &borrowed),
        );
        sandbox
            .operate("check other.yaml")
            .refused_for("is repeated");

        sandbox
            .operate("power w2 off < /dev/null")
            .refused_for("reports no MAC address");
        sandbox.operate("power w3 off").fails(1, &impostor.sha256);
        sandbox.operate("power w4 status").succeeds();
        let login_count = replaced.login_count();
        sandbox.sh(
            "sqlite3 -cmd '.timeout 9000' state/state.db \"UPDATE bmc_hosts SET sha256 = 'old'\"",
        );
        sandbox
            .operate("power w4 off")
            .fails(1, "not the pinned one");
        assert_eq!(
            [impostor.login_count(), replaced.login_count()],
            [0, login_count]
        );
        assert!(bmcs.iter().all(|bmc| bmc.state().resets.is_empty()));

        let pin = format!("name: w2, bmc: {{sha256: '{}', ", unknown.sha256);
        sandbox.edit_cluster("name: w2, bmc: {", &pin);
        sandbox.operate("power w2 off <<< y").succeeds();
        sandbox.operate("power w2 on < /dev/null").succeeds();
        sandbox
            .operate("power w5 off --yes")
            .refused_for("confirmed as w2");
        assert!(unknown.state().is_on);
    });
}

#[test]
fn a_wrong_password_is_sent_once_and_a_bad_bmc_affects_only_its_machine() {
    sandboxed(|sandbox| {
        let good = Bmc::start(Vendor::Hpe, &mac(1));
        let root = |request: &crate::support::http::Request| {
            let root = json!({ "Systems": { "@odata.id": "/Systems" } });
            (request.path == "/redfish/v1/").then(|| Response::new(200, root.to_string()))
        };
        let shouting = json!({ "error": { "message": "\u{1b}[2J<b>no\nw1 on" } }).to_string();
        let elsewhere =
            json!({ "Members": [{ "@odata.id": "https://127.0.0.1:1/a" }] }).to_string();
        let bad = [
            redfish::serve(|_| Response::new(200, "<html>Log in</html>")),
            redfish::serve(|_| Response::new(200, vec![b' '; 64 << 20])),
            redfish::serve(|_| Response {
                linger: Duration::from_secs(100),
                ..Response::default()
            }),
            redfish::serve(move |request| root(request).unwrap_or(Response::new(400, &*shouting))),
            redfish::serve(move |request| root(request).unwrap_or(Response::new(200, &*elsewhere))),
        ];
        list(sandbox, 8, "");
        let urls = bad.iter().map(|(server, _)| &*server.url);
        for (url, number) in [&*good.server.url]
            .into_iter()
            .chain(urls)
            .chain(["127.0.0.1:1", &good.server.url])
            .zip(1..)
        {
            add_bmc(sandbox, number, url, "");
        }
        let _server = sandbox.start_server("");
        sandbox.operate("secret set bmc <<< root:wrong").succeeds();
        sandbox.operate("power w1 w8 on").fails(1, "2 of 2");
        sandbox
            .operate("power w1 status")
            .refused_for("secret set bmc");
        has(
            &sandbox.show("w1")["bmc"]["problem"],
            "has refused the login",
        );
        assert_eq!(good.login_count(), 1);

        store_login(sandbox);
        let ran = sandbox
            .operate("power w1 w2 w3 w4 w5 w6 w7 on --timeout 15")
            .fails(1, "6 of 7");
        assert_eq!(ran.stdout(), "w1 on\n");
        let errors = ran.stderr();
        for (name, cause) in [
            ("w2", "not JSON"),
            ("w3", "limit"),
            ("w4", "timed out"),
            ("w5", "HTTP 400"),
            ("w6", "another server"),
            ("w7", "does not answer"),
        ] {
            let line = errors
                .lines()
                .find(|line| line.contains(&format!("{name}: its BMC")));
            assert!(
                line.is_some_and(|line| line.contains(cause)),
                "{name}: {errors}"
            );
        }
        assert!(
            !errors.contains('\u{1b}') && !errors.contains("\nw1 on"),
            "{errors}"
        );
        assert!(
            bad[0]
                .0
                .requests()
                .iter()
                .all(|request| request.header("authorization").is_none())
        );
    });
}

#[test]
fn a_bmc_may_have_a_certificate_of_version_1() {
    sandboxed(|sandbox| {
        sandbox.sh(
            "openssl req -newkey rsa:2048 -nodes -subj /CN=bmc -keyout bmc.key -out bmc.csr
            openssl x509 -req -in bmc.csr -signkey bmc.key -out bmc.pem
            openssl x509 -in bmc.pem -text | grep 'Version: 1'",
        );
        list(sandbox, 2, "");
        let _bmcs = [(1, "tls1_2"), (2, "tls1_3")].map(|(number, version)| {
            let port = 4430 + number;
            add_bmc(sandbox, number, &format!("127.0.0.1:{port}"), "");
            let command = format!("openssl s_server -www -{version} -cert bmc.pem -key bmc.key -accept 127.0.0.1:{port}");
            (sandbox.start(version, &command), await_port(port))
        });
        let _server = sandbox.start_server("");
        store_login(sandbox);
        // The page that it answers with shows that the handshake has succeeded.
        for name in ["w1", "w2"] {
            sandbox
                .operate(&format!("power {name} status"))
                .fails(1, "is not JSON");
        }
    });
}

#[test]
fn switching_off_never_costs_etcd_its_quorum() {
    sandboxed(|sandbox| {
        let bmcs = CONTROLLERS.map(|number| Bmc::start(Vendor::Lenovo, &mac(number)));
        let _server = start_three_controllers(sandbox, 0, "");
        for (bmc, number) in bmcs.iter().zip(CONTROLLERS) {
            add_bmc(sandbox, number, &bmc.server.url, "");
            bmc.state().is_on = true;
        }
        store_login(sandbox);
        let keys = CONTROLLERS.map(enrolled);
        let tell_held = |index: usize| {
            tell(
                &keys[index],
                CONTROLLERS[index],
                json!({ "holds_etcd": true }),
            )
        };
        (0..3).for_each(|index| drop(tell_held(index)));
        sandbox.operate("power c1 c2 cycle").refused_for("quorum");
        sandbox.operate("power c1 cycle").succeeds();
        for command in ["power c2 off", "reinstall c2 --yes", "remove c2 --yes"] {
            sandbox.operate(command).refused_for("c1 was switched off");
        }
        assert!(bmcs[1].state().resets.is_empty());
        eventually("c1 to count again", || {
            super::tell_health(&keys[0], 0, json!({ "is_ready": true }));
            sandbox
                .operate("power c2 off")
                .output
                .status
                .success()
                .then_some(())
        });
        sandbox.operate("power c2 cycle").succeeds();
        sandbox
            .operate("power --all off --allow-quorum-loss")
            .succeeds();
    });
}

#[test]
fn init_asks_a_bmc_for_a_missing_mac_address() {
    sandboxed(|sandbox| {
        let bmc = Bmc::start(Vendor::Ami, &mac(1));
        sandbox.write(
            "rack.csv",
            format!("name,mac,bmc\nc1,,{}\nw1,,127.0.0.1:1\n", bmc.server.url),
        );
        sandbox
            .operate("init --from rack.csv")
            .refused_for("--bmc-login");
        let ran = sandbox
            .operate(&format!("init --from rack.csv --bmc-login - <<< {LOGIN}"))
            .succeeds();
        let file = ran.stdout();
        let found = format!(
            "mac: \"{}\" # Its BMC also reports \"02:00:00:00:00:99\"\n",
            mac(1)
        );
        assert!(
            file.contains(&found) && file.contains(&bmc.sha256) && !file.contains("hush"),
            "{file}"
        );
        assert!(
            file.contains("mac: # Its BMC could not") && ran.stderr().contains("line 3: w1"),
            "{file}"
        );
    });
}

#[test]
fn an_unknown_machines_entry_can_be_pasted() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "");
        boot_script(&mac(7));
        report(
            &mac(7),
            json!({ "run": "a", "hardware": { "system": "Acme\n- {name: evil}\u{2028}- x" } }),
        );
        let entry = sandbox
            .operate("machines --unknown --yaml")
            .succeeds()
            .stdout();
        assert_eq!(entry.lines().count(), 1, "{entry}");
        sandbox.edit_cluster("workers:\n- ", &format!("workers:\n{entry}  - "));
        assert_eq!(sandbox.show("node-525400010007")["state"], "expected");
        assert_eq!(sandbox.ask_server("machines --unknown"), json!([]));
    });
}
