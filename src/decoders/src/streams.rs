//! Decoders for the formats that libraries handle. Each decodes its whole input into the sink,
//! unless the sink stops it.

use std::fmt;
use std::io::{self, BufReader, Read};
use std::ops::ControlFlow;

use anyhow::{Context, Result};

use crate::piece::{Damaged, Piece, Sink, is_zeros};
use crate::xz;

const READ_BYTES: usize = 256 << 10;
/// The output is scanned for runs of zeros in units of this size.
const ZERO_UNIT: usize = 16 << 10;

/// The input needs a dictionary or window larger than 2^`window_log` bytes.
#[derive(Debug)]
pub struct WindowTooLarge;

impl fmt::Display for WindowTooLarge {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("its window is too large")
    }
}

impl std::error::Error for WindowTooLarge {}

fn buffered(input: &mut dyn Read) -> BufReader<&mut dyn Read> {
    BufReader::with_capacity(READ_BYTES, input)
}

pub fn raw(input: &mut dyn Read, sink: &mut Sink<'_>) -> Result<()> {
    copy_to_sink(input, "raw", sink)
}

pub fn gzip(input: &mut dyn Read, sink: &mut Sink<'_>) -> Result<()> {
    let decoder = flate2::bufread::MultiGzDecoder::new(buffered(input));
    copy_to_sink(decoder, "gzip", sink)
}

pub fn xz(input: &mut dyn Read, limits: xz::Limits, sink: &mut Sink<'_>) -> Result<()> {
    copy_to_sink(xz::Decoder::new(buffered(input), limits)?, "xz", sink)
}

pub fn zstd(input: &mut dyn Read, window_log: u32, sink: &mut Sink<'_>) -> Result<()> {
    let mut decoder = zstd::Decoder::with_buffer(buffered(input)).context("starting zstd")?;
    (decoder.window_log_max(window_log)).context("limiting zstd's window")?;
    copy_to_sink(decoder, "zstd", sink)
}

fn copy_to_sink(mut decoder: impl Read, format: &str, sink: &mut Sink<'_>) -> Result<()> {
    let mut buffer = Vec::with_capacity(READ_BYTES);
    loop {
        buffer.clear();
        let read = decoder
            .by_ref()
            .take(READ_BYTES as u64)
            .read_to_end(&mut buffer);
        let explain = |error: io::Error| {
            // zstd reports its errors only as text.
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
            let piece = if is_zeros(unit) {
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
