//! A stand-in for Matchbox that serves a real data directory, with Matchbox's traps. Like Matchbox
//! 0.10 it re-encodes configs as spec 3.3.0, the newest that Debian's Ignition reads.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::machine::{HOST, MAC, built};
use crate::support::http::{Request, Response, Server};
use crate::support::{Sandbox, expand_template};

pub const ENDPOINT: &str = "http://10.0.2.2:8080";

impl Sandbox {
    /// Serves matchbox/ on port 8080. Every request reads the files anew.
    pub fn start_matchbox(&self) -> Server {
        let folder = self.path("matchbox");
        Server::start_on(8080, move |request| {
            answer(&folder, request).unwrap_or(Response::new(404, "404 page not found\n"))
        })
    }

    /// Adds a group, a profile and a config of one name, for the test machine.
    pub fn add_profile(&self, name: &str, is_installed: bool, boot: Value, config: &str) {
        let selector = if is_installed {
            json!({"mac": MAC, "os": "installed"})
        } else {
            json!({"mac": MAC})
        };
        self.write(&format!("matchbox/ignition/{name}.ign"), config);
        self.write(
            &format!("matchbox/profiles/{name}.json"),
            json!({"id": name, "ignition_id": format!("{name}.ign"), "boot": boot}).to_string(),
        );
        self.write(
            &format!("matchbox/groups/{name}.json"),
            json!({"id": name, "profile": name, "selector": selector}).to_string(),
        );
    }

    /// Typhoon's install profile for a cached release, with only the kernel and initrd swapped.
    pub fn add_typhoon_install(&self, release: &Path, disk: &str, kernel_args: &str) {
        self.sh(&format!(
            "mkdir -p matchbox/assets/glowplug; cd matchbox/assets; ln -sfn {}/assets/flatcar .
             ln -sf {}/boot/vmlinuz-* glowplug/glowplug-vmlinuz; ln -sf {} glowplug/glowplug-initrd.gz",
            release.display(),
            built("KERNEL").display(),
            built("INITRD").display()
        ));
        self.write(
            "installer",
            format!(
                "#!/bin/bash -ex\ncurl --retry 10 \"{ENDPOINT}/ignition?mac={}&os=installed\" -o ignition.json\nflatcar-install \\\n  -d {disk} \\\n  \
                 -C stable \\\n  -V 9999.0.0 \\\n   \\\n  -b {ENDPOINT}/assets/flatcar \\\n  -i ignition.json\nudevadm settle\nsystemctl reboot\n",
                MAC.to_uppercase()
            ),
        );
        let script = json!({"compression": "gzip", "source": format!("data:;base64,{}", self.sh("gzip < installer | base64 -w0"))});
        let config = json!({
            "ignition": {"version": "3.3.0"},
            "passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["ssh-ed25519 AAAA"]}]},
            "storage": {"files": [{"path": "/opt/installer", "mode": 320, "contents": script}]},
            "systemd": {"units": [
                {"name": "installer.service", "enabled": true, "contents": "[Service]\nType=simple\nExecStart=/opt/installer\n[Install]\nWantedBy=multi-user.target\n"},
                {"name": "sshd.socket", "dropins": [{"name": "10-sshd-port.conf", "contents": "[Socket]\nListenStream=\nListenStream=2222\n"}]},
            ]},
        });
        let config_url =
            format!("flatcar.config.url={ENDPOINT}/ignition?uuid=${{uuid}}&mac=${{mac:hexhyp}}");
        let args = [
            "initrd=glowplug-initrd.gz",
            &config_url,
            "flatcar.first_boot=yes",
            "console=ttyS0 quiet cryptomgr.notests",
            kernel_args,
        ];
        let boot = json!({"kernel": "/assets/glowplug/glowplug-vmlinuz", "initrd": ["/assets/glowplug/glowplug-initrd.gz"], "args": args});
        self.add_profile("install", false, boot, &config.to_string());
    }
}

/// A network card that boots from Matchbox through its iPXE ROM.
pub fn pxe_nic() -> String {
    format!(
        "-netdev user,id=net,hostfwd=tcp:127.0.0.1:2222-:22,bootfile=http://{HOST}:8080/boot.ipxe -device virtio-net-pci,netdev=net,mac={MAC}"
    )
}

fn answer(folder: &Path, request: &Request) -> Option<Response> {
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    if path.starts_with("/assets/") {
        return Some(Response::file(folder, request));
    } else if path == "/boot.ipxe" {
        return Some(Response::new(
            200,
            "#!ipxe\nchain ipxe?uuid=${uuid}&mac=${mac:hexhyp}\n",
        ));
    }
    let label = |pair: &str| {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let [key, value] = [key, value].map(|text| {
            let text = text.replace('+', " ");
            percent_encoding::percent_decode_str(&text)
                .decode_utf8_lossy()
                .into_owned()
        });
        match key.as_str() {
            "mac" => (key, value.to_lowercase().replace('-', ":")),
            _ => (key, value),
        }
    };
    let labels: HashMap<_, _> = query.split('&').map(label).collect();
    let read = |path: &Path| serde_json::from_slice::<Value>(&std::fs::read(path).ok()?).ok();
    let groups = std::fs::read_dir(folder.join("groups"))
        .ok()?
        .filter_map(|entry| read(&entry.ok()?.path()));
    let selector = |group: &Value| group["selector"].as_object().cloned().unwrap_or_default();
    // Extra labels are ignored, so os=installed falls back on the install group.
    let matching = groups.filter(|group| {
        selector(group)
            .iter()
            .all(|(key, value)| labels.get(key).is_some_and(|label| value == label))
    });
    let group = matching.max_by_key(|group| selector(group).len())?;
    let profile = read(&folder.join(format!("profiles/{}.json", group["profile"].as_str()?)))?;
    let words = |list: &Value| {
        list.as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let body = match path {
        "/ipxe" => {
            let boot = &profile["boot"];
            format!(
                "#!ipxe\nkernel {} {}\ninitrd {}\nboot\n",
                boot["kernel"].as_str()?,
                words(&boot["args"]),
                words(&boot["initrd"])
            )
        }
        "/ignition" => reencoded(read(
            &folder
                .join("ignition")
                .join(profile["ignition_id"].as_str()?),
        )),
        "/generic" => expand_template(
            &std::fs::read_to_string(folder.join("generic").join(profile["generic_id"].as_str()?))
                .ok()?,
        )?,
        _ => return None,
    };
    Some(Response {
        without_length: true,
        ..Response::new(200, body)
    })
}

/// A config that does not parse becomes an empty one with no version, and still gets a 200.
fn reencoded(stored: Option<Value>) -> String {
    let is_known = |config: &Value| {
        config["ignition"]["version"]
            .as_str()
            .is_some_and(|version| ("3.0.0"..="3.4.0").contains(&version))
    };
    let (mut config, version) = stored
        .filter(is_known)
        .map_or((json!({}), ""), |config| (config, "3.3.0"));
    config["ignition"]["version"] = version.into();
    for (section, key, empty) in [
        ("ignition", "proxy", json!({})),
        ("ignition", "security", json!({"tls": {}})),
        (
            "ignition",
            "config",
            json!({"replace": {"verification": {}}}),
        ),
    ] {
        if config[section][key].is_null() {
            config[section][key] = empty;
        }
    }
    config.to_string().replace('&', "\\u0026")
}
