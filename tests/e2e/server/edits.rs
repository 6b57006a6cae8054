//! An edit of the cluster file changes nothing on a running machine, and admits no unknown key.

use std::io::Write;

use super::*;
use crate::support::{eventually, sandboxed};

fn signs(key: &Key, number: u16, subject: [&str; 2], names: &[&str]) -> (u16, Value) {
    let body = signing(&request(subject, names));
    session(key, number).call(SIGN, &body).unwrap()
}

#[test]
fn a_machine_renews_its_old_names_until_a_rollout_gives_it_new_ones() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "master_address: c1.example.com:6443");
        let keys = [0, 1].map(enrolled);
        let serves = |name: &str| signs(&keys[0], 0, ["kube-apiserver", ""], &[name]).0 == 200;
        sandbox.edit_cluster("node_ip: 10.1.0.2", "node_ip: 10.1.0.9");
        sandbox.edit_cluster(
            "api_servers: [c1.example.com]",
            "api_servers: [k8s.example.com]",
        );
        sandbox.edit_cluster("c1.example.com:6443", "k8s.example.com:6443");
        assert!(renews(&keys[1], 1) && serves("k8s.example.com") && !serves("other.example.com"));
        sandbox
            .operate("rollout w1")
            .refused_for("the certificate of c1 lacks");

        let mut rollout = sandbox.start("rollout", "glowplug-server --state state rollout");
        let orders = [0, 1].map(|number| {
            let key = &keys[usize::from(number)];
            let order = eventually("its turn", || {
                Some(rollout::poll(key, number, Value::Null)).filter(Value::is_object)
            });
            rollout::finish(key, number, &order, "done");
            order
        });
        assert!(rollout.child.wait().unwrap().success());
        has(
            &orders[0]["settings"],
            r"former_api_names:\n- c1.example.com",
        );
        assert!(!renews(&keys[1], 1));
        assert!(
            !sandbox
                .operate("settings c1")
                .stdout()
                .contains("former_api_names")
        );
    });
}

#[test]
fn a_cancelled_reinstall_and_a_promotion_leave_a_workers_renewals_alone() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        let keys = [0, 1, 2].map(enrolled);
        sandbox.edit_cluster("node_ip: 10.1.0.3", "node_ip: 10.1.0.9");
        sandbox.operate("reinstall w2 --yes").succeeds();
        assert!(boot_script(&mac(2)).contains("install-id"));
        eventually("the boot", || {
            sandbox.show("w2")["detail"]
                .to_string()
                .contains("asked for")
                .then_some(())
        });
        sandbox.operate("reinstall w2 --cancel").succeeds();
        assert!(renews(&keys[2], 2));

        let file = sandbox.read("cluster.yaml");
        let promoted = file.replace(
            &format!("workers:\n{}", line(1)),
            &format!("{}workers:\n", line(1)),
        );
        sandbox.edit_cluster(
            &file,
            &promoted.replace("api_servers: [", "api_servers: [w1.example.com, "),
        );
        assert!(renews(&keys[1], 1));
        sandbox
            .operate("rollout c1")
            .refused_for("w1 still runs as a worker");
    });
}

#[test]
fn no_worker_gets_a_name_or_an_address_of_the_control_plane() {
    sandboxed(|sandbox| {
        for name in ["w1.example.com", "10.1.0.2"] {
            list(sandbox, 1, "");
            sandbox.sh(&format!(
                "sed -i 's/api_servers: ./&{name}, /' cluster.yaml"
            ));
            sandbox
                .operate("run cluster.yaml")
                .refused_for("could pose as that");
        }
        // DNS gives the API's name to w1's address, and w2's name to the controller's.
        sandbox.write(
            "hosts",
            "10.1.0.2 k8s.example.com\n10.1.0.1 c1.example.com w2.example.com\n",
        );
        sandbox.sh("mount --bind hosts /etc/hosts");
        list(sandbox, 2, "");
        sandbox.sh("sed -i 's/api_servers: ./&k8s.example.com, /; s/, node_ip: 10.1.0.[13]//' cluster.yaml");
        let _server = sandbox.start_server("");
        for (number, address) in [(1, "10.1.0.2"), (2, "10.1.0.1")] {
            let key = Key::generate();
            enrol(&key, number);
            sandbox
                .operate(&format!("approve w{number} --key {}", key.fingerprint))
                .succeeds();
            let subject = [
                &format!("system:kubelet:{}", domain(number)),
                "system:kubelets",
            ];
            refused(
                signs(&key, number, subject, &[address]),
                "belongs to the API or to a controller",
            );
            assert_eq!(signs(&key, number, subject, &[&domain(number)]).0, 200);
        }
    });
}

#[test]
fn a_file_that_is_still_being_written_is_not_loaded() {
    sandboxed(|sandbox| {
        list(sandbox, 1, "");
        let file = sandbox.read("cluster.yaml").replace(&line(1), "- name: w1\n  mac: '52:54:00:01:00:01'\n  domain: w1.example.com\n  node_ip: 10.1.0.2\n");
        let last_line = "  admission: approve\n";
        sandbox.write("cluster.yaml", format!("{file}{last_line}"));
        let server = sandbox.start_server("");
        let mut writer = std::fs::File::create(sandbox.path("cluster.yaml")).unwrap();
        writer.write_all(file.as_bytes()).unwrap();
        let is_reported = || {
            sandbox
                .read("server.log")
                .contains("is still being written")
                .then_some(())
        };
        eventually("the report", is_reported);
        assert_eq!(enrol(&Key::generate(), 1)["state"], "pending");
        drop(server);
        let _server = sandbox.start_server("");
        assert_eq!(enrol(&Key::generate(), 1)["state"], "pending");

        drop(writer);
        eventually("the edit", || {
            sandbox
                .read("server.log")
                .contains("reloaded")
                .then_some(())
        });
        enrolled(1);
    });
}

#[test]
fn the_last_good_file_and_what_it_names_stay_in_force_across_a_restart() {
    sandboxed(|sandbox| {
        sandbox.write("motd", "first\n");
        sandbox.write("motd.bu", "variant: flatcar\nversion: 1.0.0\nstorage: {files: [{path: /etc/motd, contents: {local: motd}}]}\n");
        sandbox.write(
            "extra.yaml",
            "{apiVersion: v1, kind: Namespace, metadata: {name: extra}}\n",
        );
        let server = start(
            sandbox,
            1,
            "snippets: [motd.bu]\nextra_manifests: [extra.yaml]",
        );
        let key = enrolled(1);
        let config = || {
            plain(
                &format!("/ignition?mac={}&os=installed", mac(0)),
                &Value::Null,
            )
        };
        // A file that a snippet embeds is watched too.
        sandbox.write("motd", "second\n");
        let before = eventually("the edit", || {
            Some(config()).filter(|(_, config)| config.to_string().contains("second"))
        });
        drop(server);

        sandbox.sh("rm motd motd.bu extra.yaml; echo 'node_lables: [a=b]' >> cluster.yaml");
        let server = sandbox.start_server("");
        assert!(renews(&key, 1));
        assert_eq!(config(), before);
        assert!(sandbox.operate("machines").stderr().contains("node_lables"));
        sandbox
            .operate("reinstall w1 --yes")
            .refused_for("fix the cluster file");
        drop(server);

        // Starting with another file, or with another cluster's file, is a mistake in the command.
        sandbox
            .run("cp cluster.yaml other.yaml; glowplug-server run other.yaml --state state")
            .refused_for("node_lables");
        list(sandbox, 1, "");
        sandbox.sh("sed -i s/mercury/venus/ cluster.yaml");
        sandbox
            .operate("run cluster.yaml")
            .refused_for("the state folder is mercury's");
    });
}

#[test]
fn a_machine_that_left_the_file_stays_visible_until_it_is_retired() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        let key = enrolled(1);
        assert!(renews(&key, 1));
        sandbox.edit_cluster(&(line(1) + &line(2)), "  []\n");
        let rows = sandbox.ask_server("machines");
        assert_eq!(rows.as_array().unwrap().len(), 2);
        assert_eq!(
            (&rows[1]["name"], &rows[1]["needs_attention"]),
            (&json!("w1"), &json!(true))
        );
        has(&rows[1]["detail"], "it has left the cluster file");
        assert!(!renews(&key, 1));
        let namesake = line(7).replace(&domain(7), &domain(1));
        sandbox.edit_cluster("  []\n", &namesake);
        assert!(boot_script(&mac(7)).contains("w1 still runs as w1.example.com"));
        sandbox.edit_cluster(&namesake, &line(1));
        assert!(renews(&key, 1));
        sandbox.edit_cluster(&line(1), "  []\n");
        sandbox.operate("retire w1 --yes").succeeds();
        assert_eq!(sandbox.ask_server("machines")[1]["state"], "retired");
    });
}

#[test]
fn render_and_the_server_agree_on_what_each_edit_takes() {
    sandboxed(|sandbox| {
        let _server = start(
            sandbox,
            1,
            "kubernetes_version: v1.34.3\nnetworking: none\ninstall_disk: /dev/sda\nencrypt_secrets: true",
        );
        let (_keys, base) = ([0, 1].map(enrolled), sandbox.read("cluster.yaml"));
        let render = |file: &str, flag: &str| {
            let signers = "matchbox_http_endpoint: http://m\ncfssl: {servers: ['ca:1']}\netcd_cfssl: {servers: ['ca:2']}";
            sandbox.write(
                "matchbox.yaml",
                file.replace("admission: address", "")
                    .replace("server_address: 192.0.2.1", signers),
            );
            sandbox.sh(&format!(
                "glowplug render matchbox.yaml -o out {flag} | sed -n 's/^c1: takes //p'"
            ))
        };
        render(&base, "");
        let snippet = "[{variant: flatcar, version: 1.0.0, storage: {files: [{path: /etc/a}]}}]";
        for (edit, expected) in [
            ("node_labels: [a=b]", "a rollout"),
            ("kubelet_config: {maxPods: 7}", "a rollout"),
            ("kubernetes_version: v1.35.0", "a rollout"),
            ("kubernetes_version: v1.36.0", "a new cluster"),
            ("kubernetes_version: v1.34.2", "a new cluster"),
            ("encrypt_secrets: read", "a rollout"),
            ("encrypt_secrets: false", "a new cluster"),
            ("pod_cidr: 10.4.0.0/16", "a new cluster"),
            ("service_cidr: 10.3.0.0/16", "a rollout"),
            ("service_cidr: 10.9.0.0/16", "a new cluster"),
            ("cluster_domain_suffix: other.local", "a new cluster"),
            ("api_servers: [k8s.example.com]", "a rollout"),
            ("networking: flannel", "a rollout"),
            ("networking: cilium", "a rollout"),
            (
                "kernel_args: [intel_iommu=on, glowplug.keep-partition=data]",
                "nothing",
            ),
            ("kernel_args: ['ip=eth0:dhcp']", "a rollout"),
            ("keep_partitions: [data]", "nothing"),
            ("download_protocol: http", "nothing"),
            ("cached_install: true", "nothing"),
            ("installer: flatcar", "nothing"),
            ("install_disk: auto", "nothing"),
            ("install_disk: /dev/sdb", "a reinstall"),
            ("root_mirror: /dev/sdb", "a reinstall"),
            ("os_version: 9998.0.0", "a rollout"),
            ("os_channel: flatcar-beta", "a rollout"),
            ("oem_type: vmware", "a reinstall"),
            (
                "ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIPa5uKa1e2/Qc5FDonqxFwWb5weSSvYA7Lj0dt1ZNKpk",
                "a rollout",
            ),
            ("proxy: {http: 'http://proxy:3128'}", "a rollout"),
            (&format!("snippets: {snippet}"), "a rollout"),
            (
                "snippets: [{variant: flatcar, version: 1.0.0, storage: {filesystems: [{device: /dev/sdb, format: ext4}]}}]",
                "a reinstall",
            ),
        ] {
            let key = format!("{}:", edit.split(':').next().unwrap());
            let others = base.lines().filter(|line| !line.starts_with(&key));
            let file = format!("{}\n{edit}\n", Vec::from_iter(others).join("\n"));
            sandbox.write("cluster.yaml", &file);
            let plan = sandbox.operate("rollout c1 --dry-run");
            assert!(
                !plan.stderr().contains("fix the cluster file"),
                "{}",
                plan.stderr()
            );
            let of_server = match plan.stdout() {
                _ if !plan.output.status.success() => "a new cluster",
                lines if lines.contains("needs reinstall") => "a reinstall",
                lines if lines.starts_with("c1: ") => "a rollout",
                _ => "nothing",
            };
            let of_render = Some(render(&file, "--dry-run")).filter(|output| !output.is_empty());
            assert_eq!(
                (of_server, of_render.as_deref().unwrap_or("nothing")),
                (expected, expected),
                "{edit}"
            );
            assert_eq!(
                plan.stderr().contains("kernel_arguments"),
                edit.starts_with("kernel_args")
            );
        }
    });
}
