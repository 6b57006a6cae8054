//! How a user names a release.

use anyhow::{Result, ensure};

use crate::text;

pub const CURRENT: &str = "current";

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Release")]
pub struct ReleaseArgs {
    /// Version, `current`, or stable, beta or alpha for its current version [default: the running
    /// Flatcar's, else current]
    #[arg(short = 'V', long, value_name = "VERSION")]
    pub os_version: Option<String>,
    /// stable, beta, alpha or lts; without -V, its current version [default: the running Flatcar's,
    /// else stable]
    #[arg(short = 'C', long)]
    pub channel: Option<String>,
    /// amd64-usr or arm64-usr [default: this machine's]
    #[arg(short = 'B', long)]
    pub board: Option<String>,
    /// OEM image, such as ami; '' for the generic one [default: the running Flatcar's]
    #[arg(short = 'o', long)]
    pub oem: Option<String>,
    /// Mirror that holds a folder for each version; replaces the channel and board
    #[arg(short = 'b', long, value_name = "URL")]
    pub base_url: Option<String>,
}

/// These words become parts of URLs and file names, so they may not reach out of their place.
pub fn checked_word(what: &str, word: &str) -> Result<String> {
    let word = word.trim();
    ensure!(
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "._+-".contains(letter)),
        "the {what} {:?} is not valid; use letters, digits and . _ + -",
        text::excerpt(word)
    );
    Ok(word.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_cannot_leave_their_place_in_a_url() {
        for word in ["..", "a/b", "evil.example/#", "1 2", ""] {
            assert!(checked_word("version", word).is_err(), "{word}");
        }
    }
}
