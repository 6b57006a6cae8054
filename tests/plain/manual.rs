//! The manual against the product: its examples work, and it names every flag.

use crate::support::configs::first_yaml;
use crate::support::{checkout, in_folder};

#[test]
fn every_flag_is_named() {
    in_folder(|sandbox| {
        // The generated command pages name every flag by construction, so they do not count.
        let manual = sandbox.sh(&format!(
            "find {}/docs -name '*.md' ! -name 'glowplug*.md' -exec cat {{}} +",
            checkout()
        ));
        let flags = sandbox.sh(
            "for command in install node status doctor apply upgrade etcd\\ {members,backup,restore,join} disks translate render mirror initrd iso; do
                glowplug $command --help | grep -oP '^ +(-., )?\\K--[a-z-]+'
            done
            for command in run machines wait approve reinstall rollout rotate backup restore kubeconfig adopt import; do
                glowplug-server $command --help | grep -oP '^ +(-., )?\\K--[a-z-]+'
            done",
        );
        let missing: Vec<_> = flags
            .lines()
            .filter(|flag| !["--help", "--output"].contains(flag) && !manual.contains(flag))
            .collect();
        assert!(
            flags.contains("--keep-partition") && missing.is_empty(),
            "{missing:?}"
        );
    });
}

#[test]
fn the_examples_of_settings_are_accepted() {
    in_folder(|sandbox| {
        sandbox.write("cluster.yaml", first_yaml(sandbox, "guides/matchbox"));
        assert!(
            sandbox
                .sh("glowplug render cluster.yaml -o out")
                .starts_with("2 machine(s)")
        );

        for (page, file) in [
            ("reference/node", "kubelet.env"),
            ("reference/controllers", "etcd.env"),
        ] {
            sandbox.write(
                "node.yaml",
                first_yaml(sandbox, page) + "node_name: c1.example.com\nnode_ip: 192.0.2.1\n",
            );
            assert!(
                sandbox
                    .sh("glowplug node --config node.yaml --root root --dry-run")
                    .contains(file)
            );
        }
    });
}
