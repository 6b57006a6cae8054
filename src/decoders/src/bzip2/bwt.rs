//! Undoes the Burrows-Wheeler sort.
//!
//! The text is one long chain of links through a table too large for the nearer caches, so
//! following it alone waits on memory at every byte. Instead the chain is entered at evenly spaced
//! rows, the heads. Many lanes follow it side by side, each until it comes to another head, and the
//! stretches that they leave are then put in order.

use super::buffers::{MAX_SYMBOLS, SYMBOL_SLOTS, zeroed};
use super::kernels::{Kernels, prefetch};
use crate::huge_pages::HugePages;

const LANES: usize = 64;
/// The lanes take this many steps before any looks where it is. One that has passed a head drops
/// the rest.
const STEPS: usize = 8;
/// The heads are the rows that are this far, or a multiple, from the origin.
const SPACING: usize = 1024;
/// Lanes get scratch space in pieces of this size. It is an odd number of cache lines, so that they
/// fall in different cache sets.
const PAGE: usize = 31 * 64;
/// No row is visited twice, but for the steps that are dropped. Only a lane's last page is not full.
const SCRATCH_BYTES: usize = MAX_SYMBOLS + MAX_SYMBOLS.div_ceil(SPACING) * STEPS + LANES * PAGE;

/// A byte above the number of a row.
type Link = u32;

/// Bytes of the text at `start..end` of the scratch space, and the stretch that comes before them.
#[derive(Clone, Copy, Default)]
struct Stretch {
    start: usize,
    end: usize,
    previous: usize,
}

pub struct Unsorter {
    /// For each row, its byte above how often that occurs in earlier rows.
    rows: HugePages<Link, SYMBOL_SLOTS>,
    scratch: Box<[u8; SCRATCH_BYTES]>,
    /// Those that start at a head have its number.
    stretches: Vec<Stretch>,
}

#[derive(Clone, Copy, Default)]
struct Lane {
    page: usize,
    stretch: usize,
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
    pub fn undo(&mut self, bytes: &mut [u8], origin: usize, kernels: Kernels) {
        let first_rows = self.index(bytes);
        kernels.run(
            #[inline(always)]
            || self.follow(&first_rows, bytes.len(), origin),
        );
        let (mut unfilled, mut next) = (bytes.len(), origin / SPACING);
        while unfilled == bytes.len() || next != origin / SPACING {
            let Stretch {
                start,
                end,
                previous,
            } = self.stretches[next];
            let own = &self.scratch[start..end];
            unfilled -= own.len();
            bytes[unfilled..][..own.len()].copy_from_slice(own);
            next = previous;
        }
        // A text that repeats itself has a shorter chain, which goes round from the text's start.
        let mut filled = bytes.len() - unfilled;
        if unfilled > 0 {
            bytes.copy_within(unfilled.., 0);
        }
        while filled < bytes.len() {
            let more = filled.min(bytes.len() - filled);
            bytes.copy_within(..more, filled);
            filled += more;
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

    /// Fills `stretches`. Links lead backwards through the text, so each page fills downwards.
    #[inline(always)]
    fn follow(&mut self, first_rows: &[u32; 256], len: usize, origin: usize) {
        let (rows, scratch, stretches) =
            (&*self.rows.items(), &mut *self.scratch, &mut self.stretches);
        let phase = origin % SPACING;
        let head_row = |head: usize| (head * SPACING + phase) as Link;
        let from_head = |link: Link| (link ^ phase as Link) % SPACING as Link;
        let heads = (len - phase).div_ceil(SPACING);
        stretches.clear();
        stretches.resize(heads, Stretch::default());

        // Where each lane is, and then the links that it follows from there.
        let mut trail = [[0; LANES]; STEPS + 1];
        let mut lanes = [Lane::default(); LANES];
        let mut busy = heads.min(LANES);
        for lane in 0..busy {
            (lanes[lane].page, lanes[lane].stretch) = (lane * PAGE, lane);
            stretches[lane].end = (lane + 1) * PAGE;
            trail[0][lane] = head_row(lane);
        }
        let (mut started, mut pages, mut level) = (busy, busy, PAGE);
        while busy > 0 {
            for step in 0..STEPS {
                // Idle lanes among the last eight wander on, and are not heeded.
                for first in (0..busy.div_ceil(8).min(LANES / 8)).map(|eight| eight * 8) {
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
            level -= STEPS;
            let mut texts = [0; LANES];
            for lane in 0..LANES {
                texts[lane] = u64::from(words[0][lane]) << 32 | u64::from(words[1][lane]);
            }
            for (lane, text) in lanes[..busy].iter().zip(texts) {
                scratch[lane.page + level..][..STEPS].copy_from_slice(&text.to_le_bytes());
            }

            let mut arrived = (0..LANES).fold(0u64, |all, lane| {
                all | u64::from(nearest[lane] == 0) << lane
            }) & (u64::MAX >> (LANES - busy));
            // From the last, since that one takes the place of a lane that is done.
            while let Some(lane) = arrived.checked_ilog2().map(|lane| lane as usize) {
                arrived ^= 1 << lane;
                let is_head = |step: usize| u32::from(from_head(trail[step][lane]) == 0) << step;
                let steps = (1..=STEPS).map(is_head).sum::<u32>().trailing_zeros() as usize;
                let at = lanes[lane].page + level;
                let done = &mut stretches[lanes[lane].stretch];
                done.start = at + STEPS - steps;
                done.previous = row_of(trail[steps][lane]) / SPACING;
                if started < heads {
                    stretches[started].end = at;
                    (lanes[lane].stretch, trail[0][lane]) = (started, head_row(started));
                    started += 1;
                } else {
                    busy -= 1;
                    (lanes[lane], trail[0][lane]) = (lanes[busy], trail[0][busy]);
                }
            }
            if level == 0 {
                level = PAGE;
                for lane in &mut lanes[..busy] {
                    let rest = stretches.len();
                    let cut_short = &mut stretches[lane.stretch];
                    (cut_short.start, cut_short.previous) = (lane.page, rest);
                    (lane.page, lane.stretch) = (pages * PAGE, rest);
                    pages += 1;
                    stretches.push(Stretch {
                        end: pages * PAGE,
                        ..Stretch::default()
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
