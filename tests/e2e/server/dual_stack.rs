//! Nodes whose kernel prefers a SLAAC address that the server does not know.

use super::*;
use crate::support::{eventually, sandboxed};

/// Starts w1, w2 and the server, whose name has both families. DNS knows only IPv4 for the machines.
fn start_lan<'a>(sandbox: &'a Sandbox, head: &str) -> (Vec<Host<'a>>, Daemon) {
    let hosts = sandbox.start_hosts(&["w1", "w2"]);
    sandbox.sh("ip address add 2001:db8:1::1/64 dev hub nodad
        printf '%s pxe.example.com\\n' 192.0.2.1 2001:db8:1::1 >> hosts");
    for (host, number) in hosts.iter().zip(1..) {
        host.sh(&format!(
            "ip address add 2001:db8:1::5054:ff:fe00:{number}/64 dev eth0 nodad; ip route add default via 2001:db8:1::1"
        ));
    }
    let head = head.replace("192.0.2.1", "pxe.example.com");
    sandbox.write("cluster.yaml", format!("{head}{HOSTS}"));
    let server = sandbox.start_server("");
    hosts.iter().for_each(|host| {
        let settings = sandbox.operate("settings w1").succeeds().stdout();
        sandbox.write(&format!("{}.yaml", host.name), settings);
    });
    (hosts, server)
}

/// Runs as w1, whichever host runs it.
fn node(host: &Host<'_>, seconds: u32) -> String {
    let name = &host.name;
    host.sh(&format!("mkdir -p {name}.root"));
    format!("glowplug node --config {name}.yaml --root {name}.root --timeout {seconds}")
}

#[test]
fn a_node_enrols_from_its_known_address_and_a_stranger_cannot() {
    sandboxed(|sandbox| {
        let (hosts, _server) = start_lan(sandbox, HEAD);
        let stranger = hosts[1].run(&node(&hosts[1], 1));
        stranger.refused_for("it comes from 2001:db8:1:0:5054:ff:fe00:2");
        hosts[0].sh(&node(&hosts[0], 60));
        let key = &sandbox.show("w1")["key"];
        assert_eq!(
            (&key["address"], &key["reason"]),
            (&json!("192.0.2.11"), &json!("by its address"))
        );
    });
}

#[test]
fn approve_all_admits_such_a_node() {
    sandboxed(|sandbox| {
        let (hosts, _server) = start_lan(sandbox, &HEAD.replace("admission: address\n", ""));
        let mut running = hosts[0].start("node", &node(&hosts[0], 120));
        eventually("the node to ask", || {
            (sandbox.show("w1")["state"] == "pending").then_some(())
        });
        sandbox.operate("approve --all").succeeds();
        assert!(running.child.wait().unwrap().success());
    });
}

#[test]
fn a_node_that_dns_does_not_know_proves_an_address_of_each_family() {
    sandboxed(|sandbox| {
        let ranges = "pod_cidr: 10.2.0.0/16,fd00:2::/56\nservice_cidr: 10.3.0.0/16,fd00:3::/112\n";
        let (hosts, _server) = start_lan(sandbox, &format!("{HEAD}{ranges}"));
        sandbox.write("hosts", sandbox.read("hosts").replace("w1.", "other."));
        let mut running = hosts[0].start("node", &node(&hosts[0], 120));
        eventually("the node to ask", || {
            (sandbox.show("w1")["state"] == "pending").then_some(())
        });
        sandbox.operate("approve w1").succeeds();
        assert!(running.child.wait().unwrap().success());
        let certificates = &sandbox.show("w1")["certificates"];
        has(certificates, "192.0.2.11");
        has(certificates, "2001:db8:1:0:5054:ff:fe00:1");
    });
}
