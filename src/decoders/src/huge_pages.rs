//! Huge-page buffers, for memory that is accessed randomly or filled quickly. With small pages,
//! such access causes constant TLB misses or page faults.

const PAGE_BYTES: usize = 2 << 20;

/// Allocates a zeroed vector, and asks the kernel to use huge pages for every aligned 2 MiB range
/// in it.
pub fn zeroed<T: Copy + Default>(len: usize) -> Vec<T> {
    let mut items = vec![T::default(); len];
    let start = items.as_ptr().align_offset(PAGE_BYTES).min(len);
    let aligned = &mut items[start..];
    let bytes = size_of_val(aligned) / PAGE_BYTES * PAGE_BYTES;
    // SAFETY: the range lies inside the vector, and the advice does not change its contents.
    unsafe { libc::madvise(aligned.as_mut_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
    items
}

/// A zeroed array of `N` items that is aligned to a huge page.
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
