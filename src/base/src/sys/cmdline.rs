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

/// Whether the kernel would see all of them, beside an installed system's own.
pub fn fits_beside_own(arguments: &[String]) -> bool {
    const OWN_BYTES: usize = 500;
    check_length(OWN_BYTES + arguments.iter().map(|it| it.len() + 1).sum::<usize>()).is_ok()
}

/// The arguments as they must stand between double quotes in GRUB's config.
pub fn in_grub_quotes(arguments: &[String]) -> Result<String> {
    let joined = arguments.join(" ");
    ensure!(
        passes_grub(&joined),
        "--kernel-arg {:?}: {GRUB_CHANGES}",
        crate::text::excerpt(&joined)
    );
    Ok(joined.replace('$', "\\$"))
}

pub const GRUB_CHANGES: &str =
    "GRUB does not pass quotes, backslashes or control characters on unchanged";

pub fn passes_grub(words: &str) -> bool {
    !words.contains(|letter: char| letter.is_control() || "\"'\\".contains(letter))
}
