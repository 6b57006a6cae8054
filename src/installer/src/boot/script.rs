//! Writes Typhoon's `/opt/installer` script, and parses it without running it. The script is the
//! only source of the disk, the version and the URL of the installed system's config. Only the few
//! commands that Typhoon uses are supported.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use glowplug_agent::systemd::units::BINARY_LINK;
use glowplug_base::text::{self, shell_quote};

use crate::install::options::InstallArgs;
use crate::install::overrides::Overrides;

/// What the machine does when the install boot ends.
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum After {
    Reboot,
    Poweroff,
    Halt,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Script {
    /// flatcar-install's flags, with each downloaded file replaced by its URL.
    pub flags: Vec<String>,
    pub after: After,
}

/// Parses any script that `write` produces, including one for a live image, which may end in
/// `systemctl halt`.
pub fn parse_written(script: &str) -> Result<Script> {
    parse(&script.replacen("systemctl halt\n", "", 1))
}

pub fn parse(script: &str) -> Result<Script> {
    let mut downloads = Vec::new();
    let (mut flags, mut after) = (None, None);
    for (line, words) in commands(script)? {
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let program = words[0].rsplit('/').next().unwrap_or_default();
        let mut interpret = || {
            ensure!(after.is_none(), "nothing can follow the reboot");
            match (program, &words[1..]) {
                ("set", _) | ("udevadm", ["settle"]) | ("sync", []) => {}
                ("curl", arguments) if flags.is_none() => downloads.push(download(arguments)?),
                ("flatcar-install", arguments) | ("glowplug", ["install", arguments @ ..])
                    if flags.is_none() =>
                {
                    flags = Some(with_urls(arguments, &mut downloads)?)
                }
                ("systemctl", ["reboot"]) | ("reboot", []) => after = Some(After::Reboot),
                ("systemctl", ["poweroff"]) | ("poweroff", []) => after = Some(After::Poweroff),
                _ => bail!(
                    "the command `{}` cannot be honoured, as there is no shell here; use a snippet, or Flatcar's own PXE image",
                    text::excerpt(program)
                ),
            }
            Ok(())
        };
        interpret().with_context(|| format!("line {line}"))?;
    }
    Ok(Script {
        flags: flags.context("it does not run flatcar-install")?,
        after: after.unwrap_or(After::Halt),
    })
}

/// Returns a script that runs an install with `options`. Only the options that a cluster file can
/// set are included. The script runs flatcar-install, unless `overrides` or `--os` require
/// glowplug.
pub fn write(options: &InstallArgs, overrides: Option<&Overrides>, after: Option<After>) -> String {
    const CONFIG: &str = "ignition.json";
    let release = &options.release;
    let mut flags = Vec::new();
    let mut add = |flag: &str, value: Option<&str>| {
        flags.extend(value.map(|value| format!("{flag} {}", shell_quote(value))));
    };
    add("--os", release.os.as_deref());
    add("-d", options.disk.as_deref());
    add("--root-mirror", options.root_mirror.as_deref());
    add("-B", release.board.as_deref());
    add("-C", release.channel.as_deref());
    add("-V", release.os_version.as_deref());
    add("-o", release.oem.as_deref());
    add("-b", release.base_url.as_deref());
    for snippet in &options.snippet {
        add("--snippet", Some(snippet));
    }
    for label in &options.keep_partition {
        // The flag and its value form one word, because a label may start with a dash.
        flags.push(shell_quote(&format!("--keep-partition={label}")));
    }
    flags.extend(options.ignition.as_ref().map(|_| format!("-i {CONFIG}")));
    flags.extend(
        overrides
            .iter()
            .flat_map(|overrides| &overrides.flags)
            .map(|flag| shell_quote(flag)),
    );

    let mut script = "#!/bin/bash -ex\n".to_owned();
    if let Some(url) = &options.ignition {
        script += &format!("curl --fail --retry 10 \"{url}\" -o {CONFIG}\n");
    }
    script += &match (overrides, &release.os) {
        (None, None) => "flatcar-install".to_owned(),
        _ => format!("{BINARY_LINK} install"),
    };
    script.extend(flags.iter().map(|flag| format!(" \\\n  {flag}")));
    script += "\nudevadm settle\n";
    script += match after {
        Some(After::Reboot) => "systemctl reboot\n",
        Some(After::Poweroff) => "systemctl poweroff\n",
        Some(After::Halt) => "systemctl halt\n",
        None => "",
    };
    script
}

/// Parses a script's flags into install options.
pub fn options(flags: &[String]) -> Result<InstallArgs> {
    let args = Overrides::parse(flags.to_vec(), &[])?.args;
    // flatcar-install ignores extra words, but after --keep-partition such a word may be a label
    // that the user meant to keep.
    ensure!(
        args.ignored.is_empty() || args.keep_partition.is_empty(),
        "the profile gives flatcar-install a word that belongs to no flag; give --keep-partition once for each label"
    );
    Ok(args)
}

/// Returns the file that a curl command saves, and the URL that it downloads.
fn download(arguments: &[&str]) -> Result<(String, String)> {
    let (mut file, mut url) = (None, None);
    let mut arguments = arguments.iter().copied();
    while let Some(argument) = arguments.next() {
        match argument {
            "-o" | "--output" => file = arguments.next(),
            "--retry" | "--retry-delay" | "--retry-max-time" => drop(arguments.next()),
            "--fail"
            | "--silent"
            | "--show-error"
            | "--location"
            | "--retry-connrefused"
            | "--retry-all-errors" => {}
            _ if argument
                .strip_prefix('-')
                .is_some_and(|letters| letters.chars().all(|letter| "fsSL".contains(letter))) => {}
            _ if argument.starts_with('-') => bail!(
                "curl's option {} cannot be honoured",
                text::excerpt(argument.split(['=', ':']).next().unwrap_or_default())
            ),
            _ => ensure!(
                url.replace(argument).is_none(),
                "curl is given more than one URL"
            ),
        }
    }
    let (file, url) = file.zip(url).context("curl needs a URL and -o FILE")?;
    // Like curl, assume HTTP if the URL has no scheme.
    Ok((
        file.to_owned(),
        if url.contains("://") {
            url.to_owned()
        } else {
            format!("http://{url}")
        },
    ))
}

fn with_urls(arguments: &[&str], downloads: &mut Vec<(String, String)>) -> Result<Vec<String>> {
    let mut take = |word: &str| match downloads.iter().position(|(file, _)| file == word) {
        Some(index) => downloads.remove(index).1,
        None => word.to_owned(),
    };
    let flags = arguments.iter().map(|word| take(word)).collect();
    if let Some((file, _)) = downloads.first() {
        bail!(
            "{} is downloaded, but not given to flatcar-install",
            text::excerpt(file)
        );
    }
    Ok(flags)
}

/// Splits a script into commands, each with its first line's number and its words. Anything that a
/// shell would expand or redirect is refused.
fn commands(script: &str) -> Result<Vec<(usize, Vec<String>)>> {
    let script = format!("{}\n", script.replace("\r\n", "\n"));
    let mut letters = script.chars();
    let mut commands = Vec::new();
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let (mut line, mut first_line, mut in_comment) = (1, 1, false);
    while let Some(letter) = letters.next() {
        line += usize::from(letter == '\n');
        match (quote, letter) {
            (None, '\n') => {
                words.extend(word.take());
                commands
                    .extend((!words.is_empty()).then(|| (first_line, std::mem::take(&mut words))));
                (first_line, in_comment) = (line, false);
            }
            _ if in_comment => {}
            (None, '#') if word.is_none() => in_comment = true,
            (None, ' ' | '\t') => words.extend(word.take()),
            (None, '"' | '\'') => (quote, _) = (Some(letter), word.get_or_insert_default()),
            (Some(open), _) if open == letter => quote = None,
            (None | Some('"'), '\\') => match letters.next() {
                Some('\n') | None => line += 1,
                Some(escaped) if quote.is_none() || "$`\"\\".contains(escaped) => {
                    word.get_or_insert_default().push(escaped)
                }
                Some(other) => word.get_or_insert_default().extend(['\\', other]),
            },
            (None | Some('"'), '$' | '`')
            | (None, ';' | '&' | '|' | '<' | '>' | '(' | ')' | '*') => {
                bail!(
                    "line {line}: `{letter}` needs a shell, and there is none here; write the value out, or use Flatcar's own PXE image"
                )
            }
            _ => word.get_or_insert_default().push(letter),
        }
    }
    ensure!(quote.is_none(), "line {first_line}: a quote is not closed");
    ensure!(
        words.is_empty() && word.is_none(),
        "line {first_line}: the last command ends in a backslash"
    );
    Ok(commands)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRIPT: &str = "#!/bin/bash -ex\ncurl --retry 10 \"http://m:8080/ignition?mac=52:54:00:AA:bb:cc&os=installed\" -o ignition.json\n\
        flatcar-install \\\n  -d /dev/sda \\\n  -C stable \\\n  -V 4459.2.1 \\\n   \\\n  -b http://m:8080/assets/flatcar \\\n  -i ignition.json\n\
        udevadm settle # it's quick\nsystemctl reboot";

    #[test]
    fn reads_typhoons_flags_and_url_with_either_line_end() {
        let flags = "-d /dev/sda -C stable -V 4459.2.1 -b http://m:8080/assets/flatcar -i http://m:8080/ignition?mac=52:54:00:AA:bb:cc&os=installed";
        for script in [SCRIPT.to_owned(), SCRIPT.replace('\n', "\r\n")] {
            assert_eq!(
                parse(&script).unwrap(),
                Script {
                    flags: flags.split(' ').map(String::from).collect(),
                    after: After::Reboot
                }
            );
        }
    }

    #[test]
    fn a_written_script_reads_back_as_the_same_options() {
        let mut args = InstallArgs {
            disk: Some("model=it's big,size>1T".into()),
            ignition: Some("http://m/ignition?mac=1&os=installed".into()),
            snippet: vec!["/a b".into(), "/c".into()],
            ..InstallArgs::default()
        };
        args.release.channel = Some("lts".into());
        args.release.oem = Some("ami".into());
        let read = parse(&write(&args, None, Some(After::Poweroff))).unwrap();
        assert_eq!(
            format!("{:?}", options(&read.flags).unwrap()),
            format!("{args:?}")
        );
        assert_eq!(read.after, After::Poweroff);
    }

    #[test]
    fn nothing_else_is_silently_ignored() {
        for (from, to, cause) in [
            (
                "udevadm settle",
                "wipefs -a /dev/sdb",
                "line 10: the command `wipefs`",
            ),
            ("/dev/sda", "$(pick-disk)", "line 4: `$`"),
            ("udevadm settle", "udevadm settle; rm x", "`;`"),
            ("--retry 10", "-H 'Authorization: secret'", "option -H"),
            ("-i ignition.json", "", "ignition.json is downloaded, but"),
            (
                "udevadm settle",
                "flatcar-install -d /dev/sdb",
                "`flatcar-install`",
            ),
            ("-C stable", "-C \"stable", "not closed"),
        ] {
            let error = format!("{:#}", parse(&SCRIPT.replace(from, to)).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
