//! Decodes Huffman codes into move-to-front ranks, interleaving several blocks.
//!
//! Each code's position depends on the previous code's length, so decoding a single block leaves
//! the processor waiting. The inner loop only looks up codes. Runs are expanded afterwards, one
//! chunk at a time.

use std::hint::select_unpredictable;

use super::bits::word_at;
use super::buffers::{MAX_SYMBOLS, SYMBOL_SLOTS};
use super::coding::{
    Coding, DIGIT_TWO, END, Entry, LENGTH_BITS, MAX_CODE_BITS, QUICK_BITS, Table, length_of,
};
use super::fault::Fault;
use super::kernels::Kernels;

/// The number of codes from the quick table that fit in one word of input.
const PER_WORD: usize = 5;
/// The number of codes in a group. The Huffman table can change after every group.
const GROUP: usize = 10 * PER_WORD;
/// The number of entries that are converted to ranks at once.
const STRIDE: usize = 32;
/// The number of codes that are looked up before any is converted to a rank.
const CHUNK: usize = GROUP * STRIDE;
/// The most input bytes that a chunk can consume, rounded up to a power of two so that a mask
/// replaces the bounds check.
const WINDOW: usize = (CHUNK * MAX_CODE_BITS as usize / 8).next_power_of_two();

/// The inner loop's input and output for one lane. A chunk lives on the stack, so addressing it
/// needs no extra register.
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
    /// The position in `bytes`, in bits.
    pub position: usize,
    ranks: &'a mut [u8; SYMBOL_SLOTS],
    /// The number of ranks decoded so far.
    pub count: usize,
    /// The place value of the next digit of a run length.
    run_weight: usize,
    /// Set when decoding ends. Holds the outcome, and the number of valid entries in the last
    /// chunk.
    ending: Option<(Result<(), Fault>, usize)>,
}

/// Writes one rank for each byte of each block.
pub fn decode(lanes: &mut [Lane<'_>], kernels: Kernels) {
    macro_rules! interleave {
        ($($lane:ident),*) => { kernels.run(#[inline(always)] || until_one_ends([$($lane),*])) };
    }
    loop {
        let mut active = lanes.iter_mut().filter(|lane| lane.ending.is_none());
        match std::array::from_fn(|_| active.next()) {
            [Some(a), Some(b), Some(c), Some(d)] => interleave!(a, b, c, d),
            [Some(a), Some(b), Some(c), None] => interleave!(a, b, c),
            [Some(a), Some(b), ..] => interleave!(a, b),
            [Some(a), ..] => interleave!(a),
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

/// Looks up one chunk of codes in each lane. A lane that ends keeps running to the end of the
/// chunk, and its extra entries are ignored.
#[inline(always)]
fn look_up<const N: usize>(lanes: &mut [&mut Lane<'_>; N], chunks: &mut [Chunk; N]) {
    // These bit positions are relative to the start of each lane's window.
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
            // The lowest bit is set as a sentinel. Its position after the shifts shows how many
            // bits were consumed.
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
                // A code that is not in the quick table consumes no bits, so every later lookup in
                // the word also gives zero. Checking the last entry is therefore enough.
                if last[lane] == 0 {
                    let entries_so_far = &mut chunks[lane].entries[..first + PER_WORD];
                    positions[lane] =
                        lanes[lane].search(tables[lane], positions[lane], entries_so_far);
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
    /// `ranks` must be all zeros. A run repeats rank zero, so the decoder writes a run by skipping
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

    /// Copies the next input into `window`. Rewinds `position` to a byte boundary, and returns the
    /// number of bits rewound.
    #[inline(always)]
    fn fill(&mut self, window: &mut [u8]) -> usize {
        let rest = self.bytes.get(self.position / 8..).unwrap_or_default();
        let (filled, padding) = window.split_at_mut(rest.len().min(window.len()));
        filled.copy_from_slice(&rest[..filled.len()]);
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

    /// Decodes the codes in the last word that the quick table missed. Returns the bit position
    /// after them.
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
                    Err(Fault::Invalid("a block has an invalid Huffman code")),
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
        for (start, stride) in (0..).step_by(STRIDE).zip(entries.chunks(STRIDE)) {
            if count > MAX_SYMBOLS {
                break;
            }
            // In barely compressible data, most runs are a single digit 1, which stands for one
            // rank of zero and needs no expansion.
            if let (1, Some(with_next)) = (weight, entries[start..].first_chunk())
                && has_only_lone_ones(with_next)
            {
                let ranks: [u8; STRIDE] = std::array::from_fn(|index| rank_of(with_next[index]));
                self.ranks[count..][..STRIDE].copy_from_slice(&ranks);
                count += STRIDE;
                continue;
            }
            for &entry in stride {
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
    for index in 0..STRIDE {
        has_other |=
            (entries[index] >= DIGIT_TWO) | (rank_of(entries[index] | entries[index + 1]) == 0);
    }
    !has_other
}
