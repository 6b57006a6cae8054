//! Finds and releases whatever is using a disk: mounts, swap, and devices stacked on it.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::stat::{major, minor};

use glowplug_base::sys::{block, wait};

use super::inventory::{Device, Machine, Mount};

/// How long to retry a release. udev opens a device briefly after each change to it.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Use {
    pub description: String,
    pub kind: UseKind,
}

#[derive(Clone, PartialEq, Eq)]
pub enum UseKind {
    Mount(PathBuf),
    Swap(PathBuf),
    /// An md array or a device-mapper device.
    Stacked(Device),
    /// Another process, or a mount that is not visible in this namespace.
    Unknown,
}

/// Lists every use of the device, of its partitions, of other paths to it, and of loop devices that
/// share its bytes. The top of each stack comes first.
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
            uses.extend(with_hidden_users(machine, &holder));
            uses.push(Use {
                description: format!("{name} is held by {}", describe(&holder)),
                kind: UseKind::Stacked(holder),
            });
        }
        let mounts = mount_points(machine, part).into_iter().rev();
        uses.extend(mounts.map(|point| Use {
            description: format!("{name} is mounted at {point}"),
            kind: UseKind::Mount(point.into()),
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

/// Like `with_partitions`, but also tries an exclusive open, to detect users that only the kernel
/// knows about.
fn with_hidden_users(machine: &Machine, device: &Device) -> Vec<Use> {
    let mut uses = with_partitions(machine, device);
    let open_exclusively = || {
        File::options()
            .read(true)
            .custom_flags(libc::O_EXCL)
            .open(device.path())
    };
    if uses.is_empty()
        && open_exclusively().is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
    {
        uses.push(Use::unknown(&device.path()));
    }
    uses
}

/// Finds the uses of loop devices on `backing`. The kernel does not count a loop device as a user
/// of its backing file or device.
fn through_loops(machine: &Machine, backing: &Path, except: Option<&Device>) -> Vec<Use> {
    let has_same_backing = |device: &Device| {
        Some(device) != except
            && device
                .backing_file()
                .is_some_and(|file| is_same(&file, backing))
    };
    let uses = machine
        .disks()
        .into_iter()
        .filter(has_same_backing)
        .flat_map(|device| with_hidden_users(machine, &device));
    uses.map(|usage| Use {
        description: format!(
            "{} (a loop device on {})",
            usage.description,
            backing.display()
        ),
        ..usage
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

    /// Whether this use prevents an install. A stacked device alone does not, because it is idle.
    /// The other kinds may be reading or writing right now.
    pub fn is_obstacle(&self, may_release_active: bool) -> bool {
        match self.kind {
            UseKind::Stacked(_) => false,
            UseKind::Mount(_) | UseKind::Swap(_) => !may_release_active,
            UseKind::Unknown => true,
        }
    }

    /// Returns a disk, other than `known_disks`, that this stacked device also depends on.
    pub fn other_disk(&self, machine: &Machine, known_disks: &[Device]) -> Option<Device> {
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
            match (known_disks.contains(&device), below.is_empty()) {
                (true, _) => {}
                (false, true) => return Some(device),
                (false, false) => pending.extend(below),
            }
        }
        None
    }

    /// Unmounts, disables or stops this use. Nothing is written beyond what a clean stop writes. It
    /// is not an error if the use has already ended.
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
                _ => bail!("glowplug cannot release this kind of device; stop it manually"),
            }
        };
        let mut outcome = Ok(());
        wait::until(RELEASE_TIMEOUT, || {
            outcome = attempt();
            outcome.is_ok()
        });
        outcome.with_context(|| format!("releasing it ({})", self.description))
    }
}

fn mount_points(machine: &Machine, device: &Device) -> Vec<String> {
    let number = format!("{}:{}", major(device.number()), minor(device.number()));
    // btrfs reports a virtual device number, so the mount's source is compared too.
    let is_on_device = |mount: &Mount| mount.number == number || is_node_of(&mount.source, device);
    machine
        .mounts()
        .into_iter()
        .filter(is_on_device)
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

/// Whether two paths refer to the same file or the same block device.
fn is_same(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| {
        let metadata = fs::metadata(path).ok()?;
        Some(if metadata.file_type().is_block_device() {
            (metadata.rdev(), None)
        } else {
            (metadata.dev(), Some(metadata.ino()))
        })
    };
    identity(first).is_some_and(|first| Some(first) == identity(second))
}
