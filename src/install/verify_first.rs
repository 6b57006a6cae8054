//! Step 2: when there is something to lose, the whole image is verified and unpacked on trial
//! before the first write. A download is held in memory meanwhile.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Read};

use anyhow::{Result, bail};
use tracing::warn;

use super::options::VerifyFirst;
use super::progress::Progress;
use super::source::Image;
use super::unpack;
use crate::text;

/// Left free for the writer and the kernel, and at least as much again for the decoder.
const RESERVE_BYTES: u64 = 64 << 20;
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum Strategy {
    /// The reason for not verifying first.
    Stream(&'static str),
    ReadTwice,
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
            _ if image.is_local_file() => Self::ReadTwice,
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
            Self::ReadTwice => write!(out, "verify first, then erase and write"),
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
pub struct Checked(());

pub fn run(strategy: Strategy, image: &mut Image<'_>) -> Result<Checked> {
    let (budget, may_stream) = match strategy {
        Strategy::Stream(_) => return Ok(Checked(())),
        Strategy::ReadTwice => (None, false),
        Strategy::HoldInMemory { budget, may_stream } => (Some(budget), may_stream),
    };

    // The copy comes before xz's threads.
    if let Some(room) = budget {
        let spare = room.saturating_sub(image.len.unwrap_or(room));
        image.budget.xz_bytes = image.budget.xz_bytes.min(spare);
    }
    let mut reader = Keeper {
        reader: image.open()?,
        room: budget,
        copy: HeldCopy::default(),
        overflowed: false,
    };
    let verified = Progress::show(
        "verifying",
        image.len,
        Some(image.table.body()),
        |progress| unpack::rehearse(image, &mut reader, progress),
    );
    // A server that gives no length is only found out here.
    match (reader.overflowed, budget) {
        (true, _) if may_stream => {
            warn!(
                "the image does not fit in free memory; streaming it instead, and verifying while writing"
            );
            drop(reader);
            image.reopen()?;
        }
        (true, _) => bail!(too_large(budget.unwrap_or(0))),
        (false, None) => verified.and_then(|()| image.reopen())?,
        (false, Some(_)) => {
            verified?;
            image.keep(reader.copy);
        }
    }
    Ok(Checked(()))
}

/// Keeps a copy of what is read, if it is given room.
struct Keeper {
    reader: Box<dyn Read + Send>,
    room: Option<u64>,
    copy: HeldCopy,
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

/// Bytes in chunks, so that growing moves nothing and reading frees as it goes.
#[derive(Default)]
struct HeldCopy(VecDeque<VecDeque<u8>>);

impl HeldCopy {
    fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.0.back_mut().filter(|chunk| chunk.len() < CHUNK_BYTES) {
                Some(chunk) => {
                    let (now, later) = bytes.split_at(bytes.len().min(CHUNK_BYTES - chunk.len()));
                    chunk.extend(now);
                    bytes = later;
                }
                None => self.0.push_back(VecDeque::with_capacity(CHUNK_BYTES)),
            }
        }
    }
}

impl Read for HeldCopy {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.pop_front_if(|chunk| chunk.is_empty());
        self.0.front_mut().map_or(Ok(0), |chunk| chunk.read(buffer))
    }
}
