//! The initramfs lies in memory, and is mostly drivers that this machine will never load.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use tracing::{debug, warn};

use crate::media::depmod::{self, Index};
use crate::sys::{files, memory};
use crate::text;

/// With this much free, 20 MiB of drivers are of no account, and a device may still be plugged in.
const AMPLE_BYTES: u64 = 256 << 20;

/// The kernel lets the initramfs have half of the memory that it leaves, and unpacks no more.
pub fn make_room() {
    let is_full = nix::sys::statvfs::statvfs("/")
        .is_ok_and(|root| root.blocks() > 0 && root.blocks_available() == 0);
    if is_full {
        warn!(
            "memory is too short for the whole initramfs, so the largest drivers are missing; \
             if this machine needs one, give it more memory"
        );
    }
    let none = None::<&str>;
    // This fails on a ramfs, which has no limit.
    let _ = mount(none, "/", none, MsFlags::MS_REMOUNT, Some("size=90%"));
}

/// Where memory is short, deletes the files of loaded modules and of devices' drivers, and the
/// firmware that no loaded module names.
pub fn delete(index: &Index, is_live: fn(&str) -> bool) {
    if memory::available() >= AMPLE_BYTES {
        return;
    }
    let (mut needed, mut firmware) = (HashSet::new(), Vec::new());
    for (name, module) in &index.modules {
        if !module.is_for_device() {
            index.with_needs(name, &mut needed, &mut Vec::new());
        } else if is_live(name) {
            // A card that is reset asks for it again.
            firmware.extend(depmod::firmware_named(
                &index.contents(module).unwrap_or_default(),
            ));
        }
    }
    for (name, module) in &index.modules {
        if !needed.contains(name.as_str()) || is_live(name) {
            let _ = fs::remove_file(index.folder.join(&module.path));
        }
    }
    let is_wanted = |path: &Path| firmware.iter().any(|name| depmod::is_firmware(name, path));
    let mut places = vec![PathBuf::from("/lib/firmware")];
    while let Some(path) = places.pop() {
        if path.is_dir() && !path.is_symlink() {
            places.extend(files::entries(&path));
        } else if !is_wanted(&path) {
            let _ = fs::remove_file(path);
        }
    }
    debug!("{} of memory is free", text::size(memory::available()));
}
