//! Accesses the files on one partition, which is located by its offset and never by a device name.

use std::fs::{File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::{Mode, mkdirat};

use glowplug_base::sys::files::{folder_of, read_limited};
use glowplug_base::sys::loopdev::LoopDevice;
use glowplug_base::sys::mount;

use super::gpt::Partition;
use super::target::Target;
use super::{btrfs, probe};

const MAX_READ_BYTES: u64 = 16 << 20;

/// A mounted filesystem. Paths and symlinks resolve inside it, as if it were the root filesystem.
pub struct Volume {
    root_dir: OwnedFd,
}

#[derive(Clone, Copy)]
pub struct Attributes {
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub modified: Option<SystemTime>,
}

impl Attributes {
    pub fn root(mode: u32) -> Self {
        Self {
            mode,
            user: 0,
            group: 0,
            modified: None,
        }
    }

    fn apply(self, file: &File) -> std::io::Result<()> {
        // Changing the owner clears the setuid and setgid bits, so the mode is set afterwards.
        std::os::unix::fs::fchown(file, Some(self.user), Some(self.group))?;
        file.set_permissions(Permissions::from_mode(self.mode))?;
        self.modified.map_or(Ok(()), |time| file.set_modified(time))
    }
}

/// Fails if this process would be unable to mount a filesystem of this kind from a partition.
pub fn check_mountable(kind: &str) -> Result<()> {
    LoopDevice::check_available()?;
    mount::check_supported(kind).with_context(|| {
        format!("mounting {kind} is not possible here (run as root, with the {kind} module loaded)")
    })
}

/// A range of a disk that holds a filesystem.
pub struct FilesystemRange {
    range: Range<u64>,
    /// The partition's label, if it is one of the image's partitions.
    image_label: Option<String>,
    options: Vec<String>,
}

impl FilesystemRange {
    /// `subvolume` is used only if the partition holds btrfs.
    pub fn of_image(partition: &Partition, subvolume: Option<&str>) -> Self {
        Self {
            range: partition.range.clone(),
            image_label: Some(partition.label.clone()),
            options: Vec::from_iter(subvolume.map(|name| format!("subvol={name}"))),
        }
    }

    /// Keeps only the subvolume options from `mount_options`, because no other option affects where
    /// files are written.
    pub fn data(range: Range<u64>, mount_options: &[String]) -> Self {
        let options = mount_options
            .iter()
            .flat_map(|list| list.split(','))
            .filter(|option| option.starts_with("subvol"));
        Self {
            range,
            image_label: None,
            options: options.map(str::to_owned).collect(),
        }
    }

    fn name(&self) -> String {
        self.image_label
            .as_ref()
            .map_or("its filesystem".to_owned(), |label| {
                format!("the partition {label}")
            })
    }

    fn kind(&self, target: &Target) -> Result<&'static str> {
        let kinds = probe::contents(target, self.range.clone())?;
        kinds
            .into_iter()
            .find(|kind| ["btrfs", "ext4", "xfs", "vfat"].contains(kind))
            .context("it holds no filesystem that can be mounted")
    }

    fn mount(&self, target: &Target, kind: &str, writable: bool) -> Result<(Volume, LoopDevice)> {
        let applicable = self
            .options
            .iter()
            .filter(|_| kind == "btrfs" || self.image_label.is_none());
        let mut options: Vec<_> = applicable.map(String::as_str).collect();
        options.extend((kind == "xfs").then_some("nouuid"));
        options.extend(match kind {
            _ if writable => &[][..],
            "btrfs" => &["ro", "rescue=nologreplay"],
            "vfat" => &["ro"],
            _ => &["ro", "norecovery"],
        });
        let device = target.attach_loop(&self.range, writable)?;
        let root_dir = mount::detached(kind, device.path(), &options)
            .with_context(|| format!("mounting it as {kind}"))?;
        Ok((Volume { root_dir }, device))
    }
}

/// Mounts a filesystem read-write while `work` runs, and then flushes the changes to the disk.
pub fn edit<T>(
    target: &Target,
    part: &FilesystemRange,
    work: impl FnOnce(&Volume) -> Result<T>,
) -> Result<T> {
    let edited = part.kind(target).and_then(|kind| {
        let mounted = || {
            let (volume, _device) = part.mount(target, kind, true)?;
            let outcome = work(&volume)?;
            // Unmounting does not report write errors, so syncfs is used to catch them.
            nix::unistd::syncfs(volume.open(Path::new("/"), OFlag::O_DIRECTORY)?)
                .context("flushing it")?;
            Ok(outcome)
        };
        // A user's filesystem has no duplicate ID, and its ID must stay intact even if glowplug is
        // killed.
        if kind == "btrfs" && part.image_label.is_some() {
            btrfs::with_unique_id(target, &part.range, mounted)
        } else {
            mounted()
        }
    });
    edited.with_context(|| part.name())
}

/// Mounts a filesystem through a read-only loop device while `work` runs.
pub fn inspect<T>(
    target: &Target,
    part: &FilesystemRange,
    work: impl FnOnce(&Volume) -> Result<T>,
) -> Result<T> {
    part.kind(target)
        .and_then(|kind| work(&part.mount(target, kind, false)?.0))
        .with_context(|| part.name())
}

impl Volume {
    fn open(&self, path: &Path, flags: OFlag) -> nix::Result<File> {
        let mode = if flags.contains(OFlag::O_CREAT) {
            Mode::S_IRUSR | Mode::S_IWUSR
        } else {
            Mode::empty()
        };
        let how = OpenHow::new()
            .flags(flags | OFlag::O_CLOEXEC)
            .mode(mode)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        // The kernel returns EAGAIN if a rename or mount anywhere on the system raced with the
        // lookup.
        let mut tries = std::iter::repeat_with(|| openat2(&self.root_dir, path, how)).take(100);
        tries
            .find(|opened| !matches!(opened, Err(Errno::EAGAIN)))
            .unwrap_or(Err(Errno::EAGAIN))
            .map(File::from)
    }

    pub fn open_to_read(&self, path: &Path) -> Result<File> {
        (self.open(path, OFlag::O_RDONLY | OFlag::O_NONBLOCK))
            .with_context(|| format!("reading {}", path.display()))
    }

    pub fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match self.open(path, OFlag::O_RDONLY | OFlag::O_NONBLOCK) {
            Err(Errno::ENOENT) => Ok(None),
            opened => opened
                .map_err(Into::into)
                .and_then(|file| read_limited(file, MAX_READ_BYTES))
                .map(Some)
                .with_context(|| format!("reading {}", path.display())),
        }
    }

    /// Returns the entry's open parent folder, and a path that the standard library can use to
    /// reach the entry. The path is valid only while the folder stays open.
    pub fn entry(&self, path: &Path) -> std::io::Result<(File, PathBuf)> {
        let folder = self.open(path.parent().unwrap_or(path), OFlag::O_DIRECTORY)?;
        let entry = Path::new("/proc/self/fd")
            .join(folder.as_raw_fd().to_string())
            .join(path.file_name().unwrap_or(".".as_ref()));
        Ok((folder, entry))
    }

    pub fn exists(&self, path: &Path) -> bool {
        self.open(path, OFlag::O_PATH | OFlag::O_NOFOLLOW).is_ok()
    }

    /// Creates the folder if it is missing. Missing parents are created too, owned by root with
    /// mode 0755.
    pub fn make_folder(&self, path: &Path, attributes: Attributes) -> Result<()> {
        let Some(name) = path.file_name().filter(|_| !self.exists(path)) else {
            return Ok(());
        };
        self.make_folder(folder_of(path), Attributes::root(0o755))?;
        let make = || {
            mkdirat(
                self.open(folder_of(path), OFlag::O_DIRECTORY)?,
                name,
                Mode::S_IRWXU,
            )?;
            attributes.apply(&self.open(path, OFlag::O_DIRECTORY)?)
        };
        make().with_context(|| format!("making the folder {}", path.display()))
    }

    /// Replaces a file's contents, and keeps its mode and its SELinux label.
    pub fn rewrite(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let write = || {
            self.open(path, OFlag::O_WRONLY | OFlag::O_TRUNC)?
                .write_all(contents)
        };
        write().with_context(|| format!("writing {}", path.display()))
    }

    pub fn write(&self, path: &Path, contents: &[u8], attributes: Attributes) -> Result<()> {
        self.make_folder(folder_of(path), Attributes::root(0o755))?;
        let write = || {
            let mut file = self.open(path, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC)?;
            file.write_all(contents)?;
            attributes.apply(&file)?;
            file.sync_all()
        };
        write().with_context(|| format!("writing {}", path.display()))
    }
}
