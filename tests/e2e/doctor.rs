//! `glowplug doctor` on a real node, which is repaired one fault at a time.

use crate::support::http::{Response, Server};
use crate::support::{Sandbox, eventually, sandboxed};

const DOCTOR: &str = "glowplug doctor --config node.yaml";

#[track_caller]
fn assert_finds(sandbox: &Sandbox, before: &str, check: &str, cause: &str) {
    let ran = sandbox.run(&format!("{before} {DOCTOR}")).fails(1, check);
    let output = ran.stdout();
    let last = output.lines().last().unwrap();
    assert!(
        last.starts_with(check) && last.contains("BROKEN") && last.contains(cause),
        "{output}"
    );
}

#[test]
fn names_the_first_thing_that_is_broken() {
    sandboxed(|sandbox| {
        sandbox.become_node();
        let cfssl = sandbox.start_cfssl("");
        let settings = sandbox.read("node.yaml");
        let with = |old: &str, new: &str| sandbox.write("node.yaml", settings.replace(old, new));

        let late =
            Server::start(|_| Response::new(404, "").header("Date: Thu, 01 Jan 2099 00:00:00 GMT"));
        with("http://127.0.0.1:8888", &late.url);
        assert_finds(sandbox, "", "clock", "the signer says 2099");
        sandbox.sh("rm -f /etc/resolv.conf; echo nameserver 127.0.0.1 > /etc/resolv.conf");
        with("192.0.2.10:6443", "nowhere.example.com");
        assert_finds(sandbox, "", "DNS", "nowhere.example.com does not resolve");
        with("127.0.0.1:8888", "127.0.0.1:9");
        assert_finds(
            sandbox,
            "https_proxy=http://me:word@127.0.0.1:9",
            "proxy",
            "127.0.0.1:9",
        );
        assert_finds(sandbox, "", "signer", "127.0.0.1:9");
        with("", "");
        assert_finds(sandbox, "", "certificates", "node.pem");
        sandbox.sh("glowplug node --config node.yaml");
        assert_finds(sandbox, "", "containerd", "containerd.sock");
        let containerd = sandbox.start_containerd();
        assert_finds(sandbox, "", "kubelet", "10248");
        drop(containerd);
        let _kubelet = sandbox.start_kubelet();
        eventually("the kubelet", || {
            sandbox
                .run(DOCTOR)
                .stdout()
                .contains("API server")
                .then_some(())
        });
        assert_finds(sandbox, "", "API server", "192.0.2.10:6443");
        sandbox.sh("glowplug status --config node.yaml");

        let _control_plane = sandbox.start_control_plane("");
        sandbox.await_object("/api/v1/nodes/node1.example.com");
        assert_finds(sandbox, "", "API server", "not Ready");
        sandbox.sh(r#"mkdir -p /etc/cni/net.d; echo '{"cniVersion": "0.3.1", "name": "n", "plugins": [{"type": "loopback"}]}' > /etc/cni/net.d/n.conflist"#);
        let output = eventually("every check to pass", || {
            Some(sandbox.run(DOCTOR)).filter(|ran| ran.output.status.success())
        });
        assert_eq!(
            output.stdout().matches(" ok ").count(),
            6,
            "{}",
            output.stdout()
        );
        drop(cfssl);
        assert_finds(sandbox, "", "signer", "8888");
    });
}

#[test]
fn the_certificate_of_a_kubelet_that_bootstrapped_counts() {
    sandboxed(|sandbox| {
        sandbox.make_typhoon();
        let settings = "node_name: w1\nnode_ip: 192.0.2.9\nmaster_address: 127.0.0.1:9\nkubeconfig";
        sandbox.write(
            "node.yaml",
            format!(
                "{settings}: {}\n",
                sandbox.path("typhoon/kubelet.conf").display()
            ),
        );
        sandbox.node("").succeeds();
        let flags = "--config node.yaml --root root";
        let install_certificate = |days: i32| {
            sandbox.sh(&format!(
                "cd root; mkdir -p var/lib/kubelet/pki; cd var/lib/kubelet/pki; ln -sf /var/lib/kubelet/pki/a.pem kubelet-client-current.pem
                openssl x509 -in ~/typhoon/admin.crt -signkey ~/typhoon/admin.key -days {days} > a.pem"
            ))
        };
        install_certificate(3);
        sandbox.sh(&format!(
            "glowplug status {flags} | grep 'kubelet-client-current.pem  *ok'"
        ));
        install_certificate(-1);
        sandbox.run(&format!("glowplug status {flags}")).exits(1);
        let before = sandbox.snapshot();
        sandbox
            .run(&format!("glowplug doctor {flags}"))
            .fails(1, "certificates: see journalctl -u kubelet");
        assert_eq!(sandbox.snapshot(), before);
    });
}
