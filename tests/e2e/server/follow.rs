//! Real rollouts of a real `glowplug follow`.

use std::path::PathBuf;

use super::HOSTS;
use crate::controllers::{KUBECTL, soon, start_etcd, start_pod};
use crate::support::hosts::Host;
use crate::support::{Daemon, Sandbox, binary, checkout, eventually, sandboxed};

pub(super) const CLUSTER: &str = "cluster_name: mercury
server_address: 192.0.2.1
os_version: 9999.0.0
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73
admission: address
api_servers: [c1.example.com]
node_labels: [example.com/rack=old]
";
const RENEWAL_UNIT: &str = "etc/systemd/system/glowplug-renew.service";
/// A fake systemctl that records each call. If the file `kill` exists, it kills the next caller
/// that restarts a unit.
const SYSTEMCTL: &str = "#!/bin/sh
echo \"$*\" >> ~/asked
if [ $1 = try-restart ] && rm ~/kill 2>/dev/null; then kill -KILL $PPID; fi
";
/// A fake kubelet. It creates a ready Node, renews its lease, and keeps ready mirror pods of the
/// static pods.
const KUBELET: &str = r#"
name=$1 ready='{"status":{"conditions":[{"type":"Ready","status":"True"}]}}'
k() { kubectl --kubeconfig /etc/kubernetes/pki/admin/kubeconfig "$@"; }
k create -f - <<< "{apiVersion: v1, kind: Node, metadata: {name: $name}}"
k patch node $name --subresource status -p "$ready"
while sleep 1; do
    k apply -f - <<< "{apiVersion: coordination.k8s.io/v1, kind: Lease,
        metadata: {name: $name, namespace: kube-node-lease}, spec: {renewTime: '$(date -u +%FT%T.%6NZ)'}}"
    for manifest in /etc/kubernetes/manifests/*; do
        pod=$(basename $manifest .yaml)-$name
        [[ $name == c1* ]] && ! cmp -s $manifest /run/$pod || continue
        cp $manifest /run/$pod
        k -n kube-system delete pod $pod --force --ignore-not-found
        k patch --local -f - -o json --type merge < /run/$pod -p '{"spec": {"nodeName": "'$name'"},
            "metadata": {"name": "'$pod'", "annotations": {"kubernetes.io/config.mirror": "x"}}}' | k create -f -
        k -n kube-system patch pod $pod --subresource status -p "$ready"
    done
done"#;

/// Puts `program` and the first release's renewal unit under `root`, and sets the node up.
pub(super) fn install(sandbox: &Sandbox, host: &Host<'_>, server: &str, program: &str, root: &str) {
    sandbox.write("systemctl", SYSTEMCTL);
    let (name, data) = (&host.name, format!("{}/tests/data", checkout()));
    host.sh(&format!(
        "mkdir -p {root}/etc/glowplug; {server} --state state settings {name} > {root}/etc/glowplug/node.yaml
        install -D {program} {root}/opt/bin/glowplug
        install -D -m 644 {data}/glowplug-renew-0.1.service {root}/{RENEWAL_UNIT}
        {program} node --config {root}/etc/glowplug/node.yaml --root {root}/
        chmod +x systemctl; mkdir -p /run/systemd/system; mount --bind systemctl $(command -v systemctl)
        # No containerd runs here, and ctr would wait 10 s for one at each image.
        mount --bind /bin/true $(command -v ctr)"
    ));
}

/// Runs a rollout to its end, and starts each node's `follow` again when it ends, as systemd does.
/// Returns whether the rollout succeeded, and what it printed.
pub(super) fn roll_out(
    sandbox: &Sandbox,
    hosts: &[Host<'_>],
    follow: impl Fn(&str) -> String,
) -> (bool, String) {
    let start = |host: &Host<'_>| host.start("follow", &follow(&host.name));
    let mut followers: Vec<Daemon> = hosts.iter().map(start).collect();
    sandbox.write("rollout.log", "");
    let mut rollout = sandbox.start(
        "rollout",
        "glowplug-server --state state rollout --timeout 60",
    );
    let status = eventually("the rollout", || {
        for (host, follower) in hosts.iter().zip(&mut followers) {
            if follower.child.try_wait().unwrap().is_some() {
                *follower = start(host);
            }
        }
        rollout.child.try_wait().unwrap()
    });
    (status.success(), sandbox.read("rollout.log"))
}

fn assert_upgraded(host: &Host<'_>, root: &str) {
    host.sh(&format!(
        "cmp own/glowplug {root}/opt/bin/glowplug; cmp {}/systemd/glowplug-renew.service {root}/{RENEWAL_UNIT}
        grep rack=new {root}/etc/kubernetes/config/kubelet.env; test ! -e {root}/var/lib/glowplug/undo
        glowplug-server --state state settings {} | cmp - {root}/etc/glowplug/node.yaml",
        checkout(),
        host.name
    ));
}

/// Copies the binaries under test, and changes glowplug's digest so that it counts as another
/// release.
fn pretend_older(sandbox: &Sandbox) -> PathBuf {
    let program = binary().display().to_string();
    sandbox.sh(&format!(
        "mkdir older; cp {program} {program}-server older; echo >> older/glowplug"
    ));
    sandbox.path("older")
}

#[test]
fn a_rollout_drives_follow_under_a_root_and_stops_at_a_wrong_server_address() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        sandbox.write("cluster.yaml", format!("{CLUSTER}{HOSTS}"));
        let _server = sandbox.start_server("");
        pretend_older(sandbox);
        for host in &hosts {
            install(
                sandbox,
                host,
                "glowplug-server",
                "older/glowplug",
                &host.name,
            );
        }
        let follow = |root: &str| format!("{root}/opt/bin/glowplug follow --root {root}");
        sandbox.edit_cluster("rack=old", "rack=new");
        let (has_succeeded, output) = roll_out(sandbox, &hosts, follow);
        assert!(has_succeeded, "{output}");
        for host in &hosts {
            assert_upgraded(host, &host.name);
            host.sh("test ! -e /etc/glowplug; test ! -e /var/lib/glowplug; test ! -e /run/glowplug; test ! -e asked");
        }

        // Another host has this address, and refuses the connection.
        let files = || sandbox.sh("find {c1,w1}/{etc,opt} -type f -exec sha256sum {} + | sort");
        let before = files();
        sandbox.edit_cluster(
            "server_address: 192.0.2.1\n",
            "server_address: 192.0.2.12\n",
        );
        let (has_succeeded, output) = roll_out(sandbox, &hosts, follow);
        assert!(
            !has_succeeded && output.contains("stopped at c1"),
            "{output}"
        );
        assert!(output.contains("does not reach its server"), "{output}");
        assert_eq!(files(), before);
    });
}

/// The server, etcd and the API server are real. systemd and the kubelets are stand-ins.
fn upgrade_live_nodes_from(sandbox: &Sandbox, older: PathBuf) {
    let [old_server, old_program] =
        ["glowplug-server", "glowplug"].map(|name| older.join(name).display().to_string());
    let hosts = sandbox.start_hosts(&["c1", "w1"]);
    let [c1, w1] = hosts.first_chunk().unwrap();
    sandbox.write("cluster.yaml", format!("{CLUSTER}{HOSTS}"));
    let server = sandbox.start(
        "old-server",
        &format!("{old_server} run cluster.yaml --state state"),
    );
    soon(c1, &format!("{old_server} --state state settings c1"));
    for host in &hosts {
        install(sandbox, host, &old_server, &old_program, "");
    }
    let _plane = [start_etcd(c1), start_pod(c1, "kube-apiserver")];
    soon(c1, &format!("{KUBECTL} get namespace kube-node-lease"));
    sandbox.write("kubelet.sh", KUBELET);
    let _kubelets =
        ["c1", "w1"].map(|name| c1.start(name, &format!("bash kubelet.sh {name}.example.com")));
    soon(
        c1,
        &format!("{KUBECTL} -n kube-node-lease get lease c1.example.com w1.example.com"),
    );

    // systemd would start these. An older glowplug does not use them until the rollout.
    let _balancers = [c1, w1].map(|host| host.start("balance", "glowplug balance"));

    // The older glowplug leaves a journal and a cordon behind.
    w1.run("(cat /etc/glowplug/node.yaml; echo 'system_reserved_cpu: 123m') > next.yaml; touch kill; /opt/bin/glowplug upgrade next.yaml; true")
        .exits(137);
    w1.sh("grep 123m /etc/kubernetes/config/*");
    let cordoned = || {
        c1.sh(&format!(
            "{KUBECTL} get nodes --field-selector spec.unschedulable=true -o name"
        ))
    };
    assert_eq!(cordoned(), "node/w1.example.com");

    drop(server);
    let _server = sandbox.start_server("");
    // The server learns a migrated machine's token issuer only from its first rollout.
    for (old, new) in [
        ("rack=old]", "rack=new]"),
        (
            "rack=new]\n",
            "rack=new]\nservice_account_issuer: https://new.example.com\n",
        ),
    ] {
        sandbox.edit_cluster(old, new);
        let (has_succeeded, output) =
            roll_out(sandbox, &hosts, |_| "/opt/bin/glowplug follow".into());
        assert!(has_succeeded, "{output}");
    }
    for host in &hosts {
        assert_upgraded(host, "");
    }
    let etcd_health = "select present ->> 'etcd_health' from standings where machine = 1";
    assert_eq!(
        sandbox.sh(&format!("sqlite3 state/state.db \"{etcd_health}\"")),
        r#"{"serving":{"voters":1}}"#
    );
    w1.run("grep 123m /etc/kubernetes/config/*").exits(1);
    assert_eq!(cordoned(), "");
    c1.sh(&format!(
        "{KUBECTL} get nodes -l example.com/rack=new -o name | grep w1"
    ));
    c1.sh(&format!(
        "{KUBECTL} -n kube-system get daemonset kube-proxy"
    ));
    assert!(
        sandbox
            .read("asked")
            .contains("try-restart --no-block kubelet.service")
    );
}

#[test]
fn a_rollout_upgrades_live_nodes_and_undoes_an_unfinished_upgrade() {
    sandboxed(|sandbox| upgrade_live_nodes_from(sandbox, pretend_older(sandbox)));
}

#[test]
#[ignore = "needs the last release's binaries, which tests/tools/upgrade-from-release builds"]
fn a_rollout_upgrades_nodes_of_the_last_release() {
    let released =
        std::env::var_os("GLOWPLUG_RELEASED").expect("GLOWPLUG_RELEASED names their folder");
    sandboxed(|sandbox| upgrade_live_nodes_from(sandbox, released.into()));
}
