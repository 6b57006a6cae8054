//! Loads a kernel for the running one to start, without a pass through the firmware.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

#[cfg(target_arch = "x86_64")]
const KEXEC_FILE_LOAD: libc::c_long = 320;
#[cfg(not(target_arch = "x86_64"))]
const KEXEC_FILE_LOAD: libc::c_long = 294;
const UNLOAD: libc::c_ulong = 1;
const NO_INITRAMFS: libc::c_ulong = 4;

/// The kernel copies both files, so they may be removed afterwards.
pub fn load(kernel: &File, initrd: Option<&File>, arguments: &str) -> io::Result<()> {
    let arguments = CString::new(arguments)?;
    let line = arguments.as_bytes_with_nul();
    let (initrd, flags) = initrd.map_or((-1, NO_INITRAMFS), |initrd| (initrd.as_raw_fd(), 0));
    let kernel = kernel.as_raw_fd();
    // SAFETY: the call reads `line`, whose length it is given.
    let result = unsafe {
        libc::syscall(
            KEXEC_FILE_LOAD,
            kernel,
            initrd,
            line.len(),
            line.as_ptr(),
            flags,
        )
    };
    Ok(Errno::result(result).map(drop)?)
}

pub fn unload() {
    // SAFETY: with this flag, the call reads none of its other arguments.
    unsafe {
        libc::syscall(
            KEXEC_FILE_LOAD,
            -1,
            -1,
            0_usize,
            std::ptr::null::<u8>(),
            UNLOAD,
        )
    };
}

pub fn is_loaded() -> bool {
    std::fs::read("/sys/kernel/kexec_loaded").is_ok_and(|flag| flag.starts_with(b"1"))
}
