//! The ISO's boot loaders: shim and GRUB in a FAT image for UEFI, and GRUB for BIOS.

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::files;

use super::fat;
use super::volume::Extent;
use crate::media::boot_folder::{BootFolder, shim_and_grub};

/// Two loaders together must fit within the 32 MiB that El Torito can describe.
const MAX_LOADER_BYTES: u64 = 15 << 20;
const MBR_CODE_BYTES: usize = 432;
/// The offset at which GRUB stores the location of the rest of its image.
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
            "grub-cd.img or grub-mbr.img is truncated; run packaging/build-pxe again"
        );
        Ok(Some(Self { image, mbr }))
    }

    /// Patches the image with its location on the ISO. Returns the image, and the MBR code that
    /// loads it when the ISO boots as a disk.
    pub fn placed_at(mut self, extent: Extent, descriptor: u32) -> (Vec<u8>, Vec<u8>) {
        // The image's first four blocks are used only when booting from a CD. The fifth block loads
        // the rest.
        let fifth_block = extent.offset() / 512 + 4;
        self.image[GRUB_BLOCK_LIST..][..8].copy_from_slice(&(fifth_block + 1).to_le_bytes());
        let words = self.image[64..].as_chunks().0.iter();
        let sum = words.fold(0u32, |sum, word| {
            sum.wrapping_add(u32::from_le_bytes(*word))
        });
        let table = [descriptor, extent.sector, extent.len, sum].map(u32::to_le_bytes);
        self.image[8..24].copy_from_slice(table.as_flattened());
        let code = [&self.mbr[..MBR_CODE_BYTES], &fifth_block.to_le_bytes()].concat();
        (self.image, code)
    }
}
