//! Reads `ssh_authorized_key`. sshd silently skips a line that it cannot read, and that would be
//! noticed only once the machine is installed.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use ssh_key::PublicKey;
use ssh_key::public::KeyData;

use glowplug_base::text;
use glowplug_base::yaml::Field;

use super::served::ServedBy;

/// The key in the example files of release 0.1's manual. It is visibly nobody's key, so a file
/// that has it is being tried out, and gets only a warning.
const EXAMPLE_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIExample admin";
/// sshd ignores a shorter RSA key.
const MIN_RSA_BITS: usize = 1024;
/// The options that may come before a key. sshd(8) also takes most of them with `no-` in front.
const OPTIONS: &str = "agent-forwarding cert-authority command environment expiry-time from \
    permitlisten permitopen port-forwarding principals pty restrict touch-required tunnel \
    user-rc verify-required x11-forwarding";

/// Returns the lines for `authorized_keys`. An item may be a whole such file. Duplicates are
/// removed, because Ignition refuses them. With the server, the list may be empty.
pub fn read(field: &Field<'_>, by: ServedBy) -> Vec<String> {
    let items = field.one_or_more();
    if items.is_empty() && matches!(by, ServedBy::Server { .. }) {
        return Vec::new();
    }
    let mut keys = Vec::new();
    let (mut seen, mut has_mistake) = (HashSet::new(), false);
    for item in &items {
        let lines = item.parse(lines);
        has_mistake |= lines.is_none();
        if lines.iter().flatten().any(|line| line == EXAMPLE_KEY) {
            field.warnings().add(format_args!(
                "line {}: ssh_authorized_key is only an example, and lets nobody log in; give your own public key",
                item.node.line
            ));
        }
        let lines = lines.into_iter().flatten();
        keys.extend(lines.filter(|line| seen.insert(line.clone())));
    }
    if keys.is_empty() && !has_mistake {
        field.reject("give at least one key, or nobody could log in");
    }
    keys
}

fn lines(written: &str) -> Result<Vec<String>> {
    ensure!(
        !written.contains("PRIVATE KEY"),
        "this is a private key; give the public one"
    );
    let lines = written.lines().map(|line| line.trim().replace('\t', " "));
    lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(|line| match line == EXAMPLE_KEY {
            true => Ok(line),
            false => check_line(&line).map(|()| line),
        })
        .collect()
}

/// Checks a line of the form `[OPTIONS] TYPE DATA [COMMENT]`.
fn check_line(line: &str) -> Result<()> {
    ensure!(
        !line.contains(char::is_control),
        "it must be one line of text"
    );
    let is_type = |word: &&str| {
        let starts = ["ssh-", "ecdsa-", "sk-"];
        starts.iter().any(|start| word.starts_with(start))
    };
    let words = split_unquoted(line, ' ');
    let (options, kind, data) = match words[..] {
        [kind, data, ..] if is_type(&kind) => ("", kind, data),
        [options, kind, data, ..] if is_type(&kind) => (options, kind, data),
        _ => bail!(
            "expected the key itself; paste the contents of its .pub file, with plain spaces between its parts; \
             put quotes around a key that has a comma"
        ),
    };
    for option in split_unquoted(options, ',') {
        let name = option.split('=').next().unwrap_or_default().to_lowercase();
        ensure!(
            (OPTIONS.split(' ')).any(|known| known == name.trim_start_matches("no-")),
            "sshd has no option {:?}; start the line with {}",
            text::excerpt(&name),
            text::excerpt(kind)
        );
    }
    let key = PublicKey::from_openssh(&format!("{kind} {data}")).ok();
    let key = key.context(
        "sshd could not read this key, which may be cut short or wrapped; copy the whole line from its .pub file",
    )?;
    match key.key_data() {
        KeyData::Rsa(key) => ensure!(
            key.n.as_positive_bytes().map_or(0, <[u8]>::len) * 8 >= MIN_RSA_BITS,
            "sshd ignores an RSA key of fewer than {MIN_RSA_BITS} bits; make a new key with ssh-keygen"
        ),
        KeyData::Dsa(_) | KeyData::Other(_) => bail!(
            "sshd takes no key of the type {} here; give an Ed25519, ECDSA or RSA public key",
            text::excerpt(kind)
        ),
        _ => {}
    }
    Ok(())
}

/// Splits `line` at each `separator` that is outside double quotes. Empty parts are left out.
fn split_unquoted(line: &str, separator: char) -> Vec<&str> {
    let (mut is_quoted, mut previous) = (false, separator);
    let parts = line.split(move |letter| {
        is_quoted ^= letter == '"' && previous != '\\';
        previous = letter;
        letter == separator && !is_quoted
    });
    parts.filter(|part| !part.is_empty()).collect()
}
