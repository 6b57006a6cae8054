//! The formats that libraries decode. Each feeds the whole of its input to the sink,
//! unless the sink stops it.

use std::fmt;
use std::io::{self, BufReader, Read};
use std::ops::ControlFlow;

use anyhow::{Context, Result};

use crate::piece::{Damaged, Piece, Sink};
use crate::xz;

const READ_BYTES: usize = 256 << 10;
/// Zeros are looked for in units of this size.
const ZERO_UNIT: usize = 16 << 10;

/// The input needs a dictionary or window of more than two to the power of `window_log` bytes.
#[derive(Debug)]
pub struct WindowTooLarge;

impl fmt::Display for WindowTooLarge {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("its window is too large")
    }
}

impl std::error::Error for WindowTooLarge {}

fn buffered(input: &mut dyn Read) -> BufReader<&mut dyn Read> {
    BufReader::with_capacity(READ_BYTES, input)
}

pub fn raw(input: &mut dyn Read, sink: &mut Sink<'_>) -> Result<()> {
    pump(input, "raw", sink)
}

pub fn gzip(input: &mut dyn Read, sink: &mut Sink<'_>) -> Result<()> {
    let decoder = flate2::bufread::MultiGzDecoder::new(buffered(input));
    pump(decoder, "gzip", sink)
}

pub fn xz(input: &mut dyn Read, limits: xz::Limits, sink: &mut Sink<'_>) -> Result<()> {
    pump(xz::Decoder::new(buffered(input), limits)?, "xz", sink)
}

pub fn zstd(input: &mut dyn Read, window_log: u32, sink: &mut Sink<'_>) -> Result<()> {
    let mut decoder = zstd::Decoder::with_buffer(buffered(input)).context("starting zstd")?;
    (decoder.window_log_max(window_log)).context("limiting zstd's window")?;
    pump(decoder, "zstd", sink)
}

fn pump(mut decoder: impl Read, format: &str, sink: &mut Sink<'_>) -> Result<()> {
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
                return anyhow::Error::from(WindowTooLarge);
            }
            Damaged(format!("{format}: {error}")).into()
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
