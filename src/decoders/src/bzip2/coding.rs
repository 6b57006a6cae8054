//! A block's Huffman tables, and which of them each group of its symbols is coded with.

use super::bits::BitReader;
use super::fault::Fault;

pub const MAX_CODE_BITS: u32 = 20;
pub const QUICK_BITS: u32 = 10;
const MAX_TABLES: usize = 6;
/// Two run digits, 255 ranks and the end of the block.
const MAX_ALPHABET: usize = 258;

/// A code's meaning above its length, where a shift by the whole entry takes only the length.
/// The meaning's low byte is a rank, or zero for a run's digit; its next bit is set for the digit 2.
pub type Entry = u16;
pub const LENGTH_BITS: u32 = 6;
pub const DIGIT_TWO: Entry = 256 << LENGTH_BITS;
pub const END: Entry = 512 << LENGTH_BITS;

pub struct Table {
    /// By the next bits. It is zero for a longer code, and for the block's end.
    pub quick: [Entry; 1 << QUICK_BITS],
    /// For each length, the end of the codes that are no longer, as `MAX_CODE_BITS` bits.
    limits: [u32; MAX_CODE_BITS as usize + 1],
    /// For each length, where its codes start in `sorted`.
    starts: [u16; MAX_CODE_BITS as usize + 1],
    /// In the order of their codes.
    sorted: [Entry; MAX_ALPHABET],
}

impl Table {
    const EMPTY: Self = Self {
        quick: [0; _],
        limits: [0; _],
        starts: [0; _],
        sorted: [0; _],
    };

    /// Encoders pad with tables that they never select, so an impossible one is no fault until
    /// it is used. It is left empty, and then decodes nothing.
    fn build(&mut self, lengths: &[u8]) {
        let mut counts = [0; MAX_CODE_BITS as usize + 1];
        lengths
            .iter()
            .for_each(|&own| counts[usize::from(own)] += 1);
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
            let own;
            (own, unfilled) = unfilled.split_at_mut(1 << (QUICK_BITS - length_of(entry)));
            own.fill(if entry < END { entry } else { 0 });
        }
        unfilled.fill(0);
    }

    /// The code that the next `MAX_CODE_BITS` bits start with.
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

    /// Each is a move-to-front rank, in unary.
    fn read_selectors(&mut self, reader: &mut BitReader<'_>, tables: u32) -> Result<(), Fault> {
        self.selectors.resize(reader.read(15) as usize, 0);
        // A table's number in each four bits.
        let mut recent = 0x54_3210u32;
        for selector in &mut self.selectors {
            let rank = reader.ones(MAX_TABLES as u32);
            if rank >= tables {
                return Err(Fault::Invalid("a block selects a table that it lacks"));
            }
            let (table, moved) = (recent >> (4 * rank) & 15, (16 << (4 * rank)) - 1);
            recent = (recent & !moved) | (recent << 4 & moved) | table;
            *selector = table as u8;
        }
        Ok(())
    }
}

/// Each is the one before it, changed by ones.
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
