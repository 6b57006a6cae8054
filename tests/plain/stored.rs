//! What release 0.1.0 stored on a node. The archive is never made anew; its keys protect nothing.

use crate::support::{Sandbox, in_folder};

const NODE: &str = "--root root --config root/etc/glowplug/node.yaml";

fn unpack(sandbox: &Sandbox) {
    let archive = include_bytes!("../data/node-0.1.tar.gz");
    sandbox.write("node.tar.gz", archive);
    sandbox.sh("mkdir root; tar -C root -xpzf node.tar.gz");
}

#[test]
fn its_settings_certificates_and_record_open_whole() {
    in_folder(|sandbox| {
        unpack(sandbox);
        let status: serde_json::Value =
            serde_json::from_str(&sandbox.sh(&format!("glowplug status --json {NODE}"))).unwrap();
        let record: serde_json::Value =
            serde_json::from_str(&sandbox.read("root/oem/glowplug/install.json")).unwrap();
        assert_eq!(status["install"], record);
        assert!(
            status["healthy"] == true && status["changes"] == serde_json::json!([]),
            "{status}"
        );
    });
}
