//! Parses a unit file as Ignition does with go-systemd, which refuses some files that systemd
//! accepts.

use anyhow::{Context, Result, anyhow, ensure};

const MAX_LINE: usize = 2048;
const BUFFER: usize = 4096;

/// Returns whether the unit has a setting under `[Install]`.
pub fn has_install_section(contents: &str) -> Result<bool> {
    let mut reader = Reader {
        text: contents,
        position: 0,
        buffered_to: 0,
        next_break: 0,
        step_start: 0,
    };
    reader.read().map_err(|error| {
        let line = contents[..reader.step_start].split('\n').count();
        let hint = if contents.contains("\\\r\n") {
            "; a \\ cannot continue a line that ends in CRLF"
        } else {
            ""
        };
        anyhow!("Ignition cannot read line {line} of this unit: {error}{hint}")
    })
}

/// A parser that models go-systemd's read buffer. go-systemd refuses a long line only if 2048 bytes
/// of it are buffered when a parsing step starts. Other long lines are accepted and work, so this
/// parser must accept them too.
struct Reader<'a> {
    text: &'a str,
    position: usize,
    buffered_to: usize,
    next_break: usize,
    step_start: usize,
}

impl<'a> Reader<'a> {
    fn read(&mut self) -> Result<bool> {
        let (mut section, mut has_install) = (None, false);
        loop {
            self.start_step()?;
            match self.next_char() {
                None => return Ok(has_install),
                Some('[') => section = Some(self.section()?),
                Some('#' | ';') => {
                    self.start_step()?;
                    let continues = |line: &str| line.ends_with('\\') || line.ends_with("\\ ");
                    while continues(self.line()) {}
                }
                Some(first) if section.is_some() && !first.is_whitespace() => {
                    self.position -= first.len_utf8();
                    self.setting()?;
                    has_install |= section == Some("Install");
                }
                Some(_) => {}
            }
        }
    }

    fn section(&mut self) -> Result<&'a str> {
        self.start_step()?;
        let name = self
            .read_through(b']')
            .strip_suffix(']')
            .context("its [ is never closed")?;
        self.start_step()?;
        ensure!(
            self.line().trim().is_empty(),
            "nothing may follow a section's name, not even a comment"
        );
        Ok(name)
    }

    fn setting(&mut self) -> Result<()> {
        self.start_step()?;
        let name_end = std::iter::from_fn(|| self.next_char())
            .find(|character| matches!(character, '=' | '\n' | '\r'));
        ensure!(
            name_end == Some('='),
            "each line of a section must be KEY=VALUE"
        );
        loop {
            self.start_step()?;
            if !self.line().ends_with('\\') {
                return Ok(());
            }
        }
    }

    fn start_step(&mut self) -> Result<()> {
        self.step_start = self.position;
        if self.next_break <= self.position {
            let rest = &self.text[self.position..];
            self.next_break = self.position + rest.find(['\r', '\n']).unwrap_or(rest.len());
        }
        ensure!(
            self.next_break.min(self.buffered_to) - self.position < MAX_LINE,
            "it is over the limit of {MAX_LINE} bytes; break it with a \\"
        );
        Ok(())
    }

    fn fill(&mut self) {
        self.buffered_to = self.text.len().min(self.position + BUFFER);
    }

    fn next_char(&mut self) -> Option<char> {
        let character = self.text[self.position..].chars().next()?;
        if self.position + character.len_utf8() > self.buffered_to {
            self.fill();
        }
        self.position += character.len_utf8();
        Some(character)
    }

    /// Reads up to and including the byte `last`, or to the end of the text if that byte is
    /// missing.
    fn read_through(&mut self, last: u8) -> &'a str {
        let rest = &self.text[self.position..];
        let taken = rest
            .bytes()
            .position(|byte| byte == last)
            .map_or(rest, |index| &rest[..=index]);
        let end = self.position + taken.len();
        while self.buffered_to < end {
            if self.buffered_to - self.position == BUFFER {
                self.position = self.buffered_to;
            }
            self.fill();
        }
        self.position = end;
        taken
    }

    /// Reads one line without its final line break. The carriage return of a CRLF is kept.
    fn line(&mut self) -> &'a str {
        let line = self.read_through(b'\n');
        line.strip_suffix(['\n', '\r']).unwrap_or(line)
    }
}
