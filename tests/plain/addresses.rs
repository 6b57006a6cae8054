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
                "a /24 for 1 of the 2 machines; choose a /23",
            ),
            ("pod_cidr: 10.2.0.0/24", "node-cidr-mask-size: 25", ""),
            ("pod_cidr: 10.2.0.0/25", "node-cidr-mask-size-ipv4: 26", ""),
            ("pod_cidr: 10.2.0.0/24", "allocate-node-cidrs: false", ""),
            ("", "node-cidr-mask-size: 16", "a /16 for 1 of the 2"),
            ("", "node-cidr-mask-size: 15", "must be from /0 to /15"),
            ("", "node-cidr-mask-size: 33", "must be a prefix length"),
            ("", "node-cidr-mask-size-ipv6: 64", "would stop on"),
            (
                "",
                "node-cidr-mask-size: 25, node-cidr-mask-size-ipv4: 25",
                "would stop on",
            ),
            (&format!("{dual}/64"), "", "a /64 for 1 of the 2"),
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
