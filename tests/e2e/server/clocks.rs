//! Clocks that are wrong, or once were.

use super::*;
use crate::support::sandboxed;

pub(super) const SQLITE: &str = "sqlite3 -cmd '.timeout 60000' state/state.db";

/// Gives each CA the validity that a server would have given it in this year.
fn date_cas(sandbox: &Sandbox, year: i32) {
    for name in ["ca", "etcd-ca", "server-ca"] {
        let key = sandbox.sh(&format!(
            "{SQLITE} \"SELECT contents FROM secrets WHERE name = '{name}-key.pem'\""
        ));
        let mut parameters = rcgen::CertificateParams::default();
        parameters.distinguished_name = rcgen::DistinguishedName::new();
        (parameters.distinguished_name).push(rcgen::DnType::CommonName, format!("mercury-{name}"));
        parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
        [parameters.not_before, parameters.not_after] =
            [year, year + 20].map(|year| rcgen::date_time_ymd(year, 1, 1));
        let certificate = parameters.self_signed(&rcgen::KeyPair::from_pem(&key).unwrap());
        sandbox.write("dated.pem", certificate.unwrap().pem());
        sandbox.sh(&format!(
            "{SQLITE} \"UPDATE secrets SET contents = CAST(readfile('dated.pem') AS TEXT) WHERE name = '{name}.pem'\""
        ));
    }
}

#[test]
fn cas_and_windows_from_a_wrong_clock_are_corrected_and_the_pin_holds() {
    for year in [2000, 2100] {
        sandboxed(|sandbox| {
            let hosts = sandbox.start_hosts(&["w1"]);
            sandbox.write("cluster.yaml", format!("{HEAD}{HOSTS}"));
            let server = sandbox.start_server("");
            configure(sandbox, &hosts[0]);
            drop(server);
            date_cas(sandbox, year);
            sandbox.sh(&format!(
                "{SQLITE} \"UPDATE machines SET opened_at = unixepoch('{year}-01-01'),
                lifecycle = json_set(lifecycle, '$.window', unixepoch('{year}-01-01'))\""
            ));
            let server = sandbox.start_server("");
            hosts[0].sh("glowplug node --timeout 20");
            drop(server);

            // Once a machine holds the CAs, the operator decides.
            date_cas(sandbox, year);
            sandbox
                .operate("run cluster.yaml")
                .refused_for("glowplug-server reissue");
            sandbox.operate("reissue").succeeds();
            let _server = sandbox.start_server("");
            hosts[0].sh("glowplug node --force --timeout 20");
        });
    }
}

#[test]
fn every_certificate_is_valid_for_a_clock_that_is_a_time_zone_off() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["w1"]);
        sandbox.write("cluster.yaml", format!("{HEAD}{HOSTS}"));
        let _server = sandbox.start_server("");
        configure(sandbox, &hosts[0]);
        hosts[0].sh("glowplug node --timeout 60; cp /etc/kubernetes/ssl/{ca,node}.pem .");
        sandbox.operate("kubeconfig > admin.conf").succeeds();
        sandbox.sh(&format!(
            "grep -oP 'client-certificate-data\\W+\\K[A-Za-z0-9+/=]+' admin.conf | base64 -d > admin.pem
            {SQLITE} \"SELECT contents FROM secrets WHERE name = 'server-ca.pem'\" > server-ca.pem
            (openssl s_client -connect 127.0.0.1:8443 || true) | openssl x509 > server.pem
            for hours in -14 14; do
                verify=\"openssl verify -attime $(date -d \"$hours hours\" +%s)\"
                $verify -CAfile ca.pem node.pem admin.pem
                $verify -CAfile server-ca.pem server.pem
            done"
        ));
    });
}
