//! Inverts the move-to-front transform, one batch at a time.
//!
//! Reordering the list for every symbol is what makes bzip2 slow on data that is already
//! compressed. Here the list stays fixed for a whole batch. Each rank is traced back through the
//! earlier moves of the batch to its place in that fixed list. Tracing depends only on the ranks,
//! so it is vectorised across the batch. The list is then reordered once.

pub const BATCH: usize = 64;
/// The number of batches that are traced in parallel, because within a batch each move depends on
/// the previous one.
pub const TRACED: usize = 8;
/// This many batches are traced before any is applied, so that no stage waits for recent stores to
/// complete.
const GROUP: usize = 2 * TRACED;
/// The last steps are found this many batches before they are needed. That is limited by stores and
/// `apply` by arithmetic, so the processor overlaps the two.
const AHEAD: usize = 2;
/// The value in `LastSteps` for a place that the batch does not use.
pub const UNUSED: u8 = u8::MAX;

pub type Batch = [u8; BATCH];
/// A batch of zeros, which move nothing, and then a batch of ranks.
pub type Moves = [u8; 2 * BATCH];
/// For each place in the list, the last step of the batch that uses it.
pub type LastSteps = [u8; 256];
/// The 256 byte values, with room for a vector to be stored at any place.
pub type List = [u8; 512];

/// The shuffle that packs eight bytes together, for each bit mask of the holes (bytes to drop).
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub static PACK_EIGHT: [u64; 256] = {
    let mut shuffles = [0; 256];
    let mut holes = 0;
    while holes < 256 {
        let (mut byte, mut kept) = (0, 0);
        while byte < 8 {
            if holes >> byte & 1 == 0 {
                shuffles[holes] |= byte << (8 * kept);
                kept += 1;
            }
            byte += 1;
        }
        holes += 1;
    }
    shuffles
};

#[repr(align(64))]
struct Aligned<T>(T);

/// Replaces each rank by its byte. The length must be a multiple of `BATCH`.
pub fn undo_portably(alphabet: &[u8; 256], symbols: &mut [u8]) {
    undo_with(alphabet, symbols, trace, apply);
}

#[inline(always)]
pub fn undo_with(
    alphabet: &[u8; 256],
    symbols: &mut [u8],
    trace: impl Fn(&[Moves; TRACED]) -> [Batch; TRACED],
    apply: impl Fn(&List, &Batch, &LastSteps, &mut List) -> Batch,
) {
    let mut list: &mut List = &mut Aligned([0; _]).0;
    let mut next_list: &mut List = &mut Aligned([0; _]).0;
    let moves: &mut [Moves; GROUP] = &mut Aligned([[0; _]; _]).0;
    let places: &mut [Batch; GROUP] = &mut Aligned([[0; _]; _]).0;
    let last_steps: &mut [LastSteps; GROUP] = &mut Aligned([[0; _]; _]).0;
    list[..256].copy_from_slice(alphabet);
    for group in symbols.as_chunks_mut::<BATCH>().0.chunks_mut(GROUP) {
        if group.as_flattened().iter().fold(0, |any, rank| any | rank) == 0 {
            group.fill([list[0]; BATCH]);
            continue;
        }
        for (batch, moves) in group.iter().zip(&mut *moves) {
            moves[BATCH..].copy_from_slice(batch);
        }
        for (places, moves) in places.as_chunks_mut().0.iter_mut().zip(moves.as_chunks().0) {
            *places = trace(moves);
        }
        // `black_box` forces the places through memory. Loading bytes is faster than extracting
        // them from vectors.
        let places = std::hint::black_box(&*places);
        (0..AHEAD).for_each(|index| find_last_steps(&places[index], &mut last_steps[index]));
        for (index, batch) in group.iter_mut().enumerate() {
            if index + AHEAD < GROUP {
                find_last_steps(&places[index + AHEAD], &mut last_steps[index + AHEAD]);
            }
            *batch = apply(list, &places[index], &last_steps[index], next_list);
            (list, next_list) = (next_list, list);
        }
    }
}

#[inline(always)]
fn find_last_steps(places: &Batch, last_steps: &mut LastSteps) {
    *last_steps = [UNUSED; _];
    for (step, &place) in places.iter().enumerate() {
        last_steps[usize::from(place)] = step as u8;
    }
}

/// Returns each rank's place in the list as it was before the batch. To undo one move, the front
/// entry goes back to the move's rank, and every other entry up to that rank goes one place
/// forward.
pub fn trace(moves: &[Moves; TRACED]) -> [Batch; TRACED] {
    const PART: usize = 16;
    let mut places = [[0; BATCH]; TRACED];
    // Each part of the batch only needs to trace back through the moves before its own end.
    for start in (BATCH..2 * BATCH).step_by(PART) {
        let part = |moves: &Moves, start: usize| -> [u8; PART] {
            std::array::from_fn(|step| moves[start..][..PART][step])
        };
        let mut parts = moves.each_ref().map(|moves| part(moves, start));
        for earlier in (BATCH + 1 - PART..start).rev() {
            for (part_places, moves) in parts.iter_mut().zip(moves) {
                for (place, rank) in part_places.iter_mut().zip(part(moves, earlier)) {
                    *place = place.wrapping_sub(1).min(rank) + place.saturating_sub(rank);
                }
            }
        }
        for (places, part_places) in places.iter_mut().zip(parts) {
            places[start - BATCH..][..PART].copy_from_slice(&part_places);
        }
    }
    places
}

/// Returns the bytes at `places`. Fills `next_list` with those bytes, most recently used first,
/// followed by the unused bytes.
fn apply(list: &List, places: &Batch, last_steps: &LastSteps, next_list: &mut List) -> Batch {
    let bytes = places.map(|place| list[usize::from(place)]);
    let mut next = 0;
    for step in (0..BATCH).rev() {
        next_list[next % 512] = bytes[step];
        next += usize::from(last_steps[usize::from(places[step])] == step as u8);
    }
    for (&byte, &last_step) in list.iter().zip(last_steps) {
        next_list[next % 512] = byte;
        next += usize::from(last_step == UNUSED);
    }
    bytes
}
