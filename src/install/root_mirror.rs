//! `--root-mirror`: the second disk, and what the system wants done with the two.

use anyhow::{Context, Result, ensure};

use super::options::DiskChoice;
use super::source::Image;
use crate::disk::inventory::Machine;
use crate::disk::target::Target;
use crate::disk::{choose, names};
use crate::ignition::model::Storage;
use crate::os::setup::Setup;

/// The name by which a snippet is to know it.
pub fn second_disk(machine: &Machine, choice: &DiskChoice, first: &Target) -> Result<String> {
    let (path, is_sure) = match choice {
        DiskChoice::Named(path) => (path.clone(), false),
        DiskChoice::Selected(selector) => {
            let verdicts = choose::beside(machine, selector, first.device.as_ref());
            let path = choose::chosen(&verdicts, &selector.to_string())?;
            (path, selector.names_a_disk())
        }
        DiskChoice::Smallest(_) => anyhow::bail!("name a disk, or give a selector"),
    };
    let second = Target::examine(machine, &names::locate(machine, &path)?.disk)?;
    ensure!(
        !second.footprint.overlaps(&first.footprint),
        "{} is the install disk; name another",
        path.display()
    );
    // The guards trust a lasting name more than one such as /dev/sdb.
    let lasting = second.device.filter(|_| is_sure);
    let lasting = lasting.and_then(|device| device.links().into_iter().next());
    let absolute = std::path::absolute(path).context("its path")?;
    Ok(lasting.unwrap_or(absolute.display().to_string()))
}

pub fn add(
    second: &str,
    image: &Image<'_>,
    snippets: &mut Storage,
    setup: &mut Setup,
) -> Result<()> {
    let mut mirror = image.system.mirror_root(&image.table, second, setup)?;
    snippets.disks.append(&mut mirror.now.disks);
    snippets.filesystems.append(&mut mirror.now.filesystems);
    setup.storage = mirror.at_first_boot;
    Ok(())
}
