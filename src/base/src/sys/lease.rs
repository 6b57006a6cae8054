//! Detects whether any process has a file open for writing.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::statfs::{NFS_SUPER_MAGIC, fstatfs};

const F_SETSIG: libc::c_int = 10;
const SMB_MAGIC_NUMBERS: [u32; 2] = [0xff53_4d42, 0xfe53_4d42];

/// Tests for a writer by requesting a read lease, which the kernel grants only if nobody has the
/// file open for writing. Leases work only for the file's owner or a process with CAP_LEASE, and
/// only on a local filesystem. In all other cases this function returns false.
pub fn has_writer(path: &Path) -> bool {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    let Ok(file) = file else {
        return false;
    };
    let is_remote = fstatfs(&file).is_ok_and(|filesystem| {
        let kind = filesystem.filesystem_type();
        kind == NFS_SUPER_MAGIC || SMB_MAGIC_NUMBERS.contains(&(kind.0 as u32))
    });
    // SAFETY: both calls take only numbers, and the descriptor is open. If a writer opens the file
    // during the lease, the kernel sends a signal. SIGURG is chosen because it is ignored by
    // default. Closing the file ends the lease.
    let result = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK)
    };
    !is_remote && Errno::result(result) == Err(Errno::EAGAIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_is_seen_until_it_closes_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cluster.yaml");
        let writer = File::create(&path).unwrap();
        assert!(has_writer(&path));
        drop(writer);
        // A child that another test is starting holds a copy of the descriptor for a moment.
        let is_closed = || !has_writer(&path);
        assert!(crate::sys::wait::until(
            std::time::Duration::from_secs(10),
            is_closed
        ));
        assert!(!has_writer(&folder.path().join("missing")));
    }
}
