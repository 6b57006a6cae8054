//! Real etcd and Kubernetes on hosts, run with exactly the environment, command lines and accounts
//! that glowplug wrote. Only the containers are missing.

use serde_json::Value;

use super::cfssl::{self, AUTH_KEY};
use super::hosts::{HUB, Host};
use super::{Daemon, Sandbox, eventually};

pub const KUBECTL: &str =
    "kubectl --kubeconfig /etc/kubernetes/pki/admin/kubeconfig --request-timeout 20s";
pub const ETCDCTL: &str = "cd /etc/kubernetes/pki/apiserver; etcdctl --cacert etcd-ca.pem --cert etcd-client.pem --key etcd-client-key.pem --endpoints https://c1.example.com:2379";
pub const COMPONENTS: [&str; 3] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

/// Two signers, and in secrets/ the shared secrets as `render` makes them.
pub fn start_signers(sandbox: &Sandbox) -> [Daemon; 2] {
    ["ca", "etcd"].iter().for_each(|name| sandbox.make_ca(name));
    sandbox.write(
        "cluster.yaml",
        super::configs::first_yaml(sandbox, "guides/matchbox") + "encrypt_secrets: true\n",
    );
    sandbox.sh("glowplug render cluster.yaml -o rendered; cp -r rendered/secrets .");
    [("ca", 8888), ("etcd", 8889)]
        .map(|(name, port)| sandbox.serve_ca(name, port, &cfssl::config(), "-address 0.0.0.0"))
}

pub fn worker_settings(signers: &str) -> String {
    format!(
        "master_address: c1.example.com:6443\ncluster_domain_suffix: k8s.test\ncfssl: {{servers: [{signers}], auth_key: {AUTH_KEY}}}\n"
    )
}

pub fn controller_settings(signers: &str, count: usize) -> String {
    let members =
        (1..=count).map(|number| format!("{{name: c{number}, domain: c{number}.example.com}}"));
    let members = Vec::from_iter(members).join(", ");
    format!(
        "{}role: controller\nenable_aggregation: true\ncontrollers: [{members}]\netcd_cfssl: {{servers: ['{signers}:8889'], auth_key: {AUTH_KEY}}}\n",
        worker_settings(signers)
    )
}

/// Runs `glowplug node` on each, with `more` in its settings. Returns their signers.
pub fn set_up(sandbox: &Sandbox, controllers: &[Host<'_>], more: &str) -> [Daemon; 2] {
    let signers = start_signers(sandbox);
    sandbox.write(
        "controller.yaml",
        controller_settings(HUB, controllers.len()) + more,
    );
    for host in controllers {
        host.sh("mkdir -p /etc/glowplug; cp -r secrets /etc/glowplug; cp controller.yaml /etc/glowplug/node.yaml; glowplug node");
    }
    signers
}

/// Accounts other than root may not be able to reach the programs where they are cached.
pub fn start_as(
    host: &Host<'_>,
    name: &str,
    user: &str,
    environment: &str,
    arguments: &str,
) -> Daemon {
    host.sh(&format!("test -e /run/{name} || {{ touch /run/{name}; mount --bind $(command -v {name}) /run/{name}; }}"));
    host.start(
        name,
        &format!("env -C / {environment} setpriv --reuid {user} --regid {user} --clear-groups /run/{name} {arguments}"),
    )
}

pub fn start_etcd(host: &Host<'_>) -> Daemon {
    let user = host.sh("sed -n s/^User=//p /etc/systemd/system/etcd-member.service");
    host.sh(&format!("install -d -m 700 -o {user} /var/lib/etcd"));
    start_as(
        host,
        "etcd",
        &user,
        "$(cat /etc/etcd/etcd.env /run/glowplug/etcd.env 2>/dev/null)",
        "",
    )
}

pub fn start_pod(host: &Host<'_>, name: &str) -> Daemon {
    let pod: Value =
        serde_saphyr::from_str(&host.sh(&format!("cat /etc/kubernetes/manifests/{name}.yaml")))
            .unwrap();
    let command = pod["spec"]["containers"][0]["command"].as_array().unwrap();
    let (folder, flags) = (
        pod["spec"]["volumes"][0]["hostPath"]["path"]
            .as_str()
            .unwrap(),
        command[1..].iter().map(|flag| flag.as_str().unwrap()),
    );
    assert!(
        command[0] == name
            && flags
                .clone()
                .filter(|flag| flag.contains("=/etc"))
                .all(|flag| flag.contains(folder))
    );

    start_as(
        host,
        name,
        &pod["spec"]["securityContext"]["runAsUser"].to_string(),
        "",
        &flags.collect::<Vec<_>>().join(" "),
    )
}

#[track_caller]
pub fn soon(host: &Host<'_>, script: &str) -> String {
    eventually(script, || {
        Some(host.run(script)).filter(|ran| ran.output.status.success())
    })
    .stdout()
}
