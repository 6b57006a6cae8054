//! Expands Butane's `boot_device` into the storage config that puts Fedora CoreOS on mirrored
//! disks, or encrypts its root with LUKS.

use serde_json::{Value, json};

use crate::model::{BootDevice, BootLuks, Config, Json, Mirror, Part};
use crate::problems::At;
use crate::validate;

/// A partition's label prefix, its size in MiB, and its type GUID.
type PartitionTemplate = (&'static str, Option<u32>, Option<&'static str>);

const BIOS: PartitionTemplate = (
    "bios",
    Some(1),
    Some("21686148-6449-6E6F-744E-656564454649"),
);
const PREP: PartitionTemplate = (
    "prep",
    Some(4),
    Some("9E1A2D38-C612-4316-AA26-8B49521E5A8B"),
);
const RESERVED: PartitionTemplate = (
    "reserved",
    Some(1),
    Some("8DA63339-0007-60C0-C436-083AC8230908"),
);
const ESP: PartitionTemplate = (
    "esp",
    Some(127),
    Some("C12A7328-F81F-11D2-BA4B-00A0C93EC93B"),
);
const BOOT: PartitionTemplate = ("boot", Some(384), None);
const ROOT: PartitionTemplate = ("root", None, None);

/// The first three layouts are in every spec. The s390x layouts were added in spec 3.5.
const LAYOUTS: [&str; 6] = [
    "x86_64",
    "aarch64",
    "ppc64le",
    "s390x-virt",
    "s390x-eckd",
    "s390x-zfcp",
];

/// Returns the disk's name prefix and the root partition's number, for layouts that do not find the
/// root partition by its label.
fn named_disk(layout: &str) -> Option<(&'static str, u8)> {
    match layout {
        "s390x-eckd" => Some(("/dev/dasd", 2)),
        "s390x-zfcp" => Some(("/dev/sd", 4)),
        _ => None,
    }
}

fn layout(boot: &BootDevice) -> &str {
    boot.layout_name.as_deref().unwrap_or(LAYOUTS[0])
}

fn has_pins(luks: &BootLuks) -> bool {
    luks.tpm2 == Some(true) || !luks.tang.is_empty()
}

pub fn check(boot: &At<'_, BootDevice>, minor: u8) {
    let (layout, known) = (layout(boot), &LAYOUTS[..if minor >= 5 { 6 } else { 3 }]);
    boot.error_if(
        !known.contains(&layout),
        BootDevice::layout_name,
        format_args!("expected one of {}", known.join(", ")),
    );
    let (mirror, luks) = (boot.get(BootDevice::mirror), boot.get(BootDevice::luks));
    let (is_mirrored, is_s390x) = (!mirror.devices.is_empty(), layout.starts_with("s390x"));
    mirror.error_if(
        mirror.devices.len() == 1,
        Mirror::devices,
        "a mirror needs two disks or more",
    );
    for device in validate::distinct(&mirror, Mirror::devices) {
        if !validate::is_clean_path(&device) {
            device.error("an absolute path is required");
        }
    }
    let report = if minor >= 6 {
        At::error_if
    } else {
        At::warn_if
    };
    report(
        boot,
        is_mirrored && boot.layout_name.is_none(),
        BootDevice::mirror,
        "a mirror needs a layout, such as x86_64",
    );
    boot.error_if(
        is_mirrored && is_s390x,
        BootDevice::mirror,
        "s390x does not support a mirror",
    );

    validate::tang_servers(&luks, BootLuks::tang);
    luks.error_if(
        luks.cex.enabled && (!is_s390x || has_pins(&luks)),
        BootLuks::cex,
        "cex needs an s390x layout, and cannot be combined with tang or tpm2",
    );
    if let Some((prefix, _)) = named_disk(layout) {
        let suffix = luks
            .device
            .rsplit_once(prefix)
            .map(|(_, suffix)| suffix.as_bytes());
        luks.error_if(
            !matches!(suffix, Some([b'a'..=b'z'])),
            BootLuks::device,
            format_args!("this layout needs a disk such as {prefix}a"),
        );
    }
    luks.error_if(
        minor >= 6 && !luks.device.is_empty() && !has_pins(&luks) && !luks.cex.enabled,
        BootLuks::device,
        "nothing would unlock this device; set tang, tpm2 or cex",
    );
}

/// Returns the config that `boot_device` stands for. The user's config is merged over it.
pub fn expand(boot: &BootDevice) -> Config {
    let (devices, luks) = (&boot.mirror.devices, &boot.luks);
    let is_encrypted = has_pins(luks) || luks.cex.enabled;
    if devices.is_empty() && !is_encrypted {
        return Config::default();
    }
    let (mut storage, mut filesystems) = (json!({}), Vec::new());
    let mut add_filesystem = |device: &str, format: &str, label: &str| {
        filesystems.push(
            json!({"device": device, "format": format, "label": label, "wipeFilesystem": true}),
        );
    };
    let mut root = named_disk(layout(boot)).map_or(by_label("root"), |(_, number)| {
        format!("{}{number}", luks.device)
    });
    if !devices.is_empty() {
        let templates = match layout(boot) {
            "x86_64" => [BIOS, ESP, BOOT, ROOT],
            "aarch64" => [RESERVED, ESP, BOOT, ROOT],
            _ => [PREP, RESERVED, BOOT, ROOT],
        };
        let labels = |prefix: &'static str| {
            (1..=devices.len()).map(move |number| format!("{prefix}-{number}"))
        };
        for label in labels(ESP.0).filter(|_| templates.contains(&ESP)) {
            add_filesystem(&by_label(&label), "vfat", &label);
        }
        add_filesystem("/dev/md/md-boot", "ext4", "boot");
        let members = |prefix| Vec::from_iter(labels(prefix).map(|label| by_label(&label)));
        storage["disks"] = devices
            .iter()
            .zip(1..)
            .map(|(device, number)| disk(device, number, templates))
            .collect();
        storage["raid"] = json!([
            // Metadata 1.0 puts the superblock at the end, so GRUB can read each member as a plain
            // filesystem.
            {"name": "md-boot", "level": "raid1", "devices": members(BOOT.0), "options": ["--metadata=1.0"]},
            {"name": "md-root", "level": "raid1", "devices": members(ROOT.0)},
        ]);
        root = "/dev/md/md-root".to_owned();
    }
    if is_encrypted {
        storage["luks"] = json!([volume(luks, &root)]);
        root = "/dev/mapper/root".to_owned();
    }
    add_filesystem(&root, "xfs", "root");
    storage["filesystems"] = filesystems.into();
    Config::from_json(json!({ "storage": storage }))
}

fn by_label(label: &str) -> String {
    format!("/dev/disk/by-partlabel/{label}")
}

fn disk(device: &str, number: usize, templates: [PartitionTemplate; 4]) -> Value {
    let partitions = templates.map(|(prefix, size, type_guid)| json!({"label": format!("{prefix}-{number}"), "sizeMiB": size, "typeGuid": type_guid}));
    json!({"device": device, "wipeTable": true, "partitions": partitions})
}

fn volume(luks: &BootLuks, device: &str) -> Value {
    let mut volume = json!({
        "name": "root", "label": "luks-root", "device": device, "wipeVolume": true, "discard": luks.discard,
    });
    if luks.cex.enabled {
        volume["cex"] = luks.cex.to_json();
    } else {
        volume["clevis"] =
            json!({"tang": luks.tang.to_json(), "tpm2": luks.tpm2, "threshold": luks.threshold});
    }
    volume
}
