//! The network that real servers meet, and the stand-in for Flatcar that they install from it.

use serde_json::{Value, json};

use crate::life::inline_file;
use crate::machine::{MAC, built};
use crate::support::{Daemon, Sandbox, await_port};

/// The sandbox's addresses on the port `site`.
pub const ROUTER: &str = "192.0.2.1";
pub const ROUTER_6: &str = "fd00:1::1";

/// What gives a config a unit that prints the script's output after `REPORT `, once it is online.
pub fn reporting(script: &str) -> Value {
    let unit = "[Unit]\nWants=network-online.target\nAfter=network-online.target glowplug-node.service\n\
        [Service]\nExecStart=bash -c 'echo REPORT $$(bash /etc/report 2>&1)'\n[Install]\nWantedBy=multi-user.target\n";
    json!({
        "ignition": {"version": "3.3.0"},
        "storage": {"files": [inline_file("/etc/report", script)]},
        "systemd": {"units": [{"name": "report.service", "enabled": true, "contents": unit}]},
    })
}

/// A command that waits for the URL, and prints what it holds.
pub fn get(url: &str) -> String {
    format!("curl -fsg --retry 60 --retry-delay 2 --retry-all-errors {url}")
}

impl Sandbox {
    /// The stand-in, config.ign and `hello` on port 8080 of both families, and a blank `disk`.
    pub fn serve_stand_in(&self, config: &Value) -> Daemon {
        self.write("mirror/config.ign", config.to_string());
        self.write("mirror/hello", "hello");
        self.sh(&format!(
            "ln -s {}/assets/flatcar/* mirror; truncate -s 4G disk",
            built("STAND_IN").display()
        ));
        let server = self.start("mirror", "busybox httpd -f -p [::]:8080 -h mirror");
        await_port(8080);
        server
    }

    /// A cable to the sandbox, whose end is `site`. Returns the machine's card.
    pub fn plug_in(&self, addresses: &[&str]) -> String {
        self.sh("ip tuntap add site mode tap; ip link set site up");
        self.add_addresses(addresses);
        format!(
            "-netdev tap,id=net,ifname=site,script=no -device virtio-net-pci,netdev=net,mac={MAC},romfile="
        )
    }

    pub fn add_addresses(&self, addresses: &[&str]) {
        for address in addresses {
            let length = if address.contains(':') {
                "64 nodad"
            } else {
                "24"
            };
            self.sh(&format!("ip address add dev site {address}/{length}"));
        }
    }

    /// The site's own DHCP, DNS and router advertisements.
    pub fn start_dnsmasq(&self, flags: &str) -> Daemon {
        let dnsmasq = "dnsmasq -d -C /dev/null --no-resolv --no-hosts --no-ping --bind-dynamic -i site -l leases --local /#/";
        self.start("dnsmasq", &format!("{dnsmasq} {flags}"))
    }

    /// A cluster file with one worker whose programs are tiny, and `release` for it in mirror/.
    pub fn list_worker(&self, release: &str, more: &str) -> crate::support::http::Server {
        self.lay_out_for_mirroring(release);
        self.sh("echo program > mirror/program; tar -C mirror -czf mirror/cni.tgz program; truncate -s 4G disk");
        let upstream = crate::support::http::Server::mirror(&self.folder, |_| None);
        let [kubelet, cni] = ["program", "cni.tgz"].map(|name| {
            self.download(&upstream, name)
                .replace(name, &format!("mirror/{name}"))
        });
        self.write("cluster.yaml", format!(
            "cluster_name: mercury\nserver_address: {ROUTER}\nos_version: 9999.0.0\ncached_install: true
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73\nmaster_address: k8s.example.com:6443\ninstall_disk: /dev/vda
admission: address
downloads: {{kubelet: {kubelet}, cni: {cni}}}
workers: [{{name: w1, mac: '{MAC}', domain: w1.example.com, node_ip: 192.0.2.50}}]\n{more}"
        ));
        upstream
    }

    /// With the boot folder that has this name in `built`.
    pub fn serve_worker(
        &self,
        upstream: &crate::support::http::Server,
        folder: &str,
        flags: &str,
    ) -> Daemon {
        let (folder, mirror) = (built(folder), &upstream.url);
        self.start_server(&format!(
            "--pxe {} -k key.asc -b {mirror}/mirror {flags}",
            folder.display()
        ))
    }
}
