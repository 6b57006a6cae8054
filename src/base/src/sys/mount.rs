//! Mounts that are attached to a file descriptor instead of a directory. No other process sees such
//! a mount, and the kernel unmounts it when the descriptor closes, even if this process is killed.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::errno::Errno;

const CLOSE_ON_EXEC: libc::c_uint = 1;
const FSCONFIG_SET_FLAG: libc::c_uint = 0;
const FSCONFIG_SET_STRING: libc::c_uint = 1;
const FSCONFIG_CMD_CREATE: libc::c_uint = 6;
const NOSUID_NODEV_NOEXEC: libc::c_uint = 2 | 4 | 8;

/// Fails if this process lacks the driver or the privilege to mount this type of filesystem.
pub fn check_supported(fs_type: &str) -> io::Result<()> {
    open_context(fs_type).map(drop)
}

/// Mounts `device` with options such as `ro` or `subvol=root`, and returns its top directory.
pub fn detached(fs_type: &str, device: &Path, options: &[&str]) -> io::Result<OwnedFd> {
    let context = open_context(fs_type)?;
    let source = CString::new(device.as_os_str().as_bytes())?;
    configure(
        &context,
        FSCONFIG_SET_STRING,
        Some(c"source"),
        Some(&source),
    )?;
    for &option in options {
        match option.split_once('=') {
            Some((key, value)) => {
                configure(
                    &context,
                    FSCONFIG_SET_STRING,
                    Some(&CString::new(key)?),
                    Some(&CString::new(value)?),
                )?;
            }
            None => configure(
                &context,
                FSCONFIG_SET_FLAG,
                Some(&CString::new(option)?),
                None,
            )?,
        }
    }
    configure(&context, FSCONFIG_CMD_CREATE, None, None)?;
    // SAFETY: the call takes a descriptor and two sets of flags, and returns a new descriptor.
    unsafe {
        into_owned_fd(libc::syscall(
            libc::SYS_fsmount,
            context.as_raw_fd(),
            CLOSE_ON_EXEC,
            NOSUID_NODEV_NOEXEC,
        ))
    }
}

fn open_context(fs_type: &str) -> io::Result<OwnedFd> {
    let fs_type = CString::new(fs_type)?;
    // SAFETY: the call reads a C string, and returns a new descriptor.
    unsafe {
        into_owned_fd(libc::syscall(
            libc::SYS_fsopen,
            fs_type.as_ptr(),
            CLOSE_ON_EXEC,
        ))
    }
}

fn configure(
    context: &OwnedFd,
    command: libc::c_uint,
    key: Option<&CStr>,
    value: Option<&CStr>,
) -> io::Result<()> {
    let [key, value] = [key, value].map(|text| text.map_or(std::ptr::null(), CStr::as_ptr));
    // SAFETY: for the FSCONFIG commands that this module uses, the call reads two pointers, each a
    // C string or null.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_fsconfig,
            context.as_raw_fd(),
            command,
            key,
            value,
            0,
        )
    })?;
    Ok(())
}

/// # Safety
/// `result` must be -1, or a descriptor that nothing else owns.
unsafe fn into_owned_fd(result: libc::c_long) -> io::Result<OwnedFd> {
    let descriptor = Errno::result(result)? as libc::c_int;
    // SAFETY: the caller guarantees that nothing else owns the descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}
