//! The global allocator. When memory runs out, it exits with a message and an exit status instead
//! of aborting as Rust would.
//!
//! Small blocks come from dlmalloc. musl's allocator takes several times as long, and it maps and
//! unmaps pages each time a loop allocates and frees the only block of its size. In exchange,
//! dlmalloc keeps the pages of freed blocks for later ones, and seldom returns them to the kernel.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use dlmalloc::GlobalDlmalloc;

/// The largest block that comes from dlmalloc. A larger one comes from the system, which returns its
/// pages to the kernel when it is freed. The limit is above the size of the buffer that the HTTP
/// client allocates for each read, so that a download reuses the same pages.
const MAX_SMALL_BYTES: usize = 512 << 10;

static IS_UNCHANGED: AtomicBool = AtomicBool::new(false);

#[cfg(not(fuzzing))]
#[global_allocator]
static ALLOCATOR: ExitingAllocator = ExitingAllocator;

/// Records whether the command has changed nothing yet. If so, running out of memory is reported as
/// a refusal.
pub fn set_unchanged(is_unchanged: bool) {
    IS_UNCHANGED.store(is_unchanged, Relaxed);
}

struct ExitingAllocator;

#[inline]
fn exit_if_null(memory: *mut u8) -> *mut u8 {
    if memory.is_null() { exit() } else { memory }
}

#[cold]
fn exit() -> ! {
    let (status, prefix): (i32, &[u8]) = match IS_UNCHANGED.load(Relaxed) {
        true => (2, b"glowplug: error: refused, nothing was changed: "),
        false => (1, b"glowplug: error: "),
    };
    for part in [prefix, b"out of memory; free some, or raise the limit\n"] {
        let _ = nix::unistd::write(std::io::stderr(), part);
    }
    // SAFETY: `_exit` runs none of the program's code, which could try to allocate again.
    unsafe { libc::_exit(status) }
}

#[inline]
fn allocator_for(size: usize) -> &'static dyn GlobalAlloc {
    if is_small(size) {
        &GlobalDlmalloc
    } else {
        &System
    }
}

#[inline]
fn is_small(size: usize) -> bool {
    size <= MAX_SMALL_BYTES
}

// Inlining these functions into every caller would add 250 KB to the binary.
// SAFETY: a block's size decides which allocator it belongs to, and `realloc` moves a block whose
// size crosses the limit.
unsafe impl GlobalAlloc for ExitingAllocator {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller meets the requirements of `GlobalAlloc::alloc`.
        exit_if_null(unsafe { allocator_for(layout.size()).alloc(layout) })
    }

    #[inline(never)]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller meets the requirements of `GlobalAlloc::alloc_zeroed`.
        exit_if_null(unsafe { allocator_for(layout.size()).alloc_zeroed(layout) })
    }

    #[inline(never)]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if is_small(layout.size()) == is_small(size) {
            // SAFETY: the caller meets the requirements of `GlobalAlloc::realloc`.
            return exit_if_null(unsafe { allocator_for(size).realloc(memory, layout, size) });
        }
        // SAFETY: the caller guarantees that `size` is valid with this alignment. The two blocks
        // are distinct, and each holds the bytes that are copied.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            moved.copy_from_nonoverlapping(memory, layout.size().min(size));
            self.dealloc(memory, layout);
            moved
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller meets the requirements of `GlobalAlloc::dealloc`.
        unsafe { allocator_for(layout.size()).dealloc(memory, layout) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_contents_when_it_changes_allocator() {
        let original = Vec::from_iter((0..=u8::MAX).cycle().take(MAX_SMALL_BYTES));
        let mut resized = original.clone();
        resized.reserve_exact(1);
        assert!(!is_small(resized.capacity()) && resized == original);
        resized.shrink_to_fit();
        assert!(is_small(resized.capacity()) && resized == original);
    }
}
