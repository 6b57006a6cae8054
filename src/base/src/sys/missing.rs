//! What the kernel lacks: drivers for storage and network devices, and firmware files.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::files;

/// A line for each, for people to read.
pub fn all() -> Vec<String> {
    let devices = files::entries(Path::new("/sys/bus/pci/devices"));
    let firmware: BTreeSet<_> = kernel_log().filter_map(|it| firmware_in(&it)).collect();
    let firmware = firmware.iter().map(|name| format!("the firmware {name}"));
    let drivers = devices.iter().filter_map(|device| driver_for(device));
    drivers.chain(firmware).collect()
}

fn driver_for(device: &Path) -> Option<String> {
    let number = |name: &str| {
        let text = fs::read_to_string(device.join(name)).ok()?;
        Some(text.trim().trim_start_matches("0x").to_owned())
    };
    let kind = match number("class")?.get(..2)? {
        _ if device.join("driver").exists() => return None,
        "01" => "storage",
        "02" => "network",
        _ => return None,
    };
    let (vendor, model, address) = (number("vendor")?, number("device")?, files::name_of(device));
    Some(format!(
        "a driver for the {kind} device {vendor}:{model} at PCI {address}"
    ))
}

/// Each read gives one record, and the read after the last fails.
fn kernel_log() -> impl Iterator<Item = String> {
    let mut options = File::options();
    let options = options.read(true).custom_flags(libc::O_NONBLOCK);
    let (mut log, mut record) = (options.open("/dev/kmsg").ok(), vec![0; 8192]);
    std::iter::from_fn(move || {
        let len = log.as_mut()?.read(&mut record).ok().filter(|&it| it > 0)?;
        Some(String::from_utf8_lossy(&record[..len]).into_owned())
    })
}

/// In Debian's words, or in the kernel's own.
fn firmware_in(record: &str) -> Option<String> {
    let starts = ["firmware: failed to load ", "Direct firmware load for "];
    let (_, rest) = starts.iter().find_map(|start| record.split_once(start))?;
    rest.split_whitespace().next().map(str::to_owned)
}
