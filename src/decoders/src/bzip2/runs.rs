//! Undoes the outer run-length coding, in which four equal bytes are followed by a count of more.
//! Long runs stay unexpanded: a block can stand for 46 MB of zeros.

use super::fault::Fault;
use super::kernels::Kernels;
use crate::piece::Piece;

/// Shorter runs are cheaper written out, and cannot make a block more than three times as large.
const MIN_KEPT_RUN: usize = 16;
pub const NO_RUN_LENGTH: Fault = Fault::Invalid("a run has no length");

#[derive(Clone, Copy, PartialEq)]
struct Run {
    /// How many of the block's other bytes come before it.
    after: u32,
    len: u32,
    byte: u8,
}

/// A decoded block.
#[derive(Clone, Default, PartialEq)]
pub struct Block {
    bytes: Vec<u8>,
    runs: Vec<Run>,
    /// Its size before the runs were undone, which the stream's level limits.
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
            let more = coded.get(start + 4).ok_or(NO_RUN_LENGTH)?;
            self.bytes.extend_from_slice(&coded[..start]);
            self.push_run(coded[start], 4 + usize::from(*more));
            coded = &coded[start + 5..];
        }
        self.bytes.extend_from_slice(coded);
        self.crc = self.checksum();
        Ok(())
    }

    fn push_run(&mut self, byte: u8, len: usize) {
        let after = self.bytes.len();
        match self.runs.last_mut() {
            Some(last) if last.after as usize == after && last.byte == byte => {
                last.len += len as u32
            }
            _ if len >= MIN_KEPT_RUN => self.runs.push(Run {
                after: after as u32,
                len: len as u32,
                byte,
            }),
            _ => {
                self.bytes.extend_from_slice(&[byte; MIN_KEPT_RUN]);
                self.bytes.truncate(after + len);
            }
        }
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let mut done = 0;
        let tail = &self.bytes[self.runs.last().map_or(0, |run| run.after as usize)..];
        let with_runs = self.runs.iter().flat_map(move |run| {
            let before = &self.bytes[done..run.after as usize];
            done = run.after as usize;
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

    /// bzip2's CRC is gzip's in a mirror: of bytes with their bits reversed, and reversed itself.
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
    // Written so that the compiler tries all the places in a stride at once.
    while let Some(window) = bytes[start..].first_chunk::<{ STRIDE + 3 }>() {
        let differences = |at: usize| {
            (window[at] ^ window[at + 1])
                | (window[at] ^ window[at + 2])
                | (window[at] ^ window[at + 3])
        };
        if (0..STRIDE).fold(false, |any, at| any | (differences(at) == 0)) {
            break;
        }
        start += STRIDE;
    }
    let found = bytes[start..]
        .array_windows()
        .position(|[a, b, c, d]| (a ^ b) | (a ^ c) | (a ^ d) == 0);
    found.map(|offset| start + offset)
}
