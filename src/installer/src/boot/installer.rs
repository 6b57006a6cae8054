//! The work of PID 1's child: it loads drivers, brings up the network, sets the clock, and then
//! runs the install.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Refused};
use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_base::sys::{efivars, wait};

use super::arguments::{self, Arguments};
use super::modules::Drivers;
use super::script::{self, After};
use super::{clock, free_memory, inventory, medium, profile, server_arguments, wipe};
use crate::disk::inventory::Machine;
use crate::disk::names;
use crate::disk::target::Target;
use crate::install::options::{DiskChoice, Install, InstallArgs};
use crate::install::{self, Outcome, report, root_mirror};
use crate::net::{self, Drivers as _, NetworkConfig};

/// How long a disk may still take to appear once every driver has loaded.
const SPIN_UP: Duration = Duration::from_secs(30);
const DRIVERS_DEADLINE: Duration = Duration::from_secs(60);
/// How long the list of disks must stay unchanged before a disk is chosen from it.
const DISKS_QUIET: Duration = Duration::from_secs(3);
/// How long the list must stay unchanged before data is erased on a disk that may have been
/// mistaken for one that is slower to appear.
const LATE_DISKS_QUIET: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Leave(After),
    /// Keep the machine running, because there is something on the screen to read.
    Stay,
}

pub fn run(line: &str) -> Result<Ending, Failure> {
    info!(
        "version {}, {:.1} s after the kernel started",
        env!("CARGO_PKG_VERSION"),
        clock::uptime().as_secs_f64()
    );
    clock::raise_to_build_date();
    free_memory::make_room();
    let drivers = Drivers::start().map_err(Refused)?;
    if efivars::is_uefi() {
        // If this mount fails, -u is refused later with a message that names the cause.
        let _ = nix::mount::mount(
            Some("efivarfs"),
            efivars::FOLDER,
            Some("efivarfs"),
            nix::mount::MsFlags::empty(),
            None::<&str>,
        );
    }
    let refuse = |error| {
        // The drivers get time to load, so that the report that follows an error shows the
        // hardware.
        wait::until(Duration::from_secs(10), || drivers.are_settled());
        Refused(error)
    };
    let is_unanswered = || {
        let server = arguments::last_value(&cmdline::split(line), "server");
        server.is_some() && !Path::new(server_arguments::SERVER_ARGUMENTS_PATH).exists()
    };
    let (arguments, network) = match connect(line, &drivers) {
        // A server that is down must not keep an installed machine from booting.
        Err(error) if is_unanswered() => {
            return match boot_installed(&drivers) {
                Ok(
                    outcome @ Outcome::Kept {
                        boots_next: true, ..
                    },
                ) => {
                    warn!("{error:#}");
                    Ok(ending(outcome, None, false))
                }
                _ => Err(refuse(error)),
            };
        }
        other => other.map_err(refuse)?,
    };
    if arguments.server.is_some() {
        let outcome = boot_installed(&drivers).map_err(Refused)?;
        return Ok(ending(outcome, arguments.after, false));
    }
    if arguments.is_inventory {
        let is_delivered = inventory::run(&drivers);
        // Once the server has the inventory, it makes the machine boot from its disk, so a reboot
        // is safe.
        let after = arguments.after.or(is_delivered.then_some(After::Reboot));
        if after.is_some() {
            net::release_leases();
        }
        return Ok(after.map_or(Ending::Stay, Ending::Leave));
    }
    if !arguments.wiped_disks.is_empty() {
        let (ids, args) = (&arguments.wiped_disks, &arguments.install.args);
        await_quiet(&drivers, DRIVERS_DEADLINE, LATE_DISKS_QUIET, |machine| {
            wipe::own_disks(machine).len() >= ids.len()
        });
        let erased = wipe::run(&Machine::this(), ids, args).map_err(Failure::Failed)?;
        erased.lines().for_each(|line| info!("{line}"));
        // The server has no other way to learn that the disks are erased.
        wait::until(DRIVERS_DEADLINE, || {
            report::finish(report::Phase::Wiped, &erased)
        });
        net::release_leases();
        return Ok(Ending::Leave(After::Poweroff));
    }
    let (fetcher, settings, after) = prepare(&arguments, network, &drivers).map_err(refuse)?;
    let outcome = install::run(&Machine::this(), &fetcher, &settings)?;
    let is_delivered = install::report_end(Ok(&outcome));
    // A system that was kept may share this lease, and would lose an address from a pool with it.
    if matches!(outcome, Outcome::Installed(_)) {
        net::release_leases();
    }
    Ok(ending(outcome, after, is_delivered))
}

fn boot_installed(drivers: &Drivers) -> Result<Outcome> {
    await_quiet(drivers, DRIVERS_DEADLINE, DISKS_QUIET, |_| true);
    let source = InstallArgs::default().source(|_| String::new())?;
    install::boot_installed(&Machine::this(), &source.release)
}

/// Decides how the boot ends. `is_delivered` says that the server knows of the finished install,
/// and so will make the machine boot from its disk.
fn ending(outcome: Outcome, after: Option<After>, is_delivered: bool) -> Ending {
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
        } if !is_delivered && after.is_none_or(|after| after == After::Reboot) => {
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

/// Reads the arguments, brings the network up, and sets the clock. The returned arguments still
/// name a server only if that server has nothing to install.
fn connect(line: &str, drivers: &Drivers) -> Result<(Arguments, NetworkConfig)> {
    let mut words = cmdline::split(line);
    if arguments::last_value(&words, "server").is_some() {
        // The request to the server lists every port, so all drivers must have loaded.
        wait::until(DRIVERS_DEADLINE, || drivers.are_settled());
        if !words.iter().any(server_arguments::is_network) {
            words.extend(server_arguments::network_of_this_machine());
        }
    }
    let check = || {
        cmdline::check_length(line.len())?;
        Arguments::parse_with_network(&words)
    };
    let (mut arguments, plan) = check().inspect_err(|_| bring_up_for_log(&words, drivers))?;
    let mut network = match arguments.are_local() {
        true => net::start(plan, drivers, timeout(&arguments))?,
        false => net::bring_up(plan, drivers, timeout(&arguments))?,
    };
    if let Some(server) = &arguments.server
        && let server_arguments @ [_, ..] = &server_arguments::ask(server, timeout(&arguments))?[..]
    {
        // The installed system gets the network from the cluster file, whichever network the
        // installer itself used.
        if server_arguments.iter().any(server_arguments::is_network) {
            network.config = net::predict(arguments::network(server_arguments)?)?;
        }
        words.extend_from_slice(server_arguments);
        report::identify(arguments::last_value(&words, "install-id"));
        arguments = Arguments::parse(&words)?;
        arguments.server = None;
    }
    if let Some(url) = arguments::report_url(&words) {
        report::start(url);
    }
    medium::mount_embedded(&words, timeout(&arguments))?;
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
    settings.is_unattended = true;
    settings.loads_kernel = arguments.uses_kexec;
    settings.network = network;
    settings.enrolment_token = medium::enrolment_token();
    let fetcher = profile.extend(&args.network.fetcher()?);
    settings.boot_config = profile.rest;
    await_disks(&settings, drivers, timeout(arguments));
    drivers.free_unused();
    Ok((fetcher, settings, arguments.after.or(profile.after)))
}

/// Brings the network up if its own arguments are valid, so that a mistake in the other arguments
/// still reaches the log server.
fn bring_up_for_log(words: &[Parameter], drivers: &Drivers) {
    let is_awaited = ["log", "report"].map(|name| arguments::last_value(words, name).is_some());
    if let (true, Ok(plan)) = (is_awaited.contains(&true), arguments::network(words)) {
        let _ = net::bring_up(plan, drivers, Duration::from_secs(20));
    }
}

/// Waits for every disk that the install names, since the checks and the choice of a disk depend on
/// the other disks too. If a disk never appears, the install reports it.
fn await_disks(settings: &Install, drivers: &Drivers, timeout: Duration) {
    let in_profile = settings
        .boot_config
        .iter()
        .flat_map(|config| &config.storage.disks)
        .map(|disk| disk.device.as_str());
    let in_profile: Vec<_> = in_profile
        .filter(|&name| name != names::BOOT_DISK)
        .collect();
    let is_simple = matches!(settings.disk, DiskChoice::Named(_))
        && settings.snippets.is_empty()
        && settings.root_mirror.is_none();
    let quiet = if is_simple {
        Duration::ZERO
    } else {
        DISKS_QUIET
    };
    await_quiet(drivers, timeout, quiet, |machine| {
        let find = |path: &Path| names::locate(machine, path);
        let first = install::choose_disk(machine, settings).and_then(|path| find(&path));
        let has_second = |first: &Path, choice| {
            let first = Target::open_for_planning(machine, first);
            first.is_ok_and(|first| root_mirror::second_disk(machine, choice, &first).is_ok())
        };
        first.is_ok_and(|location| {
            (settings.root_mirror.iter()).all(|choice| has_second(&location.disk, choice))
        }) && in_profile.iter().all(|name| find(name.as_ref()).is_ok())
    });
    if install::may_have_wrong_disk(&Machine::this(), settings) {
        info!("the disk holds data but no install, so waiting for any disk that is yet to appear");
        await_quiet(drivers, timeout, LATE_DISKS_QUIET, |_| true);
    }
}

/// Waits until the list of disks has stayed unchanged for `quiet` and `has_all` is satisfied.
fn await_quiet(
    drivers: &Drivers,
    timeout: Duration,
    quiet: Duration,
    has_all: impl Fn(&Machine) -> bool,
) {
    wait::until(timeout, || drivers.are_settled());
    let machine = Machine::this();
    let (mut seen, mut since) = (machine.disks(), Instant::now());
    wait::until(SPIN_UP.min(timeout), || {
        let disks = machine.disks();
        if disks != seen {
            (seen, since) = (disks, Instant::now());
        }
        since.elapsed() >= quiet && has_all(&machine)
    });
}
