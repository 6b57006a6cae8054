//! Machines as containers, each with systemd as its PID 1 and real pods, installed from a real server.

use std::fs;
use std::io::Write;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::machine::built;
use crate::support::hosts::HUB;
use crate::support::{Daemon, Ran, Sandbox, checkout};

/// NAME.example.com has the address 192.0.2.11 and the MAC address 52:54:00:00:00:11, and so on.
pub const NAMES: [&str; 5] = ["c1", "c2", "c3", "w1", "w2"];
/// What glowplug's installer adds to a machine's config.
const AGENT_UNITS: &str = "glowplug-node.service glowplug-renew.service glowplug-renew.timer \
    prometheus-tmpfs-dir.service";

/// Written directly, since the test harness holds back what is printed.
pub fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Repeats a command until it succeeds, and returns its output.
#[track_caller]
pub fn within(seconds: u64, mut attempt: impl FnMut() -> Ran) -> String {
    let end = Instant::now() + Duration::from_secs(seconds);
    loop {
        let ran = attempt();
        if ran.output.status.success() || Instant::now() > end {
            return ran.succeeds().stdout().trim_end().to_owned();
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// The bridge, with the release pages on port 80.
pub fn start_site(sandbox: &Sandbox) -> Daemon {
    let mut hosts = "127.0.0.1 localhost\n".to_owned();
    for (name, number) in NAMES.iter().zip(11..) {
        hosts += &format!("192.0.2.{number} {name}.example.com\n");
    }
    sandbox.write("hosts", hosts);
    let config = format!(
        "daemon off; master_process off; pid /run/nginx.pid; events {{}}
        http {{ access_log off; sendfile on; server {{ listen 80; root {}; }} }}",
        built("STOCK").display(),
    );
    let config = sandbox.write("nginx.conf", config);
    // A bridge with no address of its own would change it as machines come and go.
    sandbox.sh(&format!(
        "ip link add hub address 52:54:00:00:00:01 up type bridge; ip address add {HUB}/24 dev hub
        echo 1 > /proc/sys/net/ipv4/ip_forward; mount --bind hosts /etc/hosts"
    ));
    sandbox.start("nginx", &format!("nginx -e stderr -c {config}"))
}

/// Its disk is the sandbox's folder of its name. Dropping it cuts its power.
pub struct Node<'a> {
    sandbox: &'a Sandbox,
    pub name: &'static str,
    power: Option<Daemon>,
}

fn number_of(name: &str) -> usize {
    11 + NAMES.iter().position(|known| *known == name).unwrap()
}

impl<'a> Node<'a> {
    /// Boots from the network, installs on a blank disk, and starts from that.
    pub fn install(sandbox: &'a Sandbox, name: &'static str) -> Self {
        let number = number_of(name);
        let pods = format!("{}/vm-tests/pods", checkout());
        let ask = |route: &str, more: &str| {
            sandbox.sh(&format!(
                "curl -fsSm 60 'http://{HUB}:8080/{route}mac=52:54:00:00:00:{number}' {more}"
            ))
        };
        let script = ask("ipxe?", "");
        assert!(script.contains("kernel "), "no installer: {script}");
        sandbox.sh(&format!("rm -rf {name}; {pods}/blank-root {name} {number}"));
        let config = ask("ignition?os=installed&", "");
        ignite(sandbox, name, &serde_json::from_str(&config).unwrap());
        sandbox.sh(&format!(
            "install -D own/glowplug {name}/oem/glowplug/glowplug; ln -s /oem/glowplug/glowplug {name}/opt/bin
            for unit in {AGENT_UNITS}; do cp {}/systemd/$unit {name}/etc/systemd/system; done
            systemctl --root {name} enable {AGENT_UNITS}",
            checkout()
        ));
        let id = script.split_once("glowplug.install-id=");
        let id = id.map(|(_, rest)| &rest[..36]);
        let report = json!({"run": name, "phase": "installed", "detail": "done", "install_id": id});
        ask("report?", &format!("--json '{report}'"));
        let mut node = Self {
            sandbox,
            name,
            power: None,
        };
        node.power_on();
        node
    }

    pub fn power_on(&mut self) {
        let (name, number) = (self.name, number_of(self.name));
        // The signal comes even if this process is killed.
        let power = format!(
            "setpriv --pdeathsig TERM {}/vm-tests/pods/power {name} {number}",
            checkout()
        );
        self.power = Some(self.sandbox.start(name, &power));
    }

    pub fn cut_power(&mut self) {
        // Killed outright, it would leave its cgroups behind. Its own wait for them is bounded.
        if let Some(mut power) = self.power.take() {
            self.sandbox.run(&format!("kill {}", power.child.id()));
            let _ = power.child.wait();
        }
    }

    /// Starts a command on the machine's network, with its output in the sandbox's `LOG.log`.
    pub fn start_on_network(&self, log: &str, command: &str) -> Daemon {
        let command = format!("nsenter --net=/run/netns/{} {command}", self.name);
        self.sandbox.start(log, &command)
    }

    /// Imports what the machine would pull for this version of Kubernetes.
    pub fn pull_images(&self, version: &str) {
        let stock = built("STOCK");
        let images = if self.name.starts_with('w') {
            "kube-proxy"
        } else {
            "*"
        };
        within(60, || self.run("ctr version"));
        self.sandbox.sh(&format!(
            "for image in {0}/*.tar {0}/{version}/{images}.tar; do
                timeout 120 {1} ctr -n k8s.io images import --local - < $image
            done",
            stock.display(),
            self.entrance()
        ));
        self.sh("touch /var/lib/containerd/stocked");
    }

    /// A command that runs its arguments on the machine.
    fn entrance(&self) -> String {
        let parent = self.sandbox.path(&format!("{}.pid", self.name));
        format!("nsenter -a -t $(pgrep -P $(cat {}))", parent.display())
    }

    pub fn run(&self, script: &str) -> Ran {
        self.sandbox.run(&format!(
            "timeout 300 {} env PATH=/opt/bin:/usr/sbin:/usr/bin HOME=/root bash -euo pipefail -c '{}'",
            self.entrance(),
            script.replace('\'', r"'\''")
        ))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).succeeds().stdout().trim_end().to_owned()
    }

    fn show_journal(&self) {
        for units in ["glowplug*", "etcd-member", "kubelet"] {
            let journal = self.sandbox.run(&format!(
                "journalctl -D {}/var/log/journal -u '{units}' -n 20 --no-hostname | cut -c-300",
                self.name
            ));
            say(&format!("--- {}: {units}\n{}", self.name, journal.stdout()));
        }
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        self.cut_power();
    }
}

/// Ignition's files stage, as far as glowplug's configs use it.
fn ignite(sandbox: &Sandbox, root: &str, config: &Value) {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    for file in list(&config["storage"]["files"]) {
        let path = format!("{root}{}", file["path"].as_str().unwrap());
        let parts = [file["contents"].clone()]
            .into_iter()
            .chain(list(&file["append"]));
        sandbox.write(&path, "");
        for part in parts.filter(|part| part["source"].is_string()) {
            fetch_part(sandbox, &part);
            sandbox.sh(&format!("cat part >> {path}"));
        }
        let mode = file["mode"].as_u64().unwrap_or(0o644);
        sandbox.sh(&format!("chmod {mode:o} {path}"));
    }
    for unit in list(&config["systemd"]["units"]) {
        let name = unit["name"].as_str().unwrap();
        let path = format!("{root}/etc/systemd/system/{name}");
        if let Some(contents) = unit["contents"].as_str() {
            sandbox.write(&path, contents);
        }
        for dropin in list(&unit["dropins"]) {
            let [name, contents] = ["name", "contents"].map(|key| dropin[key].as_str().unwrap());
            sandbox.write(&format!("{path}.d/{name}"), contents);
        }
        for (key, verb) in [("enabled", "enable"), ("mask", "mask")] {
            if unit[key] == true {
                sandbox.sh(&format!("systemctl --root {root} {verb} {name}"));
            }
        }
    }
}

/// Writes the contents of one of a config's resources to the file `part`.
fn fetch_part(sandbox: &Sandbox, resource: &Value) {
    let source = resource["source"].as_str().unwrap();
    let embedded = source.strip_prefix("data:").map(|url| url.split_once(','));
    if let Some((kind, data)) = embedded.flatten() {
        let mut bytes: Vec<_> = percent_encoding::percent_decode_str(data).collect();
        if kind.ends_with("base64") {
            bytes = BASE64_STANDARD.decode(bytes).unwrap();
        }
        sandbox.write("part", bytes);
    } else {
        // The server may still be filling its cache.
        within(60, || {
            sandbox.run(&format!("curl -fsSm 60 -o part '{source}'"))
        });
    }
    if resource["compression"] == "gzip" {
        sandbox.sh("mv part part.gz; gunzip part.gz");
    }
}

/// Shows the machines' journals after a failure, and keeps them up for GLOWPLUG_HOLD seconds.
pub fn post_mortem(sandbox: &Sandbox, nodes: &[Node<'_>]) {
    nodes.iter().for_each(Node::show_journal);
    let Some(seconds) = std::env::var("GLOWPLUG_HOLD")
        .ok()
        .and_then(|seconds| seconds.parse().ok())
    else {
        return;
    };
    let (folder, hold) = (sandbox.folder.display(), sandbox.write("hold", ""));
    say(&format!("Up for {seconds} s, or until {hold} is removed"));
    for node in nodes {
        say(&format!("  {}: {}", node.name, node.entrance()));
    }
    if let Some(hub) = nodes
        .iter()
        .find_map(|node| Some(node.power.as_ref()?.child.id()))
    {
        say(&format!(
            "  kubectl and the server: nsenter -m -n -t {hub} env -C {folder} HOME={folder} bash"
        ));
    }
    let end = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < end && fs::exists(&hold).unwrap_or(false) {
        std::thread::sleep(Duration::from_secs(1));
    }
}
