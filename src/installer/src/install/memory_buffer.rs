//! Holds an image in memory from its verification until it is written.

use std::collections::VecDeque;
use std::io::{self, Read};

use glowplug_decoders::huge_pages;

use anyhow::Result;

use crate::image::piece::Piece;

/// A chunk is large enough to lie mostly on huge pages. Faulting in small pages would take longer
/// than copying the bytes.
const CHUNK_BYTES: usize = 16 << 20;
/// A run shorter than this is stored as plain bytes, so that no image needs more memory than its
/// unpacked size.
const MIN_RUN: usize = 256;

/// A queue of bytes stored in chunks, so that growing it copies nothing and reading it frees
/// memory.
#[derive(Default)]
pub struct HeldBytes {
    chunks: VecDeque<Vec<u8>>,
    /// `start` and `end` bound the unread bytes, counted from the start of the first chunk.
    start: usize,
    end: usize,
}

impl HeldBytes {
    pub fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (index, at) = (self.end / CHUNK_BYTES, self.end % CHUNK_BYTES);
            if index == self.chunks.len() {
                self.chunks.push_back(huge_pages::zeroed(CHUNK_BYTES));
            }
            let (now, later) = bytes.split_at(bytes.len().min(CHUNK_BYTES - at));
            self.chunks[index][at..][..now.len()].copy_from_slice(now);
            (bytes, self.end) = (later, self.end + now.len());
        }
    }

    /// Removes and returns up to `limit` bytes. The result is empty only when no bytes are left.
    fn pop(&mut self, limit: usize) -> &[u8] {
        if self.start == CHUNK_BYTES {
            self.chunks.pop_front();
            (self.start, self.end) = (0, self.end - CHUNK_BYTES);
        }
        let range = self.start..self.start + limit.min(self.end.min(CHUNK_BYTES) - self.start);
        self.start = range.end;
        self.chunks.front().map_or(&[], |chunk| &chunk[range])
    }
}

impl Read for HeldBytes {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.pop(buffer.len()).read(buffer)
    }
}

/// An image as the decoder produced it, with runs of one byte not yet expanded.
#[derive(Default)]
pub struct HeldPieces {
    bytes: HeldBytes,
    /// The length of each piece, and the repeated byte if the piece is a run.
    pieces: Vec<(u64, Option<u8>)>,
    /// The total length of the pieces that are not runs.
    pub data_len: u64,
}

impl HeldPieces {
    pub fn push(&mut self, piece: Piece<'_>) {
        let run = match piece {
            Piece::Run { byte, len } if len < MIN_RUN as u64 => {
                return self.push(Piece::Bytes(&[byte; MIN_RUN][..len as usize]));
            }
            Piece::Run { byte, .. } => Some(byte),
            Piece::Bytes(bytes) => {
                self.bytes.push(bytes);
                self.data_len += piece.len();
                None
            }
        };
        match self.pieces.last_mut() {
            Some((len, last)) if *last == run => *len += piece.len(),
            _ => self.pieces.push((piece.len(), run)),
        }
    }

    pub fn memory(&self) -> u64 {
        // The list of pieces counts three times, because it may have to be copied as it grows.
        self.data_len + (CHUNK_BYTES + 3 * size_of_val(&self.pieces[..])) as u64
    }

    pub fn replay(mut self, mut sink: impl FnMut(Piece<'_>) -> Result<()>) -> Result<()> {
        for (mut len, run) in self.pieces {
            while len > 0 {
                let piece = match run {
                    Some(byte) => Piece::Run {
                        byte,
                        len: len.min(CHUNK_BYTES as u64),
                    },
                    None => Piece::Bytes(self.bytes.pop(len as usize)),
                };
                len -= piece.len();
                sink(piece)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_pushed_comes_back_across_chunks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let noise: Vec<_> = (0..1 << 20).map(|_| rng.u8(..)).collect();
        let (mut pieces, mut expected) = (HeldPieces::default(), Vec::new());
        while pieces.data_len < 2 * CHUNK_BYTES as u64 {
            let len = rng.usize(..=noise.len()) >> rng.u32(..3).pow(4);
            let piece = match rng.u8(..6) {
                byte @ 0..2 => Piece::Run {
                    byte,
                    len: len as u64,
                },
                _ => Piece::Bytes(&noise[..len]),
            };
            pieces.push(piece);
            piece.append_to(&mut expected);
        }
        let mut actual = Vec::new();
        let replayed = pieces.replay(|piece| {
            piece.append_to(&mut actual);
            Ok(())
        });
        assert!(replayed.is_ok() && actual == expected);

        for len in [0, CHUNK_BYTES, CHUNK_BYTES + 1] {
            let (mut bytes, mut actual) = (HeldBytes::default(), Vec::new());
            bytes.push(&expected[..len]);
            bytes.read_to_end(&mut actual).unwrap();
            assert!(actual == expected[..len]);
        }
    }
}
