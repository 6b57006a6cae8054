//! A site loses its server and every controller, and comes back from one encrypted file.

use crate::cluster::{Cluster, NEW};
use crate::nodes::{NAMES, Node, start_site, within};
use crate::support::sandboxed;

const SECRET: &str = "swordfish-in-the-clear";

#[test]
fn one_encrypted_file_brings_back_the_server_and_every_controller() {
    sandboxed(|sandbox| {
        let _site = start_site(sandbox);
        sandbox.sh("age-keygen -o identity 2> /dev/null");
        let edit = |file: String| file.replace("encrypt_secrets: false", "");
        let mut cluster = Cluster::install(sandbox, &NAMES[..4], NEW, edit);
        cluster.kubectl("apply -f web.yaml");
        cluster.kubectl(&format!(
            "create secret generic password --from-literal value={SECRET}"
        ));
        cluster.await_workloads();
        let container = ".status.containerStatuses[0].containerID";
        let before = cluster.each("pods -l app=web", container);

        cluster.stage("Backing up, and losing the server and the controllers");
        sandbox
            .operate("backup offsite --encrypt-to $(age-keygen -y identity)")
            .succeeds();
        let worker_state =
            "systemctl show -P InvocationID kubelet; sha256sum /etc/kubernetes/ssl/*.pem";
        let worker_before = cluster.nodes[3].sh(worker_state);
        cluster.nodes.drain(..3);
        cluster.restart_server(
            "rm -rf state cluster.yaml .kube c1 c2 c3
            glowplug-server --state state restore offsite --identity identity
            cp state/restored/$PWD/cluster.yaml .",
        );
        sandbox
            .operate("restore-etcd")
            .refused_for("reinstall c1 c2 c3 --allow-quorum-loss");

        cluster.stage("Installing new controllers");
        sandbox
            .operate("reinstall c1 c2 c3 --allow-quorum-loss --yes")
            .succeeds();
        for (index, name) in NAMES[..3].iter().enumerate() {
            cluster.nodes.insert(index, Node::install(sandbox, name));
            cluster.nodes[index].pull_images(NEW);
        }
        cluster.approve();
        within(120, || sandbox.operate("machines | grep -F restore-etcd"));
        cluster.stage("Restoring etcd");
        within(60, || sandbox.operate("restore-etcd"));
        cluster.await_members();
        sandbox.operate("wait --ready --timeout 300").succeeds();
        sandbox
            .operate("restore-etcd")
            .refused_for("may still have etcd's data");

        cluster.write_kubeconfig();
        assert_eq!(
            cluster.kubectl("get secret password -o jsonpath={.data.value} | base64 -d"),
            SECRET
        );
        assert_eq!(cluster.each("pods -l app=web", container), before);
        assert_eq!(cluster.nodes[3].sh(worker_state), worker_before);
        // A new pod shows that the worker follows the restored cluster.
        cluster.kubectl("rollout restart deployment/web");
        cluster.await_workloads();
        cluster.resolves_a_service();
        cluster.stage("Done");
    });
}
