//! Reads and writes the firmware's global UEFI variables through efivarfs.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::statfs;

use super::files;

pub const FOLDER: &str = "/sys/firmware/efi/efivars";
const GLOBAL_GUID: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";
const EFIVARFS_MAGIC: u32 = 0xde5e_81e4;
/// The attributes of a variable that is non-volatile, and visible at boot time and at run time.
const ATTRIBUTES: u32 = 7;
const IMMUTABLE: libc::c_long = 0x10;

nix::ioctl_read!(get_flags, b'f', 1, libc::c_long);
nix::ioctl_write_ptr!(set_flags, b'f', 2, libc::c_long);

pub fn is_uefi() -> bool {
    Path::new("/sys/firmware/efi").exists()
}

pub fn check_writable() -> Result<()> {
    ensure!(is_uefi(), "this machine was booted by BIOS, not UEFI");
    let is_mounted = statfs(FOLDER)
        .is_ok_and(|filesystem| filesystem.filesystem_type().0 as u32 == EFIVARFS_MAGIC);
    ensure!(is_mounted, "efivarfs is not mounted at {FOLDER}");
    nix::unistd::access(FOLDER, nix::unistd::AccessFlags::W_OK)
        .with_context(|| format!("{FOLDER} cannot be written"))
}

fn path(name: &str) -> PathBuf {
    Path::new(FOLDER).join(format!("{name}-{GLOBAL_GUID}"))
}

pub fn names() -> Vec<String> {
    let name = |path: &PathBuf| {
        Some(
            files::name_of(path)
                .strip_suffix(GLOBAL_GUID)?
                .strip_suffix('-')?
                .to_owned(),
        )
    };
    files::entries(Path::new(FOLDER))
        .iter()
        .filter_map(name)
        .collect()
}

pub fn read(name: &str) -> Result<Option<Vec<u8>>> {
    read_at(&path(name))
}

fn read_at(path: &Path) -> Result<Option<Vec<u8>>> {
    Ok(files::read_if_present(path, 1 << 20)?.and_then(|bytes| Some(bytes.get(4..)?.to_vec())))
}

/// The policy that the firmware enforces while Secure Boot is on.
pub struct SecureBoot {
    /// The certificates that may sign a boot loader.
    pub db: Vec<u8>,
    /// The minimum SBAT generation of each boot component. A shim can raise the minimums, and every
    /// shim that boots later enforces them.
    pub sbat_level: String,
}

impl SecureBoot {
    /// Returns `None` if Secure Boot is off.
    pub fn read() -> Option<Self> {
        read("SecureBoot").ok()?.filter(|value| value == &[1])?;
        let read_variable = |name: &str| read_at(&Path::new(FOLDER).join(name)).ok().flatten();
        let level = read_variable("SbatLevelRT-605dab50-e046-4300-abb6-3dd810dd8b23");
        Some(Self {
            db: read_variable("db-d719b2cb-3d3a-4596-a3bc-dad00e67656f").unwrap_or_default(),
            sbat_level: String::from_utf8_lossy(&level.unwrap_or_default()).into_owned(),
        })
    }

    /// Whether a certificate in `db` contains the name.
    pub fn trusts(&self, name: &str) -> bool {
        let mut windows = self.db.windows(name.len());
        windows.any(|window| window.eq_ignore_ascii_case(name.as_bytes()))
    }

    pub fn minimum_generation(&self, component: &str) -> Option<u32> {
        let mut entries = self
            .sbat_level
            .lines()
            .filter_map(|line| line.split_once(','));
        entries.find(|(name, _)| *name == component)?.1.parse().ok()
    }
}

/// Writes a variable, but only if its value differs, to avoid wearing the flash. The value is read
/// back, because some firmware accepts a write and then discards it.
pub fn write(name: &str, value: &[u8]) -> Result<()> {
    if read(name)?.as_deref() == Some(value) {
        return Ok(());
    }
    make_mutable(name);
    // The attributes and the value must arrive in one write.
    let open = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path(name));
    open.and_then(|mut file| file.write_all(&[&ATTRIBUTES.to_le_bytes(), value].concat()))
        .with_context(|| format!("writing the UEFI variable {name}"))?;
    ensure!(
        read(name)?.as_deref() == Some(value),
        "the firmware did not keep the UEFI variable {name}"
    );
    Ok(())
}

pub fn remove(name: &str) -> Result<()> {
    make_mutable(name);
    fs::remove_file(path(name)).with_context(|| format!("removing the UEFI variable {name}"))
}

/// Clears the immutable flag. Errors are ignored, because the write or removal that follows then
/// fails with a clearer error.
fn make_mutable(name: &str) {
    let mut flags = 0;
    if let Ok(file) = File::open(path(name)) {
        // SAFETY: each request reads or writes one number, no larger than `flags`.
        let _ = unsafe {
            get_flags(file.as_raw_fd(), &mut flags)
                .and_then(|_| set_flags(file.as_raw_fd(), &(flags & !IMMUTABLE)))
        };
    }
}
