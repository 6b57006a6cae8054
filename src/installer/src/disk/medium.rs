//! The ISO that this machine booted from. It names itself in a kernel argument.

use std::fs::File;
use std::os::unix::fs::FileExt;

use glowplug_base::sys::cmdline;

use super::inventory::{Device, Machine};

pub const ARGUMENT: &str = "glowplug.medium";
/// Where ISO 9660 has the name of its volume set, which holds the id.
const ID_OFFSET: u64 = 16 * 2048 + 190;
pub const ID_BYTES: usize = 32;

impl Machine {
    /// Each drive that holds it. A BMC's or a stick's can look like any other disk.
    pub fn boot_media(&self) -> Vec<Device> {
        let words = cmdline::split(&self.read("proc/cmdline"));
        let Some((_, Some(id))) = words.iter().rfind(|(key, _)| key == ARGUMENT) else {
            return Vec::new();
        };
        let has_id = |disk: &Device| {
            let mut found = [0; ID_BYTES];
            let read = |file: File| file.read_exact_at(&mut found, ID_OFFSET);
            disk.size() > 0
                && !disk.name().starts_with("fd")
                && File::open(disk.path()).and_then(read).is_ok()
                && found == id.as_bytes()
        };
        self.disks().into_iter().filter(has_id).collect()
    }
}
