//! Lays one source's install options over another's.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches};

use super::options::{InstallArgs, InstallCommand};

pub static COMMAND: LazyLock<clap::Command> = LazyLock::new(InstallCommand::command);
const CONTEXT: &str = "the install's options";

/// Options that know which of them were given, and so can leave the others to a lower source.
pub struct Overrides {
    pub args: InstallArgs,
    /// As they were written and in that order, for a script to hand on.
    pub flags: Vec<String>,
    /// The values of `args` without the defaults.
    given: ArgMatches,
}

impl Overrides {
    /// A switch whose long name is in `switched_off` counts as given, though `flags` lacks it.
    pub fn parse(flags: Vec<String>, switched_off: &[String]) -> Result<Self> {
        let line = ["install"]
            .into_iter()
            .chain(flags.iter().map(String::as_str));
        let parsed = COMMAND.clone().try_get_matches_from(line);
        let given = parsed.map_err(first_paragraph).context(CONTEXT)?;
        Self::of_matches(given, flags, switched_off)
    }

    /// The same for a command line that has been parsed.
    pub fn of_matches(
        mut given: ArgMatches,
        flags: Vec<String>,
        switched_off: &[String],
    ) -> Result<Self> {
        let args = InstallArgs::from_arg_matches(&given)?;
        for option in COMMAND.get_arguments() {
            let id = option.get_id().as_str();
            let is_off = switched_off
                .iter()
                .any(|off| option.get_long() == Some(off));
            if given.value_source(id) != Some(ValueSource::CommandLine) && !is_off {
                given.try_clear_id(id)?;
            }
        }
        Ok(Self { args, flags, given })
    }

    /// What was given wins. Lists grow instead, so that no protection of `lower` is dropped.
    pub fn over(&self, mut lower: InstallArgs) -> Result<InstallArgs> {
        if self.args.disk.is_some() {
            // -s would beat the disk that is named.
            (lower.smallest, lower.include_majors, lower.exclude_majors) = (false, None, None);
        }
        let own = &self.args;
        let mut args = lower.clone();
        args.update_from_arg_matches(&self.given)?;
        if let (Some(earlier), Some(later)) = (&lower.exclude_majors, &own.exclude_majors) {
            args.exclude_majors = Some(format!("{earlier},{later}"));
        }
        args.keep_partition = [&lower.keep_partition[..], &own.keep_partition].concat();
        args.keep_number = [&lower.keep_number[..], &own.keep_number].concat();
        args.first_boot_arg = [&lower.first_boot_arg[..], &own.first_boot_arg].concat();
        args.snippet = [&lower.snippet[..], &own.snippet].concat();
        args.kernel_arg = [&lower.kernel_arg[..], &own.kernel_arg].concat();
        args.network.ca_file = [&lower.network.ca_file[..], &own.network.ca_file].concat();
        check_one_image(&args, lower.image_url.is_some()).context(CONTEXT)?;
        Ok(args)
    }
}

/// Clap has seen each source only by itself.
fn check_one_image(args: &InstallArgs, is_url_first: bool) -> Result<()> {
    const URL: &str = "--image-url <URL>";
    let other = match args.image_url {
        Some(_) if args.download_only => "--download-only",
        Some(_) if args.image.is_some() => "--image <FILE>",
        _ => return Ok(()),
    };
    let (first, second) = if is_url_first {
        (URL, other)
    } else {
        (other, URL)
    };
    bail!("the argument '{first}' cannot be used with '{second}'")
}

fn first_paragraph(error: clap::Error) -> anyhow::Error {
    let text = error.to_string();
    let first = text.split("\n\n").next().unwrap_or_default();
    anyhow!(first.replace("error: ", ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(flags: &[String]) -> Result<Overrides> {
        Overrides::parse(flags.to_vec(), &[])
    }

    fn flag(option: &clap::Arg, number: usize) -> Option<String> {
        let name = option.get_long()?;
        let value = match option.get_possible_values().get(number) {
            _ if !option.get_action().takes_values() => return Some(format!("--{name}")),
            Some(value) => value.get_name().to_owned(),
            None if name == "report" => format!("http://server/{number}"),
            None if name == "keep-number" => (number + 1).to_string(),
            None => number.to_string(),
        };
        Some(format!("--{name}={value}"))
    }

    #[test]
    fn the_defaults_are_claps() {
        assert_eq!(
            format!("{:?}", parse(&[]).unwrap().args),
            format!("{:?}", InstallArgs::default())
        );
    }

    /// This holds a new option to the rule too.
    #[test]
    fn two_sources_give_what_one_command_line_with_both_would() {
        let flags = |number| {
            COMMAND
                .get_arguments()
                .filter_map(move |option| flag(option, number))
        };
        for (lower, upper) in
            flags(1).flat_map(|lower| flags(0).map(move |upper| (lower.clone(), upper)))
        {
            let chooses_disk = |flag: &str| flag.contains("-majors") || flag == "--smallest";
            if chooses_disk(&lower) && (upper == "--disk=0" || upper == "--exclude-majors=0") {
                continue;
            }
            let both = [lower, upper];
            let shown = |args: Result<InstallArgs>| {
                format!("{:?}", args.map_err(|error| format!("{error:#}")))
            };
            let laid = parse(&both[1..])
                .unwrap()
                .over(parse(&both[..1]).unwrap().args);
            assert_eq!(
                shown(laid),
                shown(parse(&both).map(|both| both.args)),
                "{both:?}"
            );
        }
    }
}
