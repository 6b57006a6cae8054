//! Decodes the outer run-length coding, in which four equal bytes are followed by a count of
//! further repeats. Long runs are not expanded, because one block can stand for 46 MB of zeros.

use super::fault::Fault;
use super::kernels::Kernels;
use crate::piece::Piece;

/// Runs shorter than this are expanded. That is cheaper, and at most triples the size of a block.
const MIN_KEPT_RUN: usize = 16;
pub const NO_RUN_LENGTH: Fault = Fault::Invalid("a run has no length");

#[derive(Clone, Copy, PartialEq)]
struct Run {
    /// The run's position, as the number of bytes in `Block::bytes` that come before it.
    position: u32,
    len: u32,
    byte: u8,
}

/// A decoded block.
#[derive(Clone, Default, PartialEq)]
pub struct Block {
    bytes: Vec<u8>,
    runs: Vec<Run>,
    /// The block's size before its runs were decoded. The stream's compression level limits this
    /// size.
    pub symbols: usize,
    pub crc: u32,
}

impl Block {
    pub fn fill_from(&mut self, coded: &[u8], kernels: Kernels) -> Result<(), Fault> {
        kernels.run(
            #[inline(always)]
            || self.fill(coded),
        )
    }

    #[inline(always)]
    fn fill(&mut self, mut coded: &[u8]) -> Result<(), Fault> {
        self.bytes.clear();
        self.runs.clear();
        self.symbols = coded.len();
        while let Some(start) = find_four_equal(coded) {
            let extra_repeats = coded.get(start + 4).ok_or(NO_RUN_LENGTH)?;
            self.bytes.extend_from_slice(&coded[..start]);
            self.push_run(coded[start], 4 + usize::from(*extra_repeats));
            coded = &coded[start + 5..];
        }
        self.bytes.extend_from_slice(coded);
        self.crc = self.checksum();
        Ok(())
    }

    fn push_run(&mut self, byte: u8, len: usize) {
        let position = self.bytes.len();
        match self.runs.last_mut() {
            Some(last) if last.position as usize == position && last.byte == byte => {
                last.len += len as u32
            }
            _ if len >= MIN_KEPT_RUN => self.runs.push(Run {
                position: position as u32,
                len: len as u32,
                byte,
            }),
            _ => {
                self.bytes.extend_from_slice(&[byte; MIN_KEPT_RUN]);
                self.bytes.truncate(position + len);
            }
        }
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let mut done = 0;
        let tail = &self.bytes[self.runs.last().map_or(0, |run| run.position as usize)..];
        let with_runs = self.runs.iter().flat_map(move |run| {
            let before = &self.bytes[done..run.position as usize];
            done = run.position as usize;
            [
                Piece::Bytes(before),
                Piece::Run {
                    byte: run.byte,
                    len: run.len.into(),
                },
            ]
        });
        with_runs
            .chain([Piece::Bytes(tail)])
            .filter(|piece| piece.len() > 0)
    }

    /// Computes bzip2's CRC with gzip's. The two are mirror images, so the bits of each input byte
    /// and of the result are reversed.
    #[inline(always)]
    fn checksum(&self) -> u32 {
        const CHUNK: usize = 8192;
        let (mut crc, mut mirrored) = (flate2::Crc::new(), [0; CHUNK]);
        for piece in self.pieces() {
            match piece {
                Piece::Bytes(bytes) => {
                    for chunk in bytes.chunks(CHUNK) {
                        mirror(chunk, &mut mirrored);
                        crc.update(&mirrored[..chunk.len()]);
                    }
                }
                Piece::Run { byte, len } => {
                    let len = len as usize;
                    let chunk = &mut mirrored[..len.min(CHUNK)];
                    chunk.fill(byte.reverse_bits());
                    for _ in 0..len / chunk.len() {
                        crc.update(chunk);
                    }
                    crc.update(&chunk[..len % chunk.len()]);
                }
            }
        }
        crc.sum().reverse_bits()
    }
}

#[inline(always)]
fn mirror(from: &[u8], to: &mut [u8]) {
    for (from, to) in from.iter().zip(to) {
        *to = from.reverse_bits();
    }
}

#[inline(always)]
fn find_four_equal(bytes: &[u8]) -> Option<usize> {
    const STRIDE: usize = 32;
    let mut start = 0;
    // This loop is written so that the compiler tests every position in a stride at once.
    while let Some(window) = bytes[start..].first_chunk::<{ STRIDE + 3 }>() {
        let differences = |index: usize| {
            (window[index] ^ window[index + 1])
                | (window[index] ^ window[index + 2])
                | (window[index] ^ window[index + 3])
        };
        if (0..STRIDE).fold(false, |any, index| any | (differences(index) == 0)) {
            break;
        }
        start += STRIDE;
    }
    let match_offset = bytes[start..]
        .array_windows()
        .position(|[a, b, c, d]| (a ^ b) | (a ^ c) | (a ^ d) == 0);
    match_offset.map(|offset| start + offset)
}
