//! Applies the install options from one source over those from another.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches};

use super::options::{InstallArgs, InstallCommand};

pub static COMMAND: LazyLock<clap::Command> = LazyLock::new(InstallCommand::command);
const CONTEXT: &str = "the install's options";

/// Install options that remember which of them were set explicitly, so that a lower-priority source
/// can supply the rest.
pub struct Overrides {
    pub args: InstallArgs,
    /// The flags as they were written and in the same order, for a script to pass on.
    pub flags: Vec<String>,
    /// The values of `args` without the defaults.
    explicit: ArgMatches,
}

impl Overrides {
    /// Parses `flags`. A switch whose long name is in `switched_off` counts as explicitly set,
    /// although it is not in `flags`.
    pub fn parse(flags: Vec<String>, switched_off: &[String]) -> Result<Self> {
        let line = ["install"]
            .into_iter()
            .chain(flags.iter().map(String::as_str));
        let parsed = COMMAND.clone().try_get_matches_from(line);
        let explicit = parsed.map_err(first_paragraph).context(CONTEXT)?;
        Self::of_matches(explicit, flags, switched_off)
    }

    /// Builds the overrides from a command line that clap has already parsed.
    pub fn of_matches(
        mut explicit: ArgMatches,
        flags: Vec<String>,
        switched_off: &[String],
    ) -> Result<Self> {
        let args = InstallArgs::from_arg_matches(&explicit)?;
        for option in COMMAND.get_arguments() {
            let id = option.get_id().as_str();
            let is_off = switched_off
                .iter()
                .any(|off| option.get_long() == Some(off));
            if explicit.value_source(id) != Some(ValueSource::CommandLine) && !is_off {
                explicit.try_clear_id(id)?;
            }
        }
        Ok(Self {
            args,
            flags,
            explicit,
        })
    }

    /// Applies these options over `lower`. Explicit values win, but lists are concatenated, so that
    /// no protection in `lower` is dropped.
    pub fn over(&self, mut lower: InstallArgs) -> Result<InstallArgs> {
        if self.args.disk.is_some() {
            // An -s in `lower` would otherwise override the disk that is named here.
            (lower.smallest, lower.include_majors, lower.exclude_majors) = (false, None, None);
        }
        let upper = &self.args;
        let mut args = lower.clone();
        args.update_from_arg_matches(&self.explicit)?;
        if let (Some(earlier), Some(later)) = (&lower.exclude_majors, &upper.exclude_majors) {
            args.exclude_majors = Some(format!("{earlier},{later}"));
        }
        args.keep_partition = [&lower.keep_partition[..], &upper.keep_partition].concat();
        args.keep_number = [&lower.keep_number[..], &upper.keep_number].concat();
        args.first_boot_arg = [&lower.first_boot_arg[..], &upper.first_boot_arg].concat();
        args.snippet = [&lower.snippet[..], &upper.snippet].concat();
        args.kernel_arg = [&lower.kernel_arg[..], &upper.kernel_arg].concat();
        args.network.ca_file = [&lower.network.ca_file[..], &upper.network.ca_file].concat();
        check_one_image(&args, lower.image_url.is_some()).context(CONTEXT)?;
        Ok(args)
    }
}

/// Rejects options that conflict across the two sources. Clap has checked each source only by
/// itself.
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

    /// This test covers every option, so a newly added option must follow the rule too.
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
            let combined = parse(&both[1..])
                .unwrap()
                .over(parse(&both[..1]).unwrap().args);
            assert_eq!(
                shown(combined),
                shown(parse(&both).map(|both| both.args)),
                "{both:?}"
            );
        }
    }
}
