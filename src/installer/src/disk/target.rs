//! The disk or image file that is being written, held for this process alone.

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
use glowplug_base::sys::{block, wait};
use glowplug_base::text;

/// Suits direct I/O on every device and filesystem that has it.
pub const ALIGNMENT: u64 = 4096;
/// udev, and an install that was just killed, hold a disk for a moment.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Access {
    pub writable: bool,
    /// Whether mounts, swap and stacks that reach other disks may be released.
    pub may_release_active: bool,
}

pub struct Target {
    pub path: PathBuf,
    pub size: u64,
    /// An image file has none of its own.
    pub sector_size: Option<u64>,
    pub device: Option<Device>,
    file: File,
    /// The same, past the page cache, where that is possible.
    direct: Option<File>,
    /// What must be released before the first write.
    pub uses: Vec<Use>,
    /// Keeps mounts and stacks off the device.
    claim: OnceLock<File>,
    writable: bool,
    pub footprint: Footprint,
    /// Keeps another glowplug off the same bytes under another name. None if one has them already.
    lock: Option<File>,
    /// The bytes that may be written. None may, until the acts on them have been judged.
    permitted: OnceLock<Vec<Range<u64>>>,
}

impl Target {
    /// For reading a disk that an act will reach only after the install.
    pub fn examine(machine: &Machine, path: &Path) -> Result<Self> {
        Self::located(machine, path, false)
    }

    fn located(machine: &Machine, path: &Path, writable: bool) -> Result<Self> {
        let found = fs::metadata(path).context("it has no device node; is /dev mounted?")?;
        let is_device = found.file_type().is_block_device();
        ensure!(
            is_device || found.is_file(),
            "it is neither a block device nor an image file"
        );
        let device = is_device
            .then(|| {
                machine
                    .device(found.rdev())
                    .context("it is not in /sys/dev/block; is /sys mounted, and the disk attached?")
            })
            .transpose()?;

        let footprint = Footprint::of(machine, path).context("it has gone")?;
        Ok(Self {
            device,
            footprint,
            ..Self::plain(path, writable)?
        })
    }

    /// Refuses anything but a whole disk or a file, and notes what uses it. Nothing is written.
    pub fn open(machine: &Machine, path: &Path, access: Access) -> Result<Self> {
        let device = fs::metadata(path)
            .ok()
            .and_then(|found| machine.device(found.rdev()));
        ensure!(
            !device.is_some_and(|device| device.is_read_only()),
            "it is read-only"
        );
        let mut target = Self::located(machine, path, access.writable)?;
        let is_free = wait::until(BUSY_PATIENCE, || {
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
                .any(|found| found.is_obstacle(access.may_release_active))
        });
        if is_free {
            target.lock = target.take_locks()?;
        }
        // What was cached may be older than writes that went round this device.
        block::drop_cache(&target.file).context("dropping its cache")?;
        Ok(target)
    }

    fn take_locks(&self) -> Result<Option<File>> {
        // On NFS the two locks are of one kind, so a file takes both through one handle.
        let base = match self.device {
            None => self.file.try_clone(),
            Some(_) => File::options()
                .read(true)
                .write(self.writable)
                .open(&self.footprint.base),
        };
        let base = base.with_context(|| {
            format!(
                "opening {}, which it lies on",
                self.footprint.base.display()
            )
        })?;
        // udev leaves a locked disk alone, and so does a second glowplug.
        let is_ours = wait::until(BUSY_PATIENCE, || {
            !matches!(self.file.try_lock(), Err(fs::TryLockError::WouldBlock))
                && block::try_lock_range(&base, &self.footprint.range(), self.writable)
        });
        Ok(is_ours.then_some(base))
    }

    pub fn is_locked_by_another(&self) -> bool {
        self.lock.is_none()
    }

    /// Opens these bytes to writing, once and for all.
    pub fn permit(&self, ranges: Vec<Range<u64>>) {
        let _ = self.permitted.set(ranges);
    }

    fn check_permitted(&self, range: Range<u64>) -> Result<()> {
        let outside = ranges::without(vec![range], self.permitted.get().map_or(&[], Vec::as_slice));
        match outside.iter().find(|part| !part.is_empty()) {
            Some(part) => bail!(
                "{} is not in the plan, so it was not done",
                self.action("writing", part.start)
            ),
            None => Ok(()),
        }
    }

    /// For reading a disk that is none of the install's business.
    pub fn peek(path: &Path) -> Result<Self> {
        Self::plain(path, false)
    }

    /// For writing a device that glowplug has just made itself.
    pub fn borrow(path: &Path) -> Result<Self> {
        Self::plain(path, true)
            .inspect(|device| device.permit(Vec::from_iter(std::iter::once(0..device.size))))
    }

    fn plain(path: &Path, writable: bool) -> Result<Self> {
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

    /// The kernel takes requests for zeros, or to reread the table, only from whoever has claimed
    /// the device.
    fn claimant(&self) -> &File {
        self.claim.get().unwrap_or(&self.file)
    }

    /// Lets go of all that uses the disk, from the top down, and takes it for this process.
    pub fn release(&self) -> Result<()> {
        for found in &self.uses {
            info!("releasing: {}", found.description);
            found.release()?;
        }
        ensure!(
            wait::until(BUSY_PATIENCE, || self.try_claim()),
            "{}",
            Use::unknown(&self.path).description
        );
        Ok(())
    }

    /// A device that shows one range of this one.
    pub fn window(&self, range: &Range<u64>, writable: bool) -> Result<LoopDevice> {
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

    /// Whether `name` is one such as /dev/sda, which may be another disk's at the next boot.
    pub fn has_kernel_name(&self, name: &str) -> bool {
        self.device
            .as_ref()
            .is_some_and(|device| device.is_kernel_name(name))
    }

    /// Whether firmware could see it.
    pub fn is_hardware(&self) -> bool {
        self.device
            .as_ref()
            .is_some_and(|device| device.backing_file().is_none())
    }

    /// Reads from the device itself, where the offset and the buffer allow that.
    pub fn read_past_cache(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let is_aligned =
            (offset | buffer.as_ptr() as u64 | buffer.len() as u64).is_multiple_of(ALIGNMENT);
        let file = self
            .direct
            .as_ref()
            .filter(|_| is_aligned)
            .unwrap_or(&self.file);
        file.read_exact_at(buffer, offset)
            .with_context(|| self.action("reading", offset))
    }

    pub fn read_at(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.file
            .read_exact_at(&mut bytes, offset)
            .with_context(|| self.action("reading", offset))?;
        Ok(bytes)
    }

    /// Writes directly as far as the offset, the length and the buffer's address allow.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check_permitted(offset..offset + bytes.len() as u64)?;
        let is_aligned = (offset | bytes.as_ptr() as u64).is_multiple_of(ALIGNMENT);
        let direct = self.direct.as_ref().filter(|_| is_aligned);
        let (bulk, rest) =
            bytes.split_at(direct.map_or(0, |_| bytes.len() - bytes.len() % ALIGNMENT as usize));
        let written = direct.map_or(Ok(()), |direct| direct.write_all_at(bulk, offset));
        let written =
            written.and_then(|()| self.file.write_all_at(rest, offset + bulk.len() as u64));
        written.with_context(|| self.action("writing", offset))
    }

    /// Leaves zeros in the range, by the cheapest means that guarantees them.
    pub fn zero(&self, range: Range<u64>) -> Result<()> {
        self.check_permitted(range.clone())?;
        let start = range.start.next_multiple_of(ALIGNMENT).min(range.end);
        let end = (range.end - range.end % ALIGNMENT).max(start);
        self.write_zeros(range.start..start)?;
        if start < end && block::punch_hole(self.claimant(), start, end - start).is_err() {
            match self.sector_size {
                Some(_) => block::zero_out(self.claimant(), start, end - start)
                    .with_context(|| self.action("zeroing", start))?,
                None => self.write_zeros(start..end)?,
            }
        }
        self.write_zeros(end..range.end)
    }

    fn write_zeros(&self, range: Range<u64>) -> Result<()> {
        let zeros = vec![0; (range.end - range.start).min(1 << 20) as usize];
        let mut offsets = range.clone().step_by(1 << 20);
        offsets.try_for_each(|offset| {
            self.write_at(offset, &zeros[..(range.end - offset).min(1 << 20) as usize])
        })
    }

    /// Makes all writes so far durable, and forgets what was cached.
    pub fn sync(&self) -> Result<()> {
        let synced = self
            .file
            .sync_all()
            .and_then(|()| block::drop_cache(&self.file));
        synced.with_context(|| format!("flushing {}", self.path.display()))
    }

    /// Tells the kernel of a new table, so that no device node is left for an old partition.
    pub fn announce_partitions(&self) {
        let Some(device) = &self.device else { return };
        let is_busy = |error: &std::io::Error| error.raw_os_error() == Some(libc::EBUSY);
        let mut outcome = Ok(());
        wait::until(BUSY_PATIENCE, || {
            outcome = block::reread_partitions(self.claimant());
            !outcome.as_ref().is_err_and(is_busy)
        });
        let Err(error) = outcome else { return };
        // Mapped devices and most loop devices decline, but may have been given partitions by hand.
        debug!(
            "the kernel did not reread the partitions of {}: {error}",
            self.path.display()
        );
        for partition in device.partitions() {
            if let Some(Err(error)) = partition
                .partition_number()
                .map(|it| block::remove_partition(self.claimant(), it))
            {
                warn!(
                    "the kernel still has the old {} ({error}); reboot before using it",
                    partition.path().display()
                );
            }
        }
    }

    fn action(&self, verb: &str, offset: u64) -> String {
        format!("{verb} {} at byte {offset}", self.path.display())
    }
}
