//! Chooses a kernel's storage, network, filesystem and EFI modules, and the firmware that they
//! request.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use liblzma::stream::{Check, Filters, LzmaOptions, Stream};
use tracing::{info, warn};

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::files;
use glowplug_base::text;

use super::archive::Archive;
use crate::media::depmod::{self, FIRMWARE_TABLE, Index, Module};

/// Every module under these paths is included, along with its dependencies.
const FOLDERS: &[&str] = &[
    "drivers/ata/",
    "drivers/message/fusion/",
    "drivers/mmc/core/",
    "drivers/mmc/host/sdhci",
    "drivers/net/ethernet/",
    "drivers/net/mdio/",
    "drivers/net/phy/",
    "drivers/pci/controller/",
    "drivers/scsi/",
    "drivers/usb/host/",
];
/// Excludes drivers for network storage, tapes, PC Cards and offload engines, which are not used
/// for installs.
const EXCLUDED: &[&str] = &[
    "iscsi",
    "fcoe",
    "cxgbi",
    "bnx2i",
    "bnx2fc",
    "qedi",
    "qedf",
    "qla4xxx",
    "scsi_debug",
    "/st.ko",
    "/ch.ko",
    "pcmcia",
    "mlxsw",
    "inline_crypto",
    "/tcm_",
    "_cs.ko",
];
/// Modules that are included by name or alias. A kernel may have any of them built in, or may lack
/// them.
const NAMED: &[&str] = &[
    "nvme",
    "virtio_pci",
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "virtio_rng",
    "vmxnet3",
    "hv_netvsc",
    "xen_blkfront",
    "xen_netfront",
    "usb_storage",
    "uas",
    "cdc_ether",
    "cdc_ncm",
    "r8152",
    "asix",
    "ax88179_178a",
    "usbhid",
    "hid_generic",
    "hyperv_keyboard",
    "hid_hyperv",
    "tpm_tis",
    "tpm_crb",
    "8021q",
    "bonding",
    "af_packet",
    "loop",
    "btrfs",
    "ext4",
    "xfs",
    "vfat",
    "isofs",
    "nls_cp437",
    "nls_ascii",
    "nls_iso8859_1",
    "nls_utf8",
    "efivarfs",
    "dm_mod",
    "dm_crypt",
    "md_mod",
    "linear",
    "raid0",
    "raid1",
    "raid10",
    "raid456",
    "crypto-xts",
    "crypto-aes",
    "crypto-sha256",
    "crypto-crc32c",
    "algif_skcipher",
];
const MAX_FIRMWARE_BYTES: u64 = 256 << 20;

pub fn add(
    archive: &mut Archive,
    folder: &Path,
    architecture: Architecture,
    firmware: &[PathBuf],
    extra: &[String],
) -> Result<()> {
    let folder = folder.canonicalize().with_context(|| {
        format!(
            "the module folder {} (--modules names it)",
            folder.display()
        )
    })?;
    let index = Index::read(&folder)?;
    let chosen = choose(&index, extra)?;
    let inside = Path::new("/lib/modules").join(files::name_of(&folder));

    let built_in =
        files::read_if_present(&folder.join("modules.builtin.modinfo"), MAX_FIRMWARE_BYTES)?;
    let mut wanted_firmware = vec![("-", firmware_named(&built_in.unwrap_or_default()))];
    for (name, packed) in chosen.iter().zip(pack_all(&index, &chosen)?) {
        let module_architecture = packed.architecture.unwrap_or(architecture);
        ensure!(
            module_architecture == architecture,
            "the modules are for {module_architecture}, and glowplug for {architecture}; name a build for {module_architecture} with --binary"
        );
        let path = inside.join(packed_path(&index.modules[*name]));
        match index.modules[*name].is_for_device() {
            true => archive.optional_file(path, packed.bytes),
            false => archive.file(path, packed.bytes, 0o644),
        }
        wanted_firmware.push((name, packed.firmware));
    }
    for (name, table) in tables(&index, &chosen) {
        archive.file(inside.join(name), table.into_bytes(), 0o644);
    }
    info!(
        "added {} modules for Linux {}",
        chosen.len(),
        files::name_of(&folder)
    );
    let mut table = String::new();
    for folder in firmware {
        table += &add_firmware(archive, folder, &wanted_firmware)?;
    }
    archive.file(inside.join(FIRMWARE_TABLE), table.into_bytes(), 0o644);
    Ok(())
}

/// Returns the file name and contents of each depmod table, limited to the chosen modules.
fn tables(index: &Index, chosen: &BTreeSet<&str>) -> [(&'static str, String); 3] {
    let (mut dependencies, mut soft) = (String::new(), String::new());
    for name in chosen {
        let module = &index.modules[*name];
        let needs: String = module
            .dependencies
            .iter()
            .filter_map(|needed| index.modules.get(needed))
            .map(|needed| format!(" {}", packed_path(needed)))
            .collect();
        dependencies += &format!("{}:{needs}\n", packed_path(module));
        soft.extend(
            module
                .soft_dependencies
                .iter()
                .map(|wanted| format!("softdep {name} pre: {wanted}\n")),
        );
    }
    let aliases = index
        .aliases
        .iter()
        .filter(|(_, name)| chosen.contains(name.as_str()));
    let aliases: String = aliases
        .map(|(pattern, name)| format!("alias {pattern} {name}\n"))
        .collect();
    [
        ("modules.dep", dependencies),
        ("modules.softdep", soft),
        ("modules.alias", aliases),
    ]
}

fn choose<'a>(index: &'a Index, extra: &[String]) -> Result<BTreeSet<&'a str>> {
    for name in extra {
        ensure!(
            !index.find(name).is_empty(),
            "--module {name}: the kernel has no such module; it may be built in"
        );
    }
    let is_usual = |path: &str| {
        // Vendors' replacements for in-tree drivers are installed outside the kernel's own folder.
        let is_add_on = ["updates/", "extra/"]
            .iter()
            .any(|folder| path.starts_with(folder));
        (is_add_on || FOLDERS.iter().any(|folder| path.contains(folder)))
            && !EXCLUDED.iter().any(|word| path.contains(word))
    };
    let usual = index
        .modules
        .iter()
        .filter(|(_, module)| is_usual(&module.path))
        .map(|(name, _)| name.as_str());
    let named = NAMED
        .iter()
        .copied()
        .chain(extra.iter().map(String::as_str))
        .flat_map(|wanted| index.find(wanted));
    let (mut seen, mut order) = (HashSet::new(), Vec::new());
    usual
        .chain(named)
        .for_each(|name| index.add_with_dependencies(name, &mut seen, &mut order));
    for name in &order {
        let path = &index.modules[*name].path;
        ensure!(
            is_inside(Path::new(path)),
            "modules.dep names {path}, outside the module folder; run depmod on it"
        );
    }
    Ok(order.into_iter().collect())
}

fn is_inside(path: &Path) -> bool {
    path.components()
        .all(|part| matches!(part, Component::Normal(_)))
}

fn packed_path(module: &Module) -> String {
    if module.path.ends_with(".ko") {
        format!("{}.xz", module.path)
    } else {
        module.path.clone()
    }
}

struct Packed {
    bytes: Vec<u8>,
    architecture: Option<Architecture>,
    firmware: BTreeSet<String>,
}

/// Modules stay compressed until they are loaded, because uncompressed they would fill the memory
/// of a small machine.
fn pack_all(index: &Index, names: &BTreeSet<&str>) -> Result<Vec<Packed>> {
    let (queue, jobs) = crossbeam_channel::unbounded();
    names
        .iter()
        .enumerate()
        .try_for_each(|(position, &name)| queue.send((position, name)))
        .ok()
        .context("queueing modules")?;
    drop(queue);
    let work = || {
        jobs.iter()
            .map(|(position, name)| Ok((position, pack(index, &index.modules[name])?)))
            .collect::<Result<Vec<_>>>()
    };
    let mut packed = Vec::new();
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(16);
        for worker in (0..cores).map(|_| scope.spawn(work)).collect::<Vec<_>>() {
            packed.extend(worker.join().ok().context("a thread failed")??);
        }
        anyhow::Ok(())
    })?;
    packed.sort_by_key(|(position, _)| *position);
    Ok(packed.into_iter().map(|(_, packed)| packed).collect())
}

fn pack(index: &Index, module: &Module) -> Result<Packed> {
    let elf = index.contents(module)?;
    let bytes = if module.path.ends_with(".ko") {
        let mut options = LzmaOptions::new_preset(6)?;
        options.dict_size((elf.len() as u32).clamp(4096, 4 << 20).next_power_of_two());
        let stream = Stream::new_stream_encoder(Filters::new().lzma2(&options), Check::Crc64)?;
        let mut writer = liblzma::write::XzEncoder::new_stream(Vec::new(), stream);
        writer.write_all(&elf)?;
        writer.finish()?
    } else {
        std::fs::read(index.folder.join(&module.path))?
    };
    Ok(Packed {
        bytes,
        architecture: Architecture::of_program(&elf),
        firmware: firmware_named(&elf),
    })
}

/// Returns the firmware names in `bytes`. A module lists them as `firmware=NAME` strings, and the
/// list for built-in drivers prefixes each string with the driver's name.
fn firmware_named(bytes: &[u8]) -> BTreeSet<String> {
    let strings = bytes
        .split(|&byte| byte == 0)
        .filter(|string| string.len() > 9)
        .filter_map(|string| str::from_utf8(string).ok());
    let names = strings
        .filter_map(|string| string.split_once("firmware="))
        .filter(|(before, _)| before.is_empty() || before.ends_with('.'));
    names
        .map(|(_, name)| name.to_owned())
        .filter(|name| is_inside(Path::new(name)))
        .collect()
}

/// Adds the firmware in `wanted`, which pairs each module with the firmware names that it requests.
/// Returns the lines for `FIRMWARE_TABLE`.
fn add_firmware(
    archive: &mut Archive,
    folder: &Path,
    wanted: &[(&str, BTreeSet<String>)],
) -> Result<String> {
    ensure!(
        folder.is_dir(),
        "--firmware {} is not a folder",
        folder.display()
    );
    let (mut added, mut table) = (BTreeSet::new(), String::new());
    let names = wanted
        .iter()
        .flat_map(|(module, names)| names.iter().map(move |name| (module, name)));
    for (module, name) in names {
        // A name can be a glob pattern, and the file can be compressed.
        let patterns = ["", ".xz", ".zst"]
            .map(|ending| format!("{}{ending}", files::name_of(Path::new(name))));
        let is_match = |path: &Path| {
            path.is_file()
                && patterns
                    .iter()
                    .any(|pattern| text::glob_matches(pattern, &files::name_of(path)))
        };
        for path in files::entries(files::folder_of(&folder.join(name)))
            .iter()
            .filter(|path| is_match(path))
        {
            let mut destination = Path::new("/lib/firmware").join(path.strip_prefix(folder)?);
            // Debian's kernel can load xz-compressed firmware, but not zstd.
            let contents = if path.extension().is_some_and(|extension| extension == "zst") {
                destination.set_extension("");
                depmod::unpack(path)?
            } else {
                files::read(path, MAX_FIRMWARE_BYTES)?
            };
            table += &format!("{module} {}\n", destination.display());
            archive.optional_file(&destination, contents);
            added.insert(destination);
        }
    }
    let is_licence = |path: &PathBuf| path.is_file() && files::name_of(path).starts_with("LICEN");
    for path in files::entries(folder).into_iter().filter(is_licence) {
        let destination = Path::new("/lib/firmware").join(files::name_of(&path));
        archive.file(destination, files::read(&path, MAX_FIRMWARE_BYTES)?, 0o644);
    }
    if added.is_empty() {
        warn!(
            "{} holds none of the firmware that the modules name",
            folder.display()
        );
    }
    info!("added {} firmware files", added.len());
    Ok(table)
}
