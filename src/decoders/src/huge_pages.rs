//! Memory that is read at random or filled at speed, where small pages would cost a miss or a fault
//! at every step.

const PAGE_BYTES: usize = 2 << 20;

/// Zeros, on huge pages where the kernel has them to give and a whole one fits.
pub fn zeroed<T: Copy + Default>(len: usize) -> Vec<T> {
    let mut items = vec![T::default(); len];
    let start = items.as_ptr().align_offset(PAGE_BYTES).min(len);
    let aligned = &mut items[start..];
    let bytes = size_of_val(aligned) / PAGE_BYTES * PAGE_BYTES;
    // SAFETY: the range is the vector's own, and the advice changes no contents.
    unsafe { libc::madvise(aligned.as_mut_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
    items
}

/// `N` zeros that start on a huge page.
pub(crate) struct HugePages<T, const N: usize>(Vec<T>);

impl<T: Copy + Default, const N: usize> HugePages<T, N> {
    pub fn new() -> Self {
        Self(zeroed(N + PAGE_BYTES / size_of::<T>()))
    }

    pub fn items(&mut self) -> &mut [T; N] {
        let start = self.0.as_ptr().align_offset(PAGE_BYTES);
        self.0[start..]
            .first_chunk_mut()
            .expect("the slack is a whole page")
    }
}
