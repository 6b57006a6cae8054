//! The `trace` and `apply` steps of `mtf`, implemented with AVX-512. A batch fits in one vector,
//! and the list in four.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::mtf::{BATCH, Batch, LastSteps, List, Moves, TRACED, undo_with};

#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,popcnt")]
pub fn undo_mtf(alphabet: &[u8; 256], symbols: &mut [u8]) {
    undo_with(
        alphabet,
        symbols,
        |moves| trace(moves),
        |list, places, last_steps, next_list| apply(list, places, last_steps, next_list),
    );
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load(bytes: &[u8]) -> __m512i {
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { transmute::<Batch, _>(*bytes.first_chunk().expect("a whole vector")) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn bytes_of(vector: __m512i) -> Batch {
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { transmute(vector) }
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn trace(moves: &[Moves; TRACED]) -> [Batch; TRACED] {
    let mut places = [_mm512_setzero_si512(); TRACED];
    for (places, moves) in places.iter_mut().zip(moves) {
        *places = load(&moves[BATCH..]);
    }
    for distance in 1..BATCH {
        for (places, moves) in places.iter_mut().zip(moves) {
            let ranks = load(&moves[BATCH - distance..]);
            let forward = _mm512_sub_epi8(*places, _mm512_set1_epi8(1));
            let moved = _mm512_cmple_epu8_mask(*places, ranks);
            *places = _mm512_mask_min_epu8(*places, moved, forward, ranks);
        }
    }
    // SAFETY: both types are 512 bytes of plain integers.
    unsafe { transmute(places) }
}

#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn look_up(table: &[u8], places: __m512i) -> __m512i {
    let half = |start: usize| {
        _mm512_permutex2var_epi8(load(&table[start..]), places, load(&table[start + BATCH..]))
    };
    _mm512_mask_blend_epi8(_mm512_movepi8_mask(places), half(0), half(2 * BATCH))
}

#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vbmi2,popcnt")]
fn apply(list: &List, places: &Batch, last_steps: &LastSteps, next_list: &mut List) -> Batch {
    let mut next = 0;
    let mut gather = |bytes: __m512i, kept: u64| {
        let gathered = bytes_of(_mm512_maskz_compress_epi8(kept, bytes));
        next_list[next..][..BATCH].copy_from_slice(&gathered);
        next += kept.count_ones() as usize;
    };
    let backwards = load(&std::array::from_fn::<u8, BATCH, _>(|step| {
        (BATCH - 1 - step) as u8
    }));
    let latest_first = _mm512_permutexvar_epi8(backwards, load(places));
    let bytes = look_up(list, latest_first);
    gather(
        bytes,
        _mm512_cmpeq_epi8_mask(look_up(last_steps, latest_first), backwards),
    );
    for start in (0..256).step_by(BATCH) {
        // Only `UNUSED` has its top bit set.
        gather(
            load(&list[start..]),
            _mm512_movepi8_mask(load(&last_steps[start..])),
        );
    }
    bytes_of(_mm512_permutexvar_epi8(backwards, bytes))
}
