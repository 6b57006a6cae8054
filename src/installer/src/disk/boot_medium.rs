//! Finds the ISO that this machine booted from. The ISO passes its ID in a kernel argument.

use std::fs::File;
use std::os::unix::fs::FileExt;

use glowplug_base::sys::cmdline;

use super::inventory::{Device, Machine};

pub const ARGUMENT: &str = "glowplug.medium";
/// The offset of the ISO 9660 volume set name, which holds the ID.
const ID_OFFSET: u64 = 16 * 2048 + 190;
pub const ID_BYTES: usize = 32;

impl Machine {
    /// Lists every drive that holds the ISO. A BMC's virtual drive or a USB stick can look like any
    /// other disk.
    pub fn boot_media(&self) -> Vec<Device> {
        let arguments = cmdline::split(&self.read("proc/cmdline"));
        let Some((_, Some(id))) = arguments.iter().rfind(|(key, _)| key == ARGUMENT) else {
            return Vec::new();
        };
        let has_id = |disk: &Device| {
            let mut id_on_disk = [0; ID_BYTES];
            let read = |file: File| file.read_exact_at(&mut id_on_disk, ID_OFFSET);
            disk.size() > 0
                && !disk.name().starts_with("fd")
                && File::open(disk.path()).and_then(read).is_ok()
                && id_on_disk == id.as_bytes()
        };
        self.disks().into_iter().filter(has_id).collect()
    }
}
