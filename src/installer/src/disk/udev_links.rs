//! Computes the links under /dev that udev would create for a disk.

use std::path::Path;

use glowplug_base::sys::files::{entries, name_of};

use super::identity::trimmed;
use super::inventory::Device;

impl Device {
    pub fn links(&self) -> Vec<String> {
        let by_id = self
            .ids()
            .into_iter()
            .map(|id| format!("/dev/disk/by-id/{}", udev_safe(&id)));
        let by_path = self
            .bus_paths()
            .into_iter()
            .map(|path| format!("/dev/disk/by-path/{path}"));
        let mapped = self
            .attribute("dm/name")
            .into_iter()
            .flat_map(|name| {
                [
                    Some(format!("/dev/mapper/{name}")),
                    logical_volume_path(&name),
                ]
            })
            .flatten();
        by_id.chain(by_path).chain(mapped).collect()
    }

    fn ids(&self) -> Vec<String> {
        let (model, serial) = (self.model().unwrap_or_default(), self.serial());
        let mut ids: Vec<_> = [("dm-name", "dm/name"), ("dm-uuid", "dm/uuid")]
            .iter()
            .filter_map(|(kind, file)| Some(format!("{kind}-{}", self.attribute(file)?)))
            .collect();
        let of_serial = |prefix: String| serial.as_ref().map(|serial| format!("{prefix}{serial}"));
        match self.transport() {
            "nvme" => {
                let name = of_serial(format!("nvme-{model}_"));
                ids.extend(
                    name.iter()
                        .zip(self.attribute("nsid"))
                        .map(|(name, namespace)| format!("{name}_{namespace}")),
                );
                ids.extend(name.filter(|_| {
                    self.attribute("nsid")
                        .is_none_or(|namespace| namespace == "1")
                }));
                ids.extend(self.attribute("wwid").map(|id| format!("nvme-{id}")));
                return ids;
            }
            "virtio" => ids.extend(of_serial("virtio-".into())),
            "mmc" => ids.extend(of_serial(format!("mmc-{model}_"))),
            "usb" => {
                let [vendor, serial] = [
                    self.attribute("device/vendor"),
                    self.usb_attribute("serial"),
                ]
                .map(Option::unwrap_or_default);
                ids.extend(self.scsi_address().map(|[.., target, lun]| {
                    format!("usb-{vendor}_{model}_{serial}-{target}:{lun}")
                }));
            }
            _ if self.attribute("device/vendor").as_deref() == Some("ATA") => {
                ids.extend(of_serial(format!("ata-{model}_")))
            }
            _ => {
                // If the disk has no WWN, udev uses the vendor-specific designator or the serial
                // number.
                let vendor = self.attribute("device/vendor").unwrap_or_default();
                let designator = self
                    .raw_attribute("device/vpd_pg83")
                    .filter(|page| page.get(5).is_some_and(|kind| kind & 15 == 0));
                let designator = designator
                    .and_then(|page| trimmed(page.get(8..8 + usize::from(*page.get(7)?))?));
                ids.extend(
                    designator
                        .map(|id| format!("scsi-0{vendor}_{model}_{id}"))
                        .into_iter()
                        .chain(of_serial(format!("scsi-S{vendor}_{model}_"))),
                );
            }
        }
        let wwn = self.wwn().filter(|wwn| wwn.starts_with("0x"));
        ids.extend(
            wwn.iter()
                .flat_map(|wwn| [format!("wwn-{wwn}"), format!("scsi-3{}", &wwn[2..])]),
        );
        ids
    }

    fn ancestor(&self, prefix: &str) -> Option<&Path> {
        self.folder()
            .ancestors()
            .find(|folder| name_of(folder).starts_with(prefix))
    }

    fn class_value(&self, prefix: &str, class: &str, file: &str) -> Option<String> {
        let folder = self.ancestor(prefix)?;
        trimmed(&std::fs::read(folder.join(class).join(name_of(folder)).join(file)).ok()?)
    }

    fn sas_phy(&self) -> Option<String> {
        let number = |link: &Path| {
            Some(
                name_of(link)
                    .strip_prefix("phy-")?
                    .rsplit(':')
                    .next()?
                    .to_owned(),
            )
        };
        let direct = self
            .ancestor("port-")
            .and_then(|port| entries(port).iter().find_map(|link| number(link)));
        let phy =
            direct.or_else(|| self.class_value("end_device-", "sas_device", "phy_identifier"))?;
        let expander = self.class_value("expander-", "sas_device", "sas_address");
        let expander = expander.map(|address| format!("exp{address}-"));
        Some(format!("{}phy{phy}", expander.unwrap_or_default()))
    }

    fn scsi_address(&self) -> Option<[u64; 4]> {
        let numbers = |name: &String| {
            name.split(':')
                .map(|part| part.parse().ok())
                .collect::<Option<Vec<u64>>>()?
                .try_into()
                .ok()
        };
        self.ancestor_names().iter().rev().find_map(numbers)
    }

    fn bus_paths(&self) -> Vec<String> {
        let is_pci = |name: &String| {
            name.len() >= 12
                && name.split([':', '.']).count() == 4
                && name.contains('.')
                && !name.contains('-')
        };
        let ancestor_names = self.ancestor_names();
        // udev includes the last device of each PCI domain on the path. Intel VMD starts a new
        // domain.
        let runs = ancestor_names.split(|name| !is_pci(name));
        let pci = Vec::from_iter(runs.filter_map(|run| run.last().cloned())).join("-pci-");
        if pci.is_empty() {
            return Vec::new();
        }
        let [host, channel, target, lun] = self.scsi_address().unwrap_or_default();
        let suffixes = match self.transport() {
            "nvme" => vec![format!(
                "-nvme-{}",
                self.attribute("nsid").unwrap_or_default()
            )],
            "virtio" => return vec![format!("pci-{pci}"), format!("virtio-pci-{pci}")],
            "sata" => self
                .class_value("ata", "ata_port", "port_no")
                .iter()
                .flat_map(|port| [format!("-ata-{port}"), format!("-ata-{port}.{target}")])
                .collect(),
            "sas" => Vec::from_iter(self.sas_phy().map(|phy| format!("-sas-{phy}-lun-{lun}"))),
            "fc" => Vec::from_iter(
                self.class_value("target", "fc_transport", "port_name")
                    .map(|port| format!("-fc-{port}-lun-{lun}")),
            ),
            "usb" => Vec::from_iter(
                ancestor_names
                    .iter()
                    .rev()
                    .find_map(|name| name.split_once('-').filter(|(_, port)| port.contains(':')))
                    .map(|(_, port)| format!("-usb-0:{port}-scsi-0:{channel}:{target}:{lun}")),
            ),
            "scsi" => vec![format!(
                "-scsi-{}:{channel}:{target}:{lun}",
                host - self
                    .ancestor("host")
                    .and_then(first_host)
                    .unwrap_or(host)
                    .min(host)
            )],
            _ => Vec::new(),
        };
        suffixes
            .into_iter()
            .map(|suffix| format!("pci-{pci}{suffix}"))
            .collect()
    }
}

/// Returns the controller's lowest SCSI host number. Host numbers depend on probe order, so udev
/// counts from that one.
fn first_host(host: &Path) -> Option<u64> {
    entries(host.parent()?)
        .iter()
        .filter_map(|folder| name_of(folder).strip_prefix("host")?.parse().ok())
        .min()
}

fn udev_safe(name: &str) -> String {
    let safe = |letter: char| {
        if letter.is_alphanumeric() || "#+-.:=@_".contains(letter) {
            letter
        } else {
            '_'
        }
    };
    name.split_whitespace()
        .collect::<Vec<_>>()
        .join("_")
        .chars()
        .map(safe)
        .collect()
}

/// Converts a device-mapper name to /dev/GROUP/VOLUME. LVM joins the two names with a hyphen, and
/// doubles any hyphens within them.
fn logical_volume_path(name: &str) -> Option<String> {
    let marked = name.replace("--", "\0");
    let (group, volume) = marked.split_once('-')?;
    Some(format!("/dev/{group}/{volume}").replace('\0', "-"))
}

#[cfg(test)]
mod tests {
    use crate::disk::inventory::Machine;

    #[test]
    fn a_path_names_one_device_of_each_pci_domain() {
        for (above, expected) in [
            ("0000:00:1d.0/0000:3b:00.0", "pci-0000:3b:00.0"),
            (
                "0000:00:0e.0/pci10000:e0/10000:e0:06.0/10000:e1:00.0",
                "pci-0000:00:0e.0-pci-10000:e1:00.0",
            ),
        ] {
            let root = tempfile::tempdir().unwrap();
            let disk = format!("sys/devices/pci0000:00/{above}/nvme/nvme0/nvme0n1");
            let [disk, block] = [&disk, "sys/block"].map(|path| root.path().join(path));
            std::fs::create_dir_all(&disk).unwrap();
            std::fs::create_dir(&block).unwrap();
            std::fs::write(disk.join("nsid"), "1").unwrap();
            std::os::unix::fs::symlink(disk, block.join("nvme0n1")).unwrap();
            let root = root.path().into();
            let links = Machine { root }.disks()[0].links();
            assert_eq!(links, [format!("/dev/disk/by-path/{expected}-nvme-1")]);
        }
    }
}
