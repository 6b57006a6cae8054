//! Any system's image: whose signature counts, and decompression.
//!
//! `trust::find` gives the seal that checks a stream, and `decompress` unpacks one. Nothing here
//! writes, or knows where a release lies.

mod bzip2;
pub mod decompress;
pub mod keys;
pub mod piece;
mod sha512;
pub mod signature;
pub mod trust;
