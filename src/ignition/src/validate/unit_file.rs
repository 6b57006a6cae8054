//! Reads a unit file as Ignition does, with go-systemd, which refuses some that systemd would take.

use anyhow::{Context, Result, anyhow, ensure};

const MAX_LINE: usize = 2048;
const BUFFER: usize = 4096;

/// Whether the unit has a setting under `[Install]`.
pub fn has_install_section(contents: &str) -> Result<bool> {
    let mut reader = Reader {
        text: contents,
        at: 0,
        buffered_to: 0,
        next_break: 0,
        step_start: 0,
    };
    reader.read().map_err(|error| {
        let line = contents[..reader.step_start].split('\n').count();
        let hint = if contents.contains("\\\r\n") {
            "; a \\ continues no line that ends in CRLF"
        } else {
            ""
        };
        anyhow!("Ignition cannot read line {line} of this unit: {error}{hint}")
    })
}

/// go-systemd sees a long line only if 2048 bytes of it are in its buffer as a step starts. Others
/// pass, and work, so the buffer is followed here.
struct Reader<'a> {
    text: &'a str,
    at: usize,
    buffered_to: usize,
    next_break: usize,
    step_start: usize,
}

impl<'a> Reader<'a> {
    fn read(&mut self) -> Result<bool> {
        let (mut section, mut has_install) = (None, false);
        loop {
            self.start_step()?;
            match self.letter() {
                None => return Ok(has_install),
                Some('[') => section = Some(self.section()?),
                Some('#' | ';') => {
                    self.start_step()?;
                    let continues = |line: &str| line.ends_with('\\') || line.ends_with("\\ ");
                    while continues(self.line()) {}
                }
                Some(first) if section.is_some() && !first.is_whitespace() => {
                    self.at -= first.len_utf8();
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
            .through(b']')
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
        let name_end =
            std::iter::from_fn(|| self.letter()).find(|letter| matches!(letter, '=' | '\n' | '\r'));
        ensure!(name_end == Some('='), "each line of a section is KEY=VALUE");
        loop {
            self.start_step()?;
            if !self.line().ends_with('\\') {
                return Ok(());
            }
        }
    }

    fn start_step(&mut self) -> Result<()> {
        self.step_start = self.at;
        if self.next_break <= self.at {
            let rest = &self.text[self.at..];
            self.next_break = self.at + rest.find(['\r', '\n']).unwrap_or(rest.len());
        }
        ensure!(
            self.next_break.min(self.buffered_to) - self.at < MAX_LINE,
            "it is over the limit of {MAX_LINE} bytes; break it with a \\"
        );
        Ok(())
    }

    fn fill(&mut self) {
        self.buffered_to = self.text.len().min(self.at + BUFFER);
    }

    fn letter(&mut self) -> Option<char> {
        let letter = self.text[self.at..].chars().next()?;
        if self.at + letter.len_utf8() > self.buffered_to {
            self.fill();
        }
        self.at += letter.len_utf8();
        Some(letter)
    }

    /// The text up to and with `last`, or else all the rest.
    fn through(&mut self, last: u8) -> &'a str {
        let rest = &self.text[self.at..];
        let taken = rest
            .bytes()
            .position(|byte| byte == last)
            .map_or(rest, |place| &rest[..=place]);
        let end = self.at + taken.len();
        while self.buffered_to < end {
            if self.buffered_to - self.at == BUFFER {
                self.at = self.buffered_to;
            }
            self.fill();
        }
        self.at = end;
        taken
    }

    /// The carriage return of a CRLF stays.
    fn line(&mut self) -> &'a str {
        let line = self.through(b'\n');
        line.strip_suffix(['\n', '\r']).unwrap_or(line)
    }
}
