//! Decompression. It is a crate of its own so that it is built for speed where the rest of glowplug
//! is built for size. Its items are glowplug's own business, and may change.

pub mod bzip2;
#[allow(unsafe_code)]
pub mod huge_pages;
pub mod piece;
pub mod streams;
pub mod xz;
