//! Decodes several blocks at once. The headers are read first, then the Huffman codes of all the
//! blocks are decoded interleaved, and then the remaining stages run on one block at a time.

use super::bits::BitReader;
use super::buffers::{SYMBOL_SLOTS, zeroed};
use super::bwt::InverseBwt;
use super::coding::Coding;
use super::fault::Fault;
use super::huffman::{self, Lane};
use super::kernels::Kernels;
use super::mtf;
use super::runs::Block;
use super::split::{MARKER_BITS, Segment};

pub struct BlockDecoder {
    /// One slot for each block that is decoded at the same time. Slots are reused between calls.
    slots: Vec<Slot>,
    inverse_bwt: InverseBwt,
    kernels: Kernels,
}

struct Slot {
    coding: Coding,
    /// The buffer holds move-to-front ranks first, then the sorted bytes, and finally the bytes in
    /// their original order.
    symbols: Box<[u8; SYMBOL_SLOTS]>,
    /// The length of the prefix of `symbols` that may be non-zero.
    dirty: usize,
}

struct Header {
    crc: u32,
    origin: usize,
    /// The byte values that the block uses, in order.
    alphabet: [u8; 256],
    alphabet_len: usize,
}

/// A block whose Huffman codes have been decoded into move-to-front ranks in its slot.
pub struct RankedBlock {
    header: Header,
    slot: usize,
    count: usize,
    /// The bit position at which the block's codes end.
    pub bits: usize,
}

impl BlockDecoder {
    pub fn new(kernels: Kernels) -> Self {
        Self {
            slots: Vec::new(),
            inverse_bwt: InverseBwt::new(),
            kernels,
        }
    }

    /// Runs the first half of decoding, from Huffman codes to ranks. The results are valid until
    /// the next call.
    pub fn rank(&mut self, segments: &[&Segment]) -> Vec<Result<RankedBlock, Fault>> {
        self.slots
            .resize_with(segments.len().max(self.slots.len()), || Slot {
                coding: Coding::new(),
                symbols: zeroed(),
                dirty: 0,
            });
        let (mut headers, mut lanes) = (Vec::new(), Vec::new());
        for (slot, segment) in self.slots.iter_mut().zip(segments) {
            let mut reader = BitReader::new(&segment.bytes);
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
                    &segment.bytes,
                    position,
                    &mut slot.symbols,
                ));
            }
            headers.push((header, position, &mut slot.dirty));
        }
        huffman::decode(&mut lanes, self.kernels);

        let (mut lanes, mut results) = (lanes.iter(), Vec::new());
        for (slot, (header, position, dirty)) in headers.into_iter().enumerate() {
            let lane = header.as_ref().ok().and_then(|_| lanes.next());
            let (bits, count) = lane.map_or((position, 0), |lane| (lane.position, lane.count));
            *dirty = count.min(SYMBOL_SLOTS).next_multiple_of(mtf::BATCH);
            // Past the end of the segment the decoder read only padding, so any fault that it found
            // there is meaningless.
            results.push(match lane.map_or(Ok(()), Lane::outcome).and(header) {
                _ if bits > segments[slot].bits => Err(Fault::OutOfBits),
                header => header.map(|header| RankedBlock {
                    header,
                    slot,
                    count,
                    bits,
                }),
            });
        }
        results
    }

    /// Runs the second half of decoding. Also checks the block's checksum, and that the block fills
    /// its whole segment.
    pub fn finish(
        &mut self,
        ranked: &RankedBlock,
        segment: &Segment,
        block: &mut Block,
    ) -> Result<(), Fault> {
        if ranked.bits < segment.bits {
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

    pub fn finish_unchecked(
        &mut self,
        ranked: &RankedBlock,
        block: &mut Block,
    ) -> Result<(), Fault> {
        let (header, slot) = (&ranked.header, &mut self.slots[ranked.slot]);
        if header.origin >= ranked.count {
            return Err(Fault::Invalid("a block's origin pointer is out of range"));
        }
        self.kernels
            .undo_mtf(&header.alphabet, &mut slot.symbols[..slot.dirty]);
        let symbols = &mut slot.symbols[..ranked.count];
        self.inverse_bwt.undo(symbols, header.origin, self.kernels);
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
