//! Mounts that hang on a file descriptor instead of a directory. No other process sees one, and
//! the kernel unmounts it when the descriptor closes, even if this process is killed.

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

/// Fails where this process could not mount such a filesystem: no driver, or no privilege.
pub fn check_supported(kind: &str) -> io::Result<()> {
    open_context(kind).map(drop)
}

/// Mounts `device` with options such as `ro` or `subvol=root`, and returns its top directory.
pub fn detached(kind: &str, device: &Path, options: &[&str]) -> io::Result<OwnedFd> {
    let context = open_context(kind)?;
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
        own(libc::syscall(
            libc::SYS_fsmount,
            context.as_raw_fd(),
            CLOSE_ON_EXEC,
            NOSUID_NODEV_NOEXEC,
        ))
    }
}

fn open_context(kind: &str) -> io::Result<OwnedFd> {
    let kind = CString::new(kind)?;
    // SAFETY: the call reads a C string, and returns a new descriptor.
    unsafe {
        own(libc::syscall(
            libc::SYS_fsopen,
            kind.as_ptr(),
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
    // SAFETY: with the commands above, the call reads two pointers that are C strings or null.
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
unsafe fn own(result: libc::c_long) -> io::Result<OwnedFd> {
    let descriptor = Errno::result(result)? as libc::c_int;
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}
