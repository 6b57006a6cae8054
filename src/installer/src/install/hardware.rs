//! What the machine has, for a person who has to work out why an install failed.

use serde::{Deserialize, Serialize};

use glowplug_base::pki::pins;
use glowplug_base::sys::{files, memory, missing};
use glowplug_base::text;

use crate::disk::choose;
use crate::disk::inventory::Machine;
use crate::net::ports;

const MAX_ITEMS: usize = 48;

/// Each item is a line for people to read.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Hardware {
    /// Its maker, model, serial number and memory.
    pub system: String,
    pub disks: Vec<String>,
    pub ports: Vec<String>,
    /// Drivers and firmware files.
    pub missing: Vec<String>,
    /// Only an inventory boot looks for it.
    pub tpm_ek_sha256: Option<String>,
}

impl Hardware {
    pub fn survey() -> Self {
        let disks = Machine::this().disks();
        let disks = disks.iter().filter(|disk| disk.size() > 0);
        let named = |name: &str| {
            let bytes = files::read(format!("/sys/class/dmi/id/{name}").as_ref(), 4096).ok()?;
            Some(text::excerpt(&String::from_utf8_lossy(&bytes))).filter(|text| !text.is_empty())
        };
        let system = [
            named("sys_vendor"),
            named("product_name"),
            named("product_serial").map(|serial| format!("serial {serial}")),
            memory::total().map(|bytes| format!("{} of memory", text::size(bytes))),
        ];
        Self {
            system: system.into_iter().flatten().collect::<Vec<_>>().join(", "),
            disks: disks.map(|disk| choose::summary(&disk.facts())).collect(),
            ports: ports::all().iter().map(|port| port.describe()).collect(),
            missing: missing::all(),
            tpm_ek_sha256: None,
        }
    }

    /// Cut to a size that can be sent and stored, and safe to show.
    pub fn bounded(self) -> Self {
        let lines = |all: Vec<String>| {
            all.iter()
                .take(MAX_ITEMS)
                .map(|own| text::excerpt(own))
                .collect()
        };
        Self {
            system: text::excerpt(&self.system),
            disks: lines(self.disks),
            ports: lines(self.ports),
            missing: lines(self.missing),
            tpm_ek_sha256: self.tpm_ek_sha256.and_then(|own| pins::digest(&own).ok()),
        }
    }

    /// For a console.
    pub fn lines(&self) -> Vec<String> {
        let section = |title: &str, items: &[String]| match items {
            [] => vec![format!(
                "{title} seen: none; the initramfs may lack their driver or its firmware"
            )],
            _ => [format!("{title} seen:")]
                .into_iter()
                .chain(items.iter().map(|item| format!("  {item}")))
                .collect(),
        };
        let missing = self.missing.iter().map(|item| format!("missing: {item}"));
        let (disks, ports) = (section("disks", &self.disks), section("ports", &self.ports));
        [disks, ports, missing.collect()].concat()
    }
}
