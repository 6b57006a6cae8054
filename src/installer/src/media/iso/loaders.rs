//! What firmware starts on the ISO: shim and GRUB in a FAT image under UEFI, and GRUB under a BIOS.

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::files;

use super::fat;
use super::volume::Extent;
use crate::media::boot_folder::{BootFolder, shim_and_grub};

/// Two of them must stay within the 32 MiB that El Torito can describe.
const MAX_LOADER_BYTES: u64 = 15 << 20;
const MBR_CODE_BYTES: usize = 432;
/// Where GRUB keeps the place of the rest of itself.
const GRUB_BLOCK_LIST: usize = 2548;

fn read(folder: &BootFolder, name: &str) -> Result<Vec<u8>> {
    files::read(&folder.path.join(name), MAX_LOADER_BYTES).with_context(|| {
        let architecture = folder.architecture;
        format!("the boot loader for {architecture}, which packaging/build-pxe {architecture} adds")
    })
}

pub fn system_partition(folder: &BootFolder) -> Result<Vec<u8>> {
    let [shim, grub] = shim_and_grub(folder.architecture);
    let for_media = grub.replace(".efi", "-cd.efi");
    let first = format!("boot{}.efi", folder.architecture.uefi_name());
    let all = [
        (first, read(folder, &shim)?),
        (grub, read(folder, &for_media)?),
    ];
    Ok(fat::image(&all))
}

pub struct Bios {
    pub image: Vec<u8>,
    mbr: Vec<u8>,
}

impl Bios {
    pub fn read(folder: &BootFolder) -> Result<Option<Self>> {
        if folder.architecture != Architecture::X86_64 {
            return Ok(None);
        }
        let (image, mbr) = (read(folder, "grub-cd.img")?, read(folder, "grub-mbr.img")?);
        ensure!(
            image.len() >= GRUB_BLOCK_LIST + 8 && mbr.len() >= MBR_CODE_BYTES,
            "grub-cd.img or grub-mbr.img is cut short; run packaging/build-pxe again"
        );
        Ok(Some(Self { image, mbr }))
    }

    /// Tells the image where it lies. Returns it, with the code that finds it on a disk.
    pub fn placed_at(mut self, own: Extent, descriptor: u32) -> (Vec<u8>, Vec<u8>) {
        // Its first four blocks are for a CD alone, and the fifth loads the rest.
        let fifth = own.offset() / 512 + 4;
        self.image[GRUB_BLOCK_LIST..][..8].copy_from_slice(&(fifth + 1).to_le_bytes());
        let words = self.image[64..].as_chunks().0.iter();
        let sum = words.fold(0u32, |sum, it| sum.wrapping_add(u32::from_le_bytes(*it)));
        let table = [descriptor, own.sector, own.len, sum].map(u32::to_le_bytes);
        self.image[8..24].copy_from_slice(table.as_flattened());
        let code = [&self.mbr[..MBR_CODE_BYTES], &fifth.to_le_bytes()].concat();
        (self.image, code)
    }
}
