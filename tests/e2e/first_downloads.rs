//! The first boot's downloads of official releases, whose digests the cluster file does not give.

use crate::support::configs::{CLUSTER, render, source};
use crate::support::http::{Response, Server};
use crate::support::{Daemon, Sandbox, await_port, eventually, expand_template, sandboxed};

const KUBELET: &str = "www/release/v1.34.3/bin/linux/amd64/kubelet";
const CACHED_KUBELET: &str = "assets/downloads/kubelet/v1.34.3/kubelet";
const TRUST: &str = "export SSL_CERT_FILE=$PWD/publisher.pem";

/// Starts a stand-in for dl.k8s.io, and gives the sandbox an /etc and an /opt of its own.
fn start_publisher(sandbox: &Sandbox) -> Daemon {
    sandbox.sh(&format!(
        "mkdir upper work; mount -t overlay -o lowerdir=/etc,upperdir=upper,workdir=work none /etc
        mount -t tmpfs none /opt; mkdir -p /etc/glowplug /opt/bin $(dirname {KUBELET})
        echo 127.0.0.1 localhost dl.k8s.io > /etc/hosts
        echo genuine > {KUBELET}; sha256sum < {KUBELET} | cut -c-64 > {KUBELET}.sha256
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=publisher -keyout publisher.key \
            -addext subjectAltName=DNS:dl.k8s.io -addext basicConstraints=CA:FALSE -out publisher.pem"
    ));
    let serve = "env -C www openssl s_server -quiet -WWW -accept 127.0.0.1:443 -cert ../publisher.pem -key ../publisher.key";
    let publisher = sandbox.start("publisher", serve);
    await_port(443);
    publisher
}

/// Serves the sandbox's folder, and returns a cluster file in which only the kubelet is official.
fn start_matchbox(sandbox: &Sandbox) -> (Server, String) {
    let folder = sandbox.path("");
    let matchbox = Server::start(move |request| Response::file(&folder, request));
    let hash = sandbox.sh("echo other > other; sha256sum < other | cut -c-64");
    let other = format!("{{url: '{}/other', hash: {hash}}}", matchbox.url);
    let cluster = CLUSTER.replace("http://matchbox.example.com:8080", &matchbox.url);
    let cluster = cluster.replace("4459.2.1", "9999.0.0");
    let more = format!("kubernetes_version: v1.34.3\ndownloads: {{cni: &d {other}, etcd: *d}}\n");
    (matchbox, cluster + &more)
}

/// Shows that `fetch` installs the kubelet at `served` only while that has its published digest.
fn assert_checked(sandbox: &Sandbox, served: &str, fetch: &str) {
    sandbox.sh(&format!("echo tampered > {served}; rm -f /opt/bin/kubelet"));
    sandbox.run(&format!("{TRUST}; {fetch}")).exits(1);
    sandbox.sh(&format!(
        "test ! -e /opt/bin/kubelet; echo genuine > {served}"
    ));
    sandbox.sh(&format!("{TRUST}; {fetch}; test -x /opt/bin/kubelet"));
    assert_eq!(sandbox.sh("cat /opt/bin/kubelet"), "genuine");
}

#[test]
fn a_download_is_checked_against_the_publishers_digest_or_the_caches() {
    sandboxed(|sandbox| {
        let _publisher = start_publisher(sandbox);
        let (matchbox, cluster) = start_matchbox(sandbox);
        let deliver = |more: &str| {
            render(sandbox, &format!("{cluster}{more}"), "").succeeds();
            assert_eq!(source(sandbox, "worker-w1", "/opt/bin/kubelet"), "");
            let path = "/etc/glowplug/fetches.json";
            std::fs::write(path, source(sandbox, "worker-w1", path)).unwrap();
        };
        deliver("");
        assert_checked(sandbox, KUBELET, "glowplug fetch");

        deliver("cached_install: true");
        sandbox.lay_out_release();
        sandbox.sh(&format!(
            "{TRUST}; glowplug mirror cluster.yaml -o assets -b {}/mirror -k key.asc; rm -r www/release",
            matchbox.url
        ));
        assert_checked(sandbox, CACHED_KUBELET, "glowplug fetch");
    });
}

#[test]
fn a_live_image_checks_glowplug_before_it_runs_it() {
    sandboxed(|sandbox| {
        let _publisher = start_publisher(sandbox);
        let (_matchbox, cluster) = start_matchbox(sandbox);
        render(sandbox, &(cluster + "installer: flatcar"), "").succeeds();
        sandbox.sh("mkdir -p assets/glowplug; cd assets/glowplug; echo genuine > glowplug; sha256sum glowplug > glowplug.sha256");
        let check = "eval \"$(jq -r .systemd.units[0].contents out/matchbox/ignition/mercury-install-w1.ign | sed -n s/^ExecStartPre=//p)\"";
        sandbox.sh("echo tampered > /opt/bin/glowplug");
        sandbox.run(check).exits(1);
        sandbox.sh(&format!("echo genuine > /opt/bin/glowplug; {check}"));
    });
}

#[test]
fn a_cloud_config_checks_its_downloads_too() {
    sandboxed(|sandbox| {
        let _publisher = start_publisher(sandbox);
        let (_matchbox, cluster) = start_matchbox(sandbox);
        let cluster = cluster.replace("9999.0.0", "27") + "os: fedora-atomic\ninstall_disk: sda";
        render(sandbox, &cluster, "").succeeds();
        let template = sandbox.read("out/matchbox/generic/mercury-worker-w1");
        sandbox.write("user-data", expand_template(&template).unwrap());
        sandbox.write(
            "command.json",
            sandbox.yaml("user-data")["runcmd"][0].to_string(),
        );
        let fetch = "CURL_CA_BUNDLE=publisher.pem eval \"$(jq -r @sh command.json)\"";
        assert_checked(sandbox, KUBELET, fetch);
    });
}

#[test]
fn the_server_adds_digests_to_an_old_cache_with_no_publisher_in_reach() {
    sandboxed(|sandbox| {
        let matchbox = "matchbox_http_endpoint: http://matchbox.example.com:8080/";
        let cluster = CLUSTER.replace(matchbox, "server_address: 127.0.0.1");
        let lines = cluster.lines().filter(|line| !line.contains("cfssl"));
        let more = "kubernetes_version: v1.34.3\ncached_install: true";
        sandbox.write(
            "cluster.yaml",
            Vec::from_iter(lines.chain([more])).join("\n"),
        );
        let server = sandbox.start_server("");
        sandbox.sh(&format!(
            "echo genuine | install -D /dev/stdin state/{CACHED_KUBELET}"
        ));
        drop(server);
        let _server = sandbox.start_server("");
        let check = format!("cd $(dirname state/{CACHED_KUBELET}); sha256sum -c kubelet.sha256");
        eventually("the digest", || {
            (sandbox.run(&check).stdout().trim() == "kubelet: OK").then_some(())
        });
    });
}
