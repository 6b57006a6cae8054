//! Parses text that users write, and formats values for them to read.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail, ensure};

/// Decodes a file as UTF-8, and strips the byte-order mark that some editors add.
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

/// Returns the start of untrusted text, with control characters replaced so that it is safe to
/// print.
pub fn excerpt(text: &str) -> String {
    shorten(text, 200)
}

/// Like `excerpt`, but keeps at most `max_chars` characters.
pub fn shorten(text: &str, max_chars: usize) -> String {
    let characters = text.trim().chars().take(max_chars);
    characters
        .map(|character| {
            if character.is_control() {
                ' '
            } else {
                character
            }
        })
        .collect()
}

/// Like `shorten`, but keeps the line breaks, for a cause that may be a list. Blank lines and
/// indentation are dropped.
pub fn shorten_lines(text: &str, max_chars: usize) -> String {
    let start: String = text.trim().chars().take(max_chars).collect();
    let lines = start.lines().map(|line| shorten(line, max_chars));
    Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n")
}

/// Joins lines with semicolons, for a table or a log. A line that ends in a colon needs none.
pub fn one_line(text: &str) -> String {
    text.replace(":\n", ": ").replace('\n', "; ")
}

/// Quotes text, if necessary, so that a shell reads it as one word.
pub fn shell_quote(text: &str) -> String {
    let is_plain = text
        .chars()
        .all(|character| character.is_ascii_alphanumeric() || "/:.-_+=,".contains(character));
    if is_plain {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', "'\\''"))
    }
}

/// Parses a certificate lifetime, in Go's duration format or with units such as days and years.
pub fn lifetime(input: &str) -> Result<Duration> {
    const MAX_LIFETIME: Duration = Duration::from_secs(101 * 365 * 86_400);
    // humantime reads `m` as minutes but `M` as months. Nobody would guess that, so ignore case.
    let parsed = humantime::parse_duration(&input.to_lowercase()).ok();
    let in_range =
        parsed.filter(|duration| (Duration::from_secs(1)..MAX_LIFETIME).contains(duration));
    in_range.ok_or_else(|| anyhow!("expected a span from 1s to 100y, such as 24h, 90d or 1y"))
}

pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    match ["B", "KiB", "MiB", "GiB", "TiB"][power as usize] {
        "B" => format!("{bytes} B"),
        unit => format!("{:.1} {unit}", bytes as f64 / (1u64 << (10 * power)) as f64),
    }
}

/// Joins the first 20 names for a message, and counts the rest.
pub fn first_few(names: &[String]) -> String {
    match names.split_at_checked(20) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

pub fn unix_now() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since_epoch| since_epoch.as_secs() as i64)
}

/// Formats a Unix time as RFC 3339, clamped to the years 1970 to 9999.
pub fn date(unix_seconds: i64) -> String {
    let since_epoch = Duration::from_secs(unix_seconds.clamp(0, 253_402_300_799) as u64);
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since_epoch).to_string()
}

pub fn boolean(word: &str) -> Option<bool> {
    match word.to_lowercase().as_str() {
        "true" | "yes" | "on" | "y" | "1" => Some(true),
        "false" | "no" | "off" | "n" | "0" => Some(false),
        _ => None,
    }
}

/// Returns the known word of which `word` is most likely a misspelling.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = excerpt(word).to_lowercase();
    let similarity = |known: &&str| {
        (strsim::normalized_damerau_levenshtein(&known.to_lowercase(), &word) * 100.0) as u32
    };
    known
        .into_iter()
        .max_by_key(similarity)
        .filter(|known| similarity(known) >= 60)
}

/// Matches a shell pattern, with `*`, `?` and `[a-z]`.
pub fn glob_matches(pattern: &str, text: &str) -> bool {
    // Compare the literal prefix first, for speed. A kernel has thousands of module aliases, and
    // nearly all of them differ from a device's alias before the first wildcard.
    let literal = pattern.split(['*', '?', '[']).next().unwrap_or_default();
    text.starts_with(literal)
        && glob::Pattern::new(&pattern.replace("**", "*"))
            .is_ok_and(|pattern| pattern.matches(text))
}

/// Appends `lines` to a file's contents, first adding a final newline if the file lacks one.
pub fn appended(existing: &[u8], lines: &str) -> Vec<u8> {
    let lacks_newline = existing.last().is_some_and(|&last| last != b'\n');
    [
        existing,
        if lacks_newline { b"\n" } else { b"" },
        lines.as_bytes(),
    ]
    .concat()
}

pub const MAX_MISTAKES_SHOWN: usize = 50;

/// Formats a single mistake unchanged, or several as a list that is short enough for a console.
pub fn mistakes(all: &[String]) -> String {
    first_mistakes(all, all.len())
}

/// Like `mistakes`, for a caller that kept only the first few of `count` mistakes.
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
    fn the_error_names_the_format_of_a_file_that_is_not_utf8() {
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
    fn a_cause_keeps_its_lines_and_no_other_control_character() {
        let cause = shorten_lines("2 mistakes:\r\n  a\x1b[J\n\n  b\rc and more", 26);
        assert_eq!(cause, "2 mistakes:\na [J\nb c");
        assert_eq!(one_line(&cause), "2 mistakes: a [J; b c");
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
