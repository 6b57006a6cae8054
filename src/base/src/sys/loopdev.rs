//! Loop devices that expose one range of a disk, and are detached when this process exits.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;

const LO_FLAGS_READ_ONLY: u32 = 1;
const LO_FLAGS_AUTOCLEAR: u32 = 4;

/// `struct loop_config`, with the fields of `struct loop_info64` inlined.
#[repr(C)]
pub struct Config {
    fd: u32,
    block_size: u32,
    device_inode_rdevice: [u64; 3],
    offset: u64,
    size_limit: u64,
    number_and_encryption: [u32; 3],
    flags: u32,
    names_key_and_reserved: [u8; 64 + 64 + 32 + 16 + 64],
}

nix::ioctl_none_bad!(loop_ctl_get_free, 0x4c82);
nix::ioctl_write_ptr_bad!(loop_configure, 0x4c0a, Config);

pub struct LoopDevice {
    path: PathBuf,
    /// The kernel detaches the device when its last user closes it.
    _open: File,
}

impl LoopDevice {
    /// Fails if `attach` would fail because of a missing driver, device node or permission.
    pub fn check_available() -> Result<()> {
        next_free().map(drop)
    }

    pub fn attach(
        backing: &File,
        offset: u64,
        len: u64,
        sector_size: u64,
        writable: bool,
    ) -> Result<Self> {
        let config = Config {
            fd: backing.as_raw_fd() as u32,
            block_size: sector_size as u32,
            device_inode_rdevice: [0; 3],
            offset,
            size_limit: len,
            number_and_encryption: [0; 3],
            flags: LO_FLAGS_AUTOCLEAR | if writable { 0 } else { LO_FLAGS_READ_ONLY },
            names_key_and_reserved: [0; _],
        };
        // Another process can take the device between the two requests.
        for _ in 0..64 {
            let (path, device) = next_free()?;
            // SAFETY: the request reads one `struct loop_config`, whose layout `Config` has.
            match unsafe { loop_configure(device.as_raw_fd(), &config) } {
                Ok(_) => {
                    return Ok(Self {
                        path,
                        _open: device,
                    });
                }
                Err(Errno::EBUSY) => std::thread::sleep(std::time::Duration::from_millis(10)),
                Err(error) => {
                    return Err(error).context("setting up a loop device (this needs Linux 5.8)");
                }
            }
        }
        bail!("every free loop device was taken by another process; try again")
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn next_free() -> Result<(PathBuf, File)> {
    let control = File::open("/dev/loop-control").context(
        "opening /dev/loop-control (run as root, with /dev mounted and the loop module loaded)",
    )?;
    // SAFETY: the request takes no argument.
    let number =
        unsafe { loop_ctl_get_free(control.as_raw_fd()) }.context("finding a free loop device")?;
    let path = PathBuf::from(format!("/dev/loop{number}"));
    let device = File::options().read(true).write(true).open(&path);
    let device = device.with_context(|| format!("opening {}", path.display()))?;
    Ok((path, device))
}

const _: () = assert!(size_of::<Config>() == 304);
