//! A summary of the machine's hardware, to help a person work out why an install failed.

use serde::{Deserialize, Serialize};

use glowplug_base::pki::pins;
use glowplug_base::sys::{files, memory, missing_drivers};
use glowplug_base::text;

use crate::boot::wipe;
use crate::disk::choose;
use crate::disk::inventory::Machine;
use crate::net::ports;

const MAX_ITEMS: usize = 48;

/// Each string is one line of text for people to read.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Hardware {
    /// The machine's vendor, model, serial number and memory.
    pub system: String,
    pub disks: Vec<String>,
    /// Those of the disks that a wipe would erase. Version 0.1.0 does not report these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_disks: Option<Vec<String>>,
    pub ports: Vec<String>,
    /// The drivers and firmware files that are missing.
    pub missing: Vec<String>,
    /// The digest of the TPM's endorsement key. Only an inventory boot reads it.
    pub tpm_ek_sha256: Option<String>,
}

impl Hardware {
    pub fn survey() -> Self {
        let disks = Machine::this().disks();
        let disks = disks.iter().filter(|disk| disk.size() > 0);
        let dmi_field = |name: &str| {
            let bytes = files::read(format!("/sys/class/dmi/id/{name}").as_ref(), 4096).ok()?;
            Some(text::excerpt(&String::from_utf8_lossy(&bytes))).filter(|text| !text.is_empty())
        };
        let system = [
            dmi_field("sys_vendor"),
            dmi_field("product_name"),
            dmi_field("product_serial").map(|serial| format!("serial {serial}")),
            memory::total().map(|bytes| format!("{} of memory", text::size(bytes))),
        ];
        Self {
            system: system.into_iter().flatten().collect::<Vec<_>>().join(", "),
            disks: disks.map(|disk| choose::summary(&disk.info())).collect(),
            own_disks: Some(
                wipe::own_disks(&Machine::this())
                    .iter()
                    .map(choose::summary)
                    .collect(),
            ),
            ports: ports::all().iter().map(|port| port.describe()).collect(),
            missing: missing_drivers::all(),
            tpm_ek_sha256: None,
        }
    }

    /// Truncates the summary to a size that can be sent and stored, and makes it safe to display.
    pub fn bounded(self) -> Self {
        let lines = |lines: Vec<String>| {
            lines
                .iter()
                .take(MAX_ITEMS)
                .map(|line| text::excerpt(line))
                .collect()
        };
        Self {
            system: text::excerpt(&self.system),
            disks: lines(self.disks),
            own_disks: self.own_disks.map(lines),
            ports: lines(self.ports),
            missing: lines(self.missing),
            tpm_ek_sha256: self
                .tpm_ek_sha256
                .and_then(|digest| pins::digest(&digest).ok()),
        }
    }

    /// Formats the summary for a console.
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
