//! Text as users write it, and amounts as they read them.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail, ensure};

/// A file's text, without the byte-order mark that some editors add.
pub fn decode(bytes: &[u8]) -> Result<&str> {
    let compression = match bytes {
        [0x1f, 0x8b, ..] => "gzip",
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => "bzip2",
        [0xfd, b'7', b'z', b'X', b'Z', ..] => "xz",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstd",
        [b'P', b'K', 3, 4, ..] => "zip",
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            bail!("it is UTF-32 text; save it as UTF-8")
        }
        [0xff, 0xfe, ..]
        | [0xfe, 0xff, ..]
        | [1..0x80, 0, 1..0x80, 0, ..]
        | [0, 1..0x80, 0, 1..0x80, ..] => {
            bail!("it is UTF-16 text; save it as UTF-8")
        }
        _ => "",
    };
    ensure!(
        compression.is_empty(),
        "it is compressed with {compression}; unpack it first"
    );
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()]
            .split(|&byte| byte == b'\n')
            .count();
        anyhow!("it is not UTF-8 text, from line {line}; save it as UTF-8")
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// The last value of `key` in a file of shell-style assignments, such as os-release.
pub fn assignment<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let value = text
        .lines()
        .rev()
        .find_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='))?;
    Some(value.trim_matches(['"', '\'']))
}

/// The start of somebody else's text, made safe for a console.
pub fn excerpt(text: &str) -> String {
    shorten(text, 200)
}

/// As `excerpt`, with this many letters at most.
pub fn shorten(text: &str, letters: usize) -> String {
    let words = text.trim().chars().take(letters);
    words
        .map(|letter| if letter.is_control() { ' ' } else { letter })
        .collect()
}

/// As one word of a shell's command line.
pub fn shell_word(text: &str) -> String {
    let is_plain = text
        .chars()
        .all(|letter| letter.is_ascii_alphanumeric() || "/:.-_+=,".contains(letter));
    if is_plain {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', "'\\''"))
    }
}

/// How long a certificate lasts, as Go or people write it.
pub fn lifetime(written: &str) -> Result<Duration> {
    const LONGEST: Duration = Duration::from_secs(101 * 365 * 86_400);
    // Its lower-case m is minutes and its capital one months, which nobody would guess.
    let parsed = humantime::parse_duration(&written.to_lowercase()).ok();
    let sound = parsed.filter(|span| (Duration::from_secs(1)..LONGEST).contains(span));
    sound.ok_or_else(|| anyhow!("expected a span from 1s to 100y, such as 24h, 90d or 1y"))
}

pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    match ["B", "KiB", "MiB", "GiB", "TiB"][power as usize] {
        "B" => format!("{bytes} B"),
        unit => format!("{:.1} {unit}", bytes as f64 / (1u64 << (10 * power)) as f64),
    }
}

/// Names for one message.
pub fn first_few(all: &[String]) -> String {
    match all.split_at_checked(20) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => all.join(", "),
    }
}

pub fn unix_now() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_secs() as i64)
}

/// A Unix time in RFC 3339 form, held to the years 1970 to 9999 that the form has.
pub fn date(unix_seconds: i64) -> String {
    let since = Duration::from_secs(unix_seconds.clamp(0, 253_402_300_799) as u64);
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since).to_string()
}

pub fn boolean(word: &str) -> Option<bool> {
    match word.to_lowercase().as_str() {
        "true" | "yes" | "on" | "y" | "1" => Some(true),
        "false" | "no" | "off" | "n" | "0" => Some(false),
        _ => None,
    }
}

/// The known word that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = excerpt(word).to_lowercase();
    let likeness = |known: &&str| {
        (strsim::normalized_damerau_levenshtein(&known.to_lowercase(), &word) * 100.0) as u32
    };
    known
        .into_iter()
        .max_by_key(likeness)
        .filter(|known| likeness(known) >= 60)
}

/// Matches a shell pattern, with `*`, `?` and `[a-z]`.
pub fn glob_matches(pattern: &str, text: &str) -> bool {
    // A kernel has thousands of aliases, and nearly all differ from a device's before any wildcard.
    let literal = pattern.split(['*', '?', '[']).next().unwrap_or_default();
    text.starts_with(literal)
        && glob::Pattern::new(&pattern.replace("**", "*"))
            .is_ok_and(|pattern| pattern.matches(text))
}

/// A file with `lines` after it, though it may lack its final newline.
pub fn appended(present: &[u8], lines: &str) -> Vec<u8> {
    let is_open = present.last().is_some_and(|&last| last != b'\n');
    [present, if is_open { b"\n" } else { b"" }, lines.as_bytes()].concat()
}

pub const MAX_MISTAKES_SHOWN: usize = 50;

/// One mistake as it is, or several as a list no longer than a console can show.
pub fn mistakes(all: &[String]) -> String {
    first_mistakes(all, all.len())
}

/// The same, where only the first of `count` were kept.
pub fn first_mistakes(first: &[String], count: usize) -> String {
    if let [only] = first {
        return only.clone();
    }
    let lines: String = first
        .iter()
        .take(MAX_MISTAKES_SHOWN)
        .map(|mistake| format!("\n  {mistake}"))
        .collect();
    format!(
        "{count} mistakes:{lines}{}",
        if count > MAX_MISTAKES_SHOWN {
            "\n  ..."
        } else {
            ""
        }
    )
}

pub fn table(headings: &[&str], mut rows: Vec<Vec<String>>) -> String {
    rows.insert(
        0,
        headings.iter().map(|&heading| heading.to_owned()).collect(),
    );
    let widths: Vec<_> = (0..headings.len())
        .map(|column| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        })
        .collect();
    let line = |row: &Vec<String>| {
        row.iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:<width$}  "))
            .collect::<String>()
    };
    rows.iter()
        .map(|row| format!("{}\n", line(row).trim_end()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignments_survive_quotes_crlf_and_longer_keys() {
        let text = "VERSION_ID=\"1.2\"\r\nID=other\r\nID_LIKE=x\r\nID='flatcar'\r\n";
        assert_eq!(assignment(text, "ID"), Some("flatcar"));
        assert_eq!(assignment(text, "VERSION_ID"), Some("1.2"));
        assert_eq!(assignment(text, "VERSION"), None);
    }

    #[test]
    fn a_file_that_is_no_text_is_named() {
        let cases: [(&[u8], _); 5] = [
            (b"\x1f\x8b\x08", "gzip"),
            (b"\xfd7zXZ\0", "xz"),
            (b"\xff\xfe{\0", "UTF-16"),
            (b"{\0\"\0", "UTF-16"),
            (b"a: 1\nb: caf\xe9\n", "line 2"),
        ];
        for (bytes, cause) in cases {
            assert!(
                decode(bytes).unwrap_err().to_string().contains(cause),
                "{cause}"
            );
        }
    }

    #[test]
    fn amounts_read_well_at_their_extremes() {
        assert_eq!(
            [size(0), size(1536), size(8_455_716_864)],
            ["0 B", "1.5 KiB", "7.9 GiB"]
        );
        assert_eq!(
            [date(i64::MIN), date(i64::MAX)],
            ["1970-01-01T00:00:00Z", "9999-12-31T23:59:59Z"]
        );
    }
}
