//! Decodes Huffman codes into move-to-front ranks, for several blocks in step.
//!
//! Each code's place depends on the last one's length, so one block alone leaves the processor
//! waiting. The inner loop only looks codes up. Runs are undone afterwards, a chunk at a time.

use std::hint::select_unpredictable;

use super::bits::word_at;
use super::buffers::{MAX_SYMBOLS, SYMBOL_SLOTS};
use super::coding::{
    Coding, DIGIT_TWO, END, Entry, LENGTH_BITS, MAX_CODE_BITS, QUICK_BITS, Table, length_of,
};
use super::fault::Fault;
use super::kernels::Kernels;

/// So many quick codes fit one word of the input.
const PER_WORD: usize = 5;
/// The table can change after every group.
const GROUP: usize = 10 * PER_WORD;
/// Entries become ranks this many at once.
const STRIDE: usize = 32;
/// Codes that are looked up before any becomes a rank.
const CHUNK: usize = GROUP * STRIDE;
/// As much of the input as a chunk can take. A power of two, so that a mask replaces the bounds check.
const WINDOW: usize = (CHUNK * MAX_CODE_BITS as usize / 8).next_power_of_two();

/// What the inner loop reads and writes for one lane. It is on the stack, and so takes no register.
#[derive(Clone, Copy)]
struct Chunk {
    window: [u8; WINDOW + 8],
    entries: [Entry; CHUNK],
}

/// One block's codes, and how far they have been decoded.
pub struct Lane<'a> {
    coding: &'a Coding,
    bytes: &'a [u8],
    groups: usize,
    /// In bits.
    pub position: usize,
    ranks: &'a mut [u8; SYMBOL_SLOTS],
    /// How many ranks there are.
    pub count: usize,
    /// What the next digit of a run counts for.
    run_weight: usize,
    /// How the codes ended, and how many of the last chunk's entries came before that.
    ending: Option<(Result<(), Fault>, usize)>,
}

/// Writes one rank for each byte of each block.
pub fn decode(lanes: &mut [Lane<'_>], kernels: Kernels) {
    macro_rules! in_step {
        ($($lane:ident),*) => { kernels.run(#[inline(always)] || until_one_ends([$($lane),*])) };
    }
    loop {
        let mut going = lanes.iter_mut().filter(|lane| lane.ending.is_none());
        match std::array::from_fn(|_| going.next()) {
            [Some(a), Some(b), Some(c), Some(d)] => in_step!(a, b, c, d),
            [Some(a), Some(b), Some(c), None] => in_step!(a, b, c),
            [Some(a), Some(b), ..] => in_step!(a, b),
            [Some(a), ..] => in_step!(a),
            [None, ..] => return,
        }
    }
}

#[inline(always)]
fn until_one_ends<const N: usize>(mut lanes: [&mut Lane<'_>; N]) {
    let mut chunks = [Chunk {
        window: [0; _],
        entries: [0; _],
    }; N];
    while lanes.iter().all(|lane| lane.ending.is_none()) {
        look_up(&mut lanes, &mut chunks);
        for (lane, chunk) in lanes.iter_mut().zip(&chunks) {
            lane.put_ranks(&chunk.entries);
        }
    }
}

/// A lane that ends goes on to the end of the chunk, and nothing heeds what it finds there.
#[inline(always)]
fn look_up<const N: usize>(lanes: &mut [&mut Lane<'_>; N], chunks: &mut [Chunk; N]) {
    // From the start of each window.
    let mut positions = [0; N];
    for lane in 0..N {
        positions[lane] = lanes[lane].fill(&mut chunks[lane].window);
    }
    let mut tables = lanes.each_ref().map(|lane| &lane.coding.tables[0]);
    for group in (0..CHUNK / GROUP).map(|group| group * GROUP) {
        for lane in 0..N {
            tables[lane] = lanes[lane].next_table(positions[lane], group);
        }
        for first in (0..GROUP / PER_WORD).map(|word| group + word * PER_WORD) {
            // The lowest bit is set, and where it is afterwards tells how many bits were taken.
            let mut words = [0; N];
            for lane in 0..N {
                let position = positions[lane];
                let word = word_at(&chunks[lane].window, position / 8 % WINDOW);
                words[lane] = (word | 1) << (position % 8);
            }
            let mut last = [0; N];
            for index in 0..PER_WORD {
                for lane in 0..N {
                    last[lane] = tables[lane].quick[(words[lane] >> (64 - QUICK_BITS)) as usize];
                    words[lane] = words[lane].wrapping_shl(last[lane].into());
                    chunks[lane].entries[first + index] = last[lane];
                }
            }
            for lane in 0..N {
                positions[lane] = (positions[lane] & !7) + words[lane].trailing_zeros() as usize;
                // A code that is not quick takes no bits, so it is found again up to the last.
                if last[lane] == 0 {
                    let own = &mut chunks[lane].entries[..first + PER_WORD];
                    positions[lane] = lanes[lane].search(tables[lane], positions[lane], own);
                }
            }
        }
    }
    for (lane, position) in lanes.iter_mut().zip(positions) {
        if lane.ending.is_none() {
            lane.position += position;
        }
    }
}

impl<'a> Lane<'a> {
    /// `ranks` must be all zeros: a run repeats the byte at rank zero, so it is written by stepping
    /// over it.
    pub fn new(
        coding: &'a Coding,
        bytes: &'a [u8],
        position: usize,
        ranks: &'a mut [u8; SYMBOL_SLOTS],
    ) -> Self {
        Self {
            coding,
            bytes,
            groups: 0,
            position,
            ranks,
            count: 0,
            run_weight: 1,
            ending: None,
        }
    }

    pub fn outcome(&self) -> Result<(), Fault> {
        self.ending
            .map_or(Err(Fault::OutOfBits), |(outcome, _)| outcome)
    }

    /// Goes back to the start of its byte, and returns by how many bits.
    #[inline(always)]
    fn fill(&mut self, window: &mut [u8]) -> usize {
        let rest = self.bytes.get(self.position / 8..).unwrap_or_default();
        let (own, padding) = window.split_at_mut(rest.len().min(window.len()));
        own.copy_from_slice(&rest[..own.len()]);
        padding.fill(0);
        let bits = self.position % 8;
        self.position -= bits;
        bits
    }

    fn end(&mut self, outcome: Result<(), Fault>, position: usize, entries: usize) {
        if self.ending.is_none() {
            (self.ending, self.position) = (Some((outcome, entries)), self.position + position);
        }
    }

    #[inline(always)]
    fn next_table(&mut self, position: usize, entries: usize) -> &'a Table {
        let selector = self.coding.selectors.get(self.groups).unwrap_or_else(|| {
            let fault = Fault::Invalid("a block has too few selectors");
            self.end(Err(fault), position, entries);
            &0
        });
        self.groups += 1;
        &self.coding.tables[usize::from(*selector)]
    }

    /// Fills in the last entries, which were not quick. Returns the position after them.
    #[cold]
    fn search(&mut self, table: &Table, mut position: usize, entries: &mut [Entry]) -> usize {
        for index in entries.len() - PER_WORD..entries.len() {
            if entries[index] != 0 || self.ending.is_some() {
                continue;
            }
            let word = word_at(self.bytes, (self.position + position) / 8) << (position % 8);
            let entry = match table.quick[(word >> (64 - QUICK_BITS)) as usize] {
                0 => table.search((word >> (64 - MAX_CODE_BITS)) as u32),
                quick => Some(quick),
            };
            position += entry.map_or(MAX_CODE_BITS, length_of) as usize;
            match entry {
                None => self.end(
                    Err(Fault::Invalid("a code is in no table")),
                    position,
                    index,
                ),
                Some(END..) => self.end(Ok(()), position, index),
                Some(entry) => entries[index] = entry,
            }
        }
        position
    }

    #[inline(always)]
    fn put_ranks(&mut self, entries: &[Entry; CHUNK]) {
        let entries = &entries[..self.ending.map_or(CHUNK, |(_, len)| len)];
        let (mut count, mut weight) = (self.count, self.run_weight);
        for (start, own) in (0..).step_by(STRIDE).zip(entries.chunks(STRIDE)) {
            if count > MAX_SYMBOLS {
                break;
            }
            // Most runs in data that hardly packs are a lone digit 1, which is the rank zero.
            if let (1, Some(own)) = (weight, entries[start..].first_chunk())
                && has_only_lone_ones(own)
            {
                let ranks: [u8; STRIDE] = std::array::from_fn(|at| rank_of(own[at]));
                self.ranks[count..][..STRIDE].copy_from_slice(&ranks);
                count += STRIDE;
                continue;
            }
            for &entry in own {
                let is_digit = rank_of(entry) == 0;
                self.ranks[count % SYMBOL_SLOTS] = rank_of(entry);
                count += select_unpredictable(is_digit, weight << (entry / DIGIT_TWO), 1);
                weight = select_unpredictable(is_digit, weight * 2, 1);
            }
        }
        (self.count, self.run_weight) = (count, weight);
        if count > MAX_SYMBOLS {
            self.ending = Some((Err(Fault::Invalid("a block has too many symbols")), 0));
        }
    }
}

#[inline(always)]
fn rank_of(entry: Entry) -> u8 {
    (entry >> LENGTH_BITS) as u8
}

/// Whether each digit in a stride is a 1, and is followed by a rank.
#[inline(always)]
fn has_only_lone_ones(entries: &[Entry; STRIDE + 1]) -> bool {
    let mut has_other = false;
    for at in 0..STRIDE {
        has_other |= (entries[at] >= DIGIT_TWO) | (rank_of(entries[at] | entries[at + 1]) == 0);
    }
    !has_other
}
