//! Encrypts and decrypts backups in age's format.

use std::collections::HashSet;
use std::io::{BufRead, BufWriter, Read, Write};
use std::path::Path;

use age::x25519;
use age_core::format::{FileKey, Stanza};
use anyhow::{Context, Result, anyhow, bail, ensure};

use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_provision::cluster_file::backups;

pub use x25519::Recipient;

pub const MAGIC: &[u8] = b"age-encryption.org/";
const LABEL_TAG: &str = "glowplug";
const MAX_IDENTITY_BYTES: u64 = 1 << 20;

/// The error never shows the value, which may be a private key.
pub fn recipient(written: &str) -> Result<Recipient> {
    let recipient = backups::recipient(written)?.parse().ok();
    recipient
        .context("a recipient is mistyped, or is not an X25519 key from age-keygen; copy it again")
}

pub fn recipients(written: &[String]) -> Result<Vec<Recipient>> {
    written.iter().map(|written| recipient(written)).collect()
}

/// Puts the cluster's id in the header, as a stanza that age ignores. The server has no key to
/// decrypt with, and must still tell whether a file is this cluster's backup before it replaces it.
struct Label<'a>(&'a str);

impl age::Recipient for Label<'_> {
    fn wrap_file_key(
        &self,
        _: &FileKey,
    ) -> Result<(Vec<Stanza>, HashSet<String>), age::EncryptError> {
        let stanza = Stanza {
            tag: LABEL_TAG.to_owned(),
            args: Vec::from_iter((!self.0.is_empty()).then(|| self.0.to_owned())),
            body: Vec::new(),
        };
        Ok((vec![stanza], HashSet::new()))
    }
}

/// Returns the cluster's id from the start of an encrypted backup.
pub fn label_in(header: &[u8]) -> Result<Option<String>> {
    let text = String::from_utf8_lossy(header);
    let label = (text.lines()).find_map(|line| line.strip_prefix("-> ")?.strip_prefix(LABEL_TAG));
    let label = label.context("it has no label")?.trim();
    Ok((!label.is_empty()).then(|| label.to_owned()))
}

/// Runs `write` on `output`, through age if there are any recipients.
pub fn write_to(
    output: impl Write,
    recipients: &[Recipient],
    label: &str,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut output = BufWriter::with_capacity(1 << 20, output);
    if recipients.is_empty() {
        write(&mut output)?;
    } else {
        let label = Label(label);
        let others = recipients.iter().map(|key| key as &dyn age::Recipient);
        let all = [&label as &dyn age::Recipient].into_iter().chain(others);
        let encryptor = age::Encryptor::with_recipients(all).map_err(|error| anyhow!("{error}"))?;
        let mut encrypted = encryptor.wrap_output(&mut output)?;
        write(&mut encrypted)?;
        encrypted.finish()?;
    }
    Ok(output.flush()?)
}

/// Reads the private keys in a file from age-keygen. No error shows any of the file.
pub fn identities(path: &Path) -> Result<Vec<x25519::Identity>> {
    ensure!(
        !path
            .to_string_lossy()
            .to_uppercase()
            .contains("AGE-SECRET-KEY-1"),
        "give the name of the key's file, or /dev/stdin, and not the key itself"
    );
    let bytes = files::read(path, MAX_IDENTITY_BYTES)?;
    ensure!(
        !bytes.starts_with(MAGIC),
        "{} is an encrypted file, and not a key from age-keygen",
        path.display()
    );
    let keys = text::decode(&bytes)?
        .split_whitespace()
        .filter_map(|word| word.parse().ok());
    let keys = Vec::from_iter(keys);
    ensure!(
        !keys.is_empty(),
        "{} has no line that is a key starting with AGE-SECRET-KEY-; for another kind of key, run age -d and pipe its output to restore -",
        path.display()
    );
    Ok(keys)
}

pub fn decrypt<'a>(
    input: impl BufRead + 'a,
    identities: &[x25519::Identity],
) -> Result<Box<dyn Read + 'a>> {
    ensure!(
        !identities.is_empty(),
        "it is encrypted; name the file with your age key in --identity"
    );
    let keys = identities.iter().map(|key| key as &dyn age::Identity);
    match age::Decryptor::new_buffered(input).and_then(|decryptor| decryptor.decrypt(keys)) {
        Ok(reader) => Ok(Box::new(reader)),
        Err(age::DecryptError::NoMatchingKeys) => {
            bail!("it was encrypted for another key than the one in --identity")
        }
        Err(error) => bail!("it is damaged: {error}"),
    }
}
