//! The cluster file, and the edits that an operator makes to it, good and bad.

use fastrand::Rng;

use glowplug_cluster::kube::control_plane::Encryption;
use glowplug_cluster::kube::upgrade::NodeFacts;

pub const NAMES: [&str; 7] = ["c1", "c2", "c3", "c4", "w1", "w2", "w3"];

#[derive(Clone, PartialEq)]
pub struct Entry {
    pub name: &'static str,
    /// The machine's slot in the rack, which determines the end of its MAC address.
    pub hardware: usize,
    pub is_controller: bool,
    domain_suffix: u8,
    address: u8,
}

#[derive(Clone, PartialEq)]
pub struct File {
    pub machines: Vec<Entry>,
    minor_version: u16,
    service_range: u8,
    encrypt_secrets: &'static str,
    api_name: u8,
    label: u8,
    admission: &'static str,
    pub has_mistake: bool,
}

pub fn mac(hardware: usize) -> String {
    format!("52:54:00:00:00:{:02x}", hardware + 1)
}

fn entry(hardware: usize) -> Entry {
    Entry {
        name: NAMES[hardware],
        hardware,
        is_controller: NAMES[hardware].starts_with('c'),
        domain_suffix: 0,
        address: 10 * hardware as u8 + 10,
    }
}

impl File {
    pub fn new(random: &mut Rng) -> Self {
        let controllers = 0..[1, 3, 3, 3][random.usize(..4)];
        Self {
            machines: controllers.chain(4..6).map(entry).collect(),
            minor_version: 33,
            service_range: 3,
            encrypt_secrets: ["true", "false"][random.usize(..2)],
            api_name: 0,
            label: 0,
            admission: ["approve", "address"][random.usize(..2)],
            has_mistake: false,
        }
    }

    pub fn edited(&self, random: &mut Rng) -> Self {
        let mut file = self.clone();
        let [first, second] = [(); 2].map(|()| random.usize(..file.machines.len()));
        file.has_mistake = false;
        match random.u8(..20) {
            0..5 => file.minor_version += 1,
            5 => file.minor_version += 2,
            6 => file.minor_version = (file.minor_version - 1).max(32),
            7 => file.service_range ^= 1,
            8 | 9 => file.encrypt_secrets = ["true", "false", "read"][random.usize(..3)],
            10 => file.api_name ^= 1,
            11 => file.label += 1,
            12 => file.has_mistake = true,
            13 => file.machines[first].domain_suffix ^= 1,
            14 => file.machines[first].address ^= 1,
            15 => file.machines[first].is_controller ^= true,
            16 => {
                let hardware = file.machines[first].hardware;
                file.machines[first].hardware =
                    std::mem::replace(&mut file.machines[second].hardware, hardware);
            }
            17 if file.machines.len() > 1 => drop(file.machines.remove(first)),
            _ => {
                let new = entry(random.usize(..NAMES.len()));
                let is_taken =
                    |entry: &Entry| entry.name == new.name || entry.hardware == new.hardware;
                if !file.machines.iter().any(is_taken) {
                    file.machines.push(new);
                }
            }
        }
        file
    }

    /// Returns this file with the cluster-wide settings of a controller that has these facts.
    pub fn matching(&self, facts: &NodeFacts) -> Self {
        Self {
            minor_version: facts.version().unwrap().major_minor().1,
            service_range: facts.fixed["service_cidr"][3..4].parse().unwrap(),
            encrypt_secrets: match facts.encryption {
                Encryption::Off => "false",
                Encryption::Read => "read",
                Encryption::On => "true",
            },
            has_mistake: false,
            ..self.clone()
        }
    }

    pub fn text(&self) -> String {
        let list = |is_controller: bool| {
            let machines = self
                .machines
                .iter()
                .filter(|entry| entry.is_controller == is_controller);
            let line = |Entry {
                            name,
                            hardware,
                            domain_suffix,
                            address,
                            ..
                        }: &Entry| {
                let mac = mac(*hardware);
                format!(
                    "{{name: {name}, mac: '{mac}', domain: {name}.example{domain_suffix}.com, node_ip: 192.0.2.{address}}}"
                )
            };
            Vec::from_iter(machines.map(line)).join(", ")
        };
        format!(
            "cluster_name: mercury\nserver_address: 192.0.2.1\nos_version: 4459.2.1\n\
             ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73\nadmission: {}\nkubernetes_version: v1.{}.0\n\
             service_cidr: 10.{}0.0.0/16\nencrypt_secrets: {}\nmaster_address: api{}.example.com:6443\n\
             node_la{}s: [a=b{}]\ncontrollers: [{}]\nworkers: [{}]\n",
            self.admission,
            self.minor_version,
            self.service_range,
            self.encrypt_secrets,
            self.api_name,
            if self.has_mistake { "ble" } else { "bel" },
            self.label,
            list(true),
            list(false),
        )
    }
}
