//! The options that select a release.

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::Location;
use glowplug_base::text;

pub const CURRENT: &str = "current";

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Release")]
pub struct ReleaseArgs {
    #[arg(long, value_name = "SYSTEM", help = super::option_help())]
    pub os: Option<String>,
    /// Version to install: a version number, `current`, or stable, beta or alpha for that channel's
    /// current version [default: the running Flatcar's, else current]
    #[arg(short = 'V', long, value_name = "VERSION")]
    pub os_version: Option<String>,
    /// Release channel: stable, beta, alpha or lts for Flatcar, or stable, testing or next for
    /// Fedora CoreOS. Without -V, its current version is used [default: the running Flatcar's, else
    /// stable]
    #[arg(short = 'C', long)]
    pub channel: Option<String>,
    /// Architecture: amd64-usr or arm64-usr for Flatcar, or x86_64 or aarch64 for Fedora CoreOS
    /// [default: this machine's]
    #[arg(short = 'B', long)]
    pub board: Option<String>,
    /// Flatcar OEM image, such as ami, or '' for the generic image [default: the running Flatcar's]
    #[arg(short = 'o', long)]
    pub oem: Option<String>,
    /// Mirror to download from. A Flatcar mirror has a folder for each version, and a Fedora CoreOS
    /// mirror has streams/STREAM.json
    #[arg(short = 'b', long, value_name = "URL")]
    pub base_url: Option<String>,
    /// Folder to search for the Fedora CoreOS image of the -V version before trying the mirror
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

/// Whether `base` is an HTTP URL without its scheme. flatcar-install uses wget, which treats
/// HOST:PORT/PATH as one.
fn is_bare_host(base: &str) -> bool {
    let first = base.split('/').next().unwrap_or_default();
    let has_port = first
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    (has_port || (first.contains('.') && !first.starts_with('.')))
        && !std::path::Path::new(first).exists()
}

/// Validates a value that becomes part of a URL or file name, so that it cannot point to another
/// host or folder.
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
