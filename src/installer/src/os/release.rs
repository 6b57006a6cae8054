//! How a user names a release.

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::Location;
use glowplug_base::text;

pub const CURRENT: &str = "current";

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Release")]
pub struct ReleaseArgs {
    /// flatcar or fedora-coreos [default: flatcar]
    #[arg(long, value_name = "SYSTEM")]
    pub os: Option<String>,
    /// Version, `current`, or stable, beta or alpha for its current version [default: the running
    /// Flatcar's, else current]
    #[arg(short = 'V', long, value_name = "VERSION")]
    pub os_version: Option<String>,
    /// stable, beta, alpha or lts, or Fedora CoreOS's stable, testing or next; without -V, its
    /// current version [default: the running Flatcar's, else stable]
    #[arg(short = 'C', long)]
    pub channel: Option<String>,
    /// amd64-usr or arm64-usr, or Fedora CoreOS's x86_64 or aarch64 [default: this machine's]
    #[arg(short = 'B', long)]
    pub board: Option<String>,
    /// OEM image, such as ami; '' for the generic one [default: the running Flatcar's]
    #[arg(short = 'o', long)]
    pub oem: Option<String>,
    /// Mirror: Flatcar's holds a folder for each version, and Fedora CoreOS's streams/STREAM.json
    #[arg(short = 'b', long, value_name = "URL")]
    pub base_url: Option<String>,
    /// Folder in which Fedora CoreOS's image of that version is sought before the mirror is asked
    #[arg(long, value_name = "URL")]
    pub cache_url: Option<String>,
}

impl ReleaseArgs {
    pub fn mirror(&self) -> Result<Option<Location>> {
        let base = self.base_url.as_deref().filter(|base| !base.is_empty());
        let parse = |base: &str| match is_bare_host(base) {
            true => format!("http://{base}").parse(),
            false => base.parse(),
        };
        base.map(parse).transpose().context("-b")
    }
}

/// The script's wget takes HOST:PORT/PATH for an HTTP URL.
fn is_bare_host(base: &str) -> bool {
    let first = base.split('/').next().unwrap_or_default();
    let has_port = first
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    (has_port || (first.contains('.') && !first.starts_with('.')))
        && !std::path::Path::new(first).exists()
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
