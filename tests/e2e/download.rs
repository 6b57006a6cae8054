//! HTTP: what is retried, what is resumed, and what is neither.

use std::time::Duration;

use crate::support::http::{Request, Response, Server};
use crate::support::release::{IMAGE_NAME, packed};
use crate::support::{Ran, Sandbox, await_port, sandboxed};

fn download(sandbox: &Sandbox, base: &str, flags: &str) -> Ran {
    sandbox
        .run(&format!("rm -f {IMAGE_NAME}; glowplug install -D -k key.asc -b {base} {flags}; cmp packed {IMAGE_NAME}"))
}

/// A mirror whose answers for the image are the test's.
fn faulty(
    sandbox: &Sandbox,
    answer: impl Fn(&Request, Vec<u8>) -> Response + Send + Sync + 'static,
) -> Server {
    Server::mirror(&sandbox.path("mirror"), move |request| {
        request.is_for_image().then(|| answer(request, packed()))
    })
}

#[test]
fn an_install_outlasts_transient_failures_and_resumes_where_it_was() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let server = faulty(sandbox, |request, body| {
            let whole = Response::ranged(request, &body, "\"v1\"");
            match request.repeat {
                0 => Response::new(503, ""),
                1 => whole.cut_at(1000),
                2 => Response::new(429, "").header("Retry-After: 1"),
                3 => whole.cut_at(5_000_000),
                4 => Response::new(0, ""),
                5 => Response::new(408, ""),
                6 => Response {
                    linger: Duration::from_secs(60),
                    ..whole.cut_at(7)
                },
                _ => whole,
            }
        });
        sandbox.blank_file("disk");
        sandbox.sh(&format!(
            "glowplug install -d disk -k key.asc -b {} --timeout 9",
            server.url
        ));
        sandbox.assert_installed("disk", &["OEM"]);
        let last = server.image_requests().pop().unwrap();
        assert_eq!(
            (last.repeat, last.header("range"), last.header("if-range")),
            (7, Some("bytes=5001007-"), Some("\"v1\""))
        );
    });
}

#[test]
fn a_server_that_ignores_range_is_read_again_up_to_the_break() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let server = faulty(sandbox, |request, body| {
            let cut = *[3_000_000, 1_000_000, 6_000_000]
                .get(request.repeat)
                .unwrap_or(&usize::MAX);
            Response::new(200, body)
                .header("Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT")
                .cut_at(cut)
        });
        download(sandbox, &server.url, "").succeeds();
        assert_eq!(
            server.image_requests()[3].header("if-range"),
            Some("Thu, 01 Jan 2026 00:00:00 GMT")
        );
    });
}

#[test]
fn a_file_that_changed_meanwhile_is_an_error() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let retagged = faulty(sandbox, |request, body| {
            Response::ranged(request, &body, &format!("\"{}\"", request.repeat)).cut_at(5000)
        });
        let untagged = faulty(sandbox, |request, mut body| {
            body[100] = request.repeat as u8;
            Response::new(200, body).cut_at(5000)
        });
        for server in [retagged, untagged] {
            download(sandbox, &server.url, "").refused_for("changed on the server");
            assert_eq!(server.image_requests().len(), 2);
        }
    });
}

#[test]
fn other_failures_are_not_retried() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        for status in [400, 401, 403, 404] {
            let server = faulty(sandbox, move |_, _| Response::new(status, ""));
            download(sandbox, &server.url, "").refused_for(&format!("HTTP {status}"));
            assert_eq!(server.image_requests().len(), 1);
        }
        let circle = faulty(sandbox, |request, _| {
            Response::new(302, "").header(format!("Location: {}", request.path))
        });
        download(sandbox, &circle.url, "").refused_for("more than 10 redirects");
    });
}

#[test]
fn a_mirror_that_is_down_is_waited_for_until_the_deadline() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let base = "'http://user:hunter2@127.0.0.1:8080'";
        let ran = download(sandbox, base, "-v --timeout 1").refused_for("gave up after 1 s");
        assert!(ran.stderr().contains("refused") && !ran.stderr().contains("hunter2"));

        let mut client = sandbox.start(
            "client",
            &format!("glowplug install -D -k key.asc -b {base}"),
        );
        crate::support::eventually("a retry", || {
            sandbox
                .read("client.log")
                .contains("trying again")
                .then_some(())
        });
        let folder = sandbox.path("mirror");
        let server = Server::start_on(8080, move |request| Response::file(&folder, request));
        assert!(client.child.wait().unwrap().success());
        assert_eq!(
            server.image_requests()[0].header("authorization"),
            Some("Basic dXNlcjpodW50ZXIy")
        );
    });
}

#[test]
fn redirects_and_proxies_are_followed() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        let mirror = Server::mirror(&sandbox.path("mirror"), |_| None);
        let url = mirror.url.clone();
        let redirector = Server::start(move |request| {
            Response::new(301, "").header(format!("Location: {url}{}", request.path))
        });
        download(sandbox, &redirector.url, "").succeeds();

        download(
            sandbox,
            "http://mirror.invalid",
            &format!("--proxy {}", mirror.url),
        )
        .succeeds();
        sandbox.sh(&format!(
            "http_proxy={} glowplug install -D -k key.asc -b http://other.invalid",
            mirror.url
        ));
        assert_eq!(
            mirror.image_requests()[2].path,
            format!("http://other.invalid/9999.0.0/{IMAGE_NAME}")
        );
        sandbox.sh(&format!(
            "http_proxy=http://127.0.0.1:1 no_proxy=127.0.0.1 glowplug install -D -k key.asc -b {}",
            mirror.url
        ));
    });
}

#[test]
fn https_needs_a_known_ca_and_the_right_name() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.make_ca("ca");
        sandbox.sh(r#"echo '{"CN":"mirror"}' | cfssl gencert -ca ca.pem -ca-key ca-key.pem -hostname 127.0.0.1 - | cfssljson -bare tls"#);
        let folder = sandbox.folder.display();
        sandbox.write(
            "nginx.conf",
            format!(
                "daemon off; master_process off; pid /run/nginx.pid; events {{}} http {{ access_log off; server {{ listen 8443 ssl; root {folder}/mirror; \
                 ssl_certificate {folder}/tls.pem; ssl_certificate_key {folder}/tls-key.pem; location /plain {{ return 302 http://127.0.0.1:1/; }} }} }}"
            ),
        );
        let _nginx = sandbox.start("nginx", "nginx -e stderr -c $PWD/nginx.conf");
        await_port(8443);
        let base = "https://127.0.0.1:8443";
        assert!(
            !download(sandbox, base, "")
                .refused_for("--ca-file")
                .stderr()
                .contains("trying again")
        );
        download(sandbox, base, "--ca-file ca.pem").succeeds();
        sandbox.sh(&format!(
            "SSL_CERT_FILE=ca.pem glowplug install -D -k key.asc -b {base}"
        ));
        download(sandbox, "https://127.0.0.2:8443", "--ca-file ca.pem")
            .refused_for("not valid for name");
        download(sandbox, &format!("{base}/plain"), "--ca-file ca.pem")
            .refused_for("HTTPS to plain HTTP");
        download(sandbox, base, "--ca-file key.asc").refused_for("key.asc");
    });
}

#[test]
fn a_response_with_no_length_that_ends_early_is_resumed() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.add_pxe_files();
        for has_ranges in [true, false] {
            for command in ["install -D", "install -d disk", "mirror -o assets"] {
                let folder = sandbox.path("mirror");
                let server = Server::start(move |request| {
                    let mut request = request.clone();
                    request
                        .headers
                        .retain(|name, _| has_ranges || name != "range");
                    let mut response = Response {
                        without_length: true,
                        ..Response::file(&folder, &request)
                    };
                    let cuts: &[usize] = if request.is_for_image() {
                        &[3_000_000, 1_000_000]
                    } else {
                        &[3]
                    };
                    response.cut_at = cuts.get(request.repeat).copied();
                    response
                });
                sandbox.blank_file("disk");
                sandbox.sh(&format!(
                    "rm -rf assets {IMAGE_NAME}; glowplug {command} -k key.asc -b {}",
                    server.url
                ));
                assert_eq!(
                    server.image_requests()[1].header("range"),
                    Some("bytes=3000000-")
                );
            }
            sandbox.sh(&format!("cmp packed assets/flatcar/current/{IMAGE_NAME}"));
        }
        let once = faulty(sandbox, |request, body| Response {
            without_length: true,
            ..Response::new(if request.repeat == 0 { 200 } else { 410 }, body)
        });
        download(sandbox, &once.url, "").succeeds();
    });
}

#[test]
fn logins_and_headers_follow_no_redirect_to_another_server() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.blank_file("disk");
        let other = Server::start(|_| Response::new(200, crate::support::CONFIG));
        let url = other.url.clone();
        let first = Server::start(move |request| {
            Response::new(302, "").header(format!(
                "Location: {}/next",
                if request.path == "/next" { &url } else { "" }
            ))
        });
        let source = first.url.replace("//", "//me:s3cret@");
        let merged = serde_json::json!({"source": source, "httpHeaders": [{"name": "X-Token", "value": "s3cret"}]});
        sandbox.write(
            "snippet.ign",
            serde_json::json!({"ignition": {"version": "3.3.0", "config": {"merge": [merged]}}})
                .to_string(),
        );
        sandbox.sh("glowplug install -y -d disk -f image.bin --snippet snippet.ign");
        let secrets = |request: &Request| {
            ["x-token", "authorization"].map(|name| request.header(name).is_some())
        };
        assert_eq!(
            [secrets(&first.requests()[1]), secrets(&other.requests()[0])],
            [[true; 2], [false; 2]]
        );
    });
}

#[test]
fn a_proxys_password_reaches_no_log() {
    sandboxed(|sandbox| {
        let refusing = Server::start(|_| Response::new(407, ""));
        for host in [&refusing.url["http://".len()..], "127.0.0.1:1", "[bad"] {
            let proxy = format!("'http://me:hunter2@{host}'");
            for base in ["http://mirror.invalid", "https://mirror.invalid"] {
                let install = format!("glowplug -v install -D -b {base} --timeout 0");
                for command in [
                    format!("{install} --proxy {proxy}"),
                    format!("all_proxy={proxy} {install}"),
                    format!("{install} --timeout {proxy}"),
                    format!("glowplug node {proxy}"),
                ] {
                    let ran = sandbox.run(&command).exits(2);
                    assert!(
                        !(ran.stdout() + &ran.stderr()).contains("hunter2"),
                        "{command}"
                    );
                }
            }
        }
        assert!(
            refusing
                .requests()
                .iter()
                .all(|request| request.header("proxy-authorization").is_some())
        );
    });
}

#[test]
fn a_proxy_that_fails_is_named_instead_of_the_server() {
    sandboxed(|sandbox| {
        let refusing = Server::start(|_| Response::new(407, ""));
        let (dead, down) = (
            "http://127.0.0.1:1",
            "the proxy http://127.0.0.1:1 cannot be reached",
        );
        let install = |base: &str| format!("glowplug install -D -b {base} --timeout 0");
        for scheme in ["http", "https"] {
            let install = install(&format!("{scheme}://127.0.0.1:2"));
            for command in [
                format!("{install} --proxy {dead}"),
                format!("{scheme}_proxy={dead} {install}"),
                format!("ALL_PROXY={dead} {install}"),
            ] {
                sandbox.run(&command).refused_for(down);
            }
            let exempt = format!("{scheme}_proxy={dead} no_proxy=127.0.0.0/8 {install}");
            let direct = sandbox.run(&exempt).refused_for("Connection refused");
            assert!(!direct.stderr().contains("proxy"));
        }
        let tunnel = format!(
            "{} --proxy {}",
            install("https://127.0.0.1:2"),
            refusing.url
        );
        sandbox
            .run(&tunnel)
            .refused_for("the proxy requires a user and password");

        sandbox.write(
            "node.yaml",
            "master_address: k8s\nnode_name: n1\nnode_ip: 192.0.2.7\ncfssl: {servers: ['http://127.0.0.1:2']}\n",
        );
        let node = "glowplug node --config node.yaml --root root --timeout 0";
        sandbox
            .run(&format!("http_proxy={dead} {node}"))
            .refused_for(down);
    });
}
