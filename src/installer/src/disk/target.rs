//! The disk or image file that is being written, opened exclusively for this process.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tracing::{debug, info, warn};

use super::footprint::Footprint;
use super::holders::{self, Use};
use super::inventory::{Device, Machine};
use super::ranges;

use glowplug_base::sys::loopdev::LoopDevice;
use glowplug_base::sys::{block, secure_erase, wait};
use glowplug_base::text;

/// An alignment that works for direct I/O on every device and filesystem that supports it.
pub const ALIGNMENT: u64 = 4096;
/// How long to wait for a busy disk. udev, or an install that was just killed, can hold a disk
/// briefly.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Access {
    pub writable: bool,
    /// Whether mounts, swap, and stacked devices that span other disks may be released.
    pub may_release_active: bool,
}

pub struct Target {
    pub path: PathBuf,
    pub size: u64,
    /// The logical sector size, or `None` for an image file.
    pub sector_size: Option<u64>,
    pub device: Option<Device>,
    file: File,
    /// A second handle that bypasses the page cache (O_DIRECT), if that is supported.
    direct: Option<File>,
    /// The uses that must be released before the first write.
    pub uses: Vec<Use>,
    /// An exclusive (O_EXCL) handle, which stops the device from being mounted or stacked on.
    claim: OnceLock<File>,
    writable: bool,
    pub footprint: Footprint,
    /// A lock that stops another glowplug from using the same bytes under a different name. It is
    /// `None` if the lock could not be taken.
    lock: Option<File>,
    /// The ranges that may be written. Nothing may be written until the planned operations have
    /// been checked.
    permitted: OnceLock<Vec<Range<u64>>>,
}

impl Target {
    /// Opens a disk read-only, for planning an operation that happens only after the install.
    pub fn open_for_planning(machine: &Machine, path: &Path) -> Result<Self> {
        Self::open_with_footprint(machine, path, false)
    }

    fn open_with_footprint(machine: &Machine, path: &Path, writable: bool) -> Result<Self> {
        let metadata = fs::metadata(path).context("it has no device node; is /dev mounted?")?;
        let is_device = metadata.file_type().is_block_device();
        ensure!(
            is_device || metadata.is_file(),
            "it is neither a block device nor an image file"
        );
        let device = is_device
            .then(|| {
                machine
                    .device(metadata.rdev())
                    .context("it is not in /sys/dev/block; is /sys mounted, and the disk attached?")
            })
            .transpose()?;

        let footprint = Footprint::of(machine, path).context("it has disappeared")?;
        Ok(Self {
            device,
            footprint,
            ..Self::open_file(path, writable)?
        })
    }

    /// Opens a whole disk or an image file, and records what is using it. Anything else is refused.
    /// Nothing is written.
    pub fn open(machine: &Machine, path: &Path, access: Access) -> Result<Self> {
        let device = fs::metadata(path)
            .ok()
            .and_then(|metadata| machine.device(metadata.rdev()));
        ensure!(
            !device.is_some_and(|device| device.is_read_only()),
            "it is read-only"
        );
        let mut target = Self::open_with_footprint(machine, path, access.writable)?;
        let is_free = wait::until(BUSY_TIMEOUT, || {
            target.uses = target.device.as_ref().map_or_else(
                || holders::of_file(machine, path),
                |disk| holders::of_device(machine, disk),
            );
            if target.uses.is_empty() && !target.try_claim() {
                target.uses.push(Use::unknown(&target.path));
            }
            !target
                .uses
                .iter()
                .any(|usage| usage.is_obstacle(access.may_release_active))
        });
        if is_free {
            target.lock = target.take_locks()?;
        }
        // The page cache may be stale if the same bytes were written through another device.
        block::drop_cache(&target.file).context("dropping its cache")?;
        Ok(target)
    }

    fn take_locks(&self) -> Result<Option<File>> {
        // On NFS, flock and range locks are the same kind of lock, so an image file takes both
        // through one handle.
        let base = match self.device {
            None => self.file.try_clone(),
            Some(_) => File::options()
                .read(true)
                .write(self.writable)
                .open(&self.footprint.base),
        };
        let base = base.with_context(|| {
            format!(
                "opening its underlying file or device {}",
                self.footprint.base.display()
            )
        })?;
        // udev leaves a locked disk alone, and so does a second glowplug process.
        let is_locked = wait::until(BUSY_TIMEOUT, || {
            !matches!(self.file.try_lock(), Err(fs::TryLockError::WouldBlock))
                && block::try_lock_range(&base, &self.footprint.range(), self.writable)
        });
        Ok(is_locked.then_some(base))
    }

    pub fn is_locked_by_another(&self) -> bool {
        self.lock.is_none()
    }

    /// Permits writes to `ranges`. Only the first call has any effect.
    pub fn permit(&self, ranges: Vec<Range<u64>>) {
        let _ = self.permitted.set(ranges);
    }

    fn check_permitted(&self, range: Range<u64>) -> Result<()> {
        let outside = ranges::without(vec![range], self.permitted.get().map_or(&[], Vec::as_slice));
        match outside.iter().find(|part| !part.is_empty()) {
            Some(part) => bail!(
                "{} is not in the plan, so it was refused",
                self.describe_io("writing", part.start)
            ),
            None => Ok(()),
        }
    }

    /// Opens a disk read-only, to look at a disk that the install does not change.
    pub fn open_read_only(path: &Path) -> Result<Self> {
        Self::open_file(path, false)
    }

    /// Opens a device that glowplug has just created, and permits writes to all of it.
    pub fn open_writable(path: &Path) -> Result<Self> {
        Self::open_file(path, true)
            .inspect(|device| device.permit(Vec::from_iter(std::iter::once(0..device.size))))
    }

    fn open_file(path: &Path, writable: bool) -> Result<Self> {
        let open = |flags| {
            File::options()
                .read(true)
                .write(writable)
                .custom_flags(flags)
                .open(path)
        };
        let mut file =
            open(0).with_context(|| format!("opening {} (this needs root)", path.display()))?;
        let is_device = file.metadata()?.file_type().is_block_device();
        Ok(Self {
            path: path.to_owned(),
            size: file.seek(SeekFrom::End(0)).context("finding its size")?,
            sector_size: is_device
                .then(|| block::sector_size(&file))
                .transpose()
                .context("finding its sector size")?,
            device: None,
            direct: open(libc::O_DIRECT).ok(),
            file,
            uses: Vec::new(),
            claim: OnceLock::new(),
            writable,
            footprint: Footprint::unknown(),
            lock: None,
            permitted: OnceLock::new(),
        })
    }

    fn try_claim(&self) -> bool {
        let open = || {
            File::options()
                .read(true)
                .write(self.writable)
                .custom_flags(libc::O_EXCL)
                .open(&self.path)
        };
        self.device.is_none()
            || self.claim.get().is_some()
            || open().is_ok_and(|claim| self.claim.set(claim).is_ok())
    }

    /// Returns the exclusive handle, if there is one. The kernel accepts requests to zero a range
    /// or reread the table only from the handle that claimed the device.
    fn exclusive_handle(&self) -> &File {
        self.claim.get().unwrap_or(&self.file)
    }

    /// Releases everything that is using the disk, from the top of each stack down, and then claims
    /// the disk for this process.
    pub fn release(&self) -> Result<()> {
        for usage in &self.uses {
            info!("releasing: {}", usage.description);
            usage.release()?;
        }
        ensure!(
            wait::until(BUSY_TIMEOUT, || self.try_claim()),
            "{}",
            Use::unknown(&self.path).description
        );
        Ok(())
    }

    /// Attaches a loop device that exposes one range of this disk.
    pub fn attach_loop(&self, range: &Range<u64>, writable: bool) -> Result<LoopDevice> {
        if writable {
            self.check_permitted(range.clone())?;
        }
        LoopDevice::attach(
            &self.file,
            range.start,
            range.end - range.start,
            self.sector_size.unwrap_or(512),
            writable,
        )
    }

    pub fn describe(&self) -> String {
        let serial = self
            .device
            .as_ref()
            .and_then(Device::serial)
            .map(|serial| format!(", serial {}", text::excerpt(&serial)));
        format!(
            "{} ({}{})",
            self.path.display(),
            text::size(self.size),
            serial.unwrap_or_default()
        )
    }

    /// Whether `name` is a kernel name for this disk, such as /dev/sda, which may refer to another
    /// disk at the next boot.
    pub fn has_kernel_name(&self, name: &str) -> bool {
        self.device
            .as_ref()
            .is_some_and(|device| device.is_kernel_name(name))
    }

    /// Whether firmware could see the disk, which rules out image files and loop devices.
    pub fn is_hardware(&self) -> bool {
        self.device
            .as_ref()
            .is_some_and(|device| device.backing_file().is_none())
    }

    /// Reads with direct I/O if the offset and the buffer are aligned, and through the page cache
    /// otherwise.
    pub fn read_past_cache(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let is_aligned =
            (offset | buffer.as_ptr() as u64 | buffer.len() as u64).is_multiple_of(ALIGNMENT);
        let file = self
            .direct
            .as_ref()
            .filter(|_| is_aligned)
            .unwrap_or(&self.file);
        file.read_exact_at(buffer, offset)
            .with_context(|| self.describe_io("reading", offset))
    }

    pub fn read_at(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.file
            .read_exact_at(&mut bytes, offset)
            .with_context(|| self.describe_io("reading", offset))?;
        Ok(bytes)
    }

    /// Writes with direct I/O as far as the alignment of the offset, the length and the buffer
    /// allows.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check_permitted(offset..offset + bytes.len() as u64)?;
        let is_aligned = (offset | bytes.as_ptr() as u64).is_multiple_of(ALIGNMENT);
        let direct = self.direct.as_ref().filter(|_| is_aligned);
        let (bulk, rest) =
            bytes.split_at(direct.map_or(0, |_| bytes.len() - bytes.len() % ALIGNMENT as usize));
        let written = direct.map_or(Ok(()), |direct| direct.write_all_at(bulk, offset));
        let written =
            written.and_then(|()| self.file.write_all_at(rest, offset + bulk.len() as u64));
        written.with_context(|| self.describe_io("writing", offset))
    }

    /// Zeroes the range, using the cheapest method that guarantees zeros.
    pub fn zero(&self, range: Range<u64>) -> Result<()> {
        self.check_permitted(range.clone())?;
        let start = range.start.next_multiple_of(ALIGNMENT).min(range.end);
        let end = (range.end - range.end % ALIGNMENT).max(start);
        self.write_zeros(range.start..start)?;
        if start < end && block::punch_hole(self.exclusive_handle(), start, end - start).is_err() {
            match self.sector_size {
                Some(_) => block::zero_out(self.exclusive_handle(), start, end - start)
                    .with_context(|| self.describe_io("zeroing", start))?,
                None => self.write_zeros(start..end)?,
            }
        }
        self.write_zeros(end..range.end)
    }

    /// Zeroes a range of whole sectors. Unlike `zero`, it does not let the drive just unmap them.
    pub fn overwrite(&self, range: Range<u64>) -> Result<()> {
        self.check_permitted(range.clone())?;
        block::zero_out(
            self.exclusive_handle(),
            range.start,
            range.end - range.start,
        )
        .with_context(|| self.describe_io("zeroing", range.start))
    }

    fn write_zeros(&self, range: Range<u64>) -> Result<()> {
        let zeros = vec![0; (range.end - range.start).min(1 << 20) as usize];
        let mut offsets = range.clone().step_by(1 << 20);
        offsets.try_for_each(|offset| {
            self.write_at(offset, &zeros[..(range.end - offset).min(1 << 20) as usize])
        })
    }

    /// Tells the drive to erase all of itself.
    pub fn start_secure_erase(&self, method: secure_erase::Method) -> Result<()> {
        self.check_permitted(0..self.size)?;
        Ok(method.start(self.exclusive_handle())?)
    }

    /// Makes all writes so far durable, and drops the cached pages.
    pub fn sync(&self) -> Result<()> {
        let synced = self
            .file
            .sync_all()
            .and_then(|()| block::drop_cache(&self.file));
        synced.with_context(|| format!("flushing {}", self.path.display()))
    }

    /// Unlike `sync`, this keeps the kernel's cache of the disk.
    pub fn flush(&self) -> Result<()> {
        (self.file.sync_data()).with_context(|| format!("flushing {}", self.path.display()))
    }

    /// Makes the kernel reread the partition table, so that no device node remains for an old
    /// partition.
    pub fn reread_partitions(&self) {
        let Some(device) = &self.device else { return };
        let is_busy = |error: &std::io::Error| error.raw_os_error() == Some(libc::EBUSY);
        let mut outcome = Ok(());
        wait::until(BUSY_TIMEOUT, || {
            outcome = block::reread_partitions(self.exclusive_handle());
            !outcome.as_ref().is_err_and(is_busy)
        });
        let Err(error) = outcome else { return };
        // Device-mapper devices and most loop devices refuse to reread, but someone may have added
        // partitions to them manually.
        debug!(
            "the kernel did not reread the partitions of {}: {error}",
            self.path.display()
        );
        for partition in device.partitions() {
            if let Some(Err(error)) = partition
                .partition_number()
                .map(|number| block::remove_partition(self.exclusive_handle(), number))
            {
                warn!(
                    "the kernel still has the old {} ({error}); reboot before using it",
                    partition.path().display()
                );
            }
        }
    }

    fn describe_io(&self, verb: &str, offset: u64) -> String {
        format!("{verb} {} at byte {offset}", self.path.display())
    }
}
