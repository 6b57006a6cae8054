//! Undoes the Burrows-Wheeler sort.
//!
//! The text is one long chain of links through a table too large for the nearer caches, so
//! following it alone waits on memory at every byte. Instead the chain is entered at evenly spaced
//! rows, many stretches are followed side by side, and the stretches are then put in order.

use super::buffers::{MAX_SYMBOLS, SYMBOL_SLOTS, zeroed};
use crate::huge_pages::HugePages;

const LANES: usize = 48;
/// Stretches start at every row that is this far, or a multiple, from the origin.
const SPACING: usize = 256;
/// An odd number of cache lines, so that the lanes fall in different cache sets.
const LANE_BYTES: usize = (MAX_SYMBOLS / LANES).next_multiple_of(128) + 64;
/// The lanes, then room for a whole block that has to be followed alone.
const SCRATCH_BYTES: usize = 2 * SYMBOL_SLOTS;

/// Bytes of the text at `start..end` of the scratch space, and the stretch that comes before them.
#[derive(Clone, Copy, Default)]
struct Stretch {
    start: usize,
    end: usize,
    previous: usize,
}

pub struct Unsorter {
    /// For each row: how often its byte occurs in earlier rows, shifted left by 8, and the byte.
    rows: HugePages<SYMBOL_SLOTS>,
    scratch: Box<[u8; SCRATCH_BYTES]>,
    stretches: Vec<Stretch>,
}

impl Unsorter {
    pub fn new() -> Self {
        Self {
            rows: HugePages::new(),
            scratch: zeroed(),
            stretches: Vec::new(),
        }
    }

    /// Replaces the sorted bytes by the text. `origin` must lie inside them.
    pub fn undo(&mut self, bytes: &mut [u8], origin: usize) {
        let first_rows = self.index(bytes);
        self.follow(&first_rows, bytes.len(), origin);
        // A text that repeats itself has a shorter chain, which this goes round several times.
        let mut unfilled = bytes.len();
        let mut next = origin / SPACING;
        while unfilled > 0 {
            let Stretch {
                start,
                end,
                previous,
            } = self.stretches[next];
            let count = (end - start).min(unfilled);
            bytes[unfilled - count..unfilled].copy_from_slice(&self.scratch[end - count..end]);
            unfilled -= count;
            next = previous;
        }
    }

    /// Fills `rows`, and returns the first row that starts with each byte.
    #[inline(never)]
    fn index(&mut self, bytes: &[u8]) -> [u32; 256] {
        let mut next_entries: [u32; 256] = std::array::from_fn(|byte| byte as u32);
        for (row, &byte) in self.rows.words().iter_mut().zip(bytes) {
            *row = next_entries[usize::from(byte)];
            next_entries[usize::from(byte)] = *row + 256;
        }
        let mut total = 0;
        next_entries.map(|entry| {
            total += entry >> 8;
            total - (entry >> 8)
        })
    }

    /// Fills `stretches`. Links lead backwards through the text, so the scratch space fills
    /// downwards.
    #[inline(never)]
    fn follow(&mut self, first_rows: &[u32; 256], len: usize, origin: usize) {
        let (rows, scratch, stretches) =
            (&*self.rows.words(), &mut *self.scratch, &mut self.stretches);
        let step = |row: usize| {
            let entry = rows[row % SYMBOL_SLOTS];
            (
                entry as u8,
                (first_rows[entry as usize % 256] + (entry >> 8)) as usize,
            )
        };
        let phase = origin % SPACING;
        let head_row = |stretch: usize| stretch * SPACING + phase;
        let heads = (len - phase).div_ceil(SPACING);
        stretches.clear();
        stretches.resize(heads, Stretch::default());

        // Stretches to finish one at a time, each with the row that it goes on from.
        let mut unfinished: Vec<(usize, usize)> = Vec::with_capacity(2 * LANES);
        let mut started = 0;
        if heads >= 2 * LANES {
            let mut lane_rows: [usize; LANES] = std::array::from_fn(head_row);
            let mut lane_stretches: [usize; LANES] = std::array::from_fn(|lane| lane);
            let mut level = LANE_BYTES;
            for (lane, stretch) in stretches[..LANES].iter_mut().enumerate() {
                stretch.end = lane * LANE_BYTES + level;
            }
            started = LANES;
            // No row is visited twice, so the lanes cannot fill up.
            while started + LANES <= heads {
                level -= 1;
                for lane in 0..LANES {
                    let at = lane * LANE_BYTES + level;
                    let (byte, mut row) = step(lane_rows[lane]);
                    scratch[at % SCRATCH_BYTES] = byte;
                    if row % SPACING == phase {
                        std::hint::cold_path();
                        let done = &mut stretches[lane_stretches[lane]];
                        (done.start, done.previous) = (at, row / SPACING);
                        stretches[started].end = at;
                        (lane_stretches[lane], row) = (started, head_row(started));
                        started += 1;
                    }
                    lane_rows[lane] = row;
                    #[cfg(target_arch = "x86_64")]
                    super::kernels::prefetch(&rows[row % SYMBOL_SLOTS]);
                }
            }
            for lane in 0..LANES {
                let rest = stretches.len();
                let cut_short = &mut stretches[lane_stretches[lane]];
                (cut_short.start, cut_short.previous) = (lane * LANE_BYTES + level, rest);
                stretches.push(Stretch::default());
                unfinished.push((rest, lane_rows[lane]));
            }
        }
        unfinished.extend((started..heads).map(|stretch| (stretch, head_row(stretch))));

        let mut at = SCRATCH_BYTES;
        for (stretch, mut row) in unfinished {
            let end = at;
            loop {
                at -= 1;
                (scratch[at], row) = step(row);
                if row % SPACING == phase {
                    break;
                }
            }
            stretches[stretch] = Stretch {
                start: at,
                end,
                previous: row / SPACING,
            };
        }
    }
}
