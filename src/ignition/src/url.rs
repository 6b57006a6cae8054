//! Parses URLs as Go's `url.Parse` and Ignition's data URL library do. Both refuse many URLs that
//! browsers, and so the `url` crate, would repair. Errors never quote a URL, because it may hold a
//! secret.

use std::net::Ipv6Addr;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use percent_encoding::percent_decode_str;

const BAD_ESCAPE: &str =
    "the URL has a % without two hex digits after it; write %25 for a percent sign";
const MEDIA_TYPES: [&str; 9] = [
    "text",
    "image",
    "audio",
    "video",
    "application",
    "message",
    "multipart",
    "x-",
    "X-",
];

pub struct Url<'a> {
    /// The scheme in lower case, or an empty string if there is none.
    pub scheme: String,
    pub host: &'a str,
    /// The path. For a URL with no slash after its colon, this is everything after the colon.
    pub path: &'a str,
    pub query: &'a str,
}

pub fn parse(url: &str) -> Result<Url<'_>> {
    let (url, fragment) = url.split_once('#').unwrap_or((url, ""));
    ensure!(
        !url.bytes().any(|byte| byte.is_ascii_control()),
        "the URL holds a line break or a control character"
    );
    let is_scheme = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphabetic()) && consists_of(word, "+-.")
    };
    let (scheme, rest) = url
        .split_once(':')
        .filter(|(scheme, _)| is_scheme(scheme))
        .unwrap_or(("", url));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, path) = match rest.strip_prefix("//") {
        Some(rest) => rest.split_at(rest.find('/').unwrap_or(rest.len())),
        None => ("", rest),
    };
    let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    ensure!(
        consists_of(login, "-._:~!$&'()*+,;=%@"),
        "the URL's user or password has a character that needs escaping"
    );
    ensure!(
        is_escaped(login) && is_escaped(fragment) && (is_escaped(path) || !path.starts_with('/')),
        BAD_ESCAPE
    );
    Ok(Url {
        scheme: scheme.to_ascii_lowercase(),
        host: host(address)?,
        path,
        query,
    })
}

fn host(address: &str) -> Result<&str> {
    let (host, port) = address
        .rsplit_once(':')
        .filter(|_| !address.ends_with(']'))
        .unwrap_or((address, ""));
    ensure!(
        port.is_empty() || (!port.starts_with('+') && port.parse::<u16>().is_ok()),
        "the URL's port is not a number up to 65535"
    );
    let is_valid = match host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
    {
        Some(inside) => {
            let (ip, zone) = inside.split_once("%25").unwrap_or((inside, ""));
            ip.parse::<Ipv6Addr>().is_ok() && consists_of(zone, "-._~")
        }
        None => {
            let ascii: String = percent_decode_str(host)
                .filter(u8::is_ascii)
                .map(char::from)
                .collect();
            let escapes_ascii = host.split('%').skip(1).any(|digits| digits < "8");
            consists_of(&ascii, "-._~!$&'()*+,;=:<>\"") && !escapes_ascii
        }
    };
    ensure!(
        is_valid,
        "the URL's host has a character that no host has; is a placeholder left in it?"
    );
    Ok(host)
}

fn consists_of(text: &str, punctuation: &str) -> bool {
    text.chars()
        .all(|letter| letter.is_ascii_alphanumeric() || punctuation.contains(letter))
}

fn is_escaped(text: &str) -> bool {
    let starts_with_byte =
        |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    text.split('%').skip(1).all(starts_with_byte)
}

/// Decodes the payload of a data URL.
pub fn data(url: &str) -> Result<Vec<u8>> {
    const BASE64: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
    );
    let (is_base64, payload) = after_header(url)
        .context("its data URL does not start with \"data:,\" or \"data:TYPE/SUBTYPE;base64,\"")?;
    if is_base64 {
        return BASE64
            .decode(payload)
            .ok()
            .context("its data URL is not valid base64, with padding and on one line");
    }
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"<>#\"{}|\\^[]`".contains(&byte);
    ensure!(
        payload.bytes().all(is_allowed),
        "its data URL holds a space or another character that must be escaped"
    );
    ensure!(is_escaped(payload), BAD_ESCAPE);
    Ok(percent_decode_str(payload).collect())
}

/// Skips a data URL's header. Returns whether the payload is base64, and the payload.
fn after_header(url: &str) -> Option<(bool, &str)> {
    let (kind, mut rest) = token(url.strip_prefix("data:")?);
    if !kind.is_empty() {
        MEDIA_TYPES.iter().find(|known| kind.starts_with(**known))?;
        rest = token(rest.strip_prefix('/')?).1;
    }
    while !rest.starts_with(',') {
        if let Some(payload) = rest.strip_prefix(";base64,") {
            return Some((true, payload));
        }
        let (name, assignment) = token(rest.strip_prefix(';')?);
        let value = assignment.strip_prefix('=').filter(|_| !name.is_empty())?;
        rest = match value.strip_prefix('"') {
            Some(quoted) => {
                quoted
                    .split_once('"')
                    .filter(|(inside, _)| inside.is_ascii())?
                    .1
            }
            None => {
                Some(token(value))
                    .filter(|(value, _)| !value.is_empty() && is_escaped(value))?
                    .1
            }
        };
    }
    Some((false, &rest[1..]))
}

/// Splits a MIME token off the start of the text.
fn token(text: &str) -> (&str, &str) {
    let is_delimiter =
        |letter: char| !letter.is_ascii_graphic() || "()<>@,;:\\\"/[]?=".contains(letter);
    text.split_at(text.find(is_delimiter).unwrap_or(text.len()))
}
