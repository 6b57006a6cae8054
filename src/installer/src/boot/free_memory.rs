//! Frees the memory that the initramfs uses. Most of it is drivers that this machine will never
//! load.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use tracing::{debug, warn};

use glowplug_base::sys::{files, memory};
use glowplug_base::text;

use crate::media::depmod::{FIRMWARE_TABLE, Index};
use crate::net;

/// If this much memory is free, the 20 MiB of drivers are kept, in case a device is plugged in
/// later.
const AMPLE_BYTES: u64 = 256 << 20;

/// Raises the size limit of the root filesystem. The kernel limits the initramfs to half of the
/// available memory, and stops unpacking it at that limit.
pub fn make_room() {
    let is_full = nix::sys::statvfs::statvfs("/")
        .is_ok_and(|root| root.blocks() > 0 && root.blocks_available() == 0);
    if is_full {
        delete_unfinished(Path::new("/lib"));
        warn!(
            "there is not enough memory for the whole initramfs, so the largest drivers are missing; \
             if this machine needs one, give it more memory"
        );
    }
    let none = None::<&str>;
    // The remount fails on a ramfs, which has no limit anyway.
    let _ = mount(none, "/", none, MsFlags::MS_REMOUNT, Some("size=90%"));
}

/// If memory is short, deletes the files of loaded modules and of device drivers, and the firmware
/// of drivers that will never be loaded.
pub fn delete(index: &Index, is_live: fn(&str) -> bool) {
    if memory::available() >= AMPLE_BYTES {
        return;
    }
    // An install from a local medium does not wait for the network, so network drivers may still be
    // needed.
    let awaits_network = !Path::new(net::READY_FLAG).exists();
    let mut needed = HashSet::new();
    for (name, module) in &index.modules {
        if !module.is_for_device() || (awaits_network && module.is_for_network()) {
            index.add_with_dependencies(name, &mut needed, &mut Vec::new());
        }
    }
    let mut unused = HashSet::new();
    for (name, module) in &index.modules {
        let (is_needed, is_live) = (needed.contains(name.as_str()), is_live(name));
        if is_live || !is_needed {
            let _ = fs::remove_file(index.folder.join(&module.path));
        }
        unused.extend((!is_live && !is_needed).then_some(name.as_str()));
    }
    // The firmware of loaded drivers is kept, because a card that is reset asks for it again.
    let table = fs::read_to_string(index.folder.join(FIRMWARE_TABLE)).unwrap_or_default();
    let rows = table.lines().filter_map(|line| line.split_once(' '));
    let (spare, wanted): (Vec<_>, Vec<_>) = rows.partition(|(module, _)| unused.contains(module));
    for (_, path) in spare {
        if !wanted.iter().any(|(_, wanted_path)| *wanted_path == path) {
            let _ = fs::remove_file(path);
        }
    }
    debug!("{} of memory is free", text::size(memory::available()));
}

/// Deletes the file at which unpacking stopped. That file has its full length, but ends in a hole.
fn delete_unfinished(path: &Path) {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => files::entries(path)
            .iter()
            .for_each(|entry| delete_unfinished(entry)),
        Ok(metadata) if metadata.is_file() && metadata.blocks() * 512 < metadata.len() => {
            drop(fs::remove_file(path))
        }
        _ => {}
    }
}
