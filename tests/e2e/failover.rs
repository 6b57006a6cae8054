//! The API stays reachable when a controller is lost. The benchmark `failover` times the same faults.

use crate::controllers::{KUBECTL, soon};
use crate::support::failover::{
    BALANCER, CURL, Rack, VIRTUAL_ADDRESSES, await_exit, with_one_holder,
};
use crate::support::{Sandbox, eventually, sandboxed};

#[test]
fn the_balancer_and_the_virtual_address_outlive_each_kind_of_fault() {
    sandboxed(|sandbox| {
        let mut rack = Rack::start(sandbox);
        let processes = Vec::from_iter(
            rack.controllers
                .iter()
                .map(|controller| controller.host.process()),
        );
        with_one_holder(
            || processes.clone(),
            &VIRTUAL_ADDRESSES,
            || {
                add_ons_wait_for_every_node_to_have_a_balancer(&rack);
                a_silent_controller_loses_its_connections_and_its_address(&mut rack);
                the_kernel_takes_the_address_from_a_holder_that_hangs(&mut rack);
                a_clean_stop_releases_the_address(&mut rack, sandbox);
                the_balancer_restarts_without_dns_and_follows_its_list(&mut rack, sandbox);
            },
        );
    });
}

fn add_ons_wait_for_every_node_to_have_a_balancer(rack: &Rack<'_>) {
    let c1 = &rack.controllers[0].host;
    let applied = || {
        soon(c1, "glowplug apply");
        soon(
            c1,
            &format!(
                "{KUBECTL} -n kube-system get configmap/kubeconfig-in-cluster daemonset/flannel -o json"
            ),
        )
    };
    soon(
        c1,
        &format!(
            r#"echo '{{"apiVersion": "v1", "kind": "Node", "metadata": {{"name": "old"}}}}' | {KUBECTL} apply -f -
            echo '{{"apiVersion": "v1", "kind": "Node", "metadata": {{"name": "dead"}},
                "status": {{"conditions": [{{"type": "Ready", "status": "Unknown"}}]}}}}' | {KUBECTL} apply -f -"#
        ),
    );
    let objects = applied();
    assert!(
        objects.contains("https://c1.example.com:6443") && !objects.contains("7445"),
        "{objects}"
    );

    let flags = rack
        .worker
        .sh("cat /etc/kubernetes/config/kubelet.env /var/lib/kubelet/kubeconfig");
    assert!(
        flags.contains("glowplug/balancer=true") && flags.contains(BALANCER),
        "{flags}"
    );
    soon(
        c1,
        &format!("{KUBECTL} label --overwrite node old glowplug/balancer=true"),
    );
    let objects = applied();
    assert!(
        objects.contains(BALANCER) && objects.contains(r#""value": "7445""#),
        "{objects}"
    );
}

fn a_silent_controller_loses_its_connections_and_its_address(rack: &mut Rack<'_>) {
    let (mut watch, serving) = rack.watch();
    rack.silence(serving);
    await_exit(&mut watch);
    rack.await_answers();
    for address in VIRTUAL_ADDRESSES {
        rack.holder(address, Some(serving));
    }
    rack.repair();
}

fn the_kernel_takes_the_address_from_a_holder_that_hangs(rack: &mut Rack<'_>) {
    for address in VIRTUAL_ADDRESSES {
        let hung = rack.holder(address, None);
        // This entry never expires in the test's time, so only an announcement can correct it.
        let mac = rack.controllers[hung]
            .host
            .sh("ip -br link show eth0 | awk '{print $3}'");
        rack.worker.sh(&format!(
            "ip ntable change name {} dev eth0 base_reachable 3600000
            ip neighbour replace {address} lladdr {mac} dev eth0 nud reachable",
            if address.contains(':') {
                "ndisc_cache"
            } else {
                "arp_cache"
            }
        ));
        rack.signal(&rack.controllers[hung].vip, "STOP");
        rack.holder(address, Some(hung));
        assert!(!rack.holds(hung, address));
        rack.await_answers();
        rack.signal(&rack.controllers[hung].vip, "CONT");
    }
}

fn a_clean_stop_releases_the_address(rack: &mut Rack<'_>, sandbox: &Sandbox) {
    let address = VIRTUAL_ADDRESSES[0];
    let stopped = rack.holder(address, None);
    // This client keeps its connection open, and sends nothing more.
    let watch =
        format!("{CURL} -N 'https://{address}:6443/api/v1/services?watch=1&resourceVersion=0'");
    let mut watch = rack.worker.start("idle", &watch);
    let has_begun = || sandbox.read("w1-idle.log").contains("ADDED");
    eventually("the watch", || has_begun().then_some(()));
    rack.signal(&rack.controllers[stopped].vip, "TERM");
    await_exit(&mut watch);
    let mut vip = rack.controllers[stopped].vip.take().unwrap();
    assert!(await_exit(&mut vip).success() && !rack.holds(stopped, address));

    // An API server that shuts down gives up the address and the new connections while it still serves.
    let leaving = rack.holder(address, Some(stopped));
    rack.signal(&rack.controllers[leaving].api_server, "TERM");
    assert_ne!(rack.holder(address, Some(leaving)), stopped);
    let log = format!("{}-glowplug-vip.log", rack.controllers[leaving].host.name);
    let log = sandbox.read(&log);
    assert!(
        log.contains(&format!("gave up {address}")) && !log.contains("cannot be held back"),
        "{log}"
    );
    rack.controllers[leaving].api_server = None;
    rack.repair();
}

fn the_balancer_restarts_without_dns_and_follows_its_list(rack: &mut Rack<'_>, sandbox: &Sandbox) {
    let (mut watch, _) = rack.watch();
    rack.signal(&rack.balancer, "TERM");
    assert!(await_exit(&mut rack.balancer.take().unwrap()).success());
    await_exit(&mut watch);

    // Only the third controller is listed by its address.
    sandbox.write("no-hosts", "");
    rack.worker
        .sh("mount --bind no-hosts /etc/hosts; ip route add unreachable 192.0.2.13");
    rack.repair();
    rack.worker
        .run("glowplug balance")
        .refused_for("another balancer");

    let (mut watch, _) = rack.watch();
    rack.worker.sh("ip route delete unreachable 192.0.2.13; echo https://192.0.2.13:6443 > /etc/kubernetes/config/api-backends");
    await_exit(&mut watch);
    eventually("the new list", || (rack.watch().1 == 2).then_some(()));
    soon(
        &rack.worker,
        &format!("{CURL} -m 5 https://{BALANCER}/version"),
    );
}
