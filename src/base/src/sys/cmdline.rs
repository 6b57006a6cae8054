//! Splits the kernel command line, and checks arguments that are to be added to it.

use anyhow::{Result, ensure};

/// The kernel silently drops everything after this many bytes.
const MAX_LINE_BYTES: usize = 2047;

/// A word of the command line, split at its first `=`.
pub type Parameter = (String, Option<String>);

/// Splits as the kernel does: at spaces, except between double quotes, which are dropped.
pub fn split(line: &str) -> Vec<Parameter> {
    let mut is_quoted = false;
    let pieces = line.split(|character: char| {
        is_quoted ^= character == '"';
        character.is_whitespace() && !is_quoted
    });
    let parse_word = |piece: &str| match piece.replace('"', "").split_once('=') {
        Some((key, value)) => (key.to_owned(), Some(value.to_owned())),
        None => (piece.replace('"', ""), None),
    };
    pieces
        .filter(|piece| !piece.is_empty())
        .map(parse_word)
        .collect()
}

/// Fails if a command line of this length has been truncated, or would be.
pub fn check_length(bytes: usize) -> Result<()> {
    ensure!(
        bytes < MAX_LINE_BYTES,
        "the kernel command line reaches the limit of {MAX_LINE_BYTES} bytes, where its last \
         arguments are cut off; shorten it"
    );
    Ok(())
}

/// Whether the arguments fit on the command line together with an installed system's default
/// arguments.
pub fn fits_with_default_arguments(arguments: &[String]) -> bool {
    const DEFAULT_ARGUMENTS_BYTES: usize = 500;
    check_length(
        DEFAULT_ARGUMENTS_BYTES
            + arguments
                .iter()
                .map(|argument| argument.len() + 1)
                .sum::<usize>(),
    )
    .is_ok()
}

/// Joins and escapes the arguments for use between double quotes in GRUB's config.
pub fn in_grub_quotes(arguments: &[String]) -> Result<String> {
    let joined = arguments.join(" ");
    ensure!(
        is_safe_for_grub(&joined),
        "--kernel-arg {:?}: {GRUB_UNSAFE_REASON}",
        crate::text::excerpt(&joined)
    );
    Ok(joined.replace('$', "\\$"))
}

pub const GRUB_UNSAFE_REASON: &str =
    "GRUB does not pass quotes, backslashes or control characters on unchanged";

pub fn is_safe_for_grub(words: &str) -> bool {
    !words.contains(|character: char| character.is_control() || "\"'\\".contains(character))
}
