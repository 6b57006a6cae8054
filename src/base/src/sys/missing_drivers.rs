//! Finds the storage drivers, network drivers and firmware files that the kernel is missing.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::files;

/// Returns a human-readable line for each missing driver or firmware file.
pub fn all() -> Vec<String> {
    let devices = files::entries(Path::new("/sys/bus/pci/devices"));
    let firmware: BTreeSet<_> = kernel_log()
        .filter_map(|record| firmware_in(&record))
        .collect();
    let firmware = firmware.iter().map(|name| format!("the firmware {name}"));
    let drivers = devices.iter().filter_map(|device| missing_driver(device));
    drivers.chain(firmware).collect()
}

fn missing_driver(device: &Path) -> Option<String> {
    let hex_attribute = |name: &str| {
        let text = fs::read_to_string(device.join(name)).ok()?;
        Some(text.trim().trim_start_matches("0x").to_owned())
    };
    let kind = match hex_attribute("class")?.get(..2)? {
        _ if device.join("driver").exists() => return None,
        "01" => "storage",
        "02" => "network",
        _ => return None,
    };
    let (vendor, model, address) = (
        hex_attribute("vendor")?,
        hex_attribute("device")?,
        files::name_of(device),
    );
    Some(format!(
        "a driver for the {kind} device {vendor}:{model} at PCI {address}"
    ))
}

/// Iterates over the kernel log. Each read returns one record, and the read after the last record
/// fails.
fn kernel_log() -> impl Iterator<Item = String> {
    let mut options = File::options();
    let options = options.read(true).custom_flags(libc::O_NONBLOCK);
    let (mut log, mut record) = (options.open("/dev/kmsg").ok(), vec![0; 8192]);
    std::iter::from_fn(move || {
        let len = log
            .as_mut()?
            .read(&mut record)
            .ok()
            .filter(|&len| len > 0)?;
        Some(String::from_utf8_lossy(&record[..len]).into_owned())
    })
}

/// Extracts the file name from a failed firmware load, in Debian's wording or the upstream
/// kernel's.
fn firmware_in(record: &str) -> Option<String> {
    let prefixes = ["firmware: failed to load ", "Direct firmware load for "];
    let (_, rest) = prefixes
        .iter()
        .find_map(|prefix| record.split_once(prefix))?;
    rest.split_whitespace().next().map(str::to_owned)
}
