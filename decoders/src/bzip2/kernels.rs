//! AVX2 forms of the three inner steps in `mtf`, chosen at run time and tested against those.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::mtf::{BATCH, Holes, Located, SLOTS, Slots, Thresholds, USED_SLOTS, undo_with};

const LANES: usize = 16;

/// For each set of holes among eight slots, the shuffle that gathers the others, and their number.
static GATHER: ([u64; 256], [usize; 256]) = {
    let (mut shuffles, mut counts) = ([0; 256], [0; 256]);
    let mut holes = 0;
    while holes < 256 {
        let mut slot = 0;
        while slot < 8 {
            if holes >> slot & 1 == 0 {
                shuffles[holes] |= slot << (8 * counts[holes]);
                counts[holes] += 1;
            }
            slot += 1;
        }
        holes += 1;
    }
    (shuffles, counts)
};

#[repr(align(32))]
struct HoleBits([[u8; 32]; SLOTS]);

/// For each slot, its bit in `Located::holes`.
static HOLE_BITS: HoleBits = {
    let mut table = [[0; 32]; SLOTS];
    let mut place = 0;
    while place < USED_SLOTS - BATCH {
        table[BATCH + place][place / 8] = 1 << (place % 8);
        place += 1;
    }
    HoleBits(table)
};

/// Asks for a value to be brought into the cache.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    // SAFETY: every x86-64 has SSE, and a prefetch changes nothing.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast()) }
}

/// Runs a loop that the compiler turns into vectors by itself, with AVX2's if there are any.
pub fn widely(work: impl FnOnce()) {
    #[target_feature(enable = "avx2")]
    fn with_avx2(work: impl FnOnce()) {
        work()
    }
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature that the function is compiled for.
        unsafe { with_avx2(work) }
    } else {
        work()
    }
}

/// Returns false, having done nothing, on a processor without AVX2.
pub fn undo_mtf(alphabet: &[u8; 256], symbols: &mut [u8]) -> bool {
    let supported = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1");
    if supported {
        // SAFETY: the processor has the features that the function is compiled for.
        unsafe { undo_mtf_avx2(alphabet, symbols) }
    }
    supported
}

#[target_feature(enable = "avx2,bmi1")]
fn undo_mtf_avx2(alphabet: &[u8; 256], symbols: &mut [u8]) {
    undo_with(
        alphabet,
        symbols,
        |thresholds| locate(thresholds),
        |list, slots| fetch(list, slots),
        |list, holes, next| close_holes(list, holes, next),
    );
}

#[inline]
#[target_feature(enable = "avx2")]
fn load<T>(items: &[T]) -> __m256i {
    assert!(size_of_val(items) >= 32);
    // SAFETY: the slice holds 32 bytes, of integers at every call, and the load takes any
    // alignment.
    unsafe { _mm256_loadu_si256(items.as_ptr().cast()) }
}

/// Two vectors of 16-bit numbers as one of bytes, in the same order.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow(low: __m256i, high: __m256i) -> __m256i {
    _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi16(low, high))
}

#[inline]
#[target_feature(enable = "avx2")]
fn locate(thresholds: &Thresholds) -> Located {
    let mut slots = [_mm256_set1_epi16(1); BATCH / LANES];
    for (group, slot) in slots.iter_mut().enumerate() {
        *slot = _mm256_add_epi16(*slot, load(&thresholds[BATCH + group * LANES..]));
    }
    // A group of steps has nothing to look back on beyond its own end.
    look_back::<0>(&mut slots, thresholds);
    look_back::<1>(&mut slots, thresholds);
    look_back::<2>(&mut slots, thresholds);
    look_back::<3>(&mut slots, thresholds);
    let mut repeats = 0;
    for half in 0..2 {
        let from_top = _mm256_adds_epu8(
            narrow(slots[2 * half], slots[2 * half + 1]),
            _mm256_set1_epi8(BATCH as i8),
        );
        repeats |= u64::from(!_mm256_movemask_epi8(from_top) as u32) << (32 * half);
    }
    // SAFETY: both types are 128 bytes of plain integers.
    let slots: [i16; BATCH] = unsafe { transmute(slots) };
    let mut holes = _mm256_setzero_si256();
    for &slot in std::hint::black_box(&slots) {
        holes = _mm256_or_si256(holes, load(&HOLE_BITS.0[slot as usize % SLOTS]));
    }
    Located {
        slots,
        repeats,
        // SAFETY: both types are 32 bytes of plain integers.
        holes: unsafe { transmute::<__m256i, [u8; 32]>(holes) },
    }
}

/// Goes back sixteen more steps, for the groups from `FIRST` on.
#[inline]
#[target_feature(enable = "avx2")]
fn look_back<const FIRST: usize>(slots: &mut [__m256i; BATCH / LANES], thresholds: &Thresholds) {
    for distance in FIRST * LANES + 1..(FIRST + 1) * LANES + 1 {
        for (group, slot) in slots.iter_mut().enumerate().skip(FIRST) {
            let earlier = load(&thresholds[BATCH + group * LANES - distance..]);
            *slot = _mm256_sub_epi16(*slot, _mm256_cmpgt_epi16(*slot, earlier));
        }
    }
}

/// A shuffle picks from sixteen bytes by a place's low bits. Its high bits then choose among the
/// shuffles.
#[inline]
#[target_feature(enable = "avx2")]
fn fetch(list: &Slots, slots: &[i16; BATCH]) -> [u8; BATCH] {
    let mut bytes = [_mm256_setzero_si256(); 2];
    for (half, bytes) in bytes.iter_mut().enumerate() {
        let place = |group: usize| {
            _mm256_sub_epi16(
                load(&slots[group * LANES..]),
                _mm256_set1_epi16(BATCH as i16),
            )
        };
        let places = narrow(place(2 * half), place(2 * half + 1));
        let low_bits = _mm256_and_si256(places, _mm256_set1_epi8(15));
        let row = |row: usize| {
            _mm256_shuffle_epi8(
                _mm256_broadcastsi128_si256(_mm256_castsi256_si128(load(
                    &list[BATCH + 16 * row..],
                ))),
                low_bits,
            )
        };
        let two = |first: usize| {
            _mm256_blendv_epi8(row(first), row(first + 1), _mm256_slli_epi16::<3>(places))
        };
        let four = |first: usize| {
            _mm256_blendv_epi8(two(first), two(first + 2), _mm256_slli_epi16::<2>(places))
        };
        let eight = |first: usize| {
            _mm256_blendv_epi8(four(first), four(first + 4), _mm256_slli_epi16::<1>(places))
        };
        *bytes = _mm256_blendv_epi8(eight(0), eight(8), places);
    }
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { transmute(bytes) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn close_holes(list: &Slots, holes: &Holes, next_list: &mut Slots) {
    let mut next = BATCH;
    for (bytes, &holes) in list
        .as_chunks::<8>()
        .0
        .iter()
        .zip(std::hint::black_box(holes))
    {
        let shuffle = _mm_cvtsi64_si128(GATHER.0[usize::from(holes)] as i64);
        let kept = _mm_shuffle_epi8(_mm_cvtsi64_si128(i64::from_le_bytes(*bytes)), shuffle);
        next_list[next % SLOTS..][..8].copy_from_slice(&_mm_cvtsi128_si64(kept).to_le_bytes());
        next += GATHER.1[usize::from(holes)];
    }
}
