//! `check`, `plan` and `schema`.

use super::*;
use crate::support::{checkout, sandboxed};

#[test]
fn check_needs_nothing_but_the_file_and_names_each_mistakes_line() {
    sandboxed(|sandbox| {
        list(sandbox, 2, "");
        sandbox.sh("cp $(command -v glowplug-server) .; chmod a+rx .");
        let check =
            || sandbox.run("unshare -n setpriv --reuid 65534 ./glowplug-server check cluster.yaml");
        assert_eq!(
            check().succeeds().stdout(),
            "cluster.yaml is valid: the cluster mercury, with 3 machine(s)\n"
        );
        let file = sandbox.read("cluster.yaml").replace(&mac(2), "nonsense");
        sandbox.write("cluster.yaml", file + "node_lables: [a=b]\n");
        let message = check().refused_for("line 12: workers[1].mac").stderr();
        assert!(message.contains("line 13: node_lables"), "{message}");
    });
}

#[test]
fn the_server_needs_no_ssh_key() {
    sandboxed(|sandbox| {
        list(sandbox, 3, "");
        sandbox.sh(
            "sed -i -e /^ssh_authorized_key/d -e 's/name: w2,/& ssh_authorized_key: [],/' \
            -e 's/name: w3,/& os: fedora-atomic, os_version: 27, install_disk: sda,/' cluster.yaml",
        );
        let _server = sandbox.start_server("");
        let fetch = |path: &str, number: u16, stage: &str| {
            let url = format!("127.0.0.1:8080/{path}?mac={}{stage}", mac(number));
            sandbox.sh(&format!("curl -fsS '{url}' > config"));
            assert!(!sandbox.read("config").contains("ssh-ed25519"));
        };
        for (number, stage) in [(1, ""), (1, "&os=installed"), (2, "&os=installed")] {
            fetch("ignition", number, stage);
            sandbox.sh("ignition-validate config");
        }
        fetch("generic", 3, "&os=installed");
        sandbox.sh("cloud-init schema -c config");
    });
}

#[test]
fn a_mistake_at_the_top_of_the_file_is_not_also_blamed_on_a_class() {
    sandboxed(|sandbox| {
        list(
            sandbox,
            1,
            "pod_cidr: 10.2.0.0\nclasses: {large: {system_reserved_cpu: 1}}",
        );
        let check = sandbox.run("glowplug-server check cluster.yaml");
        let message = check.refused_for("is not a CIDR").stderr();
        assert!(!message.contains("classes"), "{message}");
    });
}

#[test]
fn wait_knows_a_machine_that_was_added_just_before() {
    sandboxed(|sandbox| {
        list(sandbox, 1, "");
        let _server = sandbox.start_server("");
        list(sandbox, 2, "");
        sandbox
            .operate("wait w2 --timeout 0")
            .fails(1, "w2: expected");
    });
}

#[test]
fn plan_says_what_a_file_would_take_and_changes_nothing() {
    sandboxed(|sandbox| {
        list(sandbox, 3, "kubernetes_version: v1.34.3");
        let _server = sandbox.start_server("--listen 127.0.0.1:9080");
        let keys = [0, 1, 2].map(enrolled);
        let plan = |edits: &[(&str, &str)]| {
            let edit = |file: String, (old, new): &(&str, &str)| file.replace(old, new);
            sandbox.write(
                "next.yaml",
                edits.iter().fold(sandbox.read("cluster.yaml"), edit),
            );
            sandbox.operate("plan next.yaml")
        };
        assert_eq!(plan(&[]).succeeds().stdout(), "no machine would change\n");
        let state = || ["machines", "events"].map(|command| sandbox.ask_server(command));
        let before = state();

        let edits = [
            ("v1.34.3", "v1.35.0"),
            ("name: w1,", "name: w1, install_disk: /dev/sdb,"),
            (&line(2), &line(4)),
        ];
        let waits = "its install waits: its kubelet, v1.35.0, would be newer than the API server on c1, v1.34.3; roll out to the controllers first";
        assert_eq!(
            plan(&edits).succeeds().stdout(),
            format!(
                "w2: leaves the cluster file, and gets no more certificates\nw4: is new\nw4: {waits}\nw3: {waits}\n\
                 c1: kubernetes_version v1.34.3 to v1.35.0\nw1: kubernetes_version v1.34.3 to v1.35.0\n\
                 w1: needs reinstall for install_disk, which a rollout cannot change\n"
            )
        );
        plan(&[("v1.34.3", "v1.36.0")]).refused_for("skips a minor version");
        plan(&[("mercury", "venus")]).refused_for("the state folder is mercury's");
        assert_eq!(state(), before);
        assert!(renews(&keys[2], 2));
    });
}

#[test]
fn a_validator_accepts_good_files_by_the_schema_and_refuses_mistakes() {
    sandboxed(|sandbox| {
        sandbox.sh("glowplug-server schema > schema.json");
        let is_valid = |path: &str| {
            let script = "import json, sys, jsonschema, yaml; jsonschema.validate(yaml.safe_load(open(sys.argv[1])), json.load(open('schema.json')))";
            let ran = sandbox.run(&format!("/usr/bin/python3 -c \"{script}\" {path}"));
            assert!(
                ran.output.status.success() || ran.stderr().contains("ValidationError"),
                "{}",
                ran.stderr()
            );
            ran.output.status.success()
        };
        for path in [
            "docs/examples/fleet/cluster.yaml",
            "vm-tests/pods/cluster.yaml",
        ] {
            assert!(is_valid(&format!("{}/{path}", checkout())), "{path}");
        }
        list(sandbox, 1, "");
        let good = sandbox.read("cluster.yaml");
        for (old, new, expected) in [
            (
                "admission: address",
                "admission: Address\nx-anchor: 1\ndefaults: 2\nproxy:\nnode_labels: a=b",
                true,
            ),
            (
                "admission: address",
                "classes: {big: {install_disk: /dev/sdb}, none: }",
                true,
            ),
            ("admission: address", "admission: adress", false),
            ("admission: address", "admision: address", false),
            ("admission: address", "kubelet_config: [a]", false),
            (
                "admission: address",
                "classes: {big: {pod_cidr: 10.4.0.0/16}}",
                false,
            ),
            ("name: w1,", "name: w1, service_cidr: 10.9.0.0/16,", false),
            ("name: w1,", "", false),
        ] {
            sandbox.write("next.yaml", good.replace(old, new));
            let by_check = sandbox
                .run("glowplug-server check next.yaml")
                .output
                .status
                .success();
            assert_eq!(
                (is_valid("next.yaml"), by_check),
                (expected, expected),
                "{new}"
            );
        }
        let schema: Value = serde_json::from_str(&sandbox.read("schema.json")).unwrap();
        assert_eq!(
            schema["properties"]["admission"]["description"],
            "How the server decides to trust a machine's key. Default: `approve`."
        );
    });
}
