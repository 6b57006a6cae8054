//! Tells an image's compression by its content, and undoes it.

use std::io::{self, BufReader, Read};
use std::ops::ControlFlow;

use anyhow::{Context, Result, anyhow, ensure};

use super::bzip2;
use super::piece::{Damaged, Piece, Sink};
use crate::text;

const READ_BYTES: usize = 256 << 10;
/// Zeros are looked for in units of this size.
const ZERO_UNIT: usize = 16 << 10;
/// The largest xz dictionary or zstd window, as a power of two: twice what `xz -9` uses.
const MAX_WINDOW_LOG: u32 = 27;
/// What reading, hashing and writing take beside the decoder.
const PIPELINE_BYTES: u64 = 14 << 20;
/// Past this many, the hash and the network bound an install.
const MAX_WORKERS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Bzip2,
    Xz,
    Gzip,
    Zstd,
    Raw,
}

impl Compression {
    fn detect(start: &[u8]) -> Self {
        match start {
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Self::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            // pzstd opens with a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::Raw,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bzip2 => "bzip2",
            Self::Xz => "xz",
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Raw => "raw",
        }
    }
}

/// The memory that unpacking may take.
#[derive(Clone, Copy)]
pub struct Budget {
    pub workers: usize,
    /// The largest xz dictionary or zstd window, as a power of two.
    pub window_log: u32,
}

impl Budget {
    /// For files that are small whatever their header says.
    pub const ONE_THREAD: Self = Self {
        workers: 1,
        window_log: MAX_WINDOW_LOG,
    };

    /// One decoder thread for each core, as far as half of `free_memory` allows.
    pub fn within(free_memory: u64) -> Result<Self> {
        let least = PIPELINE_BYTES + bzip2::BYTES_PER_WORKER;
        ensure!(
            free_memory >= least,
            "only {} of memory is free, and an install needs {}; free some, or raise the limit",
            text::size(free_memory),
            text::size(least)
        );
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let affordable =
            usize::try_from(free_memory / 2 / bzip2::BYTES_PER_WORKER).unwrap_or(usize::MAX);
        let window_log = (free_memory - PIPELINE_BYTES).ilog2().min(MAX_WINDOW_LOG);
        Ok(Self {
            workers: cores.min(affordable).clamp(1, MAX_WORKERS),
            window_log,
        })
    }

    /// The most that a decoder takes.
    pub fn bytes(self, compression: Compression) -> u64 {
        match compression {
            Compression::Bzip2 => self.workers as u64 * bzip2::BYTES_PER_WORKER,
            Compression::Xz | Compression::Zstd => 1 << self.window_log,
            Compression::Gzip | Compression::Raw => 0,
        }
    }

    fn exceeded(self, compression: Compression) -> anyhow::Error {
        let what = if compression == Compression::Xz {
            "xz dictionary"
        } else {
            "zstd window"
        };
        let limit = if self.window_log == MAX_WINDOW_LOG {
            "the limit of"
        } else {
            "what free memory allows,"
        };
        anyhow!(
            "its {what} is over {limit} {}; pack it with a smaller one",
            text::size(1 << self.window_log)
        )
    }
}

/// Feeds the whole of `input` to `sink`, unless the sink stops it.
pub fn decompress(
    input: &mut (dyn Read + Send),
    budget: Budget,
    sink: &mut Sink<'_>,
) -> Result<Compression> {
    let mut start = Vec::new();
    input.take(6).read_to_end(&mut start)?;
    let compression = Compression::detect(&start);
    let mut input = Blame {
        input: start.as_slice().chain(input),
        failure: None,
    };
    let buffered = |input| BufReader::with_capacity(READ_BYTES, input);
    let outcome = match compression {
        Compression::Bzip2 => bzip2::decode(&mut input, budget.workers, sink),
        Compression::Raw => pump(&mut input, compression, budget, sink),
        Compression::Gzip => pump(
            flate2::bufread::MultiGzDecoder::new(buffered(&mut input)),
            compression,
            budget,
            sink,
        ),
        Compression::Xz => {
            let limit_kib = (1 << (budget.window_log - 10)) + 1024;
            pump(
                lzma_rust2::XzReader::new_mem_limit(buffered(&mut input), true, limit_kib),
                compression,
                budget,
                sink,
            )
        }
        Compression::Zstd => {
            let mut decoder =
                zstd::Decoder::with_buffer(buffered(&mut input)).context("starting zstd")?;
            decoder
                .window_log_max(budget.window_log)
                .context("limiting zstd's window")?;
            pump(decoder, compression, budget, sink)
        }
    };
    match (outcome, input.failure) {
        (Ok(()), _) => Ok(compression),
        (Err(_), Some(failure)) => Err(failure.into()),
        (Err(error), None) => Err(error),
    }
}

fn pump(
    mut decoder: impl Read,
    compression: Compression,
    budget: Budget,
    sink: &mut Sink<'_>,
) -> Result<()> {
    let mut buffer = Vec::with_capacity(READ_BYTES);
    loop {
        buffer.clear();
        let read = decoder
            .by_ref()
            .take(READ_BYTES as u64)
            .read_to_end(&mut buffer);
        let explain = |error: io::Error| {
            // zstd gives its errors only as text.
            if error.kind() == io::ErrorKind::OutOfMemory
                || error.to_string().contains("too much memory")
            {
                return budget.exceeded(compression);
            }
            Damaged(format!("{}: {error}", compression.name())).into()
        };
        if read.map_err(explain)? == 0 {
            return Ok(());
        }
        for unit in buffer.chunks(ZERO_UNIT) {
            // Not a comparison with zeros: musl's memcmp goes byte by byte.
            let is_zero = unit
                .chunks(256)
                .all(|part| part.iter().fold(0, |any, byte| any | byte) == 0);
            let piece = if is_zero {
                Piece::Run {
                    byte: 0,
                    len: unit.len() as u64,
                }
            } else {
                Piece::Bytes(unit)
            };
            if sink(piece)? == ControlFlow::Break(()) {
                return Ok(());
            }
        }
    }
}

/// Keeps the input's own error, which a decoder would pass off as damage.
struct Blame<R> {
    input: R,
    failure: Option<io::Error>,
}

impl<R: Read> Read for Blame<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).map_err(|error| {
            self.failure = Some(error);
            io::Error::other("the input failed")
        })
    }
}
