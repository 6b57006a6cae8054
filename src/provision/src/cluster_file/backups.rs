//! The `backups` setting.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use glowplug_base::text;
use glowplug_base::yaml::Fields;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(6 * 3600);
const DEFAULT_KEEP: u16 = 8;

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct Backups {
    pub to: PathBuf,
    /// age recipients. Only the server has age, so it checks them in full.
    pub encrypt_to: Vec<String>,
    pub every: Duration,
    pub keep: u16,
}

/// The error never shows the value, which may be a private key.
pub fn recipient(written: &str) -> Result<String> {
    let recipient = written.trim().to_lowercase();
    ensure!(
        !recipient.contains("age-secret-key"),
        "this is a private key, which must stay off the server; give its public key, which age-keygen -y prints"
    );
    ensure!(
        recipient.starts_with("age1"),
        "expected a public key from age-keygen, which starts with age1"
    );
    Ok(recipient)
}

/// Refuses what looks like another host or a home folder, because it would become a folder beside the
/// cluster file.
fn local_folder(written: &str, base: &Path) -> Result<PathBuf> {
    let first_part = written.split('/').next().unwrap_or_default();
    ensure!(
        !written.is_empty() && !first_part.contains(':') && !first_part.starts_with('~'),
        "expected the path of a folder on the server's host; mount a remote one first"
    );
    Ok(std::path::absolute(base.join(written))?)
}

impl Backups {
    /// A relative `to` is resolved against `folder`.
    pub(super) fn read(fields: &mut Fields<'_>, folder: &Path) -> Option<Self> {
        fields.get("backups")?.fields(|fields| {
            let to = (fields.require("to"))
                .and_then(|field| field.parse(|path| local_folder(path, folder)));
            let recipients = fields.one_or_more("encrypt_to");
            if recipients.is_empty() {
                fields.whole.reject(
                    "encrypt_to is missing, and a backup holds every key of the cluster; give a public key from age-keygen",
                );
            }
            let count = |written: &str| {
                let count = written.parse().ok().filter(|&count| count > 0);
                count.context("expected how many backups to keep, from 1 to 65535")
            };
            let (every, keep) = (fields.parse("every", text::lifetime), fields.parse("keep", count));
            Some(Self {
                encrypt_to: (recipients.iter()).filter_map(|field| field.parse(recipient)).collect(),
                every: every.unwrap_or(DEFAULT_INTERVAL),
                keep: keep.unwrap_or(DEFAULT_KEEP),
                to: to?,
            })
        })
    }
}
