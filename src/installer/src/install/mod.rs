//! Puts an image on a disk. `run` does that in six steps:
//!
//! 1. `plan` checks everything and writes nothing.
//! 2. `verify_first` checks the whole image first, if the disk holds data to lose.
//! 3. `clear` removes the old table. From here to the commit, the disk cannot boot.
//! 4. `write` writes all of the image except its table, and verifies what it wrote.
//! 5. `customise` adds the configs.
//! 6. `commit` writes the table.
//!
//! Each step from 3 on takes a value that only the previous step can create, and a disk accepts
//! only the writes that `guards` has allowed. Everything specific to one operating system is in
//! `os`.

mod additions;
mod auto_disk;
mod boot_entry;
mod clear;
mod commit;
pub mod configs;
mod customise;
mod destruction;
mod disk_contents;
pub mod download;
mod existing;
mod guards;
pub mod hardware;
mod hashing_reader;
mod memory_buffer;
pub(crate) mod near_miss;
mod node_agent;
pub(crate) mod old_disk;
pub mod options;
mod other_installs;
pub mod overrides;
mod plan;
pub mod progress;
mod protections;
pub mod record;
pub mod report;
pub mod root_mirror;
mod second_download;
mod setup;
mod source;
mod unpack;
mod verify_first;
mod write;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::allocator;

use crate::disk::gpt::Table;
use crate::disk::inventory::Machine;
use crate::disk::target::Target;
use crate::disk::uefi::Rank;
use crate::disk::{choose, names};
use crate::os::{self, system::Release};
use destruction::Destruction;
use disk_contents::SearchDepth;
use existing::Existing;
pub use guards::Occupied;
use options::DiskChoice;
use options::IfInstalled;
use options::Install;
use plan::InstallPlan;
use report::Phase;
use verify_first::Checked;

pub enum Outcome {
    /// The plan that a dry run prints.
    Planned(String),
    Kept {
        message: String,
        boots_next: bool,
    },
    Installed(String),
}

pub fn run(machine: &Machine, fetcher: &Fetcher, install: &Install) -> Result<Outcome, Failure> {
    allocator::set_unchanged(true);
    let target = choose_disk(machine, install)
        .and_then(|path| names::open(machine, &path, install.access()))
        .map_err(Refused)?;
    let target = Arc::new(target);
    check_spared(install, &target, true).map_err(Refused)?;
    destruction::check_free(machine, &target, install).map_err(Refused)?;
    let keeps_install = install.if_installed == IfInstalled::Keep;
    if keeps_install && let Some(table) = install_to_keep(&target, install).map_err(Refused)? {
        return keep(&target, &table, install).map_err(Failed);
    }
    if install.first_install {
        destruction::check_blank(machine, &target).map_err(Refused)?;
    }
    if keeps_install && (install.install_id.is_some() || !install.clear_other_installs) {
        other_installs::check_none_is_kept(machine, &target, install).map_err(Refused)?;
    }
    let mut plan = InstallPlan::make(machine, target, fetcher, install).map_err(Refused)?;
    if install.dry_run {
        return Ok(Outcome::Planned(plan.to_string()));
    }
    for disk in plan.destruction.allowed.claimed() {
        check_spared(install, disk, Arc::ptr_eq(disk, &plan.target)).map_err(Refused)?;
    }
    plan.to_string()
        .lines()
        .filter(|line| !line.starts_with("Partition"))
        .for_each(|line| info!("{line}"));
    let checked = verify_first::run(plan.strategy, &mut plan.image).map_err(Refused)?;
    allocator::set_unchanged(false);
    let written = write_disk(checked, &mut plan);
    // The kernel is told even after a failure, so that no device node remains for a partition that
    // is gone.
    plan.destruction
        .allowed
        .claimed()
        .for_each(|disk| disk.reread_partitions());
    written.map_err(Failed)?;
    boot_entry::after_install(install, &plan.target, &plan.image.table).map_err(Failed)?;
    let table = &plan.storage.install.table;
    if install.loads_kernel
        && let Err(error) = os::of_image(table).load_kernel(&plan.target, table)
    {
        warn!("kexec is not possible, so the machine reboots through its firmware: {error:#}");
    }
    Ok(Outcome::Installed(format!(
        "Success! Installed {}",
        plan.summary()
    )))
}

/// Fails if the install's guard on real disks forbids writing to this disk.
fn check_spared(install: &Install, disk: &Target, is_target: bool) -> Result<()> {
    match install
        .real_disk_guard
        .as_ref()
        .filter(|_| !install.dry_run)
    {
        Some(spared) if disk.is_hardware() && !(is_target && spared.allows_target) => {
            bail!(
                "{} is a real disk, and {}",
                disk.path.display(),
                spared.reason
            )
        }
        _ => Ok(()),
    }
}

/// Reports how the install ended, and returns whether the server received the report.
pub fn report_end(outcome: Result<&Outcome, &Failure>) -> bool {
    match outcome {
        Ok(Outcome::Planned(_)) => report::finish(Phase::Untouched, "a dry run passed"),
        Ok(Outcome::Kept { message, .. } | Outcome::Installed(message)) => {
            report::finish(Phase::Installed, message)
        }
        Err(failure) => match occupied(failure) {
            Some(occupied) => report::finish(Phase::Occupied, &occupied.what),
            None => report::finish(Phase::Failed, &failure.to_string()),
        },
    }
}

/// Returns the data that a first install found, if that is why the install was refused.
pub fn occupied(failure: &Failure) -> Option<&Occupied> {
    match failure {
        Refused(error) => error.downcast_ref(),
        Failed(_) => None,
    }
}

fn install_to_keep(target: &Target, install: &Install) -> Result<Option<Table>> {
    let wanted = install.install_id.as_deref();
    match existing::examine(target, wanted)? {
        Existing::Finished(table) => return Ok(Some(table)),
        Existing::Nothing => {}
        // `destruction::check_blank` refuses these disks, and says what they hold.
        Existing::Superseded(_) | Existing::Damaged(_) if install.first_install => {}
        Existing::Superseded(id) => info!(
            "the present install has the id {id:?}, not {:?}, so it is replaced",
            wanted.unwrap_or_default()
        ),
        Existing::Damaged(damage) => damage.check_replaceable(install)?,
    }
    Ok(None)
}

/// Whether the install would erase data that is not an operating system, on a disk that it might
/// not have chosen if more disks had appeared.
pub fn may_have_wrong_disk(machine: &Machine, install: &Install) -> bool {
    let target = choose_disk(machine, install)
        .and_then(|path| names::locate(machine, &path))
        .and_then(|location| Target::open_for_planning(machine, &location.disk));
    target.is_ok_and(|target| {
        !install.first_install
            && !install.disk.identifies(&target)
            && !existing::holds_install(&target)
            && matches!(
                disk_contents::describe(&target, SearchDepth::Quick),
                Ok(Some(_))
            )
    })
}

pub fn choose_disk(machine: &Machine, install: &Install) -> Result<PathBuf> {
    match &install.disk {
        DiskChoice::Auto => auto_disk::choose(machine, install.root_mirror.as_ref()),
        DiskChoice::Named(path) => Ok(path.clone()),
        DiskChoice::Smallest(majors) => choose::chosen(&choose::by_smallest(machine, majors), "-s"),
        DiskChoice::Selected(selector) => choose::chosen(
            &choose::by_selector(machine, selector),
            &selector.to_string(),
        ),
    }
}

fn write_disk(checked: Checked, plan: &mut InstallPlan<'_>) -> Result<()> {
    let Destruction {
        clearing, allowed, ..
    } = &plan.destruction;
    let cleared = clear::run(&checked, allowed, clearing, plan.origin)?;
    let left = if clearing.leaves_a_table() {
        "only its kept partitions"
    } else {
        "no partition table"
    };
    let unbootable = || {
        format!(
            "the install failed, and {} is left with {left}",
            plan.target.path.display()
        )
    };
    let verified =
        write::run(cleared, checked, &mut plan.image, plan.reads_back).with_context(unbootable)?;
    let customised = customise::run(verified, plan).with_context(unbootable)?;
    commit::run(customised, &plan.storage.install.table)
        .context("writing the partition table; run the install again")
}

fn keep(target: &Target, table: &Table, install: &Install) -> Result<Outcome> {
    if install.dry_run {
        return Ok(Outcome::Planned(format!(
            "Keep:       the finished install on {}\n",
            target.path.display()
        )));
    }
    prepare_disk_boot(target, table, &install.source.release)
}

/// Prepares to boot whichever finished install the machine has, without installing anything.
pub fn boot_installed(machine: &Machine, release: &Release) -> Result<Outcome> {
    for disk in machine
        .disks()
        .iter()
        .filter(|disk| disk.is_readable_disk())
    {
        if let Ok(target) = Target::open_for_planning(machine, &disk.path())
            && let Ok(Existing::Finished(table)) = existing::examine(&target, None)
        {
            return prepare_disk_boot(&target, &table, release);
        }
    }
    Ok(Outcome::Kept {
        message: "There is nothing to install".to_owned(),
        boots_next: false,
    })
}

fn kept_message(target: &Target) -> String {
    format!("Kept the finished install on {}", target.path.display())
}

fn prepare_disk_boot(target: &Target, table: &Table, release: &Release) -> Result<Outcome> {
    // The machine must keep booting from the network first, so the disk's entry does not go first
    // in the boot order, and is chosen only for the next boot.
    let (message, boots_next) = (
        kept_message(target),
        boot_entry::check(target, table).is_ok(),
    );
    if boots_next {
        boot_entry::boot_next(table, release, Rank::AfterCurrent)
            .with_context(|| message.clone())?;
    }
    Ok(Outcome::Kept {
        message,
        boots_next,
    })
}
