//! The `apply` step of `mtf`, implemented with NEON. The compiler vectorises the portable `trace`.
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::mem::transmute;

use super::mtf::{BATCH, Batch, LastSteps, List, PACK_EIGHT, UNUSED, trace, undo_with};

const LANES: usize = 16;

#[target_feature(enable = "neon")]
pub fn undo_mtf(alphabet: &[u8; 256], symbols: &mut [u8]) {
    undo_with(
        alphabet,
        symbols,
        trace,
        |list, places, last_steps, next_list| apply(list, places, last_steps, next_list),
    );
}

#[inline]
fn load(bytes: &[u8]) -> uint8x16_t {
    // SAFETY: both types are 16 bytes of plain integers.
    unsafe { transmute::<[u8; LANES], _>(*bytes.first_chunk().expect("a whole vector")) }
}

#[inline]
fn bytes_of(vector: uint8x16_t) -> [u8; LANES] {
    // SAFETY: both types are 16 bytes of plain integers.
    unsafe { transmute(vector) }
}

/// Looks up each place in a 256-byte table, 64 bytes at a time. A place outside those 64 keeps the
/// byte that it has.
#[inline]
#[target_feature(enable = "neon")]
fn look_up(table: &[u8], places: uint8x16_t) -> uint8x16_t {
    let mut found = vdupq_n_u8(0);
    for start in (0..256).step_by(4 * LANES) {
        let [a, b, c, d] = std::array::from_fn(|row| load(&table[start + row * LANES..]));
        found = vqtbx4q_u8(
            found,
            uint8x16x4_t(a, b, c, d),
            vsubq_u8(places, vdupq_n_u8(start as u8)),
        );
    }
    found
}

#[inline]
#[target_feature(enable = "neon")]
fn apply(list: &List, places: &Batch, last_steps: &LastSteps, next_list: &mut List) -> Batch {
    let (mut batch, mut next) = ([0; BATCH], 0);
    let bits = load(&std::array::from_fn::<u8, LANES, _>(|lane| 1 << (lane % 8)));
    let mut gather = |bytes: uint8x16_t, is_kept: uint8x16_t| {
        let holes = vbicq_u8(bits, is_kept);
        for (bytes, holes) in [
            (vget_low_u8(bytes), vget_low_u8(holes)),
            (vget_high_u8(bytes), vget_high_u8(holes)),
        ] {
            let holes = vaddv_u8(holes);
            let packed = vtbl1_u8(bytes, vcreate_u8(PACK_EIGHT[usize::from(holes)]));
            let packed = vget_lane_u64::<0>(vreinterpret_u64_u8(packed));
            next_list[next..][..8].copy_from_slice(&packed.to_le_bytes());
            next += holes.count_zeros() as usize;
        }
    };
    let backwards = load(&std::array::from_fn::<u8, LANES, _>(|lane| {
        (LANES - 1 - lane) as u8
    }));
    for start in (0..BATCH).step_by(LANES).rev() {
        let latest_first = vqtbl1q_u8(load(&places[start..]), backwards);
        let (bytes, steps) = (
            look_up(list, latest_first),
            vaddq_u8(backwards, vdupq_n_u8(start as u8)),
        );
        gather(bytes, vceqq_u8(look_up(last_steps, latest_first), steps));
        batch[start..][..LANES].copy_from_slice(&bytes_of(vqtbl1q_u8(bytes, backwards)));
    }
    for start in (0..256).step_by(LANES) {
        gather(
            load(&list[start..]),
            vceqq_u8(load(&last_steps[start..]), vdupq_n_u8(UNUSED)),
        );
    }
    batch
}
