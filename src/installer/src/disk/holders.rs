//! Whatever is using a disk: mounts, swap, and the devices stacked on it. And letting go of those.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::stat::{major, minor};

use glowplug_base::sys::{block, wait};

use super::inventory::{Device, Machine, Mount};

/// udev opens a device for a moment after each change to it.
const RELEASE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Use {
    pub description: String,
    pub kind: UseKind,
}

#[derive(Clone, PartialEq, Eq)]
pub enum UseKind {
    Mount(PathBuf),
    Swap(PathBuf),
    /// An array or a mapped device.
    Stacked(Device),
    /// A process, or a mount that cannot be seen from here.
    Unknown,
}

/// Every use of the device, its partitions, other paths to it, or loop devices over its bytes,
/// topmost first.
pub fn of_device(machine: &Machine, device: &Device) -> Vec<Use> {
    let mut uses = with_partitions(machine, device);
    if let Some(file) = device.backing_file() {
        uses.extend(through_loops(machine, &file, Some(device)));
    }
    for other in machine
        .disks()
        .iter()
        .filter(|other| *other != device && other.is_path_to(device))
    {
        uses.extend(with_partitions(machine, other));
    }
    uses
}

pub fn of_file(machine: &Machine, path: &Path) -> Vec<Use> {
    let mut uses = through_loops(machine, path, None);
    if swaps(machine)
        .iter()
        .any(|swap| is_same(Path::new(swap), path))
    {
        uses.push(Use {
            description: format!("{} is in use as swap", path.display()),
            kind: UseKind::Swap(path.to_owned()),
        });
    }
    uses
}

fn with_partitions(machine: &Machine, device: &Device) -> Vec<Use> {
    let mut uses = Vec::new();
    for part in device.partitions().iter().chain([device]) {
        let path = part.path();
        let name = part
            .attribute("dm/name")
            .unwrap_or_else(|| path.display().to_string());
        uses.extend(through_loops(machine, &path, None));
        for holder in part.holders() {
            uses.extend(with_claims(machine, &holder));
            uses.push(Use {
                description: format!("{name} is held by {}", describe(&holder)),
                kind: UseKind::Stacked(holder),
            });
        }
        let mounts = mount_points(machine, part).into_iter().rev();
        uses.extend(mounts.map(|at| Use {
            description: format!("{name} is mounted at {at}"),
            kind: UseKind::Mount(at.into()),
        }));
        let swaps = swaps(machine)
            .into_iter()
            .filter(|swap| is_node_of(swap, part));
        uses.extend(swaps.map(|swap| Use {
            description: format!("{name} is in use as swap"),
            kind: UseKind::Swap(swap.into()),
        }));
    }
    uses
}

/// As `with_partitions`, with a last look for users that only the kernel knows of.
fn with_claims(machine: &Machine, device: &Device) -> Vec<Use> {
    let mut uses = with_partitions(machine, device);
    let opened = || {
        File::options()
            .read(true)
            .custom_flags(libc::O_EXCL)
            .open(device.path())
    };
    if uses.is_empty() && opened().is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY)) {
        uses.push(Use::unknown(&device.path()));
    }
    uses
}

/// The kernel does not count a loop device as a user of what backs it, so those are looked for.
fn through_loops(machine: &Machine, backing: &Path, except: Option<&Device>) -> Vec<Use> {
    let is_over = |device: &Device| {
        Some(device) != except
            && device
                .backing_file()
                .is_some_and(|file| is_same(&file, backing))
    };
    let uses = machine
        .disks()
        .into_iter()
        .filter(is_over)
        .flat_map(|device| with_claims(machine, &device));
    uses.map(|found| Use {
        description: format!(
            "{} (a loop device on {})",
            found.description,
            backing.display()
        ),
        ..found
    })
    .collect()
}

fn describe(holder: &Device) -> String {
    let kind = match holder
        .attribute("dm/uuid")
        .as_deref()
        .and_then(|uuid| uuid.split('-').next())
    {
        Some("LVM") => "the LVM volume",
        Some("CRYPT") => "the dm-crypt volume",
        Some("mpath") => "the multipath map",
        _ if holder.attribute("md/array_state").is_some() => "the md RAID array",
        _ => "the device",
    };
    format!(
        "{kind} {}",
        holder.attribute("dm/name").unwrap_or_else(|| holder.name())
    )
}

impl Use {
    pub fn unknown(path: &Path) -> Self {
        Self {
            description: format!(
                "{} is busy, held by another process or mounted in another namespace",
                path.display()
            ),
            kind: UseKind::Unknown,
        }
    }

    /// An idle stack is none. Something may be reading or writing through the others now.
    pub fn is_obstacle(&self, may_release_active: bool) -> bool {
        match self.kind {
            UseKind::Stacked(_) => false,
            UseKind::Mount(_) | UseKind::Swap(_) => !may_release_active,
            UseKind::Unknown => true,
        }
    }

    /// A disk other than `own` on which this stack lies too.
    pub fn other_disk(&self, machine: &Machine, own: &[Device]) -> Option<Device> {
        let UseKind::Stacked(top) = &self.kind else {
            return None;
        };
        let mut pending = vec![top.clone()];
        while let Some(device) = pending.pop() {
            let backing = device
                .backing_file()
                .and_then(|file| machine.device(fs::metadata(file).ok()?.rdev()));
            let below: Vec<_> = device
                .parent()
                .into_iter()
                .chain(device.members())
                .chain(backing)
                .collect();
            match (own.contains(&device), below.is_empty()) {
                (true, _) => {}
                (false, true) => return Some(device),
                (false, false) => pending.extend(below),
            }
        }
        None
    }

    /// Changes nothing on any disk, beyond what a clean stop writes. One that is gone already is no
    /// error.
    pub fn release(&self) -> Result<()> {
        let attempt = || -> Result<()> {
            match &self.kind {
                UseKind::Mount(point) => Ok(nix::mount::umount(point).or_else(|error| {
                    if error == nix::Error::EINVAL {
                        Ok(())
                    } else {
                        Err(error)
                    }
                })?),
                UseKind::Swap(path) => Ok(block::swap_off(path)?),
                UseKind::Stacked(device)
                    if device
                        .attribute("md/array_state")
                        .is_some_and(|state| state != "clear") =>
                {
                    Ok(block::stop_array(&device.path())?)
                }
                UseKind::Stacked(device) if device.attribute("dm/name").is_some() => {
                    Ok(block::remove_mapping(device.number())?)
                }
                UseKind::Stacked(device) if device.members().is_empty() => Ok(()),
                _ => bail!("glowplug cannot release this kind of device; stop it by hand"),
            }
        };
        let mut outcome = Ok(());
        wait::until(RELEASE_PATIENCE, || {
            outcome = attempt();
            outcome.is_ok()
        });
        outcome.with_context(|| format!("releasing it, where {}", self.description))
    }
}

fn mount_points(machine: &Machine, device: &Device) -> Vec<String> {
    let number = format!("{}:{}", major(device.number()), minor(device.number()));
    // btrfs reports a made-up device number, so the source is compared too.
    let is_ours = |mount: &Mount| mount.number == number || is_node_of(&mount.source, device);
    machine
        .mounts()
        .into_iter()
        .filter(is_ours)
        .map(|mount| mount.point.display().to_string())
        .collect()
}

fn swaps(machine: &Machine) -> Vec<String> {
    let table = machine.read("proc/swaps");
    table
        .lines()
        .skip(1)
        .filter_map(|line| Some(line.split_whitespace().next()?.replace("\\040", " ")))
        .collect()
}

fn is_node_of(path: &str, device: &Device) -> bool {
    path.starts_with("/dev/")
        && (Path::new(path) == device.path() || is_same(Path::new(path), &device.path()))
}

/// Whether two paths lead to one file or one device.
fn is_same(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| {
        let found = fs::metadata(path).ok()?;
        Some(if found.file_type().is_block_device() {
            (found.rdev(), None)
        } else {
            (found.dev(), Some(found.ino()))
        })
    };
    identity(first).is_some_and(|first| Some(first) == identity(second))
}
