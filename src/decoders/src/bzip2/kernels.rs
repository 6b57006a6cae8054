//! The choice among the forms of the decoder's inner loops, by what the processor has.
#![allow(unsafe_code)]

use super::mtf;

/// A form that this processor can run.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Level);

#[derive(Clone, Copy, Debug)]
enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// With the byte instructions of Ice Lake and Zen 4.
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

#[cfg(target_arch = "x86_64")]
macro_rules! has {
    ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
}

impl Kernels {
    pub const PORTABLE: Self = Self(Level::Portable);

    /// From the slowest to the fastest. Each needs all that the one before it does.
    pub fn all() -> impl Iterator<Item = Self> {
        let levels = [
            (Level::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (
                Level::Avx2,
                has!("avx2", "bmi1", "bmi2", "lzcnt", "movbe", "popcnt"),
            ),
            #[cfg(target_arch = "x86_64")]
            (
                Level::Avx512,
                has!("avx512bw", "avx512vl", "avx512vbmi", "avx512vbmi2", "gfni"),
            ),
        ];
        levels
            .into_iter()
            .map_while(|(level, is_there)| is_there.then_some(Self(level)))
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn name(self) -> String {
        format!("{:?}", self.0).to_lowercase()
    }

    pub fn fastest() -> Self {
        Self::all().last().unwrap_or(Self::PORTABLE)
    }

    /// Runs plain code that the compiler makes more of with these instructions. It must be inlined.
    #[inline(always)]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[inline(never)]
        fn portably<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,movbe,popcnt")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,movbe,popcnt")]
        #[target_feature(enable = "avx512bw,avx512vl,avx512vbmi,avx512vbmi2,gfni")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        match self.0 {
            Level::Portable => portably(work),
            // SAFETY: `all` has found the features that the function is compiled for.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { with_avx2(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { with_avx512(work) },
        }
    }

    /// As `mtf::undo_portably`.
    pub fn undo_mtf(self, alphabet: &[u8; 256], symbols: &mut [u8]) {
        match self.0 {
            Level::Portable => mtf::undo_portably(alphabet, symbols),
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { super::avx2::undo_mtf(alphabet, symbols) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { super::avx512::undo_mtf(alphabet, symbols) },
        }
    }
}

/// Asks for a value to be brought into the cache.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch<T>(value: &T) {
    // SAFETY: every x86-64 has SSE, and a prefetch changes nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
}
