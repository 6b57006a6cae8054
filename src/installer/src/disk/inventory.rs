//! Lists block devices from sysfs, without needing udev.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, makedev, minor};

use glowplug_base::sys::files::{entries, name_of};

/// The kernel's view of the machine (/sys and /proc), under a root folder that tests can replace.
#[derive(Clone)]
pub struct Machine {
    pub root: PathBuf,
}

/// A disk, a partition or a mapped device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The device's canonical folder in sysfs.
    folder: PathBuf,
}

pub struct Mount {
    /// The device number, as MAJOR:MINOR.
    pub number: String,
    pub point: PathBuf,
    pub source: String,
}

impl Machine {
    pub fn this() -> Self {
        Self { root: "/".into() }
    }

    /// Lists every whole block device, sorted by name.
    pub fn disks(&self) -> Vec<Device> {
        devices_in(&self.root.join("sys/block"))
    }

    pub fn device(&self, number: u64) -> Option<Device> {
        Device::at(
            &self
                .root
                .join(format!("sys/dev/block/{}:{}", major(number), minor(number))),
        )
    }

    /// Lists the mounts in the order in which they were mounted.
    pub fn mounts(&self) -> Vec<Mount> {
        let mount = |line: &str| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let fields: Vec<_> = mount.split(' ').collect();
            let (number, point) = (
                (*fields.get(2)?).to_owned(),
                fields.get(4)?.replace("\\040", " ").into(),
            );
            Some(Mount {
                number,
                point,
                source: filesystem.split(' ').nth(1)?.to_owned(),
            })
        };
        self.read("proc/self/mountinfo")
            .lines()
            .filter_map(mount)
            .collect()
    }

    /// Returns every device of the mounted btrfs filesystem on `device`, or just `device` if there
    /// is no such filesystem.
    pub fn btrfs_members(&self, device: Device) -> Vec<Device> {
        let filesystems = entries(&self.root.join("sys/fs/btrfs"));
        let mut members = filesystems
            .iter()
            .map(|folder| devices_in(&folder.join("devices")));
        members
            .find(|members| members.contains(&device))
            .unwrap_or_else(|| vec![device])
    }

    pub fn read(&self, path: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.root.join(path)).unwrap_or_default()).into_owned()
    }
}

fn devices_in(folder: &Path) -> Vec<Device> {
    entries(folder)
        .iter()
        .filter_map(|path| Device::at(path))
        .collect()
}

impl Device {
    fn at(path: &Path) -> Option<Self> {
        Some(Self {
            folder: path.canonicalize().ok()?,
        })
    }

    pub fn name(&self) -> String {
        name_of(&self.folder)
    }

    pub fn path(&self) -> PathBuf {
        // sysfs writes the slash in a name such as cciss/c0d0 as an exclamation mark.
        Path::new("/dev").join(self.name().replace('!', "/"))
    }

    /// Whether `name` refers to this device or one of its partitions by a kernel name such as
    /// /dev/sda, which can change between boots.
    pub fn is_kernel_name(&self, name: &str) -> bool {
        name.strip_prefix("/dev/")
            .is_some_and(|rest| rest.trim_start_matches('/').starts_with(&self.name()))
    }

    pub fn attribute(&self, name: &str) -> Option<String> {
        let bytes = self.raw_attribute(name)?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn numeric_attribute(&self, name: &str) -> u64 {
        self.attribute(name)
            .and_then(|text| text.parse().ok())
            .unwrap_or(0)
    }

    pub fn number(&self) -> u64 {
        let parse = |text: String| {
            let (major, minor) = text.split_once(':')?;
            Some(makedev(major.parse().ok()?, minor.parse().ok()?))
        };
        self.attribute("dev").and_then(parse).unwrap_or(0)
    }

    pub fn size(&self) -> u64 {
        self.numeric_attribute("size").saturating_mul(512)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn raw_attribute(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.folder.join(name)).ok()
    }

    /// Whether the device is a disk that can be probed. Reading an optical or floppy drive can be
    /// slow, and a hidden NVMe path has no device node.
    pub fn is_readable_disk(&self) -> bool {
        let is_drive = ["sr", "fd"]
            .iter()
            .any(|kind| self.name().starts_with(kind));
        self.size() > 0 && !is_drive && self.attribute("hidden").as_deref() != Some("1")
    }

    pub fn partition_number(&self) -> Option<u32> {
        let by_kpartx = || {
            Some(
                self.attribute("dm/uuid")?
                    .strip_prefix("part")?
                    .split('-')
                    .next()?
                    .to_owned(),
            )
        };
        self.attribute("partition").or_else(by_kpartx)?.parse().ok()
    }

    pub fn is_read_only(&self) -> bool {
        self.numeric_attribute("ro") == 1
    }

    /// Returns the disk that this partition belongs to, whether the kernel or kpartx created the
    /// partition device.
    pub fn parent(&self) -> Option<Device> {
        if self.attribute("partition").is_some() {
            return Self::at(self.folder.parent()?);
        }
        self.attribute("dm/uuid")
            .filter(|uuid| uuid.starts_with("part"))
            .and_then(|_| self.members().pop())
    }

    pub fn partitions(&self) -> Vec<Device> {
        let folders = entries(&self.folder)
            .into_iter()
            .filter(|path| !path.is_symlink() && path.join("partition").exists());
        folders.map(|folder| Self { folder }).collect()
    }

    /// Returns the devices that are built on this device.
    pub fn holders(&self) -> Vec<Device> {
        devices_in(&self.folder.join("holders"))
    }

    /// Returns the devices that this device is built on.
    pub fn members(&self) -> Vec<Device> {
        devices_in(&self.folder.join("slaves"))
    }

    /// Returns a partition's start in bytes, if the kernel itself created the partition device.
    pub fn offset_in_parent(&self) -> Option<u64> {
        self.attribute("partition")
            .map(|_| self.numeric_attribute("start") * 512)
    }

    pub fn offset_in_backing_file(&self) -> u64 {
        self.numeric_attribute("loop/offset")
    }

    pub fn backing_file(&self) -> Option<PathBuf> {
        self.attribute("loop/backing_file").map(PathBuf::from)
    }
}
