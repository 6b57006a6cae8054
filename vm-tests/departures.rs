//! A controller and a dead worker are removed from a cluster with real pods.

use crate::cluster::{Cluster, NEW};
use crate::nodes::{start_site, within};
use crate::support::sandboxed;

#[test]
fn a_live_controller_and_a_dead_worker_leave_no_node_member_or_pod() {
    sandboxed(|sandbox| {
        let _site = start_site(sandbox);
        let mut cluster = Cluster::install(sandbox, &["c1", "c2", "c3", "w1"], NEW, |file| file);
        cluster.kubectl("apply -f web.yaml");
        cluster.await_workloads();
        cluster.await_members();
        let members = |cluster: &Cluster<'_>| {
            cluster.nodes[0]
                .sh("/opt/bin/glowplug etcd members | tail -n +2 | cut -c-2 | sort | xargs")
        };

        cluster.stage("Removing c3");
        within(120, || sandbox.operate("remove c3 --yes"));
        assert_eq!(members(&cluster), "c1 c2");
        cluster.nodes[2]
            .sh("systemctl start kubelet etcd-member; ! systemctl is-active kubelet etcd-member");
        sandbox.operate("remove c2 --yes").refused_for("quorum");

        cluster.stage("Removing w1, which has lost its power");
        cluster.nodes[3].cut_power();
        sandbox.operate("remove w1 --yes").succeeds();
        assert_eq!(
            cluster.each("nodes", ".metadata.name"),
            ["c1.example.com", "c2.example.com"]
        );
        cluster.stage("Done");
    });
}
