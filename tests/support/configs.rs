//! Configs to give to `translate` and `render`, and readers for what comes out.

use std::io::Read;

use base64::prelude::*;
use serde_json::{Value, json};

use super::{Ran, Sandbox, checkout};

pub const CLUSTER: &str = "cluster_name: mercury
matchbox_http_endpoint: http://matchbox.example.com:8080/
os_version: 4459.2.1
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73 {{ me }}
api_servers: [k8s.example.com]
cfssl: {servers: [127.0.0.1], auth_key_file: cfssl.key}
etcd_cfssl: {servers: ['127.0.0.1:8889'], auth_key_file: cfssl.key}
controllers:
  - {name: c1, mac: 52-54-00-A1-9C-AE, domain: c1.example.com}
workers:
  - {name: w1, mac: 5254.00b2.2f86, domain: W1.example.com}
";

pub const BUTANE: &str = "variant: flatcar\nversion: 1.0.0\n";

pub const KUBELET_CONFIG: &str = "root/etc/kubernetes/config/node-kubelet-conf.yaml";

/// Replaces the placeholder key in a cluster file that was kept beside a release's stored files.
pub fn with_readable_ssh_key(cluster: &str) -> String {
    let key_line = |file: &str| {
        let mut lines = file.lines();
        let line = lines.find(|line| line.starts_with("ssh_authorized_key:"));
        line.unwrap().to_owned()
    };
    cluster.replace(&key_line(cluster), &key_line(CLUSTER))
}

pub fn render(sandbox: &Sandbox, cluster: &str, flags: &str) -> Ran {
    sandbox.write("cluster.yaml", cluster);
    sandbox.run(&format!("glowplug render cluster.yaml -o out {flags}"))
}

pub fn data(sandbox: &Sandbox, name: &str) -> Value {
    meaning(&serde_json::from_str(&sandbox.read(&format!("out/matchbox/{name}"))).unwrap())
}

pub fn source(sandbox: &Sandbox, profile: &str, path: &str) -> String {
    let config = data(sandbox, &format!("ignition/mercury-{profile}.ign"));
    let file = config["storage"]["files"]
        .as_array()
        .unwrap()
        .iter()
        .find(|file| file["path"] == path);
    file.map_or(String::new(), |file| {
        file["contents"]["source"].as_str().unwrap().to_owned()
    })
}

/// The URL from which a machine's first boot downloads `path`, or nothing if it does not.
pub fn download_url(sandbox: &Sandbox, profile: &str, path: &str) -> String {
    let list = source(sandbox, profile, "/etc/glowplug/fetches.json");
    let fetches: Vec<Value> = serde_json::from_str(&list).unwrap();
    let fetch = fetches.iter().find(|fetch| fetch["path"] == path);
    fetch.map_or(String::new(), |fetch| {
        fetch["url"].as_str().unwrap().to_owned()
    })
}

/// The words that a real shell hands to glowplug, and then to systemctl, in Flatcar's PXE image.
pub fn installer_arguments(sandbox: &Sandbox, machine: &str) -> String {
    let script = source(sandbox, &format!("install-{machine}"), "/opt/installer");
    sandbox.write(
        "installer",
        script.replace("/opt/bin/glowplug", "printf '%s|'"),
    );
    sandbox.sh("curl() { :; }; udevadm() { :; }; systemctl() { echo $1; }; . ./installer")
}

/// A config with its data URLs decoded, and without what is empty.
pub fn meaning(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(meaning).collect(),
        Value::Object(fields) => {
            let mut fields: serde_json::Map<_, _> = fields
                .iter()
                .map(|(key, value)| (key.clone(), meaning(value)))
                .collect();
            if let Some((kind, payload)) = value["source"]
                .as_str()
                .and_then(|url| url.strip_prefix("data:")?.split_once(','))
            {
                let mut bytes: Vec<u8> = percent_encoding::percent_decode_str(payload).collect();
                if kind.ends_with("base64") {
                    bytes = BASE64_STANDARD.decode(bytes).unwrap();
                }
                if fields
                    .remove("compression")
                    .is_some_and(|kind| kind == "gzip")
                {
                    let packed = std::mem::take(&mut bytes);
                    flate2::read::GzDecoder::new(&packed[..])
                        .read_to_end(&mut bytes)
                        .unwrap();
                }
                fields["source"] = String::from_utf8_lossy(&bytes).into();
            }
            fields.retain(|_, value| ![json!({}), json!([]), json!(null)].contains(value));
            fields.into()
        }
        other => other.clone(),
    }
}

pub fn translate(sandbox: &Sandbox, arguments: &str) -> Value {
    meaning(
        &serde_json::from_str(
            &sandbox.sh(&format!("glowplug translate {arguments} | tee out.ign")),
        )
        .unwrap(),
    )
}

pub fn first_yaml(sandbox: &Sandbox, page: &str) -> String {
    let text = sandbox.read(&format!("{}/docs/{page}.md", checkout()));
    text.split("```")
        .find_map(|block| block.strip_prefix("yaml\n"))
        .unwrap()
        .to_owned()
}
