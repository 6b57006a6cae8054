//! How a controller that glowplug-server manages decides to start its real etcd.

use super::configure;
use crate::controllers::{ETCDCTL, soon, start_etcd};
use crate::support::hosts::Host;
use crate::support::sandboxed;

const CLUSTER: &str = "cluster_name: mercury
server_address: 192.0.2.1
os_version: 9999.0.0
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73
admission: address
api_servers: [c1.example.com]
controllers:
- {name: c1, mac: '52:54:00:00:00:c1', domain: c1.example.com}
";

#[track_caller]
fn assert_etcd_waits(host: &Host<'_>, cause: &str) {
    let message = host.run("glowplug etcd join").fails(1, cause).stderr();
    for way_out in ["glowplug etcd restore", "glowplug etcd join --new"] {
        assert!(message.contains(way_out), "{message}");
    }
    host.sh("test ! -e /run/glowplug/etcd.env");
}

#[test]
fn a_new_controller_of_an_old_cluster_waits_for_a_restore_or_for_the_operator() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "c2"]);
        let [c1, c2] = hosts.first_chunk().unwrap();
        sandbox.write("cluster.yaml", CLUSTER);
        let server = sandbox.start_server("");
        configure(sandbox, c1);
        c1.sh("glowplug node");
        drop(server);
        assert_etcd_waits(c1, "the server cannot be asked");
        let _server = sandbox.start_server("");
        c1.sh("glowplug etcd join | grep 'new cluster'");
        let etcd = start_etcd(c1);
        soon(c1, &format!("{ETCDCTL} put key before"));
        c1.sh("glowplug etcd backup snapshot; glowplug node");
        drop(etcd);

        // c2 takes the place of c1, and has never seen it run.
        sandbox.edit_cluster("c1", "c2");
        configure(sandbox, c2);
        c2.sh("glowplug node");
        assert_etcd_waits(c2, "the server knows of a cluster");
        c2.sh("glowplug etcd join --new; glowplug etcd join | grep 'new cluster'");
        assert_etcd_waits(c2, "the server knows of a cluster");

        c2.sh("glowplug etcd restore snapshot; glowplug etcd join");
        let _etcd = start_etcd(c2);
        let get = format!(
            "{} get key --print-value-only",
            ETCDCTL.replace("//c1.", "//c2.")
        );
        assert_eq!(soon(c2, &get), "before\n");
    });
}
