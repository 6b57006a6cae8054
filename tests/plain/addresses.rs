//! The machines' addresses, and the cluster's ranges.

use serde_json::{Value, json};

use crate::support::configs::{CLUSTER, render, source};
use crate::support::{Sandbox, in_folder};

fn worker_settings(sandbox: &Sandbox) -> Value {
    serde_saphyr::from_str(&source(sandbox, "worker-w1", "/etc/glowplug/node.yaml")).unwrap()
}

#[test]
fn pod_cidr_must_have_a_range_for_each_machine() {
    in_folder(|sandbox| {
        let dual = "service_cidr: 10.3.0.0/16,fd00:3::/112\npod_cidr: 10.2.0.0/16,fd00:2::";
        for (ranges, flags, cause) in [
            ("pod_cidr: 10.2.0.0/23", "", ""),
            (
                "pod_cidr: 10.2.0.0/24",
                "",
                "only 1 of the 2 machines, since each gets a /24; choose a /23",
            ),
            ("pod_cidr: 10.2.0.0/24", "node-cidr-mask-size: 25", ""),
            ("pod_cidr: 10.2.0.0/25", "node-cidr-mask-size-ipv4: 26", ""),
            ("pod_cidr: 10.2.0.0/24", "allocate-node-cidrs: false", ""),
            (
                "",
                "node-cidr-mask-size: 16",
                "only 1 of the 2 machines, since each gets a /16",
            ),
            ("", "node-cidr-mask-size: 15", "must be from /0 to /15"),
            ("", "node-cidr-mask-size: 33", "must be a prefix length"),
            ("", "node-cidr-mask-size-ipv6: 64", "would stop on"),
            (
                "",
                "node-cidr-mask-size: 25, node-cidr-mask-size-ipv4: 25",
                "would stop on",
            ),
            (
                &format!("{dual}/64"),
                "",
                "only 1 of the 2 machines, since each gets a /64",
            ),
            (&format!("{dual}/64"), "node-cidr-mask-size-ipv6: 80", ""),
            (
                &format!("{dual}/64"),
                "node-cidr-mask-size-ipv6: 81",
                "from /65 to /81",
            ),
            (
                &format!("{dual}/56"),
                "node-cidr-mask-size: 25",
                "would stop on",
            ),
        ] {
            let flags = format!("extra_args: {{kube_controller_manager: {{{flags}}}}}");
            let outcome = render(sandbox, &format!("{CLUSTER}{ranges}\n{flags}"), "--dry-run");
            match cause {
                "" => outcome.succeeds(),
                _ => outcome.refused_for(cause),
            };
        }
    });
}

#[test]
fn a_worker_knows_both_ranges_and_stays_out_of_them() {
    in_folder(|sandbox| {
        render(sandbox, CLUSTER, "").succeeds();
        let mut settings = worker_settings(sandbox);
        for (address, range) in [("10.2.0.7", "pod_cidr"), ("10.3.0.7", "service_cidr")] {
            settings["node_ip"] = json!(address);
            sandbox.write("node.yaml", settings.to_string());
            sandbox
                .run("mkdir -p root; glowplug node --config node.yaml --root root --dry-run")
                .refused_for(&format!("{range} 10."));
        }
    });
}

fn with_worker(top: &str, worker_keys: &str) -> String {
    let worker = format!("w1.example.com, {worker_keys}}}");
    CLUSTER.replace("W1.example.com}", &worker) + top
}

fn with_network(top: &str, network_keys: &str) -> String {
    with_worker(
        top,
        &format!("network: {{name_servers: [192.0.2.53, '2001:db8::53'], {network_keys}}}"),
    )
}

#[test]
fn a_fixed_address_is_the_node_ip_unless_the_default_route_may_be_elsewhere() {
    in_folder(|sandbox| {
        let dual = "service_cidr: fd00:3::/112,10.3.0.0/16\npod_cidr: fd00:2::/56,10.2.0.0/16";
        let storage = "vlans: {7: {addresses: 198.51.100.5/24}}";
        let routed = "vlans: {7: {addresses: 198.51.100.5/24, gateways: 198.51.100.1}}";
        for (cluster, node_ip) in [
            (
                with_network("", "addresses: 192.0.2.5/24"),
                json!(["192.0.2.5"]),
            ),
            (
                with_network("", "addresses: ['2001:db8::5/64', 192.0.2.5/24]"),
                json!(["192.0.2.5"]),
            ),
            (
                with_network("", &format!("addresses: 192.0.2.5/24, {storage}")),
                json!(["192.0.2.5"]),
            ),
            (
                with_network("", &format!("addresses: 192.0.2.5/24, {routed}")),
                json!(["198.51.100.5"]),
            ),
            (
                with_network("", &format!("addresses: dhcp, {storage}")),
                json!(null),
            ),
            (
                with_network(dual, "addresses: [192.0.2.5/24, '2001:db8::5/64']"),
                json!(["2001:db8::5", "192.0.2.5"]),
            ),
            (
                with_network(dual, "addresses: [192.0.2.5/24, auto6]"),
                json!(null),
            ),
            (
                with_worker(
                    "",
                    "kernel_args: ['ip=192.0.2.5:::24::eno1:none:192.0.2.53']",
                ),
                json!(["192.0.2.5"]),
            ),
            (
                with_worker(
                    "",
                    "kernel_args: ['ip=192.0.2.5:::24::eno1:none'], installer: flatcar",
                ),
                json!(null),
            ),
        ] {
            sandbox.sh("rm -rf out");
            render(sandbox, &cluster, "").succeeds();
            assert_eq!(worker_settings(sandbox)["node_ip"], node_ip, "{cluster}");
        }
    });
}

#[test]
fn a_forgotten_gateway_gets_a_warning() {
    in_folder(|sandbox| {
        for (gateways, is_missed) in [("[]", true), ("198.51.100.1", false)] {
            let network = format!("addresses: 198.51.100.5/24, gateways: {gateways}");
            let outcome = render(sandbox, &with_network("", &network), "--dry-run").succeeds();
            assert_eq!(
                outcome.stderr().contains("w1 has no route to 192.0.2.53"),
                is_missed
            );
        }
    });
}

#[test]
fn addresses_that_cannot_work_are_refused() {
    in_folder(|sandbox| {
        let fixed = "network: {addresses: 192.0.2.5/24}";
        let by_address = |cluster: String| cluster.replace("matchbox.example.com", "192.0.2.1");
        let hosts = "snippets: [{variant: flatcar, version: 1.0.0, storage: {files: [{path: /etc/hosts}]}}]";
        let cached = "cached_install: true\n";
        for (cluster, cause) in [
            (
                with_network("", "addresses: 10.3.0.5/24"),
                "service_cidr 10.3.0.0/16 contains 10.3.0.5",
            ),
            (
                with_network("", "addresses: dhcp, vlans: {7: {addresses: 10.2.0.5/24}}"),
                "pod_cidr 10.2.0.0/16 contains 10.2.0.5",
            ),
            (
                with_network("", "addresses: 10.0.0.5/8, gateways: 10.2.0.1"),
                "contains 10.2.0.1",
            ),
            (with_network("", "addresses: 192.0.2.255/24"), "broadcast"),
            (
                with_network("", "addresses: '2001:db8::5/64'"),
                "same family as service_cidr",
            ),
            (
                with_network("", "addresses: 192.0.2.5/24").replace(
                    "api_servers: [k8s.example.com]",
                    "master_address: '[2001:db8::1]:6443'",
                ),
                "same family as 2001:db8::1, the API",
            ),
            (
                CLUSTER.replace("k8s.example.com", "10.3.0.50"),
                "10.3.0.50, the address of the API",
            ),
            (
                CLUSTER.replace("matchbox.example.com", "10.2.0.9"),
                "the address of the boot server",
            ),
            (
                with_worker("", &format!("{fixed}, node_ip: 192.0.2.6")),
                "192.0.2.6 is not one of",
            ),
            (
                with_worker(hosts, fixed),
                "must look up matchbox.example.com",
            ),
            (
                by_address(with_worker("", fixed)),
                "unless you set cached_install",
            ),
            (
                by_address(with_worker(cached, fixed)),
                "must look up c1.example.com",
            ),
            (
                with_worker(
                    "",
                    "network: {addresses: 192.0.2.5/24, name_servers: 'fd00::53'}",
                ),
                "no name server that it can reach",
            ),
            (
                with_network("", "addresses: 192.0.2.5/24").replace("k8s.example.com", "192.0.2.5"),
                "could pose as that service",
            ),
        ] {
            render(sandbox, &cluster, "").refused_for(cause);
        }
        render(
            sandbox,
            &by_address(with_worker(&format!("{cached}{hosts}"), fixed)),
            "",
        )
        .succeeds();
    });
}

#[test]
fn what_a_running_cluster_may_rely_on_is_not_refused_or_changed() {
    in_folder(|sandbox| {
        let unit = "{path: /etc/systemd/network/00-eth0.network}";
        let snippets = format!(
            "snippets: [{{variant: flatcar, version: 1.0.0, storage: {{files: [{unit}]}}}}]"
        );
        render(
            sandbox,
            &with_network(&snippets, "addresses: 192.0.2.5/24"),
            "",
        )
        .succeeds();
        assert_eq!(worker_settings(sandbox)["node_ip"], json!(null));

        let overlapping = CLUSTER.replace("matchbox.example.com", "10.2.200.5");
        let warnings = render(sandbox, &overlapping, "").succeeds().stderr();
        assert!(warnings.contains("contains 10.2.200.5"), "{warnings}");

        let keys =
            "network: {addresses: 192.0.2.5/24}, kernel_args: glowplug.base-url=http://192.0.2.1/";
        let file = with_worker("", keys).replace("matchbox.example.com", "192.0.2.1");
        render(sandbox, &file.replace("k8s.example.com", "192.0.2.2"), "").succeeds();
    });
}
