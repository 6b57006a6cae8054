//! Any system's image: whose signature counts, and decompression.
//!
//! `trust::find` gives the seal that checks a stream, and `decompress` unpacks one. Nothing here
//! writes, or knows where a release lies.

pub mod decompress;
pub mod keys;
mod sha2;
pub mod signature;
pub mod trust;

pub use glowplug_decoders::piece;
