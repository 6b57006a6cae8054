//! The `trace` and `apply` steps of `mtf`, implemented with AVX2.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::mtf::{BATCH, Batch, LastSteps, List, Moves, PACK_EIGHT, TRACED, undo_with};

const HALF: usize = BATCH / 2;

/// The shuffle that joins two packed groups of eight bytes, for each number of holes in the first.
static CLOSE_GAP: [[u8; 16]; 9] = {
    let mut shuffles = [[0; 16]; 9];
    let mut index = 0;
    while index < 9 * 16 {
        let (holes, byte) = (index / 16, index % 16);
        shuffles[holes][byte] = (if byte < 8 - holes { byte } else { byte + holes }) as u8;
        index += 1;
    }
    shuffles
};

#[target_feature(enable = "avx2,popcnt")]
pub fn undo_mtf(alphabet: &[u8; 256], symbols: &mut [u8]) {
    undo_with(
        alphabet,
        symbols,
        |moves| trace(moves),
        |list, places, last_steps, next_list| apply(list, places, last_steps, next_list),
    );
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(bytes: &[u8]) -> __m256i {
    // SAFETY: both types are 32 bytes of plain integers.
    unsafe { transmute::<[u8; HALF], _>(*bytes.first_chunk().expect("a whole vector")) }
}

#[inline]
fn load_lane(bytes: [u8; 16]) -> __m128i {
    // SAFETY: both types are 16 bytes of plain integers.
    unsafe { transmute(bytes) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn join(halves: [__m256i; 2]) -> Batch {
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { transmute(halves) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn trace(moves: &[Moves; TRACED]) -> [Batch; TRACED] {
    let mut places = [[_mm256_setzero_si256(); 2]; TRACED];
    // The first half of a batch has only half as many earlier moves to trace back through.
    for half in 0..2 {
        let start = BATCH + half * HALF;
        let mut half_places = [_mm256_setzero_si256(); TRACED];
        for (vector, moves) in half_places.iter_mut().zip(moves) {
            *vector = load(&moves[start..]);
        }
        for distance in 1..(half + 1) * HALF {
            for (vector, moves) in half_places.iter_mut().zip(moves) {
                let ranks = load(&moves[start - distance..]);
                let forward = _mm256_min_epu8(_mm256_sub_epi8(*vector, _mm256_set1_epi8(1)), ranks);
                *vector = _mm256_add_epi8(forward, _mm256_subs_epu8(*vector, ranks));
            }
        }
        for (places, vector) in places.iter_mut().zip(half_places) {
            places[half] = vector;
        }
    }
    // SAFETY: both types are 512 bytes of plain integers.
    unsafe { transmute(places) }
}

/// Looks up each place in a 256-byte table. A shuffle can index only sixteen bytes, so the low four
/// bits of a place select within each row, and the high four bits select the row.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up(table: &[u8; 256], places: __m256i) -> __m256i {
    let low_bits = _mm256_and_si256(places, _mm256_set1_epi8(15));
    let row = |row: usize| {
        let row = load_lane(table.as_chunks().0[row]);
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(row), low_bits)
    };
    let from_two_rows = |first: usize| {
        _mm256_blendv_epi8(row(first), row(first + 1), _mm256_slli_epi16::<3>(places))
    };
    let from_four_rows = |first: usize| {
        _mm256_blendv_epi8(
            from_two_rows(first),
            from_two_rows(first + 2),
            _mm256_slli_epi16::<2>(places),
        )
    };
    let from_eight_rows = |first: usize| {
        _mm256_blendv_epi8(
            from_four_rows(first),
            from_four_rows(first + 4),
            _mm256_slli_epi16::<1>(places),
        )
    };
    _mm256_blendv_epi8(from_eight_rows(0), from_eight_rows(8), places)
}

/// Drops the holes from each sixteen bytes, and moves the other bytes to the start of those sixteen.
#[inline]
#[target_feature(enable = "avx2,popcnt")]
fn pack(bytes: __m256i, holes: u32) -> __m256i {
    const EIGHTS: i64 = 0x0808_0808_0808_0808;
    let [a, b, c, d] = (holes.to_le_bytes()).map(|holes| PACK_EIGHT[usize::from(holes)] as i64);
    let in_eights = _mm256_or_si256(
        _mm256_setr_epi64x(a, b, c, d),
        _mm256_setr_epi64x(0, EIGHTS, 0, EIGHTS),
    );
    let close_gap = |holes: u32| load_lane(CLOSE_GAP[(holes as u8).count_ones() as usize]);
    let in_sixteens = _mm256_setr_m128i(close_gap(holes), close_gap(holes >> 16));
    _mm256_shuffle_epi8(_mm256_shuffle_epi8(bytes, in_eights), in_sixteens)
}

#[inline]
#[target_feature(enable = "avx2")]
fn reverse(bytes: __m256i) -> __m256i {
    let backwards = load(&std::array::from_fn::<u8, HALF, _>(|index| {
        15 - index as u8 % 16
    }));
    _mm256_permute4x64_epi64::<0b0100_1110>(_mm256_shuffle_epi8(bytes, backwards))
}

#[inline]
#[target_feature(enable = "avx2,popcnt")]
fn apply(list: &List, places: &Batch, last_steps: &LastSteps, next_list: &mut List) -> Batch {
    let steps: Batch = std::array::from_fn(|step| step as u8);
    let list: &[u8; 256] = list.first_chunk().expect("a list is longer");
    let mut bytes = [_mm256_setzero_si256(); 2];
    // The batch backwards and then the list, each part with the mask of its holes.
    let mut parts = [(_mm256_setzero_si256(), 0); (BATCH + 256) / HALF];
    for (half, bytes) in bytes.iter_mut().enumerate() {
        let places = load(&places[half * HALF..]);
        *bytes = look_up(list, places);
        let is_latest = _mm256_cmpeq_epi8(look_up(last_steps, places), load(&steps[half * HALF..]));
        let holes = !_mm256_movemask_epi8(reverse(is_latest)) as u32;
        parts[1 - half] = (pack(reverse(*bytes), holes), holes);
    }
    for (index, part) in parts[2..].iter_mut().enumerate() {
        // Only `UNUSED` has its top bit set.
        let holes = !_mm256_movemask_epi8(load(&last_steps[index * HALF..])) as u32;
        *part = (pack(load(&list[index * HALF..]), holes), holes);
    }
    let mut next = 0;
    for (packed, holes) in parts {
        let kept_in_first_lane = (!holes as u16).count_ones() as usize;
        // SAFETY: `next` counts the bytes kept so far. That is at most 64 + 256, whatever
        // `last_steps` contains, and a `List` has room for 32 more bytes after that.
        unsafe {
            let start = next_list.as_mut_ptr().add(next);
            _mm_storeu_si128(start.cast(), _mm256_castsi256_si128(packed));
            _mm_storeu_si128(
                start.add(kept_in_first_lane).cast(),
                _mm256_extracti128_si256::<1>(packed),
            );
        }
        next += (!holes).count_ones() as usize;
    }
    join(bytes)
}
