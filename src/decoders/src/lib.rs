//! Decompression. This is a separate crate so that it can be optimised for speed while the rest of
//! glowplug is optimised for size. Its API is internal to glowplug and may change.

pub mod bzip2;
#[allow(unsafe_code)]
pub mod huge_pages;
pub mod piece;
pub mod streams;
pub mod xz;
