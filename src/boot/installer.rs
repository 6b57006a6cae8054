//! What PID 1's child does: drivers, network, clock, then `glowplug install`.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{info, warn};

use super::arguments::{self, Arguments};
use super::modules::Drivers;
use super::script::{self, After};
use super::{clock, inventory, profile};
use crate::disk::inventory::Machine;
use crate::disk::names;
use crate::failure::Failure::{self, Refused};
use crate::fetch::Fetcher;
use crate::install::options::{DiskChoice, Install};
use crate::install::{self, Outcome, report};
use crate::net::{self, Drivers as _, NetworkConfig};
use crate::sys::cmdline::{self, Parameter};
use crate::sys::{efivars, wait};

/// How long a disk may still take to appear once every driver has loaded.
const SPIN_UP: Duration = Duration::from_secs(30);
/// How long the list of disks must hold still before one is chosen from it.
const DISKS_QUIET: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Leave(After),
    /// There is something on the screen to be read.
    Stay,
}

pub fn run(line: &str) -> Result<Ending, Failure> {
    info!(
        "version {}, {:.1} s after the kernel started",
        env!("CARGO_PKG_VERSION"),
        clock::uptime().as_secs_f64()
    );
    clock::raise_to_build_date();
    let drivers = Drivers::start().map_err(Refused)?;
    // Their control devices exist only once they are loaded.
    ["loop", "dm_mod", "md_mod"]
        .iter()
        .for_each(|module| drivers.load(module));
    if efivars::is_uefi() {
        // Without it, -u is refused by name later.
        let _ = nix::mount::mount(
            Some("efivarfs"),
            efivars::FOLDER,
            Some("efivarfs"),
            nix::mount::MsFlags::empty(),
            None::<&str>,
        );
    }
    let refuse = |error| {
        // The report that follows an error should show the hardware.
        wait::until(Duration::from_secs(10), || drivers.are_settled());
        Refused(error)
    };
    let (arguments, network) = connect(line, &drivers).map_err(refuse)?;
    if arguments.is_inventory {
        let is_heard = inventory::run(&drivers);
        // The server then has the machine boot from its disk.
        let after = arguments.after.or(is_heard.then_some(After::Reboot));
        return Ok(after.map_or(Ending::Stay, Ending::Leave));
    }
    let (fetcher, settings, after) = prepare(&arguments, network, &drivers).map_err(refuse)?;
    let outcome = install::run(&Machine::this(), &fetcher, &settings)?;
    let is_heard = install::report_end(Ok(&outcome));
    Ok(ending(outcome, after, is_heard))
}

/// A server that has heard of a finished install has the machine boot from its disk.
fn ending(outcome: Outcome, after: Option<After>, is_heard: bool) -> Ending {
    match outcome {
        Outcome::Planned(plan) => {
            plan.lines().for_each(|line| info!("{line}"));
            after
                .filter(|&after| after != After::Reboot)
                .map_or(Ending::Stay, Ending::Leave)
        }
        Outcome::Kept {
            message,
            boots_next: false,
        } if !is_heard && after.is_none_or(|after| after == After::Reboot) => {
            warn!(
                "{message}; a reboot would come back here, so make the machine boot from its disk first"
            );
            Ending::Stay
        }
        Outcome::Kept { message, .. } | Outcome::Installed(message) => {
            clock::save();
            info!("{message}");
            Ending::Leave(after.unwrap_or(After::Reboot))
        }
    }
}

fn timeout(arguments: &Arguments) -> Duration {
    Duration::from_secs(arguments.install.args.network.timeout.into())
}

/// Reads the arguments, brings the network up, and sets the clock.
fn connect(line: &str, drivers: &Drivers) -> Result<(Arguments, NetworkConfig)> {
    let words = cmdline::split(line);
    let check = || {
        cmdline::check_length(line.len())?;
        let arguments = Arguments::parse(&words)?;
        anyhow::Ok((arguments::network(&words)?, arguments))
    };
    let (plan, arguments) = check().inspect_err(|_| bring_up_for_log(&words, drivers))?;
    let network = net::bring_up(plan, drivers, timeout(&arguments))?;
    if let Some(url) = arguments::report_url(&words) {
        report::start(url);
    }
    clock::synchronise(if arguments.time_servers.is_empty() {
        &network.time_servers
    } else {
        &arguments.time_servers
    });
    Ok((arguments, network.config))
}

fn prepare(
    arguments: &Arguments,
    network: NetworkConfig,
    drivers: &Drivers,
) -> Result<(Fetcher, Install, Option<After>)> {
    let fetcher = arguments.install.args.network.fetcher()?;
    info!(
        "fetching, {:.1} s after the kernel started",
        clock::uptime().as_secs_f64()
    );
    let profile = arguments
        .profile
        .as_ref()
        .map(|location| profile::fetch(&fetcher, location))
        .transpose()?
        .unwrap_or_default();
    let args = arguments.over(script::options(&profile.flags)?)?;
    let mut settings = args.install(args.source(|_| String::new())?)?;
    settings.awaits_config = true;
    settings.network = network;
    let fetcher = profile.extend(&args.network.fetcher()?);
    settings.boot_config = profile.rest;
    await_disks(&settings, drivers, timeout(arguments));
    Ok((fetcher, settings, arguments.after.or(profile.after)))
}

/// A mistake in the arguments should reach the log server too, if the network's own are sound.
fn bring_up_for_log(words: &[Parameter], drivers: &Drivers) {
    let is_awaited = ["log", "report"].map(|name| arguments::last_value(words, name).is_some());
    if let (true, Ok(plan)) = (is_awaited.contains(&true), arguments::network(words)) {
        let _ = net::bring_up(plan, drivers, Duration::from_secs(20));
    }
}

/// Every disk is waited for, since checks and choices depend on the others too. One that never
/// appears is left for the install to name.
fn await_disks(settings: &Install, drivers: &Drivers, timeout: Duration) {
    wait::until(timeout, || drivers.are_settled());
    let machine = Machine::this();
    let in_profile = settings
        .boot_config
        .iter()
        .flat_map(|config| &config.storage.disks)
        .map(|disk| disk.device.as_str());
    let in_profile: Vec<_> = in_profile
        .filter(|&name| name != names::BOOT_DISK)
        .collect();
    let is_there = |path: &Path| names::locate(&machine, path).is_ok();
    let quiet = if matches!(settings.disk, DiskChoice::Named(_)) && settings.snippets.is_empty() {
        Duration::ZERO
    } else {
        DISKS_QUIET
    };
    let (mut seen, mut since) = (machine.disks(), Instant::now());
    wait::until(SPIN_UP.min(timeout), || {
        let disks = machine.disks();
        if disks != seen {
            (seen, since) = (disks, Instant::now());
        }
        since.elapsed() >= quiet
            && install::choose_disk(&machine, &settings.disk).is_ok_and(|path| is_there(&path))
            && in_profile.iter().all(|name| is_there(name.as_ref()))
    });
}
