//! Step 2: if the disk holds data, the whole image is verified and unpacked before the first write.
//! The unpacked image is kept in memory if it fits. Otherwise it is unpacked again, or even
//! downloaded again.

use std::fmt;
use std::io::{self, Read};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use tracing::info;

use glowplug_base::fetch::Location;
use glowplug_base::text;

use super::memory_buffer::{HeldBytes, HeldPieces};
use super::options::VerifyFirst;
use super::progress::Progress;
use super::second_download::Digests;
use super::source::Image;
use super::unpack;
use crate::image::decompress::Compression;

/// The memory left free for the writer and the kernel. At least as much again is left for the
/// decoder.
const RESERVE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub enum Strategy {
    /// Verify while writing. The text is the reason for not verifying first.
    Stream(&'static str),
    /// Read a local file twice, so that it need not be held in memory.
    ReadTwice {
        budget: u64,
    },
    /// Hold a download or a pipe in memory. If its length is unknown, it may still turn out too
    /// large.
    HoldInMemory {
        budget: u64,
    },
    DownloadTwice {
        budget: u64,
    },
}

impl Strategy {
    pub fn choose(
        verify_first: VerifyFirst,
        disk_is_used: bool,
        image: &Image<'_>,
        free_memory: u64,
    ) -> Self {
        let budget = free_memory.saturating_sub(
            RESERVE_BYTES + image.budget.bytes(image.compression).max(RESERVE_BYTES),
        );
        match verify_first {
            VerifyFirst::Never => Self::Stream("--verify-first is never"),
            VerifyFirst::Auto if !disk_is_used => Self::Stream("the disk holds nothing to lose"),
            _ if image.is_local_file() => Self::ReadTwice { budget },
            _ if image.len.unwrap_or(0) <= budget => Self::HoldInMemory { budget },
            _ => Self::DownloadTwice { budget },
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stream(reason) => write!(
                out,
                "streaming: erase, then verify while writing, as {reason}"
            ),
            Self::ReadTwice { .. } => write!(out, "verify first, then erase and write"),
            Self::HoldInMemory { .. } => {
                write!(out, "verify first, in memory, then erase and write")
            }
            Self::DownloadTwice { .. } => write!(
                out,
                "verify first, then download again, erase and write, as the image does not fit in free memory"
            ),
        }
    }
}

fn pipe_too_large(budget: u64) -> String {
    format!(
        "the image does not fit in the {} of memory that can be spared, and a pipe cannot be read \
         twice; give a file or a URL, or use --verify-first never",
        text::size(budget)
    )
}

/// Proof that the image has been verified, or that the plan is to stream it.
pub struct Checked(Option<Unpacked>);

/// A verified image that needs no second decoding.
pub struct Unpacked {
    pub pieces: HeldPieces,
    pub digest: Option<String>,
}

impl Checked {
    pub fn into_unpacked(self) -> Option<Unpacked> {
        self.0
    }
}

pub fn run(strategy: Strategy, image: &mut Image<'_>) -> Result<Checked> {
    let (spare_memory, holds_download) = match strategy {
        Strategy::Stream(_) => return Ok(Checked(None)),
        Strategy::ReadTwice { budget } | Strategy::DownloadTwice { budget } => (budget, false),
        Strategy::HoldInMemory { budget } => (budget, true),
    };
    let xz = u64::from(image.compression == Compression::Xz) * image.budget.xz_bytes;
    let download = holds_download.then(|| image.len.unwrap_or(spare_memory));
    let shares = MemoryShares::within(spare_memory, download, xz, image.table.disk_size());
    image.budget.xz_bytes = shares.xz;
    let is_url = matches!(image.location, Location::Url(_));
    let is_sure_to_fit = holds_download && image.len.is_some();
    let mut reader = FirstPassReader {
        reader: image.open()?,
        room: spare_memory,
        copy: shares.keeps_copy.then(HeldBytes::default),
        digests: (is_url && !is_sure_to_fit).then(Digests::default),
        overflowed: false,
    };
    // The unpacked image is seldom smaller than its download, so it is not held unless there is
    // room for at least that much.
    let len = image.len.unwrap_or(0);
    let mut held = (shares.for_unpacked(len) > len).then(HeldPieces::default);
    let verified = Progress::show("verifying", image.len, None, |progress| {
        unpack::verify(image, &mut reader, progress, |piece| {
            held.iter_mut().for_each(|pieces| pieces.push(piece));
            let limit = shares.for_unpacked(len.max(progress.read.load(Relaxed)));
            held.take_if(|pieces| pieces.memory() > limit);
        })
    });
    if reader.overflowed {
        bail!(pipe_too_large(spare_memory));
    }
    let digest = verified?;
    if let Some(pieces) = held {
        image.note_verified();
        return Ok(Checked(Some(Unpacked { pieces, digest })));
    }
    info!("the unpacked image does not fit in free memory, so it is unpacked again");
    match (reader.copy, reader.digests) {
        (Some(copy), _) => image.keep(copy),
        (None, Some(digests)) => {
            info!("the download does not fit either, so it is downloaded again");
            // The first connection is closed, because a server may accept only one at a time.
            drop(reader.reader);
            let again = digests.verify_against(image.open()?);
            image.keep(again.with_context(|| image.location.to_string())?);
        }
        (None, None) => image.reopen()?,
    }
    Ok(Checked(None))
}

/// How the spare memory is divided: first to a copy of the download, then to xz's threads, and then
/// to the unpacked image.
struct MemoryShares {
    /// Whether to keep a copy of the download, in case the unpacked image turns out too large to
    /// hold.
    keeps_copy: bool,
    xz: u64,
    /// The memory for the copy and the unpacked image, or `None` if the unpacked image is certain
    /// to fit.
    rest: Option<u64>,
}

impl MemoryShares {
    fn within(room: u64, download: Option<u64>, xz: u64, image_size: u64) -> Self {
        let is_sure_to_fit = room.saturating_sub(xz) / 2 >= image_size;
        let copy = download.filter(|_| !is_sure_to_fit);
        let xz = xz.min(room - copy.unwrap_or(0));
        Self {
            keeps_copy: copy.is_some(),
            xz,
            rest: (!is_sure_to_fit).then_some(room - xz),
        }
    }

    /// Returns the memory that the unpacked image may use. Holding it only saves time, so half of
    /// what remains is left for other programs.
    fn for_unpacked(&self, download: u64) -> u64 {
        let copy = u64::from(self.keeps_copy) * download;
        (self.rest).map_or(u64::MAX, |rest| rest.saturating_sub(copy) / 2)
    }
}

/// Saves what the second pass needs from the first: a copy while there is room, and otherwise
/// digests.
struct FirstPassReader {
    reader: Box<dyn Read + Send>,
    /// How many more bytes the copy may use.
    room: u64,
    copy: Option<HeldBytes>,
    /// The chunks' digests, collected only for a download that may have to be repeated.
    digests: Option<Digests>,
    /// Whether the copy ran out of room with no digests to fall back on.
    overflowed: bool,
}

impl Read for FirstPassReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        if let Some(digests) = &mut self.digests {
            digests.update(&buffer[..count]);
        }
        if self.copy.take_if(|_| count as u64 > self.room).is_some() {
            self.overflowed = self.digests.is_none();
        }
        if self.overflowed {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        if let Some(copy) = &mut self.copy {
            copy.push(&buffer[..count]);
            self.room -= count as u64;
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_download_is_held_unless_the_whole_image_is_sure_to_fit() {
        let within = |room, download, xz| {
            let shares = MemoryShares::within(room, download, xz, 8000);
            (shares.keeps_copy, shares.xz, shares.for_unpacked(500))
        };
        assert_eq!(within(16_000, Some(500), 0), (false, 0, u64::MAX));
        assert_eq!(within(16_000, Some(500), 900), (true, 900, 7300));
        assert_eq!(within(1000, Some(500), 900), (true, 500, 0));
        assert_eq!(within(1000, None, 0), (false, 0, 500));
    }
}
