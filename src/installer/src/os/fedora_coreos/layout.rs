//! The partitions of Fedora CoreOS's image.

use crate::disk::gpt::{Partition, Table};
use crate::os::addition::ImagePartition;
use crate::storage::Layout;

/// The disk GUID of an image that has never booted. The first boot replaces it.
pub const DISK_GUID: uuid::Uuid = uuid::uuid!("00000000-0000-4000-a000-000000000001");
pub const ESP: &str = "EFI-SYSTEM";
/// The root partition's label. Its XFS may be too new for the installer's kernel, so the installer
/// writes no files there.
pub const ROOT: &str = "root";
pub const BOOT: ImagePartition = ImagePartition {
    system: super::version::NAME,
    label: "boot",
    filesystem: "ext4",
    mount_points: &["/boot"],
};
pub const MIRROR_ADVICE: &str = "boot_device.mirror in its Butane config instead";

pub const LAYOUT: Layout = Layout {
    root: ROOT,
    root_subvolume: None,
    needed: &[ESP, BOOT.label],
    formats: &[(ROOT, "xfs"), (BOOT.label, BOOT.filesystem), (ESP, "vfat")],
    any_format: None,
    unique_labels: &[BOOT.label, ROOT],
    moves_to: Some(&[BOOT.label, ROOT]),
    accounts: &[("root", 0), ("core", 1000)],
};

/// Returns this disk's members of the /boot and root arrays, if `boot_device.mirror` partitioned
/// it.
pub fn mirror_members(table: &Table) -> Option<(&Partition, &Partition)> {
    table.partitions.iter().find_map(|boot| {
        let number: u8 = boot.label.strip_prefix("boot-")?.parse().ok()?;
        table.labelled(&format!("esp-{number}"))?;
        Some((boot, table.labelled(&format!("root-{number}"))?))
    })
}

/// Whether the image has a partition with this label, or `boot_device.mirror` makes one.
pub fn is_system_label(label: &str) -> bool {
    let is_mirrored = label.rsplit_once('-').is_some_and(|(stem, number)| {
        ["bios", "reserved", "esp", BOOT.label, ROOT].contains(&stem)
            && number.parse::<u8>().is_ok()
    });
    is_mirrored || ["BIOS-BOOT", "reserved", ESP, BOOT.label, ROOT].contains(&label)
}
