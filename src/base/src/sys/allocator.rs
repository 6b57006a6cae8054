//! The global allocator. When memory runs out, it exits with a message and an exit status instead
//! of aborting as Rust would.
//!
//! The allocator also caches a few freed blocks. Without the cache, musl maps and unmaps pages each
//! time a loop allocates and frees the only block of its size.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

static IS_UNCHANGED: AtomicBool = AtomicBool::new(false);
/// The cache of freed blocks. Each slot is null, or points to a free block that starts with its own
/// `Layout`.
static CACHED_BLOCKS: [AtomicPtr<Layout>; 61] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; 61];
/// The cache slot for one large block. The HTTP client allocates a new buffer for each read of a
/// download, and each fresh buffer would cause page faults.
static CACHED_LARGE_BLOCK: AtomicPtr<Layout> = AtomicPtr::new(std::ptr::null_mut());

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

fn cache_slot(layout: Layout) -> Option<&'static AtomicPtr<Layout>> {
    match layout.size() {
        size @ 128..=0x1_0000 => Some(&CACHED_BLOCKS[size % CACHED_BLOCKS.len()]),
        0x1_0001..=0x10_0000 => Some(&CACHED_LARGE_BLOCK),
        _ => None,
    }
}

// SAFETY: every block comes from the system allocator and is returned to it with its original
// layout. A cached block is owned only by the thread that swapped it out of its slot, and is reused
// only for an identical layout.
unsafe impl GlobalAlloc for ExitingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let cached = cache_slot(layout).map(|slot| slot.swap(std::ptr::null_mut(), AcqRel));
        if let Some(block) = cached.filter(|block| !block.is_null()) {
            // SAFETY: `dealloc` wrote the layout at the block's start, and this thread now owns the
            // block.
            let cached_layout = unsafe { block.read_unaligned() };
            if cached_layout == layout {
                return block.cast();
            }
            // SAFETY: this thread owns the block, which was allocated with `cached_layout`.
            unsafe { self.dealloc(block.cast(), cached_layout) }
        }
        // SAFETY: the caller meets the requirements of `GlobalAlloc::alloc`.
        exit_if_null(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller meets the requirements of `GlobalAlloc::alloc_zeroed`.
        exit_if_null(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller meets the requirements of `GlobalAlloc::realloc`.
        exit_if_null(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        let Some(slot) = cache_slot(layout) else {
            // SAFETY: the caller meets the requirements of `GlobalAlloc::dealloc`.
            return unsafe { System.dealloc(memory, layout) };
        };
        // SAFETY: the block is free and larger than a `Layout`. This thread now owns the evicted
        // block, which starts with its own layout.
        unsafe {
            memory.cast::<Layout>().write_unaligned(layout);
            let evicted = slot.swap(memory.cast(), AcqRel);
            if !evicted.is_null() {
                System.dealloc(evicted.cast(), evicted.read_unaligned());
            }
        }
    }
}
