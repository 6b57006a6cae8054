//! `glowplug translate`, against real `ignition-validate`.

use serde_json::json;

use crate::support::configs::{BUTANE, translate};
use crate::support::sandboxed;

#[test]
fn local_files_trees_modes_and_mount_units_pass_real_ignition() {
    sandboxed(|sandbox| {
        sandbox.sh("mkdir -p files/tree/bin; echo hello > files/motd; echo run > files/tree/bin/tool; chmod +x files/tree/bin/tool; ln -s bin/tool files/tree/link");
        let butane = format!(
            "{BUTANE}storage:
  trees: [{{local: tree, path: /opt}}]
  files:
    - {{path: /etc/motd, mode: 0640, contents: {{local: motd}}}}
    - {{path: /etc/long, mode: 0o600, contents: {{inline: {}}}}}
  filesystems:
    - {{device: /dev/disk/by-partlabel/my-data, format: xfs, path: /var/lib/my-data, with_mount_unit: true}}
",
            "ab".repeat(500)
        );
        sandbox.write("a.bu", &butane);
        sandbox
            .run("glowplug translate a.bu")
            .refused_for("--files-dir");
        let config = translate(sandbox, "a.bu --strict --files-dir files");
        assert_eq!(sandbox.sh("ignition-validate out.ign"), "");
        let files = json!([
            {"path": "/etc/motd", "mode": 0o640, "contents": {"source": "hello\n"}},
            {"path": "/etc/long", "mode": 0o600, "contents": {"source": "ab".repeat(500)}},
            {"path": "/opt/bin/tool", "mode": 0o755, "contents": {"source": "run\n"}},
        ]);
        assert_eq!(config["storage"]["files"], files);
        assert_eq!(
            config["storage"]["links"],
            json!([{"path": "/opt/link", "target": "bin/tool"}])
        );
        assert_eq!(
            config["systemd"]["units"][0]["name"],
            sandbox.sh("systemd-escape -p --suffix mount /var/lib/my-data")
        );

        sandbox.write(
            "windows.bu",
            format!("\u{feff}{}", butane.replace('\n', "\r\n")),
        );
        assert_eq!(translate(sandbox, "windows.bu -d files"), config);
    });
}
