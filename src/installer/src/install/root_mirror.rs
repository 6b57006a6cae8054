//! `--root-mirror`: finds the second disk, and asks the system how to set up the two disks.

use anyhow::{Context, Result, bail, ensure};
use tracing::info;

use glowplug_base::text;
use glowplug_ignition::model::Storage;

use super::existing::{self, Existing};
use super::options::{DiskChoice, IfInstalled, Install};
use super::source::Image;
use crate::disk::inventory::Machine;
use crate::disk::target::Target;
use crate::disk::{choose, names};
use crate::os::setup::Setup;

/// Returns the second disk, and the name by which a storage section should refer to it.
pub fn second_disk(
    machine: &Machine,
    choice: &DiskChoice,
    first: &Target,
) -> Result<(Target, String)> {
    let (path, is_identified) = match choice {
        DiskChoice::Named(path) => (std::path::absolute(path)?, false),
        DiskChoice::Selected(selector) => {
            let verdicts = choose::by_selector_except(machine, selector, first.device.as_ref());
            let path = choose::chosen(&verdicts, &selector.to_string())?;
            (path, selector.names_a_disk())
        }
        DiskChoice::Auto | DiskChoice::Smallest(_) => bail!("name a disk, or give a selector"),
    };
    let name = path.display().to_string();
    let second = names::locate(machine, &path)
        .and_then(|location| Target::open_for_planning(machine, &location.disk));
    let second = second.with_context(|| name.clone())?;
    ensure!(
        !second.footprint.overlaps(&first.footprint),
        "{name} is the install disk; name another"
    );
    // The guards trust a stable name more than a kernel name such as /dev/sdb.
    let stable_name = second.device.as_ref().filter(|_| is_identified);
    let stable_name = stable_name.and_then(|device| device.links().into_iter().next());
    Ok((second, stable_name.unwrap_or(name)))
}

/// Returns the storage to add to the snippets, and records in `setup` what the first boot must
/// create.
pub fn plan(
    machine: &Machine,
    install: &Install,
    first: &Target,
    image: &Image<'_>,
    setup: &mut Setup,
) -> Result<Storage> {
    let Some(choice) = &install.root_mirror else {
        return Ok(Storage::default());
    };
    let (second, name) = second_disk(machine, choice, first)?;
    if install.if_installed == IfInstalled::Keep {
        match existing::examine(&second, install.install_id.as_deref())? {
            // `guards` refuses a first install on a used disk, and says what the disk holds.
            _ if install.first_install => {}
            Existing::Finished(_) => bail!(
                "the finished install that is to be kept is on {name}; make that the install disk"
            ),
            Existing::Damaged(damage) => damage.check_replaceable(install).context(name.clone())?,
            Existing::Nothing | Existing::Superseded(_) => {}
        }
    }
    let mirror = image.system.mirror_root(&image.table, &name, setup)?;
    let root = image.table.labelled(image.system.layout().root);
    let root = root.map_or(0..0, |root| root.range.clone());
    let size = second.size.min(first.size.saturating_sub(root.end));
    ensure!(
        size > root.end - root.start,
        "the two disks leave {} for the array, which is less than the image's own root has; use larger ones",
        text::size(size)
    );
    info!(
        "the root will be a RAID 1 of up to {}, with {name}",
        text::size(size)
    );
    setup.storage = mirror.at_first_boot;
    Ok(mirror.now)
}
