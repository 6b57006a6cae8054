//! Splits the kernel command line.

use anyhow::{Result, ensure};

/// The kernel drops whatever comes after this many bytes, and says nothing.
const MAX_LINE_BYTES: usize = 2047;

/// A word of the command line, split at its first `=`.
pub type Parameter = (String, Option<String>);

/// Splits as the kernel does: at spaces, except between double quotes, which are dropped.
pub fn split(line: &str) -> Vec<Parameter> {
    let mut is_quoted = false;
    let pieces = line.split(|letter: char| {
        is_quoted ^= letter == '"';
        letter.is_whitespace() && !is_quoted
    });
    let word = |piece: &str| match piece.replace('"', "").split_once('=') {
        Some((key, value)) => (key.to_owned(), Some(value.to_owned())),
        None => (piece.replace('"', ""), None),
    };
    pieces.filter(|piece| !piece.is_empty()).map(word).collect()
}

/// Fails on a line that has lost its end, or would.
pub fn check_length(bytes: usize) -> Result<()> {
    ensure!(
        bytes < MAX_LINE_BYTES,
        "the kernel command line reaches the limit of {MAX_LINE_BYTES} bytes, where its last \
         arguments are cut off; shorten it"
    );
    Ok(())
}

pub const GRUB_CHANGES: &str =
    "GRUB does not pass quotes, backslashes or control characters on unchanged";

pub fn passes_grub(words: &str) -> bool {
    !words.contains(|letter: char| letter.is_control() || "\"'\\".contains(letter))
}
