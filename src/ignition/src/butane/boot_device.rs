//! `boot_device`: the storage that puts Fedora CoreOS on mirrored disks, or its root in LUKS.

use serde_json::{Value, json};

use crate::model::{BootDevice, BootLuks, Config, Json, Mirror, Part};
use crate::problems::At;
use crate::validate;

/// The start of a partition's label, its size in MiB, and its type.
type Shape = (&'static str, Option<u32>, Option<&'static str>);

const BIOS: Shape = (
    "bios",
    Some(1),
    Some("21686148-6449-6E6F-744E-656564454649"),
);
const PREP: Shape = (
    "prep",
    Some(4),
    Some("9E1A2D38-C612-4316-AA26-8B49521E5A8B"),
);
const RESERVED: Shape = (
    "reserved",
    Some(1),
    Some("8DA63339-0007-60C0-C436-083AC8230908"),
);
const ESP: Shape = (
    "esp",
    Some(127),
    Some("C12A7328-F81F-11D2-BA4B-00A0C93EC93B"),
);
const BOOT: Shape = ("boot", Some(384), None);
const ROOT: Shape = ("root", None, None);

/// Those from the fourth on came with spec 3.5.
const LAYOUTS: [&str; 6] = [
    "x86_64",
    "aarch64",
    "ppc64le",
    "s390x-virt",
    "s390x-eckd",
    "s390x-zfcp",
];

/// How the disk's name starts, and the root's number, where the root is not found by its label.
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
        "s390x has no mirror",
    );

    validate::tang_servers(&luks, BootLuks::tang);
    luks.error_if(
        luks.cex.enabled && (!is_s390x || has_pins(&luks)),
        BootLuks::cex,
        "cex needs a layout of s390x, and goes with neither tang nor tpm2",
    );
    if let Some((start, _)) = named_disk(layout) {
        let last = luks
            .device
            .rsplit_once(start)
            .map(|(_, last)| last.as_bytes());
        luks.error_if(
            !matches!(last, Some([b'a'..=b'z'])),
            BootLuks::device,
            format_args!("this layout needs a disk such as {start}a"),
        );
    }
    luks.error_if(
        minor >= 6 && !luks.device.is_empty() && !has_pins(&luks) && !luks.cex.enabled,
        BootLuks::device,
        "nothing would unlock it; give tang, tpm2 or cex",
    );
}

/// The config over which the user's is merged.
pub fn expand(boot: &BootDevice) -> Config {
    let (devices, luks) = (&boot.mirror.devices, &boot.luks);
    let is_encrypted = has_pins(luks) || luks.cex.enabled;
    if devices.is_empty() && !is_encrypted {
        return Config::default();
    }
    let (mut storage, mut filesystems) = (json!({}), Vec::new());
    let mut make = |device: &str, format: &str, label: &str| {
        filesystems.push(
            json!({"device": device, "format": format, "label": label, "wipeFilesystem": true}),
        );
    };
    let mut root = named_disk(layout(boot)).map_or(by_label("root"), |(_, number)| {
        format!("{}{number}", luks.device)
    });
    if !devices.is_empty() {
        let shapes = match layout(boot) {
            "x86_64" => [BIOS, ESP, BOOT, ROOT],
            "aarch64" => [RESERVED, ESP, BOOT, ROOT],
            _ => [PREP, RESERVED, BOOT, ROOT],
        };
        let labels = |start: &'static str| {
            (1..=devices.len()).map(move |number| format!("{start}-{number}"))
        };
        for label in labels(ESP.0).filter(|_| shapes.contains(&ESP)) {
            make(&by_label(&label), "vfat", &label);
        }
        make("/dev/md/md-boot", "ext4", "boot");
        let members = |start| Vec::from_iter(labels(start).map(|label| by_label(&label)));
        storage["disks"] = devices
            .iter()
            .zip(1..)
            .map(|(device, number)| disk(device, number, shapes))
            .collect();
        storage["raid"] = json!([
            // With its superblock at the end, a member is a filesystem to GRUB.
            {"name": "md-boot", "level": "raid1", "devices": members(BOOT.0), "options": ["--metadata=1.0"]},
            {"name": "md-root", "level": "raid1", "devices": members(ROOT.0)},
        ]);
        root = "/dev/md/md-root".to_owned();
    }
    if is_encrypted {
        storage["luks"] = json!([volume(luks, &root)]);
        root = "/dev/mapper/root".to_owned();
    }
    make(&root, "xfs", "root");
    storage["filesystems"] = filesystems.into();
    Config::from_json(json!({ "storage": storage }))
}

fn by_label(label: &str) -> String {
    format!("/dev/disk/by-partlabel/{label}")
}

fn disk(device: &str, number: usize, shapes: [Shape; 4]) -> Value {
    let partitions = shapes.map(|(start, size, kind)| json!({"label": format!("{start}-{number}"), "sizeMiB": size, "typeGuid": kind}));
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
