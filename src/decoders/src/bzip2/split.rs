//! Splits a bzip2 file into segments at each 48-bit marker. Markers can start at any bit.

use std::io::Read;

use anyhow::Result;

use super::bits::{BitReader, word_at};
use super::fault::{Fault, describe};
use super::kernels::Kernels;

pub const MARKER_BITS: u32 = 48;
pub const BLOCK_MARKER: u64 = 0x3141_5926_5359;
pub const END_MARKER: u64 = 0x1772_4538_5090;

/// The largest valid segment: 900,000 symbols of 20 bits, plus room for the block's tables.
const MAX_SEGMENT_BYTES: usize = 2_400_000;
const TOO_LONG: Fault = Fault::Invalid("a block is longer than the format allows");
const READ_BYTES: usize = 256 << 10;
/// Segments up to this size are checked for repeats. Blocks of zeros are this short, and come in
/// long identical sequences that need to be decoded only once.
const MAX_REPEATED_BYTES: usize = 128;
const MAX_REPEATS: u32 = 1024;

/// The set of byte pairs that can occur inside a marker. At any bit offset, a marker fully covers a
/// pair of bytes that starts at a multiple of four, so the scan only needs to test one pair in
/// every four bytes.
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

/// Returns the index of the first four-byte group whose leading pair may be part of a marker.
fn first_candidate(quads: &[[u8; 4]]) -> Option<usize> {
    let is_candidate =
        |&[a, b, ..]: &[u8; 4]| MARKER_PAIRS[usize::from(u16::from_ne_bytes([a, b]))];
    let is_clear = |group: &&[[u8; 4]; 16]| {
        !group
            .iter()
            .fold(false, |any, quad| any | is_candidate(quad))
    };
    let clear = 16 * quads.as_chunks().0.iter().take_while(is_clear).count();
    Some(clear + quads[clear..].iter().position(is_candidate)?)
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
pub struct Segment {
    pub kind: MarkerKind,
    pub bytes: Vec<u8>,
    pub bits: usize,
    /// The bit offset within a byte at which the segment started. A trailer is padded to a byte
    /// boundary of the file, so parsing it needs this offset.
    phase: usize,
    /// How many identical segments follow this one.
    pub repeats: u32,
    pub is_last: bool,
}

/// The trailer of one stream and the header of the next.
pub struct StreamBoundary {
    pub stream_crc: u32,
    /// The next stream's block size in units of 100,000, or none at the end of the file.
    pub next_level: Option<usize>,
}

impl Segment {
    #[cfg(any(test, feature = "fuzz"))]
    pub fn whole(bytes: &[u8]) -> Self {
        Self {
            kind: MarkerKind::Block,
            bytes: bytes.to_vec(),
            bits: bytes.len() * 8,
            ..Self::default()
        }
    }

    pub fn boundary(&self) -> Result<StreamBoundary, Fault> {
        let mut reader = BitReader::new(&self.bytes);
        let mut stream_crc = 0;
        if self.kind == MarkerKind::End {
            reader.read(MARKER_BITS);
            stream_crc = reader.read(32) as u32;
            while !(self.phase + reader.position()).is_multiple_of(8) {
                reader.flag();
            }
            if self.is_last && reader.position() == self.bits {
                return Ok(StreamBoundary {
                    stream_crc,
                    next_level: None,
                });
            }
        }
        match (reader.read(32) as u32).to_be_bytes() {
            _ if reader.position() > self.bits => Err(Fault::OutOfBits),
            [b'B', b'Z', b'h', level @ b'1'..=b'9'] if reader.position() == self.bits => {
                Ok(StreamBoundary {
                    stream_crc,
                    next_level: Some(usize::from(level - b'0')),
                })
            }
            _ => Err(Fault::Invalid(
                "there are stray bytes where a stream should start or the file should end",
            )),
        }
    }

    /// Appends the next segment, to undo a split at a false marker.
    pub fn append(&mut self, next: &Segment) -> Result<(), Fault> {
        let shift = self.bits % 8;
        let first = self.bits / 8;
        self.bits += next.bits;
        if self.bits / 8 > MAX_SEGMENT_BYTES {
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
    /// The offset in `window` of the next pair of bytes to test.
    scanned: usize,
    /// The bit at which the current segment starts. `kind` is the kind of its marker.
    start: usize,
    kind: MarkerKind,
    /// A segment that was read while looking for repeats, and turned out to be different.
    ahead: Option<Segment>,
}

impl<'a> Splitter<'a> {
    pub fn new(input: &'a mut (dyn Read + Send)) -> Self {
        let window = vec![0; MAX_SEGMENT_BYTES + 2 * READ_BYTES];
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

    /// Fills `segment` with the next segment. Do not call this again after the last one.
    pub fn next_into(&mut self, segment: &mut Segment) -> Result<()> {
        match self.ahead.take() {
            Some(ahead) => *segment = ahead,
            None => self.split_into(segment)?,
        }
        let may_repeat = segment.kind == MarkerKind::Block
            && !segment.is_last
            && segment.bytes.len() <= MAX_REPEATED_BYTES;
        let mut next = Segment::default();
        while may_repeat && segment.repeats < MAX_REPEATS {
            self.split_into(&mut next)?;
            if next.is_last || next.bits != segment.bits || next.bytes != segment.bytes {
                self.ahead = Some(next);
                break;
            }
            segment.repeats += 1;
        }
        Ok(())
    }

    fn split_into(&mut self, segment: &mut Segment) -> Result<()> {
        let marker = loop {
            let marker = self.find_marker();
            if marker.is_some() || self.at_end {
                break marker;
            }
            self.read_more()?;
        };
        let end = marker.map_or(self.filled * 8, |(bit, _)| bit);
        segment.kind = self.kind;
        segment.bits = end - self.start;
        segment.phase = self.start % 8;
        segment.repeats = 0;
        segment.is_last = marker.is_none();

        let source = &self.window[self.start / 8..][..=segment.bits.div_ceil(8)];
        segment.bytes.resize(source.len() - 1, 0);
        let (shifted, phase) = (&mut segment.bytes[..], segment.phase);
        self.kernels.run(
            #[inline(always)]
            || shift_left(source, phase, shifted),
        );
        if let Some(last) = segment.bytes.last_mut() {
            *last &= 0xff << (segment.bits.wrapping_neg() % 8);
        }
        if let Some(marker) = marker {
            (self.start, self.kind) = marker;
        }
        Ok(())
    }

    fn find_marker(&mut self) -> Option<(usize, MarkerKind)> {
        let window = &self.window[..self.filled];
        // Testing a pair needs the six bytes after it, so stop short of the end unless the input
        // has ended.
        let scannable = if self.at_end {
            window.len()
        } else {
            window.len().saturating_sub(8)
        };
        loop {
            let (quads, _) = window.get(self.scanned..scannable)?.as_chunks::<4>();
            let hit = first_candidate(quads);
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
        if self.filled > MAX_SEGMENT_BYTES {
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
