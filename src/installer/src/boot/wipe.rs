//! A wipe boot, which erases the disks that an operator was shown, and installs nothing.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tracing::info;

use glowplug_base::hash::sha256_digits;
use glowplug_base::text;

use crate::disk::gpt::Partition;
use crate::disk::inventory::Machine;
use crate::disk::selector::DiskInfo;
use crate::disk::target::{Access, Target};
use crate::disk::{choose, erase};
use crate::install::old_disk::OldDisk;
use crate::install::options::InstallArgs;
use crate::install::{near_miss, report};
use crate::os;

/// Other machines may use a disk that is reached over these.
const SHARED_TRANSPORTS: [&str; 2] = ["fc", "iscsi"];

/// Returns the id of the disk that a line of a hardware report describes. It leaves out the disk's
/// name, which may differ at each boot.
pub fn disk_id(line: &str) -> String {
    let details = line.split_once(' ').map_or(line, |(_, details)| details);
    sha256_digits(text::shorten(details, 80).as_bytes())[..10].to_owned()
}

/// Lists the disks that a wipe could erase.
pub fn own_disks(machine: &Machine) -> Vec<DiskInfo> {
    let mut disks = choose::hardware(machine);
    disks.retain(|disk| !SHARED_TRANSPORTS.contains(&disk.transport.as_str()));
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
    let unlisted = lines.iter().find(|line| !ids.contains(&disk_id(line)));
    ensure!(
        unlisted.is_none() && disks.len() == ids.len(),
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
