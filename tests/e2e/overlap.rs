//! A controller keeps the API names and token issuers that others may still use.

use crate::controllers::{KUBECTL, set_up, soon, start_etcd, start_pod};
use crate::support::{Daemon, Sandbox, sandboxed};

const DEFAULT_ISSUER: &str = "https://kubernetes.default.svc.cluster.local";
const MANIFEST: &str = "root/etc/kubernetes/manifests/kube-apiserver.yaml";

fn start(sandbox: &Sandbox) -> Daemon {
    sandbox.sh("mkdir secrets; openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out secrets/signing-key.pem");
    sandbox.start_cfssl("")
}

/// Runs `glowplug node` for a controller that reaches the API at `host`. Returns its whole output.
fn run(sandbox: &Sandbox, host: &str, more: &str) -> String {
    sandbox.write_settings(&format!(
        "role: controller\ncontrollers: [{{name: c1, domain: node1.example.com}}]\n\
         etcd_shares_ca: true\nenable_aggregation: false\nsecrets: {{dir: secrets}}\n{more}"
    ));
    let settings = sandbox.read("node.yaml");
    sandbox.write("node.yaml", settings.replacen("192.0.2.10", host, 1));
    let ran = sandbox.node("").succeeds();
    ran.stderr() + &ran.stdout()
}

fn certified_names(sandbox: &Sandbox) -> String {
    sandbox.sh("openssl x509 -in root/etc/kubernetes/pki/apiserver/apiserver.pem -noout -ext subjectAltName")
}

fn flag_values(sandbox: &Sandbox, flag: &str) -> Vec<String> {
    let (manifest, prefix) = (sandbox.yaml(MANIFEST), format!("--{flag}="));
    let command = manifest["spec"]["containers"][0]["command"].as_array();
    let arguments = command.unwrap().iter().filter_map(|word| word.as_str());
    let values = arguments.filter_map(|argument| argument.strip_prefix(&prefix));
    values.map(str::to_owned).collect()
}

#[test]
fn a_renamed_api_keeps_its_old_names_until_the_settings_list_them() {
    sandboxed(|sandbox| {
        let _signer = start(sandbox);
        run(sandbox, "old.example.com", "api_servers: [192.0.2.99]");
        let output = run(sandbox, "new.example.com", "");
        assert_eq!(
            output.matches("former_api_names: []").count(),
            2,
            "{output}"
        );
        assert_eq!(run(sandbox, "new.example.com", ""), "up to date\n");

        // The names outlive the certificate, but the machine's own old address does not stay.
        sandbox.sh("sed -i 's/node_ip: .*/node_ip: 192.0.2.20/' node.yaml");
        sandbox.node("").succeeds();
        sandbox.sh("rm root/etc/kubernetes/pki/apiserver/apiserver.pem");
        sandbox.node("").succeeds();
        let names = certified_names(sandbox);
        for name in ["old.example.com", "192.0.2.99", "new.example.com"] {
            assert!(names.contains(name), "{names}");
        }
        assert!(!names.contains("192.0.2.10"), "{names}");

        run(sandbox, "new.example.com", "former_api_names: [192.0.2.99]");
        let names = certified_names(sandbox);
        assert!(names.contains("192.0.2.99") && !names.contains("old.example"));
        run(sandbox, "new.example.com", "former_api_names: []");
        assert!(!certified_names(sandbox).contains("192.0.2.99"));
        assert_eq!(run(sandbox, "new.example.com", ""), "up to date\n");
    });
}

#[test]
fn tokens_of_an_old_issuer_stay_valid_until_the_settings_list_the_issuers() {
    sandboxed(|sandbox| {
        let _signer = start(sandbox);
        let change = |more: &str| run(sandbox, "k8s.example.com", more);
        let issuers = || flag_values(sandbox, "service-account-issuer");
        change("");
        let empty_lists = "former_api_names: []\naccepted_service_account_issuers: []";
        assert_eq!(change(empty_lists), "up to date\n");

        let second = "service_account_issuer: https://second\n";
        assert!(change(second).contains("accepted_service_account_issuers: []"));
        assert_eq!(issuers(), ["https://second", DEFAULT_ISSUER]);
        assert_eq!(change(second), "up to date\n");

        // The API server refuses an issuer that is given twice.
        let listed =
            format!("accepted_service_account_issuers: [https://second, {DEFAULT_ISSUER}]");
        let output = change(&format!("{second}{listed}"));
        assert_eq!(output, "wrote /var/lib/glowplug/overlap.json\n");

        change(
            "extra_args: {kube_apiserver: {service-account-issuer: 'https://third', api-audiences: api}}",
        );
        assert_eq!(
            issuers(),
            ["https://third", DEFAULT_ISSUER, "https://second"]
        );
        assert_eq!(
            flag_values(sandbox, "api-audiences"),
            ["api", DEFAULT_ISSUER, "https://second"]
        );
        change(empty_lists);
        assert_eq!(issuers(), [DEFAULT_ISSUER]);
    });
}

#[test]
fn the_real_api_server_serves_a_client_with_the_old_name_and_an_old_token() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1"]);
        let (c1, _signers) = (
            &hosts[0],
            set_up(sandbox, &hosts, "api_servers: [old.example.com]\n"),
        );
        let _etcd = start_etcd(c1);
        let mut api = Some(start_pod(c1, "kube-apiserver"));
        soon(c1, &format!("{KUBECTL} create serviceaccount client"));
        let token = c1.sh(&format!("{KUBECTL} create token client"));
        let mut change = |edit: &str| {
            api = None;
            c1.sh(&format!("{edit} /etc/glowplug/node.yaml; glowplug node"));
            api = Some(start_pod(c1, "kube-apiserver"));
            soon(c1, &format!("{KUBECTL} get --raw /readyz"));
            c1.run(&format!(
                "curl -fsS --cacert ca.pem --resolve old.example.com:6443:127.0.0.1 -H 'Authorization: Bearer {token}' https://old.example.com:6443/api"
            ))
        };
        change("sed -i 's|^api_servers.*|service_account_issuer: https://new.example.com|'")
            .succeeds();
        let refused = change("echo 'accepted_service_account_issuers: []' >>").stderr();
        assert!(refused.contains("401"), "{refused}");
        let refused = change("echo 'former_api_names: []' >>").stderr();
        assert!(refused.contains("certificate subject name"), "{refused}");
    });
}
