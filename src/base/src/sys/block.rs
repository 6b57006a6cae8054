//! System calls and ioctls for block devices.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::fcntl::{FallocateFlags, FcntlArg, PosixFadviseAdvice, fallocate, fcntl, posix_fadvise};
use nix::request_code_none;

nix::ioctl_none!(blkrrpart, 0x12, 95);
nix::ioctl_read_bad!(blksszget, request_code_none!(0x12, 104), libc::c_int);
nix::ioctl_write_ptr_bad!(blkzeroout, request_code_none!(0x12, 127), [u64; 2]);

pub fn sector_size(device: &File) -> io::Result<u64> {
    let mut size = 0;
    // SAFETY: the request writes one int, to `size`.
    unsafe { blksszget(device.as_raw_fd(), &mut size) }?;
    Ok(size as u64)
}

/// Zeroes a range without writing zeros to it, or fails if that is unsupported. Unlike a discard,
/// success guarantees that the range reads as zeros.
pub fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    Ok(fallocate(
        file,
        mode,
        offset as libc::off_t,
        len as libc::off_t,
    )?)
}

/// Zeroes whole sectors. The kernel writes the zeros itself if the device cannot.
pub fn zero_out(device: &File, offset: u64, len: u64) -> io::Result<()> {
    // SAFETY: the request reads two 64-bit numbers.
    unsafe { blkzeroout(device.as_raw_fd(), &[offset, len]) }?;
    Ok(())
}

pub fn reread_partitions(device: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { blkrrpart(device.as_raw_fd()) }?;
    Ok(())
}

/// `struct blkpg_ioctl_arg`.
#[repr(C)]
pub struct PartitionRequest {
    operation: libc::c_int,
    flags: libc::c_int,
    len: libc::c_int,
    partition: *const [u64; 19],
}

nix::ioctl_write_ptr_bad!(blkpg, request_code_none!(0x12, 105), PartitionRequest);

/// Removes one partition from the kernel's view of a disk. The disk itself is not changed.
pub fn remove_partition(device: &File, number: u32) -> io::Result<()> {
    const DELETE: libc::c_int = 2;
    // This array is a `struct blkpg_partition`. The kernel reads only the number, at byte 16.
    let mut partition = [0; 19];
    partition[2] = number.into();
    let request = PartitionRequest {
        operation: DELETE,
        flags: 0,
        len: 152,
        partition: &partition,
    };
    // SAFETY: the request reads the two structures, which outlive it.
    unsafe { blkpg(device.as_raw_fd(), &request) }?;
    Ok(())
}

/// Locks a byte range until the file is closed. Returns false if another process holds a
/// conflicting lock.
pub fn try_lock_range(file: &File, range: &std::ops::Range<u64>, exclusive: bool) -> bool {
    let lock = libc::flock {
        l_type: if exclusive {
            libc::F_WRLCK
        } else {
            libc::F_RDLCK
        } as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: range.start as libc::off_t,
        l_len: (range.end - range.start) as libc::off_t,
        l_pid: 0,
    };
    !matches!(
        fcntl(file, FcntlArg::F_OFD_SETLK(&lock)),
        Err(nix::Error::EAGAIN | nix::Error::EACCES)
    )
}

/// Drops the file's cached pages, so that later reads come from the device.
pub fn drop_cache(file: &File) -> io::Result<()> {
    Ok(posix_fadvise(
        file,
        0,
        0,
        PosixFadviseAdvice::POSIX_FADV_DONTNEED,
    )?)
}

nix::ioctl_none!(md_stop_array, 9, 0x32);
nix::ioctl_readwrite!(dm_dev_remove, 0xfd, 4, [u64; 39]);

pub fn stop_array(array: &std::path::Path) -> io::Result<()> {
    use std::os::unix::fs::OpenOptionsExt;
    let array = File::options()
        .read(true)
        .custom_flags(libc::O_EXCL)
        .open(array)?;
    // SAFETY: the request takes no argument.
    unsafe { md_stop_array(array.as_raw_fd()) }?;
    Ok(())
}

/// Removes a device-mapper device by its number.
pub fn remove_mapping(number: u64) -> io::Result<()> {
    let control = File::options()
        .read(true)
        .write(true)
        .open("/dev/mapper/control")?;
    // This array is a `struct dm_ioctl`. It holds the interface version 4.0.0, its own size of 312
    // bytes, and the device number at byte 40.
    let mut request = [0; 39];
    (request[0], request[1], request[5]) = (4, 312 << 32, number);
    // SAFETY: the kernel reads and writes no more than the size that `request` declares.
    unsafe { dm_dev_remove(control.as_raw_fd(), &mut request) }?;
    Ok(())
}

pub fn swap_off(path: &std::path::Path) -> io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the call reads one C string.
    nix::errno::Errno::result(unsafe { libc::swapoff(path.as_ptr()) })?;
    Ok(())
}
