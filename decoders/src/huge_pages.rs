//! Memory for a table that is read at random, where small pages would miss the TLB at every step.

const PAGE_WORDS: usize = (2 << 20) / size_of::<u32>();

/// `N` zeroed words, on huge pages if the kernel has them to give.
pub struct HugePages<const N: usize>(Vec<u32>);

impl<const N: usize> HugePages<N> {
    pub fn new() -> Self {
        // The slack is never touched, so it never becomes resident.
        let mut pages = Self(vec![0; N + PAGE_WORDS]);
        let words = pages.words();
        // SAFETY: the range is this value's own, and the advice changes no contents.
        unsafe {
            libc::madvise(
                words.as_mut_ptr().cast(),
                size_of_val(words),
                libc::MADV_HUGEPAGE,
            )
        };
        pages
    }

    pub fn words(&mut self) -> &mut [u32; N] {
        let start = self.0.as_ptr().align_offset(PAGE_WORDS * size_of::<u32>());
        self.0[start..]
            .first_chunk_mut()
            .expect("the slack is a whole page")
    }
}
