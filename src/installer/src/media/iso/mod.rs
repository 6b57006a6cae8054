//! Builds a hybrid ISO that boots as a CD or as a disk, under BIOS or UEFI. The build does not need
//! root, and the same inputs produce the same bytes.

mod fat;
mod loaders;
mod volume;

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::sys::files::{self, TemporaryFile};

use super::boot_folder::{BootFolder, KERNEL};
use super::grub;
use crate::disk::boot_medium;
use crate::disk::gpt::{Partition, SYSTEM_PARTITION, Table};
use loaders::Bios;
use volume::{Extent, FIRST_DESCRIPTOR, MAX_NAME_BYTES, SECTOR, Volume};

pub const EMBEDDED: &str = "embedded";
const MAX_EMBEDDED: usize = 1000;
const MAX_BOOT_FILE_BYTES: u64 = 1 << 30;
const ESP: &str = "boot/efi.img";
const BIOS: &str = "boot/bios.img";

pub struct Contents<'a> {
    pub folder: &'a BootFolder,
    pub arguments: Vec<Parameter>,
    /// An archive that the kernel unpacks over the initramfs.
    pub overlay: Vec<u8>,
    pub embedded: &'a [PathBuf],
}

enum Body {
    Bytes(Vec<u8>),
    /// A file's path and length. The file is not read until the ISO is written.
    File(PathBuf, u64),
}

impl Body {
    fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, len) => *len,
        }
    }
}

/// An ISO that is ready to be written. All of its inputs have been checked.
pub struct Iso {
    /// An ID that changes with the kernel arguments, the boot files, and the names and sizes of the
    /// embedded files.
    pub id: String,
    pub len: u64,
    /// The ISO's contents with their offsets, in order. The gaps between them are filled with
    /// zeros.
    pieces: Vec<(u64, Body)>,
}

impl Iso {
    pub fn plan(mut contents: Contents<'_>) -> Result<Self> {
        let folder = contents.folder;
        let (bios, esp) = (Bios::read(folder)?, loaders::system_partition(folder)?);
        let kernel = files::read(&folder.path.join(KERNEL), MAX_BOOT_FILE_BYTES)?;
        let mut initrd = files::read(&folder.fullest_initrd(), MAX_BOOT_FILE_BYTES)?;
        if !contents.overlay.is_empty() {
            // The kernel finds an uncompressed archive only at a multiple of four bytes.
            initrd.resize(initrd.len().next_multiple_of(4), 0);
            initrd.append(&mut contents.overlay);
        }
        let embedded = embedded(contents.embedded)?;

        let mut digest = Sha256::new_with_prefix(format!("{:?}", contents.arguments));
        [&esp, &kernel, &initrd]
            .iter()
            .for_each(|bytes| digest.update(bytes));
        (embedded.iter()).for_each(|(path, body)| digest.update(format!("{path} {}", body.len())));
        let digest = digest.finalize();
        let id = hex::encode_upper(&digest[..boot_medium::ID_BYTES / 2]);
        (contents.arguments).push((boot_medium::ARGUMENT.to_owned(), Some(id.clone())));
        let config = grub::config("/boot/vmlinuz", "/boot/initrd", &contents.arguments)?;

        let boot_files = [
            // Debian's signed GRUB finds its medium by this file.
            (".disk/info", b"glowplug\n".to_vec()),
            ("boot/grub/grub.cfg", config.into_bytes()),
            (ESP, esp),
            ("boot/vmlinuz", kernel),
            ("boot/initrd", initrd),
        ];
        let boot_files = (bios.iter().map(|bios| (BIOS, bios.image.clone()))).chain(boot_files);
        let boot_files = boot_files.map(|(path, bytes)| (path.to_owned(), Body::Bytes(bytes)));
        let guids = std::array::from_fn(|half| {
            Uuid::from_bytes(std::array::from_fn(|index| digest[16 * half + index]))
        });
        let files = boot_files.chain(embedded).collect();
        Self::lay_out(id, guids, bios, files)
    }

    fn lay_out(
        id: String,
        guids: [Uuid; 2],
        bios: Option<Bios>,
        mut files: Vec<(String, Body)>,
    ) -> Result<Self> {
        let sizes: Vec<_> = files
            .iter()
            .map(|(path, body)| (&**path, body.len()))
            .collect();
        let volume = Volume::lay_out(&sizes)?;
        // Leave room after the files for the backup GPT, and for drives that read ahead and fail at
        // the end of the medium.
        let len = (u64::from(volume.end) * SECTOR + (512 << 10)).next_multiple_of(1 << 20);
        let mut table = table(len, guids, volume.extent(ESP))?.encode();
        let bios = bios.map(|bios| {
            let (image, code) = bios.placed_at(volume.extent(BIOS), FIRST_DESCRIPTOR);
            files[0].1 = Body::Bytes(image);
            table.head[..code.len()].copy_from_slice(&code);
            // Some BIOSes only boot a disk that has an active partition, but UEFI requires the
            // first entry to be inactive. So add a second, active entry with no type and one
            // sector.
            table.head[462..478].copy_from_slice(b"\x80\0\x01\0\0\0\x01\0\0\0\0\0\x01\0\0\0");
            volume.extent(BIOS)
        });
        let head = volume.head(&id, (len / SECTOR) as u32, bios, volume.extent(ESP));
        let mut pieces = vec![
            (0, Body::Bytes(table.head)),
            (u64::from(FIRST_DESCRIPTOR) * SECTOR, Body::Bytes(head)),
        ];
        let place = |(path, body): (String, Body)| (volume.extent(&path).offset(), body);
        pieces.extend(files.into_iter().map(place));
        pieces.push((table.backup_offset, Body::Bytes(table.backup)));
        Ok(Self { id, len, pieces })
    }

    pub fn write(self, path: &Path) -> Result<()> {
        let (mut temporary, mut written) = (TemporaryFile::new(path, 0o644)?, 0);
        for (offset, body) in self.pieces {
            temporary.append(io::repeat(0).take(offset - written))?;
            written = offset + body.len();
            match body {
                Body::Bytes(bytes) => drop(temporary.append(Cursor::new(bytes))?),
                Body::File(path, len) => {
                    let copied = temporary.append(File::open(&path)?.take(len + 1))?;
                    ensure!(
                        copied == len,
                        "{} changed while it was read",
                        path.display()
                    );
                }
            }
        }
        temporary.publish()
    }
}

fn table(len: u64, [disk, guid]: [Uuid; 2], esp: Extent) -> Result<Table> {
    let mut table = Table::with_guid(disk, 512, len)?;
    table.partitions.push(Partition {
        number: 1,
        label: "glowplug".to_owned(),
        kind: SYSTEM_PARTITION,
        guid,
        attributes: 0,
        range: esp.offset()..esp.offset() + u64::from(esp.len),
    });
    Ok(table)
}

fn embedded(paths: &[PathBuf]) -> Result<Vec<(String, Body)>> {
    ensure!(
        paths.len() <= MAX_EMBEDDED,
        "--embed takes {MAX_EMBEDDED} files at most"
    );
    let mut all: Vec<(String, Body)> = Vec::new();
    for path in paths {
        let mut add = || {
            ensure!(path.metadata()?.is_file(), "it is not a plain file");
            let len = File::open(path)?.metadata()?.len();
            let name = path.file_name().and_then(|name| name.to_str());
            let name = name.filter(|name| name.len() <= MAX_NAME_BYTES);
            let name = name.context("its name is not UTF-8, or is over 128 bytes; rename it")?;
            let inside = format!("{EMBEDDED}/{name}");
            ensure!(
                all.iter().all(|(other, _)| *other != inside),
                "another file is /{inside} too; rename one"
            );
            all.push((inside, Body::File(path.clone(), len)));
            Ok(())
        };
        add().with_context(|| format!("--embed {}", path.display()))?;
    }
    Ok(all)
}
