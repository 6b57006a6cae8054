//! Selects the implementation of the decoder's inner loops, based on the processor's features.
#![allow(unsafe_code)]

use super::mtf;

/// An implementation of the inner loops that this processor can run.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Level);

#[derive(Clone, Copy, Debug)]
enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// AVX-512 with the byte instructions of Ice Lake and Zen 4.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

#[cfg(target_arch = "x86_64")]
macro_rules! has {
    ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
}

impl Kernels {
    pub const PORTABLE: Self = Self(Level::Portable);

    /// Lists the supported implementations from slowest to fastest. Each requires all the features
    /// of the previous one.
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
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, std::arch::is_aarch64_feature_detected!("neon")),
        ];
        levels
            .into_iter()
            .map_while(|(level, is_supported)| is_supported.then_some(Self(level)))
    }

    pub fn name(self) -> String {
        format!("{:?}", self.0).to_lowercase()
    }

    /// For benchmarks, `GLOWPLUG_DECODER` can name a slower implementation. It never selects one that
    /// the processor lacks.
    pub fn fastest() -> Self {
        let wanted = std::env::var("GLOWPLUG_DECODER").unwrap_or_default();
        let named = Self::all().find(|kernels| kernels.name() == wanted);
        named.or(Self::all().last()).unwrap_or(Self::PORTABLE)
    }

    /// Runs portable code with this level's instructions enabled, so that the compiler can use
    /// them. `work` must be inlined for that to happen.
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
            #[cfg(target_arch = "aarch64")]
            Level::Neon => portably(work),
            // SAFETY: `all` creates this level only if the processor has AVX2 and the other
            // features.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { with_avx2(work) },
            // SAFETY: `all` creates this level only if the processor has the AVX-512 features.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { with_avx512(work) },
        }
    }

    /// Runs this level's version of `mtf::undo_portably`.
    pub fn undo_mtf(self, alphabet: &[u8; 256], symbols: &mut [u8]) {
        match self.0 {
            Level::Portable => mtf::undo_portably(alphabet, symbols),
            // SAFETY: `all` creates this level only if the processor has AVX2 and POPCNT.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { super::avx2::undo_mtf(alphabet, symbols) },
            // SAFETY: `all` creates this level only if the processor has the AVX-512 features.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { super::avx512::undo_mtf(alphabet, symbols) },
            // SAFETY: `all` creates this level only if the processor has NEON.
            #[cfg(target_arch = "aarch64")]
            Level::Neon => unsafe { super::neon::undo_mtf(alphabet, symbols) },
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
