//! Detects an image's compression format from its content, and decompresses it.

use std::io::{self, Read};

use glowplug_decoders::streams::{self, WindowTooLarge};
use glowplug_decoders::{bzip2, xz};

use anyhow::{Result, anyhow, ensure};

use glowplug_base::text;

use super::piece::Sink;

/// The base-2 logarithm of the largest xz dictionary or zstd window, which is twice what `xz -9`
/// uses.
const MAX_WINDOW_LOG: u32 = 27;
/// The memory that reading, hashing and writing need in addition to the decoder.
const PIPELINE_BYTES: u64 = 14 << 20;
/// With more workers than this, hashing and the network limit the speed of an install.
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
            // pzstd output starts with a skippable frame.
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

/// Limits on the memory and threads that decompression may use.
#[derive(Clone, Copy)]
pub struct Budget {
    pub workers: usize,
    /// How many bzip2 blocks each worker decodes at once.
    pub in_step: usize,
    /// Whether to decode ahead of the consumer. This is false when only the start of an image is
    /// needed.
    pub works_ahead: bool,
    /// The base-2 logarithm of the largest xz dictionary or zstd window that is allowed.
    pub window_log: u32,
    /// The memory that the xz threads may use. If it is too small for one block, a single thread is
    /// used, which needs only the dictionary.
    pub xz_bytes: u64,
}

impl Budget {
    /// The budget for files that are known to be small, regardless of what their header says.
    pub const ONE_THREAD: Self = Self {
        workers: 1,
        in_step: 1,
        works_ahead: true,
        window_log: MAX_WINDOW_LOG,
        xz_bytes: 0,
    };

    /// Uses one decoder thread per core, within half of `free_memory`. Each thread decodes several
    /// bzip2 blocks at once if the total fits within a quarter of `free_memory`.
    pub fn within(free_memory: u64) -> Result<Self> {
        let minimum = PIPELINE_BYTES + bzip2::bytes_per_worker(1);
        ensure!(
            free_memory >= minimum,
            "only {} of memory is free, and an install needs {}; free some, or raise the limit",
            text::size(free_memory),
            text::size(minimum)
        );
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let affordable =
            usize::try_from(free_memory / 2 / bzip2::bytes_per_worker(1)).unwrap_or(usize::MAX);
        let window_log = (free_memory - PIPELINE_BYTES).ilog2().min(MAX_WINDOW_LOG);
        let workers = cores.min(affordable).clamp(1, MAX_WORKERS);
        let fits =
            |&blocks: &usize| workers as u64 * bzip2::bytes_per_worker(blocks) <= free_memory / 4;
        Ok(Self {
            workers,
            in_step: (1..=bzip2::MAX_BLOCKS_PER_WORKER).rfind(fits).unwrap_or(1),
            works_ahead: true,
            window_log,
            // Room for one extra block lets a thread continue while the previous block's output is
            // written.
            xz_bytes: (free_memory / 2).min((workers as u64 + 1) * xz::BYTES_PER_WORKER),
        })
    }

    /// Returns the minimum memory that must be left for the decoder.
    pub fn bytes(self, compression: Compression) -> u64 {
        match compression {
            Compression::Bzip2 => self.workers as u64 * bzip2::bytes_per_worker(self.in_step),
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
            "its {what} is over {limit} {}; recompress it with a smaller one",
            text::size(1 << self.window_log)
        )
    }
}

/// Decompresses all of `input` into `sink`, unless the sink stops early.
pub fn decompress(
    input: &mut (dyn Read + Send),
    budget: Budget,
    sink: &mut Sink<'_>,
) -> Result<Compression> {
    let mut start = Vec::new();
    input.take(6).read_to_end(&mut start)?;
    let compression = Compression::detect(&start);
    let mut input = ErrorRecorder {
        input: start.as_slice().chain(input),
        failure: None,
    };
    let outcome = match compression {
        Compression::Bzip2 => {
            let limits = bzip2::Limits {
                workers: budget.workers,
                blocks_per_worker: budget.in_step,
                works_ahead: budget.works_ahead,
            };
            bzip2::decode(&mut input, limits, sink)
        }
        Compression::Raw => streams::raw(&mut input, sink),
        Compression::Gzip => streams::gzip(&mut input, sink),
        Compression::Xz => {
            let limits = xz::Limits {
                workers: budget.workers,
                shared_bytes: budget.xz_bytes,
                window_log: budget.window_log,
            };
            streams::xz(&mut input, limits, sink)
        }
        Compression::Zstd => streams::zstd(&mut input, budget.window_log, sink),
    };
    match (outcome, input.failure) {
        (Ok(()), _) => Ok(compression),
        (Err(_), Some(failure)) => Err(failure.into()),
        (Err(error), None) if error.is::<WindowTooLarge>() => Err(budget.exceeded(compression)),
        (Err(error), None) => Err(error),
    }
}

/// Records the input's read error, which a decoder would otherwise report as corrupt data.
struct ErrorRecorder<R> {
    input: R,
    failure: Option<io::Error>,
}

impl<R: Read> Read for ErrorRecorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).map_err(|error| {
            self.failure = Some(error);
            io::Error::other("the input failed")
        })
    }
}
