//! `glowplug-server import`: what it takes from a state, and what it refuses.

use serde_json::{Value, json};

use crate::support::typhoon::{ISSUER, REGISTRY_SNIPPET, mac};
use crate::support::{Sandbox, sandboxed};

fn find<'a>(state: &'a mut Value, kind: &str, name: &str) -> &'a mut Value {
    let mut resources = state["resources"].as_array_mut().unwrap().iter_mut();
    let resource = resources.find(|resource| resource["type"] == kind && resource["name"] == name);
    &mut resource.unwrap()["instances"]
}

/// Converts a state to the format of `terraform show -json`.
fn shown(state: &Value) -> Value {
    let module = |resource: &Value| {
        let instances = resource["instances"].as_array().unwrap().iter();
        let resources: Vec<_> = instances
            .map(|instance| json!({"type": resource["type"], "name": resource["name"], "values": instance["attributes"]}))
            .collect();
        json!({"address": resource["module"], "resources": resources})
    };
    let modules: Vec<_> = state["resources"]
        .as_array()
        .unwrap()
        .iter()
        .map(module)
        .collect();
    json!({"format_version": "1.0", "values": {"outputs": state["outputs"], "root_module": {"child_modules": modules}}})
}

fn forget(sandbox: &Sandbox) {
    sandbox.sh("rm -r state cluster.yaml");
}

#[test]
fn both_forms_of_a_state_give_one_file_and_the_same_keys() {
    sandboxed(|sandbox| {
        let mut state = sandbox.make_typhoon();
        let output = sandbox.import(&shown(&state)).succeeds().stdout();
        assert!(
            output.contains("CoreDNS") && !output.contains("ASSUMED"),
            "{output}"
        );
        let first = sandbox.read("cluster.yaml");
        forget(sandbox);
        sandbox.import(&state).succeeds();
        assert_eq!(sandbox.read("cluster.yaml"), first);
        let file = sandbox.yaml("cluster.yaml");
        for (pointer, value) in [
            ("/master_address", json!("k8s.example.com:6443")),
            ("/kubernetes_version", json!("v1.34.3")),
            ("/etcd_version", json!("v3.5.32")),
            ("/pod_cidr", json!("10.40.0.0/14")),
            ("/service_cidr", json!("10.3.0.0/20")),
            ("/service_account_issuer", json!(ISSUER)),
            ("/extra_args/kube_proxy/proxy-mode", json!("ipvs")),
            ("/kernel_args", json!(["console=ttyS0,115200n8"])),
            ("/classes/snippet-1/snippets/0", json!(REGISTRY_SNIPPET)),
            (
                "/workers/1/classes",
                json!(["typhoon", "worker", "snippet-1"]),
            ),
            ("/install_disk", json!("/dev/sda")),
            ("/workers/1/install_disk", json!("/dev/nvme0n1")),
            ("/workers/1/node_taints", json!(["gpu=yes:NoSchedule"])),
        ] {
            assert_eq!(file.pointer(pointer), Some(&value), "{pointer} in {first}");
        }
        assert!(first.contains("max_user_watches") && !first.contains("PRIVATE"));
        sandbox.sh("glowplug-server --state state kubeconfig | sed -n 's/.*client-certificate-data: //p' | base64 -d | openssl verify -CAfile typhoon/kube-ca.crt");
        sandbox.import(&state).refused_for("exists");
        sandbox
            .operate("import terraform.tfstate -o other.yaml")
            .refused_for("holds a state");

        // Another cluster has machines of the same names, on other disks.
        forget(sandbox);
        let other = state["resources"].to_string().replace("mercury", "venus");
        let other: Vec<Value> = serde_json::from_str(&other.replace("sda", "sdz")).unwrap();
        let mut both = state.clone();
        both["resources"].as_array_mut().unwrap().extend(other);
        sandbox.import(&both).refused_for("with --module");
        sandbox
            .operate("import terraform.tfstate -o cluster.yaml --module mercury")
            .succeeds();
        assert_eq!(sandbox.read("cluster.yaml"), first);

        forget(sandbox);
        state["outputs"] = json!({});
        let array = "variant: flatcar\nversion: 1.0.0\nstorage: {raid: [{name: a, level: raid1, devices: [/dev/sdb, /dev/sdc]}]}";
        let secret = "variant: flatcar\nversion: 1.0.0\npasswd: {users: [{name: core, password_hash: $6$hunter2}]}";
        find(&mut state, "ct_config", "worker")[0]["attributes"]["snippets"] =
            json!([secret, array]);
        let output = sandbox.import(&state).succeeds().stdout();
        for note in [
            "pod_cidr is not in the state, so 10.20.0.0/14 is ASSUMED",
            "10.3.0.0/16 is ASSUMED",
            "w1: snippet 1 is left out",
            "w1: snippet 2 makes an array",
        ] {
            assert!(output.contains(note), "{output}");
        }
        assert!(!(output + &sandbox.read("cluster.yaml")).contains("hunter2"));
    });
}

#[test]
fn a_state_that_is_foreign_or_incomplete_or_at_odds_leaves_nothing() {
    type Edit = fn(&mut Value);
    fn swap_key(state: &mut Value, name: &str) {
        let other = find(state, "tls_private_key", "admin")[0]["attributes"].clone();
        find(state, "tls_private_key", name)[0]["attributes"]["private_key_pem"] =
            other["private_key_pem"].clone();
    }
    fn drop_kinds(state: &mut Value, start: &str) {
        let resources = state["resources"].as_array_mut().unwrap();
        resources.retain(|resource| !resource["type"].as_str().unwrap().starts_with(start));
    }
    let edits: [(Edit, &str); 11] = [
        (
            |state| {
                *state = state
                    .to_string()
                    .replace("kubelet:v1.34", "kubelet:v1.26")
                    .parse()
                    .unwrap()
            },
            "1.27 or later",
        ),
        (|state| *state = json!([1]), "not a state of Terraform"),
        (|state| state["planned_values"] = json!({}), "is a plan"),
        (|state| drop_kinds(state, "tls_"), "another module"),
        (|state| drop_kinds(state, "matchbox_"), "bare-metal module"),
        (|state| swap_key(state, "kube-ca"), "kube-ca does not match"),
        (|state| swap_key(state, "peer"), "peer does not match"),
        (
            |state| swap_key(state, "service-account"),
            "does not match its public key",
        ),
        (
            |state| *find(state, "tls_private_key", "etcd-ca") = json!([]),
            "etcd-ca is missing",
        ),
        (
            |state| *find(state, "matchbox_group", "worker") = json!([]),
            "no group has the profile",
        ),
        (
            |state| {
                for (kind, name) in [
                    ("matchbox_group", "controller"),
                    ("matchbox_profile", "controllers"),
                ] {
                    find(state, kind, name).as_array_mut().unwrap().pop();
                }
            },
            "etcd's certificate is for",
        ),
    ];
    sandboxed(|sandbox| {
        let whole = sandbox.make_typhoon();
        for (edit, cause) in edits {
            let mut state = whole.clone();
            edit(&mut state);
            let output = sandbox.import(&state).refused_for(cause).stderr();
            assert!(!output.contains("MII"), "{output}");
            assert_eq!(sandbox.sh("ls -A | xargs"), "terraform.tfstate typhoon");
        }
    });
}

#[test]
fn an_imported_machine_is_erased_only_by_a_reinstall() {
    sandboxed(|sandbox| {
        sandbox.import(&sandbox.make_typhoon()).succeeds();
        sandbox
            .run("glowplug-server run cluster.yaml --state elsewhere")
            .refused_for("name the folder that import");
        let _server = sandbox.start_server("");
        let boots_disk = |mac: &str| {
            let script = sandbox.sh(&format!("curl -s '127.0.0.1:8080/ipxe?mac={mac}'"));
            script.contains("exit")
        };
        assert!(boots_disk(&mac("c1")) && boots_disk(&mac("w1")));
        assert_eq!(sandbox.show("w1")["state"], "imported");
        sandbox.edit_cluster(&mac("w1"), "52:54:00:00:00:99");
        assert!(boots_disk("52:54:00:00:00:99"));

        sandbox.operate("reinstall c1 --yes").succeeds();
        assert!(!boots_disk(&mac("c1")));
        sandbox
            .operate("reinstall c2 --yes")
            .refused_for("c1 is due for a reinstall");
        sandbox.operate("reinstall c1 --cancel").succeeds();
        assert!(boots_disk(&mac("c1")) && sandbox.show("c1")["state"] == "imported");
        sandbox.operate("reinstall c2 --yes").succeeds();
        let file = sandbox.read("cluster.yaml");
        for (text, cause) in [
            (
                file.replace("kubelet_bootstrap: true", ""),
                "keep kubelet_bootstrap",
            ),
            (file + "encrypt_secrets: true\n", "could not read encrypted"),
        ] {
            sandbox.write("cluster.yaml", text);
            crate::support::eventually(cause, || {
                sandbox.read("server.log").contains(cause).then_some(())
            });
        }
    });
}

#[test]
fn a_machine_of_fedora_coreos_keeps_its_stream_version_and_disk() {
    sandboxed(|sandbox| {
        let mut state = sandbox.make_typhoon();
        let resources = state["resources"].as_array_mut().unwrap().iter_mut();
        let instances =
            resources.flat_map(|resource| resource["instances"].as_array_mut().unwrap());
        for profile in instances
            .map(|instance| &mut instance["attributes"])
            .filter(|attributes| attributes["name"] == "mercury-install-w1")
        {
            profile["raw_ignition"] = "".into();
            profile["args"] = json!([
                "initrd=main",
                "coreos.live.rootfs_url=http://192.0.2.1:8080/assets/fedora-coreos/fedora-coreos-44.20260707.2.1-live-rootfs.x86_64.img",
                "coreos.inst.install_dev=sdc",
                "coreos.inst.ignition_url=http://192.0.2.1:8080/ignition?uuid=${uuid}&mac=${mac:hexhyp}",
            ]);
        }
        sandbox.import(&state).succeeds();
        let file = sandbox.yaml("cluster.yaml");
        let settings = [
            "os",
            "os_stream",
            "os_version",
            "install_disk",
            "cached_install",
        ]
        .map(|key| &file["workers"][0][key]);
        assert_eq!(
            json!(settings),
            json!(["fedora-coreos", "testing", "44.20260707.2.1", "sdc", true])
        );
        assert!(file["os"].is_null());
    });
}
