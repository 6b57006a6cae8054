//! Reads the properties that identify a disk across boots.

use std::path::PathBuf;

use glowplug_base::sys::files::{entries, name_of};

use super::inventory::Device;
use super::selector::DiskInfo;

impl Device {
    pub fn info(&self) -> DiskInfo {
        // A multipath map takes its identity from the disk that its paths lead to.
        let hardware = self
            .members()
            .into_iter()
            .next()
            .filter(|_| self.is_multipath())
            .unwrap_or_else(|| self.clone());
        DiskInfo {
            path: self.path().display().to_string(),
            size: self.size(),
            serial: hardware.serial(),
            wwn: hardware.wwn(),
            model: hardware.model(),
            transport: hardware.transport().to_owned(),
            rotational: self.attribute("queue/rotational").as_deref() == Some("1"),
            removable: self.attribute("removable").as_deref() == Some("1"),
            links: self.links(),
        }
    }

    /// Whether both devices are paths to the same disk. Without multipathd, each path appears as a
    /// separate device. Cheap disks may share a WWN, so the serial and size must match too.
    pub fn is_path_to(&self, other: &Self) -> bool {
        let identity = |disk: &Self| Some((disk.wwn()?, disk.serial(), disk.size()));
        self.is_readable_disk() && identity(self).is_some_and(|id| Some(id) == identity(other))
    }

    /// Lists the kernel drivers on the bus path to this device, and to the devices that it is built
    /// on.
    pub fn drivers(&self) -> Vec<String> {
        let folder = self.hardware_folder();
        let drivers = folder
            .ancestors()
            .filter_map(|folder| Some(name_of(&folder.join("driver").read_link().ok()?)));
        drivers
            .chain(self.members().iter().flat_map(Self::drivers))
            .collect()
    }

    pub fn is_multipath(&self) -> bool {
        self.attribute("dm/uuid")
            .is_some_and(|uuid| uuid.starts_with("mpath-"))
    }

    /// Reads a text field from an ATA disk's IDENTIFY data, in which each pair of bytes is swapped.
    /// The SCSI view of the disk truncates the model name.
    fn ata_text(&self, words: std::ops::Range<usize>) -> Option<String> {
        let page = self.raw_attribute("device/vpd_pg89")?;
        let bytes: Vec<u8> = page
            .get(60 + 2 * words.start..60 + 2 * words.end)?
            .chunks(2)
            .flat_map(|pair| [pair[1], pair[0]])
            .collect();
        trimmed(&bytes)
    }

    pub fn model(&self) -> Option<String> {
        self.ata_text(27..47)
            .or_else(|| self.attribute("device/model"))
            .or_else(|| self.attribute("device/name"))
    }

    pub fn serial(&self) -> Option<String> {
        let from_scsi = || trimmed(self.raw_attribute("device/vpd_pg80")?.get(4..)?);
        self.attribute("serial")
            .or_else(|| self.attribute("device/serial"))
            .or_else(from_scsi)
            .or_else(|| self.usb_attribute("serial"))
    }

    pub fn wwn(&self) -> Option<String> {
        let id = self
            .attribute("wwid")
            .or_else(|| self.attribute("device/wwid"))?;
        match id.split_once('.')? {
            ("naa", digits) => Some(format!("0x{digits}")),
            ("eui" | "uuid", _) => Some(id),
            _ => None,
        }
    }

    /// Returns the sysfs folder that shows where the hardware is attached. A native NVMe multipath
    /// node is virtual, so its controller's folder is used instead.
    fn hardware_folder(&self) -> PathBuf {
        let controller = entries(&self.folder().join("device"))
            .into_iter()
            .find(|path| path.is_symlink() && name_of(path).starts_with("nvme"));
        controller
            .and_then(|link| link.canonicalize().ok())
            .unwrap_or_else(|| self.folder().to_owned())
    }

    /// Returns the names of the devices on the bus path to this device.
    pub(super) fn ancestor_names(&self) -> Vec<String> {
        self.hardware_folder()
            .iter()
            .map(|name| name.to_string_lossy().into_owned())
            .collect()
    }

    pub fn transport(&self) -> &'static str {
        let ancestor_names = self.ancestor_names();
        let via = |prefix: &str| {
            ancestor_names.iter().any(|name| {
                name.strip_prefix(prefix)
                    .is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
            })
        };
        let kinds = [
            ("usb", "usb"),
            ("nvme", "nvme"),
            ("ata", "sata"),
            ("end_device-", "sas"),
            ("rport-", "fc"),
            ("session", "iscsi"),
            ("mmc", "mmc"),
            ("host", "scsi"),
            ("virtio", "virtio"),
            ("vbd-", "xen"),
            ("loop", "loop"),
        ];
        kinds.into_iter().find(|(prefix, _)| via(prefix)).map_or(
            if ancestor_names.iter().any(|name| name == "virtual") {
                "virtual"
            } else {
                "other"
            },
            |(_, kind)| kind,
        )
    }

    /// Whether the disk is reached over a storage network, so that other machines may use it too.
    pub fn is_networked(&self) -> bool {
        ["fc", "iscsi"].contains(&self.transport())
            || (self.ancestor_names().iter()).any(|name| name == "nvme-fabrics" || name == "rbd")
    }

    /// Whether the disk is one of several logical units of a SCSI drive.
    pub fn shares_its_drive(&self) -> bool {
        let is_unit = |folder: &&PathBuf| folder.join("scsi_device").exists();
        let on_target = entries(&self.folder().join("device/.."));
        on_target.iter().filter(is_unit).count() > 1
    }

    pub(super) fn usb_attribute(&self, name: &str) -> Option<String> {
        let device = self
            .folder()
            .ancestors()
            .find(|folder| folder.join("idVendor").exists())?;
        trimmed(&std::fs::read(device.join(name)).ok()?)
    }
}

pub(super) fn trimmed(bytes: &[u8]) -> Option<String> {
    Some(
        String::from_utf8_lossy(bytes)
            .trim_matches([' ', '\0', '\n'])
            .to_owned(),
    )
    .filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use crate::disk::inventory::Machine;

    #[test]
    fn a_disks_drivers_are_those_of_every_device_above_it() {
        let root = tempfile::tempdir().unwrap();
        let bridge = root.path().join("sys/devices/pci0000:00/0000:00:0e.0");
        let card = bridge.join("pci10000:e0/10000:e1:00.0");
        fs::create_dir_all(card.join("nvme/nvme0/nvme0n1")).unwrap();
        fs::create_dir_all(root.path().join("sys/block")).unwrap();
        symlink("../drivers/vmd", bridge.join("driver")).unwrap();
        symlink("../drivers/nvme", card.join("driver")).unwrap();
        symlink(
            card.join("nvme/nvme0/nvme0n1"),
            root.path().join("sys/block/nvme0n1"),
        )
        .unwrap();
        assert_eq!(
            Machine {
                root: root.path().into()
            }
            .disks()[0]
                .drivers(),
            ["nvme", "vmd"]
        );
    }
}
