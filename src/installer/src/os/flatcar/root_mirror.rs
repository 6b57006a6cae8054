//! Puts ROOT on a RAID 1. The install creates a member partition on each disk. The first boot
//! creates the array, because ROOT gets its contents only then.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use uuid::Uuid;

use glowplug_ignition::model::{Config, Filesystem, Storage};
use glowplug_ignition::version::{self, Spec};

use super::layout::ROOT;
use crate::disk::gpt::Table;
use crate::disk::names::BOOT_DISK;
use crate::os::setup::Setup;
use crate::os::system::RootMirror;

/// Flatcar's initramfs assembles arrays whose members are partitions of this type.
const MEMBER_TYPE: &str = "be9067b9-ea49-4f15-b4f6-f36f8c9e1818";

/// The array is not called `root`, because mdadm treats a name as a path if that path exists, and
/// `root` exists in an initramfs.
const ARRAY: &str = "root_array";

pub fn plan(image: &Table, second_disk: &str, setup: &Setup) -> Result<RootMirror> {
    check(setup)?;
    let root = image
        .labelled(ROOT.label)
        .context("the image has no ROOT")?;
    let guids = [Uuid::new_v4(), Uuid::new_v4()];
    let name = |guid: Uuid| format!("/dev/disk/by-partuuid/{guid}");
    let member = |index: usize, start: u64| {
        let (label, guid) = (format!("ROOT-{}", index + 1), guids[index].to_string());
        json!([{"label": label, "guid": guid, "typeGuid": MEMBER_TYPE, "startMiB": start}])
    };
    // The members are wiped, or an earlier install's array would be assembled before Ignition could
    // create the new one.
    let blank = |guid| json!({"device": name(guid), "format": "none", "wipeFilesystem": true});
    let formatted = |device: String, label: &str| json!({"device": device, "format": ROOT.filesystem, "label": label, "wipeFilesystem": true});
    Ok(RootMirror {
        now: storage(json!({
            "disks": [
                {"device": BOOT_DISK, "partitions": member(0, root.range.end.div_ceil(1 << 20))},
                {"device": second_disk, "wipeTable": true, "partitions": member(1, 0)},
            ],
            "filesystems": guids.map(blank),
        }))?,
        at_first_boot: storage(json!({
            "raid": [{"name": ARRAY, "level": "raid1", "devices": guids.map(name)}],
            "filesystems": [formatted(format!("/dev/md/{ARRAY}"), ROOT.label), formatted(name(root.guid), "unused")],
        }))?,
    })
}

fn storage(section: Value) -> Result<Storage> {
    let config = json!({"ignition": {"version": "3.3.0"}, "storage": section});
    let config: Config = glowplug_ignition::parse(config.to_string().as_bytes())?;
    Ok(config.storage)
}

fn check(setup: &Setup) -> Result<()> {
    ensure!(
        setup.user_data.is_none() && setup.copied_units.is_empty(),
        "-c and -n put files on the ROOT partition that the array replaces; put them in the Ignition config"
    );
    ensure!(
        setup.ignition.is_some() && matches!(version::of(&setup.config)?, Spec::V3(_)),
        "Ignition makes the array, so it needs a config of spec 3; give one with -i"
    );
    let is_root = |filesystem: &Filesystem| {
        filesystem.label == ROOT.label || filesystem.device.ends_with("label/ROOT")
    };
    let storage = &setup.config.storage;
    ensure!(
        !storage.filesystems.iter().any(is_root)
            && storage.raid.iter().all(|array| array.name != ARRAY),
        "the Ignition config creates its own ROOT; leave one of the two out"
    );
    Ok(())
}
