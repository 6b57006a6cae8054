//! `glowplug install`, and `flatcar-install`.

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
    /// Run the install that this cluster file gives one machine; other flags beat the file
    #[arg(long, value_name = "FILE", requires = "machine")]
    cluster: Option<PathBuf>,
    /// With --cluster, that machine's name
    #[arg(long, value_name = "NAME", requires = "cluster")]
    machine: Option<String>,
    #[command(flatten)]
    options: InstallArgs,
}

/// `given` tells which of `args` were on the command line.
pub fn run(args: &Args, given: ArgMatches, as_script: bool) -> Result<(), Failure> {
    let (Some(path), Some(name)) = (&args.cluster, &args.machine) else {
        return reported(&args.options, || perform(&args.options, as_script));
    };
    let own = Overrides::of_matches(given, Vec::new(), &[])
        .and_then(|given| glowplug_provision::install::prepare(path, name, &given))
        .map_err(Refused)?;
    reported(&own.args, || {
        write_disk(&Machine::this(), &own.fetcher, &own.install)
    })
}

fn reported(args: &InstallArgs, work: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    if let Some(url) = &args.report {
        report::listen(args.install_id.clone());
        report::start(url.clone());
    }
    work().inspect_err(|failure| _ = install::report_end(Err(failure)))
}

fn perform(args: &InstallArgs, as_script: bool) -> Result<(), Failure> {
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
    // The script's -y needs no network, so under its name a dry run does not wait for one.
    let may_be_offline = as_script && args.dry_run;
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

/// The settings under the names that the script's -y gives them.
fn print_settings(source: &Source, install: Option<&Install>) {
    let shown = |location: Option<&Location>| location.map(Location::to_string);
    let release = &source.release;
    let settings = [
        ("VERSION", Some(release.version.clone())),
        ("BOARD", Some(release.board.clone())),
        ("CHANNEL", Some(release.channel.clone())),
        ("OEM", release.oem.clone()),
        (
            "CLOUD",
            shown(install.and_then(|install| install.cloud_config.as_ref())),
        ),
        (
            "IGNITION",
            shown(install.and_then(|install| install.ignition.as_ref())),
        ),
        ("BASEURL", shown(Some(&release.base))),
        ("KEYFILE", shown(source.key.as_ref())),
        ("IMAGE", shown(source.image.as_ref())),
    ];
    for (name, value) in settings {
        print(format_args!(
            "{:<12}{}\n",
            format!("{name}:"),
            value.as_deref().unwrap_or("(none)")
        ));
    }
}
