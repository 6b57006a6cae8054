//! Ends the process with a message and an exit status when memory runs out, where Rust would abort.
//! It also keeps a few freed blocks: musl maps and unmaps pages each time that a loop takes and
//! frees the only block of its size.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

static IS_UNCHANGED: AtomicBool = AtomicBool::new(false);
/// Each holds no block, or a free one that starts with its own layout.
static SPARES: [AtomicPtr<Layout>; 61] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 61];
/// The HTTP client takes a new buffer for each read of a download, which would all be faulted in.
static LARGE_SPARE: AtomicPtr<Layout> = AtomicPtr::new(std::ptr::null_mut());

#[cfg(not(fuzzing))]
#[global_allocator]
static ALLOCATOR: Exiting = Exiting;

/// Says whether running out of memory now would be a refusal, with nothing changed.
pub fn set_unchanged(is_unchanged: bool) {
    IS_UNCHANGED.store(is_unchanged, Relaxed);
}

struct Exiting;

#[inline]
fn granted(memory: *mut u8) -> *mut u8 {
    if memory.is_null() { exit() } else { memory }
}

#[cold]
fn exit() -> ! {
    let (status, start): (i32, &[u8]) = match IS_UNCHANGED.load(Relaxed) {
        true => (2, b"glowplug: error: refused, nothing was changed: "),
        false => (1, b"glowplug: error: "),
    };
    for part in [start, b"out of memory; free some, or raise the limit\n"] {
        let _ = nix::unistd::write(std::io::stderr(), part);
    }
    // SAFETY: the call runs none of the program's code, which could ask for memory again.
    unsafe { libc::_exit(status) }
}

fn spare_for(layout: Layout) -> Option<&'static AtomicPtr<Layout>> {
    match layout.size() {
        size @ 128..=0x1_0000 => Some(&SPARES[size % SPARES.len()]),
        0x1_0001..=0x10_0000 => Some(&LARGE_SPARE),
        _ => None,
    }
}

// SAFETY: every block comes from the system's allocator and goes back with its own layout. A spare
// has one owner, whoever swapped it out, and is handed out only for that same layout.
unsafe impl GlobalAlloc for Exiting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let spare = spare_for(layout).map(|spare| spare.swap(std::ptr::null_mut(), AcqRel));
        if let Some(block) = spare.filter(|block| !block.is_null()) {
            // SAFETY: `dealloc` wrote it, and the block is now this thread's.
            let own = unsafe { block.read_unaligned() };
            if own == layout {
                return block.cast();
            }
            // SAFETY: as above.
            unsafe { self.dealloc(block.cast(), own) }
        }
        // SAFETY: the caller's promises hold.
        granted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        granted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        granted(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        let Some(spare) = spare_for(layout) else {
            // SAFETY: as above.
            return unsafe { System.dealloc(memory, layout) };
        };
        // SAFETY: the block is free, and larger than a layout. The one that it displaces is now
        // this thread's, and starts with its own.
        unsafe {
            memory.cast::<Layout>().write_unaligned(layout);
            let old = spare.swap(memory.cast(), AcqRel);
            if !old.is_null() {
                System.dealloc(old.cast(), old.read_unaligned());
            }
        }
    }
}
