//! Lays out an ISO 9660 volume with Rock Ridge names and an El Torito catalog. The volume records
//! no real timestamps, so the same files produce the same bytes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

pub const SECTOR: u64 = 2048;
/// The longest name that fits in a directory record along with the other fields.
pub const MAX_NAME_BYTES: usize = 128;
pub const MAX_FILE_BYTES: u64 = u32::MAX as u64;
/// The sector of the first volume descriptor. The partition table comes before it.
pub const FIRST_DESCRIPTOR: u32 = 16;
const PATH_TABLES: u32 = 19;
const CATALOG: u32 = 21;
const UEFI: u8 = 0xef;

/// A start sector and a length in bytes.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub sector: u32,
    pub len: u32,
}

impl Extent {
    pub fn offset(self) -> u64 {
        u64::from(self.sector) * SECTOR
    }
}

/// Paths have no leading or trailing slash, and the root folder's path is empty.
pub struct Volume {
    /// The folders in path table order, each with a map from its entries' ISO names to their paths.
    folders: Vec<(String, BTreeMap<String, String>)>,
    extents: BTreeMap<String, Extent>,
    /// The first free sector.
    pub end: u32,
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// Returns the name that a reader without Rock Ridge support sees.
fn plain_name(name: &str) -> String {
    let plain = |letter: char| match letter.is_ascii_alphanumeric() {
        true => letter.to_ascii_uppercase(),
        false => '_',
    };
    name.chars().take(22).map(plain).collect()
}

/// Encodes a number in both byte orders, as ISO 9660 requires.
fn both_endian_u32(number: u32) -> Vec<u8> {
    [number.to_le_bytes(), number.to_be_bytes()].concat()
}

fn both_endian_u16(number: u16) -> Vec<u8> {
    [number.to_le_bytes(), number.to_be_bytes()].concat()
}

fn pad(mut bytes: Vec<u8>, multiple: u64) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(multiple as usize), 0);
    bytes
}

fn record(name: &[u8], extent: Extent, is_folder: bool, rock_ridge: &[u8]) -> Vec<u8> {
    let time = [100, 1, 1, 0, 0, 0, 0];
    let fixed = [
        &[0, 0][..],
        &both_endian_u32(extent.sector),
        &both_endian_u32(extent.len),
        &time,
        &[u8::from(is_folder) << 1, 0, 0],
        &both_endian_u16(1),
        &[name.len() as u8],
        name,
    ];
    let mut bytes = pad([&pad(fixed.concat(), 2), rock_ridge].concat(), 2);
    bytes[0] = bytes.len() as u8;
    bytes
}

fn rock_ridge(kind: &[u8; 2], value: &[u8]) -> Vec<u8> {
    [kind, &[value.len() as u8 + 4, 1][..], value].concat()
}

fn mode(is_folder: bool) -> Vec<u8> {
    let mode = if is_folder { 0o040555 } else { 0o100444 };
    rock_ridge(b"PX", &[mode, 1, 0, 0].map(both_endian_u32).concat())
}

impl Volume {
    /// Places the files in the given order, each starting at a new sector.
    pub fn lay_out(files: &[(&str, u64)]) -> Result<Self> {
        let mut paths = BTreeSet::from([""]);
        for (path, _) in files {
            paths.extend(path.match_indices('/').map(|(slash, _)| &path[..slash]));
        }
        let mut paths = Vec::from_iter(paths);
        paths.sort_by_key(|path| {
            (
                !path.is_empty(),
                path.matches('/').count(),
                plain_name(path),
            )
        });
        let entries = |folder: &str| {
            let mut all = BTreeMap::new();
            let inner = paths.iter().filter(|path| !path.is_empty());
            for path in inner.filter(|path| split(path).0 == folder) {
                all.insert(plain_name(split(path).1), (*path).to_owned());
            }
            for (path, _) in files.iter().filter(|(path, _)| split(path).0 == folder) {
                let name = format!("{}.{};1", plain_name(split(path).1), all.len());
                all.insert(name, (*path).to_owned());
            }
            (folder.to_owned(), all)
        };
        let mut volume = Self {
            folders: paths.iter().copied().map(entries).collect(),
            extents: BTreeMap::new(),
            end: CATALOG + 1,
        };
        for (index, path) in paths.iter().enumerate() {
            volume.place(path, volume.directory(index).len() as u64)?;
        }
        (files.iter()).try_for_each(|(path, len)| volume.place(path, *len))?;
        Ok(volume)
    }

    fn place(&mut self, path: &str, len: u64) -> Result<()> {
        let end = u64::from(self.end) + len.div_ceil(SECTOR);
        ensure!(
            len <= MAX_FILE_BYTES && end < 1 << 31,
            "{} is too large for an ISO, which takes files of under 4 GiB; compress it",
            split(path).1
        );
        let (sector, len) = (std::mem::replace(&mut self.end, end as u32), len as u32);
        self.extents.insert(path.to_owned(), Extent { sector, len });
        Ok(())
    }

    pub fn extent(&self, path: &str) -> Extent {
        self.extents.get(path).copied().unwrap_or_default()
    }

    fn directory(&self, index: usize) -> Vec<u8> {
        let (path, entries) = &self.folders[index];
        let mut self_attributes = mode(true);
        if path.is_empty() {
            let extension = rock_ridge(b"ER", b"\x0a\0\0\x01RRIP_1991A");
            self_attributes = [
                rock_ridge(b"SP", &[0xbe, 0xef, 0]),
                self_attributes,
                extension,
            ]
            .concat();
        }
        let mut bytes = record(&[0], self.extent(path), true, &self_attributes);
        bytes.extend(record(&[1], self.extent(split(path).0), true, &mode(true)));
        for (plain, path) in entries {
            let is_folder = !plain.contains(';');
            let name = rock_ridge(b"NM", &[&[0], split(path).1.as_bytes()].concat());
            let attributes = [mode(is_folder), name].concat();
            let record = record(plain.as_bytes(), self.extent(path), is_folder, &attributes);
            // A record must not cross a sector boundary.
            if bytes.len() as u64 % SECTOR + record.len() as u64 > SECTOR {
                bytes = pad(bytes, SECTOR);
            }
            bytes.extend(record);
        }
        pad(bytes, SECTOR)
    }

    fn path_table(&self, is_big_endian: bool) -> Vec<u8> {
        let entry = |(path, _): &(String, _)| {
            let (parent, name) = split(path);
            let name = Some(plain_name(name)).filter(|name| !name.is_empty());
            let name = name.unwrap_or("\0".to_owned());
            let parent = self.folders.iter().position(|(folder, _)| folder == parent);
            let parent = both_endian_u16(parent.unwrap_or(0) as u16 + 1);
            let (sector, half) = (
                both_endian_u32(self.extent(path).sector),
                usize::from(is_big_endian),
            );
            let numbers = [&sector[4 * half..][..4], &parent[2 * half..][..2]].concat();
            pad(
                [&[name.len() as u8, 0], &numbers[..], name.as_bytes()].concat(),
                2,
            )
        };
        self.folders.iter().flat_map(entry).collect()
    }

    fn primary_descriptor(&self, id: &str, sectors: u32) -> Vec<u8> {
        let text = |text: &str, len: usize| format!("{text:len$}").into_bytes();
        let no_time = [&[b'0'; 16][..], &[0]].concat();
        [
            b"\x01CD001\x01\0".to_vec(),
            text("", 32),
            text("GLOWPLUG", 32),
            vec![0; 8],
            both_endian_u32(sectors),
            vec![0; 32],
            [1, 1, SECTOR as u16].map(both_endian_u16).concat(),
            both_endian_u32(self.path_table(false).len() as u32),
            [PATH_TABLES.to_le_bytes(), [0; 4]].concat(),
            [(PATH_TABLES + 1).to_be_bytes(), [0; 4]].concat(),
            record(&[0], self.extent(""), true, &[]),
            text(id, 4 * 128 + 3 * 37),
            no_time.repeat(4),
            vec![1],
        ]
        .concat()
    }

    /// Returns everything from the first descriptor up to the first file. `sectors` is the size of
    /// the whole ISO.
    pub fn head(&self, id: &str, sectors: u32, bios: Option<Extent>, uefi: Extent) -> Vec<u8> {
        let mut boot_record = b"\0CD001\x01EL TORITO SPECIFICATION".to_vec();
        boot_record.resize(71, 0);
        boot_record.extend(CATALOG.to_le_bytes());
        let fixed = [
            self.primary_descriptor(id, sectors),
            boot_record,
            b"\xffCD001\x01".to_vec(),
            self.path_table(false),
            self.path_table(true),
            catalog(bios, uefi),
        ];
        let directories = (0..self.folders.len()).map(|index| self.directory(index));
        let all = fixed.into_iter().chain(directories);
        all.flat_map(|bytes| pad(bytes, SECTOR)).collect()
    }
}

fn catalog(bios: Option<Extent>, uefi: Extent) -> Vec<u8> {
    // The amount that the firmware loads is counted in 512-byte blocks.
    let entry = |image: Extent, blocks: u32| {
        let place = [
            &(blocks as u16).to_le_bytes()[..],
            &image.sector.to_le_bytes(),
        ]
        .concat();
        pad([&[0x88, 0, 0, 0, 0, 0], &place[..]].concat(), 32)
    };
    let platform = if bios.is_some() { 0 } else { UEFI };
    let sum = 0xaa55_u16.wrapping_add(u16::from_le_bytes([1, platform]));
    let mut bytes = pad(vec![1, platform], 28);
    bytes.extend([sum.wrapping_neg().to_le_bytes(), [0x55, 0xaa]].concat());
    if let Some(bios) = bios {
        bytes.extend(entry(bios, 4));
        bytes.extend(pad(vec![0x91, UEFI, 1, 0], 32));
    }
    [bytes, entry(uefi, uefi.len / 512)].concat()
}
