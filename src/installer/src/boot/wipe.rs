//! A wipe boot, which erases the disks that an operator was shown, and installs nothing.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tracing::info;

use glowplug_base::hash::sha256_digits;
use glowplug_base::text;

use crate::disk::gpt::Partition;
use crate::disk::inventory::{Device, Machine};
use crate::disk::selector::DiskInfo;
use crate::disk::target::{Access, Target};
use crate::disk::{choose, erase};
use crate::install::old_disk::OldDisk;
use crate::install::options::InstallArgs;
use crate::install::{near_miss, report};
use crate::os;

/// Returns the id of the disk that a line of a hardware report describes. It leaves out the disk's
/// name, which may differ at each boot, and the end of a line that a report would cut short.
pub fn disk_id(line: &str) -> String {
    let details = line.split_once(' ').map_or(line, |(_, details)| details);
    sha256_digits(text::shorten(details, 160).as_bytes())[..10].to_owned()
}

/// Lists the disks that a wipe could erase.
pub fn own_disks(machine: &Machine) -> Vec<DiskInfo> {
    let (mut networked, mut disks) = (machine.disks(), choose::hardware(machine));
    networked.retain(Device::is_networked);
    disks.retain(|disk| (networked.iter()).all(|other| other.path() != Path::new(&disk.path)));
    disks
}

fn kept_on(target: &Arc<Target>, args: &InstallArgs) -> Result<(OldDisk, Vec<Partition>)> {
    let old = OldDisk::read(target, &args.keep_partition)?;
    near_miss::check(&args.keep_partition, &old)?;
    // Numbers refer to the install disk.
    let table = (old.table.iter()).filter(|table| os::installed_on(table).is_some());
    let is_numbered = |partition: &&Partition| {
        !old.kept.contains(partition)
            && (args.keep_number.iter()).any(|numbers| numbers.contains(&partition.number))
    };
    let numbered = table
        .flat_map(|table| &table.partitions)
        .filter(is_numbered);
    let kept = old.kept.iter().chain(numbered).cloned().collect();
    Ok((old, kept))
}

/// Erases the disks with these ids, and returns a line about each. It erases none unless the machine
/// has exactly those disks.
pub fn run(machine: &Machine, ids: &[String], args: &InstallArgs) -> Result<String> {
    let disks = own_disks(machine);
    let lines = Vec::from_iter(disks.iter().map(choose::summary));
    let mut present = Vec::from_iter(lines.iter().map(|line| disk_id(line)));
    let mut confirmed = ids.to_vec();
    present.sort();
    confirmed.sort();
    ensure!(
        present == confirmed,
        "nothing was erased, because the machine's disks are not those that were confirmed; it has: {}. Run remove --wipe again to confirm these",
        lines.join(", ")
    );
    let access = Access {
        writable: true,
        may_release_active: false,
    };
    let open = |disk: &DiskInfo| {
        let target = Arc::new(Target::open(machine, disk.path.as_ref(), access)?);
        ensure!(target.uses.is_empty(), "it is in use");
        anyhow::Ok((kept_on(&target, args)?, target))
    };
    let opened = disks
        .iter()
        .map(|disk| open(disk).context(disk.path.clone()));
    let plans = Vec::from_iter(opened.collect::<Result<Vec<_>>>()?.into_iter().zip(lines));
    let outcomes = glowplug_base::sys::threads::each(&plans, |(((old, kept), target), line)| {
        info!("erasing {line}");
        let on_progress = |percent| report::progress(&format!("erasing {line}"), Some(percent));
        let how = match old.table.as_ref().filter(|_| !kept.is_empty()) {
            None => erase::whole(target, &on_progress).map(|method| format!("by {method}")),
            Some(table) => erase::around(target, table, kept, &on_progress).map(|()| {
                let labels = Vec::from_iter(kept.iter().map(|partition| partition.label.clone()));
                format!("by writing zeros, except for {}", text::first_few(&labels))
            }),
        };
        Ok(format!(
            "erased {line} {}",
            how.with_context(|| format!("erasing {line}"))?
        ))
    });
    Ok(outcomes?.join("\n"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Adds a disk at this place under /sys/devices.
    fn add_disk(machine: &Machine, place: &str, name: &str, minor: u32) {
        let sys = machine.root.join("sys");
        let hardware = sys.join("devices").join(place);
        let folder = hardware.join("block").join(name);
        for folder in [&folder, &hardware.join("scsi_device"), &sys.join("block")] {
            fs::create_dir_all(folder).unwrap();
        }
        fs::write(folder.join("size"), "99999999").unwrap();
        fs::write(folder.join("dev"), format!("8:{minor}")).unwrap();
        std::os::unix::fs::symlink(hardware, folder.join("device")).unwrap();
        std::os::unix::fs::symlink(folder, sys.join("block").join(name)).unwrap();
    }

    #[test]
    fn no_wipe_reaches_past_a_disk_of_the_machines_own() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine {
            root: root.path().into(),
        };
        let places = [
            ("pci/host0/target0:0:0/0:0:0:0", "sda"),
            ("pci/host0/target0:0:1/0:0:1:0", "sdb"),
            ("pci/host0/target0:0:1/0:0:1:1", "sdc"),
            ("pci/host1/rport-1:0-0/target1:0:0/1:0:0:0", "sdd"),
            ("virtual/nvme-fabrics/ctl/nvme0", "nvme0n1"),
            ("rbd/0", "rbd0"),
        ];
        for ((place, name), minor) in places.into_iter().zip((0..).step_by(16)) {
            add_disk(&machine, place, name, minor);
        }
        let own = Vec::from_iter(own_disks(&machine).into_iter().map(|disk| disk.path));
        let names = Vec::from_iter(own.iter().filter_map(|path| path.rsplit('/').next()));
        assert_eq!(names, ["sda", "sdb", "sdc"]);
        let shared = machine.disks().into_iter().filter(Device::shares_its_drive);
        assert_eq!(
            Vec::from_iter(shared.map(|disk| disk.name())),
            ["sdb", "sdc"]
        );
    }

    #[test]
    fn a_disks_id_follows_its_whole_serial_and_not_its_name() {
        let id = |name: &str, last: u8| {
            let model = "A model with a name of forty characters.";
            disk_id(&format!(
                "{name} (3.5 TiB, nvme, {model}, serial 1234567890123456789{last})"
            ))
        };
        assert_eq!(id("/dev/sda", 1), id("/dev/nvme0n1", 1));
        assert_ne!(id("/dev/sda", 1), id("/dev/sda", 2));
    }
}
