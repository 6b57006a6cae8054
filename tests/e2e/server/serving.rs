//! Matchbox's routes, the asset cache, and edits of the cluster file.

use std::io::{Read, Write};

use super::*;
use crate::support::http::{Response, Server};
use crate::support::release::IMAGE_NAME;
use crate::support::{eventually, sandboxed};

#[test]
fn a_mistake_is_named_by_line_and_the_last_good_file_stays_in_force() {
    sandboxed(|sandbox| {
        list(sandbox, 1, "certificate_lifetime: soon");
        sandbox.sh("sed -i s/admission:.*/admission:\\ adress/ cluster.yaml");
        let ran = sandbox
            .operate("run cluster.yaml")
            .refused_for("line 6: admission");
        assert!(
            ran.stderr().contains("line 7: certificate_lifetime")
                && !sandbox.path("state").exists()
        );
        sandbox.operate("machines").refused_for("holds no state");

        let _server = start(sandbox, 1, "");
        assert_eq!(
            sandbox.sh("stat -c %a state state/state.db | xargs"),
            "700 600"
        );
        sandbox
            .operate("run cluster.yaml")
            .refused_for("change --listen");
        let good = sandbox.read("cluster.yaml");
        for (bad, cause) in [
            (good.replace(&mac(1), "nonsense"), "line 11: workers[0].mac"),
            (
                good.replace("mercury", "venus"),
                "the state folder is mercury's",
            ),
            (
                good.clone() + "kernel_args: [glowplug.install-id=2]",
                "use glowplug-server reinstall",
            ),
            (
                good.clone() + "kernel_args: [glowplug.if-installed=replace]",
                "use glowplug-server reinstall",
            ),
            (
                good.replace(
                    "node_ip:",
                    &format!("tpm_ek_sha256: {}, node_ip:", "a".repeat(64)),
                ),
                "a TPM of its own",
            ),
            (String::new(), "cluster_name"),
        ] {
            sandbox.write("cluster.yaml", bad);
            eventually(cause, || {
                sandbox
                    .operate("machines")
                    .stderr()
                    .contains(cause)
                    .then_some(())
            });
            assert!(boot_script(&mac(1)).contains("glowplug-vmlinuz"));
            assert!(
                sandbox
                    .sh("curl -s 127.0.0.1:8081/metrics")
                    .contains("cluster_file_ok 0")
            );
        }
        sandbox.edit_cluster(
            "",
            &format!(
                "\u{feff}{}",
                good.replace("name: w1", "name: new").replace('\n', "\r\n")
            ),
        );
        assert_eq!(sandbox.operate("machines").stderr(), "");
        assert_eq!(sandbox.ask_server("machines")[1]["name"], "new");
    });
}

#[test]
fn matchboxs_routes_answer_any_spelling_of_a_mac_and_hold_no_secret() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "");
        has(&plain("/boot.ipxe", &Value::Null).1, "chain ipxe?");
        let script = boot_script(&mac(1));
        for spelling in [
            "52-54-00-01-00-01",
            "52%3A54%3A00%3A01%3A00%3A01",
            "5254.0001.0001",
        ] {
            assert_eq!(boot_script(spelling), script);
        }
        assert!(
            script.contains(" glowplug.if-installed=keep") && !script.contains("install-id"),
            "{script}"
        );
        for query in ["", "&os=installed"] {
            let (_, config) = plain(&format!("/ignition?mac={}{query}", mac(0)), &Value::Null);
            sandbox.write("config.ign", config.to_string());
            sandbox.sh("ignition-validate config.ign");
            let config = crate::support::configs::meaning(&config).to_string();
            assert_eq!(config.contains("ca_sha256"), !query.is_empty());
            assert!(!config.contains("PRIVATE"));
        }
        for (path, status) in [
            ("/ipxe?mac=zz", 400),
            ("/ignition?mac=02:00:00:00:00:01", 404),
            ("/v1/secrets/signing-key.pem", 404),
            ("/metrics", 404),
        ] {
            assert_eq!(plain(path, &Value::Null).0, status, "{path}");
        }

        assert!(boot_script("02:00:00:00:00:01").contains("sanboot"));
        eventually("its row", || {
            (sandbox.ask_server("machines")[2]["state"] == "unknown").then_some(())
        });
        sandbox.edit_cluster("controllers:", "unknown_machines: inventory\ncontrollers:");
        let script = boot_script("02:00:00:00:00:01");
        assert!(
            script.contains("glowplug.inventory") && !script.contains("config.url"),
            "{script}"
        );
    });
}

#[test]
fn an_operator_is_told_of_missing_boot_files_and_of_a_server_that_is_down() {
    sandboxed(|sandbox| {
        let warnings = || sandbox.operate("machines").succeeds().stderr();
        let server = start(sandbox, 1, "");
        assert_eq!(
            plain("/assets/glowplug/glowplug-vmlinuz", &Value::Null).0,
            404
        );
        eventually("the warning", || {
            warnings().contains("lacks glowplug-vmlinuz").then_some(())
        });
        drop(server);
        assert!(warnings().contains("no server runs on"));
        let waited = sandbox.operate("wait --timeout 0").exits(1);
        assert!(waited.stderr().contains("no server runs on"));
        let _server = sandbox.start_server("");
        assert_eq!(warnings(), "");
    });
}

#[test]
fn a_crawling_download_holds_up_no_other_and_ends_when_it_is_no_longer_wanted() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let listener = std::net::TcpListener::bind("127.0.0.1:7001").unwrap();
        let crawl = std::thread::spawn(move || {
            let (mut client, _) = listener.accept().unwrap();
            let _ = client.read(&mut [0; 4096]).unwrap();
            let mut next = &b"HTTP/1.1 200 OK\r\nContent-Length: 100000000\r\n\r\n"[..];
            while client.write_all(next).is_ok() {
                next = b"x";
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        });
        let mirror = Server::mirror(&sandbox.path("mirror"), |_| None);
        sandbox.write("mirror/program", "x");
        let hash = sandbox.sh("sha256sum < mirror/program | cut -c-64");
        let [slow, fast] = ["http://127.0.0.1:7001", &mirror.url]
            .map(|host| format!("{{url: '{host}/program', hash: {hash}}}"));
        let downloads = format!("downloads: {{kubelet: {slow}, cni: {fast}, etcd: {fast}}}");
        list(sandbox, 1, &format!("cached_install: true\n{downloads}"));
        let _server = sandbox.start_server(&format!("-b {} -k key.asc", mirror.url));
        let await_parts = |count: usize| {
            eventually("the cache", || {
                (sandbox
                    .read("server.log")
                    .matches("is in the cache")
                    .count()
                    >= count)
                    .then_some(())
            })
        };
        let is_whole = || {
            sandbox
                .sh("curl -s 127.0.0.1:8081/metrics")
                .contains("assets_ok 1")
        };
        await_parts(3);
        assert!(!is_whole() && !crawl.is_finished());

        sandbox.edit_cluster(&slow, &fast);
        eventually("the mended download", || {
            (is_whole() && crawl.is_finished()).then_some(())
        });
    });
}

#[test]
fn a_listed_machine_gets_a_first_install_that_no_argument_or_login_undermines() {
    sandboxed(|sandbox| {
        let login = r#"{variant: flatcar, version: 1.0.0, storage: {files: [{path: /root/.docker/config.json,
            contents: {inline: '{"auths": {"r": {"auth": "dXNlcjpodW50ZXIy"}}}'}}]}}"#;
        for (more, cause) in [
            (
                "kernel_args: [glowplug.first_install=no]",
                "use glowplug-server reinstall",
            ),
            (
                "kernel_args: [glowplug.replace-damaged]",
                "use glowplug-server reinstall",
            ),
            ("kernel_args: ['note=\"open']", "a quote is not closed"),
            (
                &format!("snippets: [{login}]"),
                "a password or token in the file /root/.docker/config.json",
            ),
        ] {
            list(sandbox, 1, more);
            sandbox
                .run("timeout 60 glowplug-server run cluster.yaml --state state")
                .refused_for(cause);
        }
        let _server = start(sandbox, 1, "");
        let script = boot_script(&mac(1));
        assert!(script.contains(" glowplug.first-install"), "{script}");
        assert!(script.contains(" glowplug.add-boot-entry"), "{script}");
        sandbox.operate("reinstall w1 --yes").succeeds();
        let script = boot_script(&mac(1));
        assert!(
            script.contains(" glowplug.replace-damaged") && !script.contains("first-install"),
            "{script}"
        );
    });
}

#[test]
fn the_cache_fills_once_its_mirror_is_up_and_serves_ranges() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.write("mirror/program", "x");
        let hash = sandbox.sh("sha256sum < mirror/program | cut -c-64");
        let download = format!("{{url: 'http://127.0.0.1:7000/program', hash: {hash}}}");
        list(
            sandbox,
            1,
            &format!(
                "cached_install: true\ndownloads: {{kubelet: {download}, cni: {download}, etcd: {download}}}"
            ),
        );
        let _server = sandbox.start_server("-b http://127.0.0.1:7000 -k key.asc");
        let image = format!("/assets/flatcar/9999.0.0/{IMAGE_NAME}");
        assert_eq!(plain(&image, &Value::Null).0, 503);
        enrolled(1);

        let folder = sandbox.path("mirror");
        let _mirror = Server::start_on(7000, move |request| Response::file(&folder, request));
        eventually("the cache", || {
            sandbox
                .sh("curl -s 127.0.0.1:8081/metrics")
                .contains("assets_ok 1")
                .then_some(())
        });
        sandbox.sh(&format!(
            "url=127.0.0.1:8080{image}; curl -fs $url $url | cmp - <(cat packed packed)
            curl -fs -r 5-3000004 $url | cmp - <(head -c 3000005 packed | tail -c +6); curl -fs -r -7 $url | cmp - <(tail -c 7 packed)
            curl -fs -r 5- -H 'If-Range: \"other\"' $url | cmp - packed
            curl -fsI $url --next -fs -o copy $url | grep -q \"Content-Length: $(stat -Lc %s packed)\"; cmp copy packed"
        ));
        assert_eq!(
            sandbox.sh(&format!(
                "curl -s -r 99999999999- -w %{{http_code}} 127.0.0.1:8080{image}"
            )),
            "416"
        );
        for path in [
            "../state.db",
            "%2e%2e/state.db",
            "flatcar/..%2f..%2fstate.db",
            "/etc/passwd",
            "flatcar",
            "a%00",
        ] {
            assert_eq!(
                plain(&format!("/assets/{path}"), &Value::Null).0,
                404,
                "{path}"
            );
        }
    });
}

#[test]
fn a_file_that_shrinks_during_a_download_ends_only_that_download() {
    sandboxed(|sandbox| {
        const SIZE: u64 = 1 << 30;
        let _server = start(sandbox, 1, "");
        sandbox.sh(&format!("truncate -s {SIZE} state/assets/large"));
        let mut client = std::net::TcpStream::connect("127.0.0.1:8080").unwrap();
        let timeout = std::time::Duration::from_secs(60);
        client.set_read_timeout(Some(timeout)).unwrap();
        let request = b"GET /assets/large HTTP/1.1\r\nHost: server\r\n\r\n";
        client.write_all(request).unwrap();
        client.read_exact(&mut [0; 4096]).unwrap();
        sandbox.sh("truncate -s 0 state/assets/large");
        assert!(std::io::copy(&mut client, &mut std::io::sink()).unwrap() < SIZE / 2);
        assert_eq!(sandbox.sh("curl -fs 127.0.0.1:8081/healthz"), "ok");
    });
}
