//! Undoes move-to-front, a batch at a time.
//!
//! Moving a list for every symbol is what makes bzip2 slow on data that is already compressed.
//! Here the list stands still for a batch. Each rank is traced back through the moves before it, to
//! its place in that list. This depends on the ranks alone, so it is done for the whole batch in
//! vectors. The list is then put in its new order once.

pub const BATCH: usize = 64;
/// Batches that are traced side by side, since each move waits for the last.
pub const TRACED: usize = 8;
/// Each stage is done for this many batches before the next, so that none waits for fresh stores.
const GROUP: usize = 2 * TRACED;
/// In `LastSteps`, for a place that the batch does not use.
pub const UNUSED: u8 = u8::MAX;

pub type Batch = [u8; BATCH];
/// A batch of zeros, which move nothing, and then a batch of ranks.
pub type Moves = [u8; 2 * BATCH];
/// For each place in the list, the last step of the batch that uses it.
pub type LastSteps = [u8; 256];
/// The 256 byte values, with room for a vector to be stored at any place.
pub type List = [u8; 512];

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
        // Bytes are loaded faster than they are taken out of vectors.
        for (places, last_steps) in std::hint::black_box(&*places).iter().zip(&mut *last_steps) {
            *last_steps = [UNUSED; _];
            for (step, &place) in places.iter().enumerate() {
                last_steps[usize::from(place)] = step as u8;
            }
        }
        for ((batch, places), last_steps) in group.iter_mut().zip(&*places).zip(&*last_steps) {
            *batch = apply(list, places, last_steps, next_list);
            (list, next_list) = (next_list, list);
        }
    }
}

/// Each rank's place before the batch. Before a move, the front was at the move's rank, and all up
/// to that rank was one place further forward.
fn trace(moves: &[Moves; TRACED]) -> [Batch; TRACED] {
    const PART: usize = 16;
    let mut places = [[0; BATCH]; TRACED];
    // A part of the batch has nothing to go back over beyond its own end.
    for start in (BATCH..2 * BATCH).step_by(PART) {
        let part = |moves: &Moves, start: usize| -> [u8; PART] {
            std::array::from_fn(|step| moves[start..][..PART][step])
        };
        let mut own = moves.each_ref().map(|moves| part(moves, start));
        for earlier in (BATCH + 1 - PART..start).rev() {
            for (own, moves) in own.iter_mut().zip(moves) {
                for (place, rank) in own.iter_mut().zip(part(moves, earlier)) {
                    *place = place.wrapping_sub(1).min(rank) + place.saturating_sub(rank);
                }
            }
        }
        for (places, own) in places.iter_mut().zip(own) {
            places[start - BATCH..][..PART].copy_from_slice(&own);
        }
    }
    places
}

/// Returns the bytes at `places`. The next list has those, the latest first, and then the others.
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
