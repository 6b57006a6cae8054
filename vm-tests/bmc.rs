//! From a spreadsheet to a cluster, with nobody at the rack and no DHCP or DNS. sushy-emulator is the
//! machines' BMC, and tells this test when to start and stop them.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::machine::{Machine, UEFI, built};
use crate::rack::{MACHINES, start_upstream};
use crate::support::http::{Response, Server};
use crate::support::{Daemon, Sandbox, await_port, sandboxed};

const SHEET: &str = "\u{feff}Rack 4;;;;\r\nName;Role;MAC address;IP;BMC\r\n\
    c1;Controller;52-54-00-00-00-11;192.0.2.11/24;127.0.0.1:8000\r\n;;;;\r\n\
    w1;Worker;;192.0.2.12/24;127.0.0.1:8000/redfish/v1/Systems/00000000-0000-0000-0000-000000000012\r\n";
const DEADLINE: Duration = Duration::from_secs(1500);

struct Rack<'a> {
    sandbox: &'a Sandbox,
    /// Each change to a system on the BMC.
    changes: Receiver<Value>,
    machines: HashMap<String, Machine<'a>>,
    _bmc: Daemon,
}

impl<'a> Rack<'a> {
    fn start(sandbox: &'a Sandbox) -> Self {
        let (sender, changes) = mpsc::channel();
        let listener = Server::start(move |request| {
            let _ = sender.send(serde_json::from_slice(&request.body).unwrap());
            Response::new(200, "")
        });
        sandbox.sh("ip link add rack up type bridge; ip address add 192.0.2.1/24 dev rack; mkdir sushy
            htpasswd -Bbc htpasswd jo hush; truncate -s 64M w1.data; echo precious | dd of=w1.data bs=1M seek=20 conv=notrunc
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bmc -keyout bmc.key -out bmc.pem");
        let systems = MACHINES.map(|(name, number)| {
            sandbox.sh(&format!("ip tuntap add {name} mode tap; ip link set {name} master rack up; truncate -s 4G {name}.disk"));
            json!({
                "uuid": format!("00000000-0000-0000-0000-0000000000{number}"), "name": name, "power_state": "Off",
                "external_notifier": 1, "nics": [{ "mac": format!("52:54:00:00:00:{number}") }],
            })
        });
        sandbox.write("sushy.conf", format!(
            "SUSHY_EMULATOR_STATE_DIR = {:?}\nSUSHY_EMULATOR_AUTH_FILE = 'htpasswd'\nEXTERNAL_NOTIFICATION_URL = '{}'\nSUSHY_EMULATOR_FAKE_SYSTEMS = {}",
            sandbox.path("sushy"), listener.url, json!(systems)
        ));
        let bmc = sandbox.start("sushy", "env TMPDIR=$PWD/sushy sushy-emulator --fake --config $PWD/sushy.conf -i 127.0.0.1 -p 8000 --ssl-certificate bmc.pem --ssl-key bmc.key");
        await_port(8000);
        Self {
            sandbox,
            changes,
            machines: HashMap::new(),
            _bmc: bmc,
        }
    }

    /// c1 has a BIOS. w1 has UEFI, and an NVMe disk for data.
    fn power_on(&self, name: &str, cd: Option<&str>) -> Machine<'a> {
        let (number, more) = match name {
            "c1" => (11, "-m 2560".to_owned()),
            _ => (
                12,
                format!(
                    "-m 1024 {UEFI} -drive file=w1.data,format=raw,if=none,id=data -device nvme,drive=data,serial=DATA"
                ),
            ),
        };
        let cd = cd.map(|path| format!("-drive file={path},format=raw,if=none,id=cd,media=cdrom -device ide-cd,drive=cd,bootindex=0 -no-reboot"));
        self.sandbox.sh(&format!(
            "test ! -e {name}.log || cat {name}.log >> {name}-earlier.log"
        ));
        self.sandbox.power_on_as(name, &format!(
            "-cpu max -netdev tap,id=net,ifname={name},script=no -device virtio-net-pci,netdev=net,mac=52:54:00:00:00:{number},romfile= \
             -drive file={name}.disk,format=raw,if=none,id=disk,discard=unmap,cache=unsafe -device virtio-blk-pci,drive=disk,bootindex=1 {more} {}",
            cd.unwrap_or_default()
        ))
    }

    /// Does what the BMC has been told. A boot from the CD lasts until the machine restarts.
    fn obey(&mut self) {
        while let Ok(system) = self.changes.try_recv() {
            let name = system["name"].as_str().unwrap();
            if system["power_state"] == "Off" {
                self.machines.remove(name);
            } else if !self.machines.contains_key(name) {
                let cd = system["boot_image"]["Cd"][0]
                    .as_str()
                    .filter(|_| system["boot_device"] == "Cd");
                self.machines
                    .insert(name.to_owned(), self.power_on(name, cd));
            }
        }
        for (name, _) in MACHINES {
            let Some(machine) = self.machines.get_mut(name) else {
                continue;
            };
            if machine.is_on() {
                machine.until("nothing", |_| Some(()));
            } else if !machine.console().contains("glowplug: powering off") {
                self.machines
                    .insert(name.to_owned(), self.power_on(name, None));
            }
        }
    }

    /// Runs a command of the server's, which must succeed, and returns its output.
    #[track_caller]
    fn operate(&mut self, arguments: &str) -> String {
        self.sandbox.write("command.log", "");
        let mut command = self.sandbox.start(
            "command",
            &format!("glowplug-server --state state {arguments}"),
        );
        let started = Instant::now();
        loop {
            let status = command.child.try_wait().unwrap();
            self.obey();
            let output = self.sandbox.read("command.log");
            assert!(
                started.elapsed() < DEADLINE && status.is_none_or(|status| status.success()),
                "{arguments}: {output}"
            );
            if status.is_some() {
                eprintln!("{:4} s  {arguments}\n{output}", started.elapsed().as_secs());
                return output;
            }
            std::thread::sleep(Duration::from_millis(300));
        }
    }
}

#[test]
fn a_spreadsheet_becomes_a_cluster_of_which_a_machine_is_reinstalled_and_wiped() {
    sandboxed(|sandbox| {
        let (upstream, mut rack) = (start_upstream(sandbox), Rack::start(sandbox));
        sandbox.write("rack.csv", SHEET);
        let [kubelet, cni, etcd] =
            ["kubelet", "cni.tgz", "etcd.tgz"].map(|name| sandbox.download(&upstream, name));
        let printed = sandbox
            .operate("init --from rack.csv --bmc-login - <<< jo:hush")
            .succeeds()
            .stdout();
        let filled_in = printed
            .replace("cluster_name:", "cluster_name: mercury")
            .replace("server_address:", "server_address: 192.0.2.1");
        sandbox.write("cluster.yaml", format!(
            "{}os_version: 9999.0.0\nkubernetes_version: v1.34.3\nnetworking: none\ninstall_disk: /dev/vda
kernel_args: [console=ttyS0, quiet, cryptomgr.notests]
downloads: {{kubelet: {kubelet}, cni: {cni}, etcd: {etcd}}}
snippets: {{c1: [network.bu, images.bu], w1: [network.bu]}}\n",
            filled_in.replace("kubernetes_version:", "#")
        ));
        let _server = sandbox.start_server(&format!(
            "--pxe {} -k key.asc -b {}",
            built("PXE").display(),
            upstream.url
        ));
        rack.operate("secret set bmc <<< jo:hush");
        assert_eq!(rack.operate("power --all status"), "c1 off\nw1 off\n");
        rack.operate("power --all on");
        rack.operate("wait --ready < /dev/null");
        sandbox.operate("kubeconfig > admin.conf").succeeds();
        let first_key = sandbox.show("w1")["key"].clone();
        assert_eq!(first_key["reason"], "by the token in its ISO");

        let output = rack.operate("reinstall w1 --now --yes");
        assert!(output.contains("w1: draining"), "{output}");
        assert_ne!(
            sandbox.show("w1")["key"]["fingerprint"],
            first_key["fingerprint"]
        );
        let nodes = sandbox.kubectl("get nodes").unwrap();
        assert_eq!(nodes.matches(" Ready ").count(), 2, "{nodes}");
        sandbox.sh("grep -q precious w1.data");

        let output = rack.operate("remove w1 --wipe --yes");
        assert!(
            output.contains("serial DATA) by NVMe's secure format")
                && output.contains("virtio) by writing zeros"),
            "{output}"
        );
        assert_eq!(
            rack.operate("power --all status") + &rack.operate("power w1 status"),
            "c1 on\nw1 off\n"
        );
        sandbox.sh("cmp -n 64M w1.data /dev/zero; cmp -n 4G w1.disk /dev/zero");
        assert_eq!(
            sandbox.kubectl("get nodes -o name").unwrap().trim(),
            "node/c1"
        );
        let media = sandbox.sh("curl -fsSkm 60 -u jo:hush https://127.0.0.1:8000/redfish/v1/Systems/00000000-0000-0000-0000-0000000000{11,12}/VirtualMedia/Cd");
        assert!(!media.contains("glowplug.iso"), "{media}");
    });
}
