//! Signature verification and decompression for any operating system's image.
//!
//! `trust::find` returns a trusted signature that can verify a stream, and `decompress`
//! decompresses a stream. This module writes nothing, and does not know where releases are
//! published.

pub mod decompress;
pub mod keys;
mod sha2;
pub mod signature;
pub mod trust;

pub use glowplug_decoders::piece;
