//! Chooses a disk by a selector or by flatcar-install's rule, and explains why each disk was or was
//! not chosen.

use std::cmp::Ordering;
use std::path::PathBuf;

use anyhow::{Result, bail};
use nix::sys::stat::major;
use serde::Serialize;

use glowplug_base::text;

use super::holders;
use super::inventory::{Device, Machine};
use super::selector::{DiskInfo, Selector};

const MIN_BYTES: u64 = 10_000_000_000;

/// Restricts the choice of disk by major device number (`-I` and `-e`).
#[derive(Clone, Debug, Default)]
pub struct Majors {
    pub include: Vec<u64>,
    pub exclude: Vec<u64>,
}

impl Majors {
    pub fn allows(&self, major: u64) -> bool {
        (self.include.is_empty() || self.include.contains(&major)) && !self.exclude.contains(&major)
    }
}

/// Whether one disk was chosen, and why.
#[derive(Serialize)]
pub struct Verdict {
    #[serde(flatten)]
    pub facts: DiskInfo,
    pub chosen: bool,
    pub matches: bool,
    pub reason: String,
    pub used_by: Vec<String>,
}

pub fn by_selector(machine: &Machine, selector: &Selector) -> Vec<Verdict> {
    by_selector_except(machine, selector, None)
}

/// Like `by_selector`, but rejects `install_disk` and every other path to it.
pub fn by_selector_except(
    machine: &Machine,
    selector: &Selector,
    install_disk: Option<&Device>,
) -> Vec<Verdict> {
    let mut candidates: Vec<Device> = Vec::new();
    let reject_reason = |disk: &Device, facts: &DiskInfo| {
        if install_disk
            .is_some_and(|install_disk| install_disk == disk || install_disk.is_path_to(disk))
        {
            return Some("it is the install disk".to_owned());
        }
        if let Some(term) = selector.failed_term(facts) {
            return Some(format!("it does not match {term}"));
        }
        let is_removable_or_virtual =
            facts.removable || matches!(facts.transport.as_str(), "usb" | "loop" | "virtual");
        if is_removable_or_virtual && !selector.names_a_disk() {
            return Some(format!(
                "{} media are left out unless named",
                if facts.removable {
                    "removable"
                } else {
                    &facts.transport
                }
            ));
        }
        let first = candidates
            .iter()
            .find(|first| first.is_path_to(disk))
            .map(Device::path);
        candidates.push(disk.clone());
        first.map(|first| format!("it is another path to {}", first.display()))
    };
    evaluate_disks(machine, selector.prefers, reject_reason)
}

/// Lists the disks that firmware could boot from and an install could write to. A disk with several
/// paths is listed once.
pub fn hardware(machine: &Machine) -> Vec<DiskInfo> {
    let mut seen: Vec<Device> = Vec::new();
    let reject_reason = |disk: &Device, facts: &DiskInfo| {
        let is_virtual = disk.backing_file().is_some() || facts.transport == "virtual";
        let is_second_path = seen.iter().any(|first| first.is_path_to(disk));
        seen.push(disk.clone());
        (is_virtual || is_second_path)
            .then(|| "it is virtual, or another path to a listed disk".to_owned())
    };
    let verdicts = evaluate_disks(machine, None, reject_reason).into_iter();
    verdicts
        .filter(|verdict| verdict.matches)
        .map(|verdict| verdict.facts)
        .collect()
}

/// Implements flatcar-install's `-s`, which picks the smallest unused disk larger than 10 GB.
pub fn by_smallest(machine: &Machine, majors: &Majors) -> Vec<Verdict> {
    let reject_reason = |disk: &Device, _: &DiskInfo| {
        if !majors.allows(major(disk.number())) {
            Some(format!(
                "its major number {} is left out by -I or -e",
                major(disk.number())
            ))
        } else if ["ram", "zram"]
            .iter()
            .any(|kind| disk.name().starts_with(kind))
            || !disk.members().is_empty()
        {
            Some("it is in memory, or built on another device".to_owned())
        } else if disk.size() <= MIN_BYTES {
            Some("it is too small: -s needs more than 10 GB".to_owned())
        } else {
            holders::of_device(machine, disk)
                .pop()
                .map(|usage| usage.description)
        }
    };
    evaluate_disks(machine, Some(Ordering::Less), reject_reason)
}

/// Returns a verdict for each disk. `reject_reason` says why a disk is unsuitable, if it is.
fn evaluate_disks(
    machine: &Machine,
    prefers: Option<Ordering>,
    mut reject_reason: impl FnMut(&Device, &DiskInfo) -> Option<String>,
) -> Vec<Verdict> {
    let (mut verdicts, boot_media) = (Vec::new(), machine.boot_media());
    for disk in machine
        .disks()
        .iter()
        .filter(|disk| disk.size() > 0 && disk.attribute("hidden").as_deref() != Some("1"))
    {
        let facts = disk.info();
        let rejection = match disk.holders().iter().find(|holder| holder.is_multipath()) {
            Some(map) => Some(format!(
                "it is a path of the multipath device {}",
                map.path().display()
            )),
            None if boot_media.contains(disk) => Some("this machine booted from it".to_owned()),
            None if disk.is_read_only() || !disk.is_readable_disk() || disk.parent().is_some() => {
                Some("it is read-only, or not a disk".to_owned())
            }
            None => reject_reason(disk, &facts),
        };
        let used_by = holders::of_device(machine, disk)
            .into_iter()
            .map(|usage| usage.description)
            .collect();
        verdicts.push(Verdict {
            facts,
            chosen: false,
            matches: rejection.is_none(),
            reason: rejection.unwrap_or_default(),
            used_by,
        });
    }
    rank(&mut verdicts, prefers);
    verdicts
}

/// Chooses one of the matching disks, if the choice is unambiguous, and sets each match's reason.
fn rank(verdicts: &mut [Verdict], prefers: Option<Ordering>) {
    let mut matching: Vec<_> = verdicts
        .iter_mut()
        .filter(|verdict| verdict.matches)
        .collect();
    // The sort is stable, so if two disks have the same size, the first by name wins.
    matching.sort_by_key(|verdict| {
        if prefers == Some(Ordering::Greater) {
            u64::MAX - verdict.facts.size
        } else {
            verdict.facts.size
        }
    });
    let count = matching.len();
    for (position, verdict) in matching.into_iter().enumerate() {
        verdict.chosen = position == 0 && (count == 1 || prefers.is_some());
        verdict.reason = match prefers {
            _ if count == 1 => "it is the only match",
            None => "it matches, but so does another",
            Some(_) if position > 0 => "it matches, but another is preferred",
            Some(Ordering::Greater) => "it is the largest match",
            Some(_) => "it is the smallest match",
        }
        .to_owned();
    }
}

/// Returns the path of the chosen disk. `rule` is the user's selector or flag, which the error
/// message quotes.
pub fn chosen(verdicts: &[Verdict], rule: &str) -> Result<PathBuf> {
    if let Some(verdict) = verdicts.iter().find(|verdict| verdict.chosen) {
        return Ok(verdict.facts.path.clone().into());
    }
    let lines: String = verdicts
        .iter()
        .map(|verdict| format!("\n  {}: {}", summary(&verdict.facts), verdict.reason))
        .collect();
    match verdicts.iter().filter(|verdict| verdict.matches).count() {
        0 => bail!("no disk matches {rule}; change it, or name a disk by its path{lines}"),
        count => bail!(
            "{count} disks match {rule}; add a term such as serial=, or smallest or largest{lines}"
        ),
    }
}

pub fn summary(facts: &DiskInfo) -> String {
    let details = [
        Some(text::size(facts.size)),
        Some(facts.transport.clone()),
        facts.model.clone(),
        facts
            .serial
            .as_ref()
            .map(|serial| format!("serial {serial}")),
    ];
    format!(
        "{} ({})",
        facts.path,
        text::excerpt(&details.into_iter().flatten().collect::<Vec<_>>().join(", "))
    )
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn write(machine: &Machine, path: &str, text: &str) {
        let path = machine.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn takes_the_smallest_unused_disk_among_the_allowed_majors() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine {
            root: root.path().into(),
        };
        let disks = [
            ("sda", "8:0", 10),
            ("sdb", "8:16", 11),
            ("sdc", "8:32", 12),
            ("sdd", "8:48", 13),
            ("sdf", "8:80", 20),
            ("sde", "8:64", 20),
            ("zram0", "252:0", 11),
            ("nvme0n1", "259:0", 30),
        ];
        for (name, number, gigabytes) in disks {
            write(&machine, &format!("sys/block/{name}/dev"), number);
            write(
                &machine,
                &format!("sys/block/{name}/size"),
                &(gigabytes * 1_953_125u64).to_string(),
            );
        }
        write(&machine, "sys/block/sdb/sdb1/partition", "1");
        write(&machine, "sys/block/sdb/sdb1/dev", "8:17");
        write(
            &machine,
            "proc/self/mountinfo",
            "30 1 8:17 / /data rw - ext4 /dev/root rw\n",
        );
        write(
            &machine,
            "proc/swaps",
            "Filename Type\n/dev/sdc partition\n",
        );
        write(&machine, "sys/block/sdd/holders/md0/md/level", "raid1");

        let choose = |include: &[u64], exclude: &[u64]| {
            chosen(
                &by_smallest(
                    &machine,
                    &Majors {
                        include: include.to_vec(),
                        exclude: exclude.to_vec(),
                    },
                ),
                "-s",
            )
        };
        assert_eq!(choose(&[], &[]).unwrap(), PathBuf::from("/dev/sde"));
        assert_eq!(choose(&[259], &[]).unwrap(), PathBuf::from("/dev/nvme0n1"));
        assert_eq!(choose(&[], &[8]).unwrap(), PathBuf::from("/dev/nvme0n1"));
        assert!(
            choose(&[7], &[])
                .unwrap_err()
                .to_string()
                .contains("/dev/sda (9.3 GiB, other): its major number 8")
        );
    }

    #[test]
    fn a_selector_needs_one_match_and_skips_removable_media_and_second_paths() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine {
            root: root.path().into(),
        };
        fs::create_dir_all(root.path().join("sys/block")).unwrap();
        let disks = [
            ("sda", "usb1/1-1", "", 16),
            ("sdb", "host1/rport-1:0-0", "naa.60", 500),
            ("sdc", "host2/rport-2:0-0", "naa.60", 500),
            ("sdd", "ata1", "naa.50", 240),
        ];
        for (name, bus, wwid, gigabytes) in disks {
            let folder = format!("sys/devices/{bus}/block/{name}");
            write(
                &machine,
                &format!("{folder}/size"),
                &(gigabytes * 1_953_125u64).to_string(),
            );
            write(&machine, &format!("{folder}/device/wwid"), wwid);
            std::os::unix::fs::symlink(
                root.path().join(folder),
                root.path().join("sys/block").join(name),
            )
            .unwrap();
        }
        let choose = |selector: &str| {
            chosen(
                &by_selector(&machine, &Selector::parse(selector).unwrap()),
                selector,
            )
            .map_or_else(|error| error.to_string(), |path| path.display().to_string())
        };
        assert_eq!(
            ["smallest", "transport=usb", "size>400G", "wwn=0x60"].map(choose),
            ["/dev/sdd", "/dev/sda", "/dev/sdb", "/dev/sdb"]
        );
        assert!(
            choose("size>1G").starts_with("2 disks match")
                && choose("size>1G").contains("another path to /dev/sdb")
        );
        assert!(choose("size<20G").contains("usb media are left out unless named"));
    }
}
