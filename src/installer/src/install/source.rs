//! Finds the image to install, identifies its signer and reads its partition table. The image is
//! not verified yet.

use std::io::{self, Cursor, Read};
use std::ops::ControlFlow;

use anyhow::{Context, Result, bail, ensure};
use tracing::{info, warn};

use glowplug_base::fetch::{Fetcher, Location, Stream};
use glowplug_base::sys::memory;

use super::options::Source;
use crate::disk::gpt::{HEAD_BYTES, Table};
use crate::image::decompress::{Budget, Compression, decompress};
use crate::image::signature::{MAX_SIGNATURE_BYTES, TrustedSignature, UncheckedSignatures};
use crate::image::{keys, trust};
use crate::os;
use crate::os::system::{Release, System};

/// The table is within the first blocks of any real image.
const MAX_PEEK_BYTES: usize = 32 << 20;

pub struct Image<'a> {
    /// The operating system, as recognised from the image's partition table.
    pub system: &'static dyn System,
    /// The version, or an empty string if it is unknown.
    pub version: String,
    /// The release, or `None` for an image given with `-f` or `--image-url`.
    pub release: Option<Release>,
    pub location: Location,
    /// What verifies the image, or `None` for an unsigned local file, which the user vouches for.
    pub signature: Option<TrustedSignature>,
    pub table: Table,
    pub compression: Compression,
    pub len: Option<u64>,
    /// The resources that unpacking may use. They are fixed before a copy of the image fills
    /// memory.
    pub budget: Budget,
    fetcher: &'a Fetcher,
    /// A reader at the file's first byte, if one is available without opening the file again.
    ready: Option<Box<dyn Read + Send>>,
}

impl<'a> Image<'a> {
    pub fn find(fetcher: &'a Fetcher, source: &Source, sector_size: Option<u64>) -> Result<Self> {
        let (release, location, signature, fetched_signature, digest) = match &source.image {
            Some(location) => (None, location.clone(), location.signature(), None, None),
            None => {
                let image = source.release.clone().find_image(fetcher, sector_size)?;
                (
                    Some(image.release),
                    image.location,
                    image.signature,
                    image.fetched_signature,
                    image.digest,
                )
            }
        };
        let hint = match &release {
            Some(release) => format!("the image ({})", release.system.release_options_hint()),
            None => "the image".to_owned(),
        };
        let stream = fetcher.open(&location).context(hint)?;
        let seal = find_seal(fetcher, source, &location, &signature, fetched_signature)?;
        let seal = seal.map(|seal| seal.with_digest(digest));

        let len = stream.len;
        let budget = Budget::within(memory::available())?;
        let (head, compression, ready) =
            peek(stream, budget).with_context(|| location.to_string())?;
        let table = parse_table(&head, &location)?;
        if let Some(len) =
            len.filter(|&len| compression == Compression::Raw && len < table.disk_size())
        {
            bail!(
                "{location} is damaged or truncated: it has {len} bytes of the {} that its table describes; fetch it again",
                table.disk_size()
            );
        }
        let (requested, requested_name) = (source.release.system, source.release.system.name());
        let system = if requested.claims(&table) {
            requested
        } else {
            os::of_image(&table)
        };
        ensure!(
            !source.names_system || system.name() == requested_name,
            "{location} has the partitions of {}, not those of {requested_name}; correct --os, or leave it out",
            system.name()
        );
        let version = release.as_ref().map(|release| release.version.clone());
        Ok(Self {
            system,
            version: version
                .or_else(|| system.version_in(&location.file_name()))
                .unwrap_or_default(),
            release,
            location,
            signature: seal,
            table,
            compression,
            len,
            budget,
            fetcher,
            ready: Some(ready),
        })
    }

    /// Returns a reader at the file's first byte.
    pub fn open(&mut self) -> Result<Box<dyn Read + Send>> {
        match self.ready.take() {
            Some(reader) => Ok(reader),
            None => Ok(self.fetcher.open(&self.location)?.reader),
        }
    }

    /// Opens the file for the next pass now, so that a missing file is noticed before anything is
    /// erased.
    pub fn reopen(&mut self) -> Result<()> {
        self.ready = Some(self.open()?);
        Ok(())
    }

    /// Makes the next `open` return this copy.
    pub fn keep(&mut self, copy: impl Read + Send + 'static) {
        self.ready = Some(Box::new(copy));
    }

    /// Logs that the signature is good. Call this after a pass over the whole image has succeeded.
    pub fn note_verified(&self) {
        if self.signature.is_some() {
            info!("the signature is good");
        }
    }

    /// Whether the file can be read twice without being held in memory.
    pub fn is_local_file(&self) -> bool {
        matches!(self.location, Location::Path(_)) && self.len.is_some()
    }
}

fn find_seal(
    fetcher: &Fetcher,
    source: &Source,
    image: &Location,
    location: &Location,
    fetched_signature: Option<Vec<u8>>,
) -> Result<Option<TrustedSignature>> {
    let signature = match fetched_signature {
        Some(signature) => Some(signature),
        None => fetcher.read_if_present(location, MAX_SIGNATURE_BYTES)?,
    };
    if let Some(signature) = signature {
        let claim = UncheckedSignatures::parse(&signature).with_context(|| location.to_string())?;
        let publisher = source.release.system.publisher();
        return Ok(Some(
            trust::find(fetcher, &claim, image, source.key.as_ref(), publisher)?.signature,
        ));
    }
    let may_be_unsigned = source.image.is_some() && !source.must_be_signed;
    let (Location::Path(path), true) = (location, may_be_unsigned) else {
        bail!(
            "the signature {location} is missing (not found, 404), and nothing unsigned is \
             installed {}; put it beside the image",
            match source.release.system {
                system if system.takes_unsigned_files() => "from a mirror".to_owned(),
                system => format!("as {}", system.name()),
            }
        );
    };
    ensure!(
        !path.is_symlink(),
        "the signature {} is a broken link; fix or remove it",
        path.display()
    );
    if let Some(key) = &source.key {
        keys::parse(&fetcher.read(key, keys::MAX_KEY_BYTES)?)
            .with_context(|| format!("-k {key}"))?;
    }
    warn!("there is no {location}, so the image will not be verified");
    Ok(None)
}

fn parse_table(head: &[u8], location: &Location) -> Result<Table> {
    let table = Table::parse(head).with_context(|| match other_format(head) {
        Some(kind) => format!("{location} is {kind}, not a raw GPT disk image"),
        None => format!("{location} is not a usable GPT disk image"),
    })?;
    // A hybrid ISO has a GPT, but boots an installer rather than being an installed system.
    ensure!(
        other_format(head) != Some(ISO),
        "{location} is {ISO}, not a raw GPT disk image; use the release's .bin.bz2 or .raw.xz"
    );
    Ok(table)
}

/// Decodes the start of the image. The returned reader replays the bytes that this consumed, so the
/// image is downloaded only once.
fn peek(stream: Stream, budget: Budget) -> Result<(Vec<u8>, Compression, Box<dyn Read + Send>)> {
    let mut recorder = Recorder {
        reader: stream.reader,
        seen: Vec::new(),
    };
    let mut head = Vec::new();
    let compression = decompress(
        &mut recorder,
        Budget {
            workers: 1,
            works_ahead: false,
            ..budget
        },
        &mut |piece| {
            piece
                .split_at((HEAD_BYTES - head.len()) as u64)
                .0
                .append_to(&mut head);
            Ok(if head.len() == HEAD_BYTES {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        },
    )?;
    Ok((
        head,
        compression,
        Box::new(Cursor::new(recorder.seen).chain(recorder.reader)),
    ))
}

struct Recorder {
    reader: Box<dyn Read + Send>,
    seen: Vec<u8>,
}

impl Read for Recorder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.seen.len() > MAX_PEEK_BYTES {
            return Err(io::Error::other(
                "its first 32 MiB unpack to almost nothing, so it is not a disk image",
            ));
        }
        let count = self.reader.read(buffer)?;
        self.seen.extend_from_slice(&buffer[..count]);
        Ok(count)
    }
}

const ISO: &str = "an ISO";

/// Recognises the file formats that users mistake for a raw disk image.
fn other_format(head: &[u8]) -> Option<&'static str> {
    let kinds: [(usize, &[u8], &str); 8] = [
        (32768, b"\x01CD001", ISO),
        (
            0,
            b"QFI\xfb",
            "a qcow2 image (`qemu-img convert -O raw` converts it)",
        ),
        (0, b"KDMV", "a VMDK image"),
        (0, b"vhdxfile", "a VHDX image"),
        (0, b"070701", "a cpio archive, such as the PXE initramfs"),
        (257, b"ustar", "a tar archive"),
        (0, b"PK\x03\x04", "a zip archive"),
        (0, b"<", "a web page"),
    ];
    let matches = |&(offset, magic, _): &(usize, &[u8], &str)| {
        head.get(offset..)
            .is_some_and(|rest| rest.starts_with(magic))
    };
    kinds.into_iter().find(matches).map(|(_, _, kind)| kind)
}
