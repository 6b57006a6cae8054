//! Undoes move-to-front, a batch at a time.
//!
//! Moving a list for every symbol is what makes bzip2 slow on data that is already compressed.
//! Here the list stands still for a batch. Each byte that is used leaves a hole, and is copied to
//! a free slot in front of the list. Which slot a rank refers to depends only on the ranks before
//! it, so that is worked out for the whole batch in vectors. The holes are closed once, at the end.

pub const BATCH: usize = 64;
/// The free slots, then the list of 256.
pub const USED_SLOTS: usize = BATCH + 256;
/// A power of two, so that a mask replaces the bounds check.
pub const SLOTS: usize = 512;
/// Each stage is done for this many batches before the next, so that none waits for fresh stores.
const GROUP: usize = 16;

/// With room for a word to be stored at any slot.
pub type Slots = [u8; SLOTS + 8];
/// A bit for each slot.
pub type Holes = [u8; USED_SLOTS / 8];
/// For each rank, the last slot before the one it would name if nothing had left a hole;
/// preceded by a batch of values that no slot exceeds.
pub type Thresholds = [i16; 2 * BATCH];

#[derive(Clone, Copy)]
pub struct Located {
    pub slots: [i16; BATCH],
    /// A bit for each step whose slot is one that an earlier step filled.
    pub repeats: u64,
    /// A bit for each slot of the list proper that is used.
    pub holes: [u8; 32],
}

/// Replaces each rank by its byte. The length must be a multiple of `BATCH`.
pub fn undo_portably(alphabet: &[u8; 256], symbols: &mut [u8]) {
    undo_with(alphabet, symbols, locate, fetch, close_holes);
}

#[inline(always)]
pub fn undo_with(
    alphabet: &[u8; 256],
    symbols: &mut [u8],
    locate: impl Fn(&Thresholds) -> Located,
    fetch: impl Fn(&Slots, &[i16; BATCH]) -> [u8; BATCH],
    close_holes: impl Fn(&Slots, &Holes, &mut Slots),
) {
    let (mut list, mut next_list): (&mut Slots, &mut Slots) = (&mut [0; _], &mut [0; _]);
    list[BATCH..USED_SLOTS].copy_from_slice(alphabet);
    let free_slots: [i16; BATCH] = std::array::from_fn(|step| (BATCH - 1 - step) as i16);
    let mut thresholds = [[i16::MAX; 2 * BATCH]; GROUP];
    let mut located = [Located {
        slots: [0; _],
        repeats: 0,
        holes: [0; _],
    }; GROUP];
    for group in symbols.as_chunks_mut::<BATCH>().0.chunks_mut(GROUP) {
        if group.as_flattened().iter().fold(0, |any, rank| any | rank) == 0 {
            group.fill([list[BATCH]; BATCH]);
            continue;
        }
        for (batch, thresholds) in group.iter().zip(&mut thresholds) {
            for step in 0..BATCH {
                thresholds[BATCH + step] = i16::from(batch[step]) + free_slots[step];
            }
        }
        for (located, thresholds) in located.iter_mut().zip(&thresholds[..group.len()]) {
            *located = locate(thresholds);
        }
        for (batch, located) in group.iter_mut().zip(&located) {
            *batch = fetch(list, &located.slots);
            let (mut repeats, mut refilled) = (located.repeats, 0u64);
            while repeats != 0 {
                let step = repeats.trailing_zeros() as usize;
                let slot = located.slots[step] as usize % BATCH;
                batch[step] = batch[BATCH - 1 - slot];
                refilled |= 1 << slot;
                repeats &= repeats - 1;
            }
            for (slots, bytes) in list
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(batch.as_chunks().0.iter().rev())
            {
                *slots = u64::from_be_bytes(*bytes).to_le_bytes();
            }
            let mut holes: Holes = [0; _];
            holes[..8].copy_from_slice(&refilled.to_le_bytes());
            holes[8..].copy_from_slice(&located.holes);
            close_holes(list, &holes, next_list);
            (list, next_list) = (next_list, list);
        }
    }
}

/// Finds each rank's slot by going back through the earlier steps, stepping over each hole.
fn locate(thresholds: &Thresholds) -> Located {
    let mut slots: [i16; BATCH] = std::array::from_fn(|step| thresholds[BATCH + step] + 1);
    for distance in 1..BATCH {
        for (slot, &threshold) in slots
            .iter_mut()
            .zip(&thresholds[BATCH - distance..][..BATCH])
        {
            *slot += i16::from(*slot > threshold);
        }
    }
    let mut located = Located {
        slots,
        repeats: 0,
        holes: [0; _],
    };
    for (step, slot) in slots.into_iter().enumerate() {
        let (is_repeat, place) = (slot < BATCH as i16, (slot - BATCH as i16) as u8);
        located.repeats |= u64::from(is_repeat) << step;
        located.holes[usize::from(place / 8)] |= u8::from(!is_repeat) << (place % 8);
    }
    located
}

/// The byte in each slot of the list proper. For a free slot, any byte will do.
fn fetch(list: &Slots, slots: &[i16; BATCH]) -> [u8; BATCH] {
    slots.map(|slot| list[slot as usize % SLOTS])
}

fn close_holes(list: &Slots, holes: &Holes, next_list: &mut Slots) {
    let mut next = BATCH;
    for (bytes, holes) in list.as_chunks::<8>().0.iter().zip(holes) {
        for (bit, &byte) in bytes.iter().enumerate() {
            next_list[next % SLOTS] = byte;
            next += usize::from(!holes >> bit & 1);
        }
    }
}
