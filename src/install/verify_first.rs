//! Step 2: when there is something to lose, the whole image is verified and unpacked before the
//! first write. It is kept unpacked where memory allows, and otherwise decoded again.

use std::fmt;
use std::io::{self, Read};

use anyhow::{Result, bail, ensure};
use tracing::{info, warn};

use super::held::{HeldBytes, HeldPieces};
use super::options::VerifyFirst;
use super::progress::Progress;
use super::source::Image;
use super::unpack;
use crate::image::decompress::Compression;
use crate::image::piece::Piece;
use crate::text;

/// Left free for the writer and the kernel, and at least as much again for the decoder.
const RESERVE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub enum Strategy {
    /// The reason for not verifying first.
    Stream(&'static str),
    /// A file, which need not be held.
    ReadTwice {
        budget: u64,
    },
    HoldInMemory {
        budget: u64,
        may_stream: bool,
    },
}

impl Strategy {
    pub fn choose(
        wish: VerifyFirst,
        disk_is_used: bool,
        image: &Image<'_>,
        free_memory: u64,
    ) -> Result<Self> {
        let budget = free_memory.saturating_sub(
            RESERVE_BYTES + image.budget.bytes(image.compression).max(RESERVE_BYTES),
        );
        let may_stream = wish != VerifyFirst::Always;
        Ok(match wish {
            VerifyFirst::Never => Self::Stream("--verify-first is never"),
            VerifyFirst::Auto if !disk_is_used => Self::Stream("the disk holds nothing to lose"),
            _ if image.is_local_file() => Self::ReadTwice { budget },
            _ if image.len.unwrap_or(0) <= budget => Self::HoldInMemory { budget, may_stream },
            _ if may_stream => Self::Stream("the image does not fit in free memory"),
            _ => bail!(too_large(budget)),
        })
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
        }
    }
}

fn too_large(budget: u64) -> String {
    format!(
        "--verify-first always: the image does not fit in the {} of memory that can be spared; download it with -D \
         and install it with -f, or use --verify-first auto",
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
    let (room, needs_copy, may_stream) = match strategy {
        Strategy::Stream(_) => return Ok(Checked(None)),
        Strategy::ReadTwice { budget } => (budget, false, false),
        Strategy::HoldInMemory { budget, may_stream } => (budget, true, may_stream),
    };
    let shares = Shares::of(room, needs_copy, image);
    image.budget.xz_bytes = shares.xz;
    let mut reader = Keeper {
        reader: image.open()?,
        room: shares.copy,
        copy: HeldBytes::default(),
        overflowed: false,
    };
    // An image is seldom smaller than its download.
    let mut held = (shares.unpacked > image.len.unwrap_or(0)).then(HeldPieces::default);
    let hold = |piece: Piece<'_>| {
        held.iter_mut().for_each(|own| own.push(piece));
        held.take_if(|own| own.memory() > shares.unpacked);
    };
    let verified = Progress::show("verifying", image.len, None, |progress| {
        unpack::rehearse(image, &mut reader, progress, hold)
    });
    // A server that gives no length is only found out here.
    if reader.overflowed {
        ensure!(may_stream, too_large(room));
        warn!(
            "the image does not fit in free memory; streaming it instead, and verifying while writing"
        );
        drop((reader, held));
        return image.reopen().map(|()| Checked(None));
    }
    let digest = verified?;
    if let Some(pieces) = held {
        return Ok(Checked(Some(Unpacked { pieces, digest })));
    }
    info!("the unpacked image does not fit in free memory, so it is unpacked again");
    match shares.copy {
        Some(_) => image.keep(reader.copy),
        None => image.reopen()?,
    }
    Ok(Checked(None))
}

/// How the memory that can be spared is shared out, in this order.
#[derive(Debug, PartialEq)]
struct Shares {
    /// For the download, in case the unpacked image turns out too large to hold.
    copy: Option<u64>,
    xz: u64,
    unpacked: u64,
}

impl Shares {
    fn of(room: u64, needs_copy: bool, image: &Image<'_>) -> Self {
        let xz = u64::from(image.compression == Compression::Xz) * image.budget.xz_bytes;
        let copy = needs_copy.then(|| image.len.unwrap_or(room));
        Self::within(room, copy, xz, image.table.disk_size())
    }

    fn within(room: u64, copy: Option<u64>, xz: u64, image_size: u64) -> Self {
        if room.saturating_sub(xz) / 2 >= image_size {
            return Self {
                copy: None,
                xz,
                unpacked: u64::MAX,
            };
        }
        let spare = room - copy.unwrap_or(0);
        let xz = xz.min(spare);
        // Holding it unpacked only saves time, so other programs are left as much again.
        let unpacked = (spare - xz) / 2;
        Self { copy, xz, unpacked }
    }
}

/// Keeps a copy of what is read, if it is given room.
struct Keeper {
    reader: Box<dyn Read + Send>,
    room: Option<u64>,
    copy: HeldBytes,
    overflowed: bool,
}

impl Read for Keeper {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        if let Some(room) = &mut self.room {
            self.overflowed |= count as u64 > *room;
            if self.overflowed {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            self.copy.push(&buffer[..count]);
            *room -= count as u64;
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_download_is_held_unless_the_whole_image_is_sure_to_fit() {
        let shares = |copy, xz, unpacked| Shares { copy, xz, unpacked };
        let within = |room, copy, xz| Shares::within(room, copy, xz, 8000);
        assert_eq!(within(16_000, Some(500), 0), shares(None, 0, u64::MAX));
        assert_eq!(within(16_000, Some(500), 900), shares(Some(500), 900, 7300));
        assert_eq!(within(1000, Some(500), 900), shares(Some(500), 500, 0));
        assert_eq!(within(1000, None, 0), shares(None, 0, 500));
    }
}
