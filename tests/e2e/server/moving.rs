//! The manual's steps from `render` and cfssl to the server.

use super::signing::start_cfssl;
use super::*;
use crate::support::configs::source;
use crate::support::{eventually, sandboxed};

const FILES: &str = "find /etc/kubernetes -name '*.pem' -print0 | sort -z | xargs -0 sha256sum";

#[test]
fn a_rendered_cluster_moves_over_with_no_new_certificate_and_then_drops_cfssl() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        let (signers, keys) = start_cfssl(sandbox);
        let served = format!("{HEAD}{HOSTS}enable_aggregation: true\n{keys}");
        sandbox.write(
            "cluster.yaml",
            served
                .replace("server_address: ", "matchbox_http_endpoint: http://")
                .replace("admission: address", ""),
        );
        sandbox.sh("glowplug render cluster.yaml -o out");
        let before = [("controller-c1", &hosts[0]), ("worker-w1", &hosts[1])].map(|(profile, host)| {
            sandbox.write("old.yaml", source(sandbox, profile, "/etc/glowplug/node.yaml"));
            host.sh(&format!("install -D old.yaml /etc/glowplug/node.yaml; cp -r out/secrets /etc/glowplug; glowplug node >&2; {FILES}"))
        });

        sandbox.write("cluster.yaml", &served);
        sandbox.operate("adopt --secrets out/secrets").succeeds();
        let server = sandbox.start_server("");
        for (host, before) in hosts.iter().zip(&before) {
            configure(sandbox, host);
            assert_eq!(&host.sh(&format!("glowplug node >&2; {FILES}")), before);
        }
        sandbox.operate("wait --timeout 5").succeeds();
        assert_eq!(sandbox.show("c1")["needs_attention"], false);
        assert!(boot_script("52:54:00:00:00:01").contains("sanboot"));

        // Without the keys, an edit must not move the cluster to a new CA.
        sandbox.write("cluster.yaml", served.replace(&keys, ""));
        eventually("the refusal", || {
            sandbox
                .read("server.log")
                .contains("adopt --ca")
                .then_some(())
        });
        hosts[1].sh(
            "glowplug node --force; openssl verify -CAfile ca.pem /etc/kubernetes/ssl/node.pem",
        );
        drop((server, signers));
        sandbox
            .operate("adopt --ca ca.pem --ca-key etcd-key.pem")
            .refused_for("belongs to another certificate");
        sandbox.operate("adopt --ca ca.pem --ca-key ca-key.pem --etcd-ca etcd.pem --etcd-ca-key etcd-key.pem").succeeds();
        let _server = sandbox.start_server("");
        hosts[0].sh("glowplug node --force; cd /etc/kubernetes/pki; openssl verify -CAfile ~/ca.pem apiserver/apiserver.pem
            openssl verify -CAfile ~/etcd.pem etcd/peer.pem; cmp apiserver/signing-key.pem ~/out/secrets/signing-key.pem");
    });
}
