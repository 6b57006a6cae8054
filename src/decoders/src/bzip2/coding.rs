//! A block's Huffman tables, and the selectors that say which table codes each group of symbols.

use super::bits::BitReader;
use super::fault::Fault;

pub const MAX_CODE_BITS: u32 = 20;
pub const QUICK_BITS: u32 = 10;
const MAX_TABLES: usize = 6;
/// The largest alphabet has two run-length digits, 255 ranks and the end-of-block symbol.
const MAX_ALPHABET: usize = 258;

/// A decoded code. The low `LENGTH_BITS` bits hold the code's length, so a shift by the whole entry
/// shifts by just the length. The next byte holds a rank, or zero for a run-length digit. The bit
/// above that byte is set for the digit 2.
pub type Entry = u16;
pub const LENGTH_BITS: u32 = 6;
pub const DIGIT_TWO: Entry = 256 << LENGTH_BITS;
pub const END: Entry = 512 << LENGTH_BITS;

pub struct Table {
    /// The fast lookup table, indexed by the next `QUICK_BITS` bits of input. The entry is zero for
    /// a longer code and for the end-of-block symbol.
    pub quick: [Entry; 1 << QUICK_BITS],
    /// For each length, the exclusive upper bound of the codes of at most that length, left-aligned
    /// in `MAX_CODE_BITS` bits.
    limits: [u32; MAX_CODE_BITS as usize + 1],
    /// For each length, where its codes start in `sorted`.
    starts: [u16; MAX_CODE_BITS as usize + 1],
    /// The entries, sorted by their codes.
    sorted: [Entry; MAX_ALPHABET],
}

impl Table {
    const EMPTY: Self = Self {
        quick: [0; _],
        limits: [0; _],
        starts: [0; _],
        sorted: [0; _],
    };

    /// Builds the table from its code lengths. Encoders pad blocks with tables that they never
    /// select, so an invalid table is an error only if it is used. Such a table is left empty, and
    /// then decodes nothing.
    fn build(&mut self, lengths: &[u8]) {
        let mut counts = [0; MAX_CODE_BITS as usize + 1];
        lengths
            .iter()
            .for_each(|&length| counts[usize::from(length)] += 1);
        let (mut limit, mut start) = (0, 0);
        for (length, count) in counts.into_iter().enumerate() {
            limit += u32::from(count) << (MAX_CODE_BITS as usize - length);
            (self.limits[length], self.starts[length]) = (limit, start);
            start += count;
        }
        if limit > 1 << MAX_CODE_BITS {
            return *self = Self::EMPTY;
        }
        let mut next = self.starts;
        for (symbol, &length) in lengths.iter().enumerate() {
            let meaning = match symbol {
                0 => 0,
                1 => DIGIT_TWO,
                _ if symbol == lengths.len() - 1 => END,
                _ => (symbol as Entry - 1) << LENGTH_BITS,
            };
            let next = &mut next[usize::from(length)];
            self.sorted[usize::from(*next)] = meaning | Entry::from(length);
            *next += 1;
        }
        let mut unfilled = &mut self.quick[..];
        for &entry in &self.sorted[..usize::from(self.starts[QUICK_BITS as usize + 1])] {
            let slots;
            (slots, unfilled) = unfilled.split_at_mut(1 << (QUICK_BITS - length_of(entry)));
            slots.fill(if entry < END { entry } else { 0 });
        }
        unfilled.fill(0);
    }

    /// Finds the code at the start of `bits`, which holds the next `MAX_CODE_BITS` bits of input.
    #[inline(always)]
    pub fn search(&self, bits: u32) -> Option<Entry> {
        let length = self.limits.iter().filter(|&&limit| limit <= bits).count();
        let start = usize::from(*self.starts.get(length)?);
        let offset = (bits - self.limits[length - 1]) >> (MAX_CODE_BITS - length as u32);
        Some(self.sorted[start + offset as usize])
    }
}

pub fn length_of(entry: Entry) -> u32 {
    u32::from(entry) % (1 << LENGTH_BITS)
}

pub struct Coding {
    pub tables: Box<[Table; MAX_TABLES]>,
    pub selectors: Vec<u8>,
}

impl Coding {
    pub fn new() -> Self {
        Self {
            tables: Box::new([Table::EMPTY; _]),
            selectors: Vec::new(),
        }
    }

    pub fn read(&mut self, reader: &mut BitReader<'_>, byte_values: usize) -> Result<(), Fault> {
        let table_count = reader.read(3) as u32;
        if !(2..=MAX_TABLES as u32).contains(&table_count) {
            return Err(Fault::Invalid("a block has an impossible number of tables"));
        }
        self.read_selectors(reader, table_count)?;
        let lengths = &mut [0; MAX_ALPHABET][..byte_values + 2];
        for table in &mut self.tables[..table_count as usize] {
            read_lengths(reader, lengths)?;
            table.build(lengths);
        }
        Ok(())
    }

    /// Reads the selectors. Each selector is a move-to-front rank, written in unary.
    fn read_selectors(&mut self, reader: &mut BitReader<'_>, tables: u32) -> Result<(), Fault> {
        self.selectors.resize(reader.read(15) as usize, 0);
        // The move-to-front list holds one table number in every four bits.
        let mut recent = 0x54_3210u32;
        for selector in &mut self.selectors {
            let rank = reader.ones(MAX_TABLES as u32);
            if rank >= tables {
                return Err(Fault::Invalid(
                    "a block selects a table that does not exist",
                ));
            }
            let (table, moved) = (recent >> (4 * rank) & 15, (16 << (4 * rank)) - 1);
            recent = (recent & !moved) | (recent << 4 & moved) | table;
            *selector = table as u8;
        }
        Ok(())
    }
}

/// Reads the code lengths. Each length is the previous one, adjusted in steps of one.
fn read_lengths(reader: &mut BitReader<'_>, lengths: &mut [u8]) -> Result<(), Fault> {
    let mut length = reader.read(5) as u32;
    for slot in lengths {
        loop {
            if !(1..=MAX_CODE_BITS).contains(&length) {
                return Err(Fault::Invalid("a code has an impossible length"));
            }
            if !reader.flag() {
                break;
            }
            length = length + 1 - 2 * reader.read(1) as u32;
        }
        *slot = length as u8;
    }
    Ok(())
}
