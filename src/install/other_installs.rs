//! Other disks that carry a system which finds its root by label, and with two picks one at random.

use std::sync::Arc;

use anyhow::{Result, bail};
use tracing::warn;

use super::record::{self, Present};
use crate::disk::inventory::{Device, Machine};
use crate::disk::target::{Access, Target};
use crate::disk::{choose, names};
use crate::{os, storage};

/// Disks can swap names between two boots, and `keep` must not then erase a second one.
pub fn check_none_is_kept(machine: &Machine, target: &Target, id: Option<&str>) -> Result<()> {
    let is_real = |disk: &Device| disk.is_readable_disk() && disk.backing_file().is_none();
    if !target.device.as_ref().is_some_and(is_real) {
        return Ok(());
    }
    for disk in machine.disks().iter().filter(|disk| is_real(disk)) {
        if let Ok(other) = Target::examine(machine, &disk.path())
            && !other.footprint.overlaps(&target.footprint)
            && let Ok(Present::Wanted(_)) = record::finished_install(&other, id)
        {
            bail!(
                "--if-installed keep: the finished install is on {}, not on {}; name that disk, \
                 or give a new install id, as glowplug-server reinstall does",
                choose::summary(&disk.facts()),
                target.path.display()
            );
        }
    }
    Ok(())
}

/// Warns of each, or opens it to be cleared.
pub fn find(
    machine: &Machine,
    storage: &storage::Plan,
    clear: Option<Access>,
) -> Result<Vec<Arc<Target>>> {
    let mut planned = storage.disks();
    let Some(target) = planned.next().and_then(|disk| disk.target.device.as_ref()) else {
        return Ok(Vec::new());
    };
    for disk in planned {
        if let Some(system) = disk.table.as_ref().and_then(os::installed_on) {
            warn!(
                "{} has {}'s labels too, so the next boot may pick its root; give it wipe_table",
                disk.name,
                system.name()
            );
        }
    }
    // A machine does not boot from loop devices, and an image is not booted beside the host's
    // disks.
    let is_loop = |disk: &Device| disk.backing_file().is_some();
    let mut found: Vec<Arc<Target>> = Vec::new();
    for disk in machine
        .disks()
        .iter()
        .filter(|disk| disk.is_readable_disk() && is_loop(disk) == is_loop(target))
    {
        let Ok(other) = Target::examine(machine, &disk.path()) else {
            continue;
        };
        let mut known = storage.disks().map(|disk| &disk.target).chain(&found);
        let is_known = known.any(|own| own.footprint.overlaps(&other.footprint));
        let table = other.table().ok().flatten().filter(|_| !is_known);
        let Some(system) = table.as_ref().and_then(os::installed_on) else {
            continue;
        };
        match clear {
            Some(access) => found.push(Arc::new(names::open(machine, &disk.path(), access)?)),
            None => warn!(
                "{} has {}'s labels too, so the next boot may pick its root; --clear-other-installs erases it",
                choose::summary(&disk.facts()),
                system.name()
            ),
        }
    }
    Ok(found)
}
