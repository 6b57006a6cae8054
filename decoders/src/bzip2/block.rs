//! Decodes one block: its header, then each stage in turn.

use super::bits::BitReader;
use super::buffers::{SYMBOL_SLOTS, zeroed};
use super::bwt::Unsorter;
use super::fault::Fault;
use super::huffman::Coding;
use super::mtf;
use super::runs::Block;
use super::split::{Cut, MARKER_BITS};

pub struct BlockDecoder {
    coding: Coding,
    /// Holds move-to-front ranks, then the sorted bytes, then the bytes in order.
    symbols: Box<[u8; SYMBOL_SLOTS]>,
    /// How much of `symbols` may be other than zero.
    dirty: usize,
    unsorter: Unsorter,
}

struct Header {
    crc: u32,
    origin: usize,
    /// The byte values that the block uses, in order.
    alphabet: [u8; 256],
    alphabet_len: usize,
}

impl BlockDecoder {
    pub fn new() -> Self {
        Self {
            coding: Coding::new(),
            symbols: zeroed(),
            dirty: 0,
            unsorter: Unsorter::new(),
        }
    }

    pub fn decode(&mut self, cut: &Cut, block: &mut Block) -> Result<(), Fault> {
        let mut reader = BitReader::new(&cut.bytes);
        let ranks = self.read_ranks(&mut reader);
        // Whatever went wrong past the end was read from padding, and proves nothing.
        if reader.position() > cut.bits {
            return Err(Fault::OutOfBits);
        }
        let (header, count) = ranks?;
        if reader.position() < cut.bits {
            return Err(Fault::Invalid(
                "a block is followed by stray bits, or by a cut-off marker",
            ));
        }
        if header.origin >= count {
            return Err(Fault::Invalid("a block's origin lies outside it"));
        }
        undo_mtf(
            &header.alphabet,
            &mut self.symbols[..count.next_multiple_of(mtf::BATCH)],
        );
        self.unsorter
            .undo(&mut self.symbols[..count], header.origin);
        block.fill_from(&self.symbols[..count])?;
        if block.crc != header.crc {
            return Err(Fault::Invalid("a block's checksum is wrong"));
        }
        Ok(())
    }

    fn read_ranks(&mut self, reader: &mut BitReader<'_>) -> Result<(Header, usize), Fault> {
        let header = Header::read(reader)?;
        self.coding.read(reader, header.alphabet_len)?;
        self.symbols[..self.dirty].fill(0);
        self.dirty = SYMBOL_SLOTS;
        let count = self.coding.decode(reader, &mut self.symbols)?;
        self.dirty = count.next_multiple_of(mtf::BATCH);
        Ok((header, count))
    }
}

impl Header {
    fn read(reader: &mut BitReader<'_>) -> Result<Self, Fault> {
        reader.read(MARKER_BITS);
        let crc = reader.read(32) as u32;
        if reader.flag() {
            return Err(Fault::Invalid(
                "a block is marked as randomised, which no bzip2 has written since 1999",
            ));
        }
        let origin = reader.read(24) as usize;
        let mut header = Self {
            crc,
            origin,
            alphabet: [0; 256],
            alphabet_len: 0,
        };
        let rows = reader.read(16);
        for row in (0..16u8).filter(|row| rows & (0x8000 >> row) != 0) {
            let columns = reader.read(16);
            for column in (0..16u8).filter(|column| columns & (0x8000 >> column) != 0) {
                header.alphabet[header.alphabet_len] = row * 16 + column;
                header.alphabet_len += 1;
            }
        }
        if header.alphabet_len == 0 {
            return Err(Fault::Invalid("a block uses no byte values"));
        }
        Ok(header)
    }
}

/// As `mtf::undo_portably`, but in vectors where the processor has them.
pub fn undo_mtf(alphabet: &[u8; 256], symbols: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if super::kernels::undo_mtf(alphabet, symbols) {
        return;
    }
    mtf::undo_portably(alphabet, symbols);
}
