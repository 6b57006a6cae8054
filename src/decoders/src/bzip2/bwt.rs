//! Inverts the Burrows-Wheeler transform.
//!
//! The text is one long chain of links through a table that is too large for the fastest caches, so
//! following the chain from one point would wait on memory at every byte. Instead, the chain is
//! entered at evenly spaced rows, called heads. Many lanes follow it in parallel, each until it
//! reaches another head. The fragments of text that the lanes produce are then put in order.

use super::buffers::{MAX_SYMBOLS, SYMBOL_SLOTS, zeroed};
use super::kernels::{Kernels, prefetch};
use crate::huge_pages::HugePages;

const LANES: usize = 64;
/// The lanes take this many steps between checks for a head. A lane that has passed a head discards
/// its extra steps.
const STEPS: usize = 8;
/// The heads are the rows whose distance from the origin is a multiple of this number.
const SPACING: usize = 1024;
/// Lanes get scratch space in pages of this size. The size is an odd number of cache lines, so that
/// the pages fall in different cache sets.
const PAGE: usize = 31 * 64;
/// This much scratch space is enough because no row is visited twice, except in discarded steps,
/// and only a lane's last page is partly filled.
const SCRATCH_BYTES: usize = MAX_SYMBOLS + MAX_SYMBOLS.div_ceil(SPACING) * STEPS + LANES * PAGE;

/// A byte of the text in the top 8 bits, and a row number in the low bits.
type Link = u32;

/// A part of the text, stored at `start..end` of the scratch space. `previous` is the index of the
/// fragment that precedes it in the text.
#[derive(Clone, Copy, Default)]
struct Fragment {
    start: usize,
    end: usize,
    previous: usize,
}

pub struct InverseBwt {
    /// For each row, its byte in the top 8 bits, and in the low bits the number of earlier rows
    /// with the same byte.
    rows: HugePages<Link, SYMBOL_SLOTS>,
    scratch: Box<[u8; SCRATCH_BYTES]>,
    /// A fragment that starts at a head has the head's number as its index.
    fragments: Vec<Fragment>,
}

#[derive(Clone, Copy, Default)]
struct Lane {
    page: usize,
    fragment: usize,
}

impl InverseBwt {
    pub fn new() -> Self {
        Self {
            rows: HugePages::new(),
            scratch: zeroed(),
            fragments: Vec::new(),
        }
    }

    /// Replaces the sorted bytes with the original text. `origin` must be an index into `bytes`.
    pub fn undo(&mut self, bytes: &mut [u8], origin: usize, kernels: Kernels) {
        let first_rows = self.index(bytes);
        kernels.run(
            #[inline(always)]
            || self.follow(&first_rows, bytes.len(), origin),
        );
        let (mut unfilled, mut next) = (bytes.len(), origin / SPACING);
        while unfilled == bytes.len() || next != origin / SPACING {
            let Fragment {
                start,
                end,
                previous,
            } = self.fragments[next];
            let fragment_bytes = &self.scratch[start..end];
            unfilled -= fragment_bytes.len();
            bytes[unfilled..][..fragment_bytes.len()].copy_from_slice(fragment_bytes);
            next = previous;
        }
        // A periodic text has a shorter chain, which covers one period. Move that period to the
        // start, and repeat it to fill the block.
        let mut filled = bytes.len() - unfilled;
        if unfilled > 0 {
            bytes.copy_within(unfilled.., 0);
        }
        while filled < bytes.len() {
            let count = filled.min(bytes.len() - filled);
            bytes.copy_within(..count, filled);
            filled += count;
        }
    }

    /// Fills `rows`, and returns the first row that starts with each byte.
    #[inline(never)]
    fn index(&mut self, bytes: &[u8]) -> [u32; 256] {
        let mut next_links: [Link; 256] = std::array::from_fn(|byte| (byte as Link) << 24);
        for (row, &byte) in self.rows.items().iter_mut().zip(bytes) {
            *row = next_links[usize::from(byte)];
            next_links[usize::from(byte)] = *row + 1;
        }
        let mut total = 0;
        next_links.map(|link| {
            total += row_of(link);
            (total - row_of(link)) as u32
        })
    }

    /// Fills `fragments`. Links lead backwards through the text, so each page is filled from its
    /// end.
    #[inline(always)]
    fn follow(&mut self, first_rows: &[u32; 256], len: usize, origin: usize) {
        let (rows, scratch, fragments) =
            (&*self.rows.items(), &mut *self.scratch, &mut self.fragments);
        let phase = origin % SPACING;
        let head_row = |head: usize| (head * SPACING + phase) as Link;
        let from_head = |link: Link| (link ^ phase as Link) % SPACING as Link;
        let heads = (len - phase).div_ceil(SPACING);
        fragments.clear();
        fragments.resize(heads, Fragment::default());

        // `trail[0]` is each lane's current position. The later entries are the links that the lane
        // follows from there.
        let mut trail = [[0; LANES]; STEPS + 1];
        let mut lanes = [Lane::default(); LANES];
        let mut busy = heads.min(LANES);
        for lane in 0..busy {
            (lanes[lane].page, lanes[lane].fragment) = (lane * PAGE, lane);
            fragments[lane].end = (lane + 1) * PAGE;
            trail[0][lane] = head_row(lane);
        }
        let (mut started, mut pages, mut page_offset) = (busy, busy, PAGE);
        while busy > 0 {
            for step in 0..STEPS {
                // Lanes run in groups of eight. Idle lanes in the last group keep following links,
                // and their results are ignored.
                for first in (0..busy.div_ceil(8).min(LANES / 8)).map(|group| group * 8) {
                    for lane in first..first + 8 {
                        let entry = rows[row_of(trail[step][lane])];
                        let link = entry + first_rows[entry as usize >> 24];
                        trail[step + 1][lane] = link;
                        prefetch(&rows[row_of(link)]);
                    }
                }
            }
            let (mut words, mut nearest) = ([[0; LANES]; 2], [Link::MAX; LANES]);
            for step in 0..STEPS {
                for lane in 0..LANES {
                    let (link, word) = (trail[step + 1][lane], &mut words[step / 4][lane]);
                    *word = *word << 8 | link >> 24;
                    nearest[lane] = nearest[lane].min(from_head(link));
                }
            }
            trail[0] = trail[STEPS];
            page_offset -= STEPS;
            let mut texts = [0; LANES];
            for lane in 0..LANES {
                texts[lane] = u64::from(words[0][lane]) << 32 | u64::from(words[1][lane]);
            }
            for (lane, text) in lanes[..busy].iter().zip(texts) {
                scratch[lane.page + page_offset..][..STEPS].copy_from_slice(&text.to_le_bytes());
            }

            let mut arrived = (0..LANES).fold(0u64, |mask, lane| {
                mask | u64::from(nearest[lane] == 0) << lane
            }) & (u64::MAX >> (LANES - busy));
            // Handle the highest lane first, because the last busy lane moves into the place of a
            // lane that has finished.
            while let Some(lane) = arrived.checked_ilog2().map(|lane| lane as usize) {
                arrived ^= 1 << lane;
                let is_head = |step: usize| u32::from(from_head(trail[step][lane]) == 0) << step;
                let steps = (1..=STEPS).map(is_head).sum::<u32>().trailing_zeros() as usize;
                let offset = lanes[lane].page + page_offset;
                let done = &mut fragments[lanes[lane].fragment];
                done.start = offset + STEPS - steps;
                done.previous = row_of(trail[steps][lane]) / SPACING;
                if started < heads {
                    fragments[started].end = offset;
                    (lanes[lane].fragment, trail[0][lane]) = (started, head_row(started));
                    started += 1;
                } else {
                    busy -= 1;
                    (lanes[lane], trail[0][lane]) = (lanes[busy], trail[0][busy]);
                }
            }
            if page_offset == 0 {
                page_offset = PAGE;
                for lane in &mut lanes[..busy] {
                    let rest = fragments.len();
                    let cut_short = &mut fragments[lane.fragment];
                    (cut_short.start, cut_short.previous) = (lane.page, rest);
                    (lane.page, lane.fragment) = (pages * PAGE, rest);
                    pages += 1;
                    fragments.push(Fragment {
                        end: pages * PAGE,
                        ..Fragment::default()
                    });
                }
            }
        }
    }
}

#[inline(always)]
fn row_of(link: Link) -> usize {
    link as usize % SYMBOL_SLOTS
}
