//! The command `glowplug install`, which also runs when the binary is called `flatcar-install`.

use std::path::{Path, PathBuf};

use clap::ArgMatches;
use tracing::warn;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{Fetcher, GaveUp, Location, NoSuchHost};
use glowplug_base::sys::cmdline;
use glowplug_installer::boot::arguments;
use glowplug_installer::disk::inventory::Machine;
use glowplug_installer::install::download::Download;
use glowplug_installer::install::options::{Install, InstallArgs, Source};
use glowplug_installer::install::overrides::Overrides;
use glowplug_installer::install::{self, Outcome, report};

use super::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// Install one machine as this cluster file describes it; other flags override the file
    #[arg(long, value_name = "FILE", requires = "machine")]
    cluster: Option<PathBuf>,
    /// With --cluster, the name of the machine to install
    #[arg(long, value_name = "NAME", requires = "cluster")]
    machine: Option<String>,
    #[command(flatten)]
    options: InstallArgs,
}

/// Runs the install. `matches` shows which of `args` were actually given on the command line.
pub fn run(args: &Args, matches: ArgMatches, is_flatcar_install: bool) -> Result<(), Failure> {
    let (Some(path), Some(name)) = (&args.cluster, &args.machine) else {
        return with_reporting(&args.options, || {
            install_from_flags(&args.options, is_flatcar_install)
        });
    };
    let prepared = Overrides::of_matches(matches, Vec::new(), &[])
        .and_then(|overrides| glowplug_provision::install::prepare(path, name, &overrides))
        .map_err(Refused)?;
    with_reporting(&prepared.args, || {
        write_disk(&Machine::this(), &prepared.fetcher, &prepared.install)
    })
}

fn with_reporting(
    args: &InstallArgs,
    work: impl FnOnce() -> Result<(), Failure>,
) -> Result<(), Failure> {
    if let Some(url) = &args.report {
        report::listen(args.install_id.clone());
        report::start(url.clone());
    }
    work().inspect_err(|failure| _ = install::report_end(Err(failure)))
}

fn install_from_flags(args: &InstallArgs, is_flatcar_install: bool) -> Result<(), Failure> {
    if !args.ignored.is_empty() {
        warn!(
            "ignoring {} argument(s) that belong to no flag",
            args.ignored.len()
        );
    }
    if args.ignition.as_deref() == Some("") {
        warn!("-i is empty, so no Ignition config is placed");
    }
    if args.download_only && args.image.is_some() {
        warn!("-D downloads the release, so -f is ignored");
    }
    // The flatcar-install script's -y works offline, so under that name a dry run does not wait for
    // the network.
    let may_be_offline = is_flatcar_install && args.dry_run;
    let mut network = args.network.clone();
    if may_be_offline {
        network.timeout = 0;
    }
    let fetcher = network.fetcher().map_err(Refused)?;
    let machine = Machine::this();
    let source = args.source(|path| machine.read(path)).map_err(Refused)?;
    let outcome = if args.download_only {
        download(&fetcher, &source, args.dry_run)
    } else {
        let mut install = args.install(source).map_err(Refused)?;
        install.is_unattended |=
            arguments::is_network_boot(&cmdline::split(&machine.read("proc/cmdline")));
        write_disk(&machine, &fetcher, &install)
    };
    match outcome {
        Err(Refused(error))
            if may_be_offline && (error.is::<GaveUp>() || error.is::<NoSuchHost>()) =>
        {
            warn!("the image was not checked: {error:#}");
            Ok(())
        }
        other => other,
    }
}

fn download(fetcher: &Fetcher, source: &Source, dry_run: bool) -> Result<(), Failure> {
    if dry_run {
        print_settings(source, None);
    }
    let download = Download::plan(fetcher, source, Path::new("")).map_err(Refused)?;
    if dry_run {
        print(format_args!(
            "Download:   {} as {}\n",
            download.location,
            download.path.display()
        ));
        return Ok(());
    }
    let path = download.fetch().map_err(Refused)?.save().map_err(Failed)?;
    print(format_args!(
        "Success! {} is downloaded and verified\n",
        path.display()
    ));
    Ok(())
}

fn write_disk(machine: &Machine, fetcher: &Fetcher, settings: &Install) -> Result<(), Failure> {
    if settings.dry_run {
        print_settings(&settings.source, Some(settings));
    }
    let outcome = install::run(machine, fetcher, settings)?;
    install::report_end(Ok(&outcome));
    match outcome {
        Outcome::Planned(plan) => print(plan),
        Outcome::Kept { message, .. } | Outcome::Installed(message) => {
            print(format_args!("{message}\n"))
        }
    }
    Ok(())
}

/// Prints the settings with the names that `flatcar-install -y` uses.
fn print_settings(source: &Source, install: Option<&Install>) {
    let to_text = |location: Option<&Location>| location.map(Location::to_string);
    let release = &source.release;
    let settings = [
        ("VERSION", Some(release.version.clone())),
        ("BOARD", Some(release.board.clone())),
        ("CHANNEL", Some(release.channel.clone())),
        ("OEM", release.oem.clone()),
        (
            "CLOUD",
            to_text(install.and_then(|install| install.cloud_config.as_ref())),
        ),
        (
            "IGNITION",
            to_text(install.and_then(|install| install.ignition.as_ref())),
        ),
        ("BASEURL", to_text(Some(&release.base))),
        ("KEYFILE", to_text(source.key.as_ref())),
        ("IMAGE", to_text(source.image.as_ref())),
    ];
    for (name, value) in settings {
        print(format_args!(
            "{:<12}{}\n",
            format!("{name}:"),
            value.as_deref().unwrap_or("(none)")
        ));
    }
}
