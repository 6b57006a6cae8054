//! The initramfs lies in memory, and is mostly drivers that this machine will never load.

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

/// With this much free, 20 MiB of drivers are of no account, and a device may still be plugged in.
const AMPLE_BYTES: u64 = 256 << 20;

/// The kernel lets the initramfs have half of the memory that it leaves, and unpacks no more.
pub fn make_room() {
    let is_full = nix::sys::statvfs::statvfs("/")
        .is_ok_and(|root| root.blocks() > 0 && root.blocks_available() == 0);
    if is_full {
        delete_unfinished(Path::new("/lib"));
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
/// firmware of those that will never be loaded.
pub fn delete(index: &Index, is_live: fn(&str) -> bool) {
    if memory::available() >= AMPLE_BYTES {
        return;
    }
    // An install from a local medium does not wait for the network.
    let awaits_network = !Path::new(net::READY_FLAG).exists();
    let mut needed = HashSet::new();
    for (name, module) in &index.modules {
        if !module.is_for_device() || (awaits_network && module.is_for_network()) {
            index.with_needs(name, &mut needed, &mut Vec::new());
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
    // A card that is reset asks for its firmware again.
    let table = fs::read_to_string(index.folder.join(FIRMWARE_TABLE)).unwrap_or_default();
    let rows = table.lines().filter_map(|line| line.split_once(' '));
    let (spare, wanted): (Vec<_>, Vec<_>) = rows.partition(|(module, _)| unused.contains(module));
    for (_, path) in spare {
        if !wanted.iter().any(|(_, own)| *own == path) {
            let _ = fs::remove_file(path);
        }
    }
    debug!("{} of memory is free", text::size(memory::available()));
}

/// The file at which unpacking stopped has its full length, and a hole for its end.
fn delete_unfinished(path: &Path) {
    match path.symlink_metadata() {
        Ok(own) if own.is_dir() => files::entries(path)
            .iter()
            .for_each(|it| delete_unfinished(it)),
        Ok(own) if own.is_file() && own.blocks() * 512 < own.len() => drop(fs::remove_file(path)),
        _ => {}
    }
}
