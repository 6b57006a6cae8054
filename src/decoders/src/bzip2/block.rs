//! Decodes blocks: each one's header, the codes of all in step, and then each one's later stages.

use super::bits::BitReader;
use super::buffers::{SYMBOL_SLOTS, zeroed};
use super::bwt::Unsorter;
use super::coding::Coding;
use super::fault::Fault;
use super::huffman::{self, Lane};
use super::kernels::Kernels;
use super::mtf;
use super::runs::Block;
use super::split::{Cut, MARKER_BITS};

pub struct BlockDecoder {
    /// One for each block that has been decoded at once.
    slots: Vec<Slot>,
    unsorter: Unsorter,
    kernels: Kernels,
}

struct Slot {
    coding: Coding,
    /// Holds move-to-front ranks, then the sorted bytes, then the bytes in order.
    symbols: Box<[u8; SYMBOL_SLOTS]>,
    /// How much of `symbols` may be other than zero.
    dirty: usize,
}

struct Header {
    crc: u32,
    origin: usize,
    /// The byte values that the block uses, in order.
    alphabet: [u8; 256],
    alphabet_len: usize,
}

/// A block whose ranks are in its slot.
pub struct Ranked {
    header: Header,
    slot: usize,
    count: usize,
    /// Where its codes end.
    pub bits: usize,
}

impl BlockDecoder {
    pub fn new(kernels: Kernels) -> Self {
        Self {
            slots: Vec::new(),
            unsorter: Unsorter::new(),
            kernels,
        }
    }

    /// The first half of decoding. Each result is good until the next call.
    pub fn rank(&mut self, cuts: &[&Cut]) -> Vec<Result<Ranked, Fault>> {
        self.slots
            .resize_with(cuts.len().max(self.slots.len()), || Slot {
                coding: Coding::new(),
                symbols: zeroed(),
                dirty: 0,
            });
        let (mut headers, mut lanes) = (Vec::new(), Vec::new());
        for (slot, cut) in self.slots.iter_mut().zip(cuts) {
            let mut reader = BitReader::new(&cut.bytes);
            let header = Header::read(&mut reader).and_then(|header| {
                slot.coding.read(&mut reader, header.alphabet_len)?;
                Ok(header)
            });
            let position = reader.position();
            slot.symbols[..slot.dirty].fill(0);
            slot.dirty = SYMBOL_SLOTS;
            if header.is_ok() {
                lanes.push(Lane::new(
                    &slot.coding,
                    &cut.bytes,
                    position,
                    &mut slot.symbols,
                ));
            }
            headers.push((header, position, &mut slot.dirty));
        }
        huffman::decode(&mut lanes, self.kernels);

        let (mut lanes, mut all) = (lanes.iter(), Vec::new());
        for (slot, (header, position, dirty)) in headers.into_iter().enumerate() {
            let lane = header.as_ref().ok().and_then(|_| lanes.next());
            let (bits, count) = lane.map_or((position, 0), |own| (own.position, own.count));
            *dirty = count.min(SYMBOL_SLOTS).next_multiple_of(mtf::BATCH);
            // Whatever went wrong past the end was read from padding, and proves nothing.
            all.push(match lane.map_or(Ok(()), Lane::outcome).and(header) {
                _ if bits > cuts[slot].bits => Err(Fault::OutOfBits),
                header => header.map(|header| Ranked {
                    header,
                    slot,
                    count,
                    bits,
                }),
            });
        }
        all
    }

    /// The second half, with all that is held against the cut.
    pub fn finish(&mut self, ranked: &Ranked, cut: &Cut, block: &mut Block) -> Result<(), Fault> {
        if ranked.bits < cut.bits {
            return Err(Fault::Invalid(
                "a block is followed by stray bits, or by a cut-off marker",
            ));
        }
        self.finish_unchecked(ranked, block)?;
        if block.crc != ranked.header.crc {
            return Err(Fault::Invalid("a block's checksum is wrong"));
        }
        Ok(())
    }

    pub fn finish_unchecked(&mut self, ranked: &Ranked, block: &mut Block) -> Result<(), Fault> {
        let (header, slot) = (&ranked.header, &mut self.slots[ranked.slot]);
        if header.origin >= ranked.count {
            return Err(Fault::Invalid("a block's origin lies outside it"));
        }
        self.kernels
            .undo_mtf(&header.alphabet, &mut slot.symbols[..slot.dirty]);
        let symbols = &mut slot.symbols[..ranked.count];
        self.unsorter.undo(symbols, header.origin, self.kernels);
        block.fill_from(symbols, self.kernels)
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
