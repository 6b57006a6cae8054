//! Configures GRUB to use the same consoles as the kernel.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};

use crate::disk::volume::Volume;

/// The files that may hold the console markers. Older images have them in grub.cfg.
const PATHS: [&str; 2] = ["/grub2/console.cfg", "/grub2/grub.cfg"];
const START: &str = "# CONSOLE-SETTINGS-START\n";
const END: &str = "# CONSOLE-SETTINGS-END";

/// Returns the GRUB commands that match the `console=` entries in `arguments`.
pub fn commands(arguments: &[String]) -> Vec<String> {
    let (mut commands, mut terminals) = (Vec::new(), BTreeSet::new());
    for console in arguments
        .iter()
        .filter_map(|argument| argument.strip_prefix("console="))
    {
        let serial = serial(console);
        terminals.insert(if serial.is_some() {
            "serial"
        } else {
            "console"
        });
        commands.extend(serial);
    }
    let terminals = Vec::from_iter(terminals).join(" ");
    let directions = ["input", "output"].iter().filter(|_| !terminals.is_empty());
    commands.extend(directions.map(|direction| format!("terminal_{direction} {terminals}")));
    commands
}

/// Translates a kernel console such as `ttyS0,115200n8` into GRUB's `serial` command. Flow control
/// is dropped because GRUB has none.
fn serial(console: &str) -> Option<String> {
    let (device, options) = console.split_once(',').unwrap_or((console, "9600"));
    let unit: u8 = device
        .strip_prefix("ttyS")
        .or(device.strip_prefix("ttyAMA"))?
        .parse()
        .ok()?;
    let (speed, rest) = options.split_at(
        options
            .find(|letter: char| !letter.is_ascii_digit())
            .unwrap_or(options.len()),
    );
    let (speed, mut rest) = (speed.parse::<u32>().ok()?, rest.chars());
    let parity = match rest.next() {
        Some('o') => "odd",
        Some('e') => "even",
        _ => "no",
    };
    let word = rest
        .next()
        .filter(|bits| ('5'..='8').contains(bits))
        .unwrap_or('8');
    Some(format!(
        "serial --unit={unit} --speed={speed} --word={word} --parity={parity}"
    ))
}

pub fn place(boot: &Volume, commands: &[String]) -> Result<()> {
    let path = PATHS
        .map(Path::new)
        .into_iter()
        .find(|path| boot.exists(path));
    let path = path.context("the image has no grub2/grub.cfg")?;
    let text = String::from_utf8(boot.read(path)?.unwrap_or_default())?;
    let parts = text
        .split_once(START)
        .and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    let (before, after) = parts.with_context(|| {
        format!(
            "the image's {} has no markers for the console settings",
            path.display()
        )
    })?;
    let lines: String = commands
        .iter()
        .map(|command| format!("{command}\n"))
        .collect();
    boot.rewrite(
        path,
        format!("{before}{START}{lines}{END}{after}").as_bytes(),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn grub_gets_each_kind_of_console_once() {
        let commands = |line: &str| {
            super::commands(&Vec::from_iter(line.split(' ').map(String::from))).join("; ")
        };
        assert_eq!(commands("quiet xconsole=tty0"), "");
        assert_eq!(
            commands("console=ttyS1,115200e7r console=tty0 console=tty1"),
            "serial --unit=1 --speed=115200 --word=7 --parity=even; terminal_input console serial; terminal_output console serial"
        );
        assert!(commands("console=ttyAMA0").starts_with(
            "serial --unit=0 --speed=9600 --word=8 --parity=no; terminal_input serial;"
        ));
    }
}
