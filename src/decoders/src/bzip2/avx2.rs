//! The `trace` and `apply` steps of `mtf`, implemented with AVX2.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::mtf::{BATCH, Batch, LastSteps, List, Moves, TRACED, undo_with};

const HALF: usize = BATCH / 2;

/// Two tables, indexed by a bit mask of the holes (bytes to drop) among eight bytes. The first
/// holds the shuffle that packs the remaining bytes together, and the second holds their count.
static GATHER: ([u64; 256], [usize; 256]) = {
    let (mut shuffles, mut counts) = ([0; 256], [0; 256]);
    let mut holes = 0;
    while holes < 256 {
        let mut byte = 0;
        while byte < 8 {
            if holes >> byte & 1 == 0 {
                shuffles[holes] |= byte << (8 * counts[holes]);
                counts[holes] += 1;
            }
            byte += 1;
        }
        holes += 1;
    }
    (shuffles, counts)
};

#[target_feature(enable = "avx2")]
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
        // SAFETY: both types are 16 bytes of plain integers.
        let row = unsafe { transmute::<[u8; 16], __m128i>(table.as_chunks().0[row]) };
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

#[inline]
#[target_feature(enable = "avx2")]
fn apply(list: &List, places: &Batch, last_steps: &LastSteps, next_list: &mut List) -> Batch {
    let steps: Batch = std::array::from_fn(|step| step as u8);
    let list: &[u8; 256] = list.first_chunk().expect("a list is longer");
    let (mut bytes, mut latest) = ([_mm256_setzero_si256(); 2], 0u64);
    for (half, bytes) in bytes.iter_mut().enumerate() {
        let places = load(&places[half * HALF..]);
        *bytes = look_up(list, places);
        let is_latest = _mm256_cmpeq_epi8(look_up(last_steps, places), load(&steps[half * HALF..]));
        latest |= u64::from(_mm256_movemask_epi8(is_latest) as u32) << (half * HALF);
    }
    let bytes = join(bytes);

    let mut holes = [[0; 4]; 8];
    for (holes, last_steps) in holes.iter_mut().zip(last_steps.as_chunks::<HALF>().0) {
        // Only `UNUSED` has its top bit set.
        *holes = (!_mm256_movemask_epi8(load(last_steps))).to_le_bytes();
    }
    let mut next = 0;
    let mut gather = |bytes: i64, holes: u8| {
        let shuffle = _mm_cvtsi64_si128(GATHER.0[usize::from(holes)] as i64);
        let kept = _mm_cvtsi128_si64(_mm_shuffle_epi8(_mm_cvtsi64_si128(bytes), shuffle));
        // SAFETY: `next` counts the bytes kept so far. That is at most 64 + 256, whatever
        // `last_steps` contains, and a `List` has room for eight more bytes after that.
        unsafe {
            next_list
                .as_mut_ptr()
                .add(next)
                .cast::<i64>()
                .write_unaligned(kept)
        };
        next += GATHER.1[usize::from(holes)];
    };
    let earlier = (!latest).reverse_bits().to_le_bytes();
    for (bytes, holes) in bytes.as_chunks().0.iter().rev().zip(earlier) {
        gather(i64::from_be_bytes(*bytes), holes);
    }
    let holes = std::hint::black_box(&holes).as_flattened();
    for (bytes, &holes) in list.as_chunks().0.iter().zip(holes) {
        gather(i64::from_le_bytes(*bytes), holes);
    }
    bytes
}
