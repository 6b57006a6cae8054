//! The partitions of Flatcar's image.

use crate::os::addition::ImagePartition;
use crate::storage::Layout;

pub const ESP: &str = "EFI-SYSTEM";
pub const USR: &str = "USR-A";
pub const ROOT: ImagePartition = ImagePartition {
    system: "Flatcar",
    label: "ROOT",
    filesystem: "ext4",
    mount_points: &["/"],
};
pub const OEM: ImagePartition = ImagePartition {
    system: "Flatcar",
    label: "OEM",
    filesystem: "btrfs",
    mount_points: &["/oem", "/usr/share/oem"],
};

/// The labels of every partition in the image, and of the members of a mirrored root.
pub const LABELS: [&str; 9] = [
    ESP,
    "BIOS-BOOT",
    USR,
    "USR-B",
    OEM.label,
    "OEM-CONFIG",
    ROOT.label,
    "ROOT-1",
    "ROOT-2",
];

pub const LAYOUT: Layout = Layout {
    root: ROOT.label,
    root_subvolume: Some("root"),
    needed: &[ESP, USR, OEM.label],
    formats: &[
        (ROOT.label, ROOT.filesystem),
        (OEM.label, OEM.filesystem),
        (ESP, "vfat"),
    ],
    // The OEM partition's filesystem type has changed over the years.
    any_format: Some(OEM.label),
    unique_labels: &[],
    moves_to: None,
    accounts: &[("root", 0), ("core", 500)],
};
