//! Reads the variables that a GRUB script sets, for a first boot that skips GRUB. A script that does
//! anything else is refused, because only GRUB could run it.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use glowplug_base::text;

/// The condition that glowplug puts around Flatcar's first-boot arguments.
pub const IF_FIRST_BOOT: &str = "if [ -f \"($root)/flatcar/first_boot\" ]; then";
/// No kernel takes a longer command line, and a script could double a value on every line.
const MAX_VALUE_BYTES: usize = 4096;

#[derive(Default)]
pub struct Variables(HashMap<String, String>);

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

impl Variables {
    /// Returns an empty text for a variable that is not set, as GRUB does.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn set(&mut self, name: &str, value: String) {
        self.0.insert(name.to_owned(), value);
    }

    pub fn source(&mut self, script: &[u8]) -> Result<()> {
        for (number, line) in (1..).zip(text::decode(script)?.lines().map(str::trim)) {
            if line.starts_with('#') || ["", IF_FIRST_BOOT, "fi"].contains(&line) {
                continue;
            }
            let assignment = line.strip_prefix("set ").unwrap_or(line).split_once('=');
            let assignment = assignment.filter(|(name, _)| name.chars().all(is_in_name));
            let (name, value) = assignment
                .and_then(|(name, value)| Some((name, self.expand(value).ok()?)))
                .with_context(|| format!("line {number} is more than a plain assignment"))?;
            self.set(name, value);
        }
        Ok(())
    }

    /// Removes the double quotes from one word, and replaces its variables.
    fn expand(&self, word: &str) -> Result<String> {
        let (mut value, mut letters, mut is_quoted) =
            (String::new(), word.chars().peekable(), false);
        while let Some(letter) = letters.next() {
            match letter {
                '"' => is_quoted = !is_quoted,
                '\\' if letters.next_if_eq(&'$').is_some() => value.push('$'),
                '$' => {
                    let has_braces = letters.next_if_eq(&'{').is_some();
                    let name = std::iter::from_fn(|| letters.next_if(|&next| is_in_name(next)));
                    // GRUB sets some variables itself, so an unknown one may not be empty.
                    value += self
                        .0
                        .get(&String::from_iter(name))
                        .context("unknown variable")?;
                    if has_braces {
                        letters.next_if_eq(&'}').context("unclosed brace")?;
                    }
                }
                '\\' | '\'' => bail!("another kind of quoting"),
                _ if is_quoted || is_in_name(letter) || "=,.:/-+".contains(letter) => {
                    value.push(letter)
                }
                _ => bail!("more than one word"),
            }
            if value.len() > MAX_VALUE_BYTES {
                bail!("too long");
            }
        }
        (!is_quoted).then_some(value).context("unclosed quote")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value_after(script: &str) -> Option<String> {
        let mut variables = Variables::default();
        variables.set("a", "old".to_owned());
        (variables.source(script.as_bytes()).ok()).map(|()| variables.get("a").to_owned())
    }

    #[test]
    fn assignments_are_followed_and_everything_else_is_refused() {
        let first_boot = format!("# note\r\n{IF_FIRST_BOOT}\n  set a=\"$a x=\\$y;z\"\nfi\n");
        assert_eq!(value_after(&first_boot).unwrap(), "old x=$y;z");
        assert_eq!(
            value_after("b=ttyS1,9600\nset a=\"${b}n8\"").unwrap(),
            "ttyS1,9600n8"
        );
        for script in [
            "serial --unit=0",
            "if [ x = y ]; then\nset a=1\nfi",
            "set a=1; reboot",
            "set a=1 b=2",
            "set a=\"$grub_cpu\"",
            "set a='1'",
            "set a=\"1",
            "set a=${a",
            &"set a=$a$a\n".repeat(99),
        ] {
            assert_eq!(value_after(script), None, "{script}");
        }
    }
}
