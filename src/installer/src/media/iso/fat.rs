//! Builds a FAT16 image whose only files are in `/EFI/BOOT`.

const SECTOR: usize = 512;
/// The minimum image size. With fewer than 4,085 clusters, readers would treat the image as FAT12.
const MIN_BYTES: usize = 3 << 20;
/// The size of each allocation table, which is enough for 65,536 clusters of one sector each.
const TABLE_SECTORS: usize = 256;
const ROOT_SECTORS: usize = 32;
const ROOT_START: usize = (1 + 2 * TABLE_SECTORS) * SECTOR;
const DATA_START: usize = ROOT_START + ROOT_SECTORS * SECTOR;
/// The two folders occupy the first two clusters.
const EFI: u16 = 2;
const BOOT: u16 = 3;

/// Each name must be in 8.3 form, and the files must total less than 31 MiB.
pub fn image(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut table: Vec<u16> = vec![0xfff8, 0xffff, 0xffff, 0xffff];
    let (mut listed, mut data) = ([folder(".", BOOT), folder("..", EFI)].concat(), Vec::new());
    for (name, bytes) in files {
        let (first, count) = (table.len() as u16, bytes.len().div_ceil(SECTOR) as u16);
        table.extend((1..count).map(|index| first + index));
        table.extend((count > 0).then_some(0xffff));
        listed.extend(entry(name, 0x20, first * count.min(1), bytes.len() as u32));
        data.extend(bytes);
        data.resize(data.len().next_multiple_of(SECTOR), 0);
    }
    let len = (DATA_START + 2 * SECTOR + data.len()).next_multiple_of(1 << 20);
    let mut image = vec![0; len.max(MIN_BYTES)];
    let table: Vec<_> = table.into_iter().flat_map(u16::to_le_bytes).collect();
    let in_efi = [folder(".", EFI), folder("..", 0), folder("BOOT", BOOT)];
    for (offset, bytes) in [
        (0, boot_sector((image.len() / SECTOR) as u16)),
        (SECTOR, table.clone()),
        ((1 + TABLE_SECTORS) * SECTOR, table),
        (ROOT_START, folder("EFI", EFI)),
        (DATA_START, in_efi.concat()),
        (DATA_START + SECTOR, listed),
        (DATA_START + 2 * SECTOR, data),
    ] {
        image[offset..][..bytes.len()].copy_from_slice(&bytes);
    }
    image
}

fn boot_sector(sectors: u16) -> Vec<u8> {
    let number = |value: usize| (value as u16).to_le_bytes();
    let mut bytes = [
        &b"\xeb\x3c\x90MSWIN4.1"[..],
        &number(SECTOR),
        // These are the sectors per cluster, the number of reserved sectors, and the number of
        // tables.
        &[1, 1, 0, 2],
        &number(ROOT_SECTORS * SECTOR / 32),
        &sectors.to_le_bytes(),
        &[0xf8],
        &number(TABLE_SECTORS),
        // This disk geometry is a placeholder that nothing uses.
        &[32, 0, 64, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        b"\x80\0\x29glowNO NAME    FAT16   ",
    ]
    .concat();
    bytes.resize(SECTOR - 2, 0);
    [bytes, vec![0x55, 0xaa]].concat()
}

fn folder(name: &str, cluster: u16) -> Vec<u8> {
    entry(name, 0x10, cluster, 0)
}

fn entry(name: &str, attributes: u8, cluster: u16, len: u32) -> Vec<u8> {
    let parts = name.split_once('.').filter(|(stem, _)| !stem.is_empty());
    let (stem, extension) = parts.unwrap_or((name, ""));
    let name = format!("{stem:8}{extension:3}").to_uppercase();
    // This date is 1 January 1980.
    let date = [0x21, 0];
    let cluster_and_size = [&cluster.to_le_bytes()[..], &len.to_le_bytes()].concat();
    [
        name.as_bytes(),
        &[attributes],
        &[0; 12],
        &date,
        &cluster_and_size,
    ]
    .concat()
}
