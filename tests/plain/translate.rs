//! `glowplug translate`, against Butane's own output.

use serde_json::json;

use crate::support::configs::{BUTANE, meaning, translate};
use crate::support::{in_folder, shared_data};

#[test]
fn agrees_with_butane_on_its_documented_examples() {
    let Some(shared) = shared_data() else { return };
    in_folder(|sandbox| {
        let examples = sandbox.sh(&format!("ls {}/butane/*.bu", shared.display()));
        assert!(examples.lines().count() >= 30);
        for example in examples.lines() {
            let expected =
                serde_json::from_str(&sandbox.read(&example.replace(".bu", ".ign"))).unwrap();
            assert_eq!(translate(sandbox, example), meaning(&expected), "{example}");
        }
    });
}

#[test]
fn a_tree_of_fcos_1_7_has_an_owner_and_modes() {
    in_folder(|sandbox| {
        sandbox.sh("mkdir -p tree/bin; echo run > tree/bin/tool");
        let tree =
            "{local: tree, path: /opt/a/, user: {name: core}, file_mode: 0600, dir_mode: 0700}";
        sandbox.write(
            "a.bu",
            format!("variant: fcos\nversion: 1.7.0\nstorage: {{trees: [{tree}]}}"),
        );
        let (user, contents) = (json!({"name": "core"}), json!({"source": "run\n"}));
        let storage = json!({
            "directories": (["/opt/a", "/opt/a/bin"].map(|path| json!({"path": path, "user": user, "mode": 0o700}))),
            "files": [{"path": "/opt/a/bin/tool", "user": user, "mode": 0o600, "contents": contents}],
        });
        assert_eq!(
            translate(sandbox, "a.bu -s -d ."),
            json!({"ignition": {"version": "3.6.0"}, "storage": storage})
        );
    });
}

#[test]
fn snippets_of_mixed_versions_merge_and_the_result_is_checked_again() {
    in_folder(|sandbox| {
        sandbox.write("base.bu", "variant: fcos\nversion: 1.0.0\npasswd: {users: [{name: core, ssh_authorized_keys: [a]}]}\nstorage: {files: [{path: /a, user: {id: 1}}, {path: /b}]}");
        sandbox.write(
            "one.bu",
            format!("{BUTANE}passwd: {{users: [{{name: core, ssh_authorized_keys: [b, a]}}]}}"),
        );
        sandbox.write(
            "two.ign",
            r#"{"ignition": {"version": "3.1.0"}, "storage": {"links": [{"path": "/b", "target": "/a"}]}}"#,
        );
        let expected = json!({
            "ignition": {"version": "3.3.0"},
            "passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["a", "b"]}]},
            "storage": {"files": [{"path": "/a", "user": {"id": 1}}], "links": [{"path": "/b", "target": "/a"}]},
        });
        assert_eq!(
            translate(sandbox, "base.bu --snippet one.bu --snippet two.ign"),
            expected
        );
        sandbox.write(
            "clash.bu",
            format!("{BUTANE}storage: {{files: [{{path: /a, user: {{name: core}}}}]}}"),
        );
        sandbox
            .run("glowplug translate base.bu --snippet clash.bu")
            .refused_for("merged config: storage.files[0].user");
    });
}

#[test]
fn every_mistake_is_reported_with_its_file_line_and_path() {
    in_folder(|sandbox| {
        sandbox.write(
            "a.bu",
            format!("{BUTANE}storage:\n  files:\n    - path: relative\n    - path: /b\n      mode: '0644'\n"),
        );
        sandbox.write(
            "b.bu",
            "variant: fcos\nversion: 1.5.0\nboot_device: {layout: amd64}\n",
        );
        let errors = sandbox
            .run("glowplug translate a.bu --snippet b.bu")
            .exits(2)
            .stderr();
        for place in [
            "a.bu, line 5: storage.files[0].path",
            "a.bu, line 7: storage.files[1].mode",
            "b.bu, line 3: boot_device",
        ] {
            assert!(errors.contains(place), "{place} in {errors}");
        }
        for (body, warning) in [
            ("storage: {file: []}", "did you mean files"),
            ("storage: {files: [{path: /a, mode: 644}]}", "write 0644"),
        ] {
            sandbox.write("a.bu", format!("{BUTANE}{body}"));
            assert!(
                sandbox
                    .run("glowplug translate a.bu")
                    .succeeds()
                    .stderr()
                    .contains(warning)
            );
            sandbox
                .run("glowplug translate --strict a.bu")
                .refused_for(warning);
        }
    });
}
