//! What a cluster file's `os_version` means for updates, and for the version of Kubernetes.

use serde_json::{Value, json};

use crate::support::configs::{BUTANE, CLUSTER, data, render, source};
use crate::support::{Ran, Sandbox, in_folder};

const UPDATE_CONF: &str = "/etc/flatcar/update.conf";
const PIN: &str = "\nSERVER=disabled\n";

/// Renders the cluster into a new folder, with these keys on its worker.
fn render_worker(sandbox: &Sandbox, keys: &str, cluster_keys: &str) -> Ran {
    sandbox.sh("rm -rf out");
    let cluster = CLUSTER.replace("name: w1,", &format!("name: w1, {keys},"));
    render(sandbox, &format!("{cluster}{cluster_keys}\n"), "")
}

fn update_conf(sandbox: &Sandbox) -> Value {
    let config = data(sandbox, "ignition/mercury-worker-w1.ign");
    let mut files = config["storage"]["files"].as_array().unwrap().iter();
    let file = files.find(|file| file["path"] == UPDATE_CONF);
    file.cloned().unwrap_or_default()
}

#[test]
fn a_named_release_gets_no_updates_and_a_channel_does() {
    in_folder(|sandbox| {
        // With no contents, Ignition keeps whatever the image has in the file, such as its channel.
        let appended = json!({"path": UPDATE_CONF, "mode": 0o644, "append": [{"source": PIN}]});
        let mut in_stream = appended.clone();
        in_stream["append"][0]["source"] = "\nGROUP=lts-2024\n".into();
        for (keys, wanted) in [
            ("os_version: 4593.2.5", &appended),
            ("os_version: current", &Value::Null),
            (
                "os_version: current-2024, os_channel: flatcar-lts",
                &in_stream,
            ),
            (
                "os_version: current, kernel_args: [glowplug.os-version=4593.2.5]",
                &appended,
            ),
        ] {
            render_worker(sandbox, keys, "").succeeds();
            assert_eq!(&update_conf(sandbox), wanted, "{keys}");
        }

        render_worker(
            sandbox,
            "os: fedora-coreos, os_version: 44.20260707.3.1",
            "",
        )
        .succeeds();
        assert_eq!(update_conf(sandbox), Value::Null);
        let zincati = "/etc/zincati/config.d/50-glowplug.toml";
        assert!(source(sandbox, "worker-w1", zincati).contains("enabled = false"));
    });
}

#[test]
fn a_snippets_update_settings_stay() {
    in_folder(|sandbox| {
        let with_contents = |contents: &str| {
            let file = format!("{{path: {UPDATE_CONF}, overwrite: true, contents: {contents}}}");
            sandbox.write("update.bu", format!("{BUTANE}storage: {{files: [{file}]}}"));
            let ran = render_worker(sandbox, "snippets: [update.bu]", "").succeeds();
            let file = update_conf(sandbox);
            let appended = file["append"].as_array().into_iter().flatten();
            let parts = [&file["contents"]].into_iter().chain(appended);
            let texts: String = parts.map(|part| part["source"].as_str().unwrap()).collect();
            (texts, ran.stderr().contains("chooses the updates"))
        };
        assert_eq!(
            with_contents("{inline: GROUP=beta}"),
            (format!("GROUP=beta{PIN}"), false)
        );
        let server = "SERVER=https://updates.example.com/v1/update/";
        assert_eq!(
            with_contents(&format!("{{inline: '{server}'}}")),
            (server.to_owned(), true)
        );
        let url = "https://files.example.com/update.conf";
        let hash = format!("sha512-{}", "0".repeat(128));
        assert_eq!(
            with_contents(&format!(
                "{{source: '{url}', verification: {{hash: {hash}}}}}"
            )),
            (format!("{PIN}{url}"), false)
        );
    });
}

#[test]
fn a_kubernetes_that_the_releases_containerd_cannot_run_is_refused() {
    in_folder(|sandbox| {
        let with = |keys: &str, version: &str| {
            render_worker(sandbox, keys, &format!("kubernetes_version: {version}"))
        };
        for keys in [
            "os_version: 4230.2.4",
            "os_version: current-2024, os_channel: flatcar-lts",
            "kernel_args: [glowplug.os-version=4081.3.10]",
            "os: fedora-coreos, os_version: 41.20250331.3.0",
        ] {
            with(keys, "v1.37.1").succeeds();
            let message = with(keys, "v1.38.0")
                .refused_for("needs containerd 2.0 or later")
                .stderr();
            assert!(
                message.contains("w1: ") && message.contains("has containerd 1.7"),
                "{message}"
            );
            sandbox.sh("test ! -e out/matchbox");
        }

        let extension = "{path: /etc/extensions/containerd.raw, target: /opt/containerd.raw}";
        sandbox.write(
            "runtime.bu",
            format!("{BUTANE}storage: {{links: [{extension}]}}"),
        );
        for keys in [
            "os_version: 4277.0.0",
            "os_version: current",
            "os_version: 4230.2.4, snippets: [runtime.bu]",
            "os: fedora-coreos, os_version: 42.20250410.3.2",
        ] {
            with(keys, "v1.38.0").succeeds();
        }
    });
}
