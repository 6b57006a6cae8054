//! A block's Huffman tables, and decoding with them into move-to-front ranks.

use std::hint::select_unpredictable;

use super::bits::BitReader;
use super::buffers::{MAX_SYMBOLS, SYMBOL_SLOTS};
use super::fault::Fault;

const MAX_CODE_BITS: u32 = 20;
const QUICK_BITS: u32 = 10;
const MAX_TABLES: usize = 6;
/// Two run digits, 255 ranks and the end of the block.
const MAX_ALPHABET: usize = 258;
/// The table can change after every fifty symbols: ten refills of five quick codes each.
const REFILLS_PER_GROUP: usize = 10;
const SYMBOLS_PER_REFILL: usize = 5;

struct Table {
    /// By the next bits: a code's length, or zero for a longer code or the block's end.
    quick_lengths: [u8; 1 << QUICK_BITS],
    quick_symbols: [u16; 1 << QUICK_BITS],
    /// How many codes have each length.
    counts: [u16; MAX_CODE_BITS as usize + 1],
    /// Symbols in the order of their codes.
    sorted: [u16; MAX_ALPHABET],
}

impl Table {
    const EMPTY: Self = Self {
        quick_lengths: [0; _],
        quick_symbols: [0; _],
        counts: [0; _],
        sorted: [0; _],
    };

    /// Encoders pad with tables that they never select, so an impossible one is no fault until
    /// it is used. It is left empty, and then decodes nothing.
    fn build(&mut self, lengths: &[u8]) {
        *self = Self::EMPTY;
        let space: u64 = lengths
            .iter()
            .map(|&length| 1 << (MAX_CODE_BITS - u32::from(length)))
            .sum();
        if space > 1 << MAX_CODE_BITS {
            return;
        }
        let sorted = &mut self.sorted[..lengths.len()];
        for (symbol, slot) in sorted.iter_mut().enumerate() {
            *slot = symbol as u16;
        }
        sorted.sort_unstable_by_key(|&symbol| (lengths[usize::from(symbol)], symbol));
        let mut next = 0;
        for &symbol in &*sorted {
            let length = lengths[usize::from(symbol)];
            self.counts[usize::from(length)] += 1;
            if let Some(spare_bits) = QUICK_BITS.checked_sub(length.into()) {
                if usize::from(symbol) != lengths.len() - 1 {
                    self.quick_lengths[next..][..1 << spare_bits].fill(length);
                    self.quick_symbols[next..][..1 << spare_bits].fill(symbol);
                }
                next += 1 << spare_bits;
            }
        }
    }

    /// The symbol and length of the code at the top of the next `MAX_CODE_BITS` bits.
    #[cold]
    fn search(&self, bits: u64) -> Option<(usize, u32)> {
        let (mut first_code, mut first_index) = (0, 0);
        for length in 1..=MAX_CODE_BITS {
            let count = usize::from(self.counts[length as usize]);
            let offset = (bits >> (MAX_CODE_BITS - length)) as usize - first_code;
            if offset < count {
                return Some((self.sorted[first_index + offset].into(), length));
            }
            first_code = (first_code + count) << 1;
            first_index += count;
        }
        None
    }
}

pub struct Coding {
    tables: Box<[Table; MAX_TABLES]>,
    selectors: Vec<u8>,
    end_symbol: usize,
}

impl Coding {
    pub fn new() -> Self {
        Self {
            tables: Box::new([Table::EMPTY; _]),
            selectors: Vec::new(),
            end_symbol: 0,
        }
    }

    pub fn read(&mut self, reader: &mut BitReader<'_>, byte_values: usize) -> Result<(), Fault> {
        let table_count = reader.read(3) as usize;
        let selector_count = reader.read(15);
        if !(2..=MAX_TABLES).contains(&table_count) {
            return Err(Fault::Invalid("a block has an impossible number of tables"));
        }
        let mut recent: [u8; MAX_TABLES] = [0, 1, 2, 3, 4, 5];
        self.selectors.clear();
        for _ in 0..selector_count {
            let mut rank = 0;
            while reader.flag() {
                rank += 1;
                if rank == table_count {
                    return Err(Fault::Invalid("a block selects a table that it lacks"));
                }
                recent.swap(0, rank);
            }
            self.selectors.push(recent[0]);
        }

        self.end_symbol = byte_values + 1;
        let mut lengths = [0; MAX_ALPHABET];
        for table in &mut self.tables[..table_count] {
            let mut length = reader.read(5) as u32;
            for slot in &mut lengths[..=self.end_symbol] {
                loop {
                    if !(1..=MAX_CODE_BITS).contains(&length) {
                        return Err(Fault::Invalid("a code has an impossible length"));
                    }
                    if !reader.flag() {
                        break;
                    }
                    length = if reader.flag() {
                        length - 1
                    } else {
                        length + 1
                    };
                }
                *slot = length as u8;
            }
            table.build(&lengths[..=self.end_symbol]);
        }
        Ok(())
    }

    /// Writes one rank for each byte of the block and returns their number. `ranks` must be all
    /// zeros: a run repeats the byte at rank zero, so it is written by stepping over it.
    #[inline(never)]
    pub fn decode(
        &self,
        reader: &mut BitReader<'_>,
        ranks: &mut [u8; SYMBOL_SLOTS],
    ) -> Result<usize, Fault> {
        const TOO_MANY: Fault = Fault::Invalid("a block has too many symbols");
        // A local copy stays in registers.
        let mut bits = *reader;
        let mut count = 0;
        let mut run_weight = 1;
        let outcome = 'block: {
            for &selector in &self.selectors {
                let table = &self.tables[usize::from(selector)];
                for _ in 0..REFILLS_PER_GROUP {
                    bits.refill();
                    for _ in 0..SYMBOLS_PER_REFILL {
                        let next = bits.peek(QUICK_BITS) as usize;
                        let (length, mut symbol) = (
                            table.quick_lengths[next],
                            usize::from(table.quick_symbols[next]),
                        );
                        bits.skip(length.into());
                        if length == 0 {
                            bits.refill();
                            let found = table.search(bits.peek(MAX_CODE_BITS));
                            bits.skip(found.map_or(MAX_CODE_BITS, |(_, length)| length));
                            bits.refill();
                            match found {
                                None => break 'block Err(Fault::Invalid("a code is in no table")),
                                Some((end, _)) if end == self.end_symbol => break 'block Ok(count),
                                Some((found, _)) => symbol = found,
                            }
                        }
                        // Symbols 0 and 1 are the digits 1 and 2 of a run's length, lowest first.
                        let is_run = symbol < 2;
                        ranks[count % SYMBOL_SLOTS] = symbol.saturating_sub(1) as u8;
                        count += select_unpredictable(is_run, run_weight << (symbol & 1), 1);
                        run_weight = select_unpredictable(is_run, run_weight * 2, 1);
                    }
                    if count > MAX_SYMBOLS {
                        break 'block Err(TOO_MANY);
                    }
                }
            }
            Err(Fault::Invalid("a block has too few selectors"))
        };
        *reader = bits;
        outcome.and_then(|count| {
            if count > MAX_SYMBOLS {
                Err(TOO_MANY)
            } else {
                Ok(count)
            }
        })
    }
}
