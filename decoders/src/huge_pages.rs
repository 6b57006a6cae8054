//! Memory that is read at random or filled at speed, where small pages would cost a miss or a fault
//! at every step.

const PAGE_BYTES: usize = 2 << 20;

/// `N` zeroed integers, on huge pages if the kernel has them to give.
pub struct HugePages<T, const N: usize>(Vec<T>);

impl<T: Copy + Default, const N: usize> HugePages<T, N> {
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        // The slack is never touched, so it never becomes resident.
        let mut pages = Self(vec![T::default(); N + PAGE_BYTES / size_of::<T>()]);
        let items = pages.items();
        // SAFETY: the range is this value's own, and the advice changes no contents.
        unsafe {
            libc::madvise(
                items.as_mut_ptr().cast(),
                size_of_val(items),
                libc::MADV_HUGEPAGE,
            )
        };
        pages
    }

    pub fn items(&mut self) -> &mut [T; N] {
        let start = self.0.as_ptr().align_offset(PAGE_BYTES);
        self.0[start..]
            .first_chunk_mut()
            .expect("the slack is a whole page")
    }
}
