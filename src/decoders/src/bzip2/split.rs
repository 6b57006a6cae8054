//! Cuts a bzip2 file at each 48-bit marker, at whatever bit it starts.

use std::io::Read;

use anyhow::Result;

use super::bits::{BitReader, word_at};
use super::fault::{Fault, describe};
use super::kernels::Kernels;

pub const MARKER_BITS: u32 = 48;
pub const BLOCK_MARKER: u64 = 0x3141_5926_5359;
pub const END_MARKER: u64 = 0x1772_4538_5090;

/// 900,000 symbols of 20 bits, with room for the block's tables.
const MAX_CUT_BYTES: usize = 2_400_000;
const TOO_LONG: Fault = Fault::Invalid("a block is longer than the format allows");
const READ_BYTES: usize = 256 << 10;
/// Blocks of zeros are this short, and come in long identical rows that are decoded once.
const MAX_REPEATED_BYTES: usize = 128;
const MAX_REPEATS: u32 = 1024;

/// Any marker wholly covers a pair of bytes at a multiple of four, within its first 48 bits.
/// This is the set of pairs that it can leave there, so the scan looks at one pair in four bytes.
static MARKER_PAIRS: [bool; 1 << 16] = {
    let mut set = [false; _];
    let mut index = 0;
    while index < 64 {
        let marker = if index < 32 { BLOCK_MARKER } else { END_MARKER };
        let pair = (marker >> (32 - index % 32)) as u16;
        set[u16::from_ne_bytes(pair.to_be_bytes()) as usize] = true;
        index += 1;
    }
    set
};

/// The first whose pair may be part of a marker.
fn first_suspect(quads: &[[u8; 4]]) -> Option<usize> {
    let is_suspect = |&[a, b, ..]: &[u8; 4]| MARKER_PAIRS[usize::from(u16::from_ne_bytes([a, b]))];
    let is_clear =
        |many: &&[[u8; 4]; 16]| !many.iter().fold(false, |any, own| any | is_suspect(own));
    let clear = 16 * quads.as_chunks().0.iter().take_while(is_clear).count();
    Some(clear + quads[clear..].iter().position(is_suspect)?)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MarkerKind {
    /// The first stream's header.
    #[default]
    Start,
    Block,
    /// A stream's trailer, and the next stream's header if there is one.
    End,
}

/// The bits from one marker up to the next, shifted to start on a byte.
#[derive(Clone, Default)]
pub struct Cut {
    pub kind: MarkerKind,
    pub bytes: Vec<u8>,
    pub bits: usize,
    /// Where in its byte the cut started; a trailer is padded by the file's alignment.
    phase: usize,
    /// How many more times the same cut follows.
    pub repeats: u32,
    pub is_last: bool,
}

/// What lies between the blocks of two streams.
pub struct Joint {
    pub stream_crc: u32,
    /// The next stream's block size in units of 100,000, or none at the end of the file.
    pub next_level: Option<usize>,
}

impl Cut {
    #[cfg(any(test, feature = "fuzz"))]
    pub fn whole(bytes: &[u8]) -> Self {
        Self {
            kind: MarkerKind::Block,
            bytes: bytes.to_vec(),
            bits: bytes.len() * 8,
            ..Self::default()
        }
    }

    pub fn joint(&self) -> Result<Joint, Fault> {
        let mut reader = BitReader::new(&self.bytes);
        let mut stream_crc = 0;
        if self.kind == MarkerKind::End {
            reader.read(MARKER_BITS);
            stream_crc = reader.read(32) as u32;
            while !(self.phase + reader.position()).is_multiple_of(8) {
                reader.flag();
            }
            if self.is_last && reader.position() == self.bits {
                return Ok(Joint {
                    stream_crc,
                    next_level: None,
                });
            }
        }
        match (reader.read(32) as u32).to_be_bytes() {
            _ if reader.position() > self.bits => Err(Fault::OutOfBits),
            [b'B', b'Z', b'h', level @ b'1'..=b'9'] if reader.position() == self.bits => {
                Ok(Joint {
                    stream_crc,
                    next_level: Some(usize::from(level - b'0')),
                })
            }
            _ => Err(Fault::Invalid(
                "there are stray bytes where a stream should start or the file should end",
            )),
        }
    }

    /// Undoes a cut that was made at a false marker.
    pub fn append(&mut self, next: &Cut) -> Result<(), Fault> {
        let shift = self.bits % 8;
        let first = self.bits / 8;
        self.bits += next.bits;
        if self.bits / 8 > MAX_CUT_BYTES {
            return Err(TOO_LONG);
        }
        self.bytes.resize(first + next.bytes.len() + 1, 0);
        for (index, &byte) in next.bytes.iter().enumerate() {
            let [high, low] = (u16::from(byte) << (8 - shift)).to_be_bytes();
            self.bytes[first + index] |= high;
            self.bytes[first + index + 1] = low;
        }
        self.bytes.truncate(self.bits.div_ceil(8));
        self.is_last = next.is_last;
        Ok(())
    }
}

#[inline(always)]
fn shift_left(source: &[u8], bits: usize, shifted: &mut [u8]) {
    for ((byte, &high), &low) in shifted.iter_mut().zip(source).zip(&source[1..]) {
        *byte = high << (bits % 8) | low >> 1 >> (7 - bits % 8);
    }
}

pub struct Splitter<'a> {
    kernels: Kernels,
    input: &'a mut (dyn Read + Send),
    window: Vec<u8>,
    filled: usize,
    at_end: bool,
    /// The next pair of bytes to look at.
    scanned: usize,
    /// The bit at which the cut in progress starts, and its kind.
    start: usize,
    kind: MarkerKind,
    /// A cut that was read to learn that it is no repeat.
    ahead: Option<Cut>,
}

impl<'a> Splitter<'a> {
    pub fn new(input: &'a mut (dyn Read + Send)) -> Self {
        let window = vec![0; MAX_CUT_BYTES + 2 * READ_BYTES];
        Self {
            kernels: Kernels::fastest(),
            input,
            window,
            filled: 0,
            at_end: false,
            scanned: 0,
            start: 0,
            kind: MarkerKind::Start,
            ahead: None,
        }
    }

    /// Fills `cut` with the next one. Not to be called again after the last.
    pub fn next_into(&mut self, cut: &mut Cut) -> Result<()> {
        match self.ahead.take() {
            Some(ahead) => *cut = ahead,
            None => self.cut_into(cut)?,
        }
        let may_repeat =
            cut.kind == MarkerKind::Block && !cut.is_last && cut.bytes.len() <= MAX_REPEATED_BYTES;
        let mut next = Cut::default();
        while may_repeat && cut.repeats < MAX_REPEATS {
            self.cut_into(&mut next)?;
            if next.is_last || next.bits != cut.bits || next.bytes != cut.bytes {
                self.ahead = Some(next);
                break;
            }
            cut.repeats += 1;
        }
        Ok(())
    }

    fn cut_into(&mut self, cut: &mut Cut) -> Result<()> {
        let marker = loop {
            let marker = self.find_marker();
            if marker.is_some() || self.at_end {
                break marker;
            }
            self.read_more()?;
        };
        let end = marker.map_or(self.filled * 8, |(bit, _)| bit);
        cut.kind = self.kind;
        cut.bits = end - self.start;
        cut.phase = self.start % 8;
        cut.repeats = 0;
        cut.is_last = marker.is_none();

        let source = &self.window[self.start / 8..][..=cut.bits.div_ceil(8)];
        cut.bytes.resize(source.len() - 1, 0);
        let (shifted, phase) = (&mut cut.bytes[..], cut.phase);
        self.kernels.run(
            #[inline(always)]
            || shift_left(source, phase, shifted),
        );
        if let Some(last) = cut.bytes.last_mut() {
            *last &= 0xff << (cut.bits.wrapping_neg() % 8);
        }
        if let Some(marker) = marker {
            (self.start, self.kind) = marker;
        }
        Ok(())
    }

    fn find_marker(&mut self) -> Option<(usize, MarkerKind)> {
        let window = &self.window[..self.filled];
        // Checking a pair takes the six bytes after it, unless there are no more to come.
        let scannable = if self.at_end {
            window.len()
        } else {
            window.len().saturating_sub(8)
        };
        loop {
            let (quads, _) = window.get(self.scanned..scannable)?.as_chunks::<4>();
            let hit = first_suspect(quads);
            self.scanned += 4 * hit.unwrap_or(quads.len());
            if hit.is_none() && !(self.at_end && self.scanned < scannable) {
                return None;
            }
            let pair_bit = self.scanned * 8;
            self.scanned += 4;
            for bit in pair_bit.saturating_sub(31).max(self.start + 1)..=pair_bit {
                let kind = match word_at(window, bit / 8) << (bit % 8) >> (64 - MARKER_BITS) {
                    BLOCK_MARKER => MarkerKind::Block,
                    END_MARKER => MarkerKind::End,
                    _ => continue,
                };
                return Some((bit, kind));
            }
        }
    }

    fn read_more(&mut self) -> Result<()> {
        let done = self.start / 8;
        if done > 0 {
            self.window.copy_within(done..self.filled, 0);
            self.filled -= done;
            self.scanned -= done;
            self.start %= 8;
        }
        if self.filled > MAX_CUT_BYTES {
            return Err(describe(TOO_LONG));
        }
        let count = self
            .input
            .read(&mut self.window[self.filled..][..READ_BYTES])?;
        self.filled += count;
        self.at_end = count == 0;
        Ok(())
    }
}
